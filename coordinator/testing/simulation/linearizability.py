"""Is there one order of a session's calls that gives every answer, and every state of the disk?

We walk through the history, keeping each explanation that still fits. A call that changes the
session must do so in a commit of its own host, between its start and its answer. Any other call
must be right for some state in that interval. One commit may hold many calls, in any order.

Here a commit may also bring a new checkpoint. `folds` judges whether it should have.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from coordinator.testing.simulation.history import NEVER, Commit, Fate, Operation, Violation
from coordinator.testing.simulation.model import READS, WRITES, Model, after


class Explanation(NamedTuple):
    model: Model
    done: frozenset[Operation]
    """The open calls that have had their effect."""


def check_linearizable(
    operations: Sequence[Operation], commits: Sequence[Commit]
) -> Violation | None:
    """Both are of one session."""
    calls = [o for o in operations if o.verb in WRITES or o.verb in READS]
    timeline: list[tuple[int, Operation | Commit]] = [(commit.tick, commit) for commit in commits]
    horizons: dict[Operation, int] = {}
    for call in calls:
        if call.fate is Fate.ANSWERED:
            timeline += [(call.began, call), (call.ended, call)]
        elif call.fate is Fate.UNSURE and call.verb in WRITES:
            horizon = horizons[call] = _horizon(call, calls)
            landings = [c.tick for c in commits if c.host == call.host and c.sent < horizon]
            timeline += [(call.began, call), (max([call.began, *landings]), call)]
    timeline.sort(key=lambda moment: moment[0])  # stable, so a commit precedes the calls it ends

    open_calls: list[Operation] = []
    explanations = {Explanation(Model(), frozenset())}
    for tick, event in timeline:
        if isinstance(event, Commit):
            writes = [
                call
                for call in open_calls
                if call.verb in WRITES
                and call.host == event.host
                and event.sent < horizons.get(call, NEVER)
            ]
            explanations = _through(event, explanations, writes, open_calls)
            if not explanations:
                return _unexplained_commit(event)
        elif event not in open_calls:
            open_calls.append(event)
            explanations = {_settled(each, [event], tick) for each in explanations}
        else:
            open_calls.remove(event)
            explanations = {
                Explanation(model, done - {event})
                for model, done in explanations
                if event in done or event.fate is Fate.UNSURE
            }
            if not explanations:
                return _unexplained_answer(event)
    return None


def _horizon(unsure: Operation, calls: Sequence[Operation]) -> int:
    """Once its host has answered a later call, it may no longer send this one to the store."""
    later = (c for c in calls if c.host == unsure.host and c.began > unsure.ended)
    return min((call.ended for call in later if call.fate is Fate.ANSWERED), default=NEVER)


def _settled(explanation: Explanation, calls: Iterable[Operation], tick: int) -> Explanation:
    """Take now every answer that is right now and changes nothing. Waiting could not help it."""
    model, done = explanation
    right = [
        call
        for call in calls
        if call.fate is Fate.ANSWERED and call not in done and after(model, call, tick) == model
    ]
    return Explanation(model, done.union(right))


def _through(
    commit: Commit,
    explanations: set[Explanation],
    writes: Sequence[Operation],
    open_calls: Sequence[Operation],
) -> set[Explanation]:
    """Every way to get from the explanations to what the commit stored."""
    reached, frontier = set(explanations), list(explanations)
    while frontier:
        model, done = frontier.pop()
        steps = [
            Explanation(successor, done | {write})
            for write in writes
            if write not in done
            and (successor := after(model, write, commit.tick)) is not None
            and successor != model
        ]
        if commit.folds:
            folded = model.stored._replace(checkpoints=commit.after.checkpoints)
            steps.append(Explanation(model._replace(stored=folded), done))
        for step in steps:
            step = _settled(step, open_calls, commit.tick)
            if step not in reached:
                reached.add(step)
                frontier.append(step)
    return {each for each in reached if each.model.stored == commit.after}


def _unexplained_commit(commit: Commit) -> Violation:
    before, now = (" ".join(s.transcript[s.floor :]) for s in (commit.before, commit.after))
    what = (
        f"no order of {commit.host}'s open calls leads from the rows ({before}) to ({now}), "
        f"and from {len(commit.before.checkpoints)} checkpoints to {len(commit.after.checkpoints)}"
    )
    return Violation("linearizable", what, commit.session, commit.tick)


def _unexplained_answer(call: Operation) -> Violation:
    if call.verb in WRITES:
        what = f"`{call}` was answered `{call.ending}`, but the disk does not bear that out"
        guarantee = "8 deleted" if call.verb in ("pop", "clear", "drop") else "1 durable"
        return Violation(guarantee, what, call.session, call.ended)
    what = f"`{call}` gave `{call.ending}`, which was not so at any time during the call"
    return Violation("9 fresh reads", what, call.session, call.ended)
