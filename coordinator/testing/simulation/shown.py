"""Guarantee 6: the compactor gets only what the model was shown, in the form that it was shown."""

from collections.abc import Iterator

from coordinator.testing.simulation.history import NEVER, Call, Fate, Finding, History, Operation
from coordinator.testing.simulation.names import Name, is_private, is_summary, listed, original
from coordinator.testing.simulation.scenario import Scenario

MANUAL = frozenset({"compact", "compact-all", "rebuild", "nudge"})


class Shown:
    """Of one session."""

    def __init__(self, history: History, scenario: Scenario, session: str) -> None:
        self._history = history
        self._scenario = scenario
        self._operations = [o for o in history.operations if o.session == session]
        self._stored_at: dict[Name, int] = {}
        for commit in reversed(history.commits):
            self._stored_at |= dict.fromkeys(commit.after.transcript, commit.tick)
        self._of_runs = {name for o in history.operations if o.view for name in o.names}
        self._requests = [o for o in history.operations if o.shows is not None]
        self._filtered = dict(self._filtered_in(session, NEVER))
        """Each request that a filter touched, and the tick by which the store knew."""

    def _filtered_in(self, session: str, before: int) -> Iterator[tuple[Operation, int]]:
        for call in self._history.operations:
            if call.session != session:
                continue
            if call.source:  # a fork keeps the marks
                yield from self._filtered_in(call.source, min(before, call.began))
            elif call.hides or call.changes:
                known = call.ended if call.fate is Fate.ANSWERED and not call.error else NEVER
                if call.names:
                    known = min(known, self._stored_at.get(call.names[-1], NEVER))
                yield call, known if known < before else NEVER

    def check(self, call: Call) -> Iterator[Finding]:
        scenario, sent = self._scenario, "the compactor was sent"
        if scenario.input_filter and (private := set(filter(is_private, call.given))):
            yield "6 withheld", f"{sent} {listed(private)} despite the input filter"
        if withheld := self.kept_back(call, call.informed):
            yield "6 withheld", f"{sent} {listed(withheld)}, which a filter hid or changed"
        manual = self._orders(call)
        vouched = scenario.input_filter or (manual and scenario.mode == "input")
        requests = [request for request in self._requests if request.began < call.tick]
        if not (vouched or "compact-all" in manual) and (unseen := self._unseen(call, requests)):
            yield "6 withheld", f"{sent} {listed(unseen)}, which no request had shown"
        if not manual and (early := self._unjudged(call, requests)):
            yield "6 withheld", f"{sent} {listed(early)} before any request could hide it"

    def kept_back(self, call: Call, tick: int) -> set[Name]:
        """What the call was given, though by `tick` it was hidden, or shown in a later form."""
        known = [request for request, at in self._filtered.items() if at < tick]
        if not known or "compact-all" in self._orders(call):
            return set()
        hidden = {original(name) for r in known for name in r.hides if self._recognised(name, r)}
        return {
            name
            for name in call.given
            if original(name) in hidden or self._is_outdated(name.removesuffix("~"), known)
        }

    def _is_outdated(self, name: Name, known: list[Operation]) -> bool:
        ends = [
            request.ended if request.fate is Fate.ANSWERED else NEVER
            for request in self._filtered
            if name in request.changes
        ]
        return any(
            original(form) == original(name)
            and request.began > max(ends, default=0)
            and self._recognised(form, request)
            for request in known
            for form in request.changes
        )

    def _recognised(self, name: Name, request: Operation) -> bool:
        """A resumed run brings its own history, and what was folded in the pause is not judged."""
        if request.paused_run is None:
            return True
        states = self._history.states(request.session, request.paused_run, request.ended)
        # A twin that has left the window is taken for one that is still in it.
        if name[0] == "t" and any(
            twin[0] == "t" and twin not in states[-1].window for twin in request.shows or ()
        ):
            return False
        return len({state.checkpoint for state in states}) == 1 or not any(
            original(name) in map(original, state.checkpoint.names + state.covered)
            for state in states
        )

    def _orders(self, call: Call) -> set[str]:
        """The manual orders that the call may be serving."""
        return {
            order.verb
            for order in self._operations
            if order.verb in MANUAL
            and order.host == call.host
            and order.began < call.tick
            and (call.tick < order.ended or order.fate is Fate.UNSURE or order.verb == "nudge")
        }

    def _unseen(self, call: Call, requests: list[Operation]) -> set[Name]:
        shown = {name for request in requests for name in request.shows or ()}
        # What the library leaves out of its own request to make it fit, no filter has hidden.
        unfiltered = max((r.ended for r in requests if r.unfiltered), default=0)
        return {
            name
            for name in call.given
            if original(name) in self._of_runs
            and shown.isdisjoint((name, name.removesuffix("~")))
            and self._stored_at.get(original(name), 0) >= unfiltered
        }

    def _unjudged(self, call: Call, requests: list[Operation]) -> set[Name]:
        shown = {original(name) for request in requests for name in request.shows or ()}
        # A turn that waits in line reads the session some time after its call began.
        reads = (r.turn.read for r in requests if r.turn and r.turn.read < call.tick)
        latest = max((*(request.began for request in requests), *reads), default=0)
        return {
            name
            for name in map(original, call.given)
            if not is_summary(name) and name not in shown and self._stored_at.get(name, 0) > latest
        }
