"""The request cycle, which every way in goes through around each model call.

    prepare    the run's entries, and a newer window if it is time -> a request that fits
    send       by the caller's client or framework
    refused    for length: learn the limit, and prepare again
    record     what was really sent, and the reply

The cursor makes the decisions. This does the asking and the waiting.
"""

import logging
from contextlib import suppress
from functools import partial
from typing import Self, TypeVar

import anyio
import attrs
from msgspec.structs import replace

from coordinator.compaction.jobs import FIRST_POLL
from coordinator.compactors.api import is_unreadable
from coordinator.compactors.overflow import Overflow, may_be_busy, overflow_of
from coordinator.core import messages as m
from coordinator.core.records import Ceiling
from coordinator.errors import CompactionError, ContextOverflow, CoordinatorError
from coordinator.events import RequestShortened, TurnWaited
from coordinator.items.entry import ANY_GRAMMAR, narrowed, tokens_of
from coordinator.requests.cursor import Cursor, Draft, Reply, Request
from coordinator.requests.sizing import learn
from coordinator.runtime.backoff import doubling
from coordinator.runtime.engine import Engine

T = TypeVar("T")

KNOWN_MODELS = 256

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

    def aim(self, model: str, fixed: int, grammars: int = ANY_GRAMMAR) -> None:
        """Say which model the next request is for, and the tokens of its instructions and tools."""
        cursor, now = self.cursor, self.engine.runtime.now()
        known = [cursor.head.size.ceilings.get(model), self.engine.ceilings.get(model)]
        if model == cursor.model:
            known.insert(0, cursor.ceiling)
        ceiling = next((ceiling for ceiling in known if ceiling and ceiling.until > now), None)
        grammars = narrowed(cursor.grammars, grammars)
        self.cursor = replace(cursor, model=model, fixed=fixed, ceiling=ceiling, grammars=grammars)

    def name_model(self, model: object) -> None:
        """The reply to a caller's own request says which model it was for."""
        if isinstance(model, str) and model != self.cursor.model:
            self.aim(model, self.cursor.fixed)

    def suspect(self, tokens: int, lasting: bool = True) -> None:
        """Take the model's limit to be this, for a while or only for the request in hand."""
        until = self.engine.runtime.now() + self.engine.limits.relearn_seconds if lasting else 0
        self.cursor = replace(self.cursor, ceiling=Ceiling(tokens, until))

    async def prepare(self, draft: Draft) -> Request:
        """A new turn waits for compaction past `wait_tokens`, and any request that is too long."""
        first, self._requests = not self._requests, self._requests + 1
        request = await self.catch_up(draft) or await self._request(draft)
        if self._is_crowded(request, first):
            return await self._make_room(draft, request, first)
        return request

    async def catch_up(self, draft: Draft) -> Request | None:
        """A changed prefix costs the prompt cache and, on newer models, the reasoning that follows
        it. So a run keeps its window until that is about to overflow, or holds a deleted item.

        Returns the request, if it took one to tell that the window can stay.
        """
        cursor = self.cursor
        if not (self._outdated or cursor.holds_deleted):
            if cursor.revision == cursor.head.log.revision:
                return None
            if not self._is_crowded(request := await self._request(draft), first=True):
                return request
        await self._look()
        return None

    def _is_crowded(self, request: Request, first: bool) -> bool:
        policy = self.cursor.policy
        return request.crowded > policy.request_tokens or (
            first and policy.past_wait(request.crowded)
        )

    async def _make_room(self, draft: Draft, request: Request, first: bool) -> Request:
        engine, polls = self.engine, doubling(FIRST_POLL)
        asked_at, began = None, None
        with anyio.CancelScope() as patience:
            while self._is_crowded(request, first):
                if asked_at != (asked_at := self.cursor.revision):
                    urgent = request.crowded > self.cursor.policy.request_tokens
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
        with suppress(CoordinatorError):  # the run can go on with what it has
            self.cursor = self.cursor.taking_up(await self.ask(m.Begin(self.limit)))
            self._outdated = False

    async def refused(self, draft: Draft, request: Request, error: BaseException) -> Request | None:
        """Another request to try, if the error is one that we can repair."""
        if is_unreadable(error) and self.cursor.policy.auto_rebuild and not self._refusals:
            self._refusals += 1
            with suppress(CompactionError):  # the service's own refusal says more to the caller
                await self.judge(request, draft.verdict)
                await self.engine.jobs.perform(self.session_id, m.REBUILD)
            self._outdated = True
            retry = await self.prepare(draft)
            return retry if retry.revision != request.revision else None
        before = self.cursor
        if not self.learn_from(request, error):
            return None
        if self._refusals > 1 and (await self._request(draft)).estimate >= request.estimate:
            self.cursor = before  # the live request is too long by itself, which teaches nothing
            return None
        retry = await self.prepare(draft)
        return retry if retry.estimate < request.estimate else None

    def learn_from(self, request: Request, error: BaseException) -> bool:
        overflow = (
            Overflow(None, None) if isinstance(error, ContextOverflow) else overflow_of(error)
        )
        if overflow is None:
            return False
        cursor, ceilings = self.cursor, self.engine.ceilings
        self._refusals += 1
        tokens, gauge = learn(
            cursor.gauge, request.estimate, overflow.limit, overflow.requested, self._refusals > 1
        )
        self.cursor = replace(cursor, gauge=gauge)
        self.suspect(tokens, lasting=not (cursor.model in ceilings and may_be_busy(error)))
        # A guess may be due to one session's files, and a rate limit is one account's.
        stated = tokens == overflow.limit and getattr(error, "status_code", None) != 429
        if stated and cursor.model and self.cursor.ceiling is not None:
            ceilings[cursor.model] = self.cursor.ceiling
            if len(ceilings) > KNOWN_MODELS:
                del ceilings[next(iter(ceilings))]
        return True

    async def judge(
        self, request: Request, verdict: m.Verdict | None, urgent: bool = False
    ) -> None:
        """Tell the session now what would otherwise wait for the run's next write."""
        await self.ask(m.Judged(self.cursor.run, verdict, self.cursor.measure(request), urgent))

    def answered(self, request: Request, reply: Reply) -> None:
        """The model took the request."""
        if self.cursor.ceiling is not None and not self.cursor.ceiling.until:
            self.aim(self.cursor.model, self.cursor.fixed)
        self.cursor = cursor = self.cursor.calibrated(request, reply)
        self._refusals = 0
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
