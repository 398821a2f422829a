"""The queues in which requests wait for the store, and how much one batch takes."""

from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

from coordinator.runtime.batch import Pending

Request = TypeVar("Request")
Answer = TypeVar("Answer", contravariant=True)

MAX_WRITES = 500
MAX_ROWS = 2_000
MAX_BYTES = 4 * 2**20


class Waiter(Protocol[Answer]):
    def set(self, value: Answer, /) -> None: ...
    def fail(self, error: BaseException, /) -> None: ...


class Lane(Generic[Request, Answer]):
    """Requests of one kind. A pair for each would be one more object for the garbage collector."""

    def __init__(self, most_per_batch: int) -> None:
        self.requests: list[Request] = []
        self.waiters: list[Waiter[Answer]] = []
        self._most = most_per_batch

    def take(self, waiters: list[Waiter[Any]]) -> Sequence[Request]:
        """The next batch's requests. Their waiters are added to `waiters`."""
        if not self.requests:
            return ()
        requests = self.requests[: self._most]
        waiters += self.waiters[: self._most]
        del self.requests[: self._most], self.waiters[: self._most]
        return requests


class WriteLane(Lane[Pending, bool]):
    def __init__(self) -> None:
        super().__init__(MAX_WRITES)

    def take(self, waiters: list[Waiter[Any]]) -> Sequence[Pending]:
        """The oldest write, however large, and those after it that fit in `MAX_ROWS` and
        `MAX_BYTES`. So small writes pass large ones, but never one of their own session."""
        taken: list[Pending] = []
        passed: list[int] = []
        seen: set[str] = set()
        rows = size = 0
        for n, pending in enumerate(self.requests):
            if len(taken) == self._most:
                break
            write = pending.write
            count = len(write.rows) + len(write.doomed)
            fits = rows + count <= MAX_ROWS and size + pending.size <= MAX_BYTES
            if taken and (not fits or write.session_id in seen):
                passed.append(n)
            else:
                if taken:
                    rows, size = rows + count, size + pending.size
                taken.append(pending)
                waiters.append(self.waiters[n])
            seen.add(write.session_id)
        looked_at = len(taken) + len(passed)
        self.requests[:looked_at] = [self.requests[n] for n in passed]
        self.waiters[:looked_at] = [self.waiters[n] for n in passed]
        return taken
