"""Share a few compaction slots: accounts take turns, and within one the most urgent goes first."""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from typing import NamedTuple

import anyio

from coordinator.runtime.reply import NewReply, Reply

LONGEST_PAUSE = 3_600.0
SPARE_SHARE = 1 / 4
"""Of the slots, which no one account can take where there may be others."""


class _Waiter(NamedTuple):
    account: Hashable
    urgency: float
    granted: Reply[None]


class Scheduler:
    def __init__(self, slots: int, many_accounts: bool, new_reply: NewReply) -> None:
        self._slots = slots
        self._most_each = max(1, int(slots * (1 - SPARE_SHARE))) if many_accounts else slots
        self._waiting: dict[str, _Waiter] = {}
        self._lines: OrderedDict[Hashable, list[tuple[float, int, str]]] = OrderedDict()
        """A heap for each account, with outdated rows left in until they come up."""
        self._arrivals = itertools.count()
        self._paused_until: dict[Hashable, float] = {}
        self._running: Counter[Hashable] = Counter()
        self._new_reply = new_reply
        self.running = 0

    @asynccontextmanager
    async def slot(self, session_id: str, account: Hashable, urgency: float) -> AsyncIterator[None]:
        """A paused account waits without a slot."""
        while True:
            await self.wait_out_pause(account)
            waiter = _Waiter(account, urgency, self._new_reply())
            self._enqueue(session_id, waiter)
            self._grant()
            try:
                await waiter.granted.wait()
                if account not in self._paused_until:
                    yield
                    return
            finally:
                if self._waiting.pop(session_id, None) is None:
                    self.running -= 1
                    self._running -= Counter([account])
                    self._grant()

    def raise_urgency(self, session_id: str, urgency: float) -> None:
        if (waiter := self._waiting.get(session_id)) and urgency > waiter.urgency:
            self._enqueue(session_id, waiter._replace(urgency=urgency))

    def pause(self, account: Hashable, seconds: float) -> None:
        now = anyio.current_time()
        until = max(self._paused_until.get(account, now), now + min(seconds, LONGEST_PAUSE))
        self._paused_until = {a: t for a, t in self._paused_until.items() if t > now}
        self._paused_until[account] = until

    async def wait_out_pause(self, account: Hashable) -> None:
        while (until := self._paused_until.get(account)) is not None:
            if anyio.current_time() < until:
                await anyio.sleep_until(until)
            else:
                del self._paused_until[account]

    def _enqueue(self, session_id: str, waiter: _Waiter) -> None:
        self._waiting[session_id] = waiter
        line = self._lines.setdefault(waiter.account, [])
        heapq.heappush(line, (-waiter.urgency, next(self._arrivals), session_id))
        if len(line) > 2 * len(self._waiting) + 64:
            line[:] = [row for row in line if self._is_current(waiter.account, row)]
            heapq.heapify(line)

    def _is_current(self, account: Hashable, row: tuple[float, int, str]) -> bool:
        waiter = self._waiting.get(row[2])
        return waiter is not None and (waiter.account, waiter.urgency) == (account, -row[0])

    def _grant(self) -> None:
        while self.running < self._slots:
            free = (
                line for line in self._lines.items() if self._running[line[0]] < self._most_each
            )
            account, line = next(free, (None, None))
            if line is None:
                return
            if self._is_current(account, row := heapq.heappop(line)):
                self.running += 1
                self._running[account] += 1
                self._waiting.pop(row[2]).granted.set(None)
                self._lines.move_to_end(account)
            if not line:
                del self._lines[account]
