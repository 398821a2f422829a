"""A connection to PostgreSQL, on which each call is one transaction and one round trip.

Every transaction sets what it relies on. The server's and the role's defaults may be anything, and
a transaction-mode pooler would not keep a session's settings.
"""

import os
import selectors
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, unquote

from coordinator.errors import MissingExtra, StoreError, StoreUnavailable

try:
    import psycopg
    from psycopg import pq, sql
    from psycopg.adapt import PyFormat, Transformer
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise MissingExtra("postgres") from error

_BEGIN = b"BEGIN ISOLATION LEVEL READ COMMITTED"
# The lock timeout ends the wait of a backend whose client has given up.
_SETTINGS = b"""
SELECT pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true),
    pg_catalog.set_config('statement_timeout', '0', true),
    pg_catalog.set_config('lock_timeout', '250ms', true),
    CASE WHEN pg_catalog.current_setting('transaction_timeout', true) IS NOT NULL
        THEN pg_catalog.set_config('transaction_timeout', '0', true) END,
    CASE WHEN pg_catalog.current_setting('synchronous_commit') OPERATOR(pg_catalog.=) 'off'
        THEN pg_catalog.set_config('synchronous_commit', 'on', true) END"""
# So that a worker that is frozen, or whose machine has gone, loses its locks in the end.
_IDLE_LIMIT = b"SET LOCAL idle_in_transaction_session_timeout = '5min'"

# SQLSTATE classes: connection, rollback, operator intervention; too many connections, lock timeout,
# and a server that was demoted to read-only.
_PASSING = ("08", "40", "57", "53300", "55P03", "25006")
_REFUSED_LOGIN = ("authentication failed", "does not exist", "no password supplied", "pg_hba.conf")
_DISK_FULL = "53100"
_HOW_TO_GET_ROOM = (
    "; even a deletion needs a little room, so stop the writers and free or add some on the "
    "server's disk, then delete or expire sessions and run VACUUM"
)
_BAD_URL = "the PostgreSQL URL is not valid; percent-encode any '@', '/', '?' or '%' in a password"

Transaction = psycopg.Connection[Any]

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Connection:
    """Connects when it is first used, and again after a fault."""

    def __init__(self, url: str, on_sent: Callable[[], None]) -> None:
        self._on_sent = on_sent
        self._options: dict[str, Any] = {"connect_timeout": 5, **_parse(url)}
        self._options["client_encoding"] = "UTF8"
        self._connection: psycopg.Connection[Any] | None = None

    def run(
        self,
        statement: bytes,
        types: Sequence[int] = (),
        values: Sequence[Any] = (),
        *,
        locks: bool = False,
    ) -> list[Any]:
        """The statement's rows. Values and rows travel in binary, which no setting changes.

        Large values are sent ahead of the COMMIT, and a worker may freeze in between. So a query
        that `locks` is declared as a cursor, and starts only with a FETCH sent beside the COMMIT.
        """
        with self._translated():
            if self._connection is None:
                self._connection = psycopg.connect(**self._options, autocommit=True)
                self._connection.pgconn.enter_pipeline_mode()
            wire, adapter = self._connection.pgconn, Transformer(self._connection)
            adapter.set_dumper_types(types, pq.Format.BINARY)
            dumped = adapter.dump_sequence(values, [PyFormat.BINARY] * len(values))
            if locks:
                statement = b"DECLARE work NO SCROLL CURSOR FOR " + statement
            wire.send_query_params(_BEGIN, None)
            wire.send_query_params(_SETTINGS, None)
            wire.send_query_params(statement, dumped, types, adapter.formats, pq.Format.BINARY)
            if locks:
                wire.send_query_params(b"FETCH ALL FROM work", None, result_format=pq.Format.BINARY)
        with self._translated(in_doubt=True):
            wire.send_query_params(b"COMMIT", None)
            *earlier, last = _exchange(wire, self._on_sent)
            if last.status != pq.ExecStatus.FATAL_ERROR:
                adapter.set_pgresult(earlier[-1])
                return adapter.load_rows(0, earlier[-1].ntuples, tuple)
        # Only a plain error of a statement before the COMMIT shows that nothing was committed. A
        # FATAL or a PANIC can come at any moment, even once the commit is on disk.
        before_commit = len(earlier) < (4 if locks else 3)
        severity = last.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED)
        with self._translated(in_doubt=not (before_commit and severity == b"ERROR")):
            if last.error_field(pq.DiagnosticField.SQLSTATE) is None:
                raise psycopg.OperationalError(last.get_error_message())
            raise psycopg.errors.error_from_result(last)

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """For work of many statements, which holds its locks in between."""
        self.close()
        with self._translated(), closing(self):
            self._connection = db = psycopg.connect(
                **self._options, autocommit=True, prepare_threshold=None
            )
            db.execute(b";".join([_BEGIN, _SETTINGS, _IDLE_LIMIT]))
            yield db
            with self._translated(in_doubt=True):
                db.execute(b"COMMIT")

    def close(self) -> None:
        if self._connection is not None:
            connection, self._connection = self._connection, None
            connection.close()

    def interrupt(self) -> None:
        if (connection := self._connection) is not None:
            with (
                suppress(OSError, psycopg.Error),
                socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _translated(self, *, in_doubt: bool = False) -> Iterator[None]:
        """`in_doubt` says that the transaction may be committed in spite of an error."""
        try:
            yield
        except psycopg.Error as error:
            # The detail of a server's message can quote rows, so only its first line is used.
            message = error.diag.message_primary or str(error).partition("\n")[0]
            if password := self._options.get("password"):
                message = message.replace(password, "***").replace(unquote(password), "***")
            if error.sqlstate == _DISK_FULL:
                message += _HOW_TO_GET_ROOM
            if error.sqlstate:
                passing = error.sqlstate.startswith(_PASSING)
            else:
                refused = any(sign in str(error) for sign in _REFUSED_LOGIN)
                passing = isinstance(error, psycopg.OperationalError) and not refused
            self.close()  # which also ends the failed transaction
            kind = StoreUnavailable if passing or in_doubt else StoreError
            raise kind(f"PostgreSQL: {message}") from None
        except BaseException:
            self.close()  # or the next call would read this one's results
            raise


def compose(template: str, schema: str) -> bytes:
    """`{schema}` becomes the schema as an identifier, and `{name}` as a string."""
    return sql.SQL(template).format(schema=sql.Identifier(schema), name=schema).as_bytes()


def oids(names: str) -> list[int]:
    return [psycopg.postgres.types.get_oid(name) for name in names.split()]


def _exchange(wire: pq.abc.PGconn, on_sent: Callable[[], None]) -> list[pq.abc.PGresult]:
    """Send what is queued and gather its results, up to the first error. psycopg's own pipeline
    sends each statement by itself, so a worker that froze before its COMMIT would keep its
    locks."""
    results: list[pq.abc.PGresult] = []
    wire.pipeline_sync()
    with _Selector() as selector:
        selector.register(wire.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
        while wire.flush():
            selector.select()
            wire.consume_input()
        selector.modify(wire.socket, selectors.EVENT_READ)
        on_sent()
        while True:
            while wire.is_busy():
                selector.select()
                wire.consume_input()
            if (result := wire.get_result()) is None:
                continue
            if result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results
            results.append(result)
            if result.status == pq.ExecStatus.FATAL_ERROR:
                return results


def _parse(url: str) -> dict[str, Any]:
    try:
        options = conninfo_to_dict(url)
    except psycopg.Error:
        raise StoreError(_what_is_wrong(url)) from None  # the parser's message quotes the URL
    if "@" in str(options.get("host", ""))[1:] + str(options.get("dbname", "")):
        raise StoreError(_BAD_URL)  # a piece of the password would be shown as an address
    return options


def _what_is_wrong(url: str) -> str:
    query = url.partition("?")[2]
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    for name, _ in parse_qsl(query):
        if name == "ssl":
            return "PostgreSQL has no URL option 'ssl'; write sslmode=require or verify-full"
        # With either of these, the name may be a piece of a password.
        if name not in known and "@" not in query and "password" not in query:
            return f"PostgreSQL has no URL option {name!r}"
    return _BAD_URL
