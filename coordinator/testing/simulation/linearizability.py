"""Is there one order of a session's calls that gives every answer, and every state of the disk?

We walk through the history, keeping each explanation that still fits. A call that changes the
session must do so in a commit of its own host, between its start and its answer. Any other call
must be right for some state in that interval. One commit may hold many calls, in any order.

Here a commit may also bring a new checkpoint. `folds` judges whether it should have.
"""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from operator import eq
from typing import NamedTuple

from coordinator.testing.simulation.history import (
    NEVER,
    Commit,
    Fate,
    History,
    Operation,
    Stored,
    Violation,
)
from coordinator.testing.simulation.model import DELETES, READS, WRITES, Model, after

MOST_TRACELESS_WRITES = 3
"""Of those that got no answer, and that one commit would have both made and deleted."""

_DELETE_MANY = DELETES - {"pop", "drop"} | {"follow", "fork"}


class Explanation(NamedTuple):
    model: Model
    done: frozenset[Operation]
    """The open calls that have had their effect."""
    spare: frozenset[Operation] = frozenset()
    """Those of them that found no session to empty, or may have been refused in silence, and so
    may instead take effect later."""


def check_linearizable(
    history: History, operations: Sequence[Operation], commits: Sequence[Commit]
) -> Violation | None:
    """The operations and the commits are of one session."""
    calls = [o for o in operations if o.verb in WRITES or o.verb in READS]
    timeline: list[tuple[int, Operation | Commit]] = [(commit.tick, commit) for commit in commits]
    horizons: dict[Operation, int] = {}
    for call in calls:
        if call.fate is Fate.ANSWERED:
            timeline += [(call.began, call), (call.ended, call)]
        elif call.fate is Fate.UNSURE and call.verb in WRITES:
            horizon = horizons[call] = _horizon(call, calls)
            landings = [c.tick for c in commits if c.host == call.host and c.sent < horizon]
            last = horizon if call.verb == "delete" else call.began
            timeline += [(call.began, call), (max([last, *landings]), call)]
    timeline.sort(key=lambda moment: moment[0])  # stable, so a commit precedes the calls it ends

    search = _Search(history, horizons)
    for tick, event in timeline:
        if isinstance(event, Commit):
            search.commit(event)
            if not search.explanations:
                return _unexplained_commit(event)
        elif event not in search.open_calls:
            search.begin(event, tick)
        else:
            search.end(event)
            if not search.explanations:
                return _unexplained_answer(event)
    return None


def _horizon(unsure: Operation, calls: Sequence[Operation]) -> int:
    """Once its host has answered a later call, it may no longer send this one to the store."""
    later = (c for c in calls if c.host == unsure.host and c.began > unsure.ended and not c.source)
    return min((call.ended for call in later if call.fate is Fate.ANSWERED), default=NEVER)


class _Search:
    def __init__(self, history: History, horizons: dict[Operation, int]) -> None:
        self.open_calls: list[Operation] = []
        self.explanations = {Explanation(Model(), frozenset())}
        self._history = history
        self._horizons = horizons
        self._stored = Stored()
        # Many explanations share a model, and differ only in which calls are done.
        self._after = cache(partial(after, history=history))

    def begin(self, call: Operation, tick: int) -> None:
        self.open_calls.append(call)
        self.explanations = {self._settled(each, [call], tick) for each in self.explanations}
        self._without_a_trace(tick)

    def end(self, call: Operation) -> None:
        self.open_calls.remove(call)
        self.explanations = {
            Explanation(model, done - {call}, spare - {call})
            for model, done, spare in self.explanations
            if call in done or call.fate is Fate.UNSURE
        }

    def commit(self, commit: Commit) -> None:
        self._stored = commit.after
        self._advance(commit)
        self._without_a_trace(commit.tick)

    def _without_a_trace(self, tick: int) -> None:
        """A host that makes a session and deletes it in one batch has nothing to commit."""
        if not self._stored.exists:
            for call in self.open_calls:
                if call.verb == "delete":
                    nothing = (Stored(), Stored(), (), (), False, False)
                    self._advance(Commit(call.host, call.session, tick, tick, *nothing))

    def _settled(self, start: Explanation, calls: Iterable[Operation], tick: int) -> Explanation:
        """Take now every answer that is right now and changes nothing."""
        model, done, spare = start
        right = [
            call
            for call in calls
            if call.fate is Fate.ANSWERED
            and call not in done
            and model in self._after(model, call, tick)
        ]
        optional = frozenset(
            call for call in right if call.verb in ("clear", "delete") or call.silent
        )
        return Explanation(model, done.union(right), spare | optional)

    def _saw_a_passing_summary(self, call: Operation, commit: Commit) -> bool:
        """A summary that is applied and taken back in one batch is in no commit. Only a read or an
        undo of that batch can have seen it."""
        if call.host != commit.host or call.verb not in ("undo", *READS):
            return False
        history = self._history
        return any(
            (made.host, made.session) == (commit.host, commit.session)
            and made.succeeded
            and made.tick < commit.tick
            and (call.verb == "undo" or made.summary in call.ending.split())
            and not any(made.summary in each.after.checkpoint.names for each in history.commits)
            for made in history.calls.values()
        )

    def _advance(self, commit: Commit) -> None:
        """Find every way to get from the explanations to what the commit stored."""
        writes = [
            call
            for call in self.open_calls
            if call.verb in WRITES
            and call.host == commit.host
            and commit.sent < self._horizons.get(call, NEVER)
        ]
        witnesses = [call for call in self.open_calls if self._saw_a_passing_summary(call, commit)]
        # These may happen any number of times, so it would only multiply the search to note which.
        unowed = {call for call in writes if call.verb == "follow" and call.fate is Fate.UNSURE}
        reached, frontier = set(self.explanations), list(self.explanations)
        while frontier:
            model, done, spare = frontier.pop()
            steps = [
                Explanation(successor, (done | {write}) - unowed, spare - {write})
                for write in writes
                # A `follow` stores its history again if another gets in before it has its window.
                if write not in done or write in spare or write.verb == "follow"
                for successor in self._after(model, write, commit.tick)
                if successor != model
            ]
            if commit.folds:
                folded = model.stored._replace(checkpoints=commit.after.checkpoints)
                steps.append(Explanation(model._replace(stored=folded), done, spare))
            steps += [Explanation(model, done | {call}, spare) for call in witnesses]
            afresh = model.stored.floor and any(write.verb == "follow" for write in writes)
            if commit.partial and (afresh or not model.stored.transcript):
                # The first part of a write makes the session. It starts the session anew for a
                # fork, and for a history that cannot be compared with dropped originals.
                empty = Stored(exists=True, pins=model.stored.pins)
                begun = model._replace(stored=empty, cleared=commit.tick)
                steps.append(Explanation(begun, done, spare))
                steps.append(Explanation(begun._replace(cleared=model.cleared), done, spare))
            for step in (step for step in steps if _may_lead_to(commit, step, writes)):
                step = self._settled(step, self.open_calls, commit.tick)
                if step not in reached:
                    reached.add(step)
                    frontier.append(step)
        self.explanations = {each for each in reached if each.model.stored == commit.after}


def _may_lead_to(commit: Commit, step: Explanation, writes: Sequence[Operation]) -> bool:
    """Whether the calls that are left can delete what the commit lacks.

    After an outage many writes are in doubt, and there would be millions of orders to try. To give
    up on one can only raise a false alarm, and never hide a fault.
    """
    ours, stored = step.model.stored.transcript, commit.after.transcript
    extra = ours[[*map(eq, ours, stored), False].index(False) :]
    left = [w.verb for w in writes if w not in step.done or w in step.spare or w.verb == "follow"]
    if _DELETE_MANY.isdisjoint(left):
        return len(extra) <= left.count("pop")
    unstored = set(extra).difference(stored)
    unsure = (w for w in writes if w.fate is Fate.UNSURE and w.verb in ("add", "write"))
    return sum(not unstored.isdisjoint(write.names) for write in unsure) <= MOST_TRACELESS_WRITES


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
        guarantee = "8 deleted" if call.verb in DELETES else "1 durable"
        return Violation(guarantee, what, call.session, call.ended)
    what = f"`{call}` gave `{call.ending}`, which was not so at any time during the call"
    return Violation("9 fresh reads", what, call.session, call.ended)
