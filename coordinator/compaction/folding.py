"""One attempt, from its claim to its end: fold the prefix in as many pieces as it takes."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import TypeVar

import anyio
import attrs
from msgspec.structs import replace

from coordinator.clients.overflow import may_be_busy
from coordinator.compaction.cached import cached_settings
from coordinator.compaction.capacity import Capacity, capacity_of
from coordinator.compaction.latest_calls import with_latest_calls, without_latest_calls
from coordinator.compaction.pieces import Pieces
from coordinator.compaction.selection import Selection, Selector, live_request, select
from coordinator.compaction.services import Services
from coordinator.compaction.sharing import Displaced
from coordinator.compaction.tenants import Tenant
from coordinator.compactors.built_in import built_in
from coordinator.compactors.excerpt import DatedItems
from coordinator.compactors.protocol import ResponseCompactor, Summary
from coordinator.compactors.summary import SummaryCompactor
from coordinator.compactors.turn_settings import TurnSettings
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.context import within_ceiling
from coordinator.core.records import ResponseRef
from coordinator.dialects.encoding import encode_items
from coordinator.dialects.protocol import LEAST_CACHED_TOKENS, Conditions, api_names
from coordinator.errors import (
    CompactionError,
    ContextOverflow,
    CoordinatorError,
    ResponseNotFound,
    ServerBusy,
    UnreadableSummary,
)
from coordinator.events import ModelCalled
from coordinator.items.bodies import BYTES_PER_TOKEN, items_of
from coordinator.items.entry import ANY_API, Entry, Kind, size_of, tokens_of
from coordinator.kept.words import Readings
from coordinator.outcomes import Compacted, Reason
from coordinator.requests.clipping import clamp
from coordinator.requests.keeping import without_kept
from coordinator.requests.latest import KeptTools
from coordinator.requests.task import task_to_carry
from coordinator.requests.too_large import USUAL_ERROR
from coordinator.requests.windows import assemble, valid
from coordinator.runtime.reading import Snapshot, read_rows
from coordinator.usage import NO_USAGE, Usage

T = TypeVar("T")

_COST_OF_KEEPING = 64
"""Choosing words and names takes about this many times as long as other passes over a window."""


class _Void(Exception):
    pass


class Folding:
    def __init__(
        self,
        services: Services,
        session_id: str,
        tenant: Tenant,
        order: m.Order,
        assignment: m.Assignment,
    ) -> None:
        assert tenant.compactor is not None
        self._services, self._compute = services, services.runtime.compute
        self._session_id, self._tenant, self._compactor = session_id, tenant, tenant.compactor
        self._order, self._assignment = order, assignment
        head = assignment.head
        # A rebuild is how a session moves to a compactor of another API.
        self._apis = head.log.apis & tenant.apis or tenant.apis * order.rebuild
        style = replace(head.runs.style, unstored=head.runs.style.unstored or order.unstored)
        self._selector = Selector(
            Conditions(self._apis, style),
            withheld=() if order.include_withheld else head.marks.withheld,
            held_back=assignment.plan.held_back,
            forms={},
        )
        policy = within_ceiling(tenant.setup.policy, head, services.runtime.now())
        self._policy = policy.within(order.context_tokens) if order.context_tokens else policy
        self._kept_tools = KeptTools.of(policy, head)
        self._capacity = Capacity()
        self._readings: Readings = {}
        self._applied: m.Applied | None = None
        self.unreported = self.total = NO_USAGE

    async def run(self) -> Compacted | Reason | CoordinatorError:
        async with anyio.create_task_group() as heartbeat:
            heartbeat.start_soon(self._keep_lease)
            try:
                return await self._fold()
            except _Void:
                return Reason.STALE
            except ServerBusy:  # no backoff: a turn that waits for room leaves the server free
                return Reason.SERVER_BUSY
            except CoordinatorError as error:
                return error
            finally:
                heartbeat.cancel_scope.cancel()
        raise AssertionError("only the heartbeat is cancelled here")

    async def _keep_lease(self) -> None:
        while True:
            await anyio.sleep(self._services.limits.lease_seconds / 3)
            try:
                await self._ask(m.Renew(self._assignment.attempt))
            except CoordinatorError:
                continue  # the store may be back for the next beat

    async def _fold(self) -> Compacted | Reason:
        assignment = self._assignment
        if not self._apis:
            raise CompactionError(
                f"the session holds {api_names(assignment.head.log.apis)} items, "
                f"which {type(self._compactor).__name__} cannot fold; SummaryCompactor takes any",
                permanent=True,
            )
        folded = await self._read_rows()
        self._capacity = await capacity_of(self._compactor, self._services.lookups)
        now = self._services.runtime.now()
        settings = cached_settings(assignment, self._order, self._policy, self._apis, now)
        if settings is not None and (done := await self._fold_from_cache(settings)):
            return done
        response = assignment.plan.response
        if response is not None and (done := await self._fold_by(response)):
            return done
        base = () if self._order.rebuild else assignment.base
        return await self._fold_input(base, [*folded, *assignment.entries])

    async def _read_rows(self) -> list[Entry]:
        """Fetch the forms that were shown, and for a rebuild return the folded originals."""
        assignment, head = self._assignment, self._assignment.head
        behind = spans.within(head.log.ids, stop=head.checkpoints.cut * self._order.rebuild)
        ids = [*spans.members(behind), *(e.id for e in (*assignment.base, *assignment.entries))]
        forms = {id: assignment.forms[id].key for id in ids if id in assignment.forms}

        def choose(known: Snapshot) -> spans.Spans:
            # Whatever deletes one of these rows voids the attempt too.
            if getattr(known.head.compaction.phase, "attempt", None) != assignment.attempt:
                raise _Void
            return (*behind, *spans.of(forms.values()))

        if not (behind or forms):
            return []
        snapshot = await read_rows(self._services.store, self._session_id, choose)
        shown = dict(zip(forms, snapshot.entries(forms.values()), strict=True))
        self._selector = attrs.evolve(self._selector, forms=shown)
        return snapshot.entries(spans.members(behind))

    async def _fold_by(self, response: ResponseRef) -> Compacted | None:
        """Compact by response id. None means that input must be sent instead."""
        assignment, compactor = self._assignment, self._compactor
        assert isinstance(compactor, ResponseCompactor)
        prefix = [*assignment.base, *assignment.entries]
        absent = [i for i, entry in enumerate(prefix) if not spans.holds(response.holds, entry.id)]
        chosen = await self._compute(prefix, partial(self._selector.select, prefix, absent))
        if chosen.carry and not assignment.plan.by_response_only:
            return None
        try:
            summary = await self._pay(partial(compactor.compact_response, response.id))
        except (ResponseNotFound, ContextOverflow):
            if assignment.plan.by_response_only:
                raise
            return None
        return await self._apply_whole(chosen, summary)

    async def _fold_from_cache(self, settings: TurnSettings) -> Compacted | None:
        """In one call that begins as the turn's did. None means that it must be sent plainly."""
        assignment, compactor = self._assignment, built_in(self._compactor)
        prefix = [*assignment.base, *assignment.entries]
        tokens = tokens_of(prefix) + assignment.head.size.fixed
        if compactor is None or tokens < LEAST_CACHED_TOKENS:
            return None
        summarise = compactor._cache_reader(settings, tokens)
        if summarise is None or self._capacity.guest:  # a shared context takes only small pieces
            return None
        chosen = await self._select(prefix)
        if {entry.id for entry in assignment.entries}.isdisjoint(entry.id for entry in chosen.sent):
            return None
        window = await self._compute(
            prefix, partial(self._selector.as_a_turn_sent_it, prefix, settings)
        )
        try:
            summary = await self._pay(partial(summarise, window))
        except CompactionError as error:
            if error.permanent or isinstance(error, ContextOverflow):
                return None
            raise
        return await self._apply_whole(chosen, summary)

    async def _apply_whole(self, chosen: Selection, summary: Sequence[Entry]) -> Compacted:
        """For a summary of all the prefix, made in one call."""
        base = await self._assemble(chosen, chosen.sent, summary, self._assignment.following)
        return (await self._apply(base, chosen.prefix[-1].id + 1, last=True)).outcome

    async def _fold_input(
        self, base: Sequence[Entry], entries: Sequence[Entry]
    ) -> Compacted | Reason:
        pieces = await self._compute(entries, partial(Pieces, entries, self._capacity.tokens))
        old_cut, paid = self._assignment.head.checkpoints.cut, False
        while True:
            retained = (await self._compute(base, partial(self._selector.unfiltered, base))).sent
            known = {entry.body for entry in retained}
            # Kept calls count as part of the piece, so that they can be clamped with it.
            retained = without_latest_calls(retained, self._kept_tools)
            # What we keep ourselves is not sent, so it takes no room from a piece.
            # Only the service can tell what an encrypted summary costs; it refuses if need be.
            pieces.choose(
                tokens_of(e for e in without_kept(retained) if e.kind is not Kind.COMPACTION)
            )
            piece = entries[pieces.start : pieces.stop]
            chosen = await self._select([*base, *piece])
            old = {entry.body for entry in retained}
            new = [entry for entry in without_kept(chosen.sent) if entry.body not in old]
            if not pieces.admits(tokens_of(new)):
                continue

            summary = sent = chosen.sent
            has_news = any(entry.body not in known for entry in new)
            if has_news or {entry.id for entry in piece} & {entry.id for entry in chosen.sent}:
                if pieces.clamp < math.inf:
                    sent = await self._compute(new, partial(_clamped, sent, new, pieces.clamp))
                try:
                    summary, paid = await self._send(without_kept(sent), chosen), True
                except ContextOverflow as error:
                    pieces.refused(size_of(new) // BYTES_PER_TOKEN, may_be_busy(error))
                    continue
                except Displaced:
                    pieces.displaced()
                    continue
            if pieces.is_last and not paid:
                return Reason.NOTHING_TO_FOLD
            following = self._assignment.following if pieces.is_last else entries[pieces.stop]
            # If a clamped question stayed whole, it would leave no room for the next piece.
            room = math.inf if pieces.is_last else pieces.clamp
            base = await self._assemble(chosen, sent, summary, following, room)

            # A rebuild applies only once it has caught up with the checkpoint that it replaces.
            cut = piece[-1].id + 1 if piece else old_cut
            if paid and (cut >= old_cut or pieces.is_last):
                applied = await self._apply(base, max(cut, old_cut), last=pieces.is_last)
                if pieces.is_last:
                    return applied.outcome
                base = applied.base
            pieces.advance()

    async def _select(self, prefix: Sequence[Entry]) -> Selection:
        input_filter = self._tenant.setup.policy.input_filter
        return await select(self._selector, prefix, input_filter, self._services)

    async def _send(self, sent: list[Entry], chosen: Selection) -> list[Entry]:
        call: Callable[[], Awaitable[Summary]]
        if (own := built_in(self._compactor)) and (take_entries := own._entry_taker()):
            call = partial(take_entries, sent)
        else:
            items = await self._compute(sent, partial(DatedItems, sent, chosen.prefix))
            call = partial(self._compactor.compact, items)
        try:
            async with await self._room_for(sent):
                return await self._pay(call)
        except UnreadableSummary:
            # The originals' reasoning was encrypted for the old account too.
            reasoning = {index for index, entry in enumerate(sent) if entry.kind is Kind.REASONING}
            if not (self._order.rebuild and reasoning):
                raise
        return await self._send(valid(sent, Conditions(self._apis), reasoning), chosen)

    async def _room_for(self, sent: list[Entry]) -> AbstractAsyncContextManager[None]:
        compactor, services, assignment = self._compactor, self._services, self._assignment
        if (guest := self._capacity.guest) is None or not isinstance(compactor, SummaryCompactor):
            return nullcontext()
        # The session's usage shows whether its text is denser than we estimate.
        size, estimate = assignment.head.size, tokens_of([*assignment.base, *assignment.entries])
        density = min(1 + max(size.correction - size.fixed, 0) / max(estimate, 1), USUAL_ERROR)
        tokens = await self._compute(sent, lambda: compactor._tokens_for(items_of(sent), density))
        seconds = services.limits.compaction_seconds
        return services.shared_contexts.room_for(guest, tokens, seconds)

    async def _pay(self, call: Callable[[], Awaitable[Summary]]) -> list[Entry]:
        """Make one paid call, unless the attempt is void."""
        services, account = self._services, self._tenant.account
        await services.scheduler.wait_out_pause(account)
        if not await self._ask(m.Renew(self._assignment.attempt)):
            raise _Void
        try:
            summary = await services.hooks.guarded("the compactor", call)
        except CompactionError as error:
            self._bill(error.usage or NO_USAGE)
            if error.retry_after is not None:
                services.scheduler.pause(account, error.retry_after)
            raise
        except anyio.get_cancelled_exc_class():
            self._bill(Usage())  # the service may charge for it, though we never hear how much
            raise
        if not isinstance(summary, Summary):
            raise CompactionError(f"the compactor returned {type(summary).__name__}, not a Summary")
        self._bill(summary.usage)
        try:
            entries = encode_items(summary.items, services.limits)
        except ValueError as error:
            raise CompactionError(f"the compactor's reply is not valid: {error}") from None
        if not valid(entries, Conditions(self._apis)):
            raise CompactionError("the compactor's reply is empty")
        if not all(entry.apis & self._apis or entry.apis == ANY_API for entry in entries):
            raise CompactionError("the compactor's reply is for another API", permanent=True)
        return entries

    async def _assemble(
        self,
        chosen: Selection,
        sent: Sequence[Entry],
        summary: Sequence[Entry],
        following: Entry | None,
        clamped_to: float = math.inf,
    ) -> list[Entry]:
        """`sent` is `chosen.sent` as the compactor got it, which may have been clamped."""
        policy, tools = self._policy, self._kept_tools
        context = min(policy.context_tokens or math.inf, self._capacity.tokens)

        def window() -> list[Entry]:
            prefix, carry = with_latest_calls(chosen, tools, self._assignment, context)
            live = live_request(prefix, following) if clamped_to == math.inf else None
            task = task_to_carry(prefix, live, int(min(policy.room_for_a_task, clamped_to / 4)))
            return assemble(
                prefix,
                carry,
                summary,
                self._apis,
                sent,
                live,
                task,
                policy.room_to_keep,
                self._readings,
            )

        work = size_of(chosen.prefix) * (_COST_OF_KEEPING if policy.room_to_keep else 1)
        return await self._services.runtime.compute_on(len(chosen.prefix), window, work)

    def _bill(self, usage: Usage) -> None:
        if usage.calls:
            self._services.emit(ModelCalled(self._session_id, usage.model, usage, for_summary=True))
        self.unreported += usage
        self.total += usage

    async def _apply(self, base: Sequence[Entry], cut: int, *, last: bool) -> m.Applied:
        billed, self.unreported = self.unreported, NO_USAGE
        earlier = self._applied.outcome if self._applied else None
        attempt, rebuilt = self._assignment.attempt, self._order.rebuild
        folded = m.Folded(attempt, base, cut, earlier, billed, self.total, last, rebuilt)
        self._applied = await self._ask(folded)
        if self._applied is None:
            raise _Void
        return self._applied

    async def _ask(self, message: m.Message[T]) -> T:
        registry = self._services.registry
        return await registry.ask(self._session_id, message, self._tenant.setup, jump_line=True)


def _clamped(sent: list[Entry], new: list[Entry], tokens: float) -> list[Entry]:
    shorter = dict(zip(map(id, new), clamp(new, int(tokens)), strict=True))
    return [shorter.get(id(entry), entry) for entry in sent]
