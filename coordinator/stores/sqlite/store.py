"""The SQLite store.

Every statement and row gives up the GIL, and a busy event loop can take 5 ms to hand it back. So
a usual call here is one statement, which returns at most one row.
"""

import os
from collections.abc import Mapping, Sequence
from functools import partial

from coordinator.errors import StoreError
from coordinator.stores.protocol import Listing, Page, Read, Refusal, SessionRow, Write, size_of
from coordinator.stores.sqlite import reading, schema, writing
from coordinator.stores.sqlite.database import Database

_SWEEP_SLOTS = 1_000
_LOG_BYTES_PER_SLOT = 16_384  # its page, two pages of the index, and some to spare
_BYTES_PER_ROW = 100  # beside its value


class SQLiteStore:
    """A file in WAL mode with `synchronous=FULL`, or `":memory:"`.

    With `create=False`, a database that does not exist is an error.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self._path = os.fspath(path)
        self._create = create
        self._database: Database | None = None

    def open(self) -> None:
        initialise = partial(schema.initialise, self._path, self._create)
        self._database = Database(self._path, self._create, initialise, writing.PROCEDURES)

    def close(self) -> None:
        if self._database is not None:
            database, self._database = self._database, None
            database.close()

    def interrupt(self) -> None:
        """Nothing to do: SQLite bounds its own waits."""

    def commit(self, writes: Sequence[Write]) -> dict[str, Refusal]:
        size = sum(size_of(write) + _BYTES_PER_ROW * len(write.rows) for write in writes)
        deleting = all(write.doomed or write.head is None for write in writes)
        if any(w.expected and (w.head is None or w.metadata is not None) for w in writes):
            self._db.log_holds_deleted_text = True
        with self._db.writing(size, deleting=deleting) as db:
            return writing.commit(db, writes)

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        with self._db.reading() as db:
            return writing.stale(db, versions)

    def read(self, reads: Sequence[Read]) -> list[Page]:
        with self._db.reading() as db:
            return reading.read(db, reads)

    def sessions(self, listing: Listing) -> list[SessionRow]:
        with self._db.reading() as db:
            return reading.sessions(db, listing)

    def sweep(self) -> bool:
        with self._db.reading() as db:
            remain = writing.any_doomed(db)
        if remain:
            fit = min(_SWEEP_SLOTS, max(16, self._db.room() / _LOG_BYTES_PER_SLOT))
            self._db.log_holds_deleted_text = True
            with self._db.writing(0, deleting=True) as db:
                writing.sweep(db, int(fit))
                remain = writing.any_doomed(db)
        if not remain:
            self._db.erase_log()
        return remain

    @property
    def _db(self) -> Database:
        if self._database is None:
            raise StoreError("the store is not open")
        return self._database
