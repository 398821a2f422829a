"""The background task that carries out a session's compaction orders, one at a time.

It is a client of the session's actor like any other, so the actor never waits for it.

A failed attempt is retried `Limits.retries` times, after a pause that doubles, with jitter. After
that a run result starts the next. A 429 pauses the account for its `Retry-After`, up to an hour.
Any other 4xx is not retried until the unfolded history has grown by a quarter. A busy server that
shares its context brings no pause, so that a waiting turn can have it tried again at once. The
client's own retries are off, unless its methods are wrapped, which a copy would lose.

An attempt that outlasts `Limits.shutdown_seconds` counts as a failure, and the session's next one
is awaited when its host closes. So short-lived hosts still compact.
"""

import logging
import math
from collections import deque
from contextlib import suppress
from typing import TypeVar

import anyio
import anyio.lowlevel
import attrs

from coordinator.compaction.folding import Folding
from coordinator.compaction.services import Services
from coordinator.compaction.tenants import Tenant
from coordinator.core import messages as m
from coordinator.core.records import Head
from coordinator.errors import CompactionError, CoordinatorError, HostClosed, UnreadableSummary
from coordinator.events import CompactionSkipped
from coordinator.items.bodies import items_of
from coordinator.items.entry import CANDIDATES
from coordinator.outcomes import Compacted, Reason, Skipped
from coordinator.policy import CompactionContext, Policy
from coordinator.runtime.backoff import doubling
from coordinator.runtime.hooks import contained
from coordinator.runtime.listener import Listener
from coordinator.runtime.registry import Spawn
from coordinator.runtime.reply import Reply

T = TypeVar("T")

Outcome = Compacted | Skipped

FIRST_POLL = 0.02

logger = logging.getLogger("coordinator")


@attrs.define
class Job:
    orders: deque[tuple[m.Order, Reply[Outcome] | None]] = attrs.Factory(deque)
    urgency: float = 0
    progress: anyio.Event = attrs.Factory(anyio.Event)
    """Set, and replaced, as each order ends."""
    interruptions: int = 0
    """How many hosts have closed on the attempts that led up to this one."""


class Jobs:
    def __init__(self, services: Services, listener: Listener, spawn: Spawn) -> None:
        self._services = services
        self._listener = listener
        self._spawn = spawn
        self._jobs: dict[str, Job] = {}
        self._alarms: dict[str, float] = {}
        self._closed = False

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._jobs

    async def suggest(self, session_id: str, order: m.Order) -> None:
        """Have the session queue an order that nobody waits for, if the policy might want it."""
        registry, job = self._services.registry, self._jobs.get(session_id)
        if job is None or (order, None) not in job.orders or registry.is_full(session_id):
            setup = await self._services.tenants.setup(session_id, self._services.hooks)
            await registry.tell(session_id, m.Suggest(order), setup)
        else:  # it has yet to be considered, so only its place in the queue can change
            self._job(session_id, registry.tokens(session_id))
            await anyio.lowlevel.checkpoint()

    def submit(self, session_id: str, order: m.Order, tokens: int = 0) -> bool:
        """Queue an order that nobody waits for. False if there is no room."""
        if self._closed:
            return False
        if session_id not in self._jobs and len(self) >= self._services.limits.queued_compactions:
            self._listener.emit(CompactionSkipped(session_id, Reason.QUEUE_FULL))
            return False
        orders = self._job(session_id, tokens).orders
        if (order, None) not in orders:
            orders.append((order, None))
        return True

    async def rebuild_for(self, session_id: str, head: Head, apis: int, model: str) -> None:
        """Fold the originals afresh in the background, if this model could read the result."""
        services, compaction = self._services, head.compaction
        now, failure = services.runtime.now(), compaction.failure
        is_futile = failure is not None and (failure.left(now) or failure.refused_tokens)
        if session_id in self or compaction.lease_left(now) or is_futile:
            return
        with suppress(CompactionError):  # the next job records that the function failed
            tenant = await services.tenants.tenant(session_id, services.hooks)
            if tenant.is_readable_by(apis, model) and session_id not in self:
                self.submit(session_id, m.AUTOMATIC_REBUILD)

    async def perform(self, session_id: str, order: m.Order) -> Outcome:
        reply: Reply[Outcome] = self._services.runtime.new_reply()
        orders = self._job(session_id, math.inf).orders
        orders.append((order, reply))
        try:
            return await reply.wait()
        finally:
            with suppress(ValueError):
                orders.remove((order, reply))

    async def hurry(self, session_id: str) -> bool:
        """Put the session first and wait for its current order. False if it has none."""
        if session_id not in self._jobs:
            return False
        await self._job(session_id, math.inf).progress.wait()
        return True

    async def idle(self) -> None:
        while self._jobs:
            await next(iter(self._jobs.values())).progress.wait()

    async def finish_interrupted(self) -> None:
        """Or short-lived hosts would pay for the same summary for ever, and never apply it."""
        limits, began = self._services.limits, anyio.current_time()
        for job in list(self._jobs.values()):
            if job.interruptions:
                seconds = min(limits.wait_seconds * job.interruptions, limits.compaction_seconds)
                with anyio.CancelScope(deadline=began + seconds):
                    while job.interruptions:
                        await job.progress.wait()

    def close(self) -> None:
        """Take no more orders, and fail those that have not begun."""
        self._closed = True
        for job in self._jobs.values():
            while job.orders:
                if (reply := job.orders.popleft()[1]) is not None:
                    reply.fail(HostClosed("the host closed before the compaction began"))

    def _job(self, session_id: str, urgency: float) -> Job:
        job = self._jobs.get(session_id)
        if job is None:
            job = self._jobs[session_id] = Job()
            self._spawn(self._work(session_id, job))
        job.urgency = max(job.urgency, urgency)
        self._services.scheduler.raise_urgency(session_id, job.urgency)
        return job

    async def _work(self, session_id: str, job: Job) -> None:
        try:
            while job.orders:
                order, reply = job.orders.popleft()
                result: Outcome | Exception = HostClosed("the host closed during the compaction")
                try:
                    with contained():
                        result = await self._carry_out(session_id, job, order, reply is not None)
                except Exception as error:
                    result = error
                    if reply is None and not isinstance(error, CompactionError | HostClosed):
                        logger.warning("compaction of %r stopped: %s", session_id, _describe(error))
                finally:
                    if reply is not None and isinstance(result, Exception):
                        reply.fail(result)
                    elif reply is not None and not isinstance(result, Exception):
                        reply.set(result)
                    if not any(waiter for _, waiter in job.orders):
                        job.urgency = 0
                    job.interruptions = 0
                    job.progress.set()
                    job.progress = anyio.Event()
        finally:
            del self._jobs[session_id]
            job.progress.set()

    async def _carry_out(self, session_id: str, job: Job, order: m.Order, awaited: bool) -> Outcome:
        polls, tenant = doubling(FIRST_POLL), await self._tenant(session_id, order)
        while True:
            try:
                result = await self._try(session_id, job, tenant, order)
            except UnreadableSummary:
                if order.rebuild or not tenant.setup.policy.auto_rebuild:
                    raise
                order = m.AUTOMATIC_REBUILD if order.automatic else m.REBUILD
                continue
            if not isinstance(result, m.Busy):
                return result
            if not (awaited or order.force):
                self._listener.emit(CompactionSkipped(session_id, Reason.IN_PROGRESS))
                self._set_alarm(session_id, order, result.seconds)  # its worker may have died
                return Skipped(Reason.IN_PROGRESS)
            await anyio.sleep(next(polls))

    async def _tenant(self, session_id: str, order: m.Order) -> Tenant:
        services = self._services
        try:
            return await services.tenants.tenant(session_id, services.hooks)
        except CompactionError as error:
            await self._fail(session_id, order, None, m.Failed(None, str(error)))
            raise

    async def _try(
        self, session_id: str, job: Job, tenant: Tenant, order: m.Order
    ) -> Outcome | m.Busy:
        prospect = await self._ask(session_id, m.Consider(order), tenant)
        if not isinstance(prospect, m.Prospect):
            return prospect
        if order.optional:
            try:
                wanted = await self._ask_hook(session_id, tenant.setup.policy, prospect)
            except CompactionError as error:
                await self._ask(session_id, m.Failed(None, str(error)), tenant)
                raise
            if not wanted:
                await self._ask(session_id, m.Abandoned(None, Reason.DECLINED), tenant)
                return Skipped(Reason.DECLINED)
        claim = m.Claim(order, prospect.checkpoints)
        job.urgency = max(job.urgency, prospect.tokens)
        del prospect  # a queued attempt holds no history
        async with self._services.scheduler.slot(session_id, tenant.account, job.urgency):
            with anyio.CancelScope(shield=True):  # a lease that is granted must be given back
                assignment = await self._ask(session_id, claim, tenant)
            if not isinstance(assignment, m.Assignment):
                return assignment
            failure = assignment.head.compaction.failure
            job.interruptions = failure.interruptions if failure else 0
            return await self._attempt(session_id, tenant, order, assignment)

    async def _ask_hook(self, session_id: str, policy: Policy, prospect: m.Prospect) -> bool:
        if policy.should_compact is None:
            return True
        entries = [*prospect.base, *prospect.tail]
        window = await self._services.runtime.compute(entries, lambda: items_of(entries))
        tail = zip(prospect.tail, window[len(prospect.base) :], strict=True)
        candidates = [item for entry, item in tail if entry.kind in CANDIDATES]
        context = CompactionContext(session_id, prospect.tokens, window, candidates)
        hooks = self._services.hooks
        return await hooks.call("Policy.should_compact", policy.should_compact, context)

    async def _attempt(
        self, session_id: str, tenant: Tenant, order: m.Order, assignment: m.Assignment
    ) -> Outcome:
        folding = Folding(self._services, session_id, tenant, order, assignment)
        result: Compacted | Reason | Exception = Reason.HOST_CLOSED
        try:
            result = await folding.run()
        except Exception as error:
            result = error
        finally:
            attempt, usage = assignment.attempt, (folding.unreported, folding.total)
            with anyio.CancelScope(shield=True):  # so that no other worker waits out our lease
                if isinstance(result, Reason):
                    await self._ask(session_id, m.Abandoned(attempt, result, *usage), tenant)
                elif isinstance(result, Exception):
                    permanent = isinstance(result, CompactionError) and result.permanent
                    failed = m.Failed(attempt, _describe(result), *usage, permanent)
                    await self._fail(session_id, order, tenant, failed)
        if isinstance(result, Exception):
            raise result
        return result if isinstance(result, Compacted) else Skipped(result)

    async def _fail(
        self, session_id: str, order: m.Order, tenant: Tenant | None, failed: m.Failed
    ) -> None:
        retry_in = await self._ask(session_id, failed, tenant)
        if retry_in is not None and not order.force:
            self._set_alarm(session_id, m.AUTOMATIC if order.urgent else order, retry_in)

    def _set_alarm(self, session_id: str, order: m.Order, seconds: float) -> None:
        if session_id not in self._alarms:
            if self._closed or len(self._alarms) >= self._services.limits.queued_compactions:
                return
            self._spawn(self._ring(session_id, order))
        self._alarms[session_id] = anyio.current_time() + seconds + FIRST_POLL

    async def _ring(self, session_id: str, order: m.Order) -> None:
        while anyio.current_time() < self._alarms[session_id]:
            await anyio.sleep_until(self._alarms[session_id])
        del self._alarms[session_id]
        self.submit(session_id, order)

    async def _ask(self, session_id: str, message: m.Message[T], tenant: Tenant | None) -> T:
        setup = None if tenant is None else tenant.setup
        return await self._services.registry.ask(session_id, message, setup, jump_line=True)


def _describe(error: Exception) -> str:
    """Only our own messages are known not to quote the conversation."""
    return str(error) if isinstance(error, CoordinatorError) else type(error).__name__
