"""Read sessions one at a time from JSON Lines or from an Agents SDK `SQLiteSession` file."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from io import BufferedReader
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from coordinator import Archive, InvalidInput

SDK_TABLE = "agent_messages"

_LINE = '{"session_id": "...", "items": [...]}'
_SQLITE_HEADER = b"SQLite format 3\0"

_MAIN = "main"
_PLAIN = f"""
    SELECT m.session_id, '{_MAIN}', m.id, CAST(m.message_data AS BLOB)
    FROM {{}} AS m ORDER BY m.session_id, m.id"""
# An `AdvancedSQLiteSession` keeps the messages of all its branches in the one table, and their
# places in another. Plain sessions may share the file, and have no places.
_HAS_BRANCHES = """
    SELECT 1 FROM pragma_foreign_key_list('message_structure')
    WHERE "from" = 'message_id' AND "table" = ? COLLATE NOCASE"""
_BRANCHED = f"""
    SELECT m.session_id, coalesce(s.branch_id, '{_MAIN}') AS branch, m.id,
        CAST(m.message_data AS BLOB)
    FROM {{}} AS m
        LEFT JOIN message_structure AS s ON s.message_id = m.id AND s.session_id = m.session_id
    WHERE s.id IS NOT NULL OR m.session_id NOT IN (SELECT session_id FROM message_structure)
    ORDER BY m.session_id, branch, s.sequence_number, m.id"""


class Line(NamedTuple):
    place: str
    """Where a person would find it in the source."""
    share: float
    """Of the source, read so far."""
    size: int
    decode: Callable[[], Archive]
    """Raises `InvalidInput`, which spoils only this record."""


@contextmanager
def open_source(path: Path, table: str = SDK_TABLE) -> Iterator[Iterator[Line]]:
    with path.open("rb") as file:
        if not file.peek().startswith(_SQLITE_HEADER):
            yield _lines(file, path.stat().st_size)
            return
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
            yield _sdk_sessions(*_query(db, table))
    except* sqlite3.Error as errors:
        raise InvalidInput(f"cannot read {path}: {errors.exceptions[0]}") from None


def _lines(file: BufferedReader, total: int) -> Iterator[Line]:
    read = 0
    for number, line in enumerate(file, 1):
        read += len(line)
        if line.decode("utf-8-sig", "replace").strip():
            share = read / max(total, read)
            yield Line(f"line {number}", share, len(line), partial(_decode_line, line))


def _decode_line(line: bytes) -> Archive:
    try:
        return msgspec.convert(_parse(line), Archive)
    except (InvalidInput, msgspec.ValidationError) as error:
        raise InvalidInput(f"{error}; each line must be one {_LINE}") from None


def _parse(data: bytes) -> Any:
    # Unlike msgspec, json takes the lone surrogates that Python programs write.
    try:
        return json.loads(data.decode("utf-8-sig").rstrip())
    except UnicodeDecodeError as error:
        raise InvalidInput(f"byte {error.start + 1} is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise InvalidInput(f"not JSON at column {error.colno} ({error.msg})") from None
    except (RecursionError, ValueError):
        raise InvalidInput("the JSON is nested too deeply, or has too long a number") from None


def _query(db: sqlite3.Connection, table: str) -> tuple[sqlite3.Cursor, int]:
    tables = [name for (name,) in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
    if table not in tables:
        raise InvalidInput(
            f"the source has no table {table}, only {', '.join(tables) or 'none'}; "
            "name the SDK's table of messages with --messages-table"
        )
    quoted = '"{}"'.format(table.replace('"', '""'))
    [(total,)] = db.execute(f"SELECT count(*) FROM {quoted}")
    branched = db.execute(_HAS_BRANCHES, [table]).fetchall()
    return db.execute((_BRANCHED if branched else _PLAIN).format(quoted)), total


def _sdk_sessions(cursor: sqlite3.Cursor, total: int) -> Iterator[Line]:
    read = 0
    for (session_id, branch), group in groupby(cursor, itemgetter(0, 1)):
        if branch != _MAIN:
            session_id = f"{session_id}/{branch}"
        rows = [(row_id, data or b"") for _, _, row_id, data in group]
        read += len(rows)
        size = sum(len(data) for _, data in rows)
        decode = partial(_decode_rows, session_id, rows)
        yield Line(f"session {session_id!r}", read / max(total, read), size, decode)


def _decode_rows(session_id: str, rows: Iterable[tuple[int, bytes]]) -> Archive:
    items = []
    for row_id, data in rows:
        try:
            items.append(_parse(data))
        except InvalidInput as error:
            raise InvalidInput(f"row {row_id}: {error}") from None
    return Archive(session_id, items)
