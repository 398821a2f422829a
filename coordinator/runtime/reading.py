"""Read rows from the store, a page at a time, without waking the session."""

from collections.abc import Callable, Iterable
from typing import cast

import attrs

from coordinator.core import spans
from coordinator.core.records import NO_HEAD, Checkpoint, Head, Pin
from coordinator.core.spans import Spans
from coordinator.core.state import Row
from coordinator.errors import SessionDamaged
from coordinator.items.entry import Entry
from coordinator.runtime.group_commit import GroupCommit
from coordinator.runtime.replica import PAGE_ROWS
from coordinator.runtime.rows import decode_head, decode_row
from coordinator.stores.protocol import Read


@attrs.define
class Snapshot:
    """Some of a session's rows, as of one head."""

    head: Head = NO_HEAD
    rows: dict[int, Row] = attrs.Factory(dict)
    metadata: bytes = b""

    def entries(self, keys: Iterable[int]) -> list[Entry]:
        return cast(list[Entry], [self.rows[key] for key in keys])

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        keys = spans.members(self.head.checkpoints.keys)
        return cast(list[Checkpoint], [self.rows[key] for key in keys])

    def pins(self) -> list[Pin]:
        return cast(list[Pin], [self.rows[key] for key in spans.members(self.head.pins.keys)])


Choice = Callable[[Snapshot], Spans]
"""The keys to read next, given the head and the rows that earlier choices asked for."""


async def read_rows(
    store: GroupCommit, session_id: str, *choices: Choice, metadata: bool = False
) -> Snapshot:
    """If a row is deleted under us, we start again from a newer head."""
    snapshot, fetched = Snapshot(), dict[int, Row]()
    while True:
        first = await store.read(Read(session_id, metadata=metadata))
        head = NO_HEAD if first.head is None else decode_head(session_id, first.head).head
        # An earlier try's rows save reads, but only those that this head names may be handed on.
        fetched = fetched | snapshot.rows if head.incarnation == snapshot.head.incarnation else {}
        snapshot = Snapshot(head, {}, first.metadata)
        for choose in choices:
            keys = choose(snapshot)
            snapshot.rows.update(row for row in fetched.items() if spans.holds(keys, row[0]))
            if not await _fetch(store, session_id, snapshot, keys, first.version):
                break
        else:
            return snapshot


async def _fetch(
    store: GroupCommit, session_id: str, snapshot: Snapshot, keys: Spans, version: int
) -> bool:
    rows = snapshot.rows
    while keys:
        wanted = list(spans.members(spans.part(keys, 0, PAGE_ROWS)))
        if lacking := [key for key in wanted if key not in rows]:
            page = await store.read(Read(session_id, list(spans.ranges(spans.of(lacking)))))
            if page.log != snapshot.head.incarnation:
                return False
            if not page.rows or page.rows[0][0] != lacking[0]:
                if page.version == version:
                    raise SessionDamaged(session_id)
                return False
            rows.update((key, decode_row(session_id, key, value)) for key, value in page.rows)
        keys = spans.within(keys, next((k for k in lacking if k not in rows), wanted[-1] + 1))
    return True


async def read_originals(
    store: GroupCommit, session_id: str, choose: Callable[[Head], Spans]
) -> tuple[Head, list[Entry]]:
    snapshot = await read_rows(store, session_id, lambda known: choose(known.head))
    return snapshot.head, snapshot.entries(spans.members(choose(snapshot.head)))


async def read_everything(store: GroupCommit, session_id: str) -> Snapshot:
    def named_by_head(known: Snapshot) -> Spans:
        head = known.head
        forms = spans.of(form.key for form in head.marks.forms.values())
        return (*head.log.ids, *forms, *head.checkpoints.keys, *head.pins.keys)

    return await read_rows(store, session_id, named_by_head, _shown_by_checkpoints, metadata=True)


async def read_checkpoints(store: GroupCommit, session_id: str) -> Snapshot:
    return await read_rows(
        store, session_id, lambda known: known.head.checkpoints.keys, _shown_by_checkpoints
    )


def _shown_by_checkpoints(known: Snapshot) -> Spans:
    return spans.of(key for checkpoint in known.checkpoints() for key in checkpoint.window())
