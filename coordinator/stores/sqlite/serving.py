"""What the child process does: answer its host's calls, for as long as the host lives.

It logs and prints nothing. Whatever is worth a warning goes to the host as an answer.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from coordinator.errors import StoreError
from coordinator.stores.sqlite import wire
from coordinator.stores.sqlite.database import Log
from coordinator.stores.sqlite.direct import DirectStore
from coordinator.stores.sqlite.files import FileId
from coordinator.stores.upgrading import (
    BATCH_BYTES,
    BATCH_ROWS,
    Begin,
    NewRow,
    NewSession,
    OldRow,
    OldSession,
    Outdated,
    Upgrade,
)

_WATCH_SECONDS = 0.25
_ERASE_RETRY_SECONDS = 0.25


def serve(host: int, descriptor: int) -> NoReturn:
    """Without its host it ends at once, and leaves the file as a killed worker would. Whoever
    killed the host may already be moving the file, or starting another host on it."""
    line, calls = socket.socket(fileno=descriptor), Calls()
    line.setblocking(True)
    if sys.platform != "win32":
        threading.Thread(target=_watch, args=(host, os.getppid()), daemon=True).start()
    with suppress(OSError):
        wire.send(line, wire.encode("started"))
        while True:
            wire.send(line, _answer(calls, *wire.receive(line)))
    os._exit(0)


def _watch(host: int, parent: int) -> None:
    """A fork of the host holds a copy of the socket, so the socket may outlive the host. The
    parent is the host, unless a launcher stands between or the host has died already."""
    with suppress(ProcessLookupError):
        while os.getppid() == parent:
            with suppress(PermissionError):
                os.kill(host, 0)
            time.sleep(_WATCH_SECONDS)
    os._exit(0)


def _answer(calls: "Calls", name: str, arguments: Sequence[Any]) -> bytes:
    try:
        return wire.encode(getattr(calls, name)(*arguments))
    except StoreError as error:
        return wire.encode(error)
    except Exception as error:  # its message may quote a row
        return wire.encode(RuntimeError(f"the SQLite process raised {type(error).__name__}"))


class Calls:
    """What a host may ask."""

    _store: DirectStore
    _begin: Begin
    _upgrade: Upgrade
    _old_rows: Iterator[OldRow]

    def __init__(self) -> None:
        self._migration = ExitStack()

    def open(self, name: str, path: str, create: bool) -> FileId | None:
        """None if the file must first be migrated."""
        self._store = DirectStore(name, path, create)
        try:
            self._store.open()
        except Outdated as outdated:
            self._begin = outdated.begin
            return None
        return self._store.database.file

    def take_over(self, name: str, path: str, file: FileId) -> None:
        """From a child that died, perhaps between deleting text and erasing it from the log."""
        self._store = DirectStore(name, path, False, file)
        self._store.open()
        if self._store.database.log is Log.UNKNOWN:
            self._store.database.log = Log.HOLDS_DELETED_TEXT

    def use(self, method: str, *arguments: object) -> Any:
        return getattr(self._store, method)(*arguments)

    def close(self) -> bool:
        """False if deleted text must stay in the log for now. The process then ends by itself
        when it has erased that."""
        self._store.database.empty_log()
        if self._store.database.log is Log.HOLDS_DELETED_TEXT:
            threading.Thread(target=self._erase_and_exit, daemon=True).start()
            return False
        self._store.close()
        return True

    def _erase_and_exit(self) -> None:
        with suppress(StoreError):
            while self._store.database.log is not Log.CLEAN:
                time.sleep(_ERASE_RETRY_SECONDS)
                self._store.database.empty_log()
            self._store.close()
        os._exit(0)

    def begin_migration(self) -> bool:
        """False if there are no rows to convert."""
        upgrade = self._migration.enter_context(self._begin())
        if upgrade is not None:
            self._upgrade, self._old_rows = upgrade, upgrade.old_rows()
        return upgrade is not None

    def next_old_rows(self) -> list[OldRow]:
        rows, size = [], 0
        for row in self._old_rows:
            rows.append(row)
            size += len(row.head if isinstance(row, OldSession) else row.body)
            if size >= BATCH_BYTES or len(rows) >= BATCH_ROWS:
                break
        return rows

    def put(self, sessions: Sequence[NewSession], rows: Sequence[NewRow]) -> None:
        self._upgrade.put(sessions, rows)

    def commit_migration(self) -> None:
        self._migration.close()

    def undo_migration(self) -> None:
        undone = StoreError("the host gave up the migration")
        self._migration.__exit__(StoreError, undone, None)
