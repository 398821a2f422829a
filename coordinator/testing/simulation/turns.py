"""Native turns: with the caller's own requests and filter, or through `respond` or `stream`."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import attrs

from coordinator.errors import HistoryChanged, SessionCleared, UnreadableSummary
from coordinator.testing.simulation import apis
from coordinator.testing.simulation.asking import Asking
from coordinator.testing.simulation.checker import Refused, TooLong
from coordinator.testing.simulation.conversation import MODEL, Conversation
from coordinator.testing.simulation.history import NEVER, Operation, TurnRecord, TurnView
from coordinator.testing.simulation.names import (
    Api,
    Name,
    Names,
    comparable,
    group,
    items,
    names_of,
)
from coordinator.testing.simulation.visit import Abandoned, Visit


async def converse(
    run: Conversation, limit: int | None, unanswered: list[Name], way: str, keyed: bool = False
) -> None:
    """A turn of up to three responses. It may leave its last call without an output."""
    world = run.visit.world
    turn = _Turn(run, limit, world.chance(world.scenario.queued), keyed)
    if way != "turn" and world.chance(0.35):
        await turn.in_one_call(way)
        return
    ask = turn.record if way == "turn" else partial(turn.ask, way)
    with suppress(TooLong):  # the turn sees it on the way out, and learns from it
        async with turn.opened():
            if world.chance(0.1):
                await turn.write(())
            for _ in range(world.random.choice((0, 0, 0, 1, 2))):
                if (call := await ask("c")) is None:
                    return
                await world.sleep(0, 10)
                if world.chance(0.2):
                    unanswered.append(call)
                    return
                await turn.write((f"o{group(call)}",), grounds=(call,))
                if world.chance(0.1):
                    return
            await ask("a")


async def plain_turn(visit: Visit, api: Api) -> None:
    """It waits in line, so it must get past whatever lease the faults have left behind."""
    turn = _Turn(Conversation(visit, api=api), None, queued=True, keyed=False)
    async with turn.opened():
        await (
            turn.ask("respond", "a") if visit.world.scenario.context_tokens else turn.record("a")
        )


class _Turn:
    def __init__(self, run: Conversation, limit: int | None, queued: bool, keyed: bool) -> None:
        visit = self._visit = run.visit
        self._run, self._history = run, visit.world.history
        self._unsaved: Names = (run.question,)
        self._options: dict[str, Any] = {
            "limit": limit,
            "overlap": not queued,
            "key": run.question if keyed else None,
            "api": run.api,
        }
        self._turn = visit.session.turn(run.input(), **self._options)
        self._record = run.record = TurnRecord(
            visit.process.name, visit.name, run.question, queued, keyed, limit, self._history.now
        )
        self._whole = True

    @contextmanager
    def _noted(self) -> Iterator[None]:
        record, process, world = self._record, self._visit.process, self._visit.world
        self._history.turns.append(record)
        began, disturbed = world.clock.now, process.watch()
        try:
            yield
            record.finished = self._whole
        finally:
            record.ended, record.disturbed = self._history.now, disturbed()
            record.crashed = process.machine.dead
            long = world.clock.now - began >= world.scenario.lease_seconds
            skewed = self._history.counts["clock skew"] > 0
            record.may_lapse = (record.disturbed and long) or skewed or process.stopping

    @contextmanager
    def _call(self, verb: str, **details: Any) -> Iterator[Operation]:
        with self._visit.call(verb, turn=self._record, **details) as call:
            self._record.calls.append(call)
            yield call

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        run, record, mixed = self._run, self._record, len(self._visit.world.scenario.apis) > 1
        with self._noted():
            async with AsyncExitStack() as stack:
                details = {"names": self._unsaved, "limit": record.limit, "mixed": mixed}
                with self._call("open", opens=True, **details) as call:
                    await stack.enter_async_context(self._turn)
                    handed = names_of(self._input())
                    call.result = comparable(tuple(n for n in handed if n != run.question), mixed)
                record.read = call.ended
                run.read(call)
                run.view = attrs.evolve(run.view, had_items=True)  # a delete ends a first turn too
                yield
                if record.keyed:  # it stores that the key was answered
                    with self._call("close"):
                        await stack.aclose()

    async def write(self, names: Names, grounds: Names = ()) -> None:
        run = self._run
        with self._call(
            "write", names=self._unsaved + names, view=run.view, grounds=grounds
        ) as call:
            await self._turn.add_items(items(names, run.api))
        self._wrote(call)

    async def record(self, letter: str) -> Name:
        run, world, given = self._run, self._visit.world, self._input()
        run.prepared(given)
        filtered, reply = run.filter(given), run.reply(letter)
        summarise = not world.calm and world.chance(0.04)
        response = run.answer(filtered.sent, reply, summarise)
        await run.think()
        details = filtered.details(reply) | {"grounds": names_of(filtered.sent)}
        with self._call("write", names=self._unsaved + reply, view=run.view, **details) as call:
            await self._turn.record(response, sent=filtered.sent)
        self._wrote(call)
        world.history.counts[f"{run.api} call recorded"] += letter == "c"
        return reply[-1]

    async def ask(self, way: str, letter: str) -> Name | None:
        """None if the reply was cut short."""
        run, reply = self._run, self._run.reply(letter)
        options: dict[str, Any] = {"model": MODEL, "api": run.api}
        with self._asking(reply, names_of(self._input()), run.view) as (_, asking):
            if way == "stream":
                await asking.read(self._turn.stream(asking.client, **options))
            else:
                await self._turn.respond(asking.client, **options)
                self._history.counts[f"{run.api} call through respond"] += letter == "c"
        return reply[-1] if self._whole else None

    async def in_one_call(self, way: str) -> None:
        """`session.respond` or `session.stream`."""
        run, session = self._run, self._visit.session
        options: dict[str, Any] = self._options | {"model": MODEL}
        run.view = TurnView(self._history.now, NEVER, had_items=True)
        with self._noted(), self._asking(run.reply("a"), (), run.view) as (call, asking):
            call.opens = True
            if way == "stream":
                await asking.read(stream := session.stream(asking.client, run.input(), **options))
            else:
                response = await session.respond(asking.client, run.input(), **options)
            self._history.counts[f"session.{way}"] += 1
            if not asking.was_served:
                again = apis.output_of(stream.response if way == "stream" else response)
                call.verb, call.result = "repeat", names_of(again)

    @contextmanager
    def _asking(
        self, reply: Names, handed: Names, view: TurnView
    ) -> Iterator[tuple[Operation, Asking]]:
        run, record = self._run, self._record
        details = {
            "shows": handed + reply,
            "unfiltered": self._visit.world.scenario.context_tokens is not None,
        }

        def opened() -> None:
            if record.read == NEVER:
                record.read = self._history.now
                call.view = attrs.evolve(view, last_answer=record.read)

        with self._call("write", names=self._unsaved, view=view, **details) as call:
            run.asking(call)
            asking = Asking(run, call, reply, opened)
            try:
                yield call, asking
            except TooLong:
                run.gave_up()
                raise
            except Refused:
                asking.refusals.gave_up()
                raise
        self._whole = not call.cut
        if call.grounds and not call.silent:
            asking.refusals.answered()
        self._wrote(call)

    def _input(self) -> list[Any]:
        try:
            return self._turn.input
        except (HistoryChanged, SessionCleared):
            raise Abandoned from None
        except UnreadableSummary:
            history, session = self._history, self._visit.name
            if not any(state.floor for state in history.states(session, 0, history.now + 1)):
                history.alarm("13 answered", "`input` could not read a summary", session)
            raise Abandoned from None

    def _wrote(self, call: Operation) -> None:
        self._unsaved = ()
        self._run.wrote(call)
