"""The handle through which users reach a session.

Unless a method says otherwise, cancelling it leaves its change made wholly or not at all, and
the host's later calls on the session see which.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import anyio.lowlevel

from coordinator.arguments import check_count, check_pin, check_session_id, encode_metadata
from coordinator.copying.archive import Archive, pack, unpack
from coordinator.copying.describing import described
from coordinator.copying.forking import forked
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.records import Head, Pin
from coordinator.core.spans import HIGHEST, Spans
from coordinator.engine import Engine
from coordinator.errors import AlreadyAnswered, InvalidInput
from coordinator.items.bodies import Item, decode_item, item_of, items_of
from coordinator.items.entry import Entry
from coordinator.outcomes import (
    CheckpointInfo,
    Compacted,
    Original,
    Queued,
    Reason,
    Skipped,
    Status,
)
from coordinator.policy import Mode, check_mode
from coordinator.recall.search import search
from coordinator.recall.sources import Source
from coordinator.recall.tools import answer
from coordinator.recall.words import terms_of
from coordinator.requests.pinning import tokens_for
from coordinator.requests.request import Target
from coordinator.runtime.environment import encode
from coordinator.runtime.keys import hash_key
from coordinator.runtime.parsing import drain
from coordinator.runtime.reading import read_checkpoints, read_everything, read_originals, read_rows
from coordinator.sending.following import FollowedCall
from coordinator.sending.native import Api, ClientAdapter
from coordinator.sending.turn_lease import stored_reply
from coordinator.stream import Stream
from coordinator.turn import Turn


class Session:
    __slots__ = ("_engine", "session_id")

    def __init__(self, session_id: str, engine: Callable[[], Engine]) -> None:
        check_session_id(session_id)
        self.session_id = session_id
        self._engine = engine

    # Taking turns

    def turn(
        self,
        input: str | Iterable[object] = (),
        *,
        limit: int | None = None,
        overlap: bool = False,
        key: str | None = None,
        model: str | None = None,
        api: Api | None = None,
    ) -> Turn:
        """One turn, for `async with`. It waits for other turns, on any worker, unless `overlap`.

        If a turn with the same `key` has finished, entering raises `AlreadyAnswered`.

        `limit` applies to the history after the checkpoint. If you send `turn.input` yourself,
        `model` and `api` say whose limit it keeps to, and whose items it holds.
        """
        check_count("limit", limit)
        return Turn(self.session_id, self._engine, input, limit, overlap, key, model=model, api=api)

    async def respond(
        self,
        /,
        client: object,
        input: str | Iterable[object],
        *,
        model: str,
        api: Api | None = None,
        limit: int | None = None,
        overlap: bool = False,
        key: str | None = None,
        **options: Any,
    ) -> Any:
        """One whole turn, through an `AsyncOpenAI` or `AsyncAnthropic`, whose reply it returns.

        `options` go to the client's `create`. A failed turn stores nothing. If a turn with the same
        `key` was answered, its stored reply is returned, and no model is called.
        """
        check_count("limit", limit)
        adapter = ClientAdapter.of(client, api, model, options, self._engine().runtime)
        turn = Turn(self.session_id, self._engine, input, limit, overlap, key, sends=True)
        try:
            async with turn:
                return await turn._respond(adapter)
        except AlreadyAnswered as answered:
            return adapter.replay(stored_reply(answered))

    def stream(
        self,
        /,
        client: object,
        input: str | Iterable[object],
        *,
        model: str,
        api: Api | None = None,
        limit: int | None = None,
        overlap: bool = False,
        key: str | None = None,
        **options: Any,
    ) -> Stream:
        """The same as `respond`, for `async with`. A reply that is stopped is kept so far."""
        check_count("limit", limit)
        adapter = ClientAdapter.of(client, api, model, options, self._engine().runtime)
        turn = Turn(self.session_id, self._engine, input, limit, overlap, key, sends=True)
        return Stream(turn, adapter, is_whole_turn=True)

    async def follow(self, history: Iterable[object]) -> list[Any]:
        """For a caller who owns the history: store what is new, and return the window to send."""
        call = await FollowedCall.following(self._engine(), self.session_id, history, Target())
        return items_of(call.request.entries)

    async def add_items(self, items: Iterable[object], *, key: str | None = None) -> None:
        """Append durably. Repeating a recent `key` does nothing; with other items it raises."""
        engine = self._engine()
        entries = await encode(items, engine.limits)
        digest = None if key is None else await hash_key(key, entries, engine.runtime)
        await engine.registry.ask(self.session_id, m.Append(entries, digest))

    # Reading

    async def get_items(self, limit: int | None = None) -> list[Any]:
        """The window, or its last `limit` items, as dicts that the caller owns."""
        check_count("limit", limit)
        return await self._engine().readers.read(self.session_id, limit)

    async def transcript(self, *, start: int = 0, limit: int | None = None) -> list[Item]:
        """The originals from position `start`, whatever has been folded. Dropped ones are gone."""
        check_count("start", start)
        check_count("limit", limit)

        def choose(head: Head) -> Spans:
            skip = max(start - head.log.dropped, 0)
            return spans.part(head.log.ids, skip, HIGHEST if limit is None else limit)

        engine = await self._flushed()
        _, entries = await read_originals(engine.store, self.session_id, choose)
        return await drain(entries)

    async def originals(
        self, *, before: int | None = None, limit: int | None = None
    ) -> list[Original]:
        """The newest `limit` originals before the id `before`, oldest first."""
        check_count("before", before)
        check_count("limit", limit)

        def choose(head: Head) -> Spans:
            ids = spans.within(head.log.ids, stop=HIGHEST if before is None else before)
            return ids if limit is None else spans.part(ids, max(spans.count(ids) - limit, 0))

        engine = await self._flushed()
        head, entries = await read_originals(engine.store, self.session_id, choose)
        first = head.log.position(entries[0].id) if entries else 0
        return await engine.runtime.compute(entries, lambda: _originals(enumerate(entries, first)))

    async def search(self, query: str, limit: int = 10) -> list[Original]:
        """The originals that match best, best first, whether folded, withheld or neither.

        The query is plain text. This is for the application: give the model `recall` instead.
        """
        if not isinstance(query, str):
            raise InvalidInput(f"a query is a string, not {type(query).__name__}")
        check_count("limit", limit, required=True)
        engine = self._engine()
        ids, page = await search(Source(engine, self.session_id), terms_of(query), limit)
        entries, position = [page.entries[id] for id in ids], page.view.log.position
        return await engine.runtime.compute(
            entries, lambda: _originals((position(entry.id), entry) for entry in entries)
        )

    async def recall(self, name: str, arguments: str | Mapping[str, object]) -> str:
        """The output for the model's call to one of the tools in `recall_definitions`."""
        return await answer(self._engine(), self.session_id, name, arguments)

    async def status(self) -> Status:
        return await self._engine().registry.ask(self.session_id, m.GetStatus())

    async def checkpoints(self) -> list[CheckpointInfo]:
        """What each summary covers and says, oldest first. The model is sent only the last."""
        engine = await self._flushed()
        snapshot = await read_checkpoints(engine.store, self.session_id)
        return await engine.runtime.compute_on(len(snapshot.rows), partial(described, snapshot))

    async def metadata(self) -> dict[str, Any]:
        engine = await self._flushed()
        stored = await read_rows(engine.store, self.session_id, metadata=True)
        return decode_item(stored.metadata or b"{}")

    async def set_metadata(self, metadata: Mapping[str, object]) -> None:
        """Replace the session's own JSON object, which no model sees."""
        engine = self._engine()
        encoded = encode_metadata(metadata, engine.limits)
        await engine.registry.ask(self.session_id, m.SetMetadata(encoded))

    # Pinning

    async def pin(self, name: str, text: str) -> None:
        """Have every request hold this text, word for word, in place of any other of this name.

        It is not part of the transcript, and no compactor gets it.
        """
        check_pin(name, text)
        engine = self._engine()
        setup = await engine.tenants.setup(self.session_id, engine.hooks)
        message = m.SetPin(name, text, tokens_for(name, text))
        await engine.registry.ask(self.session_id, message, setup)

    async def unpin(self, name: str) -> bool:
        """Delete a pin. False if there is none of this name."""
        check_pin(name)
        return await self._engine().registry.ask(self.session_id, m.Unpin(name))

    async def pins(self) -> dict[str, str]:
        """The text of each pin by its name, with the one that was changed last at the end."""
        pins = await self._engine().registry.ask(self.session_id, m.GetPins())
        return {pin.name: pin.text for pin in pins}

    # Changing history. Each of these also drops every summary that covered what it removes.

    async def pop_item(self) -> Item | None:
        """Delete and return the last original."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        entry = await self._engine().registry.ask(self.session_id, m.Pop())
        return None if entry is None else item_of(entry)

    async def truncate(self, id: int) -> int:
        """Delete an original and all after it, and return how many those were."""
        check_count("id", id, required=True)
        return await self._engine().registry.ask(self.session_id, m.Truncate(id))

    async def erase(self, id: int) -> list[Original]:
        """Delete an original with its call, output or reasoning, and return them.

        Later messages that quote it stay as they are.
        """
        check_count("id", id, required=True)
        return _originals(await self._engine().registry.ask(self.session_id, m.Erase(id)))

    async def clear_session(self) -> None:
        """Delete every item and pin. The session keeps its metadata and usage."""
        await self._engine().registry.ask(self.session_id, m.Clear())

    async def delete(self) -> bool:
        """Delete all that is stored for the session. False if there was nothing."""
        return await self._engine().registry.ask(self.session_id, m.Delete())

    async def drop_originals(self) -> int:
        """Delete for good the originals behind the checkpoint, and return how many."""
        return await self._engine().registry.ask(self.session_id, m.DropOriginals())

    # Compacting

    async def compact(
        self,
        *,
        mode: Mode | None = None,
        force: bool = True,
        wait: bool = True,
        include_withheld: bool = False,
    ) -> Compacted | Skipped | Queued:
        """Fold as far as is safe, after any attempt in flight. Raises `CompactionError`.

        With `force=False` the policy decides. Cancelling does not stop an attempt that has begun.
        """
        mode = None if mode is None else check_mode(mode)
        order = m.Order(force=force, mode=mode, include_withheld=include_withheld)
        engine = self._engine()
        if wait:
            return await engine.jobs.perform(self.session_id, order)
        if force:
            queued = engine.jobs.submit(self.session_id, order)
            await anyio.lowlevel.checkpoint()
            return Queued() if queued else Skipped(Reason.QUEUE_FULL)
        await engine.jobs.suggest(self.session_id, order)
        return Queued()

    async def undo_compaction(self) -> bool:
        """Put back what the latest checkpoint folded. False if there is none."""
        return await self._engine().registry.ask(self.session_id, m.Undo())

    async def rebuild(self) -> Compacted | Skipped:
        """Replace every checkpoint by folding the originals afresh with the current compactor."""
        return await self._engine().jobs.perform(self.session_id, m.REBUILD)

    # Copying

    async def fork(self, new_id: str, *, before: int | None = None) -> "Session":
        """Copy the pins and the history, or what precedes the id `before`, to an empty session."""
        check_count("before", before)
        target, engine = Session(new_id, self._engine), await self._flushed()
        snapshot = await read_everything(engine.store, self.session_id)
        if not snapshot.head.exists:
            raise InvalidInput(f"there is no session {self.session_id!r} to fork")
        copy = await engine.runtime.compute_on(
            len(snapshot.rows), partial(forked, snapshot, before)
        )
        if not await engine.registry.ask(new_id, copy):
            raise InvalidInput(f"the session {new_id!r} is not empty")
        return target

    async def export(self) -> Archive:
        """The transcript, checkpoints, pins, marks and metadata, as of one moment."""
        engine = await self._flushed()
        snapshot = await read_everything(engine.store, self.session_id)
        state = await engine.runtime.compute_on(len(snapshot.rows), partial(pack, snapshot))
        originals = snapshot.entries(spans.members(snapshot.head.log.ids))
        snapshot.rows.clear()
        metadata = decode_item(snapshot.metadata or b"{}")
        return Archive(self.session_id, await drain(originals), state, metadata)

    async def restore(self, archive: Archive) -> bool:
        """Fill an empty session, all at once. False if it already begins with these items."""
        engine = self._engine()
        message = await engine.runtime.compute_on(
            len(archive.items), partial(unpack, archive, engine.limits)
        )
        if await engine.registry.ask(self.session_id, message):
            return True
        wanted = message.head.log
        dropped = (await engine.registry.ask(self.session_id, m.GetHead())).log.dropped
        originals = [row for row in message.rows if spans.holds(wanted.ids, row.key)]
        expected = items_of(
            r for r in originals[max(dropped - wanted.dropped, 0) :] if isinstance(r, Entry)
        )
        pins = {row.name: row.text for row in message.rows if isinstance(row, Pin)}
        # An archive without items is known only by its pins.
        has_other_pins = bool(pins) and not expected and await self.pins() != pins
        begins_with = await self.transcript(start=wanted.dropped, limit=len(expected))
        if begins_with != expected or has_other_pins:
            raise InvalidInput(f"the session {self.session_id!r} already holds other items or pins")
        return False

    async def _flushed(self) -> Engine:
        """The engine, once the store has all that this host was told for the session."""
        engine = self._engine()
        await engine.registry.flush(self.session_id)
        return engine


def _originals(placed: Iterable[tuple[int, Entry]]) -> list[Original]:
    return [Original(entry.id, position, entry.time, item_of(entry)) for position, entry in placed]
