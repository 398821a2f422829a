"""A connection to a SQLite database, and the care of its log and its disk.

It uses `apsw`, which brings a current SQLite. Python's own may be older than 3.51.3, where
processes that write and checkpoint at the same moment can corrupt a database.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from typing import TypeVar

import apsw

from coordinator.errors import IncompatibleStore, StoreError, StoreUnavailable
from coordinator.stores.sqlite import files
from coordinator.stores.sqlite.files import MEMORY, FileId

T = TypeVar("T")

_LOCK_WAIT_MS = 250
_READER_WAIT_MS = 20  # short, because every worker's writes wait meanwhile
_RESERVE_BYTES = 2**20  # of the disk, left for the log of a deletion
_SETTINGS = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -32768;
    PRAGMA wal_autocheckpoint = 4096; PRAGMA journal_size_limit = 67108864;
    SELECT count(*) FROM sqlite_schema"""
_PASSING = (apsw.BusyError, apsw.LockedError, apsw.IOError, apsw.ProtocolError)


class Log(Enum):
    """Whether the write-ahead log holds text that has been deleted."""

    CLEAN = auto()
    UNKNOWN = auto()
    """It has not been emptied since we came, and a worker that was killed may have left some."""
    HOLDS_DELETED_TEXT = auto()


class Database:
    def __init__(
        self,
        name: str,
        path: str,
        initialise: Callable[[apsw.Connection], None],
        script: str,
        *,
        create: bool = False,
        file: FileId | None = None,
    ) -> None:
        """`initialise` sees the file before anything has changed it, and may refuse it. `script`
        makes the connection's temporary objects. With `file`, no other file will do."""
        self._name, self._path, self._folder = name, path, os.path.dirname(path)
        self._translated = _Translation(name)
        self._flushes = True
        with self._translated, ExitStack() as undo:
            if path != MEMORY:
                files.prepare(name, path, create)
            self._connection = apsw.Connection(
                path, apsw.SQLITE_OPEN_READWRITE, statementcachesize=32
            )
            undo.callback(self._connection.close)
            self.file = None if path == MEMORY else files.identify(path)
            if file not in (None, self.file):
                raise files.gone(name)
            self._connection.set_busy_timeout(_LOCK_WAIT_MS)
            # Or a statement is compiled again for each value of its LIMIT.
            self._connection.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)
            initialise(self._connection)
            self._connection.execute(f"{_SETTINGS}; {script}").fetchall()
            self._connection.set_commit_hook(self._translated.note_commit)
            self._log_file = None if path == MEMORY else files.identify(f"{path}-wal")
            undo.pop_all()
        self.log = Log.UNKNOWN
        with suppress(StoreError):
            self.empty_log()

    @contextmanager
    def reading(self) -> Iterator[apsw.Connection]:
        with self._translated:
            self._refuse_if_replaced()
            yield self._connection

    def write(
        self,
        work: Callable[[apsw.Connection], T],
        size: int,
        *,
        deleting: bool,
        durable: bool = True,
    ) -> T:
        """For a transaction that adds about `size` bytes.

        Even a deletion needs room in the log, and the log can only be emptied into a file that
        has room to grow. So the file stops growing a little before the disk is full.

        One that is not `durable` is flushed with the next that is. Only a crash of the machine can
        lose it before then, and every worker is on that machine.
        """
        needed = 4 * size + (0 if deleting else _RESERVE_BYTES)
        may_grow = self.room() >= needed + _RESERVE_BYTES
        if not may_grow:
            self.empty_log()
            may_grow = self.room() >= needed
        with self._translated:
            connection = self._connection
            if durable != self._flushes:
                connection.pragma("synchronous", "FULL" if durable else "NORMAL")
                self._flushes = durable
            if may_grow:
                return work(connection)
            most = connection.pragma("max_page_count")
            try:
                connection.pragma("max_page_count", 1)  # which means its present size
                return work(connection)
            finally:
                connection.pragma("max_page_count", most)

    def room(self) -> float:
        """The bytes that the disk would have left if the file grew by all that is in the log.
        Raises if a write would go nowhere."""
        if self._path == MEMORY:
            return math.inf
        with self._translated:
            self._refuse_if_replaced()
            try:
                log = os.stat(f"{self._path}-wal")
            except FileNotFoundError:
                raise files.gone(self._name) from None
            if (log.st_dev, log.st_ino) != self._log_file:
                raise files.gone(self._name)
            return files.free_bytes(self._folder) - log.st_size

    def empty_log(self) -> None:
        """Leaves `log` as it is if another connection is in the way, or the disk is full."""
        with self._translated, suppress(apsw.BusyError, apsw.FullError):
            self._connection.set_busy_timeout(_READER_WAIT_MS)
            try:
                # The first does the copying, and holds up no writer.
                self._connection.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_PASSIVE)
                self._connection.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_TRUNCATE)
            finally:
                self._connection.set_busy_timeout(_LOCK_WAIT_MS)
            self.log = Log.CLEAN

    def close(self) -> None:
        try:
            self.empty_log()
        finally:
            self._connection.close()

    def _refuse_if_replaced(self) -> None:
        if self._path != MEMORY and files.identify(self._path) != self.file:
            raise files.gone(self._name)


class _Translation:
    """Turns the errors in its block into a store's. A generator would slow every commit."""

    def __init__(self, name: str) -> None:
        self._name, self._committing = name, False

    def note_commit(self) -> bool:
        self._committing = True
        return False  # True would undo the transaction

    def __enter__(self) -> None:
        self._committing = False

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, apsw.Error):
            # Once a commit has begun, any error leaves it in doubt but that of a full disk: the
            # frame that marks a commit is the last to be written.
            in_doubt = self._committing and not isinstance(error, apsw.FullError)
            if in_doubt or isinstance(error, _PASSING):
                raise StoreUnavailable(f"{self._name}: {error}") from None
            if isinstance(error, apsw.NotADBError):
                raise IncompatibleStore(f"{self._name} is not a coordinator database") from None
            raise StoreError(f"{self._name}: {error}") from None
        if isinstance(error, OSError):
            raise StoreError(f"cannot open {self._name}: {error.strerror}") from None


@contextmanager
def transaction(connection: apsw.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    try:
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")
