"""Guarantee 13: a service that refuses for reasons that the library cannot know, and the cost."""

from coordinator.testing.simulation.checker import Refused
from coordinator.testing.simulation.conversation import Conversation
from coordinator.testing.simulation.names import (
    Item,
    Name,
    Names,
    names_in,
    names_of,
    original,
    parts_of,
)

MOST_REFUSALS = 4

_WORDS = ("bad", "cannot", "handle", "malformed", "oops", "payload", "request", "sorry", "upstream")


class Refusals:
    """Of the requests that one call of `respond` sends."""

    def __init__(self, run: Conversation) -> None:
        self._run, self._world = run, run.visit.world
        self._cured = self._world.cured[run.visit.name, run.api]
        self._causes: set[Name] = set()
        self._count = 0
        self._last: Names = ()
        self._admitted = False
        self._on_policy = False
        self._passed = False
        self._was_marked = False
        """It then takes one more refusal to rule out our cache marker."""
        self._may_fail = False
        """A request is not sent again if its history could not be made any plainer."""

    def admit(self, request: list[Item]) -> None:
        """Raises `Refused`."""
        world, host = self._world, self._run.visit.process.name
        self._admitted = False
        self._last = tuple(map(original, names_of(request)))
        self._was_marked |= "cache_control" in str(request)
        if self._on_policy:
            self._alarm("a request was sent again after a refusal on grounds of policy")
        asked = (at for at, item in enumerate(request) if self._run.question in names_in(item))
        live = next(asked, len(request))  # a repair may go on after the question was deleted
        self._check_exact(request[live + 1 :] if world.scenario.refuses else request)

        # A checkpoint may carry the turn's own calls in front of its question.
        calls = self._run.record.calls if self._run.record else ()
        own = {name for call in calls for name in call.names}
        old = [item for item in request[:live] if original(names_in(item)[0]) not in own]
        causes = {names_in(item)[0] for item in old if world.scenario.refuses in parts_of(item)}
        if causes:
            world.history.fault(host, f"old {world.scenario.refuses} refused")
            self._pay_for(causes)
        elif world.strikes(host, "refusal on grounds of policy"):
            self._on_policy = True
            raise Refused("Your request violates our usage policy.", "content_policy_violation")
        # After a change to the request, a passing fault cannot be told from a failed cure.
        elif self._count or self._passed or not world.strikes(host, "passing refusal"):
            self._admitted = True
            return
        self._passed = not causes
        self._may_fail = not any(map(parts_of, old))
        raise Refused(" ".join(world.random.choices(_WORDS, k=4)))

    def answered(self) -> None:
        """The reply is stored, and with it what the session has learned."""
        # A cause that a shorter or newer window merely lacked has taught nothing. Reasoning and
        # made-up results leave no name when they are lowered, which is from the third try on.
        lowered = {n for n in self._causes if n in self._last or (n[0] in "rx" and self._count > 1)}
        self._cured |= dict.fromkeys(lowered - self._cured.keys(), self._world.history.now)

    def gave_up(self) -> None:
        if self._admitted:  # then it was too long, and the caller gets the first error
            self._run.gave_up()
        elif not (self._on_policy or self._may_fail):
            self._alarm("a turn failed, though the service takes its history as plain text")

    def _pay_for(self, causes: set[Name]) -> None:
        self._causes |= causes
        self._count += 1
        if self._count > MOST_REFUSALS + self._was_marked:
            self._alarm(f"one request was refused {self._count} times")
        began = self._run.view.began
        # What is learned lasts for a while, which a wrong clock cuts short.
        if "clock skew" not in self._world.scenario.upsets and all(
            self._cured.get(name, began) < began for name in causes
        ):
            self._alarm(f"the session paid again for {' '.join(sorted(causes))}")

    def _check_exact(self, request: list[Item]) -> None:
        """The service has nothing against these items, so they must go out as they were made."""
        for item in request:
            for name in names_in(item):
                api, parts = self._world.made.get(name, (None, set()))
                if api == self._run.api and (lost := parts - parts_of(item)):
                    if lost <= {"reasoning", "extra field"} and self._was_unfolded(name):
                        continue
                    self._alarm(f"{name} was sent without its {min(lost)}, for no lasting refusal")

    def _was_unfolded(self, name: Name) -> bool:
        """The originals that stand in for another API's summary come in their portable form."""
        history, run = self._world.history, self._run
        states = history.states(run.visit.name, run.view.began, history.now + 1)
        return len(self._world.scenario.apis) > 1 and any(name in s.covered for s in states)

    def _alarm(self, what: str) -> None:
        self._world.history.alarm("13 answered", what, self._run.visit.name)
