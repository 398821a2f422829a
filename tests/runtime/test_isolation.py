"""No session harms another, and what is deleted goes: through a real host, on both stores."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

from coordinator import Coordinator, Limits, SessionDamaged, StoreUnavailable
from coordinator.blocking import BlockingCoordinator
from coordinator.runtime.lanes import MAX_BYTES
from coordinator.runtime.replica import PART_ROWS
from coordinator.stores.protocol import size_of
from tests.support import assistant, call, chat, gather, output, user
from tests.support.databases import (
    Watched,
    everything_stored,
    is_postgres,
    on_disk,
    on_small_disk,
    outsider,
    python,
    row_counts,
    until,
)

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

LONG = [user(f"SECRET {n}") for n in range(2 * PART_ROWS + 1)]
"""Goes in three parts, and takes several steps to sweep."""

DELETIONS = {
    "clear": lambda host: host.session("big").clear_session(),
    "truncate": lambda host: host.session("big").truncate(1),
    "delete": lambda host: host.session("big").delete(),
    "prefix": lambda host: host.delete("b"),
    "expire": lambda host: host.expire(0),
}


@asyncio_only
@pytest.mark.parametrize("deletion", DELETIONS)
async def test_a_large_deletion_is_at_once_and_others_write_between_its_steps(any_db, deletion):
    store, second, steps = Watched(any_db), Watched(any_db), []
    store.sweep = second.sweep = lambda: False

    def step():
        steps.append(store.real.sweep() and len(store.batches))
        return bool(steps[-1])

    async with Coordinator(store) as host, Coordinator(second) as other:
        await host.session("big").add_items(LONG)
        assert await other.session("big").get_items() == LONG
        await DELETIONS[deletion](host)
        for session in (host.session("big"), other.session("big")):
            assert await session.get_items() == await session.transcript() == []
            assert (await session.export()).items == []
        assert row_counts(any_db)[1] == len(LONG)

        store.sweep = step
        await host.session("small").set_metadata({"wakes": "the sweeper"})
        while all(steps):
            await host.session("small").add_items(chat(1))
        assert steps[0] < steps[1]  # commits came between them
    assert b"SECRET" not in everything_stored(any_db)


async def test_a_locked_session_waits_and_fails_alone(postgres_url):
    async with Coordinator(postgres_url, limits=Limits(store_seconds=1)) as host:
        sessions = [host.session(str(n)) for n in range(50)]
        await gather(*(session.add_items(chat(1)) for session in sessions))
        with outsider(postgres_url) as other:
            other.execute("SELECT FROM coordinator_heads WHERE id = '0' FOR UPDATE")
            locked, *rest = await gather(*(session.add_items(chat(1)) for session in sessions))
            assert isinstance(locked, StoreUnavailable) and "'0' locked" in str(locked)
            assert rest == [None] * 49
            assert other.execute("SELECT FROM pg_locks WHERE NOT granted").fetchall() == []
        await sessions[0].add_items(chat(1))
        assert {info.items for info in await host.sessions()} == {4}


@asyncio_only
async def test_large_items_that_arrive_together_go_in_bounded_batches(any_db):
    store, large = Watched(any_db), [user("x" * (MAX_BYTES + 1))]
    async with Coordinator(store) as host:
        writes = [host.session(str(n)).add_items(large) for n in range(8)]
        assert await gather(*writes, host.session("small").add_items(chat(1))) == [None] * 9
        assert await host.session("7").get_items() == large
    assert max(sum(map(size_of, batch)) for batch in store.batches) < 2.1 * MAX_BYTES


DAMAGE = {
    "missing item": (
        "DELETE FROM log_slots WHERE instr(body, CAST('BROKEN' AS BLOB))",
        "DELETE FROM coordinator_rows WHERE position('BROKEN' IN body) > 0",
    ),
    "corrupt item": (
        "UPDATE log_slots SET body = CAST(replace(body, 'BROKEN', 'BR0KEN') AS BLOB)"
        " WHERE instr(body, CAST('BROKEN' AS BLOB))",
        "UPDATE coordinator_rows SET body = body || 'x' WHERE position('BROKEN' IN body) > 0",
    ),
    "corrupt head": (
        "UPDATE heads SET head_v3 = x'c1c1c1c1c1' WHERE id = 'bad'",
        "UPDATE coordinator_heads SET head = 'rubbish' WHERE id = 'bad'",
    ),
}


def damage(db, kind):
    with BlockingCoordinator(db) as host:
        for name in ("a", "z"):
            host.session(name).add_items(chat(2))
        host.session("bad").add_items([user("SECRET"), assistant("BROKEN"), user("SECRET")])
    with outsider(db) as other:
        other.execute(DAMAGE[kind][is_postgres(db)])


@asyncio_only
@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("cure", ["clear_session", "delete"])
async def test_a_damaged_session_is_named_and_can_be_cleared(any_db, kind, cure):
    damage(any_db, kind)
    async with Coordinator(any_db) as host:
        bad = host.session("bad")
        *errors, fine = await gather(
            bad.get_items(), bad.transcript(), bad.export(), host.session("z").get_items()
        )
        assert [(type(error), "'bad'" in str(error)) for error in errors] == [
            (SessionDamaged, True)
        ] * 3
        assert fine == chat(2)
        listed = {info.session_id: info.damaged for info in await host.sessions()}
        assert listed == {"a": False, "bad": kind == "corrupt head", "z": False}
        await getattr(bad, cure)()
        await bad.add_items(chat(1))
        assert await bad.get_items() == chat(1)
    assert b"SECRET" not in everything_stored(any_db)


def test_an_export_goes_on_past_a_damaged_session(any_db, tmp_path):
    damage(any_db, "corrupt head")
    command = [sys.executable, "-m", "coordinator", "export", tmp_path / "all.jsonl"]
    result = subprocess.run([*command, "--db", any_db], capture_output=True, text=True)
    assert result.returncode == 1 and "'bad'" in result.stderr
    assert len((tmp_path / "all.jsonl").read_text().splitlines()) == 2


async def test_a_plain_should_compact_that_blocks_holds_up_nobody(open_host, any_db, client):
    asked, go = threading.Event(), threading.Event()

    def should_compact(context):
        if context.session_id == "slow":
            asked.set()
            assert go.wait(60)
        return True

    async with open_host(any_db, should_compact=should_compact) as host:
        slow, other = host.session("slow"), host.session("other")
        try:
            for session in (slow, other):
                for _ in range(3):
                    await session.respond(client, "q", model="m")
                await until(asked.is_set)
            await until(lambda: host.stats().compactions_applied)
            assert not (await slow.status()).covers and (await other.status()).covers
        finally:
            go.set()
        await host.idle()
        assert (await slow.status()).covers


FILL_THE_DISK = """
import sys
from coordinator import StoreError
from coordinator.blocking import BlockingCoordinator
path, items = sys.argv[1] + "/sessions.db", [{"role": "user", "content": "x" * 2_000}] * 10

def fill(host, prefix):
    for n in range(10**6):
        try:
            host.session(f"{prefix}{n}").add_items(items)
        except StoreError as error:
            assert "full" in str(error), error
            return n

with BlockingCoordinator(path) as host:
    count = fill(host, "a")
    assert host.session("a0").pop_item() == items[0]
    host.session("a1").clear_session()
    assert host.session("a2").delete()
    assert host.expire(0) == count - 1
with BlockingCoordinator(path) as host:
    assert fill(host, "b") > 0.7 * count
"""


def test_a_full_disk_still_takes_deletions_which_make_room(tmp_path):
    on_small_disk(FILL_THE_DISK, tmp_path)


# A write that goes in parts


async def write_long(host, how):
    if how == "add_items":
        return await host.session("big").add_items(LONG)
    async with Coordinator(":memory:") as source:
        await source.session("big").add_items(LONG)
        archive = await source.session("big").export()
    return await host.session("big").restore(archive)


@asyncio_only
@pytest.mark.parametrize("how", ["add_items", "restore"])
async def test_readers_see_none_of_a_write_in_parts_or_all_of_it(any_db, how):
    store, seen = Watched(any_db), []
    with BlockingCoordinator(any_db) as reader:

        def commit_and_look(writes):
            refused, session = store.real.commit(writes), reader.session("big")
            counts = [len(session.get_items()), len(session.transcript()), session.status().items]
            seen.append({*counts, reader.sessions()[0].items})
            return refused

        store.faults = [commit_and_look] * 3
        async with Coordinator(store) as host:
            await write_long(host, how)
        assert seen == [{0}, {0}, {len(LONG)}]
        assert reader.session("big").get_items() == LONG


@asyncio_only
@pytest.mark.parametrize("how", ["add_items", "restore"])
@pytest.mark.parametrize("parts_before", [1, 2])
async def test_a_write_in_parts_survives_another_workers_write(any_db, how, parts_before):
    store, theirs = Watched(any_db), chat(1) if how == "add_items" else []

    def overtake(writes):
        with BlockingCoordinator(any_db) as other:
            other.session("big").add_items(theirs)
            other.session("big").set_metadata({"by": "other"})
        return store.real.commit(writes)

    store.faults = [*[store.real.commit] * parts_before, overtake]
    async with Coordinator(store) as host:
        await write_long(host, how)
        assert host.stats().conflicts == 1
        assert await host.session("big").get_items() == theirs + LONG
        assert await host.session("big").metadata() == {"by": "other"}
    assert row_counts(any_db) == [1, len(theirs + LONG) + 1, 0]


DIE_HALFWAY = """
import os, signal, sys
from coordinator.blocking import BlockingCoordinator
from coordinator.stores import store_for
store, how = store_for(sys.argv[1]), sys.argv[2]

def die_after(call):
    def dying(*arguments):
        if call(*arguments) is not False:  # a sweep that found nothing does not count
            os.kill(os.getpid(), signal.SIGKILL)
        return False
    return dying

with BlockingCoordinator(":memory:") as source, BlockingCoordinator(store) as host:
    items = [{"role": "user", "content": "SECRET"}] * 4_001
    source.session("big").add_items(items)
    session = host.session("big")
    if how == "delete":
        session.add_items(items)
        store.sweep = die_after(store.sweep)
        session.delete()
    else:
        store.commit = die_after(store.commit)
        getattr(session, how)(items if how == "add_items" else source.session("big").export())
"""


@pytest.mark.parametrize("how", ["add_items", "restore"])
def test_a_write_in_parts_that_is_killed_shows_nothing_and_is_swept(any_db, how):
    with python(DIE_HALFWAY, any_db, how) as worker:
        assert worker.wait() == -9
    assert on_disk(any_db, "SECRET")
    with BlockingCoordinator(any_db) as host:
        session = host.session("big")
        assert session.get_items() == session.transcript() == []
        session.add_items(chat(1))
        assert session.get_items() == chat(1)
    assert row_counts(any_db) == [1, 2, 0]
    assert not on_disk(any_db, "SECRET")


# Deletion


async def test_deleted_text_leaves_the_disk_although_its_worker_was_killed(any_db):
    with python(DIE_HALFWAY, any_db, "delete") as worker:
        assert worker.wait() == -9
    assert on_disk(any_db, "SECRET")
    async with Coordinator(any_db) as host:
        assert await host.sessions() == await host.session("big").get_items() == []
        await until(lambda: not on_disk(any_db, "SECRET"))


@asyncio_only
@pytest.mark.parametrize("how", ["erase", "truncate", "delete"])
async def test_no_copy_of_a_deleted_item_is_left(open_host, any_db, how):
    async with open_host(any_db) as host:
        session = host.session("s")
        await session.add_items([*chat(1), user("SECRET card"), call("c"), output("c")])
        async with session.turn("q") as turn:
            sent = [*turn.input[:2], user("SECRET ****"), *turn.input[3:]]
            await turn.record({"output": [assistant("a")]}, sent=sent)
        for n in range(3):
            await session.add_items(chat(2, n))
            await session.compact()
        assert "SECRET" in str(await session.get_items())
        await (session.delete() if how == "delete" else getattr(session, how)(3))
        assert "SECRET" not in str([await session.export(), await session.get_items()])
    stored = everything_stored(any_db)
    assert b"SECRET" not in stored and b"sim-compacted" not in stored
    assert (b'"a0"' in stored) == (how != "delete")


@asyncio_only
async def test_deleting_leaves_no_row(open_host, any_db):
    async with open_host(any_db) as host:
        for name in ("alone", "user/1", "user/2"):
            session = host.session(name)
            await session.add_items(chat(3), key="k")
            await session.set_metadata({"title": "t"})
            await session.compact()
        await host.session("user/2").clear_session()
        assert await host.session("alone").delete()
        assert await host.delete("user/") == 2
    assert row_counts(any_db) == [0, 0, 0]


@asyncio_only
async def test_clearing_an_unknown_session_makes_no_row(open_host, any_db):
    async with open_host(any_db) as host:
        session = host.session("unknown")
        await session.clear_session()
        assert await session.pop_item() is None and not await session.delete()
    assert row_counts(any_db) == [0, 0, 0]


async def disk_after(open_host, db, turns):
    """The bytes in use once the session has this many turns, with a compaction every fifth."""
    async with open_host(db) as host:
        session = host.session("s")
        for n in range((await session.status()).items // 2, turns, 5):
            asked = [user(f"{k} {'question ' * 50}") for k in range(n, n + 5)]
            await session.add_items([i for q in asked for i in (q, assistant("answer " * 200))])
            await session.compact()
    if not is_postgres(db):
        return Path(db).stat().st_size
    with outsider(db) as other:
        return other.execute("SELECT sum(octet_length(body)) FROM coordinator_rows").fetchone()[0]


@asyncio_only
async def test_the_disk_grows_linearly_under_repeated_compaction(open_host, any_db):
    first, second = [await disk_after(open_host, any_db, turns) for turns in (40, 160)]
    assert second < 5 * first
