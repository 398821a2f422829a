"""A compactor whose summaries are names, so the checker knows just what went into each."""

from typing import Any

import trio

from coordinator.compactors.protocol import Summary
from coordinator.errors import CompactionError, ContextOverflow, ResponseNotFound
from coordinator.testing.simulation.history import Call
from coordinator.testing.simulation.machine import Machine
from coordinator.testing.simulation.names import (
    NOTICE,
    Item,
    Names,
    group,
    item,
    items,
    name_of,
    names_of,
    original,
    pins_in,
)
from coordinator.testing.simulation.world import World
from coordinator.usage import Usage

_MALFORMED: tuple[Any, ...] = (
    None,
    Summary([]),
    Summary(["Internal server error"]),
    Summary([{"type": "compaction", "encrypted_content": float("nan")}]),
)


class NamingCompactor:
    def __init__(self, machine: Machine, world: World, session: str | None = None) -> None:
        """Without a `session` it serves them all, and tells which from the items."""
        self.mode = world.scenario.mode
        self._session = session
        self._machine = machine
        self._world = world

    async def compact(self, items: list[Item]) -> Summary:
        call = await self._receive(names_of(items))
        if pins_in(items):
            self._world.history.alarm("pins", "the compactor was sent a pin", call.session)
        self._world.validate(call.session, items, *self._world.scenario.apis, signatures=False)
        return await self._answer(call, items)

    async def compact_response(self, response_id: str) -> Summary:
        world = self._world
        call = await self._receive(world.history.responses[response_id])
        if response_id in world.history.pinned_responses:
            world.history.alarm("pins", f"{response_id} was compacted with its pins", call.session)
        world.history.counts["compaction by response id"] += 1
        if world.strikes(call.host, "response id expired"):
            raise ResponseNotFound("the response has expired")
        return await self._answer(call, items(call.given), by_name=True)

    async def _receive(self, given: Names) -> Call:
        machine, history = self._machine, self._world.history
        if machine.dead:
            await trio.sleep_forever()
        groups = (group(name) for name in given if original(name) != NOTICE)
        session = self._session or history.sessions[next(groups)]
        summary = f"S{history.new_group(session)}"
        call = Call(machine.name, session, summary, given, history.now + 1, machine.informed)
        history.calls[summary] = call
        history.log(machine.name, session, call)
        self._world.summary_requests.unpark_all()
        return call

    async def _answer(self, call: Call, given: list[Item], by_name: bool = False) -> Summary:
        world, scenario = self._world, self._world.scenario
        if not world.calm and len(call.given) > (scenario.compactor_items or len(call.given)):
            world.history.fault(call.host, "compactor overflows")
            raise ContextOverflow("too many items")
        machine = self._machine
        machine.compactions += 1
        try:
            if machine.compactions > scenario.compactions:
                world.history.alarm("10 bounded", f"{machine.compactions} compactions ran at once")
            await self._think(call.host)
        finally:
            machine.compactions -= 1
        down = scenario.compactor_down and not world.calm
        if down or world.strikes(call.host, "compactor fails"):
            raise world.random.choice(
                (
                    CompactionError("overloaded for now", retry_after=world.delay(1, 100)),
                    CompactionError("bad request", permanent=True, usage=Usage(1, 0)),
                    ConnectionError(),
                )
            )
        if world.strikes(call.host, "compactor malformed"):
            malformed: Summary = world.random.choice(
                (*_MALFORMED, Summary([item("o0", world.pick_api())]))
            )
            return malformed
        call.succeeded = True
        world.history.log(call.host, call.session, call.summary, "returned")
        retained = [each for each in given if scenario.retains and name_of(each)[0] == "u"][-1:]
        # A translation stays one, and an item that is made from its name has only its text.
        if retained and (by_name or len(scenario.apis) > 1):
            world.made.pop(name_of(retained[0]), None)
        summary = item(call.summary, scenario.apis[-1])
        return Summary([*retained, summary], Usage(len(call.given), 1))

    async def _think(self, host: str) -> None:
        world = self._world
        if world.strikes(host, "compactor hangs"):
            await trio.sleep_forever()
        await world.sleep(*(100, 400) if world.strikes(host, "compactor late") else (2, 40))
        await self._machine.thaw()
