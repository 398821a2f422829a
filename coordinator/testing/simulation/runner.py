"""Run a seed: on virtual time, with the order of tasks drawn from the seed."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

import attrs
import trio
from trio._core import _run as trio_scheduler

from coordinator.testing.simulation import apis
from coordinator.testing.simulation.checker import check
from coordinator.testing.simulation.clock import PATIENCE_SECONDS
from coordinator.testing.simulation.cluster import Cluster
from coordinator.testing.simulation.history import History, Violation
from coordinator.testing.simulation.scenario import Scenario
from coordinator.testing.simulation.world import World

TRACE_LINES = 40


@attrs.frozen
class Result:
    seed: int
    scenario: Scenario
    history: History
    violations: list[Violation]
    """The earliest first. Later ones are often its consequences."""

    @property
    def counts(self) -> Counter[str]:
        history = self.history
        totals = {
            "calls": len(history.operations),
            "commits": len(history.commits),
            "summaries asked for": len(history.calls),
        }
        return history.counts + Counter(totals)

    def trace(self, lines: int = TRACE_LINES) -> list[str]:
        """What led up to the first violation, in its session."""
        first = self.violations[0]
        return self.history.trace(first.session, first.tick)[-lines:]


def run_seed(seed: int) -> Result:
    random = Random(seed)
    world = World(random, Scenario.draw(random))
    with _seeded_scheduler(seed), _errors_as_alarms(world.history), apis.plain_replies():
        try:
            trio.run(_main, world, clock=world.clock)
        except Exception as error:
            world.history.alarm("progress", f"the run broke down: {_root(error)!r}")
    return Result(seed, world.scenario, world.history, check(world.history, world.scenario))


async def _main(world: World) -> None:
    with trio.move_on_after(PATIENCE_SECONDS) as patience:
        async with trio.open_nursery() as tasks:
            await Cluster(world, tasks).run()
    if patience.cancelled_caught:
        world.history.alarm("progress", f"the run had not ended after {PATIENCE_SECONDS} s")


def _root(error: BaseException) -> BaseException:
    if isinstance(error, BaseExceptionGroup):
        return _root(error.exceptions[0])
    return error.__cause__ or error


@contextmanager
def _seeded_scheduler(seed: int) -> Iterator[None]:
    """Trio has no public name for this switch, which it keeps for Hypothesis."""
    switches, switch = vars(trio_scheduler), "_ALLOW_DETERMINISTIC_SCHEDULING"
    was, state = switches[switch], trio_scheduler._r.getstate()
    switches[switch] = True
    trio_scheduler._r.seed(seed)
    try:
        yield
    finally:
        switches[switch] = was
        trio_scheduler._r.setstate(state)


@contextmanager
def _errors_as_alarms(history: History) -> Iterator[None]:
    """Warnings are expected among so many faults. An error in the log is a crash of ours."""

    def intercept(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            history.alarm("10 reasons", record.getMessage())
        return False

    logger = logging.getLogger("coordinator")
    logger.addFilter(intercept)
    try:
        yield
    finally:
        logger.removeFilter(intercept)
