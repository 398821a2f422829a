"""The thread that makes a host's store calls.

A hop through `anyio.to_thread` or an executor costs as much as a commit to a fast disk.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from coordinator.runtime.reply import Loop, Reply

T = TypeVar("T")

HANDOVER_SECONDS = 0.003


class StoreThread:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._replies: SimpleQueue[Reply[Any] | None] = SimpleQueue()
        self._calls: dict[Reply[Any], Callable[[], Any]] = {}
        self._thread: threading.Thread | None = None
        self._sent = self._finished = 0
        self._last: Callable[[], None] = lambda: None
        self._handover = threading.Lock()
        self.store_hands_back = False
        """It calls `hand_back` once its request is on its way. Otherwise we do as it starts."""

    @property
    def idle(self) -> bool:
        return self._sent == self._finished

    async def run(self, call: Callable[[], T], busy: bool) -> T:
        """Cancelling drops a call that has not begun, and abandons one that has.

        A `busy` loop would keep the GIL for 5 ms while the store waits, so it hands it over.
        """
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="store", daemon=True)
            self._thread.start()
        reply: Reply[T] = self._loop.new_reply()
        self._calls[reply] = call
        self._sent += 1
        self._handover.acquire(blocking=False)
        self._replies.put(reply)
        if busy:
            self._handover.acquire(timeout=HANDOVER_SECONDS)
        try:
            return await reply.wait()
        finally:
            self._calls.pop(reply, None)

    def hand_back(self) -> None:
        if self._handover.locked():
            self._handover.release()

    def close(self, last: Callable[[], None]) -> None:
        """The thread ends with `last`, which no cancellation can drop."""
        self._last = last
        self._replies.put(None)

    def _serve(self) -> None:
        while (reply := self._replies.get()) is not None:
            if not self.store_hands_back:
                self.hand_back()
            self._answer(reply)
        with suppress(Exception):  # nobody is left to tell
            self._last()

    def _answer(self, reply: Reply[Any]) -> None:
        deliver: Callable[[Any], None]
        try:
            deliver, answer = reply.set, self._calls.pop(reply, lambda: None)()
        except BaseException as error:
            deliver, answer = reply.fail, error
        self._finished += 1
        self.hand_back()
        with suppress(RuntimeError):  # an abandoned call can outlive the loop
            self._loop.call_from_thread(deliver, answer)
