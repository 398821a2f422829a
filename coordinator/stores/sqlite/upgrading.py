"""Bring a file's tables up to date, in one transaction."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import Any

import apsw

from coordinator.stores.protocol import FORMAT_VERSION
from coordinator.stores.sqlite import slots
from coordinator.stores.sqlite.database import Database, transaction
from coordinator.stores.upgrading import (
    NewRow,
    NewSession,
    OldCheckpoint,
    OldItem,
    OldRow,
    OldSession,
    Upgrade,
)

# The casts make whatever a damaged row holds into the type that is expected.
_SESSIONS = """
    SELECT id, CAST(touched AS REAL), CAST(head AS BLOB) FROM sessions
    WHERE typeof(id) = 'text' ORDER BY id"""
_ITEMS = """
    SELECT CAST(position AS INT), CAST(serial AS INT), CAST(body AS BLOB)
    FROM items CROSS JOIN slots USING (slot) WHERE session = ? ORDER BY position"""
_CHECKPOINTS = """
    SELECT CAST(number AS INT), coalesce(substr(CAST(body AS BLOB), 1, length), x'')
    FROM checkpoints CROSS JOIN slots USING (slot) WHERE session = ? ORDER BY number"""

_TRIGGERS = ("items_delete", "items_update", "checkpoints_delete", "checkpoints_update")
_KEYS = {
    "slots": "slot",
    "free_slots": "size, depth",
    "items": "session, position",
    "checkpoints": "session, number",
    "sessions": "rowid",
}
_ROWS_PER_DELETE, _BYTES_PER_DELETE = 2_000, 4 * 2**20


@contextmanager
def begin(name: str, path: str, new_tables: str) -> Iterator[Upgrade | None]:
    database = Database(name, path, lambda _: None, "")
    with closing(database), database.reading() as db, transaction(db):
        version = db.pragma("user_version")
        if version == 2:
            db.execute("ALTER TABLE heads RENAME COLUMN head TO head_v3")
            db.pragma("user_version", FORMAT_VERSION)
        if version != 1:
            yield None
            return
        db.execute(new_tables)
        yield _Upgrade(db)
        _drop_old_tables(db)
        db.pragma("user_version", FORMAT_VERSION)


class _Upgrade:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db

    def old_rows(self) -> Iterator[OldRow]:
        for session_id, touched, head in self._db.execute(_SESSIONS):
            yield OldSession(session_id, touched, head)
            for position, serial, padded in self._db.execute(_ITEMS, (session_id,)):
                yield OldItem(position, serial, padded.rstrip(b" "))
            for number, body in self._db.execute(_CHECKPOINTS, (session_id,)):
                yield OldCheckpoint(number, body)

    def put(self, sessions: Sequence[NewSession], rows: Sequence[NewRow]) -> None:
        self._db.executemany(
            "INSERT INTO heads VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            ((s.session_id, s.version, s.touched, -s.touched, s.log, s.head) for s in sessions),
        )
        self._db.executemany(
            "INSERT INTO log_slots VALUES (NULL, ?, ?, ?)",
            (slot for row in rows for slot in slots.holding(*row)),
        )


def _drop_old_tables(db: apsw.Connection) -> None:
    """`secure_delete` zeroes each page that this frees. A statement keeps a copy in memory of all
    the pages that it changes, so the tables are emptied a little at a time."""
    for trigger in _TRIGGERS:
        db.execute(f"DROP TRIGGER IF EXISTS {trigger}")
    for table, key in _KEYS.items():
        size = "length(body)" if table == "slots" else "0"
        first = f"SELECT {size}, {key} FROM {table} ORDER BY {key} LIMIT {_ROWS_PER_DELETE}"
        while rows := list[Any](db.execute(first)):
            fit = bisect_right(list(accumulate(row[0] for row in rows)), _BYTES_PER_DELETE)
            _, *last = rows[max(fit - 1, 0)]
            db.execute(f"DELETE FROM {table} WHERE ({key}) <= ({','.join('?' * len(last))})", last)
        db.execute(f"DROP TABLE {table}")
