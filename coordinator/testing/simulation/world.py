"""What all parts of one run share: its dice, its scenario and its history."""

from collections import defaultdict
from collections.abc import Awaitable
from random import Random

import attrs
import trio

from coordinator.testing.service import Rejection
from coordinator.testing.simulation import apis
from coordinator.testing.simulation.clock import VirtualClock
from coordinator.testing.simulation.history import History
from coordinator.testing.simulation.names import Api, Item, Name, names_in, names_of, parts_of
from coordinator.testing.simulation.scenario import MILLISECOND, NEW_CHATS, Scenario


@attrs.define
class World:
    random: Random
    scenario: Scenario
    history: History = attrs.Factory(History)
    clock: VirtualClock = attrs.Factory(VirtualClock)
    sessions: list[str] = attrs.Factory(lambda self: [*self.scenario.sessions], takes_self=True)
    """The scenario's, and those that forks have added."""
    followed: dict[str, list[Item]] = attrs.Factory(lambda: defaultdict(list))
    """The history that the callers of each followed session own."""
    made: dict[Name, tuple[Api, set[str]]] = attrs.Factory(dict)
    """The API and the parts of each question and reply."""
    cured: dict[tuple[str, Api], dict[Name, int]] = attrs.Factory(lambda: defaultdict(dict))
    """For each session and API, the items that were refused, and the tick of the answer."""
    new_chats: list[str] = attrs.Factory(lambda: [*NEW_CHATS])
    """Those that nobody has begun."""
    calm: bool = False
    """The faults have stopped."""
    summary_requests: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)
    """Whoever parks here wakes when a compactor is next called."""
    lost_answers: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)
    """Whoever parks here wakes when the answer to a commit is next lost."""

    def chance(self, odds: float) -> bool:
        return self.random.random() < odds

    def threatens(self, fault: str) -> bool:
        return not self.calm and self.chance(self.scenario.chances.get(fault, 0))

    def strikes(self, host: str, fault: str) -> bool:
        if struck := self.threatens(fault):
            self.history.fault(host, fault)
        return struck

    def delay(self, least: int, most: int) -> float:
        """In seconds, from bounds in milliseconds."""
        return (least + int(self.random.random() * (most - least + 1))) * MILLISECOND

    def sleep(self, least: int, most: int) -> Awaitable[None]:
        return self.clock.sleep(self.delay(least, most))

    def new_group(self, session: str) -> str:
        """For an item that may be long, in a scenario where that matters."""
        scenario = self.scenario
        matters = bool(scenario.context_tokens) or scenario.clears or scenario.long_items
        long = matters and not self.calm and self.chance(0.25)
        return self.history.new_group(session, long)

    def pick_api(self) -> Api:
        return self.random.choice(self.scenario.apis)

    def note(self, items: list[Item], api: Api) -> list[Item]:
        for item in items:
            # Anthropic's thinking goes whenever what precedes it has changed.
            optional = {"reasoning"} if api == "anthropic" else set()
            self.made[names_in(item)[-1]] = api, parts_of(item) - optional
        return items

    def validate(self, session: str, request: list[Item], *choices: Api, signatures: bool) -> None:
        """A request for a response or a summary must pass the simulated rules of one of these APIs.

        With `signatures`, Anthropic's thinking must follow just what it followed at first.
        """
        rejections = []
        for api in choices:
            try:
                return apis.check(api, request, signatures)
            except Rejection as rejection:
                rejections.append(str(rejection))
        what = f"the service rejects {' '.join(names_of(request))}: {' '.join(rejections)}"
        return self.history.alarm("7 valid", what, session)
