"""A caller that uses the public API at random, and notes all that it asks and is told."""

from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any

import trio

from coordinator import Compacted, Session, Turn, errors
from coordinator.testing.simulation.history import Call, Fate, Operation, TurnView
from coordinator.testing.simulation.names import Name, Names, group, items, name_of, names_of
from coordinator.testing.simulation.process import Process
from coordinator.testing.simulation.world import World

_SPOILERS = ("pop", "clear", "undo", "drop", "expire")
"""These often lie in wait for a compaction, since that is the race to be tested."""
_REFUSALS = (errors.SessionCleared, errors.OriginalsDropped)
_DOUBTS = (errors.StoreUnavailable, errors.HostClosed)


class Abandoned(Exception):
    """A call did not succeed, so the rest of the action is dropped."""


class Client:
    def __init__(self, world: World, processes: Sequence[Process]) -> None:
        self._world = world
        self._processes = processes
        self._unanswered: dict[str, list[Name]] = {name: [] for name in world.scenario.sessions}

    async def run(self) -> None:
        world, scenario = self._world, self._world.scenario
        actions, weights = zip(*scenario.actions.items(), strict=True)
        for action in world.random.choices(actions, weights, k=scenario.actions_each):
            await world.sleep(0, 20)
            if action in _SPOILERS and world.chance(0.7):
                with trio.move_on_after(world.delay(0, 150)):
                    await world.summary_requests.park()
            session = world.random.choice(scenario.sessions)
            with suppress(Abandoned):
                await self._act(action, session)

    def _visit(self, session: str) -> "Visit":
        return Visit(self._world, self._world.random.choice(self._processes), session)

    async def _act(self, action: str, session: str) -> None:
        visit, world = self._visit(session), self._world
        limit = world.random.randint(0, 5) if world.chance(0.3) else None
        match action:
            case "turn":
                await visit.converse(limit, self._unanswered[session])
            case "add":
                await self._add(session)
            case "get":
                await visit.get(limit)
            case "pop":
                for _ in range(world.random.randint(1, 4)):  # enough to reach what is being folded
                    await visit.simply("pop")
            case "expire":
                await visit.expire()
            case _:
                await visit.simply(action)
                if action in ("compact", "drop") and world.chance(0.4):  # at a checkpoint's edge
                    await visit.simply(world.random.choice(("pop", "undo")))

    async def _add(self, session: str) -> None:
        world = self._world
        if self._unanswered[session]:
            names: Names = (f"o{group(self._unanswered[session].pop())}",)
        else:
            letters = world.random.choice(("u", "ua", "ua", "pa", "d"))
            names = tuple(letter + world.history.new_group(session) for letter in letters)
        keyed = world.scenario.keys and world.chance(0.4)
        if keyed:
            with suppress(Abandoned):
                await self._visit(session).add(names, keyed)
            world.history.counts["append repeated with its key"] += 1
        await self._visit(session).add(names, keyed)


class Visit:
    """One action, on one session through one host."""

    def __init__(self, world: World, process: Process, session: str) -> None:
        self._world = world
        self._history = world.history
        self._process = process
        self._name = session
        self._session: Session = process.host.session(session)
        process.inspect(session)

    async def add(self, names: Names, keyed: bool = False) -> None:
        with self._call("add", names=names, keyed=keyed):
            await self._session.add_items(items(names), key=names[0] if keyed else None)

    async def get(self, limit: int | None = None) -> None:
        with self._call("get", limit=limit) as call:
            call.result = names_of(await self._session.get_items(limit))

    async def simply(self, verb: str) -> None:
        with self._call(verb) as call:
            call.result = await self._perform(verb)

    async def _perform(self, verb: str) -> object:
        session = self._session
        match verb:
            case "transcript":
                return names_of(await session.transcript())
            case "status":
                status = await session.status()
                return (status.items, status.covers, status.dropped)
            case "pop":
                popped = await session.pop_item()
                return popped and name_of(popped)
            case "clear":
                await session.clear_session()
                return None
            case "undo":
                return await session.undo_compaction()
            case "drop":
                return await session.drop_originals()
            case "nudge":
                return await session.compact(force=False, wait=False)
            case "rebuild":
                outcome: object = await session.rebuild()
            case _:
                outcome = await session.compact(include_withheld=verb == "compact-all")
        if not isinstance(outcome, Compacted):
            return outcome
        self._history.counts["manual " + verb] += 1
        return outcome.covers

    async def expire(self) -> None:
        # It does not say which sessions it deleted, so for each it may or may not have happened.
        calls = [self._begin("expire", session) for session in self._world.scenario.sessions]
        with suppress(errors.StoreError, errors.HostClosed):
            self._history.counts["session expired"] += await self._process.host.expire(0)
        for call in calls:
            self._end(call)

    async def converse(self, limit: int | None, unanswered: list[Name]) -> None:
        """A turn of up to three responses. It may leave its last call without an output."""
        world = self._world
        async with AsyncExitStack() as stack:
            run = await self._open(stack, limit, queued=world.chance(0.2))
            if world.chance(0.1):
                await self._write(run, ())
            for _ in range(world.random.choice((0, 0, 0, 1, 2))):
                call = await self._respond(run, "c")
                await world.sleep(0, 10)
                if world.chance(0.2):
                    unanswered.append(call)
                    return
                await self._write(run, (f"o{group(call)}",))
            await self._respond(run, "a")

    async def plain_turn(self) -> None:
        async with AsyncExitStack() as stack:
            await self._respond(await self._open(stack, None, queued=False), "a")

    async def _open(self, stack: AsyncExitStack, limit: int | None, queued: bool) -> "_Run":
        question = ("p" if self._world.chance(0.1) else "u") + self._history.new_group(self._name)
        turn = self._session.turn(items([question]), limit=limit, overlap=not queued)
        with self._call("open", limit=limit, queued=queued) as call:
            await stack.enter_async_context(turn)
            call.result = names_of(turn.input)[:-1]
        return _Run(turn, (question,), TurnView(call.began, call.ended, bool(call.result)))

    async def _write(self, run: "_Run", names: Names) -> None:
        with self._call("write", names=run.unsaved + names, view=run.view) as call:
            await run.turn.add_items(items(names))
        run.wrote(call)

    async def _respond(self, run: "_Run", letter: str) -> Name:
        """Filter the input, play the model, and record its response."""
        world, history = self._world, self._history
        sent = run.turn.input
        world.validate(self._name, sent)
        hides: Names = ()
        if sent and world.scenario.filters and not world.calm and world.chance(0.2):
            hidden = group(name_of(world.random.choice(sent)))
            hides = tuple(name for name in names_of(sent) if group(name) == hidden)
            sent = [item for item in sent if name_of(item) not in hides]
            history.counts["item withheld"] += 1

        number = history.new_group(self._name)
        names: Names = (f"r{number}",) * world.chance(0.3) + (letter + number,)
        summary = self._summarise(names_of(sent)) if not world.calm and world.chance(0.04) else ()
        response = {"id": f"resp_{number}_", "output": items(summary + names)}
        history.responses[f"resp_{number}_"] = names_of(sent) + names
        await world.sleep(0, 20)
        with self._call("write", names=run.unsaved + names, view=run.view, hides=hides) as call:
            await run.turn.record(response, sent=sent)
        run.wrote(call)
        return names[-1]

    def _summarise(self, given: Names) -> Names:
        """Server-side compaction."""
        history, host = self._history, self._process.name
        name = f"S{history.new_group(self._name)}"
        call = Call(host, self._name, name, given, history.now + 1, 0, True, succeeded=True)
        history.calls[name] = call
        history.log(host, self._name, call, "within a response")
        return (name,)

    @contextmanager
    def _call(self, verb: str, **details: Any) -> Iterator[Operation]:
        """Note a call and its fate, and perhaps cancel it. Raises `Abandoned` if it fails."""
        world, machine = self._world, self._process.machine
        call = self._begin(verb, self._name, **details)
        rested = machine.seconds_at_rest()
        scope = trio.CancelScope()
        if world.threatens("call cancelled"):
            scope.deadline = trio.current_time() + world.delay(0, world.random.choice((4, 40)))
        try:
            with scope:
                yield call
                call.fate = Fate.ANSWERED
        except Exception as error:
            call.error = error
            if not isinstance(error, _DOUBTS):
                call.fate = Fate.ANSWERED if isinstance(error, _REFUSALS) else Fate.FAILED
            self._history.counts[f"raised {type(error).__name__}"] += not machine.dead
        self._history.counts["call cancelled"] += scope.cancelled_caught
        if machine.dead:
            call.fate, call.error = Fate.UNSURE, None
        call.waited = machine.seconds_at_rest() - rested
        self._end(call)
        if call.error is not None or call.fate is not Fate.ANSWERED:
            raise Abandoned

    def _begin(self, verb: str, session: str, **details: Any) -> Operation:
        call = Operation(self._process.name, session, verb, **details)
        call.began = self._history.log(call.host, session, call)
        self._history.operations.append(call)
        return call

    def _end(self, call: Operation) -> None:
        call.ended = self._history.log(call.host, call.session, call, "->", call.ending)


class _Run:
    def __init__(self, turn: Turn, unsaved: Names, view: TurnView) -> None:
        self.turn = turn
        self.unsaved = unsaved
        self.view = view

    def wrote(self, call: Operation) -> None:
        self.unsaved = ()
        self.view = TurnView(self.view.began, call.ended, had_items=True)
