"""How our stores hand over their format 1 tables. `coordinator.migrations` converts the bytes.

Format 2 has nothing to convert, so a store only renames what that format's workers rely on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import msgspec

from coordinator.errors import IncompatibleStore

BATCH_ROWS, BATCH_BYTES = 2_000, 4 * 2**20
"""How much of a database a migration moves at a time."""


class OldSession(msgspec.Struct, gc=False):
    session_id: str
    touched: float
    head: bytes


class OldItem(msgspec.Struct, gc=False):
    position: int
    serial: int
    body: bytes


class OldCheckpoint(msgspec.Struct, gc=False):
    number: int
    body: bytes


class NewSession(msgspec.Struct, gc=False):
    session_id: str
    version: int
    touched: float
    """Also its place in the order of recency."""
    log: int
    head: bytes


OldRow = OldSession | OldItem | OldCheckpoint
NewRow = tuple[int, int, bytes]
"""Log, key and value."""


class Upgrade(Protocol):
    """One transaction, which keeps every other writer out. If it ends well, the old tables are
    gone and the format is the new one. Otherwise nothing has changed."""

    def old_rows(self) -> Iterator[OldRow]:
        """Each session, followed by its items and then its checkpoints, both in order."""

    def put(self, sessions: Sequence[NewSession], rows: Sequence[NewRow]) -> None: ...


Begin = Callable[[], AbstractContextManager[Upgrade | None]]
"""Gives None if there are no rows to convert, or another worker has done it. Raises
`StoreUnavailable` while one is at it."""


class Outdated(IncompatibleStore):
    """Raised by `open`."""

    def __init__(self, where: str, begin: Begin) -> None:
        super().__init__(f"{where} has an older format; opening a host on it migrates it")
        self.where, self.begin = where, begin
