"""The child process that opens a SQLite file: how it starts, what it survives, and how it ends."""

import asyncio
import os
import re
import select
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import anyio
import apsw
import pytest

import coordinator
from coordinator import Coordinator, Limits, StoreError, StoreUnavailable
from coordinator.blocking import BlockingCoordinator
from coordinator.stores import Read, SQLiteStore, Write
from coordinator.stress import footprint
from coordinator.testing import texts
from tests.stores.formats.make import FOLDER
from tests.support import gather, user
from tests.support.databases import on_disk, opened, python, until

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.own_sqlite_process,
    pytest.mark.skipif(sys.platform != "linux", reason="looks at processes through /proc"),
]


def children(path):
    """Those of this process that have the file open."""
    return [pid for pid in footprint.sqlite_children() if str(path) in open_files(pid)]


def open_files(pid):
    return {os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").glob("*")}


def holds_a_lock(pid, path):
    return re.search(rf" {pid} \S+:{os.stat(path).st_ino} ", Path("/proc/locks").read_text())


@contextmanager
def ending(pid):
    """On leaving, waits until the process has ended."""
    with open(os.pidfd_open(pid)) as handle:
        yield
        assert select.select([handle], [], [], 60)[0]


def kill_child(path):
    [child] = children(path)
    with ending(child):
        os.kill(child, signal.SIGKILL)


def stored(path):
    with BlockingCoordinator(path) as host:
        return texts(host.session("s").get_items())


@pytest.mark.parametrize("sample", [None, "v1-sqlite.db", "v2-sqlite.db"])
def test_the_hosts_process_never_opens_the_file(sqlite_path, monkeypatch, sample):
    if sample:
        shutil.copy(FOLDER / sample, sqlite_path)
    connections = []
    monkeypatch.setattr(apsw, "connection_hooks", [connections.append])
    with BlockingCoordinator(sqlite_path) as host:
        host.session("s").add_items([user("a")])
        [child] = children(sqlite_path)
        assert holds_a_lock(child, sqlite_path) and not holds_a_lock(os.getpid(), sqlite_path)
    assert connections == []
    assert not os.path.exists(f"/proc/{child}")  # not even as a zombie
    assert sqlite_path not in open_files("self")
    assert os.listdir(Path(sqlite_path).parent) == ["sessions.db"]


def test_memory_needs_no_child_and_a_failed_open_leaves_none(sqlite_path):
    before = set(footprint.sqlite_children())
    Path(sqlite_path).write_text("something else")
    with pytest.raises(StoreError, match="not a coordinator"):
        BlockingCoordinator(sqlite_path).open()
    with BlockingCoordinator(":memory:"):
        assert set(footprint.sqlite_children()) <= before


def test_closing_leaves_the_applications_own_locks(sqlite_path):
    with BlockingCoordinator(sqlite_path):
        db = sqlite3.connect(sqlite_path)
        db.execute("CREATE TABLE own (n)")
    with closing(db):
        assert holds_a_lock(os.getpid(), sqlite_path)


ELSEWHERE = """
import os, sys
sys.path.insert(0, sys.argv[1])
from coordinator.blocking import BlockingCoordinator
sys.path[0] = ""
os.environ.update(PYTHONPATH=os.getcwd(), PYTHONPROFILEIMPORTTIME="1")
print("the application runs")
with BlockingCoordinator("sessions.db") as host:
    host.session("s").add_items([{"role": "user", "content": "SECRET"}])
"""


def test_the_child_imports_the_hosts_package_and_little_else(tmp_path):
    copy, folder = tmp_path / "copy", tmp_path / "cwd"
    shutil.copytree(Path(coordinator.__file__).parent, copy / "coordinator")
    with (copy / "coordinator/stores/sqlite/writing.py").open("a") as module:
        module.write("\nimport sys; print('the copy runs', file=sys.stderr)")
    (folder / "coordinator").mkdir(parents=True)
    for stray in ("coordinator/__init__", "msgspec", "apsw", "pickle", "child_main"):
        (folder / f"{stray}.py").write_text("raise SystemExit('a stray module runs')")
    (folder / "sitecustomize.py").write_text("print('noise')")
    (tmp_path / "app.py").write_text(ELSEWHERE)
    command = [sys.executable, tmp_path / "app.py", copy]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "the application runs\n")
    assert result.stderr.count("the copy runs") == 2
    imported = set(re.findall(r"\| +([\w.]+)$", result.stderr, re.MULTILINE))
    assert "apsw" in imported and not {"openai", "anyio", "coordinator.host"} & imported
    assert stored(folder / "sessions.db") == ["SECRET"] and "SECRET" not in result.stderr


WITH_INTERPRETER = """
import sys
from coordinator import StoreError
from coordinator.blocking import BlockingCoordinator
exec(sys.argv[2])
try:
    BlockingCoordinator(sys.argv[1]).open().close()
except StoreError as error:
    print(type(error).__name__, error)
import multiprocessing
multiprocessing.set_executable(sys.argv[3])
with BlockingCoordinator(sys.argv[1]) as host:
    host.session("s").add_items([{"role": "user", "content": "a"}])
"""


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o700)
    return str(path)


@pytest.mark.parametrize("kind", ["empty", "embedded", "frozen", "missing", "broken"])
def test_without_an_interpreter_the_error_names_a_remedy_that_works(tmp_path, sqlite_path, kind):
    rerun = f"touch {tmp_path}/rerun"
    executable = {
        "empty": "",
        "embedded": program(tmp_path / "uwsgi", rerun),
        "frozen": program(tmp_path / "python-tutor", rerun),
        "missing": str(tmp_path / "python3"),
        "broken": program(tmp_path / "python2", "exit 2"),
    }[kind]
    setup = f"sys.executable, sys.frozen = {executable!r}, {kind == 'frozen'}"
    noisy = program(tmp_path / "python", f'echo noise; {sys.executable} "$@"')
    with python(WITH_INTERPRETER, sqlite_path, setup, noisy) as host:
        assert re.fullmatch(r"StoreError .*set_executable.*\n", host.stdout.read())
        assert host.wait() == 0
    assert stored(sqlite_path) == ["a"] and not (tmp_path / "rerun").exists()


SIGNALLED = """
import os, signal, sys, threading
from coordinator.blocking import BlockingCoordinator
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print("started"))
numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
for number in numbers:
    signal.signal(number, lambda *_: None)
done = threading.Event()

def storm():
    while not done.wait(0.001):
        for number in numbers:
            os.killpg(0, number)

threading.Thread(target=storm).start()
try:
    with BlockingCoordinator(sys.argv[1]) as host:
        for n in range(20):
            host.session("s").add_items([{"role": "user", "content": str(n)}])
finally:
    done.set()
print(os.listdir(os.path.dirname(sys.argv[1])))
"""


def test_signals_to_every_process_spare_the_child_from_its_start(sqlite_path):
    with python(SIGNALLED, sqlite_path) as host:
        assert host.stdout.read() == "started\n['sessions.db']\n"
    assert stored(sqlite_path) == [str(n) for n in range(20)]


WAITS = """
import os, sys
from coordinator.blocking import BlockingCoordinator
host = BlockingCoordinator(sys.argv[1]).open()
host.session("s").add_items([{"role": "user", "content": "a"}])
if sys.argv[2] == "alone" or os.fork():
    print(flush=True)
sys.stdin.readline()
"""


@pytest.mark.parametrize("company", ["alone", "with a fork that lives on"])
def test_the_child_ends_with_a_host_that_is_killed(sqlite_path, company):
    with python(WAITS, sqlite_path, company) as host:
        host.stdout.readline()
        [child] = footprint.sqlite_children(host.pid)
        with ending(child):
            host.kill()
    assert stored(sqlite_path) == ["a"]


FORK_USES_THE_STORE = """
import os, sys
from coordinator.stores import SQLiteStore, Write
from coordinator.stress.footprint import sqlite_children
store = SQLiteStore(sys.argv[1])
store.open()
children = sqlite_children()
for writes in ([], [Write("s", 0, 1, 0.0, 5, b"")]):
    if not (fork := os.fork()):
        store.interrupt()
        if writes:
            store.commit(writes)
        store.close()
        sys.exit()
    assert os.waitpid(fork, 0)[1] == 0
assert store.stale({"s": 1}) == set() and sqlite_children() == children
"""


def test_a_fork_neither_shares_nor_closes_the_child(sqlite_path):
    with python(FORK_USES_THE_STORE, sqlite_path) as host:
        assert host.wait() == 0


async def test_writes_go_through_the_childs_deaths_exactly_once(sqlite_path, caplog):
    counts, done = dict.fromkeys("abcdefgh", 0), anyio.Event()

    async def write(name):
        while not done.is_set():
            await host.session(name).add_items([user(f"SECRET {counts[name]}")])
            counts[name] += 1

    async def disturb():
        try:
            for _ in range(5):
                await until(lambda before=counts["a"]: counts["a"] > before + 2)
                await anyio.to_thread.run_sync(kill_child, sqlite_path)
        finally:
            done.set()

    async with Coordinator(sqlite_path) as host:
        assert set(await gather(disturb(), *map(write, counts))) == {None}
        for name, count in counts.items():
            found = texts(await host.session(name).get_items())
            assert found == [f"SECRET {n}" for n in range(count)]
    assert caplog.text.count("was replaced") == 5 and "SECRET" not in caplog.text


def test_a_dead_child_does_not_kill_a_host_that_dies_of_broken_pipes(sqlite_path):
    script = WAITS + "host.session('s').add_items([{'role': 'user', 'content': 'b'}]); host.close()"
    script = "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)" + script
    with python(script, sqlite_path, "alone") as host:
        host.stdout.readline()
        [child] = footprint.sqlite_children(host.pid)
        with ending(child):
            os.kill(child, signal.SIGKILL)
        host.stdin.close()
        assert host.wait() == 0
    assert stored(sqlite_path) == ["a", "b"]


def test_a_replacement_opens_the_same_file_after_a_chdir(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    with BlockingCoordinator("sessions.db") as host:
        host.session("s").add_items([user("a")])
        monkeypatch.chdir("other")
        kill_child(tmp_path / "sessions.db")
        host.session("s").add_items([user("b")])
    assert stored(tmp_path / "sessions.db") == ["a", "b"] and os.listdir() == []


@pytest.mark.parametrize("fate", ["deleted", "made again"])
def test_a_replacement_takes_no_other_file(tmp_path, sqlite_path, fate):
    with opened(sqlite_path) as store:
        kill_child(sqlite_path)
        for path in tmp_path.iterdir():
            path.unlink()
        if fate == "made again":  # which is apt to get the same inode
            shutil.copy(FOLDER / "v2-sqlite.db", sqlite_path)
        with pytest.raises(StoreUnavailable):
            store.sweep()
        with pytest.raises(StoreError, match="deleted or replaced"):
            store.commit([Write("s", 0, 1, 0.0, 5, b"")])
    left = [path.read_bytes() for path in tmp_path.iterdir()]
    assert left == [(FOLDER / "v2-sqlite.db").read_bytes()] * (fate == "made again")


@pytest.mark.parametrize("then", ["close", "sweep", "the host is replaced too"])
def test_text_that_a_dead_child_deleted_leaves_the_log(sqlite_path, then):
    with opened(sqlite_path) as store, closing(apsw.Connection(sqlite_path)) as reader:
        store.commit([Write("s", 0, 1, 0.0, 5, b"", metadata=b"SECRET")])
        reader.execute("BEGIN; SELECT count(*) FROM heads").fetchall()
        store.commit([Write("s", 1, 0, 0.0, 5, None)])
        kill_child(sqlite_path)
        if then == "close":
            reader.execute("COMMIT")
            assert on_disk(sqlite_path, "SECRET")
            store.close()
            assert not on_disk(sqlite_path, "SECRET")
            return
        with pytest.raises(StoreUnavailable):
            store.sweep()
        with closing(store if then == "sweep" else SQLiteStore(sqlite_path)) as successor:
            if successor is not store:
                successor.open()
            successor.sweep()
            assert on_disk(sqlite_path, "SECRET")
            reader.execute("COMMIT")
            successor.sweep()
            assert not on_disk(sqlite_path, "SECRET")


@pytest.mark.parametrize("call", ["read", "large write"])
async def test_a_stopped_child_hangs_nothing_and_is_replaced(sqlite_path, call):
    async with Coordinator(sqlite_path, limits=Limits(store_seconds=2)) as host:
        session, large = host.session("s"), [user("x" * 2**21)]
        await session.add_items([user("before")])
        [child] = children(sqlite_path)
        os.kill(child, signal.SIGSTOP)
        with pytest.raises(StoreUnavailable):
            await (session.get_items() if call == "read" else session.add_items(large))
        await session.add_items([user("after")])
        assert texts(await session.get_items()) == ["before", "after"]
        assert not os.path.exists(f"/proc/{child}")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_closing_does_not_leave_a_stopped_child_behind(sqlite_path):
    with anyio.CancelScope() as scope:
        async with Coordinator(sqlite_path, limits=Limits(store_seconds=2)):
            [child] = children(sqlite_path)
            os.kill(child, signal.SIGSTOP)
            scope.cancel()
            await anyio.sleep_forever()
    await until(lambda: not os.path.exists(f"/proc/{child}"))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_host_that_is_cancelled_again_and_again_as_it_opens_leaves_no_child(sqlite_path):
    started, may_return = threading.Event(), threading.Event()

    class Slow(SQLiteStore):
        def open(self):
            super().open()
            started.set()
            may_return.wait()

    host = Coordinator(Slow(sqlite_path))
    opening = asyncio.create_task(host.__aenter__())
    await until(started.is_set)
    [child] = children(sqlite_path)
    while opening.cancel():
        await anyio.lowlevel.checkpoint()
    may_return.set()
    await until(lambda: not os.path.exists(f"/proc/{child}"))


def test_threads_that_share_a_store_get_their_own_answers(sqlite_path):
    def read(name):
        heads[name] = {store.read([Read(name)])[0].head for _ in range(200)}

    with opened(sqlite_path) as store:
        heads = {}
        store.commit([Write(name, 0, 1, 0.0, ord(name), name.encode()) for name in "ab"])
        threads = [threading.Thread(target=read, args=name) for name in "ab"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert heads == {"a": {b"a"}, "b": {b"b"}}


def test_an_unexpected_error_in_the_child_shows_no_text(sqlite_path, capfd):
    with opened(sqlite_path) as store:
        with pytest.raises(RuntimeError, match=r"^the SQLite process raised ValueError$"):
            store.commit([Write("s", 0, 1, "SECRET", 5, b"")])
        assert store.stale({"s": 0}) == set()
    assert capfd.readouterr() == ("", "")


def test_the_childs_memory_and_descriptors_are_counted(sqlite_path):
    memory, descriptors = footprint.resident_bytes(), footprint.descriptors()
    own = len(os.listdir("/proc/self/fd"))
    with opened(sqlite_path):
        assert footprint.resident_bytes() > memory + 5e6
        assert footprint.descriptors() - descriptors > len(os.listdir("/proc/self/fd")) - own
