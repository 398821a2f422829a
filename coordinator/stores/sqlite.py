"""The SQLite store.

Python's `sqlite3` gives up the GIL for every statement and row, and a busy event loop can take
5 ms to hand it back. So each call here runs few statements, and they return few rows.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from coordinator.errors import IncompatibleStore, StoreError, StoreUnavailable
from coordinator.stores import slots, wal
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

APPLICATION_ID = int.from_bytes(b"CoCo")
MEMORY = ":memory:"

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
_LOCK_WAIT_SECONDS = 0.25
_PASSING = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PROTOCOL,
)

_decode_rows = msgspec.json.Decoder(list[tuple[int, int, msgspec.Raw]]).decode


class SQLiteStore:
    """A file in WAL mode with `synchronous=FULL`, or `":memory:"`.

    With `create=False`, a database that does not exist is an error.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self._path = os.fspath(path)
        self._create = create
        self._connection: sqlite3.Connection | None = None
        self._log: wal.WriteAheadLog | None = None

    def open(self) -> None:
        with self._translated():
            connection = sqlite3.connect(
                self._path if self._path == MEMORY else self._prepare_file(),
                timeout=_LOCK_WAIT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=12,  # each keeps a copy of the last batch that it was given
            )
            try:
                self._initialise(connection)
            except BaseException:
                connection.close()
                raise
            self._connection = connection

    def _prepare_file(self) -> Path:
        path = Path(self._path).absolute()
        if path.is_dir():
            raise StoreError(f"{self._path!r} is a folder, not a database file")
        if not path.parent.is_dir():
            raise StoreError(f"cannot open {self._path}: the folder {path.parent} does not exist")
        if self._create:
            with contextlib.suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)
        elif not path.exists():
            raise StoreError(f"{self._path} does not exist")
        self._log = wal.WriteAheadLog(path)
        return path

    def _initialise(self, connection: sqlite3.Connection) -> None:
        if self._is_empty(connection):
            if not self._create:
                raise IncompatibleStore(f"{self._path} is not a coordinator database")
            if self._path != MEMORY:
                Path(self._path).chmod(0o600)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                if self._is_empty(connection):
                    for statement in _SCHEMA:
                        connection.execute(statement)
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
            "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -32768;"
            f"PRAGMA wal_autocheckpoint = {wal.PAGES}; PRAGMA journal_size_limit = 67108864;"
        )

    def _is_empty(self, connection: sqlite3.Connection) -> bool:
        """Raises unless the database is empty or one that this release can use."""
        application, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application == APPLICATION_ID:
            check_format(version, self._path)
            return False
        # SQLite takes a file of one byte for an empty database.
        is_one_byte = self._path != MEMORY and Path(self._path).stat().st_size == 1
        if application or version or tables or is_one_byte:
            raise IncompatibleStore(f"{self._path} is not a coordinator database")
        return True

    def close(self) -> None:
        if self._connection is None:
            return
        connection, self._connection = self._connection, None
        with self._translated(), contextlib.closing(connection):
            if connection.total_changes:
                # The log still holds deleted text, and outlives us if another process has the file.
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def interrupt(self) -> None:
        """Nothing to do: SQLite bounds its own waits."""

    def commit(self, writes: Sequence[Write]) -> set[str]:
        with self._translated(), self._db as db:
            db.execute("BEGIN IMMEDIATE")
            if self._log is not None:
                self._log.make_room()
            refused = self._stale({write.session_id: write.expected for write in writes})
            won = [write for write in writes if write.session_id not in refused]
            self._delete([write for write in won if write.prune is not None])
            heads = (
                (w.session_id, w.version, w.touched, w.head) for w in won if w.head is not None
            )
            self._put(_PUT_HEADS, 4, _cells(heads))
            self._put_texts(_PUT_ITEMS, ((w.session_id, *row) for w in won for row in w.items))
            self._put_texts(
                _PUT_CHECKPOINTS,
                ((w.session_id, n, len(body), body) for w in won for n, body in w.checkpoints),
            )
            return refused

    def _delete(self, writes: Sequence[Write]) -> None:
        if not writes:
            return
        items, checkpoints = doomed_ranges(writes)
        self._db.execute(_PRUNE.format(table="items", key="position"), (_json(items),))
        self._db.execute(_PRUNE.format(table="checkpoints", key="number"), (_json(checkpoints),))
        if gone := [write.session_id for write in writes if write.head is None]:
            statement = "DELETE FROM sessions WHERE id IN (SELECT value FROM json_each(?))"
            self._db.execute(statement, (_json(gone),))

    def _put_texts(self, statement: str, rows: Iterable[tuple[str, int, int, bytes]]) -> None:
        """Store rows with a slot in place of their last column."""
        if cells := _cells(rows):
            bodies = [slots.padded(body) for body in cells[3::4]]
            cells[3::4] = numbers = slots.allocate(self._db, bodies)
            self._put(slots.FILL, 2, _cells(zip(numbers, bodies, strict=True)))
            self._put(statement, 4, cells)

    def _put(self, statement: str, width: int, cells: Sequence[object]) -> None:
        for start in range(0, len(cells), width * _ROWS_PER_STATEMENT):
            some = cells[start : start + width * _ROWS_PER_STATEMENT]
            self._db.execute(statement.format(_placeholders(width, len(some) // width)), some)

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        with self._translated():
            return self._stale(versions)

    def _stale(self, versions: Mapping[str, int]) -> set[str]:
        [(ids,)] = self._db.execute(_STALE, (_json(versions),)).fetchall()
        return set(msgspec.json.decode(ids))

    def read(self, reads: Sequence[Read]) -> list[Page]:
        values = ((n, r.session_id, r.start, r.stop, r.checkpoint) for n, r in enumerate(reads))
        pages = [Page() for _ in reads]
        with self._translated():
            statement = _READ.format(most=PAGE_BYTES, rows=_placeholders(5, len(reads)))
            rows = self._db.execute(statement, _cells(values)).fetchall()
        for n, version, touched, head, items, checkpoint in rows:
            found = [(at, serial, bytes(body)) for at, serial, body in _decode_rows(items or b"[]")]
            pages[n] = Page(version, touched, head, sorted(found), checkpoint)
        return pages

    def sessions(self, after: str, limit: int) -> list[SessionRow]:
        with self._translated():
            rows = self._db.execute(
                "SELECT id, version, touched, head FROM sessions WHERE id > ? ORDER BY id LIMIT ?",
                (after, limit),
            )
            return [SessionRow(*row) for row in rows]

    @property
    def _db(self) -> sqlite3.Connection:
        if self._connection is None:
            raise StoreError("the store is not open")
        return self._connection

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_NOTADB:
                raise IncompatibleStore(f"{self._path} is not a coordinator database") from None
            kind = StoreUnavailable if code in _PASSING else StoreError
            raise kind(f"{self._path}: {error}") from None
        except OSError as error:
            raise StoreError(f"cannot open {self._path}: {error.strerror}") from None


def _cells(rows: Iterable[tuple[Any, ...]]) -> list[Any]:
    """One flat list. Keeping a tuple for each row would set off the garbage collector."""
    return list(chain.from_iterable(rows))


def _placeholders(width: int, rows: int) -> str:
    return ",".join([f"({','.join('?' * width)})"] * rows)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
