"""Both stores: the conformance suite, several workers, deletion and faults."""

import random
import re
import stat
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import apsw
import pytest

from coordinator import (
    Coordinator,
    Limits,
    OriginalsDropped,
    Reason,
    SessionCleared,
    Skipped,
    StoreError,
    StoreUnavailable,
)
from coordinator.blocking import BlockingCoordinator
from coordinator.runtime import Runtime
from coordinator.stores import Write, store_for
from coordinator.stores.sqlite.direct import DirectStore
from coordinator.testing import folded_texts, texts
from coordinator.testing.conformance import StoreConformance
from tests.support import assistant, chat, during_compaction, gather, user
from tests.support.databases import everything_stored

pytestmark = pytest.mark.anyio


class TestConformance(StoreConformance):
    @pytest.fixture
    def make_store(self, any_db):
        return lambda: store_for(any_db)


class Spy:
    """Stands between a host and a real store."""

    def __init__(self, db):
        self.real, self.fetched, self.faults = store_for(db), 0, []
        for name in ("open", "close", "interrupt", "stale", "sessions", "sweep"):
            setattr(self, name, getattr(self.real, name))

    def read(self, reads):
        pages = self.real.read(reads)
        self.fetched += sum(len(page.rows) for page in pages)
        return pages

    def commit(self, writes):
        if not self.faults:
            return self.real.commit(writes)
        self.faults.pop(0)(lambda: self.real.commit(writes))
        raise StoreUnavailable("the connection dropped")


async def test_a_worker_fetches_only_what_it_needs(open_host, any_db):
    spy = Spy(any_db)
    async with open_host(any_db) as writer, open_host(spy) as reader:
        await writer.session("s").add_items(chat(300))
        await writer.session("s").compact()
        window = await reader.session("s").get_items()
        assert spy.fetched == 1 + len(window) < 600  # the checkpoint, and the rows that it names
        spy.fetched = 0
        for n in range(5):
            await writer.session("s").add_items(chat(1, n))
            assert await reader.session("s").get_items() == await writer.session("s").get_items()
    assert spy.fetched == 5 * 2


@pytest.mark.parametrize("seed", range(3))
async def test_a_read_sees_every_workers_last_write(open_host, any_db, seed):
    dice, expected = random.Random(seed), []
    async with open_host(any_db) as one, open_host(any_db) as two:
        for n in range(120):
            session = dice.choice([one, two]).session("s")
            action = dice.choice(["add", "add", "add", "pop", "pop", "compact", "undo", "clear"])
            if action == "add":
                await session.add_items([assistant(str(n))])
                expected.append(str(n))
            elif action == "pop":
                assert texts(filter(None, [await session.pop_item()])) == expected[-1:]
                del expected[-1:]
            elif action == "clear":
                await session.clear_session()
                expected = []
            else:
                await (session.compact if action == "compact" else session.undo_compaction)()
            window = await dice.choice([one, two]).session("s").get_items()
            assert folded_texts(window) + texts(window) == expected


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("overtaken", [False, True])
async def test_a_commit_whose_answer_is_lost_happens_once(open_host, any_db, landed, overtaken):

    def fault(commit):
        if landed:
            commit()
        if overtaken:
            with BlockingCoordinator(any_db) as other:
                other.session("s").add_items([user("theirs")])

    spy = Spy(any_db)
    spy.faults = [fault]
    async with open_host(spy) as host:
        await host.session("s").add_items([user("mine")])
        stored = texts(await host.session("s").get_items())
    assert sorted(stored) == ["mine", "theirs"][: 1 + overtaken]


async def test_a_locked_file_gives_a_typed_error_and_then_recovers(open_host, sqlite_path):
    async with open_host(limits=Limits(store_seconds=0.5)) as host:
        session = host.session("s")
        await session.add_items([user("before")])
        with closing(apsw.Connection(sqlite_path)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreUnavailable, match="locked"):
                await session.add_items([user("during")])
        await session.add_items([user("after")], key="k")
        assert texts(await session.get_items()) in (
            ["before", "after"],
            ["before", "during", "after"],
        )


async def test_a_full_file_fails_only_the_write_that_does_not_fit(sqlite_path):
    class Small(DirectStore):
        def open(self):
            super().open()
            with self.database.reading() as db:
                db.pragma("max_page_count", 50)

    async with Coordinator(Small(sqlite_path, sqlite_path, True)) as host:
        a, b = host.session("a"), host.session("b")
        full, fine = await gather(a.add_items([user("x" * 10**6)]), b.add_items(chat(1)))
        assert isinstance(full, StoreError) and "full" in str(full) and fine is None
        await a.add_items(chat(1))
        assert await a.get_items() == await b.get_items() == chat(1)


async def test_the_file_is_private_and_durable(open_host, sqlite_path):
    async with open_host() as host:
        await host.session("s").add_items(chat(1))
        modes = [stat.S_IMODE(p.stat().st_mode) for p in Path(sqlite_path).parent.iterdir()]
        assert modes == [0o600] * 3
    settings = "SELECT * FROM pragma_journal_mode, pragma_synchronous"
    with closing(DirectStore(sqlite_path, sqlite_path, False)) as store:  # what the child runs
        store.open()
        with store.database.reading() as db:
            assert db.execute(settings).get == ("wal", 2)


def test_every_durable_write_is_flushed_whatever_came_before(sqlite_path):
    with closing(DirectStore(sqlite_path, sqlite_path, True)) as store:
        store.open()
        for version, durable in enumerate([False, True, False, True, True]):
            store.commit([Write("s", version, version + 1, 0.0, 7, b"head", durable=durable)])
            with store.database.reading() as db:
                assert (db.pragma("synchronous") == 2) == durable


OPEN_ON_CUE = """
import sys
from coordinator.blocking import BlockingCoordinator
print("ready", flush=True)
sys.stdin.readline()
with BlockingCoordinator(sys.argv[1]) as host:
    for n in range(20):
        host.session("s").add_items([{"n": n}])
"""


def python(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_eight_processes_open_a_new_store_at_once(open_host, any_db):
    workers = [python(OPEN_ON_CUE, any_db) for _ in range(8)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait() for worker in workers] == [0] * 8
    async with open_host(any_db) as host:
        assert len(await host.session("s").get_items()) == 160


DIE_WHILE_STORING = """
import os, signal, sys
from coordinator import Summary
from coordinator.blocking import BlockingCoordinator
from coordinator.stores.sqlite.direct import DirectStore

class Dying(DirectStore):
    def commit(self, writes):
        if not writes[0].rows:
            return super().commit(writes)
        if sys.argv[2] == "before the commit":
            with self.database.reading() as db:
                db.set_commit_hook(die)
        super().commit(writes)
        die()

class Compactor:
    async def compact(self, items):
        return Summary([{"role": "assistant", "content": "summary"}])

def die():
    os.kill(os.getpid(), signal.SIGKILL)

with BlockingCoordinator(Dying(sys.argv[1], sys.argv[1], False), compactor=Compactor()) as host:
    host.session("s").compact()
"""


@pytest.mark.parametrize("at", ["before the commit", "after the commit"])
async def test_kill_9_while_a_result_is_stored(open_host, sqlite_path, at):
    async with open_host() as host:
        await host.session("s").add_items(chat(3))
    with python(DIE_WHILE_STORING, sqlite_path, at) as worker:
        assert worker.wait() == -9
    async with open_host() as host:
        window = [assistant("summary")] if at == "after the commit" else chat(3)
        assert await host.session("s").get_items() == window
        assert await host.session("s").transcript() == chat(3)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_deleted_text_is_gone_from_the_store(open_host, any_db):
    dice, live = random.Random(0), {}
    async with open_host(any_db) as host:

        async def churn(name):
            session = host.session(name)
            for n in range(100):
                mark = f"<item {name}.{n}>"
                await session.add_items([user(mark * dice.choice([1, 3, 10, 60] * 5 + [900]))])
                live.setdefault(name, []).append(mark)
                if dice.random() < 0.02:
                    await session.compact()
                while live[name] and dice.random() < 0.3:
                    await session.pop_item()
                    live[name].pop()
            if dice.random() < 0.5:
                await session.clear_session()
                live[name] = []

        await gather(*(churn(str(n)) for n in range(100)))
    found = set(re.findall(rb"<item \d+\.\d+>", everything_stored(any_db)))
    assert found == {mark.encode() for marks in live.values() for mark in marks}


async def test_a_file_reuses_the_room_of_deleted_text(open_host, sqlite_path):
    sizes = []
    for _ in range(3):
        async with open_host() as host:
            await host.session("s").clear_session()
        async with open_host() as host:  # closing finished the sweep, which frees the room
            await host.session("s").add_items(chat(200, padding=2_000))
        sizes.append(Path(sqlite_path).stat().st_size)
    assert sizes[2] < sizes[0] * 1.1


async def test_dropped_originals_are_a_floor(open_host, any_db):
    async with open_host(any_db) as host, open_host(any_db) as other:
        session = host.session("s")
        await session.add_items([user("q"), assistant("ORIGINAL")])
        assert await session.drop_originals() == 0
        await session.compact()
        await session.add_items(chat(1))
        await session.compact()
        window = await other.session("s").get_items()
        assert await session.drop_originals() == 4
        assert await other.session("s").get_items() == window
        await other.session("s").add_items(chat(1, 1))
        await other.session("s").compact()
        assert await session.transcript() == chat(1, 1)
        assert [await session.pop_item(), await session.pop_item()] == chat(1, 1)[::-1]
        for past_the_floor in (session.pop_item, session.undo_compaction, session.rebuild):
            with pytest.raises(OriginalsDropped):
                await past_the_floor()
        assert await session.get_items() == window
    assert b"ORIGINAL" not in everything_stored(any_db)


class Yesterday(Runtime):
    def now(self):
        return super().now() - 86_400


async def test_expiry_beside_a_live_worker(open_host, any_db, service):
    async with open_host(any_db, runtime=Yesterday) as old, open_host(any_db) as host:
        names = [f"old{n:03}" for n in range(600)]
        await gather(*(old.session(name).add_items(chat(1)) for name in names))
        await host.session("new").add_items(chat(1))
        assert [info.session_id for info in await host.sessions()] == ["new", *names]
        assert [i.session_id for i in await host.sessions(after="new", limit=2)] == names[:2]

        async def expire_and_make_again():
            assert await host.expire(timedelta(hours=1)) == 600
            await host.session("old000").add_items(chat(1))

        with pytest.raises(SessionCleared):
            async with old.session("old001").turn("spans the expiry"):
                outcome = await during_compaction(
                    service, old.session("old000"), expire_and_make_again
                )
        assert outcome == Skipped(Reason.STALE)
        assert await old.session("old002").get_items() == []
        assert [(i.session_id, i.covers) for i in await host.sessions()] == [
            ("new", 0),
            ("old000", 0),
        ]
