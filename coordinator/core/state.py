"""A session in memory: its head, its window, and the changes that are not committed yet."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import (
    NO_CHECKPOINT,
    Checkpoint,
    CheckpointRef,
    Head,
    decode_checkpoint,
    decode_head,
    encode_record,
)
from coordinator.items.entry import Entry, Kind, size_of, stored_entry, tokens_of
from coordinator.stores.protocol import Page, Read, Write

PAGE_ITEMS = 500
"""Items fetched at a time, so that waking one long session does not hold up the others."""
RECENT_WRITERS = 16

_NOT_CANDIDATES = (Kind.USER, Kind.COMPACTION)
_serial = attrgetter("serial")


def is_candidate(entry: Entry) -> bool:
    return entry.kind not in _NOT_CANDIDATES


class State:
    """
    The window is `base + tail`:

        transcript   1 2 3 4 5 6 7 8 9
        base         [ checkpoint ]           what the compactor returned, and what was carried
        last_folded            6              what a pop returns once the tail is empty
        tail                     7 8 9        from position `start`
    """

    __slots__ = (
        "base",
        "base_ref",
        "base_tokens",
        "candidates",
        "dirty",
        "head",
        "last_folded",
        "new_checkpoints",
        "parent",
        "pruned",
        "session_id",
        "size",
        "start",
        "tail",
        "tail_tokens",
        "touched",
        "unsaved_from",
        "version",
    )

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.version = -1  # unknown until the first page arrives
        self.touched = 0.0
        self.head = Head()
        self.base: Sequence[Entry] = ()
        self.base_ref = self.parent = NO_CHECKPOINT
        self.base_tokens = 0
        self.last_folded: Entry | None = None
        self.start = 0
        self.tail: list[Entry] = []
        self.tail_tokens = self.candidates = self.size = 0
        self.dirty = self.pruned = False
        self.unsaved_from = 0
        self.new_checkpoints: Sequence[Checkpoint] = ()

    def window(self, limit: int | None = None) -> list[Entry]:
        if limit is None:
            return [*self.base, *self.tail]
        if limit <= len(self.tail):
            return self.tail[len(self.tail) - limit :]
        return [*self.base, *self.tail][-limit:]

    @property
    def never_deleted_from(self) -> bool:
        return self.head.length == self.head.next_serial - 1 and not self.head.cleared

    @property
    def estimate(self) -> int:
        return self.base_tokens + self.tail_tokens

    @property
    def tokens(self) -> int:
        return max(0, self.estimate + self.head.bias)

    def index_of(self, serial: int) -> int:
        """How many entries of the tail come before `serial`."""
        return bisect_left(self.tail, serial, key=_serial)

    # Changes. Each is stored by the next `write`.

    def append(self, entries: Sequence[Entry]) -> int:
        """Number and append the entries, and return the first serial."""
        head = self.head
        first = head.next_serial
        self._extend(
            [
                Entry(serial, e.held, e.size, e.kind, e.tokens, e.link, e.id, e.digest)
                for serial, e in enumerate(entries, first)
            ]
        )
        head.next_serial += len(entries)
        head.length += len(entries)
        return first

    def pop(self) -> Entry:
        head = self.head
        entry = self.tail[-1] if self.tail else self.last_folded
        assert entry is not None
        if not self.tail:
            self.revert_checkpoint()
        head.length -= 1
        self._truncate(head.length)
        self.unsaved_from = min(self.unsaved_from, head.length)
        gone = (entry.serial, entry.serial + 1)
        head.loose = spans.remove(head.loose, *gone)
        head.pending = spans.remove(head.pending, *gone)
        head.withheld = spans.remove(head.withheld, *gone)
        self.pruned = True
        self._reshape()
        return entry

    def clear(self, life: int) -> None:
        old = self.head
        self.head = Head(
            life=life,
            cleared=True,
            shape=old.shape + 1,
            next_serial=old.next_serial,
            last_made=old.last_made,
            writers=old.writers,
            keys=old.keys,
            usage=old.usage,
        )
        self._forget_tail()
        self._set_base(NO_CHECKPOINT, NO_CHECKPOINT, ())
        self.new_checkpoints = ()
        self.unsaved_from = 0
        self.pruned = True

    def put_checkpoint(self, checkpoint: Checkpoint, entries: Sequence[Entry]) -> None:
        self.pruned |= checkpoint.ref.number < self.head.checkpoint.number
        self.new_checkpoints = [checkpoint]
        self.head.checkpoint = checkpoint.ref
        self._set_base(checkpoint.ref, checkpoint.parent, entries)
        self._reshape()

    def drop_originals(self) -> None:
        head = self.head
        head.floor, head.first_checkpoint = head.checkpoint.covers, head.checkpoint.number
        self.last_folded = None
        self.pruned = True

    def restore(
        self, life: int, head: Head, entries: Sequence[Entry], checkpoints: Sequence[Checkpoint]
    ) -> None:
        """Take on an exported session. Its serials are its own, so this starts a new life."""
        self.clear(life)
        old = self.head
        self.head = replace(
            head, life=life, cleared=True, shape=old.shape, writers=old.writers, keys=old.keys
        )
        self.start = self.unsaved_from = head.floor
        self._extend(list(entries))
        self.new_checkpoints = checkpoints

    def revert_checkpoint(self) -> None:
        """Go back to the parent checkpoint. The window must then be loaded again."""
        self.head.checkpoint = self.parent
        self.head.attempt = None
        self.pruned = True
        self._reshape()

    def _reshape(self) -> None:
        head = self.head
        head.shape += 1
        head.responses = ()
        head.bias = 0

    @property
    def needs_commit(self) -> bool:
        """No further message can be decided until the changes so far are stored."""
        return bool(self.new_checkpoints) or self.head.checkpoint.serial != self.base_ref.serial

    def write(self, now: float, writer: int) -> Write:
        head = self.head
        # Versions start at a random number, so none recurs in a session deleted and made again.
        version = (self.version or head.life) + 1
        writers = head.writers
        writers.pop(writer, None)
        writers[writer] = version
        if len(writers) > RECENT_WRITERS:
            del writers[next(iter(writers))]
        write = Write(self.session_id, self.version, version, now, encode_record(head))
        if head.length > self.unsaved_from:
            unsaved = enumerate(self.tail[self.unsaved_from - self.start :], self.unsaved_from)
            write.items = [(position, entry.serial, entry.body) for position, entry in unsaved]
        if self.new_checkpoints:
            write.checkpoints = [(c.ref.number, encode_record(c)) for c in self.new_checkpoints]
        if self.pruned:
            write.prune = (
                head.floor,
                head.length,
                head.first_checkpoint,
                head.checkpoint.number + 1,
            )
        return write

    def committed(self, write: Write) -> None:
        self.version, self.touched = write.version, write.touched
        if self.new_checkpoints:
            self._align()
        self._clean()

    def rewind(self) -> None:
        """Forget what was not committed. The next page brings the head that won."""
        if self.new_checkpoints:
            self._set_base(NO_CHECKPOINT, NO_CHECKPOINT, ())
        self._truncate(self.unsaved_from)
        self.version = -1
        self._clean()

    def _clean(self) -> None:
        self.dirty = self.pruned = False
        self.new_checkpoints = ()
        self.unsaved_from = self.start + len(self.tail)

    # Loading. Serials are never reused, so if the store has our last item at its position,
    # it also has all that we hold before it.

    def missing(self) -> Read | None:
        """What to fetch next, or None once the window is whole."""
        ref, end = self.head.checkpoint, self.start + len(self.tail)
        if self.version < 0:
            if self.tail or self.start:
                return Read(self.session_id, end - 1, end + PAGE_ITEMS)
            return Read(self.session_id)
        if ref.serial == self.base_ref.serial and self.start == ref.covers:
            can_pop = self.last_folded is not None or self.start == self.head.floor
            if end == self.head.length and can_pop:
                return None
            return Read(self.session_id, max(end - 1, 0), end + PAGE_ITEMS)
        self._align()
        end = self.start + len(self.tail)
        return Read(self.session_id, max(end - 1, 0), end + PAGE_ITEMS, ref.number)

    def absorb(self, read: Read, page: Page) -> None:
        life = self.head.life
        head = self.head = decode_head(page.head) if page.head is not None else Head()
        self.version, self.touched = page.version, page.touched
        if head.life != life:
            self._forget_tail()
            self._set_base(NO_CHECKPOINT, NO_CHECKPOINT, ())
        elif read.stop:
            self._absorb_items(page)
        if not head.checkpoint.number:
            self._set_base(NO_CHECKPOINT, NO_CHECKPOINT, ())
        elif page.checkpoint is not None:
            checkpoint = decode_checkpoint(page.checkpoint)
            if checkpoint.ref == head.checkpoint:
                self._set_base(checkpoint.ref, checkpoint.parent, checkpoint.entries())
        self._align()
        self._clean()

    def _absorb_items(self, page: Page) -> None:
        rows = page.items
        end = self.start + len(self.tail)
        if end > self.head.floor or self.tail:
            last = self.tail[-1] if self.tail else self.last_folded
            if not rows or rows[0][0] != end - 1 or (last and last.serial != rows[0][1]):
                self._forget_tail()
                return
            if last is None:
                self.last_folded = stored_entry(*rows[0][1:])
            rows = rows[1:]
        if rows and rows[0][0] == end:
            self._extend([stored_entry(serial, body) for _, serial, body in rows])

    def _align(self) -> None:
        """Start the tail where the head's checkpoint ends."""
        covers = self.head.checkpoint.covers
        if self.start < covers <= self.start + len(self.tail):
            folded = self.tail[: covers - self.start]
            del self.tail[: len(folded)]
            self._count(folded, -1)
            self.last_folded = folded[-1]
        elif covers != self.start:
            self._forget_tail()
        self.start = covers

    def _set_base(self, ref: CheckpointRef, parent: CheckpointRef, base: Sequence[Entry]) -> None:
        self.size += size_of(base) - size_of(self.base)
        self.base_ref, self.parent, self.base = ref, parent, base
        self.base_tokens = tokens_of(base)

    def _forget_tail(self) -> None:
        self._truncate(self.start)
        self.start, self.last_folded = 0, None

    def _truncate(self, length: int) -> None:
        kept = max(0, length - self.start)
        self._count(self.tail[kept:], -1)
        del self.tail[kept:]

    def _extend(self, entries: list[Entry]) -> None:
        self.tail += entries
        self._count(entries, 1)

    def _count(self, entries: list[Entry], sign: int) -> None:
        for entry in entries:
            self.tail_tokens += sign * entry.tokens
            self.size += sign * entry.size
            if entry.kind not in _NOT_CANDIDATES:
                self.candidates += sign
