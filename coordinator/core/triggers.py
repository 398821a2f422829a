"""Should an order lead to an attempt, and over which prefix? If not, why not?"""

from collections.abc import Sequence

import msgspec

from coordinator.core import spans
from coordinator.core.context import Context, Due
from coordinator.core.cuts import choose_cut, marked
from coordinator.core.events import CompactionSkipped, CompactionStalled
from coordinator.core.messages import AUTOMATIC, Order
from coordinator.core.outcomes import Reason, Skipped
from coordinator.core.records import Coverage, ResponseRef
from coordinator.core.spans import LOWEST, Spans
from coordinator.core.state import State, is_candidate
from coordinator.items.entry import Entry, Kind, tokens_of

GROWTH = 1 / 4
"""What must be new, as a share of the trigger or of a larger checkpoint, to fold again."""
STALLS_BEFORE_WARNING = 3

_STALLING = {Reason.TRANSFORMED, Reason.UNKNOWN_COVERAGE, Reason.UNCONFIRMED, Reason.NO_RUN_RESULT}


class Plan(msgspec.Struct, frozen=True, gc=False):
    stop: int
    """How many entries of the tail to fold."""
    unconfirmed: Spans = ()
    response: ResponseRef | None = None
    by_response_only: bool = False


def ask_policy(state: State, context: Context) -> None:
    """After a run result: queue an automatic compaction, or say why not."""
    head, policy = state.head, context.policy
    if head.undecided:
        context.edit(state)
        head.undecided = False
    if context.mode is None:
        return
    past_trigger = _past_trigger(state, context)
    if not past_trigger and policy.should_compact is None:
        return
    verdict: Plan | Reason
    if (head.coverage and head.coverage.confirms) or context.mode != "auto" or policy.input_filter:
        verdict = plan(state, AUTOMATIC, context)
    elif head.coverage is Coverage.TRANSFORMED:
        verdict = Reason.TRANSFORMED
    else:
        verdict = Reason.UNKNOWN_COVERAGE
    if isinstance(verdict, Plan):
        context.effects.append(Due(state.session_id, AUTOMATIC, state.tokens))
    elif past_trigger or verdict in _STALLING:
        skip(state, verdict, context)


def notice_neglect(state: State, context: Context) -> None:
    """After a plain append: a session that nothing ever asks the policy about grows for ever."""
    head = state.head
    if (
        context.mode is not None
        and head.coverage is None
        and not head.asked
        and head.stalls < STALLS_BEFORE_WARNING
        and _past_trigger(state, context)
    ):
        skip(state, Reason.NO_RUN_RESULT, context)


def skip(state: State, reason: Reason, context: Context) -> Skipped:
    head = state.head
    if reason is Reason.BELOW_TRIGGER:  # the usual state of things, and no news
        return Skipped(reason)
    context.effects.append(CompactionSkipped(state.session_id, reason))
    if head.life and head.last_skip is not reason:
        context.edit(state)
        head.last_skip = reason
    if reason in _STALLING and _past_trigger(state, context):
        stall(state, reason, context)
    return Skipped(reason)


def stall(state: State, reason: Reason, context: Context) -> None:
    if state.head.stalls < STALLS_BEFORE_WARNING:
        context.edit(state)
        state.head.stalls += 1
        if state.head.stalls == STALLS_BEFORE_WARNING:
            context.effects.append(CompactionStalled(state.session_id, reason))


def is_clogged(state: State, window: Sequence[Entry], context: Context) -> bool:
    """Whether the withheld items of a window are enough to reach a trigger by themselves."""
    hidden = [window[index] for index in marked(window, state.head.withheld)]
    return context.policy.past_tokens(tokens_of(hidden)) or context.policy.past_items(len(hidden))


def _past_trigger(state: State, context: Context) -> bool:
    return context.policy.past_tokens(state.tokens) or context.policy.past_items(state.candidates)


def plan(state: State, order: Order, context: Context) -> Plan | Reason:
    head, policy = state.head, context.policy
    if context.mode is None:
        return Reason.NO_COMPACTOR
    if not order.force:
        if policy.should_compact is None and not _past_trigger(state, context):
            return Reason.BELOW_TRIGGER
        if head.failure and head.failure.backoff_left(context.now):
            return Reason.BACKING_OFF

    mode = order.mode or context.mode
    by_response = context.by_response and not (
        mode == "input" or policy.input_filter or order.include_withheld or order.rebuild
    )
    response = _usable_response(state, order, mode != "auto") if by_response else None
    chosen: Plan | Reason
    if response is not None and mode == "previous_response_id":
        stop = state.index_of(response.holds[-1])
        chosen = Plan(stop, (), response, True) if stop else Reason.NOTHING_TO_FOLD
    else:
        vouched = mode == "input" or order.include_withheld or policy.input_filter is not None
        chosen = _plan_by_input(state, order, context, vouched, response)
    if isinstance(chosen, Plan) and not order.force and not _has_grown(state, chosen.stop, context):
        return Reason.NO_GROWTH
    return chosen


def _plan_by_input(
    state: State, order: Order, context: Context, vouched: bool, response: ResponseRef | None
) -> Plan | Reason:
    head, policy = state.head, context.policy
    unconfirmed = () if vouched else head.pending
    blocking = (
        spans.union(unconfirmed, head.loose) if order.automatic and not vouched else unconfirmed
    )
    keep_turns = 0 if order.force else policy.keep_turns
    stop = choose_cut(state.tail, _first_in_tail(state, blocking), keep_turns, policy)
    if isinstance(stop, Reason):
        refolds_base = state.base and (order.rebuild or order.include_withheld)
        return Plan(0, unconfirmed) if refolds_base else stop
    if not order.force:
        stop = _behind_frontier(state, stop, context)
    if response is not None and _holds_exactly(state, response, stop):
        return Plan(stop, unconfirmed, response)
    return Plan(stop, unconfirmed)


def _first_in_tail(state: State, serials: Spans) -> int:
    """The index of the first of these serials, or else the length of the tail."""
    later = spans.remove(serials, LOWEST, state.tail[0].serial) if state.tail else ()
    return state.index_of(later[0]) if later else len(state.tail)


def _behind_frontier(state: State, stop: int, context: Context) -> int:
    """An earlier cut that the next withheld mark will not void, if one is worth paying for."""
    frontier, policy = state.index_of(state.head.frontier), context.policy
    if not 0 < frontier < stop:
        return stop
    behind = choose_cut(state.tail, frontier, policy.keep_turns, policy)
    return behind if isinstance(behind, int) and _has_grown(state, behind, context) else stop


def _holds_exactly(state: State, response: ResponseRef, stop: int) -> bool:
    return (
        response.exact
        and state.index_of(response.holds[-1]) == stop
        and all(spans.holds(response.holds, entry.serial) for entry in state.tail[:stop])
    )


def _usable_response(state: State, order: Order, explicit: bool) -> ResponseRef | None:
    head = state.head
    known = [ref for ref in head.responses if order.response_id in (None, ref.id)]
    if order.unstored and not explicit:
        return None
    if known:
        response = known[-1]
    elif explicit and order.response_id and head.coverage is None and state.never_deleted_from:
        # The caller's own loop made it. Anywhere else, an id we do not know may hold deleted items.
        response = ResponseRef(order.response_id, (LOWEST, head.next_serial), exact=False)
    else:
        return None
    for entry in state.window():
        unsendable = entry.kind is Kind.CONFIGURATION or spans.holds(head.withheld, entry.serial)
        if unsendable and spans.holds(response.holds, entry.serial):
            return None
    return response


def _has_grown(state: State, stop: int, context: Context) -> bool:
    head, policy = state.head, context.policy
    if head.failure and state.tail_tokens <= head.failure.refused_tokens * (1 + GROWTH):
        return False
    if policy.should_compact is not None or not state.base:
        return True
    spared = state.tail[stop:]
    if policy.trigger_items and policy.past_items(state.candidates):
        candidates = state.candidates - sum(map(is_candidate, spared))
        if candidates >= policy.trigger_items * GROWTH:
            return True
    if policy.trigger_tokens and policy.past_tokens(state.tokens):
        # Usage reveals growth that no estimate can, such as a file that is attached by id.
        tokens = state.tail_tokens - tokens_of(spared) + max(0, head.bias - head.overhead)
        return tokens >= max(policy.trigger_tokens, state.base_tokens) * GROWTH
    return False
