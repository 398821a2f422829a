"""The PostgreSQL store's tables and statements. Every call is one statement."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

from coordinator.errors import IncompatibleStore, StoreError
from coordinator.stores.postgres.connection import Connection, compose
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

_CREATE = """
DO $create$ BEGIN
    PERFORM pg_advisory_xact_lock(1131365231);
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = {name}) THEN
        CREATE SCHEMA {schema};
    END IF;
    IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = {name}
                   AND tablename = 'coordinator_format') THEN
        CREATE TABLE {schema}.coordinator_format AS SELECT {version} AS version;
        CREATE TABLE {schema}.coordinator_sessions (
            id text COLLATE "C" PRIMARY KEY, version bigint NOT NULL,
            touched double precision NOT NULL, head bytea NOT NULL
        ) WITH (fillfactor = 50);
        CREATE TABLE {schema}.coordinator_items (
            session text COLLATE "C", position bigint, serial bigint NOT NULL,
            body bytea NOT NULL, PRIMARY KEY (session, position));
        CREATE TABLE {schema}.coordinator_checkpoints (
            session text COLLATE "C", number bigint, body bytea NOT NULL,
            PRIMARY KEY (session, number));
    END IF;
END $create$"""

# Every worker locks existing sessions in the order of their ids, then creates new ones in that
# order, so batches do not deadlock. A row that changed while we waited fails its version check.
_COMMIT = """
WITH wanted AS (
    SELECT * FROM unnest($1::text[], $2::bigint[], $3::bigint[], $4::float8[], $5::bytea[])
        AS w(id, expected, version, touched, head)
), locked AS MATERIALIZED (
    SELECT w.*, s.version AS found FROM (SELECT * FROM wanted ORDER BY id COLLATE "C") w,
        LATERAL (SELECT version FROM {schema}.coordinator_sessions WHERE id = w.id FOR UPDATE) s
), saved AS (
    INSERT INTO {schema}.coordinator_sessions
    SELECT id, version, touched, head FROM (
        SELECT id, version, touched, head, 0 AS turn FROM locked WHERE found = expected
        UNION ALL
        SELECT id, version, touched, head, 1 FROM wanted
        WHERE expected = 0 AND id NOT IN (SELECT id FROM locked)
    ) w WHERE head IS NOT NULL ORDER BY turn, id COLLATE "C"
    ON CONFLICT (id) DO UPDATE
        SET version = excluded.version, touched = excluded.touched, head = excluded.head
        WHERE excluded.id IN (SELECT id FROM locked)
    RETURNING id
), won AS MATERIALIZED (
    SELECT id FROM saved UNION ALL SELECT id FROM locked WHERE found = expected AND head IS NULL
), new_items AS (
    INSERT INTO {schema}.coordinator_items
    SELECT * FROM unnest($6::text[], $7::bigint[], $8::bigint[], $9::bytea[])
        AS i(session, position, serial, body)
    WHERE (session IN (SELECT id FROM won)) IS TRUE
    ON CONFLICT (session, position) DO UPDATE SET serial = excluded.serial, body = excluded.body
){rare}
SELECT array(SELECT id FROM wanted WHERE id NOT IN (SELECT id FROM won))"""

_RARE_WRITES = """
, new_checkpoints AS (
    INSERT INTO {schema}.coordinator_checkpoints
    SELECT * FROM unnest($10::text[], $11::bigint[], $12::bytea[]) AS c(session, number, body)
    WHERE (session IN (SELECT id FROM won)) IS TRUE
    ON CONFLICT (session, number) DO UPDATE SET body = excluded.body
), old_sessions AS (
    DELETE FROM {schema}.coordinator_sessions
    WHERE id = ANY (array(SELECT id FROM locked WHERE found = expected AND head IS NULL))
), old_items AS (
    DELETE FROM {schema}.coordinator_items WHERE ctid = ANY (array(
        SELECT t.ctid FROM unnest($13::text[], $14::bigint[], $15::bigint[]) AS d(id, start, stop),
            LATERAL (SELECT ctid FROM {schema}.coordinator_items
                WHERE session = d.id AND position >= start AND position < stop OFFSET 0) t
        WHERE (d.id IN (SELECT id FROM won)) IS TRUE))
), old_checkpoints AS (
    DELETE FROM {schema}.coordinator_checkpoints WHERE ctid = ANY (array(
        SELECT t.ctid FROM unnest($16::text[], $17::bigint[], $18::bigint[]) AS d(id, start, stop),
            LATERAL (SELECT ctid FROM {schema}.coordinator_checkpoints
                WHERE session = d.id AND number >= start AND number < stop OFFSET 0) t
        WHERE (d.id IN (SELECT id FROM won)) IS TRUE))
)"""

_STALE = """
SELECT w.id FROM unnest($1::text[], $2::bigint[]) AS w(id, version)
WHERE w.version != coalesce((SELECT version FROM {schema}.coordinator_sessions WHERE id = w.id), 0)
"""

_READ = """
SELECT n, version, touched, head, positions, serials, bodies,
    (SELECT body FROM {schema}.coordinator_checkpoints WHERE session = w.id AND number = checkpoint)
FROM unnest($1::text[], $2::bigint[], $3::bigint[], $4::bigint[])
        WITH ORDINALITY AS w(id, start, stop, checkpoint, n),
    LATERAL (SELECT * FROM {schema}.coordinator_sessions WHERE id = w.id OFFSET 0) s,
    LATERAL (
        SELECT array_agg(position) AS positions, array_agg(serial) AS serials,
            array_agg(body) AS bodies
        FROM (
            SELECT *, sum(octet_length(body)) OVER (ORDER BY position
                ROWS BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING) AS earlier
            FROM {schema}.coordinator_items
            WHERE session = w.id AND position >= start AND position < stop
        ) ranged WHERE coalesce(earlier, 0) < {most}
    ) i"""

_SESSIONS = """
SELECT id, version, touched, head FROM {schema}.coordinator_sessions
WHERE id > $1 ORDER BY id LIMIT $2"""


class PostgresStore:
    """The tables go in `schema`, which a URL can also name: `...?schema=chat`.

    With `create=False`, tables that do not exist are an error.
    """

    def __init__(self, url: str, *, schema: str | None = None, create: bool = True) -> None:
        address, _, query = url.partition("?")
        options = [option for option in query.split("&") if not option.startswith("schema=")]
        self._url = f"{address}?{'&'.join(options)}".removesuffix("?")
        self._schema = schema or dict(parse_qsl(query)).get("schema", "public")
        self._create = create
        self._connection: Connection | None = None
        self._statements: dict[str, bytes] = {}

    def open(self) -> None:
        if len(self._schema.encode()) > 63 or any(sign in self._schema for sign in "%$\0"):
            raise StoreError("a schema name has at most 63 bytes, and no '%', '$' or NUL")
        self._connection = self._connection or Connection(self._url)
        exists = "SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'coordinator_format'"
        if not self._run(exists, [self._schema]):
            if not self._create:
                raise IncompatibleStore(f"the schema {self._schema} has no coordinator tables")
            self._run(_CREATE, (), name=self._schema, version=FORMAT_VERSION)
        [(version,)] = self._run("SELECT version FROM {schema}.coordinator_format", ())
        check_format(version, f"the schema {self._schema}")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def interrupt(self) -> None:
        if self._connection is not None:
            self._connection.interrupt()

    def commit(self, writes: Sequence[Write]) -> set[str]:
        heads = [(w.session_id, w.expected, w.version, w.touched, w.head) for w in writes]
        items = [(w.session_id, *row) for w in writes for row in w.items]
        columns = _columns(heads, 5) + _columns(items, 4)
        rare = ""
        if any(write.checkpoints or write.prune for write in writes):
            rare = _RARE_WRITES
            checkpoints = [(w.session_id, *row) for w in writes for row in w.checkpoints]
            for rows in (checkpoints, *doomed_ranges(writes)):
                columns += _columns(rows, 3)
        [(refused,)] = self._run(_COMMIT.replace("{rare}", rare), columns)
        return set(refused)

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        return {row[0] for row in self._run(_STALE, [list(versions), list(versions.values())])}

    def read(self, reads: Sequence[Read]) -> list[Page]:
        wanted = _columns([(r.session_id, r.start, r.stop, r.checkpoint) for r in reads], 4)
        pages = [Page() for _ in reads]
        for n, version, touched, head, *items, checkpoint in self._run(
            _READ, wanted, most=PAGE_BYTES
        ):
            rows = sorted(zip(*items, strict=True)) if items[0] else []
            pages[n - 1] = Page(version, touched, head, rows, checkpoint)
        return pages

    def sessions(self, after: str, limit: int) -> list[SessionRow]:
        return [SessionRow(*row) for row in self._run(_SESSIONS, [after, limit])]

    def _run(self, template: str, values: Sequence[Any], **literals: object) -> list[Any]:
        if self._connection is None:
            raise StoreError("the store is not open")
        if template not in self._statements:
            self._statements[template] = compose(template, self._schema, **literals)
        return self._connection.run(self._statements[template], values)


def _columns(rows: Sequence[Sequence[Any]], width: int) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)] or [[] for _ in range(width)]
