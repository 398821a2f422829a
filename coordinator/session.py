"""The handle through which users reach a session.

Unless a method says otherwise, cancelling it leaves its change made wholly or not at all, and
the host's later calls on the session see which.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import anyio.lowlevel
import msgspec

from coordinator.archive import Archive, pack, unpack
from coordinator.compaction.jobs import REBUILD
from coordinator.core import messages as m
from coordinator.core.outcomes import Compacted, Queued, Reason, Skipped, Status
from coordinator.core.policy import Mode, check_mode
from coordinator.core.step import KEY_BYTES
from coordinator.engine import Engine
from coordinator.errors import InvalidInput
from coordinator.history import read_checkpoints, read_transcript
from coordinator.items.entry import Entry, Item, decode_item, items_of
from coordinator.runtime import encode, is_light
from coordinator.turn import Turn

if TYPE_CHECKING:
    from openai import AsyncOpenAI
    from openai.types.responses import Response

MAX_ID_BYTES = 1_024


class Session:
    __slots__ = ("_engine", "session_id")

    def __init__(self, session_id: str, engine: Callable[[], Engine]) -> None:
        _check_id(session_id)
        self.session_id = session_id
        self._engine = engine

    async def add_items(self, items: Iterable[object], *, key: str | None = None) -> None:
        """Append durably. Repeating a recent `key` does nothing; with other items it raises."""
        engine = self._engine()
        entries = await encode(items, engine.limits)
        digest = None
        if key is not None:
            digest = await engine.runtime.compute(entries, partial(_hash_key, key, entries))
        await engine.registry.ask(self.session_id, m.Append(entries, digest))

    async def get_items(self, limit: int | None = None) -> list[Any]:
        """The window, or its last `limit` items, as dicts that the caller owns."""
        check_count("limit", limit)
        engine = self._engine()
        window = await engine.registry.ask(self.session_id, m.GetWindow(limit))
        if is_light(len(window.entries), window.most_bytes):
            return items_of(window.entries)
        return await engine.runtime.compute(window.entries, partial(items_of, window.entries))

    async def pop_item(self) -> Item | None:
        """Delete and return the last original, and any checkpoint that covered it."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        entry = await self._engine().registry.ask(self.session_id, m.Pop())
        return None if entry is None else entry.item()

    async def clear_session(self) -> None:
        await self._engine().registry.ask(self.session_id, m.Clear())

    async def transcript(self, *, start: int = 0, limit: int | None = None) -> list[Item]:
        """The originals from position `start`, whatever has been folded. Dropped ones are gone."""
        check_count("start", start)
        check_count("limit", limit)
        engine = self._engine()
        await engine.registry.flush(self.session_id)
        _, items = await read_transcript(
            engine.store, self.session_id, lambda _, body: decode_item(body), start, limit
        )
        return items

    async def status(self) -> Status:
        return await self._engine().registry.ask(self.session_id, m.GetStatus())

    def turn(
        self, input: str | Iterable[object] = (), *, limit: int | None = None, overlap: bool = False
    ) -> Turn:
        """One turn, for `async with`. It waits for this host's earlier turns unless `overlap`.

        `limit` applies to the history after the checkpoint.
        """
        check_count("limit", limit)
        return Turn(self.session_id, self._engine, input, limit, overlap)

    async def respond(
        self,
        /,
        client: "AsyncOpenAI",
        input: str | Iterable[object],
        *,
        model: str,
        limit: int | None = None,
        overlap: bool = False,
        **options: Any,
    ) -> "Response":
        """One whole turn. `options` go to `responses.create`. A failed turn stores nothing."""
        async with self.turn(input, limit=limit, overlap=overlap) as turn:
            return await turn.respond(client, model=model, **options)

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
        return await self._engine().jobs.perform(self.session_id, REBUILD)

    async def drop_originals(self) -> int:
        """Delete for good the originals behind the checkpoint, and return how many."""
        return await self._engine().registry.ask(self.session_id, m.DropOriginals())

    async def export(self) -> Archive:
        """The transcript, checkpoints and marks, as of one moment."""
        engine = self._engine()
        await engine.registry.flush(self.session_id)
        while True:
            head, rows = await read_transcript(
                engine.store, self.session_id, lambda serial, body: (serial, decode_item(body))
            )
            chain = await read_checkpoints(engine.store, self.session_id, head)
            if chain is not None:
                return pack(self.session_id, head, rows, chain)

    async def restore(self, archive: Archive) -> bool:
        """Fill an empty session, in one commit. False if it already begins with these items."""
        engine = self._engine()
        message = unpack(archive, engine.limits)
        if await engine.registry.ask(self.session_id, message):
            return True
        first, count = message.head.floor, len(message.entries)
        head, stored = await read_transcript(
            engine.store, self.session_id, lambda _, body: decode_item(body), first, count
        )
        expected = items_of(message.entries[max(0, head.floor - first) :])
        if stored[: len(expected)] != expected or head.length < message.head.length:
            raise InvalidInput(f"the session {self.session_id!r} already holds other items")
        return False


def check_count(name: str, value: int | None) -> None:
    if value is not None and (type(value) is not int or not 0 <= value < 2**62):
        raise InvalidInput(f"{name} must be a whole number from zero up, not {value!r}")


def _check_id(session_id: str) -> None:
    if not isinstance(session_id, str) or not session_id:
        raise InvalidInput("a session id must be a string that is not empty")
    encoded = session_id.encode(errors="ignore")
    if len(encoded) > MAX_ID_BYTES:
        raise InvalidInput(f"a session id has at most {MAX_ID_BYTES:,} bytes")
    if b"\0" in encoded or encoded.decode() != session_id:
        raise InvalidInput("a session id cannot hold NUL or a lone surrogate")


def _hash_key(key: str, entries: Sequence[Entry]) -> bytes:
    if not isinstance(key, str) or not key:
        raise InvalidInput("an append key must be a string that is not empty")
    contents = blake2b(digest_size=KEY_BYTES // 2)
    for entry in entries:
        contents.update(msgspec.json.encode(entry.item(), order="sorted"))
    name = blake2b(key.encode(errors="surrogatepass"), digest_size=KEY_BYTES // 2)
    return name.digest() + contents.digest()
