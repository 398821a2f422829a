"""Format 1 rows as current ones, with one item or checkpoint in memory at a time.

A session whose head or window cannot be read gets a head that says so. Damage behind the current
checkpoint stays a missing or unreadable row, which fails only the calls that reach it.
"""

import logging
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from coordinator.copying.importing import ChainBuilder, settled_apis
from coordinator.core.records import Log
from coordinator.dialects.envelopes import entry_of
from coordinator.items.bodies import decode_item
from coordinator.items.entry import ANY_API, Entry
from coordinator.migrations import format1
from coordinator.migrations.heads import new_head, new_log, new_usage
from coordinator.runtime.rows import encode_head, encode_row
from coordinator.stores.upgrading import (
    NewRow,
    NewSession,
    OldCheckpoint,
    OldItem,
    OldRow,
    OldSession,
)

_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_DAMAGED = b"damaged: "
"""Goes before bytes that are kept as they were found. It is no checksum of them."""
_UNKNOWN_HEAD = format1.Head(0, length=2**58, next_serial=2**58)
"""Lets every item be kept."""

logger = logging.getLogger("coordinator")


def convert(old_rows: Iterable[OldRow], first_log: int) -> Iterator[NewSession | NewRow]:
    """The sessions' logs count up from `first_log`."""
    session = None
    for row in old_rows:
        if isinstance(row, OldSession):
            if session is not None:
                yield session.finish()
            session = _Conversion(row, first_log if session is None else session.log + 1)
        elif session is not None:
            yield from session.item(row) if isinstance(row, OldItem) else session.checkpoint(row)
    if session is not None:
        yield session.finish()


class _Conversion:
    def __init__(self, stored: OldSession, log: int) -> None:
        self.log, self._stored = log, stored
        self._lost_history = self._lost_window = False
        try:
            self._old = format1.decode_head(stored.head)
        except _UNREADABLE:
            self._old, self._lost_window = _UNKNOWN_HEAD, True
        self._position = self._old.floor
        self._number = max(self._old.first_checkpoint, 1)
        self._ids: list[int] = []
        self._apis = ANY_API
        self._surplus = 0
        self._builder: ChainBuilder | None = None

    def item(self, item: OldItem) -> Iterator[NewRow]:
        old = self._old
        if not self._position <= item.position < old.length:
            return
        if not self._next_id + item.position - self._position <= item.serial < old.next_serial:
            return  # the next item finds it missing
        self._miss_items(item.position)
        self._take_ids(item.serial, 1)
        try:
            entry = self._entry(item.serial, item.body, item.position >= old.checkpoint.covers)
        except _UNREADABLE:
            self._note_lost_items()
            yield self.log, item.serial, _DAMAGED + item.body
        else:
            entry.key = entry.id
            yield self.log, entry.key, encode_row(entry)

    def checkpoint(self, stored: OldCheckpoint) -> Iterator[NewRow]:
        current, chain = self._old.checkpoint, self._chain
        if not self._number <= stored.number <= current.number:
            return
        is_current = stored.number == current.number
        try:
            old = format1.decode_checkpoint(stored.body)
            base = [self._entry(serial, body, is_current) for serial, body in old.items]
        except _UNREADABLE:
            return  # found missing later
        if is_current and old.ref != current:
            return
        self._miss_checkpoints(stored.number)
        self._number += 1
        figures = (old.made_at, old.tokens_before, old.tokens_after, new_usage(old.usage))
        for row in chain.add(old.ref.covers, base, *figures):
            yield self.log, row.key, encode_row(row)

    def finish(self) -> NewSession:
        old, stored, chain = self._old, self._stored, self._chain
        self._lost_window |= self._number <= old.checkpoint.number
        if self._lost_window:
            head = _DAMAGED + stored.head
        else:
            checkpoints = replace(chain.checkpoints, dropped=max(old.first_checkpoint - 1, 0))
            head = encode_head(new_head(old, self.log, self._log(), checkpoints, self._surplus), {})
        if self._lost_window or self._lost_history:
            logger.warning("the session %r was damaged before it was migrated", stored.session_id)
        return NewSession(stored.session_id, self.log + 1, stored.touched, self.log, head)

    @property
    def _chain(self) -> ChainBuilder:
        """Once this is asked for, no more items come."""
        if self._builder is None:
            self._miss_items(self._old.length)
            self._builder = ChainBuilder(self._log(), self._old.last_made)
        return self._builder

    @property
    def _next_id(self) -> int:
        return self._ids[-1] if self._ids else 1

    def _log(self) -> Log:
        return new_log(self._old, tuple(self._ids), self._apis)

    def _entry(self, serial: int, body: bytes, in_window: bool) -> Entry:
        """What `add_items` refuses today may have been stored, so this checks nothing."""
        entry = entry_of(decode_item(body), serial, body)
        self._apis = settled_apis(self._apis, [entry])
        if in_window:
            self._surplus += format1.estimate_tokens(body) - entry.tokens
        return entry

    def _take_ids(self, first: int, count: int) -> None:
        if self._ids and self._ids[-1] == first:
            self._ids[-1] += count
        else:
            self._ids += (first, first + count)
        self._position += count

    def _miss_items(self, before: int) -> None:
        """Missing items still take ids, so that later ones keep their positions."""
        if before > self._position:
            self._take_ids(self._next_id, before - self._position)
            self._note_lost_items()

    def _note_lost_items(self) -> None:
        self._lost_history = True
        self._lost_window |= self._position > self._old.checkpoint.covers

    def _miss_checkpoints(self, before: int) -> None:
        if before > self._number:
            self._chain.leave_out(before - self._number)
            self._number, self._lost_history = before, True
