"""The life of an attempt: considered, claimed, renewed, then folded, abandoned or failed."""

from msgspec.structs import replace

from coordinator.core import checkpoints, phases
from coordinator.core import messages as m
from coordinator.core.context import Context, Due
from coordinator.core.cuts import marked
from coordinator.core.records import BackingOff, Compacting, Idle
from coordinator.core.state import State
from coordinator.core.triggers import is_clogged, plan, skip, stall
from coordinator.errors import OriginalsDropped
from coordinator.events import (
    CompactionApplied,
    CompactionDiscarded,
    CompactionFailed,
    CompactionStarted,
)
from coordinator.outcomes import Reason, Skipped
from coordinator.usage import Usage

MAX_DOUBLINGS = 8


def suggest(state: State, message: m.Suggest, context: Context) -> None:
    state.amend("compaction", asked=True)
    verdict = plan(state, message.order, context)
    if isinstance(verdict, m.Plan):
        context.effects.append(Due(state.session_id, message.order, state.tokens))
    else:
        skip(state, verdict, context)


def consider(state: State, message: m.Consider, context: Context) -> m.Prospect | Skipped | m.Busy:
    verdict = _assess(state, message.order, context)
    state.amend("compaction", asked=True)
    if not isinstance(verdict, m.Plan):
        return verdict
    prospect = m.Prospect(state.tokens, state.head.checkpoints.keys)
    if _hook_decides(message.order, context):
        return replace(prospect, base=state.window.base, tail=list(state.window.tail))
    return prospect


def claim(state: State, message: m.Claim, context: Context) -> m.Assignment | Skipped | m.Busy:
    head, window = state.head, state.window
    if _hook_decides(message.order, context) and message.checkpoints != head.checkpoints.keys:
        return skip(state, Reason.STALE, context)
    verdict = _assess(state, message.order, context)
    if not isinstance(verdict, m.Plan):
        return verdict
    entries = window.tail[: verdict.stop]
    lease = Compacting(
        attempt=context.new_id(),
        cut=entries[-1].id + 1 if entries else head.checkpoints.cut,
        since=context.now,
        seconds=context.limits.lease_seconds,
        before=head.compaction.failure or Idle(),
    )
    state.amend("compaction", phase=lease)
    context.effects.append(CompactionStarted(state.session_id, lease.attempt, state.tokens))
    spared = window.tail[verdict.stop :]
    forms = {} if message.order.include_withheld else head.marks.forms
    return m.Assignment(
        lease.attempt,
        state.head,
        verdict,
        window.base,
        entries,
        spared,
        forms,
        window.turn_settings,
        window.pins,
    )


def _hook_decides(order: m.Order, context: Context) -> bool:
    return order.optional and context.setup.policy.should_compact is not None


def _assess(state: State, order: m.Order, context: Context) -> m.Plan | Skipped | m.Busy:
    head = state.head
    if order.rebuild and head.log.dropped:
        raise OriginalsDropped("cannot rebuild a session whose originals were dropped")
    if left := head.compaction.lease_left(context.now):
        return m.Busy(left)
    verdict = plan(state, order, context)
    return verdict if isinstance(verdict, m.Plan) else skip(state, verdict, context)


def renew(state: State, message: m.Renew, context: Context) -> bool:
    lease = phases.current(state, message.attempt)
    if lease is not None and lease.is_due(context.now):
        state.amend("compaction", phase=replace(lease, since=context.now))
    return lease is not None


def folded(state: State, message: m.Folded, context: Context) -> m.Applied | None:
    _bill(state, message.billed)
    if phases.current(state, message.attempt) is None:
        return None
    old, earlier = state.window.checkpoint, message.earlier
    before = state.tokens + (earlier.tokens_before - earlier.tokens_after if earlier else 0)
    applied = checkpoints.add(state, message.base, message.cut, before, message.total, context)
    # One undo takes back a whole attempt, and every checkpoint covers more than the one before.
    if old is not None and (message.rebuilt or earlier is not None or old.cut == message.cut):
        checkpoints.supersede(state, old, and_older=message.rebuilt)
    if message.last:
        state.amend("compaction", phase=Idle())
        context.effects.append(
            CompactionApplied.of(state.session_id, message.attempt, applied.outcome)
        )
    return applied


def abandoned(state: State, message: m.Abandoned, context: Context) -> None:
    reason = message.reason
    _bill(state, message.billed)
    if message.attempt is None:
        skip(state, reason, context)
        return
    context.effects.append(
        CompactionDiscarded(state.session_id, message.attempt, message.total, reason)
    )
    if phases.current(state, message.attempt) is None:
        return
    phases.void(state)
    if reason is Reason.HOST_CLOSED and message.total.calls:
        _back_off(state, reason.explanation, context, interrupted=True)
    elif reason is Reason.NOTHING_TO_FOLD:
        state.amend("marks", frontier=0)  # all behind it is carried, so a cut there never moves
        window = state.window.entries()
        if is_clogged(state, window, context):
            reason = Reason.WITHHELD
            stall(state, reason, context)
        elif marked(window, state.head.marks.withheld):
            reason = Reason.TRANSFORMED
    state.amend("compaction", last_skip=reason)


def failed(state: State, message: m.Failed, context: Context) -> float | None:
    _bill(state, message.billed)
    context.effects.append(
        CompactionFailed(state.session_id, message.attempt, message.error, message.total)
    )
    lease = phases.current(state, message.attempt)
    if lease is None and message.attempt is not None:
        return None
    # The next attempt trusts only the responses of newer runs.
    cut = state.head.log.next_id if lease is None else lease.cut
    responses = tuple(ref for ref in state.head.runs.responses if ref.holds[-1] > cut)
    state.amend("runs", responses=responses)
    if lease is not None:
        phases.void(state)
    pause = _back_off(state, message.error, context, permanent=message.permanent)
    retries = pause.failures <= context.limits.retries and not message.permanent
    return pause.seconds if retries else None


def _back_off(
    state: State, error: str, context: Context, permanent: bool = False, interrupted: bool = False
) -> BackingOff:
    last = state.head.compaction.failure or BackingOff(0, 0, 0, "")
    jitter = 0.5 + context.draw(16) / 2**17
    pause = BackingOff(
        failures=last.failures + 1,
        since=context.now,
        seconds=context.limits.backoff_seconds * 2 ** min(last.failures, MAX_DOUBLINGS) * jitter,
        error=error,
        refused_tokens=state.window.tail_tokens if permanent else 0,
        interruptions=last.interruptions + interrupted,
    )
    phase = state.head.compaction.phase  # a hook may fail while another worker's attempt goes on
    phase = replace(phase, before=pause) if isinstance(phase, Compacting) else pause
    state.amend("compaction", phase=phase)
    return pause


def _bill(state: State, usage: Usage) -> None:
    if usage.calls:
        state.amend("compaction", usage=state.head.compaction.usage + usage)
