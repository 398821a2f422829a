"""Three bad neighbours, which live among the run's sessions: a huge, a damaged, an expiring one."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing
from itertools import cycle

import anyio

from coordinator import Archive, Coordinator
from coordinator.stores import Read, Write
from coordinator.stress import calls
from coordinator.stress.calls import Outcome, Performer
from coordinator.stress.confinement import ConfinedStore
from coordinator.stress.driver import RETRY_SECONDS, Driver
from coordinator.stress.ledger import Finding, Ledger, Violation
from coordinator.stress.meters import Report
from coordinator.stress.plan import Plan
from coordinator.stress.workload import note

APPENDS = 2
EXPIRIES = 2


@asynccontextmanager
async def damaged_session(plan: Plan) -> AsyncIterator[None]:
    """It is deleted afterwards, since it would make an export of the database fail."""
    async with Coordinator(ConfinedStore(plan)) as host:
        await host.session(plan.damaged_id).restore(Archive(plan.damaged_id, note("damaged")))
    try:
        await anyio.to_thread.run_sync(_spoil_head, plan)
        yield
    finally:
        with anyio.CancelScope(shield=True):
            async with Coordinator(ConfinedStore(plan)) as host:
                await host.session(plan.damaged_id).delete()


def _spoil_head(plan: Plan) -> None:
    with closing(ConfinedStore(plan)) as store:
        store.open()
        [page] = store.read([Read(plan.damaged_id)])
        assert page.head is not None
        torn = page.head[: len(page.head) // 2]
        store.commit(
            [Write(plan.damaged_id, page.version, page.version + 1, page.touched, page.log, torn)]
        )


class Neighbours:
    """Each call goes to the next host, so that with workers none can rely on what it remembers."""

    def __init__(
        self, plan: Plan, driver: Driver, report: Report, hosts: Sequence[Performer]
    ) -> None:
        self._plan = plan
        self._driver = driver
        self._report = report
        self._hosts: Iterator[Performer] = cycle(hosts)

    async def huge(self) -> None:
        session_id, ledger = self._plan.huge_id, Ledger()
        for number in range(APPENDS):
            await self._append(session_id, number, self._plan.huge_items // APPENDS, ledger)
        await self._driver.audit(session_id, ledger, next(self._hosts))
        await self._driver.insist(next(self._hosts), calls.Clear(session_id))
        await self._driver.audit(session_id, Ledger(), next(self._hosts))
        self._report.huge_items = self._plan.huge_items

    async def expiring(self) -> None:
        session_id = self._plan.expiring_id
        for number in range(EXPIRIES):
            await self._append(session_id, number, self._plan.huge_items // 4, Ledger())
            await self._driver.insist(next(self._hosts), calls.Expire())
            await self._driver.audit(session_id, Ledger(), next(self._hosts))
            self._report.expiries += 1

    async def damaged(self) -> None:
        """Keep knocking until cancelled. Every call must be refused, and for the right reason."""
        session_id = self._plan.damaged_id
        knocks: list[calls.Work] = [
            calls.Read(session_id),
            calls.Append(session_id, note("refused"), "key"),
            calls.Pop(session_id),
        ]
        for call in cycle(knocks):
            answer = await next(self._hosts).perform(call)
            if answer.outcome is Outcome.DAMAGED:
                self._report.damaged_refusals += 1
            elif answer.outcome is not Outcome.UNKNOWN:
                detail = answer.error or "a call on a damaged session succeeded"
                self._report.note(session_id, Finding(Violation.ERROR, detail))
                return
            await anyio.sleep(RETRY_SECONDS)

    async def _append(self, session_id: str, number: int, count: int, ledger: Ledger) -> None:
        items = [item for n in range(count // 2) for item in note(f"{number}.{n}")]
        call = calls.Append(session_id, items, key=str(number))
        ledger.enter(call, await self._driver.insist(next(self._hosts), call))
