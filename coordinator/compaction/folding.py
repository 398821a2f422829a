"""One attempt, from its claim to its end: fold the prefix in as many pieces as it takes."""

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

import anyio
import attrs

from coordinator.compaction.request import Request, Selector, select
from coordinator.compaction.scheduler import Scheduler
from coordinator.compactors.protocol import Compactor, ResponseCompactor, Summary
from coordinator.contain import contained
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.cuts import marked
from coordinator.core.outcomes import Compacted, Reason
from coordinator.core.pieces import Pieces, assemble
from coordinator.core.policy import Policy
from coordinator.core.records import ResponseRef
from coordinator.errors import (
    CompactionError,
    ContextOverflow,
    CoordinatorError,
    ResponseNotFound,
    RetainedOverflow,
    UnreadableSummary,
)
from coordinator.history import read_transcript
from coordinator.items.clamp import clamp
from coordinator.items.encoding import encode_items
from coordinator.items.entry import (
    BYTES_PER_TOKEN,
    Entry,
    Kind,
    items_of,
    size_of,
    stored_entry,
    tokens_of,
)
from coordinator.items.replay import replay
from coordinator.limits import Limits
from coordinator.registry import Registry
from coordinator.runtime import Runtime
from coordinator.stores.group import GroupCommit
from coordinator.usage import NO_USAGE, Usage

T = TypeVar("T")

LEAST_ROOM = 1 / 8
"""With less room than this share of what is retained, each call would pay mostly for old text."""
LEAST_CLAMP_TOKENS = 32


@attrs.frozen
class Workshop:
    """What the attempts of one host share."""

    compactor: Compactor | None
    policy: Policy
    limits: Limits
    registry: Registry
    store: GroupCommit
    scheduler: Scheduler
    runtime: Runtime

    async def guarded(self, what: str, call: Callable[[], Awaitable[T]]) -> T:
        """Run users' code under the deadline. All that goes wrong is a `CompactionError`."""
        try:
            with anyio.move_on_after(self.limits.compaction_seconds), contained():
                return await call()
        except CompactionError:
            raise
        except Exception as error:
            # Its message may quote the conversation, so it is only the cause.
            raise CompactionError(f"{what} raised {type(error).__name__}") from error
        raise CompactionError(f"{what} took more than {self.limits.compaction_seconds:g} s")


class _Void(Exception):
    pass


class Folding:
    def __init__(
        self, shop: Workshop, session_id: str, order: m.Order, assignment: m.Assignment
    ) -> None:
        assert shop.compactor is not None
        self._shop = shop
        self._compactor = shop.compactor
        self._session_id = session_id
        self._order = order
        self._assignment = assignment
        self._selector = Selector(
            order, assignment, shop.policy.input_filter, shop.limits, shop.runtime
        )
        self._applied: m.Applied | None = None
        self.unreported = self.total = NO_USAGE

    async def run(self) -> Compacted | Reason | CoordinatorError:
        async with anyio.create_task_group() as heartbeat:
            heartbeat.start_soon(self._keep_lease)
            try:
                return await self._fold()
            except _Void:
                return Reason.STALE
            except CoordinatorError as error:
                return error
            finally:
                heartbeat.cancel_scope.cancel()
        raise AssertionError("only the heartbeat is cancelled here")

    async def _keep_lease(self) -> None:
        while True:
            await anyio.sleep(self._shop.limits.lease_seconds / 3)
            try:
                await self._ask(m.Renew(self._assignment.attempt))
            except CoordinatorError:
                continue  # the store may be back for the next beat

    async def _fold(self) -> Compacted | Reason:
        assignment = self._assignment
        if self._order.rebuild:
            shop = self._shop
            head, folded = await read_transcript(
                shop.store, self._session_id, stored_entry, 0, assignment.start
            )
            if head.floor or len(folded) < assignment.start:
                raise _Void
            return await self._fold_input((), 0, [*folded, *assignment.entries])
        if assignment.response is not None and (done := await self._fold_by(assignment.response)):
            return done
        return await self._fold_input(assignment.base, assignment.start, assignment.entries)

    async def _fold_by(self, response: ResponseRef) -> Compacted | None:
        """Compact by response id. None means that input must be sent instead."""
        assignment, compactor = self._assignment, self._compactor
        assert isinstance(compactor, ResponseCompactor)
        prefix = [*assignment.base, *assignment.entries]
        absent = [i for i, e in enumerate(prefix) if not spans.holds(response.holds, e.serial)]
        request = await self._shop.runtime.compute(
            prefix, lambda: select(prefix, absent, assignment.style)
        )
        if request.carry and not assignment.by_response_only:
            return None
        try:
            base = await self._summarise(request, partial(compactor.compact_response, response.id))
        except (ResponseNotFound, ContextOverflow):
            if assignment.by_response_only:
                raise
            return None
        applied = await self._apply(base, assignment.start + len(assignment.entries), last=True)
        return applied.outcome

    async def _fold_input(
        self, base: Sequence[Entry], start: int, entries: Sequence[Entry]
    ) -> Compacted | Reason:
        compute = self._shop.runtime.compute
        pieces = await compute(entries, lambda: Pieces(entries))
        capacity = getattr(self._compactor, "max_input_tokens", None) or math.inf
        learned = squeeze = math.inf  # room for new items, and for a piece that cannot be parted
        at, paid = 0, False
        while True:
            retained = await compute(base, partial(self._retained, base))
            # Only the service can tell what an encrypted summary costs; it refuses if need be.
            cost = tokens_of(entry for entry in retained if entry.kind is not Kind.COMPACTION)
            room = min(learned, capacity - cost)
            if room < min(cost * LEAST_ROOM, pieces.tokens(at, len(entries))):
                raise _no_room(cost)
            stop = pieces.longest(at, room)
            request = await self._shop.guarded(
                "Policy.input_filter", partial(self._selector.request, [*base, *entries[at:stop]])
            )
            old = {entry.body for entry in retained}
            new = [entry for entry in request.sent if entry.body not in old]
            if tokens_of(new) > capacity - cost:
                if stop > pieces.shortest(at):  # a carried call or the filter added to the piece
                    learned = pieces.tokens(at, stop) // 2
                    continue
                squeeze = min(squeeze, capacity - cost)

            if new or self._moves_window(request, len(base)):
                if squeeze < math.inf:
                    request = await compute(new, partial(_clamped, request, old, int(squeeze)))
                try:
                    base = await self._send(request)
                except ContextOverflow:
                    if stop > pieces.shortest(at):
                        learned = pieces.tokens(at, stop) // 2
                        continue
                    squeeze = min(squeeze, size_of(new) // BYTES_PER_TOKEN) // 2
                    if squeeze < max(cost * LEAST_ROOM, LEAST_CLAMP_TOKENS):
                        raise _no_room(cost) from None
                    continue
                paid = True
            else:
                base = await compute(base, partial(_assemble, request, request.sent))

            at, squeeze, last = stop, math.inf, stop == len(entries)
            if last and not paid:
                return Reason.NOTHING_TO_FOLD
            # A rebuild applies only once it has caught up with the checkpoint that it replaces.
            if paid and start + at >= self._assignment.start:
                applied = await self._apply(base, start + at, last=last)
                if last:
                    return applied.outcome
                base = applied.base

    def _retained(self, base: Sequence[Entry]) -> list[Entry]:
        """What of the checkpoint goes out again with every piece."""
        return select(base, marked(base, self._assignment.withheld), self._assignment.style).sent

    def _moves_window(self, request: Request, base_length: int) -> bool:
        """Whether new items are sent, even though each is a repeat of a retained one."""
        new = {entry.serial for entry in request.prefix[base_length:]}
        return any(entry.serial in new for entry in request.sent)

    async def _send(self, request: Request) -> list[Entry]:
        items = await self._shop.runtime.compute(request.sent, lambda: items_of(request.sent))
        try:
            return await self._summarise(request, partial(self._compactor.compact, items))
        except UnreadableSummary:
            # The originals' reasoning was encrypted for the old account too.
            readable = [entry for entry in request.sent if entry.kind is not Kind.REASONING]
            if not self._order.rebuild or len(readable) == len(request.sent):
                raise
        reasoning = {i for i, entry in enumerate(request.sent) if entry.kind is Kind.REASONING}
        return await self._send(attrs.evolve(request, sent=replay(request.sent, without=reasoning)))

    async def _summarise(
        self, request: Request, call: Callable[[], Awaitable[Summary]]
    ) -> list[Entry]:
        """Make one paid call, unless the attempt is void, and return the new window."""
        shop = self._shop
        await shop.scheduler.wait_out_pause()
        if not await self._ask(m.Renew(self._assignment.attempt)):
            raise _Void
        try:
            summary = await shop.guarded("the compactor", call)
        except CompactionError as error:
            self._bill(error.usage or NO_USAGE)
            if error.retry_after is not None:
                shop.scheduler.pause(error.retry_after)
            raise
        if not isinstance(summary, Summary):
            raise CompactionError(f"the compactor returned {type(summary).__name__}, not a Summary")
        self._bill(summary.usage)

        def accept() -> list[Entry]:
            try:
                entries = encode_items(summary.items, shop.limits)
            except ValueError as error:
                raise CompactionError(f"the compactor's reply is not valid: {error}") from None
            if not replay(entries):
                raise CompactionError("the compactor's reply is empty")
            return _assemble(request, entries)

        return await shop.runtime.compute(request.prefix, accept)

    def _bill(self, usage: Usage) -> None:
        self.unreported += usage
        self.total += usage

    async def _apply(self, base: Sequence[Entry], covers: int, *, last: bool) -> m.Applied:
        billed, self.unreported = self.unreported, NO_USAGE
        so_far = self._applied.outcome if self._applied else None
        self._applied = await self._ask(
            m.Folded(
                attempt=self._assignment.attempt,
                base=base,
                covers=covers,
                saved=so_far.tokens_before - so_far.tokens_after if so_far else 0,
                billed=billed,
                total=self.total,
                last=last,
                replaces=self._applied is not None,
                rebuilt=self._order.rebuild,
            )
        )
        if self._applied is None:
            raise _Void
        return self._applied

    async def _ask(self, message: m.Message[T]) -> T:
        return await self._shop.registry.ask(self._session_id, message, jump_line=True)


def _assemble(request: Request, summary: Sequence[Entry]) -> list[Entry]:
    return assemble(request.prefix, request.carry, request.sent, summary)


def _clamped(request: Request, old: set[bytes], tokens: int) -> Request:
    shorter = iter(clamp([entry for entry in request.sent if entry.body not in old], tokens))
    return attrs.evolve(request, sent=[e if e.body in old else next(shorter) for e in request.sent])


def _no_room(retained: int) -> CompactionError:
    if not retained:
        return ContextOverflow("the compactor refuses even one clamped item", permanent=True)
    return RetainedOverflow(
        f"the messages that earlier summaries retained (about {retained:,} tokens) fill the "
        "compactor's context; use a model with a larger one, rebuild with a compactor that "
        "retains less, or start a new session",
        permanent=True,
    )
