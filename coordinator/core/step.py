"""What each message does to a session.

`step` changes the state in memory, adds effects to the context and returns the caller's answer.
The actor commits the change, and only then answers and starts the effects. If another worker
committed first, it discards all three, catches up and calls `step` again.

No result can be stale, because a session has one attempt whose result may apply, named in its
head, and everything that would spoil that result calls `phases.void` in the same commit:

    append                               leaves it
    a rewrite, or a filter's mark        voids it if the item is in the prefix being folded
    undo, a server-side result           void it
    dropping the originals               voids it
    a takeover                           replaces it

A handler that refuses, or lacks rows, raises before it changes anything.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from coordinator.core import attempts, calls, checkpoints, log, pins, rewrite, runs, turns
from coordinator.core import messages as m
from coordinator.core.context import Context
from coordinator.core.state import State

T = TypeVar("T")


def step(state: State, message: m.Message[T], context: Context) -> T:
    answer: T = HANDLERS[type(message)](state, message, context)
    return answer


HANDLERS: dict[type, Callable[[State, Any, Context], Any]] = {
    m.Append: log.append,
    m.GetWindow: log.get_window,
    m.GetHead: log.get_head,
    m.GetStatus: log.get_status,
    m.SetMetadata: log.set_metadata,
    m.SetPin: pins.pin,
    m.Unpin: pins.unpin,
    m.GetPins: pins.get_pins,
    m.Pop: rewrite.pop,
    m.Truncate: rewrite.truncate,
    m.Erase: rewrite.erase,
    m.Clear: rewrite.clear,
    m.Delete: rewrite.delete,
    m.Restore: rewrite.restore,
    m.Follow: rewrite.follow,
    m.Undo: checkpoints.undo,
    m.DropOriginals: checkpoints.drop_originals,
    m.Begin: runs.begin,
    m.BeginTurn: runs.begin_turn,
    m.RenewTurn: turns.renew,
    m.EndTurn: turns.end,
    m.Resume: runs.resume,
    m.Opened: runs.opened,
    m.Added: runs.added,
    m.Answered: runs.answered,
    m.Judged: runs.judged,
    m.Called: calls.called,
    m.Responded: runs.responded,
    m.Suggest: attempts.suggest,
    m.Consider: attempts.consider,
    m.Claim: attempts.claim,
    m.Renew: attempts.renew,
    m.Folded: attempts.folded,
    m.Abandoned: attempts.abandoned,
    m.Failed: attempts.failed,
}
