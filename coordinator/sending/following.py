"""Follow a history that the caller owns, and give back the window to send in its place.

Every item is hashed, and only new ones are written. Each summary that an edit costs doubles the
number of calls, up to 64, for which the changed part must stand before it is folded again. Of two
calls that bring different histories at once, each gets a window of its own history. An edit among
dropped originals starts the session afresh, as does the first call after such a session is restored
from an export.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple, Self

import anyio.lowlevel
from msgspec.structs import replace

from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.records import Head
from coordinator.dialects.encoding import check_call, check_list, encode_item, encode_object
from coordinator.dialects.protocol import ModelReply
from coordinator.engine import Engine
from coordinator.errors import CoordinatorError
from coordinator.items.bodies import Item, item_of
from coordinator.items.entry import Entry
from coordinator.limits import Limits
from coordinator.requests.coverage import all_shown
from coordinator.requests.cursor import Cursor
from coordinator.requests.request import Draft, Request, Target, WayIn
from coordinator.runtime.environment import INLINE_BYTES, INLINE_ITEMS, encode
from coordinator.runtime.reading import read_originals
from coordinator.sending.call import ModelCall
from coordinator.sending.run import ActiveRun

RECENT_ITEMS = 64
"""An edit among the last so many is found without reading the transcript."""


class Place(NamedTuple):
    """One item of the window."""

    position: int | None
    """Of the history's item that it stands for. None for a summary or a notice."""
    item: Item | None
    """None if the history's own item is to be sent as it is."""


class FollowedCall(ModelCall):
    """One model call of a caller who owns the history."""

    @classmethod
    async def following(
        cls, engine: Engine, session_id: str, history: Iterable[object], target: Target
    ) -> Self:
        check_list(history)
        setup = await engine.tenants.setup(session_id, engine.hooks)
        head = engine.registry.last_head(session_id)
        reading, read = None, None
        while reading is None:
            head = head or await engine.registry.ask(session_id, m.GetHead())
            read = await _read(history if read is None else read.items, head, engine.limits)
            message = await _compared(engine, session_id, head, read, target.apis)
            head, reading = None, await engine.registry.ask(session_id, message, setup)
        run = ActiveRun(engine, session_id, setup, Cursor.at(reading))
        run.aim(replace(target, model=target.model or reading.head.size.model))
        return await cls.open(run, Draft(WayIn.FOLLOW, reading.entries, m.Verdict()))

    @property
    def digest(self) -> str:
        """Of the history. The session has it for as long as no other is followed."""
        return digest_of(self.run.cursor.reading.head)

    def places(self, request: Request) -> list[Place]:
        log = self.run.cursor.reading.head.log
        first = min((entry.id for entry in request.entries if entry.id > 0), default=0)
        ids = spans.members(spans.within(log.ids, first))
        positions = {id: position for position, id in enumerate(ids, log.position(first))}
        return [
            Place(positions.get(e.id), None if e.id in positions and e.key == e.id else item_of(e))
            for e in request.entries
        ]

    async def keep(self, reply: ModelReply) -> None:
        """The reply is stored with the next history, so only its usage matters here."""
        await super().keep(reply)
        run, request, cursor = self.run, self.request, self.run.cursor
        run.send_bills()
        # The size matters only near the trigger, or with something new to remember.
        near = cursor.policy().past_tokens(2 * max(reply.tokens, request.needed_tokens))
        size, model = cursor.head.size, cursor.target.model
        stored = (size.ceilings.get(model), size.lowerings.get(model), size.shortened)
        moved = model != size.model and (size.ceilings or size.lowerings)
        if (
            near
            or moved
            or size.cleared != request.cleared
            or stored != (cursor.ceiling, cursor.lowering, request.shortened)
        ):
            message = cursor.storing(request, all_shown(()), (), self.reply)
            with suppress(CoordinatorError):  # the reply is worth more than its measure
                await run.engine.registry.tell(run.session_id, message, run.setup)


def digest_of(head: Head) -> str:
    return head.followed.digest.hex()[:32] if head.followed else ""


class _History(NamedTuple):
    items: list[Any]
    new: list[Entry]
    """Its last items, which lie past the session's length."""
    known_digest: bytes
    """Of the items before those."""
    digest: bytes

    async def entries_from(self, first: int, limits: Limits) -> list[Entry]:
        known = len(self.items) - len(self.new)
        edited = await encode(self.items[first:known], limits, first)
        return edited + self.new[max(first - known, 0) :]


async def _read(history: Iterable[object], head: Head, limits: Limits) -> _History:
    """Each item is checked as `add_items` would, and those past the session's length count as the
    call's. A history may grow to any size over many calls."""
    items: list[Any] = []
    new: list[Entry] = []
    known, hasher, known_digest = head.log.length, sha256(), None
    added = work = 0
    for index, item in enumerate(history):
        if index < known:
            _, body = encode_object(item, index, limits)
        else:
            new.append(encode_item(item, index, limits))
            body, known_digest = new[-1].body, known_digest or hasher.digest()
            added += len(body)
            check_call(index, len(new), added, limits)
        hasher.update(b"," + body if index else body)
        items.append(item)
        if (work := work + len(body) + INLINE_BYTES // INLINE_ITEMS) > INLINE_BYTES:
            work = 0
            await anyio.lowlevel.checkpoint()
    return _History(items, new, known_digest or hasher.digest(), hasher.digest())


async def _compared(
    engine: Engine, session_id: str, head: Head, history: _History, apis: int
) -> m.Follow:
    """What must change for the transcript under `head` to be the history."""
    items, limits, kept = history.items, engine.limits, head.log.length
    if head.followed is not None and history.known_digest != head.followed.digest:
        recent = (await engine.registry.ask(session_id, m.GetWindow(RECENT_ITEMS))).entries
        end = [entry for entry in recent if entry.key >= max(head.checkpoints.cut, 1)]
        if not await _ends_with(head, items, end, limits):
            head, end = await read_originals(engine.store, session_id, lambda now: now.log.ids)
            if head.log.dropped and not await _ends_with(head, items, end, limits):
                # The change may be among the dropped originals, so nothing can be kept.
                return m.Follow(
                    head, 0, await history.entries_from(0, limits), history.digest, apis
                )
        kept = head.log.length - len(end)
        kept += await engine.runtime.compute(end, partial(_in_common, items[kept:], end, limits))
    return m.Follow(head, kept, await history.entries_from(kept, limits), history.digest, apis)


async def _ends_with(head: Head, items: list[Any], end: Sequence[Entry], limits: Limits) -> bool:
    """Whether the history that was last followed is a start of `items`, and then `end`."""
    count = head.log.length - len(end)
    if head.followed is None or not 0 <= count <= len(items):
        return False
    known = await _read(chain(items[:count], map(item_of, end)), head, limits)
    return known.digest == head.followed.digest


def _in_common(items: Sequence[Any], stored: Sequence[Entry], limits: Limits) -> int:
    for count, (value, entry) in enumerate(zip(items, stored, strict=False)):
        item, body = encode_object(value, count, limits)
        if body != entry.body and item != item_of(entry):
            return count
    return min(len(items), len(stored))
