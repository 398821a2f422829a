"""One call of `respond` or `stream`: the service's side of it, and the reader of its stream."""

from collections.abc import Callable
from typing import Any

import trio

from coordinator import Stream
from coordinator.errors import ErrorInReply
from coordinator.testing.simulation import apis, streams
from coordinator.testing.simulation.checker import Refused, TooLong
from coordinator.testing.simulation.conversation import Conversation
from coordinator.testing.simulation.history import Operation
from coordinator.testing.simulation.names import Item, Names, names_of
from coordinator.testing.simulation.refusals import Refusals
from coordinator.testing.simulation.visit import InDoubt

STOPS = ("break", "cancellation", "a broken upstream")


class Asking:
    def __init__(
        self, run: Conversation, call: Operation, reply: Names, opened: Callable[[], None]
    ) -> None:
        """`call` names what the turn has yet to store, and gains what its caller is given."""
        self._run, self._call, self._reply, self._opened = run, call, reply, opened
        self._world, self._unsaved = run.visit.world, call.names
        self.client = apis.client(run.api, self._serve)
        self.refusals = Refusals(run)
        self.was_served = False
        self._streams = False
        self._scope = trio.CancelScope()
        self._stop: str | None = None
        self._steps: list[streams.Step] = []
        self._stop_at = self._slow_at = 0
        self._upstream: streams.Upstream | None = None
        self._request: Names = ()

    async def _serve(self, request: list[Item]) -> Any:
        run, call, random = self._run, self._call, self._world.random
        self._opened()
        run.prepared(request)
        self._request = names_of(request)
        call.shows = (*(call.shows or ()), *self._request)
        try:
            self.refusals.admit(request)
            response = run.answer(request, self._reply)
        except (TooLong, Refused):
            call.refusals += 1
            raise
        self.was_served = True
        if not self._streams:
            await self._think()
            self._give(self._reply)
            return response
        steps = self._steps = streams.steps(run.api, response, self._reply)
        self._stop_at, self._slow_at = random.randrange(len(steps)), random.randrange(len(steps))
        sent = steps[: self._stop_at] if self._stop == "a broken upstream" else steps
        self._upstream = streams.Upstream(sent, self._before_event)
        return self._upstream

    async def _think(self) -> None:
        """The model's time is not time that the library made the call wait."""
        machine = self._run.visit.process.machine
        began = machine.seconds_at_rest()
        try:
            await self._run.think()
        finally:
            self._call.waited -= machine.seconds_at_rest() - began

    async def _before_event(self, index: int) -> None:
        if index == self._slow_at:
            await self._think()
        if self._stop == "cancellation" and index == self._stop_at:
            self._scope.cancel()
            await trio.lowlevel.checkpoint()

    def _give(self, names: Names) -> None:
        self._call.names = self._unsaved + names
        self._call.grounds = self._request

    async def read(self, stream: Stream) -> None:
        """Perhaps stop at a random event. The call then names just what must be stored."""
        world, call, process = self._world, self._call, self._run.visit.process
        self._streams = True
        self._stop = world.random.choice((None, None, *STOPS))
        given: list[streams.Step] = []
        disturbed = process.watch()
        try:
            with self._scope:
                async with stream:
                    await self._take_events(stream, given)
        except ErrorInReply:
            if self._stop != "a broken upstream" or not given or given[-1].kept is None:
                raise
        finally:
            call.cut = len(given) < len(self._steps)
            if self._upstream and not self._upstream.closed:
                world.history.alarm("10 bounded", "a stream was left open", call.session)
        # A stream that ends with an error of its own says nothing of how its write fared.
        call.silent = call.cut and (self._stop != "break" or not call.names)
        if self.was_served:
            counts, kept = world.history.counts, given[-1].kept if given else None
            counts[f"{self._run.api} stream"] += 1
            counts[f"stream stopped by {self._stop}"] += call.cut
            counts["stream stopped before any output"] += kept is None
            counts["stream stopped inside a call"] += kept == () and self._reply[-1][0] == "c"
            whole_text = "".join(step.text for step in self._steps)
            counts["stream stopped inside its text"] += call.text not in ("", whole_text)
        if call.silent and disturbed():
            raise InDoubt

    async def _take_events(self, stream: Stream, given: list[streams.Step]) -> None:
        call = self._call
        async for event in stream:
            if not self.was_served:  # the events of a reply that was stored earlier
                continue
            given.append(step := self._steps[len(given)])
            if event != step.event:
                what = f"event {len(given)} of a stream is not the one that the service sent"
                self._world.history.alarm("streams", what, call.session)
            call.text += step.text
            if step.kept is not None:
                self._give(step.kept)
            if self._stop == "break" and len(given) > self._stop_at:
                break
