"""Find a database file, and tell whether it is still the same one."""

import os
import sys
from contextlib import ExitStack, suppress

from coordinator.errors import StoreError

MEMORY = ":memory:"

FileId = tuple[int, int]
"""Device and inode."""


def prepare(name: str, path: str, create: bool) -> None:
    """`name` is how the user wrote `path`."""
    folder = os.path.dirname(path)
    if os.path.isdir(path):
        raise StoreError(f"{name!r} is a folder, not a database file")
    if not os.path.isdir(folder):
        raise StoreError(f"cannot open {name}: the folder {folder} does not exist")
    if create:
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    elif not os.path.exists(path):
        raise StoreError(f"{name} does not exist")


def identify(path: str) -> FileId | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


def reserve_id(path: str, until: ExitStack) -> None:
    """Linux gives a deleted file's inode to the next new file, unless a descriptor refers to it.
    An `O_PATH` descriptor does so without opening the file, and closing it drops nobody's locks."""
    if hasattr(os, "O_PATH"):
        with suppress(FileNotFoundError):
            until.callback(os.close, os.open(path, os.O_PATH))


def free_bytes(folder: str) -> int:
    if sys.platform == "win32":
        import shutil  # only here, since it loads every compressor and the child must start fast

        return shutil.disk_usage(folder).free
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize


def gone(name: str) -> StoreError:
    return StoreError(f"{name} or its log was deleted or replaced while it was open")
