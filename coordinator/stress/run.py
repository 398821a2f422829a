"""One run: start the hosts, drive them while measuring and disturbing them, then audit."""

import itertools
from collections.abc import Callable, Sequence

import anyio
from msgspec.structs import astuple

from coordinator.items.bodies import Item
from coordinator.stress.calls import Gauges, Measure, Performer, Settle
from coordinator.stress.driver import Driver
from coordinator.stress.fleet import Worker, open_fleet
from coordinator.stress.ledger import Violation
from coordinator.stress.meters import Report, Sample
from coordinator.stress.neighbours import Neighbours, damaged_session
from coordinator.stress.plan import PAUSE_SECONDS, Plan
from coordinator.stress.station import open_station

SAMPLES = 10
FAULTS = 8


class Run:
    """Each round opens with one of `conversations`, if there are any."""

    def __init__(
        self,
        plan: Plan,
        conversations: Sequence[list[Item]] = (),
        on_progress: Callable[[int], None] = lambda turns: None,
    ) -> None:
        self._plan = plan
        self._on_progress = on_progress
        self._report = Report(session_prefix=plan.prefix)
        self._driver = Driver(plan, conversations, self._report, self._on_turn)
        self._milestones: dict[int, anyio.Event] = {}

    async def perform(self) -> Report:
        async with damaged_session(self._plan):
            if self._plan.workers:
                async with open_fleet(self._plan, self._driver.notice) as workers:
                    await self._load(workers, victims=workers if self._plan.chaos else ())
            else:
                async with open_station(self._plan, self._driver.notice) as station:
                    await self._load([station])
        # A new host knows only what the store holds.
        async with open_station(self._plan, self._driver.notice) as auditor:
            await self._driver.audit_all(auditor)
        return self._conclude()

    async def _load(self, hosts: Sequence[Performer], victims: Sequence[Worker] = ()) -> None:
        began = anyio.current_time()
        neighbours = Neighbours(self._plan, self._driver, self._report, hosts)
        async with anyio.create_task_group() as watchers:
            watchers.start_soon(self._sample, hosts, began)
            watchers.start_soon(self._disturb, victims)
            watchers.start_soon(neighbours.damaged)
            async with anyio.create_task_group() as sessions:
                sessions.start_soon(neighbours.huge)
                sessions.start_soon(neighbours.expiring)
                for index in range(self._plan.sessions):
                    sessions.start_soon(self._driver.drive, index, hosts)
            self._report.seconds = anyio.current_time() - began
            watchers.cancel_scope.cancel()
        for host in hosts:
            await host.perform(Settle())

    async def _sample(self, hosts: Sequence[Performer], began: float) -> None:
        for number in range(SAMPLES):
            await self._reach((number + 0.5) / SAMPLES)
            turns, seconds = self._report.turns, anyio.current_time() - began
            answers = [await host.perform(Measure()) for host in hosts]
            readings = [astuple(answer.gauges) for answer in answers if answer.gauges]
            if len(readings) == len(hosts):
                totals = Gauges(*map(sum, zip(*readings, strict=True)))
                self._report.samples.append(Sample(turns, round(seconds, 2), totals))

    async def _disturb(self, victims: Sequence[Worker]) -> None:
        """Faults follow progress rather than the clock, so a fast machine gets as many."""
        for number, victim in zip(range(FAULTS), itertools.cycle(victims), strict=False):
            await self._reach((number + 1) / (FAULTS + 2))
            await victim.ready()
            if number % 4 in (0, 3):  # in this order, two workers each suffer both
                self._report.kills += 1
                await victim.kill()
            else:
                self._report.pauses += 1
                await victim.pause(PAUSE_SECONDS)

    async def _reach(self, share: float) -> None:
        turns = int(share * self._plan.turns)
        if turns > self._report.turns:
            await self._milestones.setdefault(turns, anyio.Event()).wait()

    def _on_turn(self) -> None:
        if milestone := self._milestones.pop(self._report.turns, None):
            milestone.set()
        self._on_progress(self._report.turns)

    def _conclude(self) -> Report:
        report, events = self._report, self._driver.events
        report.latency = {kind: times.summary() for kind, times in self._driver.latency.items()}
        report.compactions_applied = events["CompactionApplied"]
        report.compactions_discarded = events["CompactionDiscarded"]
        report.compactions_failed = events["CompactionFailed"]
        # Taking over from a worker that died or froze means paying again.
        if not self._plan.chaos:
            report.violations[Violation.PAID_TWICE] = report.summaries_paid_twice
        return report
