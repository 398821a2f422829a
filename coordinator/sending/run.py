"""A run's side of its session. It owns the run's cursor, and does all the asking and waiting."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Self, TypeVar

import anyio
import attrs
from msgspec.structs import replace

from coordinator.clients.accounts import model_of
from coordinator.compaction.jobs import FIRST_POLL
from coordinator.compaction.unfolding import originals_behind
from coordinator.compactors.turn_settings import TurnSettings
from coordinator.core import calls
from coordinator.core import messages as m
from coordinator.core.records import Ceiling
from coordinator.dialects.protocol import ModelReply, dialect_for
from coordinator.engine import Engine
from coordinator.errors import CoordinatorError, HostClosed
from coordinator.events import (
    HistoryLowered,
    ModelCalled,
    OutputsCleared,
    RequestShortened,
    TurnWaited,
)
from coordinator.items.entry import Entry, narrowed
from coordinator.requests.compiling import compile_request
from coordinator.requests.cursor import Cursor
from coordinator.requests.deletions import refuse_deleted
from coordinator.requests.request import Draft, Request, Target
from coordinator.runtime.backoff import doubling

T = TypeVar("T")

logger = logging.getLogger("coordinator")


@attrs.define
class ActiveRun:
    engine: Engine
    session_id: str
    setup: m.Setup
    _cursor: Cursor
    _limit: int | None = None
    _is_first_request: bool = True
    _gave_up_at: int | None = None
    """The revision at which a wait timed out. The run does not wait for that window again."""
    _waits_until: float | None = None
    """For the request in hand, once it has begun to wait."""
    _outdated: bool = False
    """Its own server-side compaction has replaced its window."""
    _originals: dict[int, Sequence[Entry]] = attrs.Factory(dict)
    """Those behind a summary that its model cannot read, by the revision of that window."""
    _unsent_bills: list[m.Called] = attrs.Factory(list)

    @classmethod
    async def start(cls, engine: Engine, session_id: str, message: m.Begin | m.Resume) -> Self:
        setup = await engine.tenants.setup(session_id, engine.hooks)
        reading = await engine.registry.ask(session_id, message, setup)
        limit = message.limit if isinstance(message, m.Begin) else None
        run = cls(engine, session_id, setup, Cursor.at(reading), limit)
        run.aim(run.cursor.target)
        return run

    @property
    def cursor(self) -> Cursor:
        return self._cursor

    def aim(self, target: Target) -> None:
        """Say what the next request is for."""
        cursor, model, now = self._cursor, target.model, self.engine.runtime.now()
        known = [cursor.head.size.ceilings.get(model), self._hosts_ceiling(target)]
        if model == cursor.target.model:
            known.insert(0, cursor.ceiling)
        ceiling = next((ceiling for ceiling in known if ceiling and ceiling.until > now), None)
        target = replace(target, apis=narrowed(cursor.target.apis, target.apis))
        earlier, lifetime = cursor.head.calls, dialect_for(target.apis_on_the_wire).cache_seconds
        is_cached = calls.is_cached(earlier, target.prefix, now, lifetime)
        marks = (
            target.may_mark
            and cursor.reading.policy.cache_prompts
            and calls.is_worth_marking(earlier, model, now, is_cached and cursor.run.whole)
        )
        target = replace(target, is_cached=is_cached, marks_cache=marks)
        lowering = cursor.head.size.lowerings.get(model)
        if model == cursor.target.model:
            lowering = cursor.lowering or lowering
        lowering = lowering if lowering and lowering.until > now else None
        self._cursor = replace(cursor, target=target, ceiling=ceiling, lowering=lowering)

    def _hosts_ceiling(self, target: Target) -> Ceiling | None:
        policy, now = self._cursor.reading.policy, self.engine.runtime.now()
        return self.engine.known_limits.ceiling(target.model, policy, now, target.context_tokens)

    def hand_out(self, entries: list[Entry], request: Request | None = None) -> None:
        """A framework keeps its own copy of the history, and this is what it was given.

        If that is a whole request, it is all that the run has, as under a read limit.
        """
        run = self._cursor.run
        if request is not None:
            whole = (self._cursor.newer or self._cursor.reading).run.whole
            run = replace(run, revision=request.revision, whole=whole and not request.is_partial)
        self._cursor = replace(self._cursor, run=run, held=entries)

    def vouch(self) -> None:
        """All that this resumed run holds was found in the session."""
        self._cursor = replace(self._cursor, reading=replace(self._cursor.reading, doubtful=False))

    async def refresh(self) -> None:
        """Learn of any deletion or changed pin, on any worker, since the run last heard."""
        known, pins = self._cursor.head, self._cursor.pins
        head = await self.ask(m.GetHead())
        if head.pins != known.pins or (pins and head.incarnation != known.incarnation):
            pins = await self.ask(m.GetPins())
        self._cursor = replace(self._cursor, head=head, pins=pins)

    async def prepare(self, draft: Draft, is_same_request: bool = False) -> Request:
        """A new turn waits for compaction past `wait_tokens`, and any request that is too long."""
        first, self._is_first_request = self._is_first_request, False
        if not is_same_request:  # otherwise it has only what is left of its allowance
            self._waits_until = None
        request = await self.catch_up(draft) or await self.compile(draft)
        if self._needs_room(request, first):
            request = await self._make_room(draft, request, first)
        # Closing takes back the session that a first turn made, which nobody has cleared.
        if self._cursor.was_cleared:
            self.engine.turns.leases.refuse_if_closed()
        refuse_deleted(self._cursor, draft)
        return request

    async def compile(self, draft: Draft) -> Request:
        await self._fetch_originals(self._cursor, draft)
        compile = partial(self.compile_at_once, draft, self._cursor)
        return await self.engine.runtime.compute(draft.entries, compile)

    def compile_at_once(self, draft: Draft, as_of: Cursor) -> Request:
        """With no I/O, from the window and the pins that the run had at that cursor."""
        cursor = self._cursor
        if as_of is not cursor:
            cursor = replace(cursor, newer=as_of.newer, pins=as_of.pins)
        if cursor.unreadable_summary(draft) is not None:
            draft = replace(draft, originals=self._originals.get(cursor.revision))
        return compile_request(cursor, draft)

    async def _fetch_originals(self, cursor: Cursor, draft: Draft) -> None:
        engine, target, summary = self.engine, cursor.target, cursor.unreadable_summary(draft)
        if summary is not None and cursor.revision not in self._originals:
            head = (cursor.newer or cursor.reading).head
            originals = await originals_behind(
                engine.services, self.session_id, head, cursor.policy(), summary.apis
            )
            self._originals = dict([*self._originals.items(), (cursor.revision, originals)][-2:])
            await engine.jobs.rebuild_for(
                self.session_id, cursor.head, target.apis_on_the_wire, target.model
            )

    async def catch_up(self, draft: Draft) -> Request | None:
        """Take up a newer window, since each request pays for all of the one that it holds.

        But a changed prefix costs newer models the reasoning that follows it. A run that would lose
        its own keeps its window until that is about to overflow, or holds a deleted item.

        Returns the request, if it took one to tell that the window can stay.
        """
        cursor = self._cursor
        if not (self._outdated or cursor.holds_deleted):
            if cursor.revision == cursor.head.log.revision:
                return None
            if cursor.would_lose_reasoning:
                request = await self.compile(draft)
                if not self._needs_room(request, first=True):
                    return request
        await self._read_again(draft)
        return None

    async def _read_again(self, draft: Draft) -> None:
        try:
            reading = await self.ask(m.Begin(self._limit))
            await self._fetch_originals(self._cursor.taking_up(reading), draft)
            self._cursor = self._cursor.taking_up(reading)
            self._outdated = False
        except CoordinatorError:
            if self._cursor.holds_deleted:  # otherwise the run can go on with what it has
                raise

    def _needs_room(self, request: Request, first: bool) -> bool:
        policy, trial = self._cursor.policy(request.guess), request.guess.trial
        if trial is not None and not trial.folds:
            return False
        tokens = request.needed_tokens
        return tokens > self._cursor.request_tokens(request.guess) or (
            first and policy.past_wait(tokens)
        )

    async def _make_room(self, draft: Draft, request: Request, first: bool) -> Request:
        engine, polls = self.engine, doubling(FIRST_POLL)
        asked_at, began = None, None
        with anyio.CancelScope() as patience:
            while self._needs_room(request, first) and not self._cursor.was_cleared:
                # A newer summary from the same compactor would be no more readable.
                may_fold = self._cursor.unreadable_summary(draft) is None
                if asked_at != (asked_at := self._cursor.revision) and may_fold:
                    urgent = self._needs_room(request, first=False)
                    await self.report(request, draft.verdict if urgent else None, urgent)
                elif self._gave_up_at == asked_at or not self._is_compacting():
                    break
                else:
                    if began is None:
                        began = anyio.current_time()
                        patience.deadline = self.waits_until()
                    if not await engine.jobs.hurry(self.session_id):
                        await anyio.sleep(next(polls))  # another worker has it
                pins = self._cursor.pins
                await self._read_again(draft)
                if self._cursor.revision != request.revision or self._cursor.pins != pins:
                    request = await self.compile(draft)
        if began is not None:
            waited = anyio.current_time() - began
            engine.listener.emit(TurnWaited(self.session_id, waited, patience.cancelled_caught))
        if patience.cancelled_caught:
            await self._read_again(draft)
            self.stop_waiting()
            return await self.compile(draft)
        return request

    def waits_until(self) -> float:
        """A request has one allowance for all its waits, and a run one for each window."""
        if self._waits_until is None:
            has_given_up = self._gave_up_at == self._cursor.revision
            seconds = 0 if has_given_up else self.engine.limits.wait_seconds
            self._waits_until = anyio.current_time() + seconds
        return self._waits_until

    def stop_waiting(self) -> None:
        """A wait has timed out, so the run waits no more until there is a newer window."""
        self._gave_up_at = self._cursor.revision

    def _is_compacting(self) -> bool:
        lease = self._cursor.head.compaction.lease_left(self.engine.runtime.now())
        return lease > 0 or self.session_id in self.engine.jobs

    async def report(
        self, request: Request, verdict: m.Verdict | None, urgent: bool = False
    ) -> None:
        """Tell the session now what would otherwise wait for the run's next write."""
        cursor, trial = self._cursor, request.guess.trial
        limit = trial.tokens if trial and trial.folds else None
        verdict = verdict and cursor.with_twins(verdict)
        await self.ask(m.Judged(cursor.run, verdict, cursor.measure(request), urgent, limit))

    def bill(self, reply: ModelReply, request: Request | None = None) -> None:
        """`request` is the one that was answered, if it was made from the session's window."""
        cursor, usage = self._cursor, reply.usage
        target = cursor.target
        usage = attrs.evolve(usage, model=reply.model or model_of(target.model) or None)
        self.engine.listener.emit(ModelCalled(self.session_id, usage.model, usage))
        message = m.Called(cursor.run, usage, target.model)
        if request is not None:
            # If a level was needed too, the marker was most likely not to blame.
            refused = request.guess.unmarked and request.guess.lowering is None
            settings = target.options and TurnSettings(
                target.model,
                target.prefix,
                dialect_for(target.apis),
                target.preamble,
                target.options,
                marked=target.marks_cache and not refused,
                used_cache=bool(usage.cached_tokens or usage.cache_write_tokens),
            )
            message = replace(
                message, prefix=target.prefix, refused_marker=refused, settings=settings
            )
        self._unsent_bills.append(message)

    def send_bills(self) -> None:
        """They wait for the run's next message, so that both share a commit, or for its end."""
        bills, self._unsent_bills = self._unsent_bills, []
        for message in bills:
            with suppress(HostClosed):
                self.engine.registry.send(self.session_id, message)

    async def store_bills(self) -> None:
        """Send them and wait, so that no write of the run's comes after its end."""
        if self._unsent_bills:
            await self.ask(m.GetHead())

    def learn(self, request: Request, reply: ModelReply) -> None:
        """The model took the request, so whatever was guessed for it is now known."""
        engine, trial = self.engine, request.guess.trial
        until = engine.runtime.now() + engine.limits.relearn_seconds
        cursor = self._cursor
        is_newly_cleared = request.cleared.below > cursor.cleared_below
        # A look-up may have ended while the request was in flight.
        if cursor.ceiling is None and (found := self._hosts_ceiling(cursor.target)):
            cursor = replace(cursor, ceiling=found)
        self._cursor = cursor = cursor.learning(request, reply, until)
        engine.known_limits.forget_postponed(self.session_id)
        # A guess may be due to what one session holds, so only a stated limit serves others.
        if trial and trial.stated and cursor.ceiling:
            engine.known_limits.share(cursor.target.model, cursor.ceiling)
        if request.guess.lowering is not None:
            lowered = request.guess.lowering.outcome()
            engine.listener.emit(HistoryLowered(self.session_id, *attrs.astuple(lowered)))
            if not cursor.head.size.lowerings:
                logger.warning(
                    "the model refused the history of session %r, so %d items are sent at the "
                    "level %r; the transcript keeps them whole. The service said: %s",
                    *(self.session_id, lowered.items, lowered.level, lowered.refusal),
                )
        if is_newly_cleared:
            engine.listener.emit(OutputsCleared(self.session_id, request.cleared.saved))
        if request.shortened:
            counts = (request.previewed, request.omitted, request.unshortened, request.estimate)
            engine.listener.emit(RequestShortened(self.session_id, *counts))
            if not cursor.head.size.shortened:
                logger.warning(
                    "a request of session %r did not fit, and compaction could not help in time; "
                    "%d items were previewed and %d left out, and the transcript keeps them whole",
                    *(self.session_id, request.previewed, request.omitted),
                )

    async def write(self, message: m.Opened | m.Added | m.Answered) -> m.Recorded:
        recorded = await self.ask(message)
        summary = message.summary if isinstance(message, m.Answered) else None
        self._cursor = self._cursor.after(recorded, summary)
        self._outdated = self._outdated or recorded.checkpointed
        return recorded

    async def ask(self, message: m.Message[T]) -> T:
        self.send_bills()
        return await self.engine.registry.ask(self.session_id, message, self.setup)
