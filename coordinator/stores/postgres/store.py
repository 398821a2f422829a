"""The PostgreSQL store. Every call is one statement, and one round trip."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any
from urllib.parse import parse_qsl

from coordinator.errors import IncompatibleStore, StoreError
from coordinator.stores.postgres import schema as tables
from coordinator.stores.postgres import upgrading
from coordinator.stores.postgres.connection import Connection, compose, oids
from coordinator.stores.protocol import (
    Listing,
    Page,
    Read,
    Refusal,
    Row,
    SessionRow,
    Write,
    check_format,
    doomed_ranges,
)
from coordinator.stores.upgrading import Outdated

Statement = tuple[str, Sequence[int]]
"""SQL, and the types of its parameters."""


def _call(function: str, types: str) -> Statement:
    parameters = ", ".join(f"${n + 1}" for n in range(len(types.split())))
    return f"SELECT * FROM {{schema}}.coordinator_{function}_v3({parameters})", oids(types)


_EXISTS: Statement = (
    "SELECT FROM pg_tables WHERE schemaname = {name} AND tablename = 'coordinator_format'",
    (),
)
_FORMAT: Statement = ("SELECT version FROM {schema}.coordinator_format", ())
_STALE: Statement = (
    """SELECT w.id FROM unnest($1, $2) AS w(id, version) WHERE w.version !=
        coalesce((SELECT version FROM {schema}.coordinator_heads WHERE id = w.id), 0)""",
    oids("bytea[] int8[]"),
)
_COMMIT = _call(
    "commit",
    "bytea[] int8[] int8[] float8[] float8[] int8[] int8[] bytea[]"
    " int4[] int8[] int8[] bytea[]"
    " int4[] int8[] int8[]",
)
_READ = _call("read", "bytea[] bool[] int4[] int8[] int8[]")
_LIST = _call("list", "bytea bytea int8 bool float8")
# A sweep that a crash undoes is done again, so the writes behind it need not wait for its flush.
_SWEEP: Statement = (
    "SELECT {schema}.coordinator_sweep_v3(), set_config('synchronous_commit', 'off', true)",
    (),
)
_REFUSALS = {
    tables.CONFLICT: Refusal.CONFLICT,
    tables.LOCKED: Refusal.LOCKED,
    tables.REPEATED: Refusal.REPEATED,
}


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
        self._composed: dict[str, bytes] = {}
        self.on_sent: Callable[[], None] = lambda: None

    def open(self) -> None:
        if len(self._schema.encode()) > 63 or any(sign in self._schema for sign in "%$\0"):
            raise StoreError("a schema name has at most 63 bytes, and no '%', '$' or NUL")
        self._connection = self._connection or Connection(self._url, lambda: self.on_sent())
        if not self._run(_EXISTS):
            if not self._create:
                raise IncompatibleStore(f"the schema {self._schema} has no coordinator tables")
            self._run((tables.CREATE, ()))
        [(version,)] = self._run(_FORMAT)
        where = f"the schema {self._schema}"
        if version in (1, 2):
            raise Outdated(where, partial(upgrading.begin, self._connection, self._schema))
        check_format(version, where)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def interrupt(self) -> None:
        if self._connection is not None:
            self._connection.interrupt()

    def commit(self, writes: Sequence[Write]) -> dict[str, Refusal]:
        """Every write is flushed: workers outlive a crash of the server, and a version that it had
        lost could be used again for another write."""
        if not writes:
            return {}
        heads: list[tuple[Any, ...]] = []
        rows: list[tuple[Any, ...]] = []
        ranges: list[tuple[Any, ...]] = []
        for n, w in enumerate(writes, 1):
            note = None if w.metadata is None else 0
            if w.head is not None:
                rows += [(n, w.log, key, value) for key, value in w.rows]
                if w.doomed:
                    ranges += [(n, start, stop) for start, stop in doomed_ranges(w)]
                if w.metadata:
                    note = 1 + secrets.randbits(62)
                    rows.append((n, tables.METADATA_LOG, note, w.metadata))
            session = w.session_id.encode()
            heads.append((session, w.expected, w.version, w.touched, w.active, w.log, note, w.head))
        columns = _columns(heads, 8) + _columns(rows, 4) + _columns(ranges, 3)
        [(outcomes,)] = self._run(_COMMIT, columns, locks=True)
        return {
            write.session_id: _REFUSALS[outcome]
            for write, outcome in zip(writes, outcomes, strict=True)
            if outcome != tables.WON
        }

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        columns = [[session_id.encode() for session_id in versions], list(versions.values())]
        return {session.decode() for (session,) in self._run(_STALE, columns)}

    def read(self, reads: Sequence[Read]) -> list[Page]:
        columns = [
            [read.session_id.encode() for read in reads],
            [read.metadata for read in reads],
            list(accumulate(len(read.ranges) for read in reads)),
            *_columns([keys for read in reads for keys in read.ranges], 2),
        ]
        pages: list[Page] = []
        rows: list[Row] = []
        for key, body, version, touched, metadata in self._run(_READ, columns):
            if version is None:
                rows.append((key, body))
                pages[-1].rows = rows
            else:
                rows = []
                pages.append(
                    Page() if body is None else Page(version, touched, key, body, (), metadata)
                )
        return pages

    def sessions(self, listing: Listing) -> list[SessionRow]:
        ids = listing.prefix.encode(), listing.after.encode()
        rows = self._run(_LIST, [*ids, listing.limit, listing.recent_first, listing.before])
        return [SessionRow(session.decode(), *rest) for session, *rest in rows]

    def sweep(self) -> bool:
        [(remain, _)] = self._run(_SWEEP)
        return bool(remain)

    def _run(
        self, statement: Statement, values: Sequence[Any] = (), *, locks: bool = False
    ) -> list[Any]:
        if self._connection is None:
            raise StoreError("the store is not open")
        template, types = statement
        if template not in self._composed:
            self._composed[template] = compose(template, self._schema)
        return self._connection.run(self._composed[template], types, values, locks=locks)


def _columns(rows: Sequence[Sequence[Any]], width: int) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)] or [[] for _ in range(width)]
