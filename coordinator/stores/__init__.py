"""Where sessions are kept. A store holds bytes and checks versions; it knows no session logic."""

import os
import re

from coordinator.errors import InvalidInput
from coordinator.stores.protocol import Listing, Page, Read, Refusal, Row, SessionRow, Store, Write
from coordinator.stores.sqlite import SQLiteStore

__all__ = [
    "Listing",
    "Page",
    "Read",
    "Refusal",
    "Row",
    "SQLiteStore",
    "SessionRow",
    "Store",
    "Write",
    "store_for",
]


def store_for(target: str | os.PathLike[str] | Store, *, create: bool = True) -> Store:
    """The store that a SQLite path, `":memory:"` or a `postgresql://` URL names."""
    if isinstance(target, Store):
        return target
    if not isinstance(target, str | os.PathLike) or not os.fspath(target):
        raise InvalidInput("the store must be a path, ':memory:', a postgresql:// URL or a Store")
    if isinstance(target, str) and (url := re.match(r"([\w+]+)://", target)):
        if url[1] not in ("postgresql", "postgres"):
            raise InvalidInput(f"unknown store {url[0]}; use a SQLite path or a postgresql:// URL")
        from coordinator.stores.postgres import PostgresStore

        return PostgresStore(target, create=create)
    if re.search(r"://|postgres(ql)?:/|password\s*=", os.fspath(target)):
        # Taken for a path, it would put a password in a file name or an error.
        raise InvalidInput("a PostgreSQL address must be a string that starts with postgresql://")
    return SQLiteStore(target, create=create)
