"""What this process and its SQLite children use together. It is read from Linux's `/proc`."""

import os
from contextlib import suppress
from pathlib import Path

_PROCESSES = Path("/proc")


def sqlite_children(parent: int | None = None) -> list[int]:
    """The process ids of those that live, of this process unless another is given."""
    parent, found = parent or os.getpid(), []
    for process in _PROCESSES.glob("[0-9]*"):
        with suppress(OSError):  # it has ended
            _state, its_parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if int(its_parent) == parent and b"child_main" in (process / "cmdline").read_bytes():
                found.append(int(process.name))
    return found


def resident_bytes() -> int:
    """Pages that the processes share, such as the interpreter's code, count once for each."""
    pages = 0
    for process in _folders():
        with suppress(OSError):
            pages += int((process / "statm").read_text().split()[1])
    return pages and pages * os.sysconf("SC_PAGE_SIZE")


def descriptors() -> int:
    count = 0
    for process in _folders():
        with suppress(OSError):
            count += len(os.listdir(process / "fd"))
    return count


def _folders() -> list[Path]:
    return [_PROCESSES / str(pid) for pid in (os.getpid(), *sqlite_children())]
