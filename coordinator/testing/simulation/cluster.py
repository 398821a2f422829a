"""The course of one run: clients and faults together, then calm, in which all must recover."""

from contextlib import suppress
from unittest.mock import patch

import trio

from coordinator import Reason
from coordinator.runtime import replica
from coordinator.testing.simulation import following
from coordinator.testing.simulation.client import Client
from coordinator.testing.simulation.disk import Disk
from coordinator.testing.simulation.names import Api, items, tokens_of
from coordinator.testing.simulation.process import Process
from coordinator.testing.simulation.turns import plain_turn
from coordinator.testing.simulation.visit import Abandoned, Visit
from coordinator.testing.simulation.world import World

RECOVERY_SECONDS = 4.0
"""Enough for a hung call to time out, a lease to expire and a new attempt to finish."""
FRESH_TURNS = 5
"""Past every trigger that a scenario may have."""


class Cluster:
    def __init__(self, world: World, tasks: trio.Nursery) -> None:
        self._world = world
        self._tasks = tasks
        self._disk = Disk(world.history)
        self._processes: list[Process] = []
        self._boots = 0

    async def run(self) -> None:
        world = self._world
        for _ in range(world.scenario.hosts):
            self._processes.append(await self._boot())
        with patch.object(replica, "PART_ROWS", world.scenario.part_rows):
            async with trio.open_nursery() as storm:
                for _ in range(world.scenario.clients):
                    storm.start_soon(Client(world, self._processes).run)
                storm.start_soon(self._upset)
        session = world.random.choice(world.sessions)
        await self._calm_down(session)
        try:
            await self._expect_progress(session)
        except Abandoned:
            world.history.alarm("progress", "a call failed after the faults stopped", session)
        for process in self._processes:
            process.stop()

    async def _boot(self) -> Process:
        self._boots += 1
        process = Process(f"h{self._boots}", self._world, self._disk, self._tasks)
        await self._tasks.start(process.run)
        return process

    async def _upset(self) -> None:
        world = self._world
        for upset in world.scenario.upsets:
            await world.sleep(20, 120)
            slot = world.random.randrange(len(self._processes))
            victim = self._processes[slot]
            if upset in ("host crash", "host restart"):
                self._processes[slot] = await self._boot()
            world.history.fault(victim.name, upset)
            until = trio.current_time() + world.delay(20, 500)
            match upset:
                case "host crash":
                    victim.crash()
                case "host restart":
                    victim.stop()
                case "host pause":
                    victim.machine.paused_until = until
                case "store outage":
                    victim.connection.down_until = until
                case "clock skew":
                    victim.machine.skew = world.random.choice((-3600, -0.2, 0.2, 3600))

    async def _calm_down(self, session: str) -> None:
        """Stop the faults, and wait until every host answers again."""
        self._world.calm = True
        self._world.history.log("", "", "the faults stop")
        for process in self._processes:
            while True:
                with suppress(Abandoned):
                    await Visit(self._world, process, session).get()
                    break
                await trio.sleep(self._world.scenario.store_seconds)

    def _api(self, session: str) -> Api:
        """Only Responses can read its encrypted summary, once the originals have been dropped."""
        world, stored = self._world, self._disk.stored[session]
        api = world.pick_api()
        return "responses" if stored.floor and len(world.scenario.apis) > 1 else api

    async def _expect_progress(self, session: str) -> None:
        """Make the session due. The next run result outside a backoff must get it compacted."""
        world, stored = self._world, self._disk.stored
        visit = Visit(world, world.random.choice(self._processes), session)
        # A refusal for good, or a large checkpoint, asks for growth in proportion.
        turns = FRESH_TURNS + tokens_of(items(stored[session].window)) // 48
        fresh = tuple(letter + world.history.new_group(session) for letter in "ua" * turns)
        if follows := world.scenario.follows:
            await following.converse(visit, fresh)
        else:
            await visit.add(fresh, world.pick_api())
        # After a filter has voided an attempt, the next one stops short of what the filter hid.
        results_left = 1 + world.scenario.filters
        while results_left:
            covered = len(stored[session].covered)
            await (following.converse(visit) if follows else plain_turn(visit, self._api(session)))
            if follows and (await visit.session.status()).last_skip is Reason.UNSETTLED:
                continue  # after an edit, a followed history must stand for some calls
            waited = 0.0
            while waited < RECOVERY_SECONDS:
                await trio.sleep(pause := max(0.05, waited))
                waited += pause
                if fresh[0] not in stored[session].tail:
                    return
            if len(stored[session].covered) > covered:
                continue  # the cut stopped at a mark or an edit, and the next one goes on
            status = await self._processes[0].host.session(session).status()
            results_left -= status.last_skip not in (Reason.BACKING_OFF, Reason.UNSETTLED)
        what = f"the session is due, but was not compacted (last skip: {status.last_skip})"
        world.history.alarm("progress", what, session)
