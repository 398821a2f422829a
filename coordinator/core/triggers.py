"""Should an order lead to an attempt, and over which prefix? If not, why not?"""

from collections.abc import Sequence

from coordinator.core import spans
from coordinator.core.context import Context, Due
from coordinator.core.cuts import choose_cut, marked, start_of_recent
from coordinator.core.messages import AUTOMATIC, Order, Plan
from coordinator.core.records import BackingOff, Followed, ResponseRef
from coordinator.core.spans import LOWEST
from coordinator.core.state import State
from coordinator.events import CompactionSkipped, CompactionStalled
from coordinator.items.entry import CANDIDATES, Entry, Kind, tokens_of
from coordinator.outcomes import Reason, Skipped
from coordinator.policy import Policy

GROWTH = 1 / 4
"""What must be new, as a share of the trigger or of a larger checkpoint, to fold again."""
MOST_CLEARED = 3
"""In triggers. What is cleared stays in memory, and the next summary has to read it."""
STALLS_BEFORE_WARNING = 3
MOST_CALM_CALLS = 64

_STALLING = {Reason.UNKNOWN_COVERAGE, Reason.UNCONFIRMED, Reason.NO_RUN_RESULT, Reason.UNSETTLED}


def ask_policy(state: State, context: Context, order: Order = AUTOMATIC) -> None:
    """After a run result: queue an automatic compaction, or say why not."""
    if state.head.runs.deferred:
        state.amend("runs", deferred=False)
    if context.setup.mode is None:
        return
    due = order.urgent or _past_trigger(state, context.policy(state.head))
    if not due and context.setup.policy.should_compact is None:
        return
    verdict = plan(state, order, context)
    if isinstance(verdict, Plan):
        context.effects.append(Due(state.session_id, order, state.tokens))
    elif due or verdict in _STALLING:
        skip(state, verdict, context)


def notice_neglect(state: State, context: Context) -> None:
    """After a plain append: a session that nothing ever asks the policy about grows for ever."""
    head = state.head
    if (
        context.setup.mode is not None
        and not (head.marks.horizon or head.compaction.asked)
        and head.compaction.stalls < STALLS_BEFORE_WARNING
        and _past_trigger(state, context.setup.policy)
    ):
        skip(state, Reason.NO_RUN_RESULT, context)


def skip(state: State, reason: Reason, context: Context) -> Skipped:
    if reason is not Reason.BELOW_TRIGGER:  # the usual state of things, and no news
        context.effects.append(CompactionSkipped(state.session_id, reason))
        state.amend("compaction", last_skip=reason)
        if reason in _STALLING and _past_trigger(state, context.policy(state.head)):
            stall(state, reason, context)
    return Skipped(reason)


def stall(state: State, reason: Reason, context: Context) -> None:
    stalls = state.head.compaction.stalls + 1
    if stalls <= STALLS_BEFORE_WARNING:
        state.amend("compaction", stalls=stalls)
    if stalls == STALLS_BEFORE_WARNING:
        context.effects.append(CompactionStalled(state.session_id, reason))


def is_clogged(state: State, window: Sequence[Entry], context: Context) -> bool:
    """Whether the withheld items of a window are enough to reach a trigger by themselves."""
    hidden = [window[index] for index in marked(window, state.head.marks.withheld)]
    policy = context.policy(state.head)
    return policy.past_tokens(tokens_of(hidden)) or policy.past_items(len(hidden))


def _past_trigger(state: State, policy: Policy) -> bool:
    return _past_tokens(state, policy) or policy.past_items(state.window.candidates)


def _past_tokens(state: State, policy: Policy) -> bool:
    cleared = state.head.size.cleared.saved
    return policy.past_tokens(max(state.tokens, cleared // MOST_CLEARED))


def plan(state: State, order: Order, context: Context) -> Plan | Reason:
    setup, policy = context.setup, context.policy(state.head)
    if order.context_tokens is not None:
        policy = policy.within(order.context_tokens)
    failure = state.head.compaction.failure
    if setup.mode is None:
        return Reason.NO_COMPACTOR
    if order.optional and policy.should_compact is None and not _past_trigger(state, policy):
        return Reason.BELOW_TRIGGER
    if not order.force and failure is state.head.compaction.phase and failure.left(context.now):
        return Reason.BACKING_OFF

    mode = order.mode or setup.mode
    if (
        order.automatic
        and state.head.marks.unobserved
        and mode == "auto"
        and not policy.input_filter
    ):
        return Reason.UNKNOWN_COVERAGE
    by_response = setup.by_response and not (
        mode == "input" or policy.input_filter or order.include_withheld or order.rebuild
    )
    response = _usable_response(state, order, mode != "auto") if by_response else None
    chosen: Plan | Reason
    if response is not None and mode == "previous_response_id":
        stop = state.window.index_of(response.holds[-1])
        chosen = Plan(stop, (), response, True) if stop else Reason.NOTHING_TO_FOLD
    else:
        chosen = _plan_by_input(state, order, policy, mode == "input", response)
    if isinstance(chosen, Plan) and not (order.force or _has_grown(state, chosen.stop, policy)):
        return Reason.UNSETTLED if _settled(state) < len(state.window.tail) else Reason.NO_GROWTH
    return chosen


def _plan_by_input(
    state: State, order: Order, policy: Policy, input_mode: bool, response: ResponseRef | None
) -> Plan | Reason:
    marks, window = state.head.marks, state.window
    vouched = (
        order.include_withheld
        or policy.input_filter is not None
        or (input_mode and (order.force or order.mode is not None or marks.unobserved))
    )
    held_back = () if vouched else marks.unseen
    unjudged = spans.union(marks.unseen, marks.appended) if order.automatic else held_back
    unjudged = spans.within(unjudged, marks.horizon)
    if order.urgent:  # waiting for a request to judge them would not do, so they are carried
        held_back, unjudged = spans.union(held_back, unjudged), ()
    elif unjudged:  # an urgent cut may have carried some, and they are no more judged than then
        in_base = spans.common(unjudged, spans.of(entry.id for entry in window.base))
        held_back = spans.union(held_back, in_base)
    unjudged = spans.within(unjudged, state.head.checkpoints.cut)
    barrier = window.index_of(unjudged[0]) if unjudged else len(window.tail)
    settled = len(window.tail) if order.force else _settled(state)

    keep_turns = 0 if order.force else 1 if order.urgent else policy.keep_turns
    stop = choose_cut(window.tail, min(barrier, settled), keep_turns, policy, order.urgent)
    if isinstance(stop, Reason):
        if window.base and (order.rebuild or order.include_withheld):
            return Plan(0, held_back)
        return Reason.UNSETTLED if stop is Reason.UNCONFIRMED and settled < barrier else stop
    if order.optional:
        stop = _behind_frontier(state, _before_recent(state, stop, policy), policy)
    exact = response is not None and _holds_exactly(state, response, stop)
    return Plan(stop, held_back, response if exact else None)


def is_calm(followed: Followed) -> bool:
    return followed.calm >= min((1 << followed.losses) - 1, MOST_CALM_CALLS)


def _settled(state: State) -> int:
    """How much of the tail is unlikely to be edited. Each summary that an edit throws away
    doubles the number of calls for which the edited part must stand before it is folded again."""
    followed = state.head.followed
    if followed is None or is_calm(followed):
        return len(state.window.tail)
    return state.window.index_of(followed.edited)


def _before_recent(state: State, stop: int, policy: Policy) -> int:
    """Where outputs are cleared, a summary spares what clearing does. Elsewhere it stops at the
    latest place that it can, which is sure to be in the prompt cache."""
    if not (state.head.size.cleared.below and policy.trigger_tokens):
        return stop
    return min(stop, start_of_recent(state.window.tail, policy.trigger_tokens) or stop)


def _behind_frontier(state: State, stop: int, policy: Policy) -> int:
    """An earlier cut that the next mark will not void, if one is worth paying for."""
    frontier = state.window.index_of(state.head.marks.frontier)
    if not 0 < frontier < stop:
        return stop
    behind = choose_cut(state.window.tail, frontier, policy.keep_turns, policy)
    return behind if isinstance(behind, int) and _has_grown(state, behind, policy) else stop


def _holds_exactly(state: State, response: ResponseRef, stop: int) -> bool:
    return (
        response.exact
        and state.window.index_of(response.holds[-1]) == stop
        and all(spans.holds(response.holds, entry.id) for entry in state.window.tail[:stop])
    )


def _usable_response(state: State, order: Order, explicit: bool) -> ResponseRef | None:
    head, marks = state.head, state.head.marks
    known = [ref for ref in head.runs.responses if order.response_id in (None, ref.id)]
    untouched = not (marks.horizon or head.log.rewritten or head.log.cleared)
    if head.pins.were_ever_set:  # a response may hold them, and a summary would outlast them
        return None
    if order.unstored and not explicit:
        return None
    if known:
        response = known[-1]
    elif explicit and order.response_id and untouched:
        # The caller's own loop made it. Anywhere else, an id we do not know may hold deleted items.
        response = ResponseRef(order.response_id, (LOWEST, head.log.next_id), exact=False)
    else:
        return None
    for entry in state.window.entries():
        filtered = entry.id in marks.forms or spans.holds(marks.withheld, entry.id)
        if (filtered or entry.kind is Kind.CONFIGURATION) and spans.holds(response.holds, entry.id):
            return None
    return response


def _has_grown(state: State, stop: int, policy: Policy) -> bool:
    window, size, phase = state.window, state.head.size, state.head.compaction.phase
    if isinstance(phase, BackingOff) and window.tail_tokens <= phase.refused_tokens * (1 + GROWTH):
        return False
    if policy.should_compact is not None or not window.base:
        return True
    spared = window.tail[stop:]
    if policy.trigger_items and policy.past_items(window.candidates):
        candidates = window.candidates - sum(entry.kind in CANDIDATES for entry in spared)
        if candidates >= policy.trigger_items * GROWTH:
            return True
    if policy.trigger_tokens and _past_tokens(state, policy):
        # Usage reveals growth that no estimate can, such as a file that is attached by id.
        tokens = window.tail_tokens - tokens_of(spared) + max(0, size.correction - size.unremoved)
        return tokens >= max(policy.trigger_tokens, window.base_tokens) * GROWTH
    return False
