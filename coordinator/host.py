"""The host: the public face of one process's sessions."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Self

import anyio
import attrs

from coordinator.compactors.protocol import Compactor
from coordinator.core import events
from coordinator.core.outcomes import SessionInfo
from coordinator.core.policy import Policy
from coordinator.core.records import decode_head
from coordinator.engine import Engine
from coordinator.errors import HostClosed, InvalidInput, WrongLoop
from coordinator.limits import Limits
from coordinator.listener import OnEvent
from coordinator.runtime import Runtime
from coordinator.session import Session, check_count
from coordinator.stores import SessionRow, Store, Write, store_for

LIST_PAGE = 500


@attrs.frozen
class Stats:
    """A snapshot of one host. The counts run from when it opened."""

    live_sessions: int
    live_bytes: int
    mailbox_messages: int
    waiting_senders: int
    compactions_queued: int
    compactions_running: int
    compactions_applied: int
    compactions_discarded: int
    compactions_failed: int
    compactions_skipped: int
    turns_waited: int
    commits: int
    """Transactions."""
    writes: int
    """Sessions changed, summed over transactions."""
    conflicts: int
    """Times that another worker had changed a session first."""
    events_dropped: int


class Coordinator:
    """Hosts sessions for as long as its `async with` lasts.

    Leaving it answers every caller, and gives compactions `Limits.shutdown_seconds` to finish.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store,
        *,
        compactor: Compactor | None = None,
        policy: Policy | None = None,
        limits: Limits | None = None,
        on_event: OnEvent | None = None,
        runtime: Callable[[], Runtime] = Runtime,
    ) -> None:
        self._make_engine = partial(
            Engine, store_for(store), compactor, policy or Policy(), limits or Limits(), on_event
        )
        self._make_runtime = runtime
        self._engine: Engine | None = None
        self._lifetime: AbstractAsyncContextManager[None] | None = None
        self._process = 0

    async def __aenter__(self) -> Self:
        if self._lifetime is not None:
            raise RuntimeError("this host is open already")
        self._lifetime, self._process = self._live(), os.getpid()
        try:
            await self._lifetime.__aenter__()
        except BaseException:
            self._lifetime = None
            raise
        return self

    async def __aexit__(self, *raised: Any) -> None:
        assert self._lifetime is not None
        if self._process != os.getpid():
            return  # after a fork, the host is still the parent's
        try:
            await self._lifetime.__aexit__(*raised)
        finally:
            self._lifetime = None

    @asynccontextmanager
    async def _live(self) -> AsyncIterator[None]:
        engine = self._make_engine(self._make_runtime())
        grace, raised = engine.limits.shutdown_seconds, None
        try:
            await engine.store.open()
            async with anyio.create_task_group() as supervisor:
                supervisor.start_soon(engine.run)
                try:
                    await engine.started.wait()
                    self._engine = engine
                    yield
                except BaseException as error:
                    # Raised from inside the group, it would come out in an ExceptionGroup.
                    raised = error
                    grace *= isinstance(error, Exception)
                self._engine = None
                engine.stop(grace)
        finally:
            try:
                await engine.store.close()
            finally:
                engine.runtime.close()
        if raised is not None:
            raise raised

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise HostClosed("the host is not open; use it inside `async with Coordinator(...)`")
        if self._process != os.getpid():
            raise WrongLoop("this host was opened before a fork; open one in each worker instead")
        self._engine.check_loop()
        return self._engine

    def session(self, session_id: str) -> Session:
        """A cheap handle. Nothing is read or created until it is used."""
        return Session(session_id, self._open_engine)

    async def idle(self) -> None:
        """Wait until none of this host's compactions is queued or running."""
        engine = self._open_engine()
        await engine.registry.flush_all()
        await engine.jobs.idle()
        await engine.listener.flush()

    def stats(self) -> Stats:
        engine = self._open_engine()
        counts = engine.listener.counts
        messages, senders = engine.registry.backlog()
        return Stats(
            live_sessions=engine.registry.live,
            live_bytes=engine.registry.bytes,
            mailbox_messages=messages,
            waiting_senders=senders,
            compactions_queued=len(engine.jobs) - engine.scheduler.running,
            compactions_running=engine.scheduler.running,
            compactions_applied=counts[events.CompactionApplied],
            compactions_discarded=counts[events.CompactionDiscarded],
            compactions_failed=counts[events.CompactionFailed],
            compactions_skipped=counts[events.CompactionSkipped],
            turns_waited=counts[events.TurnWaited],
            commits=engine.store.commits,
            writes=engine.store.writes,
            conflicts=engine.store.conflicts,
            events_dropped=engine.listener.dropped,
        )

    async def sessions(self, *, after: str = "", limit: int | None = None) -> list[SessionInfo]:
        """The stored sessions in the order of their ids. To page, pass the last id as `after`."""
        check_count("limit", limit)
        found: list[SessionInfo] = []
        while limit is None or len(found) < limit:
            count = LIST_PAGE if limit is None else min(LIST_PAGE, limit - len(found))
            rows = await self._rows(after, count)
            found += map(_info, rows)
            if len(rows) < count:
                break
            after = rows[-1].session_id
        return found

    async def expire(self, idle_for: timedelta | float) -> int:
        """Delete every session that has not been written for this long, and return how many.

        A session that any worker writes meanwhile stays. Cancelling leaves some undeleted.
        """
        seconds = idle_for.total_seconds() if isinstance(idle_for, timedelta) else idle_for
        if not seconds >= 0:
            raise InvalidInput("idle_for must not be negative")
        engine = self._open_engine()
        cutoff, after, expired = engine.runtime.now() - seconds, "", 0
        while rows := await self._rows(after, LIST_PAGE):
            writes = [
                Write(row.session_id, row.version, 0, cutoff, head=None, prune=(0, 0, 0, 0))
                for row in rows
                if row.touched <= cutoff
            ]
            if writes:
                expired += await engine.store.call(partial(_delete, writes))
            after = rows[-1].session_id
        return expired

    async def _rows(self, after: str, count: int) -> list[SessionRow]:
        return await self._open_engine().store.call(lambda store: store.sessions(after, count))


def _delete(writes: list[Write], store: Store) -> int:
    return len(writes) - len(store.commit(writes))


def _info(row: SessionRow) -> SessionInfo:
    head = decode_head(row.head)
    ref = head.checkpoint
    return SessionInfo(row.session_id, head.length, ref.covers, ref.number, head.usage, row.touched)
