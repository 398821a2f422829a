"""Hold a history against the guarantees. Nothing here, or in what it calls, uses the core.

What it demands of every run, by the number of the guarantee:

1. An acknowledged write is in a commit before its answer, a cancelled one in one commit or none,
   and a refused one in none.
2. At each new checkpoint, every item is in the window or went into one of its summaries.
3. Between a request for a summary and its checkpoint, nothing that was sent was deleted or
   withheld, and the checkpoint did not change.
4. Time passes in a call only while its host talks to the store, or in a permitted wait.
5. Only `compact` and `rebuild` raise `CompactionError`.
6. No compactor gets what a filter hid or replaced, or a run's item that no request showed.
7. Every request passes the simulated service's rules, and no checkpoint parts a pair.
8. No row, checkpoint, response id or later request stands for a deleted item.
9. Each session's history is linearizable.
10. `Limits` hold, every attempt ends with an event, and every error is one of ours.
11. On a small context, even with the compactor down, no turn that could fit fails for length.
13. A turn is answered after a bounded number of refusals, and a passing one leaves no trace.
14. Queued turns never interleave, and a key stores at most one turn.

It does not hold Claude's thinking against a filtered or a followed request, lets originals behind
another API's summary lose their reasoning, and lets a turn read between the parts of a fork. It
excuses four cases that it cannot judge: a summary that is applied and undone in one commit, an
event lost in a store outage, a question that the service's own summary stands for, and a resumed
run's copy of a deleted text that has a twin. Runs that delete sessions in use have no keys.
"""

from collections.abc import Iterator
from functools import lru_cache

from coordinator import errors
from coordinator.testing.simulation.folds import Folds
from coordinator.testing.simulation.history import (
    NEVER,
    Fate,
    Finding,
    History,
    Operation,
    Violation,
)
from coordinator.testing.simulation.linearizability import check_linearizable
from coordinator.testing.simulation.model import DELETES
from coordinator.testing.simulation.names import (
    Api,
    Name,
    is_private,
    is_summary,
    item,
    listed,
    original,
    tokens_of,
    with_part,
)
from coordinator.testing.simulation.rivals import Rivals
from coordinator.testing.simulation.scenario import Scenario

COMPACTS = frozenset({"compact", "compact-all", "rebuild"})
ROUNDING = 1e-6
UNNAMED_TOKENS = 50
"""A reply may add this much to a request that its name does not show."""
REASONING_TOKENS = 25
PIN_TOKENS = 90
"""With its acknowledgement, and the reply that may be made up to go before it."""

_EXPECTED = (
    errors.StoreError,
    errors.HostClosed,
    errors.SessionCleared,
    errors.HistoryChanged,
    errors.OriginalsDropped,
    errors.InvalidInput,
    errors.TurnTakenOver,
    errors.TurnIncomplete,
    errors.AlreadyAnswered,
)


class TooLong(Exception):
    """The simulated model's refusal."""

    status_code = 400


class Refused(Exception):
    """The simulated service's refusal for any other reason."""

    status_code = 400

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


def check(history: History, scenario: Scenario) -> list[Violation]:
    """Every violation, the earliest first."""
    found = list(history.alarms)
    for session in sorted({operation.session for operation in history.operations}):
        operations = [o for o in history.operations if o.session == session]
        commits = [c for c in history.commits if c.session == session]
        # A turn that needs room is handed a shorter window, or one made from two reads.
        exact = [
            o
            for o in operations
            if o.verb != "open" or not (_may_wait(o, history, scenario) or _may_unfold(o, history))
        ]
        if violation := check_linearizable(history, exact, commits):
            found.append(violation)
        found += Folds(history, scenario, session, commits).check()
        found += Rivals(history, scenario, session, commits).check()
        for call in operations:
            for guarantee, what in _check_call(call, history, scenario):
                found.append(Violation(guarantee, f"`{call}` {what}", session, call.ended))
    return sorted(found, key=lambda violation: violation.tick)


def _check_call(call: Operation, history: History, scenario: Scenario) -> Iterator[Finding]:
    if call.ended == NEVER:
        yield "progress", "was never answered"
        return
    if isinstance(call.error, errors.UnreadableSummary) and len(scenario.apis) > 1:
        if not any(state.floor for state in history.states(call.session, call.began, call.ended)):
            yield "13 answered", "could not read a summary whose originals were still there"
    elif isinstance(call.error, errors.CompactionError):
        if call.verb not in COMPACTS:
            yield "5 failures", "failed because a compaction did"
    elif isinstance(call.error, errors.SessionDamaged):
        yield "1 durable", "found the session damaged"
    elif isinstance(call.error, errors.ErrorInReply) and call.cut:
        pass  # the upstream broke before any output
    elif call.error is not None and not isinstance(call.error, (*_EXPECTED, TooLong, Refused)):
        yield "10 reasons", f"raised {call.error!r}, caused by {call.error.__cause__!r}"

    if call.window is not None:
        held = history.originals(call.window)
        if extra := held - set(call.names):
            yield "8 deleted", f"gave a window with {listed(extra)}, which its history lacks"
        lost = {
            n for n in call.names if not (n in held or (scenario.input_filter and is_private(n)))
        }
        if lost and scenario.context_tokens is None:
            yield "2 lossless", f"gave a window without {listed(lost)}"

    if call.verb in COMPACTS:
        if isinstance(call.result, int) and not _may_have_folded(call, history):
            yield "1 durable", f"reported a checkpoint over {call.result} items that was not stored"
    elif call.waited > ROUNDING and not _may_queue(call):
        if not _may_wait(call, history, scenario):
            yield "4 no waiting", f"waited {call.waited:.3f} s for something other than the store"
        elif call.waited > scenario.wait_seconds * (1 + call.refusals) + ROUNDING:
            yield "4 no waiting", f"waited {call.waited:.3f} s, which is past wait_seconds"


def _may_queue(call: Operation) -> bool:
    return call.opens and call.turn is not None and (call.turn.queued or call.turn.keyed)


def _may_have_folded(call: Operation, history: History) -> bool:
    """The checkpoint reached the disk, or another call may have removed it in the same commit."""
    return any(
        commit.folds and commit.after.checkpoint.covers == call.result
        for commit in history.commits
        if commit.session == call.session and call.began < commit.tick < call.ended
    ) or any(
        other.verb in DELETES | {"undo", "follow"}
        and (other.ended > call.began or other.fate is Fate.UNSURE)
        for other in history.operations
        if (other.session, other.host) == (call.session, call.host) and other.began < call.ended
    )


def _may_wait(call: Operation, history: History, scenario: Scenario) -> bool:
    """A new turn may wait past `wait_tokens`, and any request for a model that it may not fit."""
    if scenario.context_tokens is not None:
        return call.verb in ("open", "write", "request", "follow")
    if scenario.wait_tokens is None or not (call.opens or call.verb in ("request", "follow")):
        return False
    states = history.states(call.session, call.began, call.ended)
    names = {name for state in states for name in state.window}.union(call.shows or (), call.names)
    # Between two calls of one commit, the window can hold items that never reach the disk.
    earlier = [o for o in history.operations if o.session == call.session and o.began < call.ended]
    names.update(name for other in earlier for name in other.names if name not in history.ids)
    sizes = (_most_tokens(name, scenario.apis, scenario.user_part) for name in names)
    pins = {pin for state in states for pin in state.pins}
    pins.update(other.pin for other in earlier if other.pin and other.ended > call.began)
    return sum(sizes) + PIN_TOKENS * len(pins) > scenario.wait_tokens


@lru_cache(maxsize=4096)
def _most_tokens(name: Name, apis: tuple[Api, ...], user_part: str | None) -> int:
    if name[0] in "nx":
        return UNNAMED_TOKENS
    forms = [item(name, api) for api in apis]
    if user_part and name[0] in "up":
        forms = [with_part(item(name, api), user_part, api) for api in apis]
    # A call may bring a made-up result, and a reply the rest of a streamed text.
    unnamed = UNNAMED_TOKENS * (name[0] in "ac")
    if name[0] == "c" and apis != ("responses",):  # its reasoning is inside it
        unnamed += REASONING_TOKENS
    return max(tokens_of([form]) for form in forms) + unnamed


def _may_unfold(call: Operation, history: History) -> bool:
    """Another API cannot read a provider's own summary, and is sent what that covers instead."""
    return call.mixed and any(
        is_summary(name) and history.calls[original(name)].server_side
        for state in history.states(call.session, call.began, call.ended)
        for name in state.checkpoint.names
    )
