"""Keep a session in memory in step with the store: which rows to fetch, and what to write.

A row never changes, and its key is never reused. So whatever is at hand stays true for as long
as the incarnation lasts, and catching up is fetching the rows that a newer head names.
"""

from itertools import islice, takewhile
from typing import cast

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import (
    FORM_KEYS,
    NO_HEAD,
    Checkpoint,
    Compaction,
    Head,
    KeyedTurn,
    Log,
    Pin,
    Pins,
)
from coordinator.core.spans import HIGHEST, Spans
from coordinator.core.state import Row, State
from coordinator.errors import SessionDamaged, StoreError, StoreUnavailable
from coordinator.items.bodies import BYTES_PER_TOKEN
from coordinator.items.entry import Entry, size_of
from coordinator.runtime.rows import decode_head, decode_row, encode_head, encode_row
from coordinator.stores.protocol import Page, Read, Write

PAGE_ROWS = 500
"""Fetched at a time, so that waking one long session does not hold up the others."""
PART_ROWS, PART_BYTES = 2_000, 4 * 2**20
"""A larger write goes in parts, for the same reason."""
RECENT_WRITERS = 16

_UNKNOWN = -1


class Replica:
    __slots__ = (
        "_rows_sent",
        "_writers",
        "damaged",
        "saved",
        "state",
        "touched",
        "version",
        "wanted",
    )

    def __init__(self, session_id: str) -> None:
        self.state = State(session_id)
        self.saved = NO_HEAD
        """The head as the store has it."""
        self.version = _UNKNOWN
        self.touched = 0.0
        self.damaged = False
        """The stored head cannot be read."""
        self.wanted: Spans = ()
        """Rows that a decision has asked for."""
        self._writers: dict[int, int] = {}
        self._rows_sent = 0

    @property
    def size(self) -> int:
        state, window = self.state, self.state.window
        size = window.size
        if window.pins or window.turn_settings:
            beside = state.head.size.fixed + sum([pin.tokens for pin in window.pins])
            size += beside * BYTES_PER_TOKEN
        if state.shelf:
            size += size_of(row for row in state.shelf.values() if isinstance(row, Entry))
        return size

    # Loading

    def next_read(self, window: bool) -> Read | None:
        """None once the head is at hand, with the wanted rows and, if asked for, the window."""
        state = self.state
        if self.version == _UNKNOWN:
            known = self.saved.log.next_id  # most often another worker has just appended
            ahead = [(known, known + PAGE_ROWS)] if self.saved.incarnation else []
            return Read(state.session_id, ahead)
        keys = self.wanted or (self._fill_window() if window and not state.loaded else ())
        if not keys:
            return None
        return Read(state.session_id, list(spans.ranges(spans.part(keys, 0, PAGE_ROWS))))

    def _fill_window(self) -> Spans:
        """Move what the window lacks from the shelf, and return the next keys that neither has."""
        state = self.state
        window, shelf, chain = state.window, state.shelf, state.head.checkpoints
        lacking: list[int] = []
        if chain.keys and window.checkpoint is None:
            checkpoint = shelf.get(chain.keys[-1] - 1)
            keys = (
                checkpoint.window() if isinstance(checkpoint, Checkpoint) else [chain.keys[-1] - 1]
            )
            lacking = [key for key in keys if key not in shelf]
            if isinstance(checkpoint, Checkpoint) and not lacking:
                window.set_base(checkpoint, [cast(Entry, shelf[key]) for key in keys])
        rest = spans.within(
            state.head.log.ids, window.tail[-1].id + 1 if window.tail else chain.cut
        )
        at_hand = [shelf[id] for id in takewhile(shelf.__contains__, spans.members(rest))]
        window.extend(cast(list[Entry], at_hand))
        later = spans.members(spans.part(rest, len(at_hand)))
        lacking += islice((id for id in later if id not in shelf), PAGE_ROWS)
        lacking += self._fill_pins()
        state.loaded = not lacking
        return spans.of(lacking)

    def _fill_pins(self) -> list[int]:
        """The keys of those that are not at hand."""
        state = self.state
        held, keys = {pin.key: pin for pin in state.window.pins}, state.head.pins.keys
        rows = {key: held.get(key) or state.shelf.get(key) for key in spans.members(keys)}
        state.window.pins = [row for row in rows.values() if isinstance(row, Pin)]
        return [key for key, row in rows.items() if row is None]

    def absorb(self, read: Read, page: Page) -> None:
        state = self.state
        if page.version != self.version:
            self._adopt(page)
        elif not page.rows or page.rows[0][0] != read.ranges[0][0]:
            raise SessionDamaged(state.session_id)
        for key, value in page.rows:
            state.shelf[key] = decode_row(state.session_id, key, value)
        if self.wanted:
            asked = spans.part(self.wanted, 0, PAGE_ROWS)
            got = spans.of(key for key in spans.members(asked) if key in state.shelf)
            self.wanted = spans.minus(self.wanted, got)

    def _adopt(self, page: Page) -> None:
        state = self.state
        head, self._writers, self.damaged = NO_HEAD, {}, False
        try:
            if page.head is not None:
                stored = decode_head(state.session_id, page.head)
                head, self._writers = stored.head, stored.writers
        except SessionDamaged:
            head, self.damaged = Head(page.log, Log(cleared=True)), True
        if head.incarnation != self.saved.incarnation or self.damaged:
            state.start_over(head)
        elif head.log.revision != self.saved.log.revision:
            state.unload()
        elif head.log.ids != self.saved.log.ids or head.pins != self.saved.pins:
            state.loaded = False
        state.head = self.saved = head
        self.version, self.touched, self.wanted = page.version, page.touched, ()

    # Writing

    @property
    def changed(self) -> bool:
        head, saved = self.state.head, self.saved
        if not (head.incarnation or saved.incarnation):
            self.state.head = saved  # what would be noted about a session that does not exist
            return False
        return head != saved or self.state.metadata is not None

    def next_write(self, now: float, writer: int) -> Write:
        """The changes, or their next part. Ask again only once it is committed.

        All parts but the last only put rows in place, where nothing shows them yet.
        """
        state, saved, start = self.state, self.saved, self._rows_sent
        if state.head.staged:
            state.change(staged=())
        if state.doomed and not start:
            state.added = _spared(state.added, state.doomed)
        head, rows = state.head, _part(state.added, start)
        if not start and _carries_pins(saved, head):
            state.added.sort(key=lambda row: not isinstance(row, Pin))
            rows = state.added[: max(len(_part(state.added, 0)), len(state.window.pins))]
        self._rows_sent += len(rows)
        if self.has_more:
            return self._write(_staging(saved, head), rows, now, writer)

        write = self._write(head, rows, now, writer)
        if head.incarnation == saved.incarnation and (state.doomed or saved.staged):
            write.doomed = list(spans.ranges(spans.union(state.doomed, saved.staged)))
        write.metadata = state.metadata
        write.durable = bool(rows) or state.metadata is not None or not _only_claims(saved, head)
        for row in reversed(state.added):
            if 0 < row.key < FORM_KEYS:
                write.active = cast(Entry, row).time
                break
        return write

    @property
    def has_more(self) -> bool:
        return self._rows_sent < len(self.state.added)

    def _write(self, head: Head, rows: list[Row], now: float, writer: int) -> Write:
        session_id, old = self.state.session_id, self.saved.incarnation
        if not head.incarnation:
            return Write(session_id, self.version, 0, now, old, None)
        # Versions start at a random number, so none recurs in a session deleted and made again.
        version = (self.version or head.incarnation) + 1
        writers = self._writers
        writers.pop(writer, None)
        writers[writer] = version
        if len(writers) > RECENT_WRITERS:
            del writers[next(iter(writers))]
        encoded = [(row.key, encode_row(row)) for row in rows]
        stored = encode_head(head, writers)
        write = Write(session_id, self.version, version, now, head.incarnation, stored, encoded)
        if old and old != head.incarnation:
            write.doomed = [(0, 0)]  # the store dooms the whole of the old log by itself
        return write

    def committed(self, write: Write) -> None:
        self.version, self.touched = write.version, write.touched

    def settle(self) -> None:
        """All that was decided is stored."""
        state = self.state
        self.damaged = self.damaged and state.head is self.saved
        self.saved = state.head
        if state.loaded:
            state.shelf.clear()
        else:
            state.shelf.update((row.key, row) for row in state.added)
        state.added.clear()
        state.doomed, state.metadata, self._rows_sent = (), None, 0

    def rewind(self) -> None:
        """Forget what was not committed. The next page brings the head that won."""
        state, saved = self.state, self.saved
        head = state.head
        if (head.incarnation, head.log.revision) == (saved.incarnation, saved.log.revision):
            if head.log.next_id != saved.log.next_id:  # removing costs the window its memo
                state.window.remove(saved.log.next_id, HIGHEST)
            if head.pins != saved.pins:  # another worker may have used our keys for other texts
                state.window.pins, state.loaded = (), False
            state.head, state.added, state.doomed, state.metadata = saved, [], (), None
        else:
            state.start_over(saved)
        self.version, self._rows_sent = _UNKNOWN, 0


def _only_claims(old: Head, new: Head) -> bool:
    """Whether the change matters only to the turns that are under way."""
    return not (old.exists or new.exists) or replace(new, leases=old.leases) == old


def _spared(rows: list[Row], doomed: Spans) -> list[Row]:
    return [row for row in rows if not spans.holds(doomed, row.key)]


def _part(rows: list[Row], start: int) -> list[Row]:
    part, size = rows[start : start + PART_ROWS], 0
    for count, row in enumerate(part):
        if size >= PART_BYTES:
            return part[:count]
        size += len(row.body) if isinstance(row, Entry) else 0
    return part


def _carries_pins(old: Head, new: Head) -> bool:
    """A followed session that starts anew keeps its pins. The first part of that write ends the
    old rows, so it must bring the pins along, in case the other parts never come."""
    is_anew = old.incarnation != new.incarnation
    return is_anew and new.followed is not None and bool(old.pins.keys)


def _staging(old: Head, new: Head) -> Head:
    """The session as it was, but with the keys of the new rows taken."""
    if old.incarnation != new.incarnation:
        empty, used = Log(cleared=new.log.cleared), old.keyed_turns
        # An attempt that is in flight summarises the old rows, so its lease must not come along.
        idle = Compaction(usage=old.compaction.usage)
        pins = new.pins if _carries_pins(old, new) else Pins()
        old = Head(new.incarnation, empty, compaction=idle, append_keys=old.append_keys, pins=pins)
        old = replace(old, keyed_turns=tuple(KeyedTurn(turn.key) for turn in used))
    taken = old.staged
    for start, stop in (
        (new.checkpoints.last_made, old.checkpoints.last_made),
        (old.log.next_id, new.log.next_id),
        (old.marks.next_form, new.marks.next_form),
        (old.checkpoints.next_key, new.checkpoints.next_key),
        (old.pins.next_key, new.pins.next_key),
    ):
        taken = spans.add(taken, start, stop) if start < stop else taken
    chain = new.checkpoints
    return replace(
        old,
        log=replace(old.log, next_id=new.log.next_id),
        checkpoints=replace(old.checkpoints, last_made=chain.last_made, next_key=chain.next_key),
        marks=replace(old.marks, next_form=new.marks.next_form),
        pins=replace(old.pins, next_key=new.pins.next_key),
        staged=taken,
    )


def landed(writer: int, write: Write, page: Page) -> bool | StoreError:
    """Whether a conflict was with an earlier try of the same write, whose answer was lost."""
    if page.head is None and write.head is None:
        return True
    if page.head is None or (write.expected and not 0 < page.version - write.expected < 2**32):
        # Versions go up by one, until the session is deleted with its record of what landed.
        return StoreUnavailable("a commit's answer was lost, and its session has been deleted")
    try:
        writers = decode_head(write.session_id, page.head).writers
    except SessionDamaged:
        return False
    if writer in writers:
        return writers[writer] == write.version
    if len(writers) < RECENT_WRITERS or min(writers.values()) <= write.version:
        return False
    return StoreUnavailable("a commit's answer was lost, and other workers have since hidden it")
