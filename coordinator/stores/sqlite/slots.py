"""Where the SQLite store keeps conversation text, so that deleting it really erases it.

`secure_delete` is not enough: deleting a row makes SQLite move its neighbours between pages, and
the copies that they leave behind outlive their own deletion. So text lives in slots, rows that are
never deleted or resized and therefore never move. A freed slot is zeroed in place, and waits on
the stack for its size until another text needs it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import apsw
import msgspec

_FREE = """
    CREATE TRIGGER {table}_{event} AFTER {event} ON {table} BEGIN
        UPDATE slots SET body = zeroblob(length(body)) WHERE slot = old.slot;
        INSERT INTO free_slots
        SELECT length(body), 1 + coalesce(
            (SELECT max(depth) FROM free_slots WHERE size = length(body)), 0), slot
        FROM slots WHERE slot = old.slot;
    END"""
SCHEMA = (
    "CREATE TABLE slots (slot INTEGER PRIMARY KEY, body BLOB NOT NULL)",
    """CREATE TABLE free_slots (
        size INTEGER, depth INTEGER, slot INTEGER NOT NULL, PRIMARY KEY (size, depth)
    ) WITHOUT ROWID""",
    *(
        _FREE.format(table=table, event=event)
        for table in ("items", "checkpoints")
        for event in ("delete", "update")
    ),
)
_TOP = """
    FROM json_each(?) AS wanted CROSS JOIN free_slots AS f
    WHERE f.size = CAST(wanted.key AS INT) AND f.depth > (
        SELECT max(depth) FROM free_slots WHERE size = CAST(wanted.key AS INT)) - wanted.value"""
_SURVEY = "SELECT coalesce(max(slot), 0), EXISTS (SELECT 1 FROM free_slots) FROM slots"
_FIND = f"SELECT json_group_array(json_array(f.size, f.slot)) {_TOP}"
_TAKE = f"DELETE FROM free_slots WHERE (size, depth) IN (SELECT f.size, f.depth {_TOP})"

FILL = "INSERT INTO slots VALUES {} ON CONFLICT (slot) DO UPDATE SET body = excluded.body"


def padded(body: bytes) -> bytes:
    """There are eight sizes to each doubling, so that freed slots find a use."""
    step = 1 << max(5, len(body).bit_length() - 4)
    return body.ljust(-(-len(body) // step) * step)


def allocate(db: apsw.Connection, bodies: Sequence[bytes]) -> list[int]:
    """A slot for each padded body: a free one if there is one, else the next at the end."""
    last, any_free = db.execute(_SURVEY).get
    if not any_free:
        return list(range(last + 1, last + 1 + len(bodies)))
    wanted = (msgspec.json.encode(dict(Counter(map(len, bodies)))).decode(),)
    found = db.execute(_FIND, wanted).get
    free: dict[int, list[int]] = defaultdict(list)
    for size, slot in msgspec.json.decode(found):
        free[size].append(slot)
    if free:
        db.execute(_TAKE, wanted)
    return [free[len(body)].pop() if free[len(body)] else (last := last + 1) for body in bodies]
