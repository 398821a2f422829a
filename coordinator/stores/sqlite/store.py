"""The SQLite store's tables and statements.

Every statement and row gives up the GIL, and a busy event loop can take 5 ms to hand it back. So
each call here runs few statements, and they return few rows.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import apsw
import msgspec

from coordinator.errors import IncompatibleStore, StoreError
from coordinator.stores.protocol import (
    FORMAT_VERSION,
    PAGE_BYTES,
    Page,
    Read,
    SessionRow,
    Write,
    check_format,
    doomed_ranges,
)
from coordinator.stores.sqlite import slots
from coordinator.stores.sqlite.database import MEMORY, Database

APPLICATION_ID = int.from_bytes(b"CoCo")

_SCHEMA = (
    """CREATE TABLE sessions (
        id TEXT PRIMARY KEY, version INTEGER NOT NULL, touched REAL NOT NULL, head BLOB NOT NULL
    )""",
    """CREATE TABLE items (
        session TEXT, position INTEGER, serial INTEGER NOT NULL, slot INTEGER NOT NULL,
        PRIMARY KEY (session, position)
    ) WITHOUT ROWID""",
    """CREATE TABLE checkpoints (
        session TEXT, number INTEGER, length INTEGER NOT NULL, slot INTEGER NOT NULL,
        PRIMARY KEY (session, number)
    ) WITHOUT ROWID""",
    *slots.SCHEMA,
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_STALE = """
    SELECT json_group_array(wanted.key) FROM json_each(?) AS wanted
    WHERE wanted.value != coalesce((SELECT version FROM sessions WHERE id = wanted.key), 0)"""
_PRUNE = """
    DELETE FROM {table} WHERE (session, {key}) IN (
        SELECT t.session, t.{key} FROM json_each(?) AS doomed CROSS JOIN {table} AS t
        WHERE t.session = json_extract(doomed.value, '$[0]')
          AND t.{key} >= json_extract(doomed.value, '$[1]')
          AND t.{key} < json_extract(doomed.value, '$[2]'))"""
_READ = """
    WITH wanted(n, id, start, stop, checkpoint) AS (VALUES {rows})
    SELECT n, version, touched, head,
        (SELECT CAST('[' || group_concat('[' || position || ',' || serial || ',' || body || ']')
                || ']' AS BLOB)
            FROM (SELECT position, serial, slot, total(length(body)) OVER (ORDER BY position
                        ROWS BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING) AS earlier
                    FROM items JOIN slots USING (slot)
                    WHERE session = wanted.id AND position >= start AND position < stop)
                CROSS JOIN slots USING (slot)
            WHERE earlier < {most}),
        (SELECT substr(body, 1, length) FROM checkpoints JOIN slots USING (slot)
            WHERE session = wanted.id AND number = checkpoint)
    FROM wanted CROSS JOIN sessions ON sessions.id = wanted.id"""
_PUT_HEADS = """
    INSERT INTO sessions VALUES {} ON CONFLICT (id) DO UPDATE
    SET version = excluded.version, touched = excluded.touched, head = excluded.head"""
_PUT_ITEMS = """
    INSERT INTO items VALUES {} ON CONFLICT (session, position) DO UPDATE
    SET serial = excluded.serial, slot = excluded.slot"""
_PUT_CHECKPOINTS = """
    INSERT INTO checkpoints VALUES {} ON CONFLICT (session, number) DO UPDATE
    SET length = excluded.length, slot = excluded.slot"""
_ROWS_PER_STATEMENT = 1_024

_decode_rows = msgspec.json.Decoder(list[tuple[int, int, msgspec.Raw]]).decode


class SQLiteStore:
    """A file in WAL mode with `synchronous=FULL`, or `":memory:"`.

    With `create=False`, a database that does not exist is an error.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self._path = os.fspath(path)
        self._create = create
        self._database: Database | None = None

    def open(self) -> None:
        self._database = Database(self._path, self._create, self._initialise)

    def _initialise(self, connection: apsw.Connection) -> None:
        if self._is_empty(connection):
            if not self._create:
                raise IncompatibleStore(f"{self._path} is not a coordinator database")
            if self._path != MEMORY:
                Path(self._path).chmod(0o600)
            connection.execute("BEGIN IMMEDIATE")
            if self._is_empty(connection):
                connection.execute(";".join(_SCHEMA))
            connection.execute("COMMIT")

    def _is_empty(self, connection: apsw.Connection) -> bool:
        """Raises unless the database is empty or one that this release can use."""
        application, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)"
            " FROM pragma_application_id, pragma_user_version"
        ).get
        if application == APPLICATION_ID:
            check_format(version, self._path)
            return False
        # SQLite takes a file of one byte for an empty database.
        is_one_byte = self._path != MEMORY and Path(self._path).stat().st_size == 1
        if application or version or tables or is_one_byte:
            raise IncompatibleStore(f"{self._path} is not a coordinator database")
        return True

    def close(self) -> None:
        if self._database is not None:
            database, self._database = self._database, None
            database.close()

    def interrupt(self) -> None:
        """Nothing to do: SQLite bounds its own waits."""

    def commit(self, writes: Sequence[Write]) -> set[str]:
        with self._db.writing() as db:
            refused = _stale(db, {write.session_id: write.expected for write in writes})
            won = [write for write in writes if write.session_id not in refused]
            if pruning := [write for write in won if write.prune is not None]:
                _delete(db, pruning)
                self._db.log_holds_deleted_text = True
            heads = (
                (w.session_id, w.version, w.touched, w.head) for w in won if w.head is not None
            )
            _put(db, _PUT_HEADS, 4, _cells(heads))
            _put_texts(db, _PUT_ITEMS, ((w.session_id, *row) for w in won for row in w.items))
            _put_texts(
                db,
                _PUT_CHECKPOINTS,
                ((w.session_id, n, len(body), body) for w in won for n, body in w.checkpoints),
            )
            return refused

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        with self._db.reading() as db:
            return _stale(db, versions)

    def read(self, reads: Sequence[Read]) -> list[Page]:
        values = ((n, r.session_id, r.start, r.stop, r.checkpoint) for n, r in enumerate(reads))
        pages = [Page() for _ in reads]
        with self._db.reading() as db:
            statement = _READ.format(most=PAGE_BYTES, rows=_placeholders(5, len(reads)))
            rows: list[Any] = db.execute(statement, _cells(values)).fetchall()
        for n, version, touched, head, items, checkpoint in rows:
            found = [(at, serial, bytes(body)) for at, serial, body in _decode_rows(items or b"[]")]
            pages[n] = Page(version, touched, head, sorted(found), checkpoint)
        return pages

    def sessions(self, after: str, limit: int) -> list[SessionRow]:
        with self._db.reading() as db:
            rows: list[Any] = db.execute(
                "SELECT id, version, touched, head FROM sessions WHERE id > ? ORDER BY id LIMIT ?",
                (after, limit),
            ).fetchall()
            return [SessionRow(*row) for row in rows]

    @property
    def _db(self) -> Database:
        if self._database is None:
            raise StoreError("the store is not open")
        return self._database


def _stale(db: apsw.Connection, versions: Mapping[str, int]) -> set[str]:
    ids = db.execute(_STALE, (_json(versions),)).get
    return set(msgspec.json.decode(ids))


def _delete(db: apsw.Connection, writes: Sequence[Write]) -> None:
    items, checkpoints = doomed_ranges(writes)
    db.execute(_PRUNE.format(table="items", key="position"), (_json(items),))
    db.execute(_PRUNE.format(table="checkpoints", key="number"), (_json(checkpoints),))
    if gone := [write.session_id for write in writes if write.head is None]:
        statement = "DELETE FROM sessions WHERE id IN (SELECT value FROM json_each(?))"
        db.execute(statement, (_json(gone),))


def _put_texts(
    db: apsw.Connection, statement: str, rows: Iterable[tuple[str, int, int, bytes]]
) -> None:
    """Store rows with a slot in place of their last column."""
    if cells := _cells(rows):
        bodies = [slots.padded(body) for body in cells[3::4]]
        cells[3::4] = numbers = slots.allocate(db, bodies)
        _put(db, slots.FILL, 2, _cells(zip(numbers, bodies, strict=True)))
        _put(db, statement, 4, cells)


def _put(db: apsw.Connection, statement: str, width: int, cells: Sequence[Any]) -> None:
    for start in range(0, len(cells), width * _ROWS_PER_STATEMENT):
        some = cells[start : start + width * _ROWS_PER_STATEMENT]
        db.execute(statement.format(_placeholders(width, len(some) // width)), some)


def _cells(rows: Iterable[tuple[Any, ...]]) -> list[Any]:
    """One flat list. Keeping a tuple for each row would set off the garbage collector."""
    return list(chain.from_iterable(rows))


def _placeholders(width: int, rows: int) -> str:
    return ",".join([f"({','.join('?' * width)})"] * rows)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
