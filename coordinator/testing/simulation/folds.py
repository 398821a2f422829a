"""Judge each checkpoint that reached the disk, and all that may hold a deleted item."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from coordinator.testing.simulation.history import (
    NEVER,
    Call,
    Commit,
    Fate,
    Finding,
    History,
    Request,
    Violation,
)
from coordinator.testing.simulation.names import (
    NOTICE,
    SLOTS,
    Name,
    Names,
    debris,
    group,
    is_notice,
    is_private,
    is_summary,
    listed,
    original,
    quoted_in,
    slot_of,
)
from coordinator.testing.simulation.scenario import Scenario
from coordinator.testing.simulation.shown import Shown


class Folds:
    """Of one session."""

    def __init__(
        self, history: History, scenario: Scenario, session: str, commits: Sequence[Commit]
    ) -> None:
        self._history = history
        self._scenario = scenario
        self._session = session
        self._commits = commits
        self._shown = Shown(history, scenario, session)
        self._absences: dict[Name, list[list[int]]] = {}
        """When each item was deleted, and when a followed history brought it back."""
        for commit in commits:
            before, after = set(commit.before.transcript), set(commit.after.transcript)
            for name in before - after:
                self._absences.setdefault(name, []).append([commit.tick, NEVER])
            for name in (after - before) & self._absences.keys() if scenario.follows else ():
                self._absences[name][-1][1] = commit.tick

    def check(self) -> Iterator[Violation]:
        history, session = self._history, self._session
        for call in history.calls.values():
            if call.session == session and not call.server_side:
                for finding in (*self._check_given(call), *self._shown.check(call)):
                    yield Violation(*finding, session, call.tick)
        for request in history.requests:
            if request.session == session:
                for finding in self._check_request(request):
                    yield Violation(*finding, session, request.tick)
        changed_at = 0
        for commit in self._commits:
            findings = [*self._check_remains(commit)]
            if commit.folds:
                findings += [*self._check_result(commit, changed_at), *self._check_cut(commit)]
                findings += self._check_kept(commit)
            for finding in findings:
                yield Violation(*finding, session, commit.tick)
            if commit.after.checkpoint != commit.before.checkpoint:
                changed_at = commit.tick

    def _deleted(self, before: int, until: int, window: Iterable[Name]) -> set[Name]:
        names = self._history.originals(window) if self._absences else ()
        return {
            name
            for name in names
            for gone, back in self._absences.get(name, ())
            if gone < before and until < back
        }

    def _check_given(self, call: Call) -> Iterator[Finding]:
        if deleted := self._deleted(call.informed, call.tick, call.given):
            yield "8 deleted", f"the compactor was sent {listed(deleted)} after its deletion"
        # Where nothing can be too long, only clearing cuts an item, and that is for requests alone.
        stubs = [name for name in call.given if name.endswith("~")]
        if stubs and not (self._scenario.context_tokens or self._scenario.compactor_items):
            yield "2 lossless", f"the compactor was sent the stub {listed(stubs)}"

    def _check_request(self, request: Request) -> Iterator[Finding]:
        names = [original(name) for name in request.names if not is_notice(name)]
        quoted = quoted_in(request.names)
        if deleted := self._deleted(request.informed, request.tick, [*names, *quoted]):
            yield "8 deleted", f"the model was sent {listed(deleted)} after its deletion"
        now = self._history.states(request.session, request.tick, request.tick)[-1]
        # A turn that was taken over under its key may meet its rival's copy of their question.
        copies = request.shared in now.covered and names.count(request.shared) == 2
        if len(set(names)) + copies < len(names):
            yield "7 valid", f"a request holds an item twice: {' '.join(request.names)}"
        if not self._has_current_pins(request):
            yield "pins", f"a request has the pins ({listed(request.pins)}), unlike its session"
        question = request.question
        # The service's own summary of the run stands for its question.
        calls = (self._history.calls[name] for name in names if name in self._history.calls)
        summarised = any(call.server_side for call in calls)
        if question in now.transcript[now.floor :] and not (question in names or summarised):
            yield "11 fits", f"the request has lost its own question {question}"

    def _has_current_pins(self, request: Request) -> bool:
        """Each slot is as it was at some moment since the run last had to hear from its session."""
        history, session = self._history, request.session
        states = history.states(session, request.informed, request.tick)
        # Between two calls of one commit, a slot can be in a state that never reaches the disk.
        racing = [
            call
            for call in history.operations
            if call.session == session
            and call.began < request.tick
            and (call.ended > request.informed or call.fate is Fate.UNSURE)
        ]
        for slot in SLOTS:
            known = [[pin for pin in state.pins if slot_of(pin) == slot] for state in states]
            for call in racing:
                if call.pin and slot_of(call.pin) == slot:
                    known.append([call.pin] if call.verb == "pin" else [])
                elif call.verb in ("clear", "delete", "expire"):
                    known.append([])
            if [pin for pin in request.pins if slot_of(pin) == slot] not in known:
                return False
        return True

    def _check_remains(self, commit: Commit) -> Iterator[Finding]:
        """Nothing in the store stands for an item that is not in the transcript."""
        after, originals = commit.after, self._history.originals
        if after != commit.before:
            for covers, names in after.checkpoints:
                if extra := originals(names) - set(after.transcript[:covers]):
                    yield (
                        "8 deleted",
                        f"a checkpoint holds {listed(extra)}, not among what it covers",
                    )
        others = [*commit.other_rows, *quoted_in(commit.other_rows)]
        if extra := originals(others) - set(after.transcript):
            yield "8 deleted", f"the store keeps a summary or a copy of {listed(extra)}"
        for response_id in commit.response_ids:
            if extra := originals(self._history.responses[response_id]) - set(after.transcript):
                yield "8 deleted", f"the session keeps {response_id}, which holds {listed(extra)}"

    def _check_result(self, commit: Commit, changed_at: int) -> Iterator[Finding]:
        summaries = [
            self._history.calls[original(n)] for n in commit.after.checkpoint.names if is_summary(n)
        ]
        call = max(summaries, key=lambda call: call.tick, default=None)
        if call is None or not call.succeeded:
            yield "5 failures", "a checkpoint was made without a summary from a successful call"
            return
        # A last piece that is wholly carried extends the checkpoint without a new summary.
        if call.summary in map(original, commit.before.checkpoint.names):
            return
        # A summary within a response stands for the whole request, whatever was folded meanwhile.
        if changed_at > call.tick and not call.server_side:
            yield "3 stale", f"{call.summary} applied though the checkpoint had changed meanwhile"
        if deleted := self._deleted(commit.tick + 1, commit.tick, call.given):
            yield "3 stale", f"{call.summary} applied though {listed(deleted)} had been deleted"
        if not call.server_side and (withheld := self._shown.kept_back(call, commit.tick)):
            yield "3 stale", f"{call.summary} applied though {listed(withheld)} had been withheld"

    def _check_kept(self, commit: Commit) -> Iterator[Finding]:
        """What is kept word for word went into the summary beside it, in that very form. So all
        that is demanded of a compactor's request holds for it too."""
        names, history = commit.after.checkpoint.names, self._history
        history.counts["checkpoint with kept words"] += any(n[0] in "up" for n in quoted_in(names))
        history.counts["checkpoint with kept names"] += any(n[0] == "o" for n in quoted_in(names))
        given, summaries = set[Name](), [*filter(is_summary, names)]
        for summary in summaries:
            sent = history.calls[original(summary)].given
            given.update(name.removesuffix("~") for name in sent)
            summaries += filter(is_summary, sent)
        if extra := quoted_in(names) - given:
            yield "6 withheld", f"a checkpoint quotes {listed(extra)}, which no compactor was given"

    def _reduced_to_notices(self, tick: int) -> set[Name]:
        """The outputs of which the model, and so the compactor, got a preview with no text left."""

        def among(requests: Iterable[Names]) -> set[Name]:
            pairs = (pair for names in requests for pair in pairwise(names))
            return {f"o{group(one)}" for one, after in pairs if one[0] == "c" and after == NOTICE}

        history = self._history
        shown = among(request.names for request in history.requests if request.tick < tick)
        return shown & among(call.given for call in history.calls.values() if call.tick < tick)

    def _check_cut(self, commit: Commit) -> Iterator[Finding]:
        after = commit.after
        names = [original(name) for name in after.window if not is_notice(name)]
        window = set(names)
        owed = set(after.transcript) - debris(after.transcript)
        lost = owed - self._history.originals(window)
        if self._scenario.input_filter:
            lost = {name for name in lost if not is_private(name)}
        if len(self._scenario.apis) > 1:  # the compactor may be sent another API's items
            lost = {name for name in lost if name[0] != "r"}
        if lost := lost and lost - self._reduced_to_notices(commit.tick):
            yield "2 lossless", f"{listed(lost)} left the window without reaching the compactor"
        if after.floor and after.checkpoints[0].covers != after.floor:
            yield "2 lossless", "the checkpoint that stood for the dropped originals is gone"

        staying = {group(name) for name in owed & window}
        if parted := {name for name in owed - window if group(name) in staying}:
            yield "7 valid", f"{listed(parted)} was folded without its partner"
        if len(window) < len(names):
            yield "7 valid", f"the window holds an item twice: {after}"
        if instructions := {name for name in owed - window if name[0] == "d"}:
            yield "7 valid", f"the developer message {listed(instructions)} was not carried"
