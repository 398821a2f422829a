"""The SQLite store, as users name it."""

import os
from collections.abc import Mapping, Sequence

from coordinator.stores.protocol import Listing, Page, Read, Refusal, SessionRow, Store, Write
from coordinator.stores.sqlite.direct import DirectStore
from coordinator.stores.sqlite.files import MEMORY
from coordinator.stores.sqlite.proxy import ProxyStore


class SQLiteStore:
    """A file in WAL mode with `synchronous=FULL`, which a child process opens, or `":memory:"`.

    With `create=False`, a database that does not exist is an error.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        name = os.fspath(path)
        self.in_memory = name == MEMORY
        self._store: Store = (
            DirectStore(name, name, create) if self.in_memory else ProxyStore(name, create)
        )

    def open(self) -> None:
        self._store.open()

    def close(self) -> None:
        self._store.close()

    def interrupt(self) -> None:
        self._store.interrupt()

    def commit(self, writes: Sequence[Write]) -> dict[str, Refusal]:
        return self._store.commit(writes)

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        return self._store.stale(versions)

    def read(self, reads: Sequence[Read]) -> list[Page]:
        return self._store.read(reads)

    def sessions(self, listing: Listing) -> list[SessionRow]:
        return self._store.sessions(listing)

    def sweep(self) -> bool:
        return self._store.sweep()
