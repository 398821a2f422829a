"""The life of an attempt: considered, claimed, renewed, then folded or given up."""

from msgspec.structs import replace

from coordinator.core import messages as m
from coordinator.core.context import Context, Due
from coordinator.core.events import (
    CompactionApplied,
    CompactionDiscarded,
    CompactionFailed,
    CompactionStarted,
)
from coordinator.core.outcomes import Compacted, Reason, Skipped
from coordinator.core.pieces import MADE
from coordinator.core.records import NO_CHECKPOINT, Attempt, Checkpoint, CheckpointRef, Failure
from coordinator.core.state import State
from coordinator.core.triggers import Plan, is_clogged, plan, skip, stall
from coordinator.errors import OriginalsDropped
from coordinator.items.entry import Entry, tokens_of
from coordinator.usage import Usage

MAX_DOUBLINGS = 8


def suggest(state: State, message: m.Suggest, context: Context) -> None:
    _note_asked(state, context)
    verdict = plan(state, message.order, context)
    if isinstance(verdict, Plan):
        context.effects.append(Due(state.session_id, message.order, state.tokens))
    else:
        skip(state, verdict, context)


def _note_asked(state: State, context: Context) -> None:
    if state.head.life and not state.head.asked:
        context.edit(state)
        state.head.asked = True


def consider(state: State, message: m.Consider, context: Context) -> m.Prospect | Skipped | m.Busy:
    head, order = state.head, message.order
    _note_asked(state, context)
    verdict = _assess(state, order, context)
    if not isinstance(verdict, Plan):
        return verdict
    if order.force or context.policy.should_compact is None:
        return m.Prospect(state.tokens, head.checkpoint.serial)
    return m.Prospect(state.tokens, head.checkpoint.serial, state.base, list(state.tail))


def claim(state: State, message: m.Claim, context: Context) -> m.Assignment | Skipped | m.Busy:
    head, order = state.head, message.order
    hook_decided = context.policy.should_compact is not None and not order.force
    if hook_decided and message.checkpoint != head.checkpoint.serial:
        return skip(state, Reason.STALE, context)
    verdict = _assess(state, order, context)
    if not isinstance(verdict, Plan):
        return verdict
    entries = state.tail[: verdict.stop]
    last = entries[-1] if entries else state.last_folded
    if last is not None:
        stop = last.serial + 1
    else:
        stop = state.tail[0].serial if state.tail else head.next_serial
    context.edit(state)
    head.attempt = Attempt(context.new_id(), stop, context.now, context.limits.lease_seconds)
    context.effects.append(CompactionStarted(state.session_id, head.attempt.id, state.tokens))
    return m.Assignment(
        attempt=head.attempt.id,
        base=state.base,
        start=state.start,
        entries=entries,
        withheld=head.withheld,
        unconfirmed=verdict.unconfirmed,
        style=replace(head.style, unstored=True) if order.unstored else head.style,
        response=verdict.response,
        by_response_only=verdict.by_response_only,
    )


def _assess(state: State, order: m.Order, context: Context) -> Plan | Skipped | m.Busy:
    head = state.head
    if order.rebuild and head.floor:
        raise OriginalsDropped("cannot rebuild a session whose originals were dropped")
    if head.attempt and (left := head.attempt.lease_left(context.now)):
        return m.Busy(left)
    verdict = plan(state, order, context)
    return verdict if isinstance(verdict, Plan) else skip(state, verdict, context)


def renew(state: State, message: m.Renew, context: Context) -> bool:
    attempt = state.head.attempt
    if attempt is None or attempt.id != message.attempt:
        return False
    if attempt.lease_left(context.now) < attempt.seconds * 5 / 6:
        context.edit(state)
        state.head.attempt = replace(attempt, renewed=context.now)
    return True


def folded(state: State, message: m.Folded, context: Context) -> m.Applied | None:
    head = state.head
    _bill(state, message.billed, context)
    if not _is_current(state, message.attempt):
        return None
    context.edit(state)
    base = list(message.base)
    parent = NO_CHECKPOINT if message.rebuilt else state.parent if message.replaces else None
    outcome = make_checkpoint(
        state, base, message.covers, state.tokens + message.saved, message.total, context, parent
    )
    if message.last:
        head.attempt = None
        context.effects.append(CompactionApplied.of(state.session_id, message.attempt, outcome))
    return m.Applied(base, outcome)


def make_checkpoint(
    state: State,
    base: list[Entry],
    covers: int,
    tokens_before: int,
    usage: Usage,
    context: Context,
    parent: CheckpointRef | None = None,
) -> Compacted:
    """Number the new items of `base` in place, and make it the checkpoint up to `covers`."""
    head = state.head
    if parent is None:
        parent = head.checkpoint if covers > head.checkpoint.covers else state.parent
    for index, entry in enumerate(base):
        if entry.serial == MADE:
            head.last_made -= 1
            base[index] = replace(entry, serial=head.last_made)
    newly_folded = state.tail[: covers - state.start]
    tokens_after = tokens_of(base) + state.tail_tokens - tokens_of(newly_folded)
    ref = CheckpointRef(parent.number + 1, context.new_id(), covers)
    items = [(entry.serial, entry.body) for entry in base]
    head.overhead = max(head.bias, head.overhead)
    head.failure = head.last_skip = None
    if is_clogged(state, base, context):
        stall(state, Reason.WITHHELD, context)
    else:
        head.stalls = 0
    state.put_checkpoint(
        Checkpoint(ref, parent, context.now, tokens_before, tokens_after, usage, items), base
    )
    return Compacted(covers, tokens_before, tokens_after, usage)


def give_up(state: State, message: m.GiveUp, context: Context) -> float | None:
    head, why = state.head, message.why
    _bill(state, message.billed, context)
    current = message.attempt is None or _is_current(state, message.attempt)
    if isinstance(why, Reason):
        if message.attempt is None:
            skip(state, why, context)
            return None
        context.effects.append(
            CompactionDiscarded(state.session_id, message.attempt, message.total, why)
        )
    else:
        context.effects.append(
            CompactionFailed(state.session_id, message.attempt, why, message.total)
        )
    if not current or not head.life:
        return None

    context.edit(state)
    if isinstance(why, Reason):
        head.attempt, head.last_skip = None, why
        if why is Reason.NOTHING_TO_FOLD:
            head.frontier = 0  # all behind it is carried, so a cut that stays there never moves
            if is_clogged(state, state.window(), context):
                head.last_skip = Reason.WITHHELD
                stall(state, Reason.WITHHELD, context)
        return None
    # After a failure the next attempt trusts only the responses of newer runs.
    stop = head.next_serial
    if message.attempt is not None and head.attempt is not None:
        stop, head.attempt = head.attempt.stop, None
    head.responses = tuple(ref for ref in head.responses if ref.holds[-1] > stop)
    count = head.failure.count + 1 if head.failure else 1
    jitter = 0.5 + context.draw(16) / 2**17
    backoff = context.limits.backoff_seconds * 2 ** min(count - 1, MAX_DOUBLINGS) * jitter
    refused = state.tail_tokens if message.permanent else 0
    head.failure = Failure(count, context.now, backoff, refused, why)
    return backoff if count <= context.limits.retries and not message.permanent else None


def _is_current(state: State, attempt: int) -> bool:
    return state.head.attempt is not None and state.head.attempt.id == attempt


def _bill(state: State, usage: Usage, context: Context) -> None:
    if usage.calls and state.head.life:  # an expired session is not brought back for this
        context.edit(state)
        state.head.usage += usage
