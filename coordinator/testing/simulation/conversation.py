"""What surrounds the library in any run: the user's question, a filter and the model."""

from typing import Any, NamedTuple

from coordinator.testing.simulation import apis
from coordinator.testing.simulation.checker import TooLong
from coordinator.testing.simulation.history import Call, Operation, Request, TurnRecord, TurnView
from coordinator.testing.simulation.names import (
    Api,
    Item,
    Name,
    Names,
    group,
    is_notice,
    item,
    items,
    names_in,
    names_of,
    original,
    pins_in,
    quoted_in,
    tokens_of,
    with_part,
)
from coordinator.testing.simulation.visit import Visit

MODEL = apis.MODEL
NOTICE_TOKENS = 100
"""A request may need this much to say what it leaves out."""
ACKNOWLEDGEMENT_TOKENS = 25
"""Of the reply that follows a note of pins."""
PIN_TOKENS = 80
"""The least that a pin adds, with its acknowledgement."""


class Filtered(NamedTuple):
    sent: list[Item]
    hides: Names = ()
    changes: Names = ()

    def details(self, reply: Names) -> dict[str, Any]:
        """For the operation that tells the library of this request."""
        return {"shows": names_of(self.sent) + reply, "hides": self.hides, "changes": self.changes}


class Conversation:
    """One run."""

    def __init__(
        self, visit: Visit, repeats: "Conversation | None" = None, api: Api | None = None
    ) -> None:
        world = self._world = visit.world
        self.visit = visit
        self.api: Api = repeats.api if repeats else api or world.pick_api()
        self._input: list[Item] = repeats.input() if repeats else []
        if repeats:
            self.question: Name = repeats.question
        elif world.scenario.twins and world.chance(0.5):
            self.question = "t" + world.history.new_group(visit.name)
        else:
            self.question = ("p" if world.chance(0.1) else "u") + world.new_group(visit.name)
        self.view = TurnView(0, 0, had_items=False)
        self.record: TurnRecord | None = None
        self.resumed = False
        self._informed = 0
        self._written: Names = ()
        self._question_stands = True
        self._last_request: list[Item] = []
        self._summaries: set[Name] = set()

    def input(self) -> list[Item]:
        if self._input:
            return self._input
        world, message = self._world, item(self.question)
        if (part := world.scenario.user_part) and self.question[0] != "t" and world.chance(0.4):
            message = with_part(message, part, self.api)
        self._input = world.note([message], self.api)
        return self._input

    def read(self, call: Operation) -> None:
        self.view = TurnView(call.began, call.ended, had_items=bool(call.result))
        self._informed = call.began

    def asking(self, call: Operation) -> None:
        """The library is about to make a request, and must know of every earlier deletion."""
        self._informed = call.began

    def wrote(self, call: Operation) -> None:
        self._written += call.names
        if self.resumed:
            self.view = TurnView(self.view.began, call.ended, True, earlier=self._written)
        else:
            self.view = TurnView(self.view.began, call.ended, True, question=self.question)
        self._informed = call.began

    def reply(self, letter: str) -> Names:
        world = self._world
        number = world.new_group(self.visit.name)
        return (f"r{number}",) * (self.api == "responses" and world.chance(0.3)) + (
            letter + number,
        )

    def filter(self, given: list[Item]) -> Filtered:
        """Hide a few items, or all the older ones, or change one."""
        world, random = self._world, self._world.random
        if not (world.scenario.filters and not world.calm and world.chance(0.3)):
            return Filtered(given)
        names = names_of(given)
        if len(names) > len(given):  # merged messages cannot be hidden one by one
            return Filtered(given)
        # To leave out what precedes the run's own summary is no sign of a filter.
        start = max((i for i, name in enumerate(names) if name in self._summaries), default=0)
        real = [name for name in names[start:] if not is_notice(name)]
        if not real:
            return Filtered(given)
        victim = random.choice(real)
        form = f"{original(victim)}'{random.randint(1, 2)}"
        if victim[0] in "upaoS" and victim != form and world.chance(0.5):
            world.history.counts["item changed"] += 1
            self._question_stands &= original(victim) != self.question
            sent = [
                item(form, self.api) if n == victim else i
                for n, i in zip(names, given, strict=True)
            ]
            return Filtered(sent, changes=(form,))
        chosen = real[: real.index(victim) + 1] if world.chance(0.2) else random.choices(real, k=2)
        groups = set(map(group, chosen))
        # Of items that say the same, the library takes the earliest for the hidden ones.
        twins = [name for name in real if name[0] == "t"]
        while twins and group(twins[-1]) not in groups:
            twins.pop()
        groups.update(map(group, twins))
        # Reasoning that a pop has left behind goes with whatever follows it now.
        for name, follower in zip(reversed(names[:-1]), reversed(names), strict=False):
            if name[0] == "r" and group(follower) in groups:
                groups.add(group(name))
        hides = tuple(name for name in real if group(name) in groups)
        world.history.counts["item withheld"] += len(hides)
        self._question_stands &= self.question not in map(original, hides)
        return Filtered([i for n, i in zip(names, given, strict=True) if n not in hides], hides)

    def prepared(self, request: list[Item]) -> None:
        """Note a request as the library made it."""
        history, visit = self._world.history, self.visit
        names, pins = names_of(request), pins_in(request)
        tick = history.log(
            visit.process.name, visit.name, "request:", *names, *(f"+{p}" for p in pins)
        )
        if self.record and not self.record.seen:
            self.record.asked, self.record.seen = tick, names
        # A resumed run brings a history of its own, which the library may no longer recognise.
        question = self.question if self._question_stands and not self.resumed else None
        # Its copy of a deleted text cannot be told from a twin that the session still has.
        informed = 0 if self.resumed and any(n[0] == "t" for n in names) else self._informed
        shared = self.question if self.record and self.record.keyed and not self._written else None
        history.requests.append(Request(visit.name, names, tick, question, informed, pins, shared))
        history.counts["request with pins"] += bool(pins)
        origins = {made[0] for name in names if (made := self._world.made.get(name))}
        history.counts["request with another API's items"] += bool(origins - {self.api})
        # `record` binds thinking to the input that it handed out, and not to the filtered one.
        self._world.validate(
            visit.name, request, self.api, signatures=not self._world.scenario.filters
        )

    async def think(self) -> None:
        """The model's time, in which a turn's lease must be renewed, or may be lost."""
        world, machine = self._world, self.visit.process.machine
        if self.record and (self.record.queued or self.record.keyed):
            if world.strikes(machine.name, "pause while the model answers"):
                until = world.clock.now + world.delay(250, 450)
                machine.paused_until = max(machine.paused_until, until)
            elif world.strikes(machine.name, "model slower than the lease"):
                await world.sleep(250, 400)
        await world.sleep(0, 20)

    def answer(self, request: list[Item], reply: Names, summarise: bool = False) -> dict[str, Any]:
        """Play the model. Raises `TooLong`."""
        world, scenario = self._world, self._world.scenario
        self._last_request, limit = request, scenario.context_tokens
        if limit is not None and (tokens := self._count(request)) > limit:
            world.history.fault(self.visit.process.name, "request refused")
            if scenario.context_known == "by trial":
                raise TooLong("The prompt is too long.")
            raise TooLong(f"The prompt is too long: {tokens} tokens > {limit} maximum")
        return self.response(request, reply, summarise)

    def response(self, request: list[Item], reply: Names, summarise: bool = False) -> Item:
        world, given = self._world, names_of(request)
        world.history.responses[apis.response_id(reply)] = given + reply
        if pins_in(request):
            world.history.pinned_responses.add(apis.response_id(reply))
        if summarise and self.api != "chat":
            reply = self._summarise(given) + reply
        thinks = reply[0][0] == "r" if self.api == "responses" else world.chance(0.5)
        world.history.counts[f"{self.api} reply with reasoning"] += thinks
        used = self._count(request + items(reply, self.api)) if world.scenario.context_tokens else 0
        response = apis.response(self.api, request, reply, thinks, used)
        world.note(apis.output_of(response), self.api)
        return response

    def gave_up(self) -> None:
        """The library saw the request, and let the refusal through: guarantee 11."""
        history, names = self._world.history, names_of(self._last_request)
        live = [name for name in names if name[0] in "upt"][-1:]
        needed = self._count(items((n for n in names if n in live or n[0] == "d"), self.api))
        if not live:  # a filter that drops the question leaves kept words as the user's last
            needed += self._count([i for i in self._last_request if quoted_in(names_in(i))][-1:])
        notes = [each for each in self._last_request if pins_in([each])]
        needed += self._count(notes) + ACKNOWLEDGEMENT_TOKENS * len(notes)
        # A pin that was set after the refusal would have had to be in the next try.
        states = history.states(self.visit.name, self.view.began, history.now + 1)
        late = {pin for state in states for pin in state.pins}.difference(pins_in(notes))
        needed += PIN_TOKENS * len(late)
        if needed + NOTICE_TOKENS > (self._world.scenario.context_tokens or 0):
            history.counts["live request too long"] += 1
        else:
            what = f"a turn failed for length with the request {' '.join(names)}"
            history.alarm("11 fits", what, self.visit.name)

    def _count(self, request: list[Item]) -> int:
        return int(tokens_of(request) * self._world.scenario.token_rate)

    def _summarise(self, given: Names) -> tuple[Name]:
        """Server-side compaction."""
        history, host, session = self._world.history, self.visit.process.name, self.visit.name
        name = f"S{history.new_group(session)}"
        call = Call(host, session, name, given, history.now + 1, 0, True, succeeded=True)
        history.calls[name] = call
        self._summaries.add(name)
        history.log(host, session, call, "within a response")
        return (name,)
