"""The store on a SQLite connection in this process: a host's for `":memory:"`, or else a child's.

A usual call is one statement, which returns at most one row.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from coordinator.errors import StoreError
from coordinator.stores.protocol import Listing, Page, Read, Refusal, SessionRow, Write, size_of
from coordinator.stores.sqlite import reading, schema, writing
from coordinator.stores.sqlite.database import Database, Log
from coordinator.stores.sqlite.files import FileId

_SWEEP_SLOTS = 1_000
_LOG_BYTES_PER_SLOT = 16_384  # its page, two pages of the index, and some to spare
_BYTES_PER_ROW = 100  # beside its value


class DirectStore:
    """`name` is how the user wrote `path`. With `file`, no other file will do."""

    def __init__(self, name: str, path: str, create: bool, file: FileId | None = None) -> None:
        self._name, self._path, self._create, self._file = name, path, create, file
        self._database: Database | None = None

    def open(self) -> None:
        name, path, create = self._name, self._path, self._create
        initialise = partial(schema.initialise, name, create)
        self._database = Database(
            name, path, initialise, writing.PROCEDURES, create=create, file=self._file
        )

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
            self.database.log = Log.HOLDS_DELETED_TEXT
        durable = any(write.durable for write in writes)
        with self.database.writing(size, deleting=deleting, durable=durable) as db:
            return writing.commit(db, writes)

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        with self.database.reading() as db:
            return writing.stale(db, versions)

    def read(self, reads: Sequence[Read]) -> list[Page]:
        with self.database.reading() as db:
            return reading.read(db, reads)

    def sessions(self, listing: Listing) -> list[SessionRow]:
        with self.database.reading() as db:
            return reading.sessions(db, listing)

    def sweep(self) -> bool:
        with self.database.reading() as db:
            remain = writing.any_doomed(db)
        if remain:
            fit = min(_SWEEP_SLOTS, max(16, self.database.room() / _LOG_BYTES_PER_SLOT))
            self.database.log = Log.HOLDS_DELETED_TEXT
            with self.database.writing(0, deleting=True) as db:
                writing.sweep(db, int(fit))
                remain = writing.any_doomed(db)
        if not remain and self.database.log is not Log.CLEAN:
            self.database.empty_log()
        return remain

    @property
    def database(self) -> Database:
        if self._database is None:
            raise StoreError("the store is not open")
        return self._database
