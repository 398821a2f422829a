"""Bring a schema up to date, in one transaction."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from coordinator.stores.postgres import schema as tables
from coordinator.stores.postgres.connection import Connection, Transaction, compose
from coordinator.stores.protocol import FORMAT_VERSION
from coordinator.stores.upgrading import (
    NewRow,
    NewSession,
    OldCheckpoint,
    OldItem,
    OldRow,
    OldSession,
    Upgrade,
)

_OLD = "{schema}.coordinator_sessions, {schema}.coordinator_items, {schema}.coordinator_checkpoints"

# The lock waits for the commits of format 1 workers, so that none is acknowledged and then missed.
# The trial drop finds a missing right, or a view that is in the way, before the work is done.
_START = f"""
SET LOCAL lock_timeout = '5s';
LOCK TABLE {_OLD};
SAVEPOINT trial; DROP TABLE {_OLD}; ROLLBACK TO trial; RELEASE trial;
{tables.TABLES}
{tables.FUNCTIONS}"""
_SET_VERSION = f"UPDATE {{schema}}.coordinator_format SET version = {FORMAT_VERSION}"
_FINISH = f"DROP TABLE {_OLD}; {_SET_VERSION}"

# This needs no lock. A format 2 commit that is already under way expects a version from before the
# migration, so it cannot replace a head that holds anything new.
_FROM_FORMAT_2 = "".join(
    f"ALTER FUNCTION {{schema}}.coordinator_{name} RENAME TO coordinator_{name}_v3;"
    for name in ("commit", "read", "list", "sweep")
)

# A large body is left out and fetched by itself, so that a page of rows is small.
_SMALL = "CASE WHEN octet_length(body) <= 16384 THEN body END"
_DECLARE = f"""
DECLARE old_rows NO SCROLL CURSOR FOR
SELECT r.* FROM (SELECT * FROM {{schema}}.coordinator_sessions ORDER BY id OFFSET 0) s, LATERAL (
    SELECT 'sessions', convert_to(id, 'UTF8'), touched, 0::int8, 0::int8, head, ''
    UNION ALL (
        SELECT 'items', NULL, NULL, position, serial, {_SMALL}, ctid::text
        FROM {{schema}}.coordinator_items WHERE session = s.id ORDER BY position)
    UNION ALL (
        SELECT 'checkpoints', NULL, NULL, number, 0, {_SMALL}, ctid::text
        FROM {{schema}}.coordinator_checkpoints WHERE session = s.id ORDER BY number)
    OFFSET 0) r"""
_BY_INDEX = """
SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;
SET LOCAL enable_indexscan = on; SET LOCAL enable_tidscan = on; SET LOCAL jit = off;"""


@contextmanager
def begin(connection: Connection, schema: str) -> Iterator[Upgrade | None]:
    with connection.transaction() as db:
        db.execute(f"SELECT pg_advisory_xact_lock({tables.SCHEMA_LOCK})".encode())
        format_query = compose("SELECT version FROM {schema}.coordinator_format", schema)
        [(version,)] = db.execute(format_query).fetchall()
        if version == 2:
            db.execute(compose(_FROM_FORMAT_2 + _SET_VERSION, schema))
        if version != 1:
            yield None
            return
        db.execute(compose(_START, schema))
        yield _Upgrade(db, schema)
        db.execute(compose(_FINISH, schema))


class _Upgrade:
    def __init__(self, db: Transaction, schema: str) -> None:
        self._db, self._schema = db, schema

    def old_rows(self) -> Iterator[OldRow]:
        self._db.execute(compose(_BY_INDEX + _DECLARE, self._schema))
        while page := self._db.execute(b"FETCH 1000 FROM old_rows", binary=True).fetchall():
            for table, session_id, touched, number, serial, body, place in page:
                if body is None:
                    query = f"SELECT body FROM {{schema}}.coordinator_{table} WHERE ctid = %s::tid"
                    [(body,)] = self._db.execute(compose(query, self._schema), [place], binary=True)
                if table == "items":
                    yield OldItem(number, serial, body)
                elif table == "checkpoints":
                    yield OldCheckpoint(number, body)
                else:
                    yield OldSession(session_id.decode(), touched, body)
        self._db.execute(b"CLOSE old_rows")

    def put(self, sessions: Sequence[NewSession], rows: Sequence[NewRow]) -> None:
        heads = (
            (s.session_id.encode(), s.version, s.touched, -s.touched, s.log, None, s.head)
            for s in sessions
        )
        self._copy("heads", "bytea int8 float8 float8 int8 int8 bytea", heads)
        self._copy("rows", "int8 int8 bytea", rows)

    def _copy(self, table: str, types: str, rows: Iterable[Sequence[Any]]) -> None:
        statement = f"COPY {{schema}}.coordinator_{table} FROM STDIN (FORMAT binary)"
        with self._db.cursor().copy(compose(statement, self._schema)) as copy:
            copy.set_types(types.split())
            for row in rows:
                copy.write_row(row)
