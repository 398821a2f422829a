"""Runs as an agent framework makes them.

It keeps its own copy of the history. It stores the input before the first request, and tool
outputs before the model sees them. It may die at any point, or pause on a call and go on elsewhere.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs

from coordinator.dialects.protocol import ModelReply
from coordinator.engine import Engine
from coordinator.errors import SessionCleared
from coordinator.items.bodies import item_of
from coordinator.requests.request import Target
from coordinator.sending.managed import ManagedRun
from coordinator.sending.resuming import SavedRun
from coordinator.testing.simulation.checker import TooLong
from coordinator.testing.simulation.conversation import MODEL, Conversation
from coordinator.testing.simulation.names import Item, Name, Names, group, items, names_of, sendable
from coordinator.testing.simulation.visit import Abandoned, Visit

T = TypeVar("T")


async def run(visit: Visit, limit: int | None, elsewhere: Callable[[], Visit]) -> None:
    world, runner = visit.world, _Runner(visit)
    await runner.begin(limit)
    for _ in range(world.random.choice((0, 0, 1, 1, 2, 3))):
        reply = await runner.request("c")
        output = (f"o{group(reply[-1])}",)
        if world.chance(0.3):
            await runner.write(reply)
            await world.sleep(0, 60)
            runner.resume(elsewhere(), reply[-1])
            await runner.write(output)
        else:
            await runner.write(reply + output)
    await runner.write(await runner.request("a"))


class _Runner:
    def __init__(self, visit: Visit) -> None:
        self._world = visit.world
        self._run = Conversation(visit)
        self._managed = ManagedRun(visit.session, None, self._on_host, resumes=None)
        self._history: list[Item] = []
        self._exchange: dict[str, Any] = {}
        """What the next write tells the library of the last request."""

    @property
    def _engine(self) -> Engine:
        return self._run.visit.session._engine()

    def _on_host(self, call: Callable[[Engine], Awaitable[T]], /) -> Awaitable[T]:
        return call(self._engine)

    async def begin(self, limit: int | None) -> None:
        with self._run.visit.call("read", limit=limit) as call:
            read = await self._managed.get_items(limit)
            names = tuple(name.removesuffix("~") for name in names_of(read))  # some may be stubs
            call.result = sendable(names)
        self._history = [i for name, i in zip(names, read, strict=True) if name in call.result]
        self._run.read(call)
        await self.write((self._run.question,))
        self._run.view = attrs.evolve(self._run.view, question=self._run.question)

    def resume(self, visit: Visit, call: Name) -> None:
        run = self._run
        run.visit, run.resumed = visit, True
        run.view = attrs.evolve(run.view, had_items=False, resumes=call)
        self._managed = ManagedRun(visit.session, None, self._on_host, self._saved)
        self._world.history.counts["run resumed"] += 1

    def _saved(self) -> SavedRun:
        asked = names_of(self._history).index(self._run.question) + 1
        return SavedRun(self._history[:asked], self._history[asked:], [], handed_off=False)

    async def write(self, names: Names) -> None:
        run, details, self._exchange = self._run, self._exchange, {}
        with run.visit.call("write", names=names, view=run.view, **details) as call:
            await self._managed.add_items(items(names))
            # After a clear it drops the write and says nothing, which the checker must know.
            assert self._managed.active is not None
            held = self._managed.active.cursor.held
            if not held or names_of([item_of(held[-1])]) != names[-1:]:
                raise SessionCleared
        run.wrote(call)
        self._history += items(names)

    async def request(self, letter: str) -> Names:
        run, managed = self._run, self._managed
        await self._live_on()
        filtered, reply = run.filter(self._history), run.reply(letter)
        self._exchange = filtered.details(reply)
        self._exchange["paused_run"] = run.view.began if run.resumed else None
        with run.visit.call("request", **self._exchange) as operation:
            run.asking(operation)
            call = await managed.open_call(filtered.sent, Target(MODEL), self._engine)
            while True:
                run.prepared(request := call.input())
                try:
                    response = run.answer(request, reply)
                    break
                except TooLong as refusal:
                    operation.refusals += 1
                    if not await call.refused(refusal):
                        run.gave_up()
                        raise
            tokens = response["usage"]["total_tokens"]
            await call.keep(ModelReply(response["output"], tokens, response["id"]))
        if letter == "a":  # a call is stored whatever was deleted, since its tool has acted
            self._exchange["grounds"] = names_of(request)
        await self._live_on()
        return reply

    async def _live_on(self) -> None:
        await self._world.sleep(0, 15)
        if self._world.chance(0.08):
            self._world.history.counts["run died"] += 1
            raise Abandoned
