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
        size, deleting, durable = 0, True, False
        for write in writes:
            size += size_of(write) + _BYTES_PER_ROW * len(write.rows)
            deleting = deleting and bool(write.doomed or write.head is None)
            durable = durable or write.durable
            if write.expected and (write.head is None or write.metadata is not None):
                self.database.log = Log.HOLDS_DELETED_TEXT
        commit = partial(writing.commit, writes=writes)
        return self.database.write(commit, size, deleting=deleting, durable=durable)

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
            remain = self.database.write(lambda db: writing.sweep(db, int(fit)), 0, deleting=True)
        if not remain and self.database.log is not Log.CLEAN:
            self.database.empty_log()
        return remain

    @property
    def database(self) -> Database:
        if self._database is None:
            raise StoreError("the store is not open")
        return self._database
