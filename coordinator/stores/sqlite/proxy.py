"""The store of a SQLite file, whose calls a child process makes.

SQLite's locks on a file belong to the process. Closing any descriptor of the file drops them all,
and a second copy of SQLite in the process does not see them. Either loses acknowledged writes, and
an application does both without knowing. So the host's process never opens the file.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from coordinator.errors import StoreError, StoreUnavailable
from coordinator.stores.protocol import Listing, Page, Read, Refusal, SessionRow, Write
from coordinator.stores.sqlite import files
from coordinator.stores.sqlite.child import Child
from coordinator.stores.upgrading import NewRow, NewSession, OldRow, Outdated, Upgrade

logger = logging.getLogger("coordinator")


class ProxyStore:
    def __init__(self, name: str, create: bool) -> None:
        self._name = self._path = name
        self._create = create
        self._child: Child | None = None
        self._file: files.FileId | None = None
        """Set while the store is open."""
        self._reservation = ExitStack()

    def open(self) -> None:
        """If this fails, the child stays for the next try or for a migration, until `close`."""
        if self._file is not None:
            self.close()
        if self._child is None:
            self._path = os.path.realpath(self._name)
        child = self._child if self._child is not None and self._child.usable else self._start()
        self._file = child.call("open", self._name, self._path, self._create)
        if self._file is None:
            raise Outdated(self._name, lambda: _migration(child))
        files.reserve_id(self._path, self._reservation)

    def close(self) -> None:
        try:
            if self._file is not None and self._child is not None and not self._child.inherited:
                self._close_file()
        finally:
            child, self._child, self._file = self._child, None, None
            if child is not None:
                child.stop()
            self._reservation.close()

    def _close_file(self) -> None:
        try:
            erased = self._running().call("close")
        except StoreError:
            try:  # the child may have died unnoticed, with deleted text in the log
                erased = self._running().call("close")
            except StoreError as error:
                logger.warning("deleted text may stay in the log of %s: %s", self._name, error)
                return
        if not erased:
            logger.warning(
                "%s still holds deleted text, because another program is using it or the disk is "
                "full. The text is erased when that ends, or else when a host next opens the file",
                self._name,
            )
            self._running().reap_later()
            self._child = None

    def interrupt(self) -> None:
        if (child := self._child) is not None:
            child.interrupt()

    def commit(self, writes: Sequence[Write]) -> dict[str, Refusal]:
        return cast("dict[str, Refusal]", self._use("commit", writes))

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        return cast("set[str]", self._use("stale", dict(versions)))

    def read(self, reads: Sequence[Read]) -> list[Page]:
        return cast("list[Page]", self._use("read", reads))

    def sessions(self, listing: Listing) -> list[SessionRow]:
        return cast("list[SessionRow]", self._use("sessions", listing))

    def sweep(self) -> bool:
        return bool(self._use("sweep"))

    def _use(self, method: str, *arguments: object) -> Any:
        return self._running().call("use", method, *arguments)

    def _running(self) -> Child:
        """The child that has the file open, which is a new one if the last has ended."""
        if self._file is None:
            raise StoreError("the store is not open")
        if self._child is not None and self._child.usable:
            return self._child
        if files.identify(self._path) != self._file:
            raise files.gone(self._name)
        try:
            child = self._start()
            try:
                child.call("take_over", self._name, self._path, self._file)
            except BaseException:
                child.stop()
                raise
        except StoreError as error:
            # After a plain error, each request of a batch would start a process of its own.
            raise StoreUnavailable(str(error)) from None
        logger.warning("the SQLite process for %s had ended, and was replaced", self._name)
        return child

    def _start(self) -> Child:
        child = self._child = Child()  # before the wait, which `interrupt` must be able to end
        child.wait_until_started()
        return child


@contextmanager
def _migration(child: Child) -> Iterator[Upgrade | None]:
    """It is bound to one child, since the transaction dies with that."""
    needed = child.call("begin_migration")
    try:
        yield _Upgrade(child) if needed else None
    except BaseException:
        with suppress(StoreError):
            child.call("undo_migration")
        raise
    child.call("commit_migration")


class _Upgrade:
    def __init__(self, child: Child) -> None:
        self._child = child

    def old_rows(self) -> Iterator[OldRow]:
        while rows := self._child.call("next_old_rows"):
            yield from rows

    def put(self, sessions: Sequence[NewSession], rows: Sequence[NewRow]) -> None:
        self._child.call("put", sessions, rows)
