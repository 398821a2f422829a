"""Hold a history against the guarantees. Nothing here, or in what it calls, uses the core."""

import json
from collections.abc import Iterator, Sequence

from coordinator import errors
from coordinator.testing.simulation.folds import Folds
from coordinator.testing.simulation.history import (
    NEVER,
    Commit,
    History,
    Operation,
    Stored,
    Violation,
)
from coordinator.testing.simulation.linearizability import check_linearizable
from coordinator.testing.simulation.names import item
from coordinator.testing.simulation.scenario import Scenario

COMPACTS = frozenset({"compact", "compact-all", "rebuild"})
ROUNDING = 1e-6

_EXPECTED = (errors.StoreError, errors.HostClosed, errors.SessionCleared, errors.OriginalsDropped)


def check(history: History, scenario: Scenario) -> list[Violation]:
    """Every violation, the earliest first."""
    found = list(history.alarms)
    for session in scenario.sessions:
        operations = [o for o in history.operations if o.session == session]
        commits = [c for c in history.commits if c.session == session]
        calls = [c for c in history.calls.values() if c.session == session]
        if violation := check_linearizable(operations, commits):
            found.append(violation)
        found += Folds(history, scenario, operations, commits).check(calls)
        for operation in operations:
            for guarantee, what in _check_call(operation, operations, commits, scenario):
                found.append(
                    Violation(guarantee, f"`{operation}` {what}", session, operation.ended)
                )
    return sorted(found, key=lambda violation: violation.tick)


def _check_call(
    call: Operation, calls: Sequence[Operation], commits: Sequence[Commit], scenario: Scenario
) -> Iterator[tuple[str, str]]:
    if call.ended == NEVER:
        yield "progress", "was never answered"
        return
    if isinstance(call.error, errors.CompactionError):
        if call.verb not in COMPACTS:
            yield "5 failures", "failed because a compaction did"
    elif call.error is not None and not isinstance(call.error, _EXPECTED):
        yield "10 reasons", f"raised {call.error!r}, caused by {call.error.__cause__!r}"

    if call.verb in COMPACTS:
        folds = (c for c in commits if c.folds and call.began < c.tick < call.ended)
        if isinstance(call.result, int) and all(
            fold.after.checkpoint.covers != call.result for fold in folds
        ):
            yield "1 durable", f"reported a checkpoint over {call.result} items that was not stored"
    elif call.waited > ROUNDING and not call.queued:
        wait_tokens = scenario.wait_tokens
        if (
            call.verb != "open"
            or not wait_tokens
            or _most_tokens(call, calls, commits) <= wait_tokens
        ):
            yield "4 no waiting", f"waited {call.waited:.3f} s for something other than the store"
        elif call.waited > scenario.wait_seconds + ROUNDING:
            yield "4 no waiting", f"waited {call.waited:.3f} s, which is past wait_seconds"


def _most_tokens(call: Operation, calls: Sequence[Operation], commits: Sequence[Commit]) -> int:
    """An upper bound on the window during the call, at four bytes a token."""
    states = [Stored()]
    for commit in commits:
        if commit.tick < call.began:
            states = [commit.after]
        elif commit.tick < call.ended:
            states.append(commit.after)
    names = {name for state in states for name in state.window}
    # Between two calls of one commit, the window can hold items that never reach the disk.
    stored = {name for commit in commits for name in commit.after.transcript}
    names.update(n for c in calls if c.began < call.ended for n in c.names if n not in stored)
    return sum(len(json.dumps(item(name))) // 4 + 1 for name in names)
