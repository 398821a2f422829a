"""What the world does to a SQLite file under an open host."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from coordinator import StoreError
from coordinator.blocking import BlockingCoordinator
from tests.support import user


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


def count_items(path):
    with BlockingCoordinator(path) as host:
        return len(host.session("s").get_items())


def on_disk(path, text):
    """Asked of another process, as closing the file here would drop this one's locks on it."""
    return subprocess.run(["grep", "-rqF", text, Path(path).parent]).returncode == 0


CHILD_OUTLIVES_PARENT = """
import os, sys
from coordinator.blocking import BlockingCoordinator
(opened, say_opened), (closed, say_closed) = os.pipe(), os.pipe()
parent = BlockingCoordinator(sys.argv[1]).open()
parent.session("s").add_items([{"n": 0}])
if os.fork() == 0:
    child = BlockingCoordinator(sys.argv[1]).open()
    child.session("s").add_items([{"n": 0}])
    os.write(say_opened, b".")
    os.read(closed, 1)
    for n in range(50):
        child.session("s").add_items([{"n": n}])
    os._exit(0)
os.read(opened, 1)
parent.close()
os.write(say_closed, b".")
sys.exit(os.wait()[1])
"""


def test_a_forked_child_keeps_its_writes_when_the_parent_closes(any_db):
    with python(CHILD_OUTLIVES_PARENT, any_db) as parent:
        assert parent.wait(30) == 0
    assert count_items(any_db) == 52


INHERITS_BLOCKING = """
import os, sys
from coordinator import WrongLoop
from coordinator.blocking import BlockingCoordinator
with BlockingCoordinator(sys.argv[1]) as host:
    session = host.session("s")
    session.add_items([{"n": 0}])
    if os.fork() == 0:
        try:
            session.add_items([{"n": 1}])
        except WrongLoop as error:
            print(error)
        sys.exit()
    assert os.wait()[1] == 0
    session.add_items([{"n": 2}])
"""
INHERITS_ASYNC = """
import anyio, os, sys
from coordinator import Coordinator, WrongLoop
async def main():
    async with Coordinator(sys.argv[1]) as host:
        session = host.session("s")
        await session.add_items([{"n": 0}])
        if child := os.fork():
            assert os.wait()[1] == 0
            await session.add_items([{"n": 2}])
        else:
            try:
                await session.add_items([{"n": 1}])
            except WrongLoop as error:
                print(error, flush=True)
    if not child:
        os._exit(0)  # an event loop does not survive a fork
anyio.run(main, backend=sys.argv[2])
"""


@pytest.mark.parametrize("kind", ["blocking", "asyncio", "trio"])
def test_an_inherited_host_refuses_calls_and_closes_at_once(any_db, kind):
    with python(
        INHERITS_BLOCKING if kind == "blocking" else INHERITS_ASYNC, any_db, kind
    ) as parent:
        assert parent.wait(30) == 0
        assert "before a fork" in parent.stdout.read()
    assert count_items(any_db) == 2


@pytest.mark.parametrize("fate", ["deleted", "log deleted", "replaced", "folder deleted"])
def test_a_file_that_is_gone_takes_no_writes(tmp_path, fate):
    (tmp_path / "data").mkdir()
    path, other = tmp_path / "data" / "sessions.db", tmp_path / "other.db"
    with BlockingCoordinator(other) as host:
        host.session("s").add_items([user("a"), user("b"), user("c")])
    with BlockingCoordinator(path) as host:
        host.session("s").add_items([user("before")])
        {
            "deleted": path.unlink,
            "log deleted": Path(f"{path}-wal").unlink,
            "replaced": lambda: other.replace(path),
            "folder deleted": lambda: shutil.rmtree(path.parent),
        }[fate]()
        with pytest.raises(StoreError, match="deleted or replaced"):
            host.session("s").add_items([user("after")])
    if fate == "replaced":
        assert count_items(path) == 3


def test_the_file_is_written_by_a_sqlite_without_the_log_reset_bug(sqlite_path):
    count_items(sqlite_path)
    last_writer = int.from_bytes(Path(sqlite_path).read_bytes()[96:100])
    assert last_writer >= 3_051_003


COUNT = """
import sys
from coordinator.blocking import BlockingCoordinator
with BlockingCoordinator(sys.argv[1]) as host:
    print(len(host.session("s").get_items()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
def test_pythons_own_sqlite_may_read_the_file_in_the_hosts_process(sqlite_path):
    with BlockingCoordinator(sqlite_path) as host:
        for n in range(1, 3):
            with closing(sqlite3.connect(sqlite_path)) as db:
                assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            host.session("s").add_items([user("x")])
            with python(COUNT, sqlite_path) as other:
                assert int(other.stdout.read()) == n
    assert os.listdir(Path(sqlite_path).parent) == ["sessions.db"]


HOLD_A_READ = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.execute("BEGIN")
print(db.execute("SELECT count(*) FROM sqlite_schema").fetchall(), flush=True)
sys.stdin.readline()
db.execute("COMMIT")
sys.stdin.readline()
"""


def test_text_that_a_reader_pins_is_erased_when_it_lets_go(sqlite_path, caplog):
    host = BlockingCoordinator(sqlite_path).open()
    host.session("s").add_items([user("SECRET")])
    with python(HOLD_A_READ, sqlite_path) as reader:
        reader.stdout.readline()
        host.session("s").clear_session()
        host.close()
        assert on_disk(sqlite_path, "SECRET")
        assert "still holds deleted text" in caplog.text
        print(file=reader.stdin, flush=True)
        while on_disk(sqlite_path, "SECRET"):
            time.sleep(0.05)
