"""Ways to look at a database, and to meddle with it, from outside its host."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import anyio
import apsw
import psycopg
import pytest

from coordinator.stores import store_for


@contextmanager
def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def on_small_disk(script, folder, *arguments):
    """Run the script with 8 MiB mounted on the folder, which is its first argument. It does not
    run as root, so it may start PostgreSQL."""
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"']
    mount += [folder, "unshare", "--map-user=1", "--map-group=1"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("cannot mount a small file system of the test's own")
    command = [sys.executable, "-c", script, folder, *map(str, arguments)]
    assert subprocess.run([*mount, *command], cwd=Path(__file__).parents[2]).returncode == 0


def opened(db):
    store = store_for(db)
    store.open()
    return closing(store)


def is_postgres(db):
    return "://" in str(db)


@contextmanager
def outsider(db):
    """A connection of another program's. On PostgreSQL it commits when it is left."""
    if is_postgres(db):
        address, _, schema = db.partition("?schema=")
        with psycopg.connect(address, options=f"-c search_path={schema}") as connection:
            yield connection
    else:
        with closing(apsw.Connection(str(db))) as connection:
            connection.set_busy_timeout(10_000)
            yield connection


def tables(db):
    query = "SELECT name FROM sqlite_schema WHERE type = 'table'"
    if is_postgres(db):
        query = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    with outsider(db) as other:
        return {name for (name,) in other.execute(query)}


def row_counts(db):
    """Of heads, rows and doomed ranges. On SQLite, a row is a slot that is not free."""
    sources = ["heads", "log_slots WHERE name < x'ff'", "doomed"]
    if is_postgres(db):
        sources = ["coordinator_heads", "coordinator_rows", "coordinator_doomed"]
    with outsider(db) as other:
        return [other.execute(f"SELECT count(*) FROM {s}").fetchall()[0][0] for s in sources]


def everything_stored(db):
    """Every byte of SQLite's files, which must be closed, or every value in PostgreSQL's tables."""
    if not is_postgres(db):
        return b"".join(path.read_bytes() for path in Path(db).parent.iterdir())
    with outsider(db) as other:
        rows = [row for table in tables(db) for row in other.execute(f"SELECT * FROM {table}")]
    return b" ".join(v if isinstance(v, bytes) else str(v).encode() for row in rows for v in row)


def on_disk(db, text):
    """SQLite's files are read by another process: closing one here would drop our locks on it."""
    if is_postgres(db):
        return text.encode() in everything_stored(db)
    return subprocess.run(["grep", "-rqF", text, Path(db).parent]).returncode == 0


class Watched:
    """Stands before a real store. Each of `faults` takes the place of one commit."""

    def __init__(self, db):
        self.real, self.batches, self.faults = store_for(db), [], []
        for name in ("open", "close", "interrupt", "stale", "read", "sessions", "sweep"):
            setattr(self, name, getattr(self.real, name))

    def commit(self, writes):
        self.batches.append(writes)
        return (self.faults.pop(0) if self.faults else self.real.commit)(writes)


async def until(condition):
    while not condition():
        await anyio.sleep(0.02)
