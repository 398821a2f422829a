"""One trip to the store: the blocking half of group commit, where faults are told apart."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from coordinator.errors import StoreError, StoreUnavailable
from coordinator.stores.protocol import Page, Read, Refusal, Store, Write

Call = Callable[[Store], Any]
Stage = Callable[[Sequence[Any]], Sequence[Any]]
Landed = Callable[[int, Write, Page], bool | StoreError]
"""Says from a session's page whether this writer's write was applied."""

UNREAD = object()
"""The answer to a read that the store had no room for."""

_WRONG_COUNT = "the store gave the wrong number of answers"


class Pending(msgspec.Struct, gc=False, eq=False):
    """A write, and what has happened to it so far."""

    write: Write
    writer: int
    size: int
    in_doubt: bool = False
    """A try went unanswered, so it may have been applied."""
    locked_since: float | None = None


class Check(msgspec.Struct, gc=False):
    session_id: str
    version: int


class Batch:
    """`answers` follows the order of the requests, and any of them may be a `StoreError`. Writes
    and checks are answered True if the version was still the expected one. A write may also get
    `Refusal.LOCKED`, and a read `UNREAD`."""

    def __init__(
        self,
        store: Store,
        landed: Landed,
        writes: Sequence[Pending],
        checks: Sequence[Check],
        reads: Sequence[Read],
        calls: Sequence[Call],
    ) -> None:
        self._store = store
        self._landed = landed
        self.writes, self.checks, self.reads, self.calls = writes, checks, reads, calls
        self.answers: list[Any] = []

    def make(self) -> None:
        """After `StoreUnavailable`, calling it again goes on from the first missing answer."""
        done = len(self.answers)
        stages: tuple[tuple[Sequence[Any], Stage], ...] = (
            (self.writes, self._commit),
            (self.checks, self._check),
            (self.reads, self._read),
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
            answers = [StoreError(_WRONG_COUNT)] * len(requests)
        self.answers += answers

    def _commit(self, batch: Sequence[Pending]) -> list[bool | Refusal | StoreError]:
        doubts = [pending for pending in batch if pending.in_doubt]
        try:
            refused = self._store.commit([pending.write for pending in batch])
            answers: dict[str, bool | Refusal | StoreError] = {
                session_id: why if why is Refusal.LOCKED else why is Refusal.REPEATED
                for session_id, why in refused.items()
            }
        except BaseException as error:
            if isinstance(error, StoreUnavailable) or not isinstance(error, StoreError):
                doubt(batch)  # an error that we do not know may have come after the commit
            elif doubts and len(batch) == 1:
                return [StoreUnavailable(str(error))]  # an earlier try may have landed
            raise
        # The conflict may be with our own earlier try, whose answer was lost.
        doubts = [pending for pending in doubts if answers.get(pending.write.session_id) is False]
        try:
            while doubts:
                pages = self._store.read([Read(pending.write.session_id) for pending in doubts])
                if not pages:
                    raise StoreError(_WRONG_COUNT)
                for pending, page in zip(doubts, pages, strict=False):
                    write = pending.write
                    answers[write.session_id] = self._landed(pending.writer, write, page)
                del doubts[: len(pages)]
        except BaseException as error:
            doubt(batch)  # all of it is tried again
            if isinstance(error, StoreError):
                raise StoreUnavailable(str(error)) from None
            raise
        return [answers.get(pending.write.session_id, True) for pending in batch]

    def _read(self, reads: Sequence[Read]) -> list[object]:
        pages = self._store.read(reads)
        return [*pages, *[UNREAD] * (len(reads) - len(pages))] if pages else []

    def _check(self, checks: Sequence[Check]) -> list[bool]:
        stale = self._store.stale({check.session_id: check.version for check in checks})
        return [check.session_id not in stale for check in checks]

    def _call(self, calls: Sequence[Call]) -> list[Any]:
        [call] = calls
        return [call(self._store)]


def doubt(batch: Sequence[Pending]) -> None:
    for pending in batch:
        pending.in_doubt = True


def _as_store_error(error: BaseException) -> StoreError:
    if isinstance(error, StoreError):
        return error
    wrapped = StoreUnavailable(f"the store raised {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped
