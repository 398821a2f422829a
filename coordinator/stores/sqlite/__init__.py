"""The SQLite store."""

from coordinator.stores.sqlite.database import MEMORY
from coordinator.stores.sqlite.store import SQLiteStore

__all__ = ["MEMORY", "SQLiteStore"]
