"""Keep another copy of SQLite in this process, such as Python's `sqlite3`, from harming a file.

SQLite's locks belong to the process, so two copies do not see each other's. The other would take
itself for the file's only user, and delete the log that we are writing when it closes. Linux also
has locks that belong to a descriptor, which it does see. We repeat with those the two locks by
which SQLite says that a database is in use.
"""

import os
import struct
import sys
from contextlib import ExitStack

# The offsets and lengths are part of SQLite's file format.
_IN_USE = {"": (2**30 + 2, 510), "-shm": (128, 1)}


def claim(path: str) -> ExitStack:
    """Closing the result drops all of this process's locks on the file, SQLite's included."""
    with ExitStack() as descriptors:
        if sys.platform == "linux":
            import fcntl

            for suffix, (start, length) in _IN_USE.items():
                descriptor = os.open(path + suffix, os.O_RDONLY)
                descriptors.callback(os.close, descriptor)
                lock = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, start, length, 0)
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, lock)
        return descriptors.pop_all()
