"""Drive sessions through rounds of racing calls, and audit each round before the next clears it."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import anyio

from coordinator import CoordinatorError
from coordinator.items.bodies import Item
from coordinator.stress import calls
from coordinator.stress.calls import Answer, Notice, Outcome, Performer, Work
from coordinator.stress.ledger import Finding, Ledger, Violation
from coordinator.stress.meters import Histogram, Report
from coordinator.stress.plan import Plan
from coordinator.stress.workload import calls_of_round, round_of

PATIENCE_SECONDS = 60
RETRY_SECONDS = 0.1

_TIMED = {calls.TakeTurn: "turn", calls.Append: "append", calls.Read: "read", calls.Pop: "pop"}


class Driver:
    def __init__(
        self,
        plan: Plan,
        conversations: Sequence[list[Item]],
        report: Report,
        on_turn: Callable[[], None],
    ) -> None:
        self._plan = plan
        self._conversations = conversations
        self._report = report
        self._on_turn = on_turn
        self._ledgers: dict[str, Ledger] = {}
        self._bought: dict[str, set[tuple[str, str | None]]] = {}
        """By open round, where its summaries began. Rounds with pops may rightly fold again."""
        self.events: Counter[str] = Counter()
        self.latency: dict[str, Histogram] = defaultdict(Histogram)

    def notice(self, notice: Notice) -> None:
        match notice:
            case calls.Happened(event):
                self.events[event] += 1
            case calls.SummaryRefused(error):
                self._report.note("a compaction", Finding(Violation.ERROR, error))
            case calls.Paying(mark, after) if round_of(mark) in self._bought:
                bought = self._bought[round_of(mark)]
                self._report.summaries_audited += 1
                self._report.summaries_paid_twice += (mark, after) in bought
                bought.add((mark, after))

    async def drive(self, index: int, performers: Sequence[Performer]) -> None:
        """Work on one session until the run has its turns. `audit_all` gets the last round."""
        plan, session_id = self._plan, f"{self._plan.prefix}{index}"
        chance = random.Random(f"{plan.seed} {index}")
        for number in itertools.count():
            name, pops = f"{session_id}/{number}", (index + number) % 2 == 1
            lead, *others = (
                performers[(index + number + caller) % len(performers)]
                for caller in range(plan.callers)
            )
            self._ledgers[session_id] = Ledger()
            if not pops:
                self._bought[name] = set()
            work = calls_of_round(plan, session_id, name, chance, pops=pops)
            cleared = anyio.Event()
            async with anyio.create_task_group() as callers:
                for performer in others:
                    callers.start_soon(self._call_away, performer, work, cleared)
                await self.insist(lead, calls.Clear(session_id))
                cleared.set()
                if self._conversations:
                    items = self._conversations[(index + number) % len(self._conversations)]
                    opening = calls.Append(session_id, items, key=name)
                    self._ledgers[session_id].enter(opening, await self.insist(lead, opening))
                await self._call_away(lead, work, cleared)
            if self._report.turns >= plan.turns or not self._report.passed:
                return
            await self.audit(session_id, self._ledgers[session_id], others[-1])
            self._bought.pop(name, None)

    async def audit_all(self, performer: Performer) -> None:
        async with anyio.create_task_group() as audits:
            for session_id, ledger in self._ledgers.items():
                audits.start_soon(self.audit, session_id, ledger, performer)

    async def _call_away(
        self, performer: Performer, work: Iterator[Work], cleared: anyio.Event
    ) -> None:
        report = self._report
        while report.turns < self._plan.turns and (call := next(work, None)):
            if isinstance(call, calls.Pop):
                await cleared.wait()  # or it might take an item that no ledger knows any more
            raced_clear = not cleared.is_set()
            answer = await performer.perform(call)
            self._ledgers[call.session_id].enter(call, answer, raced_clear=raced_clear)
            match answer.outcome:
                case Outcome.ACKNOWLEDGED:
                    self._count(call, answer)
                case Outcome.UNKNOWN:
                    report.unknown_outcomes += 1
                case Outcome.EDITED:
                    pass  # the ledger checks that there was a pop
                case Outcome.CLEARED if raced_clear:
                    pass
                case _:
                    error = answer.error or "a turn was refused for a clear that preceded it"
                    report.note(call.session_id, Finding(Violation.ERROR, error))

    def _count(self, call: Work, answer: Answer) -> None:
        if kind := _TIMED.get(type(call)):
            self.latency[kind].add(answer.seconds)
        if isinstance(call, calls.TakeTurn):
            self._report.turns += 1
            self._on_turn()

    async def audit(self, session_id: str, ledger: Ledger, performer: Performer) -> None:
        found = await self.insist(performer, calls.Inspect(session_id))
        self._report.items_audited += len(found.transcript)
        for finding in ledger.audit(found.transcript, found.window):
            self._report.note(session_id, finding)

    async def insist(
        self, performer: Performer, call: calls.Clear | calls.Append | calls.Inspect | calls.Expire
    ) -> Answer:
        """Repeat a call that is safe to repeat until it is acknowledged."""
        deadline = anyio.current_time() + PATIENCE_SECONDS
        while (answer := await performer.perform(call)).outcome is not Outcome.ACKNOWLEDGED:
            if answer.outcome is not Outcome.UNKNOWN or anyio.current_time() > deadline:
                raise CoordinatorError(f"the run cannot go on: {answer.error}")
            self._report.unknown_outcomes += 1
            await anyio.sleep(RETRY_SECONDS)
        return answer
