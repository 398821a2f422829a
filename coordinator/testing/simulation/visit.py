"""Calls on one session through one host, each noted with what it asked and was told."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import trio

from coordinator import Compacted, Session, errors
from coordinator.testing.simulation.history import Fate, Operation
from coordinator.testing.simulation.names import Api, Names, items, name_of, names_of, slot_of
from coordinator.testing.simulation.process import Process
from coordinator.testing.simulation.scenario import FORKS, NEW_CHATS
from coordinator.testing.simulation.world import World

_REFUSALS = (
    errors.SessionCleared,
    errors.HistoryChanged,
    errors.OriginalsDropped,
    errors.InvalidInput,
)
_DOUBTS = (errors.StoreUnavailable, errors.HostClosed)


class Abandoned(Exception):
    """A call did not succeed, so the rest of the action is dropped."""


class InDoubt(Exception):
    """The call has ended without saying whether its write happened."""


class Visit:
    def __init__(self, world: World, process: Process, session: str) -> None:
        self.world = world
        self.process = process
        self.name = session
        self.session: Session = process.host.session(session)
        self._history = world.history
        process.inspect(session)

    async def add(self, names: Names, api: Api, keyed: bool = False) -> None:
        with self.call("add", names=names, keyed=keyed):
            await self.session.add_items(items(names, api), key=names[0] if keyed else None)

    async def get(self, limit: int | None = None) -> None:
        with self.call("get", limit=limit) as call:
            call.result = names_of(await self.session.get_items(limit))

    async def pick_id(self) -> int:
        with self.call("transcript") as call:
            originals = await self.session.originals()
            call.result = names_of(original.item for original in originals)
        return self.world.random.choice(originals).id if originals else 1

    async def remove(self, verb: str, id: int) -> None:
        with self.call(verb, id=id) as call:
            if verb == "truncate":
                call.result = await self.session.truncate(id)
            else:
                call.result = names_of(gone.item for gone in await self.session.erase(id))
        self._history.counts[verb] += 1

    async def pin(self, verb: str) -> None:
        name = "k" + self._history.new_group(self.name)
        is_small = self.world.scenario.context_tokens is not None
        with self.call(verb, pin=name, may_not_fit=is_small) as call:
            if verb == "pin":
                await self.session.pin(slot_of(name), f"{name}.")
            else:
                call.result = await self.session.unpin(slot_of(name))
        self._history.counts["pin set"] += verb == "pin"
        self._history.counts["pin removed"] += call.result is True

    async def fork_from(self, source: str, before: int | None) -> None:
        with self.call("fork", source=source, id=before):
            await self.process.host.session(source).fork(self.name, before=before)
        self._history.counts["fork"] += 1

    async def simply(self, verb: str) -> None:
        with self.call(verb) as call:
            call.result = await self._perform(verb)
        self._history.counts[verb] += 1

    async def _perform(self, verb: str) -> object:
        session = self.session
        match verb:
            case "transcript":
                return names_of(await session.transcript())
            case "status":
                status = await session.status()
                return (status.items, status.covers, status.dropped)
            case "pins":
                return tuple(text.removesuffix(".") for text in (await session.pins()).values())
            case "pop":
                popped = await session.pop_item()
                return popped and name_of(popped)
            case "clear":
                await session.clear_session()
                return None
            case "delete":
                return await session.delete()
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
        sessions = (*self.world.scenario.sessions, *FORKS, *NEW_CHATS)
        calls = [self._begin("expire", session) for session in sessions]
        with suppress(errors.StoreError, errors.HostClosed):
            self._history.counts["session expired"] += await self.process.host.expire(0)
        for call in calls:
            self._end(call)

    @contextmanager
    def call(self, verb: str, **details: Any) -> Iterator[Operation]:
        """Note a call and its fate, and perhaps cancel it. Raises `Abandoned` if it fails."""
        world, machine = self.world, self.process.machine
        call = self._begin(verb, self.name, **details)
        rested = machine.seconds_at_rest()
        scope = trio.CancelScope()
        if world.threatens("call cancelled"):
            scope.deadline = trio.current_time() + world.delay(0, world.random.choice((4, 40)))
        try:
            with scope:
                yield call
                call.fate = Fate.ANSWERED
        except InDoubt:
            pass
        except Exception as error:
            call.error = error
            # `follow` stores the history first, and may lose the store while it waits for room.
            if not isinstance(
                error, (*_DOUBTS, errors.StoreError) if verb == "follow" else _DOUBTS
            ):
                call.fate = Fate.ANSWERED if isinstance(error, _REFUSALS) else Fate.FAILED
            self._history.counts[f"raised {type(error).__name__}"] += not machine.dead
        self._history.counts["call cancelled"] += scope.cancelled_caught
        if machine.dead:
            call.fate, call.error = Fate.UNSURE, None
        call.waited += machine.seconds_at_rest() - rested
        self._end(call)
        if call.error is not None or call.fate is not Fate.ANSWERED:
            raise Abandoned

    def _begin(self, verb: str, session: str, **details: Any) -> Operation:
        call = Operation(self.process.name, session, verb, **details)
        call.began = self._history.log(call.host, session, call)
        self._history.operations.append(call)
        return call

    def _end(self, call: Operation) -> None:
        call.ended = self._history.log(call.host, call.session, call, "->", call.ending)
