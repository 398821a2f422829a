"""The application uses the SQLite file in the host's own process, and nobody loses a write.

The host runs in a process of its own that ends without closing, as in a crash. So only what really
reached the shared file is found afterwards.
"""

import shutil
from contextlib import ExitStack, closing

import apsw
import pytest

from coordinator.blocking import BlockingCoordinator
from tests.stores.formats.make import FOLDER
from tests.support.databases import python

ROUNDS, WRITERS = 20, 3

APPLICATION = """
import asyncio, os, shutil, sqlite3, sys
from contextlib import closing
import anyio, apsw
from coordinator import Coordinator

path, use, backend, rounds, writers = *sys.argv[1:4], *map(int, sys.argv[4:])

def sdk_session(n):
    with closing(SQLiteSession("theirs", path)) as session:
        asyncio.run(session.add_items([{"role": "user", "content": str(n)}]))

def own_table(n):
    with closing(sqlite3.connect(path, timeout=60)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS own (n PRIMARY KEY, padding)")
        db.execute("INSERT INTO own VALUES (?, zeroblob(3000))", (n,))

def through_apsw(n):
    with closing(apsw.Connection(path)) as db:
        db.set_busy_timeout(60_000)
        db.execute("CREATE TABLE IF NOT EXISTS own (n PRIMARY KEY, padding)")
        db.execute("INSERT INTO own VALUES (?, zeroblob(3000))", (n,))

def health_check(n):
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True, timeout=60)) as db:
        assert db.execute("PRAGMA quick_check").fetchall() == [("ok",)]

def copy(n):
    for suffix in ("", "-wal", "-shm"):
        shutil.copy(path + suffix, f"{path}.copy{suffix}")

def plain_open(n):
    for suffix in ("", "-wal", "-shm"):
        open(path + suffix, "rb").close()

if use == "sdk_session":
    import agents
    from agents import SQLiteSession
    agents.set_tracing_disabled(True)

async def main():
    async with Coordinator(path) as host:
        print(flush=True)
        sys.stdin.readline()
        for n in range(rounds):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(anyio.to_thread.run_sync, globals()[use], n)
                for writer in range(writers):
                    tasks.start_soon(host.session(f"ours{writer}").add_items, [{"n": n}])
        os._exit(0)

anyio.run(main, backend=backend)
"""

SECOND_WORKER = """
import itertools, select, sys
from coordinator.blocking import BlockingCoordinator
with BlockingCoordinator(sys.argv[1]) as host:
    for n in itertools.count():
        host.session("second").add_items([{"n": n}])
        if n == 0:
            print(flush=True)
        if select.select([sys.stdin], [], [], 0)[0]:
            break
print(n + 1)
"""

THEIR_WRITES = {
    "sdk_session": "SELECT CAST(message_data ->> 'content' AS INT) FROM agent_messages ORDER BY id",
    "own_table": "SELECT n FROM own ORDER BY n",
    "through_apsw": "SELECT n FROM own ORDER BY n",
    "health_check": None,
    "copy": None,
    "plain_open": None,
}


@pytest.mark.parametrize(("workers", "backend"), [(1, "asyncio"), (2, "trio")])
@pytest.mark.parametrize("use", THEIR_WRITES)
def test_no_write_is_lost_beside_another_use_of_the_file(sqlite_path, use, workers, backend):
    expected = {f"ours{writer}": ROUNDS for writer in range(WRITERS)}
    if backend == "trio":  # so that the file has also been through a migration
        shutil.copy(FOLDER / "v1-sqlite.db", sqlite_path)
    with ExitStack() as stack:
        script = python(APPLICATION, sqlite_path, use, backend, ROUNDS, WRITERS)
        application = stack.enter_context(script)
        application.stdout.readline()
        if workers == 2:
            second = stack.enter_context(python(SECOND_WORKER, sqlite_path))
            second.stdout.readline()
        application.stdin.close()
        assert application.wait() == 0
        if workers == 2:
            second.stdin.close()
            expected["second"] = int(second.stdout.read())

    with BlockingCoordinator(sqlite_path) as host:
        found = {name: [item["n"] for item in host.session(name).get_items()] for name in expected}
    assert found == {name: list(range(count)) for name, count in expected.items()}
    with closing(apsw.Connection(sqlite_path)) as db:
        assert db.pragma("integrity_check") == "ok"
        if query := THEIR_WRITES[use]:
            assert db.execute(query).get == list(range(ROUNDS))
