"""The SQLite store."""

from coordinator.stores.sqlite.files import MEMORY
from coordinator.stores.sqlite.store import SQLiteStore

__all__ = ["MEMORY", "SQLiteStore"]
