"""Hand entries to their readers as dicts. A crowd that asks together shares the parsing."""

from collections.abc import Sequence
from operator import attrgetter

import anyio.lowlevel
import msgspec

from coordinator.core.messages import GetWindow
from coordinator.items.bodies import Item, decode_item, items_of
from coordinator.items.entry import Entry, size_of
from coordinator.runtime.environment import INLINE_BYTES, INLINE_ITEMS
from coordinator.runtime.registry import Registry

CROWD = 8
"""With fewer readers, sharing costs more than it saves."""
INLINE_COPIES = 4 * INLINE_ITEMS

_body = attrgetter("body")


async def drain(entries: list[Entry]) -> list[Item]:
    """Their items. It empties the list as it goes, so that a long history is not held twice."""
    items = []
    count = _slice_length(len(entries), size_of(entries))
    while entries:
        await anyio.lowlevel.checkpoint()
        items += items_of(entries[:count])
        del entries[:count]
    return items


def _slice_length(count: int, size: int) -> int:
    """A thread would hold the GIL all the same, so many entries go a slice at a time."""
    return count // (max(count // INLINE_ITEMS, size // INLINE_BYTES) + 1) + 1


class _Shared(dict[bytes, Item]):
    """Items by their JSON. A copy shares their strings, and costs a quarter of a parse."""

    readers = 1

    def __missing__(self, body: bytes) -> Item:
        item = self[body] = decode_item(body)
        return item

    def copies(self, entries: Sequence[Entry]) -> list[Item]:
        items: list[Item] = msgspec.to_builtins(list(map(self.__getitem__, map(_body, entries))))
        return items


class Readers:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._waiting: dict[str, _Shared | None] = {}
        """For each session that is being read, until the first of its readers has an answer."""

    async def read(self, session_id: str, limit: int | None) -> list[Item]:
        waiting, shared = self._waiting, None
        if session_id in waiting:
            if (shared := waiting[session_id]) is None:
                shared = _Shared()
            shared.readers += 1
        waiting[session_id] = shared
        try:
            window = await self._registry.ask(session_id, GetWindow(limit))
        finally:
            joined = waiting.pop(session_id, None)
        shared = joined if shared is None else shared
        make = shared.copies if shared is not None and shared.readers >= CROWD else items_of
        entries = window.entries
        step = _slice_length(len(entries), window.most_bytes if limit is None else size_of(entries))
        if step > len(entries):
            return make(entries)
        items = []
        for start in range(0, len(entries), step):
            known = len(shared or ())
            items += make(entries[start : start + step])
            if not shared or len(shared) > known or len(entries) > INLINE_COPIES:
                await anyio.lowlevel.checkpoint()
        return items
