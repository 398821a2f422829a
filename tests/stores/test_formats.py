"""Every released format opens whole, and can be carried on with."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

import anyio
import apsw
import msgspec
import psycopg
import pytest

from coordinator import (
    Coordinator,
    KeyReused,
    Limits,
    OpenAICompactor,
    OriginalsDropped,
    SessionDamaged,
    StoreError,
)
from coordinator.blocking import BlockingCoordinator
from coordinator.migrations import opening
from coordinator.runtime.rows import decode_head
from coordinator.stores import Read, store_for
from coordinator.stress.footprint import sqlite_children
from coordinator.testing import texts
from tests.stores.formats.make import FOLDER, contents, fill
from tests.support import (
    assert_nothing_lost,
    assistant,
    call,
    chat,
    gather,
    output,
    sent_to_compactor,
    user,
)
from tests.support.databases import everything_stored, is_postgres, outsider, python, tables, until

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

OLD_TABLES = {"sessions", "items", "checkpoints", "slots", "free_slots"}


@pytest.fixture(params=["v1-sqlite", "v1-postgres"])
def db(request, sqlite_path):
    if request.param.endswith("sqlite"):
        return shutil.copy(FOLDER / f"{request.param}.db", sqlite_path)
    url = request.getfixturevalue("postgres").url
    with psycopg.connect(url) as connection:
        connection.execute("DROP SCHEMA IF EXISTS sample CASCADE")
        connection.execute((FOLDER / f"{request.param}.sql").read_text())
    return f"{url}?schema=sample"


@pytest.fixture
def expected(db):
    return expected_of("v1", db)


def expected_of(version, db):
    store = "postgres" if is_postgres(db) else "sqlite"
    return json.loads((FOLDER / f"{version}-{store}.json").read_text())


def like(found, expected):
    """`found`, without the fields of ours that are newer than `expected`."""
    if isinstance(found, dict) and isinstance(expected, dict) and not {"role", "type"} & {*found}:
        return {key: like(value, expected[key]) for key, value in found.items() if key in expected}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(like, found, expected))
    return found


def old_tables(db):
    return {name.removeprefix("coordinator_") for name in tables(db)} & OLD_TABLES


def run_sql(db, statement):
    """`@` stands before the name of a table."""
    with outsider(db) as other:
        other.execute(statement.replace("@", "coordinator_" if is_postgres(db) else ""))


def add_old(db, sessions, **fields):
    """Store sessions as format 1 did. An item that is bytes is stored as it is."""
    heads, rows = [], []
    for name, items in sessions.items():
        head = {"life": 7, "length": len(items), "next_serial": len(items) + 1, **fields}
        heads.append((name, msgspec.msgpack.encode(head)))
        for n, item in enumerate(items):
            rows.append(
                (name, n, n + 1, item if type(item) is bytes else msgspec.json.encode(item))
            )
    with outsider(db) as other:
        if is_postgres(db):
            insert = other.cursor().executemany
            insert("INSERT INTO coordinator_sessions VALUES (%s, 8, 1.5, %s)", heads)
            insert("INSERT INTO coordinator_items VALUES (%s, %s, %s, %s)", rows)
            return
        with other:
            other.executemany("INSERT INTO sessions VALUES (?, 8, 1.5, ?)", heads)
            for *key, body in rows:
                other.execute("INSERT INTO slots VALUES (NULL, ?)", (body + b"   ",))
                other.execute("INSERT INTO items VALUES (?, ?, ?, last_insert_rowid())", key)


async def test_a_released_database_opens_whole(open_host, service, db, expected):
    async with open_host(db) as host:
        assert like(await contents(host), expected) == expected
        recent = [info.session_id for info in await host.sessions(recent_first=True)]
        assert recent == ["paused", "folded", "cleared", "plain"]

        plain, folded = host.session("plain"), host.session("folded")
        assert [(o.id, o.position, o.time) for o in await folded.originals(limit=1)] == [
            (15, 13, None)
        ]
        await plain.add_items(expected["plain"]["window"], key="k")
        assert await plain.get_items() == expected["plain"]["window"]
        with pytest.raises(KeyReused):
            await plain.add_items([user("other")], key="k")

        assert await folded.undo_compaction()
        assert (await folded.compact()).covers == expected["folded"]["status"]["items"]
        assert "SECRET" not in sent_to_compactor(service)
        await assert_nothing_lost(folded)
        assert await folded.undo_compaction() and await folded.undo_compaction()
        with pytest.raises(OriginalsDropped):
            await folded.undo_compaction()
    assert old_tables(db) == set()


@pytest.mark.parametrize("db", ["v2-sqlite", "v2-postgres"], indirect=True)
async def test_format_2_opens_whole(open_host, service, db):
    expected = expected_of("v2", db)
    async with open_host(db) as host:
        assert like(await contents(host), expected) == expected
        await host.session("plain").add_items(expected["plain"]["window"], key="k")
        assert await host.session("plain").get_items() == expected["plain"]["window"]
        for name in ("folded", "edited"):
            assert await host.session(name).undo_compaction()
            assert (await host.session(name).compact()).covers == expected[name]["status"]["items"]
    sent = sent_to_compactor(service)
    assert "card ****" in sent and "card 1234" not in sent and "SECRET" not in sent


@asyncio_only
@pytest.mark.parametrize("db", ["v2-sqlite", "v2-postgres"], indirect=True)
async def test_workers_that_start_at_once_shut_out_a_format_2_worker(db):
    old_call = "SELECT coordinator_sweep()" if is_postgres(db) else "SELECT head FROM heads"

    async def count():
        async with Coordinator(db) as host:
            return len(await host.sessions())

    with outsider(db) as old:
        old.execute(old_call).fetchall()
        if is_postgres(db):
            old.commit()
        assert await gather(count(), count(), count()) == [len(expected_of("v2", db))] * 3
        with pytest.raises((apsw.SQLError, psycopg.errors.UndefinedFunction)):
            old.execute(old_call)


@asyncio_only
@pytest.mark.parametrize("db", ["v3-sqlite", "v3-postgres"], indirect=True)
async def test_format_3_opens_whole(service, client, db):
    expected = expected_of("v3", db)
    async with Coordinator(db) as host:
        assert like(await contents(host), expected) == expected
        reply = await host.session("keyed").respond(client, "once", model="m", key="k")
    assert reply.output_text == texts(expected["keyed"]["window"])[-1]
    assert service.requests("create") == []


@asyncio_only
async def test_the_samples_can_be_made(any_db, service):
    async with Coordinator(any_db, compactor=OpenAICompactor(service.client(), "m")) as host:
        await fill(host, service)
        made = await contents(host)
    edited = made["edited"]["export"]
    assert edited["metadata"] and edited["state"]["times"] and edited["state"]["forms"]
    assert edited["state"]["serials"][:3] == [1, 2, 4]
    async with Coordinator(any_db) as host:
        assert await contents(host) == made


def test_what_no_export_shows_is_kept(db):
    pause = [["function_call:c"], [7, 2, 2, True, [2, 3]], [1, 3]]
    fields = {"shape": 2, "pauses": [pause], "responses": [["resp_1", [-9, 2], True]]}
    fields |= {"failure": [2, 5.0, 8.0, 90, "why"], "style": [True, True], "undecided": True}
    fields |= {"coverage": "unknown", "pending": [2, 3], "attempt": [1, 2, time.time(), 30.0]}
    add_old(db, {"s": [user("q"), call("c")]}, **fields, last_skip="withheld", bias=500)
    with BlockingCoordinator(db) as host:
        status = host.session("s").status()
    assert (status.last_error, status.last_skip, status.compacting) == ("why", "withheld", False)
    assert status.tokens > 500

    store = store_for(db)
    store.open()
    head = decode_head("s", store.read([Read("s")])[0].head).head
    store.close()
    pause[1][0] = head.incarnation
    runs = json.loads(msgspec.json.encode(head.runs))
    assert runs[:4] == [fields["style"], fields["responses"], [pause], True]
    assert msgspec.structs.astuple(head.compaction.failure)[:5] == (5.0, 8.0, 2, "why", 90)
    assert (head.marks.unseen, head.marks.horizon, head.marks.unobserved) == ((2, 3), 2, True)


@asyncio_only
async def test_an_unconfirmed_item_is_not_sent_and_blocks_nothing(open_host, service, client, db):
    items = [*chat(1), user("q"), call("c"), output("c", "UNSEEN"), *chat(1, 1)]
    add_old(db, {"s": items}, pending=[5, 6], coverage="limit_only")
    async with open_host(db, trigger_items=2) as host:
        await host.session("s").respond(client, "more", model="m", limit=2)
        await host.idle()
        assert (await host.session("s").status()).covers == len(items)
    assert "a1" in sent_to_compactor(service)
    assert "UNSEEN" not in json.dumps(service.requests("compact"))


def test_items_that_would_now_be_refused_still_open(db):
    tool_message = {"role": "tool", "tool_call_id": "x", "content": "chat"}
    sessions = {
        "mixed": [tool_message, call("c"), output("c"), tool_message],
        "foreign": [{"lc": 1, "type": "constructor", "kwargs": {}}, {"__enc__": 1}, {}],
        "large é\U0001f600": [user("x" * 100_000), assistant("y" * 5_000_000)],
    }
    add_old(db, sessions)
    with BlockingCoordinator(db) as host:
        assert {name: host.session(name).get_items() for name in sessions} == sessions
        host.session("mixed").add_items([call("d")])
        host.session("mixed").add_items([tool_message])


@asyncio_only
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE @sessions SET head = 'rubbish' WHERE id = 'folded'",
        "DELETE FROM @items WHERE session = 'folded' AND position = 11",
        "DELETE FROM @items WHERE session = 'folded' AND position = 13",
        "UPDATE @items SET serial = 1 WHERE session = 'folded' AND position = 11",
        "DELETE FROM @checkpoints WHERE session = 'folded' AND number = 3",
    ],
)
async def test_a_damaged_session_is_reported_and_stops_no_other(db, expected, damage, caplog):
    run_sql(db, damage)
    add_old(db, {"garbled": [user("fine"), b'{"role": "\xff', b"[]"]})
    async with Coordinator(db) as host:
        damaged = [info.session_id for info in await host.sessions() if info.damaged]
        assert damaged == ["folded", "garbled"]
        for name in damaged:
            assert f"{name!r} was damaged" in caplog.text
            with pytest.raises(SessionDamaged, match=name):
                await host.session(name).get_items()
            assert await host.session(name).delete()
        del expected["folded"]
        assert like(await contents(host), expected) == expected
    assert b"Reply" not in everything_stored(db)


@asyncio_only
@pytest.mark.parametrize(
    "lost", ["@items WHERE position = 7", "@checkpoints WHERE number = 2"], ids=["item", "summary"]
)
async def test_damage_behind_the_window_leaves_a_session_usable(db, expected, lost):
    run_sql(db, f"DELETE FROM {lost}")
    async with Coordinator(db) as host:
        folded, was = host.session("folded"), expected["folded"]
        assert await folded.get_items() == was["window"]
        assert await folded.transcript(start=8) == was["export"]["items"][2:]
        assert (await folded.status()).checkpoints == 3
        with pytest.raises(SessionDamaged):
            await folded.export()


def test_text_that_is_erased_later_lingers_in_no_old_page(db):
    sessions = {
        f"s{n}": [user(f"<{n}.{k}>" * [1, 9, 80, 2_000][(n + k) % 4]) for k in range(20)]
        for n in range(30)
    }
    add_old(db, sessions)
    with BlockingCoordinator(db) as host:
        for name in sessions:
            host.session(name).truncate(2)
        host.session("folded").delete()
    stored = everything_stored(db)
    assert [k for k in range(20) if f".{k}>".encode() in stored] == [0]
    assert b"SECRET" not in stored


MIGRATE = """
import os, signal, sys
from coordinator import Limits
from coordinator.blocking import BlockingCoordinator
from coordinator.migrations import opening
from coordinator.stores.sqlite.direct import DirectStore

events = 0
def count(frame, event, _):
    # The points are the calls and returns of the functions that a store migrates with.
    global events
    if frame.f_code.co_name in ("begin", "_migration", "put", "_drop_old_tables", "transaction"):
        if event in ("call", "return") and (events := events + 1) == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)

def migrate(*arguments, real=opening._migrate):
    sys.setprofile(count)
    return real(*arguments)

opening._migrate, opening.BATCH_ROWS = migrate, 30
print(flush=True)
sys.stdin.readline()
db = sys.argv[1]
# A SQLite file's child runs a `DirectStore`, so one in this process has the child's steps.
with BlockingCoordinator(DirectStore(db, db, False) if "child" in sys.argv else db) as host:
    host.session("new").add_items([{"n": 1}])
"""


@asyncio_only
@pytest.mark.parametrize(
    ("db", "steps_of", "steps"),
    [("v1-postgres", "host", 8), ("v1-sqlite", "host", 6), ("v1-sqlite", "child", 8)],
    indirect=["db"],
)
async def test_a_migration_survives_a_kill_at_every_step(db, expected, steps_of, steps):
    kills = 0
    while old_tables(db):
        kills += 1
        with python(MIGRATE, db, kills, steps_of) as worker:
            worker.stdin.close()
            assert worker.wait() == -9
    assert kills >= steps
    async with Coordinator(db) as host:
        found = await contents(host)
    assert found.keys() == expected.keys() and like(found, expected) == expected


def test_several_workers_start_at_once(db):
    add_old(db, {"long": chat(2_000)})
    with ExitStack() as stack:
        workers = [stack.enter_context(python(MIGRATE, db, 0)) for _ in range(4)]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            worker.stdin.close()
        assert [worker.wait() for worker in workers] == [0] * 4
    with BlockingCoordinator(db) as host:
        assert host.session("long").get_items() == chat(2_000)
        assert len(host.session("new").get_items()) == 4


@pytest.fixture
def held(monkeypatch):
    """Holds migrations before their first batch. Gives the events `arrived` and `go`."""
    arrived, go, batches = threading.Event(), threading.Event(), opening._batches

    def hold(converted):
        arrived.set()
        go.wait()
        yield from batches(converted)

    monkeypatch.setattr(opening, "_batches", hold)
    yield arrived, go
    go.set()


async def count_sessions(db, counts):
    async with Coordinator(db, limits=Limits(store_seconds=1)) as host:
        counts.append(len(await host.sessions()))


@asyncio_only
async def test_neither_migrating_nor_waiting_has_a_time_limit(db, held, caplog):
    (arrived, go), counts = held, []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(count_sessions, db, counts)
        await until(arrived.is_set)
        tasks.start_soon(count_sessions, db, counts)
        await until(lambda: "waiting for the worker" in caplog.text)
        await anyio.sleep(1)
        go.set()
    assert counts == [4, 4]


@asyncio_only
@pytest.mark.parametrize("db", ["v1-sqlite"], indirect=True)
@pytest.mark.parametrize("at", ["the first batch", "the last batch", "the commit"])
@pytest.mark.own_sqlite_process
async def test_a_migration_survives_a_failure_of_the_sqlite_process(db, expected, monkeypatch, at):
    def die(converted, real=opening._batches):
        [child] = set(sqlite_children()) - others
        if at != "the first batch":
            yield from real(converted)
        if at == "the commit":  # which then fails when it has written a part of the log
            resource.prlimit(child, resource.RLIMIT_FSIZE, (4_096, 4_096))
        else:
            os.kill(child, signal.SIGKILL)
        if at == "the first batch":
            yield from real(converted)

    others = set(sqlite_children())
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="could not migrate"):
        patch.setattr(opening, "_batches", die)
        BlockingCoordinator(db).open()
    assert old_tables(db) == OLD_TABLES
    async with Coordinator(db) as host:
        assert like(await contents(host), expected) == expected


async def test_cancelling_undoes_a_migration(db, held):
    (arrived, go), counts = held, []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(count_sessions, db, counts)
        await until(arrived.is_set)
        tasks.cancel_scope.cancel()
    go.set()
    run_sql(db, "DELETE FROM @sessions WHERE id = 'plain'")  # waits for the lock
    await count_sessions(db, counts)
    assert counts == [3]


@asyncio_only
async def test_an_old_workers_write_is_kept_or_fails(db):
    write = "UPDATE {}sessions SET touched = 5 WHERE id = 'plain'"
    write, found = write.format("coordinator_" if is_postgres(db) else ""), []

    async def migrate():
        async with Coordinator(db) as host:
            found.append((await host.session("plain").status()).last_write)

    with outsider(db) as old:
        old.execute("BEGIN")
        old.execute(write)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(migrate)
            await anyio.sleep(0.5)
            assert not found
            old.execute("COMMIT")
        assert found == [5]
        with pytest.raises((apsw.SQLError, psycopg.errors.UndefinedTable)):
            old.execute(write)


@pytest.mark.parametrize("db", ["v1-postgres"], indirect=True)
def test_a_migration_that_fails_says_why_and_changes_nothing(db):
    run_sql(db, "CREATE VIEW report AS SELECT id FROM @sessions")
    before = everything_stored(db)
    with pytest.raises(StoreError, match=r"could not migrate .* depend"):
        BlockingCoordinator(db).open()
    assert everything_stored(db) == before


@pytest.mark.parametrize("sessions", [1, 400])
@pytest.mark.own_sqlite_process
def test_memory_does_not_follow_the_database(db, sessions):
    add_old(db, {str(n): [user("x" * 100_000)] * (400 // sessions) for n in range(sessions)})
    others = set(sqlite_children())
    tracemalloc.start()
    try:
        with BlockingCoordinator(db):
            assert tracemalloc.get_traced_memory()[1] < 20e6
            for child in set(sqlite_children()) - others:
                status = Path(f"/proc/{child}/status").read_text()
                assert int(status.partition("VmHWM:")[2].split()[0]) < 90_000  # KiB
    finally:
        tracemalloc.stop()


def test_the_command_line_migrates(db):
    command = [sys.executable, "-m", "coordinator", "sessions", "--json", "--db", db]
    assert len(subprocess.check_output(command).splitlines()) == 4
    assert old_tables(db) == set()
