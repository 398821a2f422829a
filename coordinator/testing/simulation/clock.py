"""Virtual time. Trio asks how long to sleep only when no task can run, and we jump there."""

from heapq import heappop, heappush
from itertools import count
from typing import Any

import trio
from trio.lowlevel import Abort, Task

PATIENCE_SECONDS = 60


class VirtualClock(trio.abc.Clock):
    def __init__(self) -> None:
        self.now = 0.0
        self._alarms: list[tuple[float, int]] = []
        self._sleepers: dict[int, Task] = {}
        self._numbers = count()

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self.now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        alarms = self._alarms
        self.now = max(self.now, min(deadline, alarms[0][0] if alarms else deadline, self.now + 1))
        if self.now > 2 * PATIENCE_SECONDS:
            raise TimeoutError("a host does not shut down, even when cancelled")
        while alarms and alarms[0][0] <= self.now:
            if sleeper := self._sleepers.pop(heappop(alarms)[1], None):
                trio.lowlevel.reschedule(sleeper)
        return 0

    async def sleep(self, seconds: float) -> None:
        """A run sleeps hundreds of times, and `trio.sleep` makes a cancel scope for each."""
        number = next(self._numbers)
        self._sleepers[number] = trio.lowlevel.current_task()
        heappush(self._alarms, (self.now + seconds, number))

        def abort(_: Any) -> Abort:
            del self._sleepers[number]
            return Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(abort)
