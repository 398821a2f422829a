"""One trip to the store: the blocking half of group commit, where faults are told apart."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from coordinator.core.records import decode_head
from coordinator.core.state import RECENT_WRITERS
from coordinator.errors import StoreError, StoreUnavailable
from coordinator.stores.protocol import Page, Read, Store, Write

Call = Callable[[Store], Any]
Stage = Callable[[Sequence[Any]], Sequence[Any]]


class Check(msgspec.Struct, gc=False):
    session_id: str
    version: int


class Trip:
    """`answers` follows the order of the requests, and any of them may be a `StoreError`. Writes
    and checks are answered True if the version was still the expected one."""

    def __init__(
        self,
        store: Store,
        writer: int,
        writes: Sequence[Write],
        checks: Sequence[Check],
        reads: Sequence[Read],
        calls: Sequence[Call],
    ) -> None:
        self._store = store
        self._writer = writer
        self.writes, self.checks, self.reads, self.calls = writes, checks, reads, calls
        self._tries = 0
        self.answers: list[Any] = []

    def make(self) -> None:
        """After `StoreUnavailable`, calling it again goes on from the first missing answer."""
        self._tries += 1
        done = len(self.answers)
        stages: tuple[tuple[Sequence[Any], Stage], ...] = (
            (self.writes, self._commit),
            (self.checks, self._check),
            (self.reads, self._store.read),
            (self.calls, self._call),
        )
        for requests, stage in stages:
            if done < len(requests):
                self._isolating(requests[done:], stage)
            done = max(0, done - len(requests))

    def _isolating(self, requests: Sequence[Any], stage: Stage) -> None:
        """Halve a group that the store refuses, so that one bad request fails alone."""
        try:
            answers = stage(requests)
        except StoreUnavailable:
            raise
        except BaseException as error:
            if len(requests) > 1:
                half = len(requests) // 2
                self._isolating(requests[:half], stage)
                self._isolating(requests[half:], stage)
                return
            answers = [_as_store_error(error)]
        if len(answers) != len(requests):
            answers = [StoreError("the store gave the wrong number of answers")] * len(requests)
        self.answers += answers

    def _commit(self, writes: Sequence[Write]) -> list[bool | StoreError]:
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

    def _check(self, checks: Sequence[Check]) -> list[bool]:
        stale = self._store.stale({check.session_id: check.version for check in checks})
        return [check.session_id not in stale for check in checks]

    def _call(self, calls: Sequence[Call]) -> list[Any]:
        [call] = calls
        return [call(self._store)]


def _as_store_error(error: BaseException) -> StoreError:
    if isinstance(error, StoreError):
        return error
    wrapped = StoreUnavailable(f"the store raised {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped
