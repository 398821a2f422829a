"""Grow SQLite's write-ahead log in strides.

A sync that must record a new file size takes twice as long, and a log starts empty. SQLite reads
a log only up to its last valid frame, so zeros past the end mean nothing until it overwrites them.
"""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path

PAGES = 4_096
"""Past this many, SQLite copies the log into the database and reuses it from the start."""

_PAGE_BYTES = 4_096
_FULL_BYTES = PAGES * _PAGE_BYTES
_COMMITS_PER_STRIDE = 16
_STRIDE = bytes(_COMMITS_PER_STRIDE * 4 * _PAGE_BYTES)  # a small commit writes about four pages


class WriteAheadLog:
    def __init__(self, database: Path) -> None:
        self._path = Path(f"{os.path.realpath(database)}-wal")
        self._commits = count()

    def make_room(self) -> None:
        """Call once for each commit, with the write lock held."""
        if next(self._commits) % _COMMITS_PER_STRIDE:
            return
        with suppress(OSError):  # a full disk is for the commit to report
            if self._path.stat().st_size < _FULL_BYTES:
                with self._path.open("ab") as log:
                    log.write(_STRIDE)
