"""Group commit: all waiting sessions share one trip to the store, and one transaction.

This is also where store faults are handled, once for every store.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import anyio
import msgspec

from coordinator.core.records import decode_head
from coordinator.core.state import RECENT_WRITERS
from coordinator.errors import HostClosed, StoreError, StoreUnavailable
from coordinator.reply import Loop, Reply
from coordinator.runtime import Runtime
from coordinator.stores.protocol import Page, Read, Store, Write
from coordinator.stores.sqlite import SQLiteStore

T = TypeVar("T")
Answer = TypeVar("Answer", contravariant=True)

MAX_WRITES = 500
MAX_INLINE_CHECKS = 32
MAX_READS = 64
FIRST_PAUSE, LONGEST_PAUSE = 0.005, 0.5


class Waiter(Protocol[Answer]):
    def set(self, value: Answer, /) -> None: ...
    def fail(self, error: BaseException, /) -> None: ...


class Batch(msgspec.Struct):
    """One trip. Writes and checks are answered True if the version was still the expected one."""

    writes: list[tuple[Write, Waiter[bool]]] = []
    checks: list[tuple[str, int, Waiter[bool]]] = []
    reads: list[tuple[Read, Waiter[Page]]] = []
    calls: list[tuple[Callable[[Store], Any], Waiter[Any]]] = []


class GroupCommit:
    def __init__(self, store: Store, runtime: Runtime, patience: float) -> None:
        self._store = store
        self._local = type(store) is SQLiteStore
        self._runtime = runtime
        self._patience = patience
        self._new_reply = Loop().new_reply
        self._next = Batch()
        self._wake: Reply[None] | None = None
        self._closed = False
        self.writer = self._new_writer()
        self.commits = self.writes = self.conflicts = 0

    def write(self, write: Write, waiter: Waiter[bool]) -> None:
        self._next.writes.append((write, waiter))
        self._notify()

    def check(self, session_id: str, version: int, waiter: Waiter[bool]) -> None:
        self._next.checks.append((session_id, version, waiter))
        self._notify()

    async def read(self, read: Read) -> Page:
        reply: Reply[Page] = self._new_reply()
        self._next.reads.append((read, reply))
        self._notify()
        return await reply.wait()

    async def call(self, call: Callable[[Store], T]) -> T:
        """Make one store call of its own, which must be safe to repeat."""
        reply: Reply[T] = self._new_reply()
        self._next.calls.append((call, reply))
        self._notify()
        return await reply.wait()

    def _notify(self) -> None:
        if self._wake is not None:
            wake, self._wake = self._wake, None
            wake.set(None)
        elif self._closed:
            _fail(self._take(everything=True), HostClosed("the host is closed"))

    async def open(self) -> None:
        await self._persist(self._store.open)

    async def close(self) -> None:
        with anyio.move_on_after(self._patience, shield=True):
            await self._runtime.run_in_store_thread(self._store.close)

    async def run(self) -> None:
        batch = Batch()
        try:
            while True:
                waiting = self._next
                if not (waiting.writes or waiting.checks or waiting.reads or waiting.calls):
                    self._wake = self._new_reply()
                    await self._wake.wait()
                batch = self._take()
                await self._serve(batch)
                batch = Batch()
        finally:
            self._closed, self._wake = True, None
            for unanswered in (batch, self._take(everything=True)):
                _fail(unanswered, HostClosed("the host closed before the store answered"))

    def _take(self, *, everything: bool = False) -> Batch:
        batch, rest = self._next, Batch()
        if not everything:
            batch.writes, rest.writes = batch.writes[:MAX_WRITES], batch.writes[MAX_WRITES:]
            batch.reads, rest.reads = batch.reads[:MAX_READS], batch.reads[MAX_READS:]
        self._next = rest
        return batch

    async def _serve(self, batch: Batch) -> None:
        trip = _Trip(self._store, batch, self.writer)
        try:
            if not self._served_inline(batch, trip):
                await self._persist(trip.make)
        except StoreUnavailable as error:
            # A commit that we gave up on may yet land, and must not be taken for a later one.
            self.writer = self._new_writer()
            answers = list(trip.answers)
            self._deliver(answers)
            _fail(batch, error, skip=len(answers))
            # What queued meanwhile bears the old writer's name, and would wait as long again.
            _fail(self._take(everything=True), error)
        else:
            self._deliver(trip.answers)
        if batch.writes:
            self.commits += 1
            self.writes += len(batch.writes)

    def _served_inline(self, batch: Batch, trip: "_Trip") -> bool:
        """Asking a local file about a few sessions takes less time than waking the thread."""
        if batch.writes or batch.reads or batch.calls or len(batch.checks) > MAX_INLINE_CHECKS:
            return False
        if self._local and self._runtime.store_thread.idle:
            with suppress(StoreUnavailable):
                trip.make()
                return True
        return False

    def _deliver(self, answers: Sequence[tuple[Waiter[Any], Any]]) -> None:
        for waiter, answer in answers:
            if isinstance(answer, StoreError):
                waiter.fail(answer)
            else:
                self.conflicts += answer is False
                waiter.set(answer)

    async def _persist(self, call: Callable[[], None]) -> None:
        pause, cause = FIRST_PAUSE, "it did not answer"
        with anyio.move_on_after(self._patience):
            while True:
                try:
                    return await self._runtime.run_in_store_thread(call)
                except StoreUnavailable as error:
                    cause = str(error)
                await anyio.sleep(pause)
                pause = min(pause * 2, LONGEST_PAUSE)
        self._store.interrupt()
        raise StoreUnavailable(f"the store was unavailable for {self._patience:g} s: {cause}")

    def _new_writer(self) -> int:
        return self._runtime.draw(62)


def _fail(batch: Batch, error: Exception, skip: int = 0) -> None:
    requests: list[tuple[Any, ...]] = [*batch.writes, *batch.checks, *batch.reads, *batch.calls]
    for request in requests[skip:]:
        request[-1].fail(copy.copy(error))


class _Trip:
    """The blocking half. After a fault, `make` goes on from the first request with no answer."""

    def __init__(self, store: Store, batch: Batch, writer: int) -> None:
        self._store = store
        self._batch = batch
        self._writer = writer
        self._tries = 0
        self.answers: list[tuple[Waiter[Any], Any]] = []

    def make(self) -> None:
        self._tries += 1
        batch, done = self._batch, len(self.answers)
        stages: list[tuple[Sequence[Any], Callable[[Sequence[Any]], Sequence[Any]]]] = [
            (batch.writes, self._commit),
            (batch.checks, self._check),
            (batch.reads, self._read),
            *(([call], self._call) for call in batch.calls),
        ]
        for requests, stage in stages:
            if done < len(requests):
                self._isolating(requests[done:], stage)
            done = max(0, done - len(requests))

    def _isolating(
        self, requests: Sequence[Any], stage: Callable[[Sequence[Any]], Sequence[Any]]
    ) -> None:
        """Halve a group that the store refuses, so that one bad request fails alone."""
        try:
            results = stage(requests)
        except StoreUnavailable:
            raise
        except BaseException as error:
            if len(requests) > 1:
                half = len(requests) // 2
                self._isolating(requests[:half], stage)
                self._isolating(requests[half:], stage)
                return
            results = [_as_store_error(error)]
        self.answers += [(r[-1], result) for r, result in zip(requests, results, strict=True)]

    def _commit(self, requests: Sequence[tuple[Write, Any]]) -> list[bool | StoreError]:
        writes = [write for write, _ in requests]
        try:
            refused = self._store.commit(writes)
        except StoreUnavailable:
            raise
        except StoreError as error:
            if self._tries == 1 or len(writes) > 1:
                raise
            return [StoreUnavailable(str(error))]  # an earlier try may have landed
        except BaseException:
            self._tries += 1  # an error that we do not know may have come after the commit
            raise
        if not refused or self._tries == 1:
            return [write.session_id not in refused for write in writes]
        # The conflict may be with our own earlier try, whose answer was lost.
        doubts = [Read(write.session_id) for write in writes if write.session_id in refused]
        try:
            pages = iter(self._store.read(doubts))
        except StoreError as error:
            raise StoreUnavailable(str(error)) from None
        return [w.session_id not in refused or self._landed(w, next(pages)) for w in writes]

    def _landed(self, write: Write, page: Page) -> bool | StoreError:
        writers = decode_head(page.head).writers if page.head is not None else {}
        if self._writer in writers:
            return writers[self._writer] == write.version
        if len(writers) < RECENT_WRITERS or min(writers.values()) <= write.version:
            return False
        return StoreUnavailable(
            "a commit's answer was lost, and other workers have since hidden it"
        )

    def _check(self, requests: Sequence[tuple[str, int, Any]]) -> list[bool]:
        stale = self._store.stale({session_id: version for session_id, version, _ in requests})
        return [session_id not in stale for session_id, _, _ in requests]

    def _read(self, requests: Sequence[tuple[Read, Any]]) -> list[Page]:
        return self._store.read([read for read, _ in requests])

    def _call(self, requests: Sequence[tuple[Callable[[Store], Any], Any]]) -> list[Any]:
        return [call(self._store) for call, _ in requests]


def _as_store_error(error: BaseException) -> StoreError:
    if isinstance(error, StoreError):
        return error
    wrapped = StoreUnavailable(f"the store raised {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped
