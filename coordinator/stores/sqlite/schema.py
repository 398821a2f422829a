"""The SQLite store's tables, and how it knows a file for its own."""

import os
from functools import partial

import apsw

from coordinator.errors import IncompatibleStore
from coordinator.stores.protocol import FORMAT_VERSION, check_format
from coordinator.stores.sqlite import upgrading
from coordinator.stores.sqlite.database import transaction
from coordinator.stores.upgrading import Outdated

APPLICATION_ID = int.from_bytes(b"CoCo")

# `minus_active` is negated so that the order of recency ascends in both of its columns, and one
# comparison resumes it. `doomed` holds half-open ranges of slots' names, and `ended` keeps
# the end of each range that was a whole log. The head's column is named for the format, so that a
# worker of an older one can neither read nor write it.
TABLES = """
    CREATE TABLE heads (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, version INTEGER NOT NULL,
        touched REAL NOT NULL, minus_active REAL NOT NULL, log INTEGER NOT NULL,
        head_v3 BLOB NOT NULL
    );
    CREATE INDEX heads_by_recency ON heads (minus_active, id);
    CREATE TABLE log_slots (
        slot INTEGER PRIMARY KEY, name BLOB NOT NULL, used INTEGER NOT NULL, body BLOB NOT NULL
    );
    CREATE INDEX log_slots_by_name ON log_slots (name);
    CREATE TABLE doomed (number INTEGER PRIMARY KEY, start BLOB NOT NULL, stop BLOB NOT NULL);
    CREATE INDEX doomed_by_stop ON doomed (stop);
    CREATE TABLE ended (stop BLOB PRIMARY KEY, swept INTEGER NOT NULL) WITHOUT ROWID"""


def initialise(name: str, create: bool, db: apsw.Connection) -> None:
    if not _is_empty(name, db):
        return
    if not create:
        raise IncompatibleStore(f"{name} is not a coordinator database")
    if db.filename:
        os.chmod(db.filename, 0o600)
    with transaction(db):
        if _is_empty(name, db):
            db.execute(TABLES)
            db.pragma("application_id", APPLICATION_ID)
            db.pragma("user_version", FORMAT_VERSION)


def _is_empty(name: str, db: apsw.Connection) -> bool:
    """Raises unless the database is empty or one that this release can use."""
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)"
        " FROM pragma_application_id, pragma_user_version"
    ).get
    if application == APPLICATION_ID:
        if version in (1, 2):
            raise Outdated(name, partial(upgrading.begin, name, db.filename, TABLES))
        check_format(version, name)
        return False
    # SQLite takes a file of one byte for an empty database.
    if application or version or tables or (db.filename and os.stat(db.filename).st_size == 1):
        raise IncompatibleStore(f"{name} is not a coordinator database")
    return True
