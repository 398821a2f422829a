"""A session in memory: its head, the rows at hand, and the changes that are not committed yet."""

from bisect import bisect_left
from collections import ChainMap
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

import attrs
from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import NO_HEAD, Checkpoint, Head, Pin
from coordinator.core.spans import Spans
from coordinator.items.entry import CANDIDATES, Entry, size_of, tokens_of

Row = Entry | Checkpoint | Pin

_id = attrgetter("id")


class Missing(Exception):
    """A decision needs rows that are not at hand. The actor fetches them and asks again."""

    def __init__(self, keys: Spans) -> None:
        self.keys = keys


@attrs.define(eq=False, weakref_slot=False)
class Window:
    """
    transcript   1 2 3 4 5 6 7 8 9
    base         [ checkpoint ]           what the compactor returned, and what was carried
    tail                     7 8 9
    """

    checkpoint: Checkpoint | None = None
    base: Sequence[Entry] = ()
    tail: list[Entry] = attrs.Factory(list)
    pins: Sequence[Pin] = ()
    """They are loaded with the window, but are none of its entries."""
    base_tokens: int = 0
    tail_tokens: int = 0
    candidates: int = 0
    size: int = 0
    memo: dict[Hashable, Any] = attrs.Factory(dict)
    turn_settings: object = None
    """See `messages.Called`."""

    def entries(self, limit: int | None = None) -> list[Entry]:
        if limit is None:
            return [*self.base, *self.tail]
        if limit <= len(self.tail):
            return self.tail[len(self.tail) - limit :]
        return [*self.base, *self.tail][-limit:]

    def index_of(self, id: int) -> int:
        """How many entries of the tail come before `id`."""
        return bisect_left(self.tail, id, key=_id)

    def set_base(self, checkpoint: Checkpoint, base: Sequence[Entry]) -> None:
        self.size += size_of(base) - size_of(self.base)
        self.checkpoint, self.base, self.base_tokens = checkpoint, base, tokens_of(base)
        self.remove(0, checkpoint.cut)

    def extend(self, entries: Sequence[Entry]) -> None:
        self.tail += entries
        self._count(entries, 1)

    def remove(self, start: int, stop: int) -> None:
        gone = slice(self.index_of(start), self.index_of(stop))
        self._count(self.tail[gone], -1)
        del self.tail[gone]
        self.memo = {}

    def _count(self, entries: Sequence[Entry], sign: int) -> None:
        for entry in entries:
            self.tail_tokens += sign * entry.tokens
            self.size += sign * len(entry.body)
            if entry.kind in CANDIDATES:
                self.candidates += sign


class State:
    __slots__ = ("added", "doomed", "head", "loaded", "metadata", "session_id", "shelf", "window")

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.start_over(NO_HEAD)

    def start_over(self, head: Head) -> None:
        """Take on a head whose rows have nothing in common with those at hand."""
        self.head = head
        self.window = Window()
        self.loaded = not (head.log.ids or head.checkpoints.keys or head.pins.keys)
        """The window is all there. Otherwise it is a beginning, which loading goes on with."""
        self.shelf: dict[int, Row] = {}
        """Rows at hand that are not in the window."""
        self.added: list[Row] = []
        self.doomed: Spans = ()
        self.metadata: bytes | None = None

    @property
    def tokens(self) -> int:
        window, size = self.window, self.head.size
        whole = window.base_tokens + window.tail_tokens + sum([pin.tokens for pin in window.pins])
        return max(0, whole + size.correction - size.cleared.saved)

    def change(self, **records: Any) -> None:
        self.head = replace(self.head, **records)

    def amend(self, record: str, **fields: Any) -> None:
        """Change some fields of one of the head's records."""
        self.head = replace(self.head, **{record: replace(getattr(self.head, record), **fields)})

    def doom(self, keys: Spans) -> None:
        self.doomed = spans.union(self.doomed, keys)

    def unload(self) -> None:
        """Shelve the window, so that the next one can be made from what the two share."""
        window = self.window
        self.shelf.update({entry.key: entry for entry in window.entries()})
        self.shelf.update({pin.key: pin for pin in window.pins})
        if window.checkpoint is not None:
            self.shelf[window.checkpoint.key] = window.checkpoint
        self.window, self.loaded = Window(), False

    def originals(self, ids: Spans) -> list[Entry]:
        tail = self.window.tail
        held = tail[self.window.index_of(ids[0]) : self.window.index_of(ids[-1])]
        rows = ChainMap[int, Row]({entry.key: entry for entry in held}, self.shelf)
        if lacking := spans.of(id for id in spans.members(ids) if id not in rows):
            raise Missing(lacking)
        return [row for id in spans.members(ids) if isinstance(row := rows[id], Entry)]

    def checkpoint(self, key: int) -> Checkpoint:
        current = self.window.checkpoint
        row = current if current is not None and current.key == key else self.shelf.get(key)
        if not isinstance(row, Checkpoint):
            raise Missing((key, key + 1))
        return row
