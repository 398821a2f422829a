"""A commit that may have landed is never reported as refused, and a full server says what to do."""

import socket
import threading
from contextlib import closing, suppress

import apsw
import psycopg
import pytest

from coordinator import Coordinator, Limits, StoreError, StoreUnavailable
from coordinator.blocking import BlockingCoordinator
from coordinator.stores import Read, Write
from coordinator.stores.sqlite import writing
from tests.support import gather, user
from tests.support.databases import Watched, on_small_disk, opened, outsider
from tests.support.postgres import find_program


class Relay:
    """Stands before a real server. Once armed, it puts an error in place of the answer to one
    COMMIT, as the server would if it failed just after the commit had reached its disk."""

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port, self.errors = self._listener.getsockname()[1], []
        threading.Thread(target=self._accept, daemon=True).start()

    def arm(self, severity, code):
        fields = f"S{severity}\0V{severity}\0C{code}\0Mit broke\0\0".encode()
        self.errors.append(b"E" + (len(fields) + 4).to_bytes(4) + fields)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self._port)),
                )
                for carry in (self._requests, self._answers):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    def _requests(self, client, server):
        with suppress(OSError), client, server:
            while data := client.recv(2**16):
                server.sendall(data)

    def _answers(self, client, server):
        with suppress(OSError), server.makefile("rb") as answers:
            while header := answers.read(5):
                body = answers.read(int.from_bytes(header[1:]) - 4)
                if body == b"COMMIT\0" and self.errors:
                    client.sendall(self.errors.pop())
                    break
                client.sendall(header + body)
            client.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relayed(postgres, postgres_url):
    with closing(Relay(postgres.port)) as relay:
        url = postgres_url.replace(f":{postgres.port}/", f":{relay.port}/")
        yield relay, Watched(f"{url}&sslmode=disable&gssencmode=disable")


@pytest.mark.parametrize(
    ("severity", "code"),
    [("PANIC", "53100"), ("PANIC", "58030"), ("FATAL", "53200"), ("ERROR", "XX000")],
)
def test_an_error_in_place_of_the_commits_answer_is_looked_up(relayed, severity, code):
    relay, store = relayed

    def fail(writes):
        relay.arm(severity, code)
        return store.real.commit(writes)

    store.faults = [fail]
    with BlockingCoordinator(store) as host:
        host.session("s").add_items([user("once")])
        assert host.session("s").get_items() == [user("once")]
    assert not relay.errors


def test_a_refused_login_on_the_retry_leaves_the_commit_in_doubt(postgres, postgres_url):
    role = postgres_url.partition("schema=")[2]
    store = Watched(postgres_url.replace("//tests:", f"//{role}:"))

    def lose(writes):
        store.real.commit(writes)
        admin.execute(f"ALTER ROLE {role} PASSWORD 'changed'")
        store.real.interrupt()
        raise StoreUnavailable("the connection dropped")

    store.faults = [lose]
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD '{admin.info.password}'")
        with (
            BlockingCoordinator(store) as host,
            pytest.raises(StoreUnavailable, match="authentication failed"),
        ):
            host.session("s").add_items([user("landed")])


def test_an_error_before_the_commit_is_a_refusal(postgres_url):
    with BlockingCoordinator(postgres_url, limits=Limits(store_seconds=60)) as host:
        with outsider(postgres_url) as other:
            other.execute("ALTER TABLE coordinator_rows ADD CHECK (false)")
        with pytest.raises(StoreError) as raised:
            host.session("s").add_items([user("refused")])
        assert not isinstance(raised.value, StoreUnavailable)
        assert host.session("s").get_items() == []


@pytest.mark.parametrize("error", [apsw.CorruptError, apsw.NotADBError, apsw.CantOpenError])
def test_a_sqlite_error_after_the_commit_is_in_doubt(monkeypatch, error):
    def commit(db, writes, real=writing.commit):
        real(db, writes)
        raise error("it broke")

    monkeypatch.setattr(writing, "commit", commit)
    with opened(":memory:") as store:  # which runs here the code that a file's child runs
        with pytest.raises(StoreUnavailable):
            store.commit([Write("s", 0, 1, 0.0, 5, b"head")])
        assert store.read([Read("s")])[0].head == b"head"


@pytest.mark.anyio
async def test_a_stores_senseless_answer_doubles_no_write():
    store = Watched(":memory:")
    async with Coordinator(store) as host:
        sessions = [host.session(name) for name in "ab"]
        await gather(*(session.get_items() for session in sessions))
        store.faults = [lambda writes: store.real.commit(writes) or None]
        await gather(*(session.add_items([user("once")]) for session in sessions))
        assert [await session.get_items() for session in sessions] == [[user("once")]] * 2


FILL_THE_LOG_DISK = """
import sys
from pathlib import Path
import pytest
from coordinator import StoreUnavailable
from coordinator.stores import Write
from tests.support.databases import opened
from tests.support.postgres import Server

disk = Path(sys.argv[1])
with Server.throwaway("--wal-segsize=1", f"--waldir={disk}/log") as server:
    with opened(server.url) as store, pytest.raises(StoreUnavailable):
        for n in range(1_000):
            store.commit([Write(str(n), 0, 1, 0.0, n, b"", [(1, bytes(30_000))])])
    assert "PANIC:  could not write" in (server.folder / "log").read_text()
"""


def test_a_server_that_panics_on_a_full_log_disk_leaves_the_commit_in_doubt(tmp_path):
    find_program("initdb")
    on_small_disk(FILL_THE_LOG_DISK, tmp_path)


FILL_THE_DATA_DISK = """
import itertools, sys
from datetime import timedelta
from pathlib import Path
import psycopg, pytest
from coordinator import StoreError
from coordinator.blocking import BlockingCoordinator
from tests.support.postgres import Server

disk, items = Path(sys.argv[1]), [{"role": "user", "content": "x" * 6_000}] * 10
(disk / "tables").mkdir()
(disk / "other file").write_bytes(bytes(2**19))
with Server.throwaway() as server, psycopg.connect(server.url, autocommit=True) as admin:
    admin.execute(f"CREATE TABLESPACE small LOCATION '{disk}/tables'")
    admin.execute("ALTER DATABASE postgres SET default_tablespace = small")
    with BlockingCoordinator(server.url) as host:
        with pytest.raises(StoreError, match="No space"):
            for count in itertools.count():
                host.session(str(count)).add_items(items)
        deletions = [
            host.session("0").pop_item,
            host.session("1").clear_session,
            host.session("2").delete,
            lambda: host.expire(timedelta(microseconds=1)),
        ]
        for delete in deletions:
            with pytest.raises(StoreError, match="free or add .* delete or expire .* VACUUM"):
                delete()
        assert host.session("0").get_items() == items
        (disk / "other file").unlink()
        for delete in deletions:
            delete()
    admin.execute("VACUUM coordinator_rows, coordinator_heads")
    with BlockingCoordinator(server.url) as host:
        assert host.sessions() == []
        for n in range(count):
            host.session(str(n)).add_items(items)
"""


def test_a_full_data_disk_says_how_to_get_room_and_that_works(tmp_path):
    find_program("initdb")
    on_small_disk(FILL_THE_DATA_DISK, tmp_path)


@pytest.mark.anyio
async def test_a_failed_write_that_lands_late_is_not_taken_for_the_next_one(sqlite_path):
    store, held = Watched(sqlite_path), []

    def go_unanswered(writes):
        held.extend(writes)
        raise StoreUnavailable("no answer")

    def refuse(writes):
        raise StoreError("refused")

    def let_the_first_land(writes):
        store.real.commit(held)
        raise StoreUnavailable("no answer")

    async with Coordinator(store) as host:
        session = host.session("s")
        await session.add_items([user("first")])
        store.faults += [go_unanswered, refuse]
        with pytest.raises(StoreUnavailable):
            await session.add_items([user("late")])
        store.faults.append(let_the_first_land)
        await session.add_items([user("acknowledged")])
    async with Coordinator(sqlite_path) as host:
        assert (await host.session("s").get_items())[-1] == user("acknowledged")
