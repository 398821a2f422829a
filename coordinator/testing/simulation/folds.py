"""Judge what was sent to the compactor, and each checkpoint that reached the disk."""

from collections.abc import Iterable, Iterator, Sequence

from coordinator.testing.simulation.history import (
    NEVER,
    Call,
    Commit,
    Fate,
    History,
    Operation,
    Violation,
)
from coordinator.testing.simulation.names import Name, debris, group, is_private, is_summary
from coordinator.testing.simulation.scenario import Scenario

Finding = tuple[str, str]
"""A guarantee, and how it was broken."""


class Folds:
    """Of one session."""

    def __init__(
        self,
        history: History,
        scenario: Scenario,
        operations: Sequence[Operation],
        commits: Sequence[Commit],
    ) -> None:
        self._history = history
        self._scenario = scenario
        self._operations = operations
        self._commits = commits
        self._stored_at: dict[Name, int] = {}
        self._deleted_at: dict[Name, int] = {}
        for commit in commits:
            before, after = set(commit.before.transcript), set(commit.after.transcript)
            self._stored_at |= dict.fromkeys(after - before, commit.tick)
            self._deleted_at |= dict.fromkeys(before - after, commit.tick)
        self._withheld_at: dict[Name, int] = {}
        for result in operations:
            for name in result.hides or ():
                marked = self._stored_at.get(result.names[-1], NEVER)
                self._withheld_at[name] = min(marked, self._withheld_at.get(name, NEVER))

    def check(self, calls: Iterable[Call]) -> Iterator[Violation]:
        for call in calls:
            if not call.server_side:
                for finding in self._check_request(call):
                    yield Violation(*finding, call.session, call.tick)
        changed_at = 0
        for commit in self._commits:
            findings = [*self._check_remains(commit)]
            if commit.folds:
                findings += [*self._check_result(commit, changed_at), *self._check_cut(commit)]
            for finding in findings:
                yield Violation(*finding, commit.session, commit.tick)
            if commit.after.checkpoint != commit.before.checkpoint:
                changed_at = commit.tick

    def _check_request(self, call: Call) -> Iterator[Finding]:
        if deleted := _before(call.informed, self._deleted_at, self._history.originals(call.given)):
            yield "8 deleted", f"the compactor was sent {_list(deleted)} after its deletion"
        if self._scenario.input_filter and (private := set(filter(is_private, call.given))):
            yield "6 withheld", f"the compactor was sent {_list(private)} despite the input filter"
        if self._may_include_withheld(call):
            return
        if withheld := _before(call.informed, self._withheld_at, call.given):
            yield "6 withheld", f"the compactor was sent {_list(withheld)}, which a filter hid"
        vouched = self._scenario.input_filter or self._scenario.mode == "input"
        if not vouched and (unseen := self._unconfirmed(call)):
            yield "6 withheld", f"the compactor was sent {_list(unseen)}, which no result confirmed"

    def _may_include_withheld(self, call: Call) -> bool:
        return any(
            order.verb == "compact-all"
            and order.host == call.host
            and order.began < call.tick
            and (call.tick < order.ended or order.fate is Fate.UNSURE)
            for order in self._operations
        )

    def _unconfirmed(self, call: Call) -> set[Name]:
        """Items of runs that no unfiltered result can have shown to the model by then."""
        writes = [o for o in self._operations if o.view is not None and o.began < call.tick]
        results = [result for result in writes if result.hides == ()]
        confirmed = {name for result in results for name in result.names}
        seen_until = max((r.view.last_answer for r in results if r.view), default=0)
        return {
            name
            for write in writes
            for name in write.names
            if name in call.given
            and name not in confirmed
            and self._stored_at.get(name, 0) > seen_until
        }

    def _check_remains(self, commit: Commit) -> Iterator[Finding]:
        """Nothing in the store stands for an item that is not in the transcript."""
        after, originals = commit.after, self._history.originals
        if after != commit.before:
            for covers, names in after.checkpoints:
                if extra := originals(names) - set(after.transcript[:covers]):
                    yield (
                        "8 deleted",
                        f"a checkpoint holds {_list(extra)}, not among what it covers",
                    )
        for response_id in commit.response_ids:
            if extra := originals(self._history.responses[response_id]) - set(after.transcript):
                yield "8 deleted", f"the session keeps {response_id}, which holds {_list(extra)}"

    def _check_result(self, commit: Commit, changed_at: int) -> Iterator[Finding]:
        summaries = [self._history.calls[n] for n in commit.after.checkpoint.names if is_summary(n)]
        call = max(summaries, key=lambda call: call.tick, default=None)
        if call is None or not call.succeeded:
            yield "5 failures", "a checkpoint was made without a summary from a successful call"
            return
        # A last piece that is wholly carried extends the checkpoint without a new summary.
        if call.summary in commit.before.checkpoint.names:
            return
        if changed_at > call.tick:
            yield "3 stale", f"{call.summary} applied though the checkpoint had changed meanwhile"
        if deleted := _before(commit.tick + 1, self._deleted_at, call.given):
            yield "3 stale", f"{call.summary} applied though {_list(deleted)} had been deleted"
        if not (call.server_side or self._may_include_withheld(call)) and (
            withheld := _before(commit.tick, self._withheld_at, call.given)
        ):
            yield "3 stale", f"{call.summary} applied though {_list(withheld)} had been withheld"

    def _check_cut(self, commit: Commit) -> Iterator[Finding]:
        after = commit.after
        window = set(after.window)
        owed = set(after.transcript) - debris(after.transcript)
        lost = owed - self._history.originals(window)
        if self._scenario.input_filter:
            lost = {name for name in lost if not is_private(name)}
        if lost:
            yield "2 lossless", f"{_list(lost)} left the window without reaching the compactor"
        if after.floor and after.checkpoints[0].covers != after.floor:
            yield "2 lossless", "the checkpoint that stood for the dropped originals is gone"

        staying = {group(name) for name in owed & window}
        if parted := {name for name in owed - window if group(name) in staying}:
            yield "7 valid", f"{_list(parted)} was folded without its partner"
        if len(window) < len(after.window):
            yield "7 valid", f"the window holds an item twice: {after}"
        if instructions := {name for name in owed - window if name[0] == "d"}:
            yield "7 valid", f"the developer message {_list(instructions)} was not carried"


def _before(tick: int, ticks: dict[Name, int], names: Iterable[Name]) -> set[Name]:
    return {name for name in names if ticks.get(name, NEVER) < tick}


def _list(names: Iterable[Name]) -> str:
    return " ".join(sorted(names, key=lambda name: (int(group(name)), name)))
