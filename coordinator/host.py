"""The host: the public face of one process's sessions."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Self

import anyio
import attrs

from coordinator import catalogue, events
from coordinator.arguments import check_count
from coordinator.compaction.tenants import BySession, Tenants
from coordinator.compactors.protocol import Compactor
from coordinator.engine import Engine
from coordinator.errors import HostClosed, InvalidInput, WrongLoop
from coordinator.limits import Limits
from coordinator.migrations import open_store
from coordinator.outcomes import SessionInfo
from coordinator.policy import Policy
from coordinator.runtime.environment import Runtime
from coordinator.runtime.listener import OnEvent
from coordinator.session import Session
from coordinator.stores import Store, store_for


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

    `compactor` and `policy` may each be a function of the session's id, plain or async.
    Leaving it answers every caller, and gives compactions `Limits.shutdown_seconds` to finish.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store,
        *,
        compactor: Compactor | BySession[Compactor | None] | None = None,
        policy: Policy | BySession[Policy] | None = None,
        limits: Limits | None = None,
        on_event: OnEvent | None = None,
        runtime: Callable[[], Runtime] = Runtime,
    ) -> None:
        tenants = Tenants(compactor, policy or Policy())
        self._make_engine = partial(Engine, store_for(store), tenants, limits or Limits(), on_event)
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
        raised = None
        try:
            await open_store(engine.store, engine.runtime)
            async with anyio.create_task_group() as supervisor:
                supervisor.start_soon(engine.run)
                try:
                    await engine.started.wait()
                    self._engine = engine
                    yield
                except BaseException as error:
                    # Raised from inside the group, it would come out in an ExceptionGroup.
                    raised = error
                self._engine = None
                engine.stop(graceful=raised is None or isinstance(raised, Exception))
        finally:
            try:
                await engine.store.close()
            finally:
                engine.runtime.close(engine.store.close_store)  # in case that was cancelled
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
        await self._open_engine().idle()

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

    async def sessions(
        self,
        *,
        prefix: str = "",
        recent_first: bool = False,
        after: str | SessionInfo = "",
        limit: int | None = None,
    ) -> list[SessionInfo]:
        """The stored sessions whose ids start with `prefix`, by id or by their latest item.

        To page, pass the last row, or its id, as `after`.
        """
        check_count("limit", limit)
        return await catalogue.listed(self._open_engine(), prefix, recent_first, after, limit)

    async def expire(self, idle_for: timedelta | float) -> int:
        """Delete every session that has not been written for this long, and return how many.

        A session that any worker writes meanwhile stays. Cancelling leaves some undeleted.
        """
        seconds = idle_for.total_seconds() if isinstance(idle_for, timedelta) else idle_for
        if not seconds >= 0:
            raise InvalidInput("idle_for must not be negative")
        engine = self._open_engine()
        return await catalogue.expire(engine, engine.runtime.now() - seconds)

    async def delete(self, prefix: str) -> int:
        """Delete every session whose id starts with `prefix`, and return how many.

        Cancelling leaves some undeleted.
        """
        if not prefix:
            raise InvalidInput("an empty prefix would delete every session; expire(0) does that")
        return await catalogue.delete(self._open_engine(), prefix)
