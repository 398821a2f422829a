"""One rewrite: from this item on, history has changed.

Pop, truncate, erase and a followed edit differ only in which items they remove. A clear removes
all of them, and so needs to read nothing.
"""

from msgspec.structs import replace

from coordinator.core import checkpoints, log, marks, phases, pins, runs, spans, triggers
from coordinator.core import messages as m
from coordinator.core.context import Context
from coordinator.core.records import NO_HEAD, BackingOff, Compaction, Followed, Head, KeyedTurn, Log
from coordinator.core.spans import Spans
from coordinator.core.state import State
from coordinator.errors import InvalidInput, OriginalsDropped
from coordinator.items.entry import ANY_API, Entry, tokens_of
from coordinator.items.pairing import with_partners

REACH = 2_000
"""How far from an item an erase looks for its partners. Replay drops any that are further."""


def rewrite(state: State, ids: Spans) -> bool:
    """Remove items, and all that came from them. True if that cost a summary or an attempt."""
    before = state.head.checkpoints
    _forget_savings(state, ids)
    checkpoints.revert(state, checkpoints.last_before(state, ids[0]))
    voided = phases.void(state, ids[0])
    marks.forget(state, ids)
    state.doom(ids)
    for start, stop in spans.ranges(ids):
        state.window.remove(start, stop)

    head = state.head
    left = spans.minus(head.log.ids, ids)
    apis = head.log.apis if left or head.log.dropped else ANY_API
    state.amend("log", ids=left, rewritten=head.log.revision, apis=apis)
    if isinstance(phase := head.compaction.phase, BackingOff):  # what was refused may be gone
        state.amend("compaction", phase=replace(phase, refused_tokens=0))
    if head.followed is not None:
        state.amend("followed", digest=b"")
    return voided or head.checkpoints.keys != before.keys


def _forget_savings(state: State, ids: Spans) -> None:
    """The stubs of items that go save nothing any more. The next reply gives the exact figure."""
    cleared = state.head.size.cleared
    if cleared.saved and (stubs := spans.within(ids, stop=cleared.below)):
        gone = tokens_of(entry for entry in state.window.tail if spans.holds(stubs, entry.id))
        saved = max(0, cleared.saved - gone) if state.loaded else 0
        state.amend("size", cleared=replace(cleared, saved=saved))


def pop(state: State, message: m.Pop, context: Context) -> Entry | None:
    transcript = state.head.log
    if not transcript.ids:
        if transcript.dropped:
            raise OriginalsDropped("cannot pop past a checkpoint whose originals were dropped")
        return None
    last = (transcript.ids[-1] - 1, transcript.ids[-1])
    [entry] = state.originals(last)
    rewrite(state, last)
    pauses = state.head.runs.pauses
    state.amend("runs", pauses=tuple(p for p in pauses if set(entry.opens).isdisjoint(p.links)))
    return entry


def truncate(state: State, message: m.Truncate, context: Context) -> int:
    return remove_from(state, message.id)


def remove_from(state: State, id: int) -> int:
    _check_present(state.head.log, id)
    ids = spans.within(state.head.log.ids, id)
    rewrite(state, ids)
    return spans.count(ids)


def erase(state: State, message: m.Erase, context: Context) -> list[tuple[int, Entry]]:
    transcript, id = state.head.log, message.id
    _check_present(transcript, id)
    near = state.originals(spans.within(transcript.ids, id - REACH, id + REACH))
    chosen = [index for index, entry in enumerate(near) if entry.id == id]
    gone = [near[index] for index in sorted(with_partners(near, chosen, whole_responses=True))]
    rewrite(state, spans.of(entry.id for entry in gone))
    return [(transcript.position(entry.id), entry) for entry in gone]


def _check_present(transcript: Log, id: int) -> None:
    if 0 < id < transcript.floor:
        raise OriginalsDropped(
            f"item {id} lives on only in a summary, whose originals were dropped; to be rid of it, "
            "clear or delete the session, after copying what you want to keep from originals()"
        )
    if not spans.holds(transcript.ids, id):
        raise InvalidInput(f"the session has no item with the id {id}")


def clear(state: State, message: m.Clear, context: Context) -> None:
    old = state.head
    if old.exists:
        empty = Head(
            log=Log(next_id=old.log.next_id),
            compaction=Compaction(usage=old.compaction.usage),
            calls=old.calls,
        )
        _start_anew(state, empty, context)
    else:
        state.start_over(NO_HEAD)  # which ends any first turn


def restore(state: State, message: m.Restore, context: Context) -> bool:
    if state.head.log.length or state.head.pins.keys:
        return False
    _start_anew(state, message.head, context)
    state.added += message.rows
    state.metadata = message.metadata or state.metadata
    return True


def _start_anew(state: State, head: Head, context: Context) -> None:
    """The store deletes all the rows of an incarnation that has ended."""
    old, metadata = state.head, state.metadata
    transcript = replace(head.log, cleared=True)
    state.start_over(replace(head, incarnation=context.new_id(), log=transcript))
    # Keys stay used, so that a retry cannot bring back what was cleared.
    keyed_turns = tuple(KeyedTurn(turn.key) for turn in old.keyed_turns)
    state.change(append_keys=old.append_keys, keyed_turns=keyed_turns, leases=(), first_turns=())
    state.metadata = metadata


def delete(state: State, message: m.Delete, context: Context) -> bool:
    existed = state.head.exists
    state.start_over(NO_HEAD)
    return existed


def follow(state: State, message: m.Follow, context: Context) -> m.Reading | None:
    """An edit that takes a checkpoint with it leaves no window to read, so it answers None too."""
    head = state.head
    if head.followed is None and head.log.length:
        raise InvalidInput(
            "this session was appended to, so it cannot follow a history; "
            "use another session id, or clear it first"
        )
    if (head.incarnation, head.log) != (message.known.incarnation, message.known.log):
        return None
    followed = head.followed or Followed()
    if message.kept < head.log.dropped:
        pinned = state.window.pins
        clear(state, m.Clear(), context)
        pins.hold(state, pinned)  # to the caller this is an edit like any other
    elif edited := spans.part(head.log.ids, message.kept - head.log.dropped):
        lost, calmer = rewrite(state, edited), replace(followed, calm=followed.calm + 1)
        # A reminder that moves along at the end must not hide an edit further back.
        further_on = spans.within(head.log.ids, followed.edited, edited[0])
        if further_on and not lost and not triggers.is_calm(calmer):
            followed = calmer
        else:
            followed = Followed(losses=followed.losses + lost, edited=edited[0])
    elif message.entries:
        followed = replace(followed, calm=followed.calm + 1)
    if message.entries or head.exists:
        log.store(state, message.entries, context, message.apis)
        state.change(followed=replace(followed, digest=message.digest))
        # Any filter stands ahead of us, so all of the history is for the model.
        state.amend("marks", horizon=state.head.log.next_id)
    if not state.loaded:
        return None
    triggers.ask_policy(state, context)
    return runs.begin(state, m.Begin(), context)
