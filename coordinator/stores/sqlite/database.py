"""A connection to a SQLite file, and the care of that file: its log, its locks and forks.

It uses `apsw`, which brings a current SQLite. Python's own may be older than 3.51.3, where
processes that write and checkpoint at the same moment can corrupt a database.
"""

import ctypes
import logging
import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import apsw

from coordinator.errors import IncompatibleStore, StoreError, StoreUnavailable
from coordinator.stores.sqlite.claims import claim

MEMORY = ":memory:"

_LOCK_WAIT_MS = 250
_READER_WAIT_MS = 20  # short, because every worker's writes wait meanwhile
_ERASE_RETRY_SECONDS = 0.25
_RESERVE_BYTES = 2**20  # of the disk, left for the log of a deletion
_SETTINGS = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -32768;
    PRAGMA wal_autocheckpoint = 4096; PRAGMA journal_size_limit = 67108864;
    SELECT count(*) FROM sqlite_schema"""
_PASSING = (apsw.BusyError, apsw.LockedError, apsw.IOError, apsw.ProtocolError)

logger = logging.getLogger("coordinator")

FileId = tuple[int, int]

_opening = threading.Lock()  # held to open or close a database, and across a fork
_open: set["Database"] = set()
_claims: dict[FileId, ExitStack] = {}  # one for each file, however many connections it has


class Database:
    def __init__(
        self, path: str, create: bool, initialise: Callable[[apsw.Connection], None], script: str
    ) -> None:
        """`initialise` sees the file before anything has changed it, and may refuse it. `script`
        makes the connection's temporary objects."""
        self._name = path
        self._busy = threading.Lock()
        self._file: FileId | None = None
        self._log: FileId | None = None
        self.log_holds_deleted_text = False
        with _opening, self._translated(), ExitStack() as undo:
            self._path = path if path == MEMORY else _prepare_file(path, create)
            self._connection = apsw.Connection(self._path, statementcachesize=32)
            undo.callback(self._connection.close)
            self._connection.set_busy_timeout(_LOCK_WAIT_MS)
            # Or a statement is compiled again for each value of its LIMIT.
            self._connection.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)
            initialise(self._connection)
            self._connection.execute(f"{_SETTINGS}; {script}").fetchall()
            if path != MEMORY:
                self._file, self._log = _identify(self._path), _identify(f"{self._path}-wal")
                if self._file is not None and self._file not in _claims:
                    _claims[self._file] = claim(self._path)
            _open.add(self)
            undo.pop_all()
        with suppress(StoreError):
            self._empty_log()  # a worker that was killed may have left deleted text in it

    @contextmanager
    def reading(self) -> Iterator[apsw.Connection]:
        with self._using() as connection:
            if self._has_moved():
                raise self._gone()
            yield connection

    @contextmanager
    def writing(self, size: int, *, deleting: bool) -> Iterator[apsw.Connection]:
        """For a transaction that adds about `size` bytes.

        Even a deletion needs room in the log, and the log can only be emptied into a file that
        has room to grow. So the file stops growing a little before the disk is full.
        """
        needed = 4 * size + (0 if deleting else _RESERVE_BYTES)
        if self.room() < needed + _RESERVE_BYTES:
            self._empty_log()
            if self.room() < needed:
                with self._using() as connection:
                    most = connection.pragma("max_page_count")
                    connection.pragma("max_page_count", 1)  # which means its present size
                    try:
                        yield connection
                    finally:
                        connection.pragma("max_page_count", most)
                return
        with self._using() as connection:
            yield connection

    def room(self) -> float:
        """The bytes that the disk would have left if the file grew by all that is in the log.
        Raises if a write would go nowhere."""
        if self._path == MEMORY:
            return math.inf
        with self.reading():
            try:
                log = os.stat(f"{self._path}-wal")
            except FileNotFoundError:
                raise self._gone() from None
            if (log.st_dev, log.st_ino) != self._log:
                raise self._gone()
            return shutil.disk_usage(os.path.dirname(self._path)).free - log.st_size

    def erase_log(self) -> bool:
        """Rid the log of deleted text. False if another connection is in the way."""
        if self.log_holds_deleted_text and self._empty_log():
            self.log_holds_deleted_text = False
        return not self.log_holds_deleted_text

    def close(self) -> None:
        with ExitStack() as finish:
            finish.callback(self._disconnect)
            if not self._empty_log() and self.log_holds_deleted_text:
                logger.warning(
                    "%s still holds deleted text, because another program is using it or the "
                    "disk is full. The text is erased when that ends, or else when a host next "
                    "opens the file",
                    self._name,
                )
                threading.Thread(target=self._erase_later, name="erase", daemon=True).start()
                finish.pop_all()

    def _erase_later(self) -> None:
        with suppress(StoreError):
            while not self.erase_log():
                time.sleep(_ERASE_RETRY_SECONDS)
        self._disconnect()

    def _empty_log(self) -> bool:
        with self._using() as connection:
            connection.set_busy_timeout(_READER_WAIT_MS)
            try:
                # The first does the copying, and holds up no writer.
                connection.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_PASSIVE)
                connection.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_TRUNCATE)
            except (apsw.BusyError, apsw.FullError):
                return False
            finally:
                connection.set_busy_timeout(_LOCK_WAIT_MS)
        return True

    def _disconnect(self) -> None:
        with _opening, self._busy:
            _open.discard(self)
            if self._file in _claims and all(other._file != self._file for other in _open):
                _claims.pop(self._file).close()  # first, or SQLite would leave its log behind
            self._connection.close()

    def _has_moved(self) -> bool:
        """Asks SQLite, because `os.stat` gives up the GIL."""
        moved = ctypes.c_int()
        self._connection.file_control("main", apsw.SQLITE_FCNTL_HAS_MOVED, ctypes.addressof(moved))
        return bool(moved.value)

    def _gone(self) -> StoreError:
        return StoreError(f"{self._name} or its log was deleted or replaced while it was open")

    @contextmanager
    def _using(self) -> Iterator[apsw.Connection]:
        with self._busy, self._translated():
            yield self._connection

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except apsw.NotADBError:
            raise IncompatibleStore(f"{self._name} is not a coordinator database") from None
        except apsw.Error as error:
            kind = StoreUnavailable if isinstance(error, _PASSING) else StoreError
            raise kind(f"{self._name}: {error}") from None
        except OSError as error:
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


def _prepare_file(name: str, create: bool) -> str:
    path = Path(os.path.realpath(name))
    if path.is_dir():
        raise StoreError(f"{name!r} is a folder, not a database file")
    if not path.parent.is_dir():
        raise StoreError(f"cannot open {name}: the folder {path.parent} does not exist")
    if create:
        with suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
    elif not path.exists():
        raise StoreError(f"{name} does not exist")
    return str(path)


def _identify(path: str) -> FileId | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino


def _pause_for_fork() -> None:
    _opening.acquire()
    for database in _open:
        database._busy.acquire()


def _resume() -> None:
    for database in _open:
        database._busy.release()
    _opening.release()


def _disown() -> None:
    """A child inherits SQLite's record of its locks, but not the locks. Left in place, that record
    would keep the child's own connections from taking them."""
    inherited = list(_open)
    _resume()
    for database in inherited:
        database._connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        database._disconnect()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_for_fork, after_in_parent=_resume, after_in_child=_disown)
