"""The request cycle, which every way in goes through around each model call.

    prepare    the run's entries, and a newer window if it is time -> a request that fits
    send       by the caller's client or framework
    refused    for length: guess at the cause, and prepare again
    record     what was really sent, the reply, and the limit if the answer has proved one

The cursor makes the decisions. This does the asking and the waiting.
"""

import logging
from contextlib import suppress
from functools import partial
from typing import Self, TypeVar

import anyio
import attrs
from msgspec.structs import replace

from coordinator.clients.accounts import model_of
from coordinator.clients.overflow import Overflow, may_be_busy, overflow_of
from coordinator.compaction.jobs import FIRST_POLL
from coordinator.compactors.api import is_unreadable
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.engine import Engine
from coordinator.errors import CompactionError, ContextOverflow, CoordinatorError
from coordinator.events import RequestShortened, TurnWaited
from coordinator.items.entry import ANY_API, narrowed, tokens_of
from coordinator.requests.cursor import Cursor, Draft, Reply, Request
from coordinator.requests.deletions import refuse_deleted
from coordinator.requests.refusals import Refusal
from coordinator.requests.sizing import Trial
from coordinator.runtime.backoff import doubling

T = TypeVar("T")

logger = logging.getLogger("coordinator")


@attrs.define
class Cycle:
    engine: Engine
    session_id: str
    setup: m.Setup
    cursor: Cursor
    limit: int | None = None
    _requests: int = 0
    _refusals: int = 0
    """Of the request in hand."""
    _gave_up_at: int | None = None
    """The revision at which a wait timed out. The run does not wait for that window again."""
    _outdated: bool = False
    """Its own server-side compaction or a rebuild has replaced its window."""

    @classmethod
    async def start(cls, engine: Engine, session_id: str, message: m.Begin | m.Resume) -> Self:
        setup = await engine.tenants.setup(session_id, engine.hooks)
        reading = await engine.registry.ask(session_id, message, setup)
        limit = message.limit if isinstance(message, m.Begin) else None
        cycle = cls(engine, session_id, setup, Cursor.at(reading), limit)
        cycle.aim(reading.head.size.model, reading.head.size.fixed)
        return cycle

    def aim(self, model: str, fixed: int, apis: int = ANY_API) -> None:
        """Say which model the next request is for, and the tokens of its instructions and tools."""
        cursor, now = self.cursor, self.engine.runtime.now()
        known = [cursor.head.size.ceilings.get(model), self.engine.known_limits.stated_by(model)]
        if model == cursor.model:
            known.insert(0, cursor.ceiling)
        ceiling = next((ceiling for ceiling in known if ceiling and ceiling.until > now), None)
        apis = narrowed(cursor.apis, apis)
        self.cursor = replace(cursor, model=model, fixed=fixed, ceiling=ceiling, apis=apis)

    def name_model(self, model: object) -> None:
        """The reply to a caller's own request says which model it was for."""
        if isinstance(model, str) and model != model_of(self.cursor.model):
            self.aim(model, self.cursor.fixed)

    def suspect(self, trial: Trial | None) -> None:
        self.cursor = replace(self.cursor, trial=trial)

    async def prepare(self, draft: Draft) -> Request:
        """A new turn waits for compaction past `wait_tokens`, and any request that is too long."""
        first, self._requests = not self._requests, self._requests + 1
        request = await self.catch_up(draft) or await self._request(draft)
        if self._needs_room(request, first):
            request = await self._make_room(draft, request, first)
        refuse_deleted(self.cursor, draft)
        return request

    async def refresh(self) -> None:
        """Learn of any deletion, on any worker, since the run last heard from its session."""
        self.cursor = replace(self.cursor, head=await self.ask(m.GetHead()))

    async def catch_up(self, draft: Draft) -> Request | None:
        """A changed prefix costs the prompt cache and, on newer models, the reasoning that follows
        it. So a run keeps its window until that is about to overflow, or holds a deleted item.

        Returns the request, if it took one to tell that the window can stay.
        """
        cursor = self.cursor
        if not (self._outdated or cursor.holds_deleted):
            if cursor.revision == cursor.head.log.revision:
                return None
            if not self._needs_room(request := await self._request(draft), first=True):
                return request
        await self._look()
        return None

    def _needs_room(self, request: Request, first: bool) -> bool:
        policy, trial = self.cursor.policy, self.cursor.trial
        if trial is not None and not trial.folds:
            return False
        return request.needed_tokens > policy.request_tokens or (
            first and policy.past_wait(request.needed_tokens)
        )

    async def _make_room(self, draft: Draft, request: Request, first: bool) -> Request:
        engine, polls = self.engine, doubling(FIRST_POLL)
        asked_at, began = None, None
        with anyio.CancelScope() as patience:
            while self._needs_room(request, first) and not self.cursor.was_cleared:
                if asked_at != (asked_at := self.cursor.revision):
                    urgent = request.needed_tokens > self.cursor.policy.request_tokens
                    await self.judge(request, draft.verdict if urgent else None, urgent)
                elif self._gave_up_at == asked_at or not self._is_compacting():
                    break
                else:
                    if began is None:
                        began = anyio.current_time()
                        patience.deadline = began + engine.limits.wait_seconds
                    if not await engine.jobs.hurry(self.session_id):
                        await anyio.sleep(next(polls))  # another worker has it
                await self._look()
                if self.cursor.revision != request.revision:
                    request = await self._request(draft)
        if began is not None:
            waited = anyio.current_time() - began
            engine.listener.emit(TurnWaited(self.session_id, waited, patience.cancelled_caught))
        if patience.cancelled_caught:
            await self._look()
            self._gave_up_at = self.cursor.revision
            return await self._request(draft)
        return request

    def _is_compacting(self) -> bool:
        lease = self.cursor.head.compaction.lease_left(self.engine.runtime.now())
        return lease > 0 or self.session_id in self.engine.jobs

    async def _request(self, draft: Draft) -> Request:
        return await self.engine.runtime.compute(draft.entries, partial(self.cursor.prepare, draft))

    async def _look(self) -> None:
        try:
            self.cursor = self.cursor.taking_up(await self.ask(m.Begin(self.limit)))
            self._outdated = False
        except CoordinatorError:
            if self.cursor.holds_deleted:  # otherwise the run can go on with what it has
                raise

    async def refused(self, draft: Draft, request: Request, error: BaseException) -> Request | None:
        """Another request to try, if the error is one that we can repair."""
        if is_unreadable(error) and self.cursor.policy.auto_rebuild and not self._refusals:
            self._refusals += 1
            with suppress(CompactionError):  # the service's own refusal says more to the caller
                await self.judge(request, draft.verdict)
                await self.engine.jobs.perform(self.session_id, m.REBUILD)
            self._outdated = True
            rebuilt = await self.prepare(draft)
            return rebuilt if rebuilt.revision != request.revision else None
        retry = await self._smaller(draft, request, error)
        if retry is None:  # nothing was proved
            self._refusals = 0
            self.suspect(None)
        return retry

    async def _smaller(
        self, draft: Draft, request: Request, error: BaseException
    ) -> Request | None:
        if (refusal := self.refusal(request, error)) is None:
            return None
        await self.refresh()
        cursor, compute = self.cursor, partial(self.engine.runtime.compute, request.entries)
        old_uploads = spans.minus(await compute(refusal.old_uploads), cursor.refused_uploads)
        if old_uploads and cursor.policy.shorten:
            refused_uploads = spans.union(cursor.refused_uploads, old_uploads)
            self.cursor = replace(cursor, refused_uploads=refused_uploads)
            return await self.prepare(draft)
        await self.try_limit(refusal, error)
        if self._refusals > 1 and (await self._request(draft)).estimate >= request.estimate:
            return None  # the live request is too long by itself
        retry = await self.prepare(draft)
        return retry if retry.estimate < request.estimate else None

    def refusal(self, request: Request, error: BaseException) -> Refusal | None:
        """None unless the error says that the request was too large."""
        overflow = Overflow() if isinstance(error, ContextOverflow) else overflow_of(error)
        if overflow is None:
            return None
        gauge, first_own = self.cursor.gauge, self.cursor.run.read
        return Refusal(
            request.entries, request.estimate, gauge, first_own, overflow.limit, overflow.requested
        )

    async def try_limit(self, refusal: Refusal, error: BaseException) -> Trial:
        self._refusals += 1
        guess = partial(refusal.trial, again=self._refusals > 1)
        trial, gauge = await self.engine.runtime.compute(refusal.entries, guess)
        if self.cursor.ceiling is not None and may_be_busy(error):
            trial = replace(trial, lasts=False)
        self.cursor = replace(self.cursor, trial=trial, gauge=gauge)
        return trial

    async def judge(
        self, request: Request, verdict: m.Verdict | None, urgent: bool = False
    ) -> None:
        """Tell the session now what would otherwise wait for the run's next write."""
        cursor = self.cursor
        limit = cursor.trial.tokens if cursor.trial and cursor.trial.folds else None
        await self.ask(m.Judged(cursor.run, verdict, cursor.measure(request), urgent, limit))

    def answered(self, request: Request, reply: Reply) -> None:
        """The model took the request."""
        engine, trial = self.engine, self.cursor.trial
        until = engine.runtime.now() + engine.limits.relearn_seconds
        self.cursor = cursor = self.cursor.calibrated(request, reply, until)
        self._refusals = 0
        engine.known_limits.answered(self.session_id)
        # A guess may be due to what one session holds, so only a stated limit serves others.
        if trial and trial.stated and cursor.ceiling:
            engine.known_limits.share(cursor.model, cursor.ceiling)
        if request.forced:
            after = tokens_of(request.entries) + cursor.fixed
            counts = (request.previewed, request.omitted, request.unshortened, after)
            self.engine.listener.emit(RequestShortened(self.session_id, *counts))
            if not cursor.head.size.shortened:
                logger.warning(
                    "a request of session %r did not fit, and compaction could not help in time; "
                    "%d items were previewed and %d left out, and the transcript keeps them whole",
                    *(self.session_id, request.previewed, request.omitted),
                )

    async def write(self, message: m.Opened | m.Added | m.Answered) -> m.Recorded:
        recorded = await self.ask(message)
        summary = message.summary if isinstance(message, m.Answered) else None
        self.cursor = self.cursor.after(recorded, summary)
        self._outdated = self._outdated or recorded.checkpointed
        return recorded

    async def ask(self, message: m.Message[T]) -> T:
        return await self.engine.registry.ask(self.session_id, message, self.setup)
