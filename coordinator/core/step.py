"""What each message does to a session.

`step` changes the state in memory, adds effects to the context and returns the caller's answer.
The actor commits the change, and only then answers and starts the effects. If another worker
committed first, it discards all three, catches up and calls `step` again.

No result can be stale, because a session has one attempt whose result may apply, named in its
head, and everything that would spoil that result deletes the name in the same commit:

    append                               leaves it
    pop, or a withheld mark              deletes it if the item is in the prefix being folded
    clear, undo, a server-side result    delete it
    dropping the originals               deletes it
    a takeover                           replaces it

A handler that refuses raises before it changes anything.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from coordinator.core import attempts, runs, spans, triggers
from coordinator.core import messages as m
from coordinator.core.context import Context
from coordinator.core.cuts import marked
from coordinator.core.outcomes import Status
from coordinator.core.state import State
from coordinator.errors import KeyReused, OriginalsDropped
from coordinator.items.entry import Entry

T = TypeVar("T")

KEY_BYTES = 16
"""Half for the key and half for the items."""


def step(state: State, message: m.Message[T], context: Context) -> T:
    answer: T = _HANDLERS[type(message)](state, message, context)
    return answer


def _append(state: State, message: m.Append, context: Context) -> None:
    if message.key is not None and _is_repeat(state.head.keys, message.key):
        return
    if not message.entries:
        return
    context.edit(state)
    head = state.head
    if message.key is not None:
        head.keys = (head.keys + message.key)[-context.limits.append_keys * KEY_BYTES :]
    first = state.append(message.entries)
    head.loose = spans.add(head.loose, first, head.next_serial)
    triggers.notice_neglect(state, context)


def _is_repeat(keys: bytes, key: bytes) -> bool:
    at = keys.find(key[: KEY_BYTES // 2])
    if at < 0:
        return False
    if keys[at : at + KEY_BYTES] != key:
        raise KeyReused("this key was already used in this session, for other items")
    return True


def _get_window(state: State, message: m.GetWindow, context: Context) -> m.Window:
    return m.Window(state.window(message.limit), state.size)


def _pop(state: State, message: m.Pop, context: Context) -> Entry | None:
    head = state.head
    if not head.length:
        return None
    if not state.tail:
        _need_originals(state, "pop")
    context.edit(state)
    entry = state.pop()
    if head.attempt and entry.serial < head.attempt.stop:
        head.attempt = None
    head.pauses = tuple(pause for pause in head.pauses if entry.link not in pause.links)
    return entry


def _clear(state: State, message: m.Clear, context: Context) -> None:
    context.edit(state)
    state.clear(context.new_id())


def _undo(state: State, message: m.Undo, context: Context) -> bool:
    if not state.head.checkpoint.number:
        return False
    _need_originals(state, "undo")
    context.edit(state)
    state.revert_checkpoint()
    return True


def _need_originals(state: State, action: str) -> None:
    if state.head.floor == state.head.checkpoint.covers:
        raise OriginalsDropped(f"cannot {action} past a checkpoint whose originals were dropped")


def _drop_originals(state: State, message: m.DropOriginals, context: Context) -> int:
    dropped = state.head.checkpoint.covers - state.head.floor
    if dropped:
        context.edit(state)
        state.drop_originals()
        state.head.attempt = None  # it may be a rebuild, or about to replace this checkpoint
    return dropped


def _restore(state: State, message: m.Restore, context: Context) -> bool:
    if state.head.length:
        return False
    context.edit(state)
    state.restore(context.new_id(), message.head, message.entries, message.checkpoints)
    return True


def _get_status(state: State, message: m.GetStatus, context: Context) -> Status:
    head = state.head
    return Status(
        items=head.length,
        window_items=len(state.base) + len(state.tail),
        tokens=state.tokens,
        covers=head.checkpoint.covers,
        checkpoints=head.checkpoint.number,
        dropped=head.floor,
        withheld=len(marked(state.window(), head.withheld)) if head.withheld else 0,
        compacting=bool(head.attempt and head.attempt.lease_left(context.now)),
        last_skip=head.last_skip,
        last_error=head.failure.error if head.failure else None,
        usage=head.usage,
        last_write=context.now if state.dirty else state.touched or None,
    )


_HANDLERS: dict[type, Callable[[State, Any, Context], Any]] = {
    m.Append: _append,
    m.GetWindow: _get_window,
    m.Pop: _pop,
    m.Clear: _clear,
    m.Undo: _undo,
    m.DropOriginals: _drop_originals,
    m.Restore: _restore,
    m.GetStatus: _get_status,
    m.Begin: runs.begin,
    m.Resume: runs.resume,
    m.Record: runs.record,
    m.Responded: runs.responded,
    m.Suggest: attempts.suggest,
    m.Consider: attempts.consider,
    m.Claim: attempts.claim,
    m.Renew: attempts.renew,
    m.Folded: attempts.folded,
    m.GiveUp: attempts.give_up,
}
