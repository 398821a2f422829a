"""One life of one host: the production `Coordinator`, on a simulated machine."""

from collections.abc import Callable
from functools import partial

import trio

import coordinator
from coordinator.testing.simulation.compactor import NamingCompactor
from coordinator.testing.simulation.disk import Disk
from coordinator.testing.simulation.machine import Connection, Machine
from coordinator.testing.simulation.names import Item, is_private, name_of
from coordinator.testing.simulation.world import World


class Process:
    def __init__(self, name: str, world: World, disk: Disk, tasks: trio.Nursery) -> None:
        scenario = world.scenario
        self.name = name
        self.machine = Machine(name, world)
        self.connection = Connection(self.machine, disk, world, tasks)
        compactor = partial(NamingCompactor, self.machine, world)
        told = scenario.context_known == "from the policy"
        self.host = coordinator.Coordinator(
            self.connection,
            compactor=compactor if "fork" in scenario.actions else compactor(),
            policy=coordinator.Policy(
                context_tokens=scenario.context_tokens if told else None,
                trigger_items=scenario.trigger_items,
                trigger_tokens=scenario.trigger_tokens,
                wait_tokens=scenario.wait_tokens,
                keep_turns=scenario.keep_turns,
                clear=scenario.clears,
                input_filter=_without_private if scenario.input_filter else None,
            ),
            limits=coordinator.Limits(
                mailbox=scenario.mailbox,
                live_sessions=scenario.live_sessions,
                idle_seconds=scenario.idle_seconds,
                compactions=scenario.compactions,
                compaction_seconds=scenario.compaction_seconds,
                backoff_seconds=scenario.backoff_seconds,
                lease_seconds=scenario.lease_seconds,
                wait_seconds=scenario.wait_seconds,
                store_seconds=scenario.store_seconds,
                shutdown_seconds=world.delay(0, 30),
            ),
            on_event=self._on_event,
            runtime=lambda: self.machine,
        )
        self._world = world
        self._stopping = trio.Event()
        self._used: set[str] = set()
        self._attempts: dict[int | None, str] = {}

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with self.host:
            task_status.started()
            await self._stopping.wait()
        if not (self.machine.dead or self.connection.troubles):
            for session in self._attempts.values():
                what = f"an attempt of {self.name} ended without an event to say how"
                self._world.history.alarm("10 reasons", what, session)

    def stop(self) -> None:
        self._stopping.set()

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    def watch(self) -> Callable[[], bool]:
        """Gives a test of whether anything has come between the host and the store since now."""
        began, troubles = self._world.clock.now, self.connection.troubles
        return lambda: (
            self.stopping
            or self.connection.troubles > troubles
            or self.machine.paused_until > began
        )

    def crash(self) -> None:
        """Nothing that it does from now on reaches the disk, the service or a caller."""
        self.machine.dead = True
        self.stop()

    def inspect(self, session: str) -> None:
        """Look at the host's gauges, just before a call on `session`."""
        history, live = self._world.history, self.host.stats().live_sessions
        if live > self._world.scenario.live_sessions:
            history.alarm("10 bounded", f"{self.name} has {live} live sessions")
        history.counts["call after a passivation"] += live < len(self._used)
        self._used.add(session)

    async def _on_event(self, event: coordinator.Event) -> None:
        if self.machine.dead:
            return
        history = self._world.history
        match event:
            case coordinator.CompactionStarted():
                self._attempts[event.attempt] = event.session_id
                what = "attempt started"
            case coordinator.CompactionApplied():
                self._attempts.pop(event.attempt, None)
                what = "attempt applied" if event.attempt else "server-side result applied"
                history.counts["attempt of several pieces"] += event.usage.calls > 1
            case coordinator.CompactionDiscarded():
                self._attempts.pop(event.attempt, None)
                what = f"discarded: {event.reason}"
            case coordinator.CompactionFailed():
                self._attempts.pop(event.attempt, None)
                what = "attempt failed"
                if event.error.isidentifier():  # only an unforeseen error is given as a bare type
                    history.alarm("10 reasons", f"an attempt hit {event.error}", event.session_id)
            case coordinator.CompactionSkipped():
                what = f"skipped: {event.reason}"
            case coordinator.TurnWaited():
                what = "turn waited"
            case coordinator.RequestShortened():
                what = "request shortened"
            case coordinator.OutputsCleared():
                what = "outputs cleared"
            case _:
                return
        history.counts[what] += 1
        history.log(self.name, event.session_id, what)


def _without_private(items: list[Item]) -> list[Item]:
    return [item for item in items if not is_private(name_of(item))]
