"""Share a few compaction slots among all sessions, the most urgent first."""

import heapq
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from coordinator.reply import NewReply, Reply

LONGEST_PAUSE = 3_600.0


class Scheduler:
    def __init__(self, slots: int, new_reply: NewReply) -> None:
        self._slots = slots
        self._waiting: dict[str, tuple[float, Reply[None]]] = {}
        self._heap: list[tuple[float, int, str]] = []
        self._arrivals = itertools.count()
        self._paused_until = float("-inf")
        self._new_reply = new_reply
        self.running = 0

    @asynccontextmanager
    async def slot(self, session_id: str, urgency: float) -> AsyncIterator[None]:
        granted: Reply[None] = self._new_reply()
        self._enqueue(session_id, urgency, granted)
        self._grant()
        try:
            await granted.wait()
            await self.wait_out_pause()
            yield
        finally:
            if self._waiting.pop(session_id, None) is None:
                self.running -= 1
                self._grant()

    def raise_urgency(self, session_id: str, urgency: float) -> None:
        if (waiting := self._waiting.get(session_id)) and urgency > waiting[0]:
            self._enqueue(session_id, urgency, waiting[1])

    def pause(self, seconds: float) -> None:
        until = anyio.current_time() + min(seconds, LONGEST_PAUSE)
        self._paused_until = max(self._paused_until, until)

    async def wait_out_pause(self) -> None:
        while anyio.current_time() < self._paused_until:
            await anyio.sleep_until(self._paused_until)

    def _enqueue(self, session_id: str, urgency: float, granted: Reply[None]) -> None:
        self._waiting[session_id] = (urgency, granted)
        heapq.heappush(self._heap, (-urgency, next(self._arrivals), session_id))
        if len(self._heap) > 2 * len(self._waiting) + 64:
            self._heap = [row for row in self._heap if self._is_current(row)]
            heapq.heapify(self._heap)

    def _is_current(self, row: tuple[float, int, str]) -> bool:
        return row[2] in self._waiting and self._waiting[row[2]][0] == -row[0]

    def _grant(self) -> None:
        while self._waiting and self.running < self._slots:
            if self._is_current(row := heapq.heappop(self._heap)):
                self.running += 1
                self._waiting.pop(row[2])[1].set(None)
