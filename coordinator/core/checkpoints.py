"""The chain of checkpoints: adding one, going back along it, and dropping what lies behind it."""

from bisect import bisect_right
from collections.abc import Sequence

from msgspec.structs import replace

from coordinator.core import marks, phases, spans, triggers
from coordinator.core import messages as m
from coordinator.core.context import Context
from coordinator.core.records import Checkpoint, Compacting, Idle
from coordinator.core.state import State
from coordinator.errors import OriginalsDropped
from coordinator.items.entry import Entry, tokens_of
from coordinator.outcomes import Compacted, Reason
from coordinator.usage import Usage


def add(
    state: State, base: Sequence[Entry], cut: int, before: int, usage: Usage, context: Context
) -> m.Applied:
    """Make `base` the window for all below `cut`. Only the entries that no row holds are stored."""
    head, window = state.head, state.window
    chain, size, now = head.checkpoints, head.size, context.now
    shown, new = list(base), [index for index, entry in enumerate(base) if not entry.key]
    made = (chain.last_made - len(new), chain.last_made)
    for key, index in enumerate(new, made[0]):
        shown[index] = replace(base[index], id=base[index].id or key, key=key, time=now)
        state.added.append(shown[index])

    covers = head.log.position(cut)
    after = tokens_of(shown) + window.tail_tokens - tokens_of(window.tail[: window.index_of(cut)])
    rows = spans.in_order(entry.key for entry in shown)
    checkpoint = Checkpoint(chain.next_key, cut, covers, rows, made, now, before, after, usage)
    state.added.append(checkpoint)
    window.set_base(checkpoint, shown)
    keys = spans.add(chain.keys, checkpoint.key, checkpoint.key + 1)
    chain = replace(chain, keys=keys, next_key=checkpoint.key + 1, last_made=made[0])
    state.change(checkpoints=chain.ending_at(checkpoint))
    # A limit that belongs to no model was a guess, made to get past what is now folded.
    ceilings = {model: ceiling for model, ceiling in size.ceilings.items() if model}
    unremoved, cleared = max(size.correction, size.unremoved), replace(size.cleared, saved=0)
    state.amend("size", unremoved=unremoved, ceilings=ceilings, cleared=cleared)
    _revise(state)

    phase = head.compaction.phase
    phase = replace(phase, before=Idle()) if isinstance(phase, Compacting) else Idle()
    state.amend("compaction", phase=phase, last_skip=None)
    if triggers.is_clogged(state, shown, context):
        triggers.stall(state, Reason.WITHHELD, context)
    else:
        state.amend("compaction", stalls=0)
    return m.Applied(shown, Compacted(covers, before, after, usage))


def supersede(state: State, old: Checkpoint, *, and_older: bool) -> None:
    """Take `old` out of the chain, now that a newer checkpoint has its place."""
    chain, new = state.head.checkpoints, state.window.checkpoint
    assert new is not None
    keys = spans.within(chain.keys, 0 if and_older else old.key, new.key)
    state.amend("checkpoints", keys=spans.minus(chain.keys, keys))
    made = (old.made[0], 0 if and_older else old.made[1])
    state.doom(spans.union(keys, spans.minus(spans.add((), *made), spans.of(new.window()))))


def last_before(state: State, id: int) -> Checkpoint | None:
    """The newest checkpoint that does not cover `id`."""
    keys = state.head.checkpoints.keys

    def nth(number: int) -> Checkpoint:
        return state.checkpoint(spans.part(keys, number, 1)[0])

    standing = spans.count(keys)
    if state.head.checkpoints.cut > id:
        standing = bisect_right(range(standing - 1), id, key=lambda number: nth(number).cut)
    return nth(standing - 1) if standing else None


def revert(state: State, to: Checkpoint | None) -> None:
    """Discard every checkpoint after `to`, and what was known of the window as it was."""
    chain = state.head.checkpoints
    shorter = chain.ending_at(to)
    if shorter.keys != chain.keys:
        state.change(checkpoints=shorter)
        made = spans.add((), chain.last_made, to.made[0] if to else 0)
        state.doom(spans.union(spans.minus(chain.keys, shorter.keys), made))
        marks.withhold_changed_summaries(state)
        phases.void(state)
        state.unload()
    _revise(state)


def _revise(state: State) -> None:
    head = state.head
    state.change(
        log=replace(head.log, revision=head.log.revision + 1),
        runs=replace(head.runs, responses=()),
        size=replace(head.size, correction=head.size.fixed),
    )


def undo(state: State, message: m.Undo, context: Context) -> bool:
    head = state.head
    if not head.checkpoints.keys:
        return False
    if head.log.floor == head.checkpoints.cut:
        raise OriginalsDropped("cannot undo past a checkpoint whose originals were dropped")
    revert(state, last_before(state, head.checkpoints.cut - 1))
    return True


def drop_originals(state: State, message: m.DropOriginals, context: Context) -> int:
    head, current = state.head, state.window.checkpoint
    if current is None or current.cut == head.log.floor:
        return 0
    ids = spans.within(head.log.ids, current.cut)
    state.amend("log", ids=ids, floor=current.cut, dropped=current.covers)
    keys = (current.key, current.key + 1)
    state.amend("checkpoints", keys=keys, dropped=head.checkpoints.count - 1)
    behind = (head.checkpoints.last_made, current.cut)
    state.doom(spans.minus(head.checkpoints.keys, keys))
    state.doom(spans.minus(behind, spans.of(current.window())))
    marks.forget(state, spans.minus(behind, spans.of(entry.id for entry in state.window.base)))
    phases.void(state)  # it may be a rebuild, or about to replace this checkpoint
    return current.covers - head.log.dropped
