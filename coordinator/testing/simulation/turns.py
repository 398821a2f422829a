"""Native turns: with the caller's own requests and filter, or through `respond`."""

from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import attrs

from coordinator.errors import HistoryChanged, SessionCleared, UnreadableSummary
from coordinator.testing.simulation import apis
from coordinator.testing.simulation.checker import Refused, TooLong
from coordinator.testing.simulation.conversation import MODEL, Conversation
from coordinator.testing.simulation.history import Operation
from coordinator.testing.simulation.names import (
    Item,
    Name,
    Names,
    comparable,
    group,
    items,
    names_of,
)
from coordinator.testing.simulation.refusals import Refusals
from coordinator.testing.simulation.visit import Abandoned, Visit


async def converse(visit: Visit, limit: int | None, unanswered: list[Name], respond: bool) -> None:
    """A turn of up to three responses. It may leave its last call without an output."""
    world, turn = visit.world, _Turn(visit, limit, queued=visit.world.chance(0.2))
    ask = turn.respond if respond else turn.record
    with suppress(TooLong):  # the turn sees it on the way out, and learns from it
        async with AsyncExitStack() as stack:
            await turn.open(stack)
            if world.chance(0.1):
                await turn.write(())
            for _ in range(world.random.choice((0, 0, 0, 1, 2))):
                call = await ask("c")
                await world.sleep(0, 10)
                if world.chance(0.2):
                    unanswered.append(call)
                    return
                await turn.write((f"o{group(call)}",))
                if world.chance(0.1):
                    return
            await ask("a")


async def plain_turn(visit: Visit) -> None:
    turn = _Turn(visit, None, queued=False)
    async with AsyncExitStack() as stack:
        await turn.open(stack)
        await (turn.respond if visit.world.scenario.context_tokens else turn.record)("a")


class _Turn:
    def __init__(self, visit: Visit, limit: int | None, queued: bool) -> None:
        self._visit, self._limit, self._queued = visit, limit, queued
        self._run = Conversation(visit)
        self._unsaved: Names = (self._run.question,)
        self._turn = visit.session.turn(
            self._run.input(), limit=limit, overlap=not queued, api=self._run.api
        )

    async def open(self, stack: AsyncExitStack) -> None:
        details = {"names": self._unsaved, "limit": self._limit, "queued": self._queued}
        mixed = len(self._visit.world.scenario.apis) > 1
        with self._visit.call("open", mixed=mixed, **details) as call:
            await stack.enter_async_context(self._turn)
            handed = tuple(name for name in names_of(self._input()) if name != self._run.question)
            call.result = comparable(handed, mixed)
        self._run.read(call)

    async def write(self, names: Names) -> None:
        with self._visit.call("write", names=self._unsaved + names, view=self._run.view) as call:
            await self._turn.add_items(items(names, self._run.api))
        self._wrote(call)

    async def record(self, letter: str) -> Name:
        run, world, given = self._run, self._visit.world, self._input()
        run.prepared(given)
        filtered, reply = run.filter(given), run.reply(letter)
        summarise = not world.calm and world.chance(0.04)
        response = run.answer(filtered.sent, reply, summarise)
        await world.sleep(0, 20)
        names, details = self._unsaved + reply, filtered.details(reply)
        with self._visit.call("write", names=names, view=run.view, **details) as call:
            await self._turn.record(response, sent=filtered.sent)
        self._wrote(call)
        world.history.counts[f"{run.api} call recorded"] += letter == "c"
        return reply[-1]

    async def respond(self, letter: str) -> Name:
        run, reply, refusals = self._run, self._run.reply(letter), Refusals(self._run)
        details = {
            "shows": names_of(self._input()) + reply,
            "unfiltered": self._visit.world.scenario.context_tokens is not None,
        }
        with self._visit.call(
            "write", names=self._unsaved + reply, view=run.view, **details
        ) as call:
            run.asking(call)
            try:
                client = apis.client(run.api, partial(self._serve, call, reply, refusals))
                await self._turn.respond(client, model=MODEL, api=run.api)
            except TooLong:
                run.gave_up()
                raise
            except Refused:
                refusals.gave_up()
                raise
        refusals.answered()
        self._wrote(call)
        self._visit.world.history.counts[f"{run.api} call through respond"] += letter == "c"
        return reply[-1]

    def _serve(
        self, call: Operation, reply: Names, refusals: Refusals, request: list[Item]
    ) -> Item:
        self._run.prepared(request)
        call.shows = (*(call.shows or ()), *names_of(request))
        try:
            refusals.admit(request)
            return self._run.answer(request, reply)
        except (TooLong, Refused):
            call.refusals += 1
            raise

    def _input(self) -> list[Any]:
        try:
            return self._turn.input
        except (HistoryChanged, SessionCleared):
            raise Abandoned from None
        except UnreadableSummary:
            history, session = self._visit.world.history, self._visit.name
            if not any(state.floor for state in history.states(session, 0, history.now + 1)):
                history.alarm("13 answered", "`input` could not read a summary", session)
            raise Abandoned from None

    def _wrote(self, call: Operation) -> None:
        self._unsaved = ()
        self._run.wrote(call)
        self._run.view = attrs.evolve(self._run.view, question=self._run.question)
