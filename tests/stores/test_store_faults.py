"""Forks, locks, lost answers, crashes, damage and full disks."""

import os
import random
import re
import shutil
import sqlite3
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path

import anyio
import apsw
import pytest

from coordinator import HostClosed, IncompatibleStore, StoreError, StoreUnavailable
from coordinator.blocking import BlockingCoordinator
from coordinator.runtime import Runtime
from coordinator.runtime.group_commit import GroupCommit
from coordinator.stores import Listing, Read, Refusal, Write, store_for
from coordinator.stores.protocol import ENDED_SECONDS
from tests.stores.formats.make import FOLDER
from tests.support import gather, user
from tests.support.databases import (
    Watched,
    is_postgres,
    on_disk,
    on_small_disk,
    opened,
    outsider,
    python,
    until,
)

pytestmark = pytest.mark.anyio


def count_items(path):
    with BlockingCoordinator(path) as host:
        return len(host.session("s").get_items())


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


def change(name, expected=0, rows=(), **fields):
    fields = {"log": int.from_bytes(name.encode()), "head": b"head", **fields}
    return Write(name, expected, expected + 1, 1.0, rows=rows, **fields)


def sweep(store):
    while store.sweep():
        pass


@asynccontextmanager
async def group_commit(store, patience=10):
    runtime = Runtime()
    group = GroupCommit(store, runtime, patience, lambda _, write, page: page.head == write.head)

    async def commit(write):
        reply = runtime.new_reply()
        group.write(write, reply)
        return await reply.wait()

    await group.open()
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(group.run)
            yield group, commit
            tasks.cancel_scope.cancel()
    finally:
        await group.close()
        runtime.close()


async def test_batches_are_bounded_and_small_writes_pass_large_ones(any_db):
    store, large = Watched(any_db), bytes(9 * 2**20)
    writes = [change(f"big{n}", rows=[(0, large)]) for n in range(4)]
    writes += [change(f"long{n}", rows=[(key, b"x") for key in range(2_000)]) for n in range(4)]
    async with group_commit(store) as (group, commit):
        replies = [Runtime().new_reply() for _ in writes]
        for write, reply in zip(writes, replies, strict=True):
            group.write(write, reply)
        assert await commit(change("small"))
        assert [await reply.wait() for reply in replies] == [True] * 8
        pages = await gather(*(group.read(Read(f"big{n}", [(0, 1)])) for n in range(4)))
    assert [page.rows == [(0, large)] for page in pages] == [True] * 4
    assert store.batches[0][-1].session_id == "small"
    for batch in store.batches:
        assert sum(len(value) for write in batch for _, value in write.rows) < 2 * len(large)
        assert sum(len(write.rows) for write in batch) <= 4_000


async def test_two_writes_of_one_session_do_not_share_a_batch(any_db):
    async with group_commit(store_for(any_db)) as (group, commit):
        assert sorted(await gather(commit(change("s")), commit(change("s")))) == [False, True]
        assert (group.writes, group.conflicts) == (2, 1)


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("then_locked", [False, True])
async def test_a_lost_answer_is_looked_up(any_db, landed, then_locked):
    store = Watched(any_db)

    def lose(writes):
        store.real.commit(writes if landed else [change("s", head=b"theirs")])
        raise StoreUnavailable("the connection dropped")

    store.faults = [lose, *[lambda _: {"s": Refusal.LOCKED}] * then_locked]
    async with group_commit(store) as (_, commit):
        assert await commit(change("s")) is landed


async def test_closing_answers_a_write_that_waits_for_a_lock():
    store, reply = Watched(":memory:"), Runtime().new_reply()
    store.faults = [lambda _: {"s": Refusal.LOCKED}] * 1_000
    async with group_commit(store) as (group, _):
        group.write(change("s"), reply)
        await until(lambda: len(store.batches) > 3)
    with pytest.raises(HostClosed):
        await reply.wait()


@pytest.mark.parametrize(
    ("version", "statement"),
    [
        (1, "SELECT FROM coordinator_heads WHERE id = 's' FOR UPDATE"),
        (1, "DELETE FROM coordinator_heads WHERE id = 's'"),
        (0, "INSERT INTO coordinator_heads VALUES ('s', 1, 0, 0, 0, NULL, '')"),
    ],
)
async def test_a_locked_session_waits_and_fails_alone(postgres_url, version, statement):
    store = Watched(postgres_url)
    async with group_commit(store, patience=1) as (_, commit):
        await gather(*(commit(change(name)) for name in ["a", "z", "s"][: 2 + version]))
        with outsider(postgres_url) as other:
            other.execute(statement)
            others = [change("a", 1), change("z", 1), *(change(f"{c}new") for c in "arstz")]
            locked, *rest = await gather(*map(commit, [change("s", version), *others]))
            assert isinstance(locked, StoreUnavailable) and "'s' locked" in str(locked)
            assert rest == [True] * 7
            assert other.execute("SELECT FROM pg_locks WHERE NOT granted").fetchall() == []

            async def let_go(tries):
                await until(lambda: len(store.batches) > tries)
                other.rollback()

            outcomes = await gather(commit(change("s", version)), let_go(len(store.batches) + 1))
            assert outcomes == [True, None]


async def test_a_locked_doomed_row_holds_up_nothing_else(postgres_url):
    rows = [(key, b"x") for key in range(5_000)]
    async with group_commit(store_for(postgres_url)) as (group, commit):
        await commit(change("s", rows=rows, metadata=b"m"))
        with outsider(postgres_url) as other:
            other.execute("SELECT FROM coordinator_rows WHERE key = 7 OR body = 'm' FOR UPDATE")
            assert await commit(change("s", 1, head=None))
            await group.finish_sweeping()
            assert other.execute("SELECT count(*) FROM coordinator_rows").fetchone() == (2,)
            other.rollback()
            await group.finish_sweeping()
            for table in ("heads", "rows", "doomed"):
                assert other.execute(f"SELECT FROM coordinator_{table}").fetchall() == []


@pytest.mark.parametrize(
    "deletion", [{"head": None}, {"doomed": [(0, 1)], "metadata": b""}, {"metadata": b"other"}]
)
async def test_deleted_text_leaves_the_disk_while_the_store_is_open(sqlite_path, deletion):
    rows = [] if deletion == {"metadata": b"other"} else [(0, b"SECRET" * 2_000)]
    async with group_commit(store_for(sqlite_path)) as (_, commit):
        await commit(change("s", rows=rows, metadata=b"SECRET"))
        assert on_disk(sqlite_path, "SECRET")
        await commit(change("s", 1, **deletion))
        await until(lambda: not on_disk(sqlite_path, "SECRET"))


def test_swept_text_is_in_no_byte_of_the_file(sqlite_path):
    dice, live, versions = random.Random(0), {}, dict.fromkeys(map(str, range(100)), 0)

    def text(name, key):
        live[name, key] = mark = f"<{name}.{key}.{versions[name]}>".encode()
        return mark * dice.choice([1, 3, 10, 60, 250] * 5 + [1_200])

    with opened(sqlite_path) as store:
        for key in range(100):
            batch = []
            for name, version in versions.items():
                write = change(name, version, [(key, text(name, key))])
                if dice.random() < 0.4 and live.pop((name, old := dice.randrange(-1, key)), None):
                    write.doomed = [(old, old + 1)]
                if dice.random() < 0.1:
                    write.metadata = text(name, "metadata")[:16_384]
                batch.append(write)
                versions[name] += 1
            assert store.commit(batch) == {}
            sweep(store)
    assert set(re.findall(rb"<\d+\.\w+\.\d+>", Path(sqlite_path).read_bytes())) == {*live.values()}


DIE_WHILE_SWEEPING = """
import os, signal, sys
from coordinator.stores import Write, store_for
store = store_for(sys.argv[1])
store.open()
store.commit([Write("s", 0, 1, 0.0, 5, b"", [(key, b"SECRET") for key in range(9_000)])])
store.commit([Write("s", 1, 0, 0.0, 5, None)])
assert store.sweep()
os.kill(os.getpid(), signal.SIGKILL)
"""


async def test_the_next_worker_finishes_a_dead_ones_sweep(any_db):
    def remains():
        if "://" not in any_db:
            return on_disk(any_db, "SECRET")
        with outsider(any_db) as other:
            return other.execute("SELECT 1 FROM coordinator_rows").fetchone()

    with python(DIE_WHILE_SWEEPING, any_db) as worker:
        assert worker.wait() == -9
    assert remains()
    async with group_commit(store_for(any_db)):
        await until(lambda: not remains())


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM log_slots WHERE slot = 2",
        "UPDATE log_slots SET body = '' WHERE slot = 2",
        "UPDATE log_slots SET body = 5, used = 'x' WHERE slot = 2",
        "UPDATE log_slots SET used = 1000000 WHERE slot = 2",
        "UPDATE log_slots SET name = CAST(name || 'x' AS BLOB) WHERE slot = 2",
        "UPDATE heads SET head_v3 = 'é', touched = 'x', version = 1.5 WHERE id = 'bad'",
    ],
)
def test_damage_stays_within_its_session(sqlite_path, damage):
    with opened(sqlite_path) as store:
        store.commit([change(name, rows=[(0, name.encode())]) for name in ("a", "bad")])
        with closing(apsw.Connection(sqlite_path)) as db:
            db.execute(damage)
        store.commit([change("z", rows=[(0, b"z")])])
        reads = [Read(name, [(0, 1)]) for name in ("a", "bad", "z")]
        a, _, z = store.read(reads)
        assert (a.rows, z.rows, z.head) == ([(0, b"a")], [(0, b"z")], b"head")
        assert [row.head for row in store.sessions(Listing())[::2]] == [b"head"] * 2
        assert store.commit([change("bad", store.read(reads)[1].version, head=None)]) == {}
        sweep(store)
        assert store.read(reads)[::2] == [a, z]


FILL_THE_DISK = """
import os, sys
from coordinator import StoreError
from coordinator.stores import Write, store_for
path = sys.argv[1] + "/sessions.db"
store = store_for(path)
store.open()

def fill(first, size):
    for n in range(first, 10**6):
        try:
            store.commit([Write(str(n), 0, 1, 0.0, n, b"", [(k, b"x" * size) for k in range(10)])])
        except StoreError as error:
            assert "full" in str(error), error
            return n - first

count = fill(0, int(sys.argv[2]))
assert os.path.getsize(path) > 4 * 2**20 > 2 * os.path.getsize(path + "-wal")
assert store.commit([Write("0", 1, 2, 0.0, 0, b"", doomed=[(9, 10)])]) == {}
assert store.commit([Write(str(n), 1, 0, 0.0, n, None) for n in range(1, count)]) == {}
while store.sweep():
    pass
assert fill(count, 1_000) > 0.7 * count
"""


@pytest.mark.parametrize("size", [1_000, 20_000])
def test_deleting_makes_room_on_a_full_disk(tmp_path, size):
    on_small_disk(FILL_THE_DISK, tmp_path, size)


def test_a_store_by_itself_refuses_format_1(sqlite_path):
    shutil.copy(FOLDER / "v1-sqlite.db", sqlite_path)
    with pytest.raises(IncompatibleStore, match="older format"):
        opened(sqlite_path)


@pytest.mark.parametrize("then", ["nothing", "made again", "cleared first"])
async def test_a_first_write_whose_answer_was_lost_does_not_outlive_a_delete(
    open_host, any_db, then
):
    store = Watched(any_db)

    def lose(writes):
        store.real.commit(writes)
        with BlockingCoordinator(any_db) as other:
            session = other.session("s")
            assert session.get_items() == [user("deleted")]
            if then == "cleared first":
                session.clear_session()
            session.delete()
        if then == "made again":
            with BlockingCoordinator(any_db) as third:
                third.session("s").add_items([user("new")])
        raise StoreUnavailable("the connection dropped")

    store.faults = [lose]
    async with open_host(store) as host:
        await host.session("s").add_items([user("deleted")])
        assert await host.session("s").get_items() == [user("new")] * (then == "made again")


async def test_an_ended_log_is_forgotten_only_after_a_day(any_db):
    ended = "coordinator_ended" if is_postgres(any_db) else "ended"
    async with group_commit(store_for(any_db)) as (group, commit):
        for log, then_passes in ((7, ENDED_SECONDS - 600), (6, 1_200), (5, 0)):
            assert await commit(change("s", log=log))
            assert await commit(change("s", 1, head=None))
            await group.finish_sweeping()
            with outsider(any_db) as other:
                [(held,)] = other.execute(f"SELECT count(*) FROM {ended}").fetchall()
                other.execute(f"UPDATE {ended} SET swept = swept - {then_passes}")
            assert held == {7: 1, 6: 2, 5: 2}[log]
