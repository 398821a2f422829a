"""A caller that uses the library at random."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import trio

from coordinator.testing.simulation import following, framework, turns
from coordinator.testing.simulation.conversation import Conversation
from coordinator.testing.simulation.names import Name, Names, group
from coordinator.testing.simulation.process import Process
from coordinator.testing.simulation.scenario import FORKS
from coordinator.testing.simulation.visit import Abandoned, Visit
from coordinator.testing.simulation.world import World

_SPOILERS = ("pop", "erase", "truncate", "clear", "delete", "undo", "drop", "expire")
"""These often lie in wait for a compaction, since that is the race to be tested."""


class Client:
    def __init__(self, world: World, processes: Sequence[Process]) -> None:
        self._world = world
        self._processes = processes
        self._unanswered: dict[str, list[Name]] = defaultdict(list)

    async def run(self) -> None:
        world, scenario = self._world, self._world.scenario
        actions, weights = zip(*scenario.actions.items(), strict=True)
        for action in world.random.choices(actions, weights, k=scenario.actions_each):
            await world.sleep(0, 20)
            if action == "delete" and world.chance(0.5):
                with trio.move_on_after(world.delay(100, 400)):
                    await world.lost_answers.park()
            elif action in _SPOILERS and world.chance(0.7):
                with trio.move_on_after(world.delay(0, 150)):
                    await world.summary_requests.park()
            session = world.random.choice(world.sessions)
            with suppress(Abandoned):
                await self._act(action, session)

    def _visit(self, session: str) -> Visit:
        return Visit(self._world, self._world.random.choice(self._processes), session)

    async def _act(self, action: str, session: str) -> None:
        visit, world = self._visit(session), self._world
        limit = world.random.randint(0, 5) if world.chance(0.3) else None
        match action:
            case "turn" | "respond" | "stream":
                await turns.converse(Conversation(visit), limit, self._unanswered[session], action)
            case "submit twice":
                await self._submit_twice(Conversation(visit), limit)
            case "new chat" if world.new_chats:
                await self._new_chat(world.new_chats.pop())
            case "new chat":
                pass
            case "run":
                await framework.run(visit, limit, partial(self._visit, session))
            case "follow":
                await following.converse(visit)
            case "add":
                await self._add(session)
            case "get":
                await visit.get(limit)
            case "pop":
                for _ in range(world.random.randint(1, 4)):  # enough to reach what is being folded
                    await visit.simply("pop")
            case "erase" | "truncate":
                await visit.remove(action, await visit.pick_id())
            case "fork":
                await self._fork(session, await visit.pick_id() if world.chance(0.5) else None)
            case "pin":
                await visit.pin("pin")
                if world.chance(0.5):
                    await world.sleep(0, 60)
                    await self._visit(session).pin("unpin")
                    await self._visit(session).simply("pins")
            case "expire":
                await visit.expire()
            case _:
                await visit.simply(action)
                if action in ("compact", "drop") and world.chance(0.4):  # at a checkpoint's edge
                    await visit.simply(world.random.choice(("pop", "undo")))

    async def _turn(self, run: Conversation, limit: int | None, keyed: bool = False) -> None:
        way = self._world.random.choice(("turn", "respond", "stream"))
        with suppress(Abandoned):
            await turns.converse(run, limit, self._unanswered[run.visit.name], way, keyed)

    async def _submit_twice(self, first: Conversation, limit: int | None) -> None:
        """The same question under the same key, on any host, during the first turn or after it."""
        world = self._world
        async with trio.open_nursery() as submits:
            submits.start_soon(self._turn, first, limit, True)
            await world.sleep(0, world.random.choice((5, 150)))
            await self._turn(Conversation(self._visit(first.visit.name), first), limit, True)
        world.history.counts["turn repeated with its key"] += 1

    async def _new_chat(self, session: str) -> None:
        """A first turn, which its user may delete before the reply is there."""
        world, visit = self._world, self._visit(session)
        disturbed = visit.process.watch()
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._turn, Conversation(visit), None)
            if world.chance(0.5):
                await world.sleep(0, 20)
                with suppress(Abandoned):
                    await self._visit(session).simply(world.random.choice(("delete", "clear")))
        await visit.get()  # a turn lets go without waiting, but before its host's next call
        if not disturbed():
            world.history.settled.add(session)

    async def _add(self, session: str) -> None:
        world, api = self._world, self._world.pick_api()
        if self._unanswered[session]:
            call = self._unanswered[session].pop()
            names: Names = (f"o{group(call)}",)
            api, _ = world.made[call]
        else:
            letters = world.random.choice(("u", "ua", "ua", "pa", "d"))
            names = tuple(
                letter + (world.history if letter == "d" else world).new_group(session)
                for letter in letters
            )
        keyed = world.scenario.keys and world.chance(0.4)
        if keyed:
            with suppress(Abandoned):
                await self._visit(session).add(names, api, keyed)
            world.history.counts["append repeated with its key"] += 1
        await self._visit(session).add(names, api, keyed)

    async def _fork(self, source: str, before: int | None) -> None:
        """Other callers may use the target from now on, and so get there first."""
        sessions = self._world.sessions
        if target := next((name for name in FORKS if name not in sessions), None):
            sessions.append(target)
            if self._world.chance(0.2):
                await self._add(target)
            await self._visit(target).fork_from(source, before)
