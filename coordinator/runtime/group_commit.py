"""Group commit: all waiting sessions share one trip to the store, and one transaction.

Batches are retried and given up here, once for every store.
"""

import copy
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import msgspec

from coordinator.errors import HostClosed, StoreError, StoreUnavailable
from coordinator.runtime.backoff import LONGEST_PAUSE, doubling
from coordinator.runtime.batch import UNREAD, Batch, Call, Check, Landed, Pending, doubt
from coordinator.runtime.environment import Runtime
from coordinator.runtime.lanes import Lane, Request, Waiter, WriteLane
from coordinator.runtime.reply import Reply
from coordinator.runtime.sweeper import Sweeper
from coordinator.stores.protocol import Page, Read, Refusal, Remote, Store, Write, size_of
from coordinator.stores.sqlite import SQLiteStore

T = TypeVar("T")

MAX_INLINE_CHECKS = 32
MAX_READS = 64
FIRST_PAUSE = 0.005
SHIFT = 1 / 100
"""The share of its patience that a batch may lose by sharing a timer."""
NO_ANSWER = "it did not answer"


class _WriteWaiter(msgspec.Struct, gc=False):
    """A write in doubt may land after it has failed. Later writes then need another writer's name,
    or it could be taken for one of them."""

    store: "GroupCommit"
    pending: Pending
    waiter: Waiter[bool]

    def set(self, current: bool, /) -> None:
        self.waiter.set(current)

    def fail(self, error: BaseException, /) -> None:
        if self.pending.in_doubt:
            self.store.draw_writer()
        self.waiter.fail(error)


class GroupCommit:
    def __init__(self, store: Store, runtime: Runtime, patience: float, landed: Landed) -> None:
        self._store = store
        self._landed = landed
        self._in_memory = type(store) is SQLiteStore and store.in_memory
        self._runtime = runtime
        if isinstance(store, Remote):
            store.on_sent = runtime.store_thread.hand_back
            runtime.store_thread.store_hands_back = True
        self._patience = patience
        self._writes = WriteLane()
        self._checks: Lane[Check, bool] = Lane(sys.maxsize)
        self._reads: Lane[Read, Page] = Lane(MAX_READS)
        self._calls: Lane[Call, Any] = Lane(1)  # or one that failed would repeat the others
        self._lanes = (self._writes, self._checks, self._reads, self._calls)
        self._travelling: list[Waiter[Any]] = []
        """The waiters of the batch under way, in the order of its answers."""
        self._locked: dict[Pending, Waiter[bool]] = {}
        """Writes that wait to be tried again."""
        self._tasks = anyio.create_task_group()
        self._sweeper = Sweeper(self.call)
        self._trouble = NO_ANSWER
        self._bell = runtime.new_bell()
        self._closed = self._store_closed = False
        self.draw_writer()
        self.commits = self.writes = self.conflicts = 0

    def draw_writer(self) -> None:
        self.writer = self._runtime.draw(62)

    def write(self, write: Write, waiter: Waiter[bool]) -> None:
        pending = Pending(write, self.writer, size_of(write))
        self._queue(self._writes, pending, _WriteWaiter(self, pending, waiter))

    def check(self, session_id: str, version: int, waiter: Waiter[bool]) -> None:
        self._queue(self._checks, Check(session_id, version), waiter)

    async def read(self, read: Read) -> Page:
        reply: Reply[Page] = self._runtime.new_reply()
        self._queue(self._reads, read, reply)
        return await reply.wait()

    async def call(self, call: Callable[[Store], T]) -> T:
        """Make one store call of its own, which must be safe to repeat."""
        reply: Reply[T] = self._runtime.new_reply()
        self._queue(self._calls, call, reply)
        return await reply.wait()

    def wake_sweeper(self) -> None:
        self._sweeper.wake()

    async def finish_sweeping(self) -> None:
        """Return when no doomed row is left, or the store cannot delete them. Needs `run`."""
        await self._sweeper.finish()

    def _queue(self, lane: Lane[Request, T], request: Request, waiter: Waiter[T]) -> None:
        lane.requests.append(request)
        lane.waiters.append(waiter)
        self._bell.ring()
        if self._closed:
            _fail(self._abandon(), HostClosed("the host is closed"))

    async def open(self) -> None:
        with anyio.move_on_after(self._patience):
            return await self._persist(self._store.open)
        raise self._give_up()

    async def close(self) -> None:
        with anyio.move_on_after(self._patience, shield=True) as wait:
            await self._runtime.run_in_store_thread(self.close_store)
        if wait.cancelled_caught:
            self._store.interrupt()

    def close_store(self) -> None:
        """On the store's thread. Only the first call does anything."""
        if not self._store_closed:
            self._store_closed = True
            self._store.close()

    async def run(self) -> None:
        try:
            async with self._tasks:
                self._tasks.start_soon(self._sweeper.run)
                while True:
                    if not self._has_work():
                        await self._bell.wait()
                    await self._work_a_shift()
        finally:
            self._closed = True
            _fail(self._abandon(), HostClosed("the host closed before the store answered"))

    async def _work_a_shift(self) -> None:
        """Batches that start close together share a timer, as setting one slows a lone write."""
        with anyio.move_on_after(self._patience):
            last_start = anyio.current_time() + self._patience * SHIFT
            while True:
                batch = self._take()
                if not self._made_inline(batch):
                    await self._persist(batch.make)
                self._deliver(batch)
                if not self._has_work():
                    await self._bell.wait()
                if anyio.current_time() >= last_start:
                    return
        if self._travelling:
            error = self._give_up()
            doubt(batch.writes)  # a commit that we gave up on may yet land
            self._deliver(batch)
            # What queued meanwhile would wait as long again.
            _fail(self._abandon(), error)

    def _has_work(self) -> bool:
        writes, checks, reads, calls = self._lanes
        return bool(writes.requests or checks.requests or reads.requests or calls.requests)

    def _take(self) -> Batch:
        return Batch(
            self._store,
            self._landed,
            self._writes.take(self._travelling),
            self._checks.take(self._travelling),
            self._reads.take(self._travelling),
            self._calls.take(self._travelling),
        )

    def _abandon(self) -> list[Waiter[Any]]:
        """Drop every request, and hand back the waiters."""
        waiters, self._travelling = self._travelling, []
        waiters += self._locked.values()
        self._locked.clear()
        for lane in self._lanes:
            waiters += lane.waiters
            lane.requests.clear()
            lane.waiters.clear()
        return waiters

    def _made_inline(self, batch: Batch) -> bool:
        """Asking a database in memory about a few sessions takes less time than waking the
        thread. A file is another process's, which the loop must never wait for."""
        if batch.writes or batch.reads or batch.calls or len(batch.checks) > MAX_INLINE_CHECKS:
            return False
        if self._in_memory and self._runtime.store_thread.idle:
            with suppress(StoreUnavailable):
                batch.make()
                return True
        return False

    def _deliver(self, batch: Batch) -> None:
        answers = batch.answers.copy()  # the thread of an abandoned batch may still add to them
        first_read = len(batch.writes) + len(batch.checks)
        for n, (waiter, answer) in enumerate(zip(self._travelling, answers, strict=False)):
            if isinstance(answer, StoreError):
                waiter.fail(answer)
            elif answer is UNREAD:
                self._queue(self._reads, batch.reads[n - first_read], waiter)
            elif answer is Refusal.LOCKED and n < first_read:
                self._put_off(batch.writes[n], waiter)
            else:
                self.conflicts += answer is False and n < first_read
                waiter.set(answer)
        del self._travelling[: len(answers)]
        if batch.writes:
            self.commits += 1
            self.writes += len(batch.writes)
            if any(_may_delete(pending.write) for pending in batch.writes):
                self._sweeper.wake()

    def _put_off(self, pending: Pending, waiter: Waiter[bool]) -> None:
        """A locked session waits by itself, for as long again as it has waited so far."""
        if pending.locked_since is None:
            pending.locked_since = anyio.current_time()
        waited = anyio.current_time() - pending.locked_since
        if waited < self._patience:
            self._locked[pending] = waiter
            pause = min(waited, LONGEST_PAUSE, self._patience - waited)
            self._tasks.start_soon(self._try_again, pending, max(pause, FIRST_PAUSE))
            return
        waiter.fail(
            StoreUnavailable(
                f"another transaction kept the session {pending.write.session_id!r} locked "
                f"for {self._patience:g} s"
            )
        )

    async def _try_again(self, pending: Pending, pause: float) -> None:
        await anyio.sleep(pause)
        if (waiter := self._locked.pop(pending, None)) is not None:
            self._queue(self._writes, pending, waiter)

    async def _persist(self, call: Callable[[], None]) -> None:
        """Try until the store is available, or this is cancelled."""
        pauses, self._trouble = doubling(FIRST_PAUSE), NO_ANSWER
        while True:
            try:
                return await self._runtime.run_in_store_thread(call, len(self._travelling) > 1)
            except StoreUnavailable as error:
                self._trouble = str(error)
            await anyio.sleep(next(pauses))

    def _give_up(self) -> StoreUnavailable:
        self._store.interrupt()
        return StoreUnavailable(
            f"the store was unavailable for {self._patience:g} s: {self._trouble}"
        )


def _may_delete(write: Write) -> bool:
    return bool(write.doomed) or write.head is None or write.metadata is not None


def _fail(waiters: Iterable[Waiter[Any]], error: Exception) -> None:
    for waiter in waiters:
        waiter.fail(copy.copy(error))
