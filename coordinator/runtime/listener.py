"""Deliver events to `on_event` from a queue, so that no listener can slow or break a session."""

import inspect
import logging
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

import anyio

from coordinator.events import (
    CompactionDiscarded,
    CompactionFailed,
    CompactionStalled,
    Event,
    RunsDying,
)
from coordinator.outcomes import RUNS_KEEP_DYING, Reason
from coordinator.runtime.environment import Runtime
from coordinator.runtime.hooks import contained, settle

OnEvent = Callable[[Event], object]

FLUSH_SECONDS = 1.0

logger = logging.getLogger("coordinator")


class Listener:
    def __init__(self, on_event: OnEvent | None, runtime: Runtime, capacity: int) -> None:
        self._on_event = on_event
        self._runtime = runtime
        self._capacity = capacity
        self._queue: deque[Event] = deque()
        self._changed = anyio.Event()
        self.counts: Counter[type[Event]] = Counter()
        self.dropped = 0

    def emit(self, event: Event) -> None:
        self.counts[type(event)] += 1
        if isinstance(event, CompactionStalled):
            logger.warning(
                "session %r is past its trigger but is not being compacted (%s): %s",
                *(event.session_id, event.reason, event.reason.explanation),
            )
        elif isinstance(event, CompactionFailed):
            logger.warning("compaction of session %r failed: %s", event.session_id, event.error)
        elif isinstance(event, CompactionDiscarded) and event.reason is Reason.HOST_CLOSED:
            explanation = event.reason.explanation
            logger.warning("compaction of session %r stopped: %s", event.session_id, explanation)
        elif isinstance(event, RunsDying):
            logger.warning("session %r: %s", event.session_id, RUNS_KEEP_DYING)
        if self._on_event is None:
            return
        if len(self._queue) < self._capacity:
            self._queue.append(event)
            self._signal()
        else:
            self.dropped += 1

    async def flush(self) -> None:
        with anyio.move_on_after(FLUSH_SECONDS):
            while self._queue:
                await self._changed.wait()

    async def run(self) -> None:
        if (on_event := self._on_event) is None:
            return
        thread = anyio.CapacityLimiter(1)
        while True:
            while not self._queue:
                await self._changed.wait()
            if inspect.iscoroutinefunction(on_event):
                results = _call_each(on_event, [self._queue[0]])
            else:
                call = partial(_call_each, on_event, list(self._queue))
                results = await self._runtime.run_blocking(call, thread)
            for result in results:
                try:
                    with contained():
                        await settle(result)
                except Exception as error:
                    _report(error)
                self._queue.popleft()
            self._signal()

    def _signal(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()


def _call_each(on_event: OnEvent, events: list[Event]) -> list[object]:
    results: list[object] = []
    for event in events:
        try:
            results.append(on_event(event))
        except BaseException as error:
            _report(error)
            results.append(None)
    return results


def _report(error: BaseException) -> None:
    logger.error("on_event raised", exc_info=error)
