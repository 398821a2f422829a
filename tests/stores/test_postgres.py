"""What can go wrong only with a server."""

import os
import signal
import subprocess
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import psycopg
import pytest

from coordinator import Coordinator, IncompatibleStore, Limits, StoreError, StoreUnavailable
from coordinator.stores import store_for
from coordinator.stores.protocol import Refusal, Write
from coordinator.testing import texts
from coordinator.testing.conformance import StoreConformance
from tests.support import assert_nothing_lost, chat, gather, user
from tests.support.postgres import PASSWORD, Server, find_program, free_port

pytestmark = pytest.mark.anyio

OTHERS = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid != pg_backend_pid()"


def sql(server, statement):
    with psycopg.connect(server.url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def test_a_late_copy_of_a_refused_first_write_cannot_undo_a_delete(postgres_url):
    late = Write("s", 0, 1, 0.0, 111, b"late", [(1, b"item")])
    with closing(store_for(postgres_url)) as store:
        store.open()
        assert store.commit([Write("s", 0, 7, 0.0, 222, b"rival")]) == {}
        assert store.commit([late]) == {"s": Refusal.CONFLICT}
        assert store.commit([Write("s", 7, 0, 0.0, 222, None)]) == {}
        assert store.commit([late]) == {"s": Refusal.CONFLICT}
        assert store.commit([Write("s", 0, 1, 0.0, 333, b"new")]) == {}


@pytest.mark.parametrize("fault", ["dropped connections", "restart"])
async def test_writes_go_through_faults_exactly_once(open_host, postgres, postgres_url, fault):
    done = anyio.Event()

    async def write(session):
        count = 0
        while not done.is_set():
            await session.add_items([user(str(count))])
            count += 1
        assert texts(await session.transcript()) == [str(n) for n in range(count)]

    async def disturb():
        if fault == "restart":
            await anyio.to_thread.run_sync(postgres.restart)
        for _ in range(20):
            await anyio.to_thread.run_sync(
                sql, postgres, f"SELECT pg_terminate_backend(pid) {OTHERS}"
            )
        done.set()

    async with open_host(postgres_url, limits=Limits(store_seconds=60)) as host:
        results = await gather(disturb(), *(write(host.session(str(n))) for n in range(20)))
    assert set(results) == {None}


async def test_a_frozen_server_gives_a_typed_error_and_then_recovers(
    open_host, postgres, postgres_url
):
    async with open_host(postgres_url, limits=Limits(store_seconds=1)) as host:
        session = host.session("s")
        await session.add_items([user("before")])
        [(backend,)] = sql(postgres, f"SELECT pid {OTHERS} ORDER BY backend_start DESC LIMIT 1")
        os.kill(backend, signal.SIGSTOP)
        try:
            with pytest.raises(StoreUnavailable):
                await session.add_items([user("given up")])
            await session.add_items([user("after")])
        finally:
            os.kill(backend, signal.SIGCONT)
        assert texts(await session.get_items()) == ["before", "after"]


async def test_workers_batches_do_not_deadlock(open_host, postgres, postgres_url):
    names = [str(n) for n in range(50)]
    async with open_host(postgres_url) as one, open_host(postgres_url) as two:
        for _ in range(10):
            writes = [(one, name) for name in names] + [(two, name) for name in reversed(names)]
            await gather(*(host.session(name).add_items([user("x")]) for host, name in writes))
        assert {info.items for info in await one.sessions()} == {20}
    assert "deadlock detected" not in (postgres.folder / "log").read_text()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tests:wrong-{password}@127.0.0.1:{port}/postgres",
        "postgresql://tests:{password}@127.0.0.1:{port}/missing",
        "postgresql://tests:{password}%zz@127.0.0.1:{port}/postgres",
        "postgresql://tests:x@{password}@127.0.0.1:{port}/postgres",
        "postgresql://127.0.0.1:{port}/postgres?user=tests&password={password}&bogus=1",
        "postgresql://tests:{password}@127.0.0.1:{closed}/postgres",
    ],
)
async def test_no_error_shows_the_password(postgres, url):
    url = url.format(password=PASSWORD, port=postgres.port, closed=free_port())
    with pytest.raises(StoreError) as raised:
        async with Coordinator(url, limits=Limits(store_seconds=0.3)):
            pass
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(("query", "cause"), [("ssl=require", "sslmode="), ("pool=5", "'pool'")])
async def test_an_unknown_option_is_named(postgres, query, cause):
    with pytest.raises(StoreError, match=cause):
        async with Coordinator(f"{postgres.url}?{query}"):
            pass


def new_database(server, options="", settings=()):
    name = f"db_{uuid.uuid4().hex}"
    sql(server, f"CREATE DATABASE {name} TEMPLATE template0 LOCALE 'C' {options}")
    for setting in settings:
        sql(server, f"ALTER DATABASE {name} SET {setting}")
    return f"{server.url.removesuffix('postgres')}{name}"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1", "EUC_JP"])
async def test_any_server_encoding(open_host, postgres, encoding):
    url, name = new_database(postgres, f"ENCODING {encoding}"), "é\U0001f600"
    async with open_host(url) as one, open_host(url) as two:
        for n in range(6):
            await (one, two)[n % 2].session(name).add_items([user(f"\u4e16{n}")])
        assert [(i.session_id, i.items) for i in await one.sessions()] == [(name, 6)]


ODD_DEFAULTS = [
    "default_transaction_isolation = serializable",
    "search_path = trap, pg_catalog",
    "statement_timeout = 20",
    "lock_timeout = 1",
    "idle_in_transaction_session_timeout = 1",
    "synchronous_commit = off",
    "bytea_output = escape",
    "client_encoding = LATIN1",
    "extra_float_digits = -15",
    "standard_conforming_strings = off",
]
SPY_ON_COMMITS = """
SET statement_timeout = 0;
CREATE SCHEMA trap;
CREATE FUNCTION trap.unnest(bytea[]) RETURNS SETOF bytea LANGUAGE sql AS 'SELECT NULL::bytea';
CREATE TABLE public.seen (durable text, isolation text);
CREATE FUNCTION public.spy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_sleep(0.03);
    INSERT INTO public.seen
    VALUES (current_setting('synchronous_commit'), current_setting('transaction_isolation'));
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER spy AFTER INSERT OR UPDATE ON public.coordinator_heads
INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION public.spy()"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_nothing_rests_on_the_servers_defaults(open_host, postgres):
    url = new_database(postgres, settings=ODD_DEFAULTS)

    async def work():
        async with open_host(url) as host:
            await host.session("\u4e16").add_items([user("\\ \u4e16")])

    assert await gather(*(work() for _ in range(4))) == [None] * 4
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(SPY_ON_COMMITS)
        assert await gather(work(), work()) == [None] * 2
        seen = connection.execute("SELECT DISTINCT * FROM public.seen").fetchall()
    assert seen == [("on", "read committed")]
    async with open_host(url) as host:
        assert await host.session("\u4e16").get_items() == [user("\\ \u4e16")] * 6


def test_first_opens_at_once_under_serializable(postgres):
    url = new_database(postgres, settings=["default_transaction_isolation = serializable"])
    stores = [store_for(url) for _ in range(4)]
    with psycopg.connect(url) as holder, ThreadPoolExecutor(4) as pool:
        holder.execute("SELECT pg_advisory_xact_lock(1131365231)")
        opens = [pool.submit(store.open) for store in stores]
        waiting = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        while len(holder.execute(waiting).fetchall()) < 2 and not any(o.done() for o in opens):
            pass
        holder.commit()
    for store, opened in zip(stores, opens, strict=True):
        if isinstance(opened.exception(), StoreUnavailable):
            store.open()
        else:
            opened.result()
        assert store.stale({"s": 1}) == {"s"}
        store.close()


async def test_schemas_are_apart_and_have_a_format_version(postgres, postgres_url):
    odd = postgres_url + "%22%3B%20odd"
    async with Coordinator(postgres_url) as one, Coordinator(odd) as two:
        await one.session("s").add_items(chat(1))
        assert await two.sessions() == []
    schema = postgres_url.partition("schema=")[2]
    sql(postgres, f"UPDATE {schema}.coordinator_format SET version = 99")
    for store, cause in [
        (postgres_url, "newer"),
        (store_for(odd + "er", create=False), "no coord"),
    ]:
        with pytest.raises(IncompatibleStore, match=cause):
            async with Coordinator(store):
                pass


@pytest.fixture
def pooler_url(postgres):
    """PgBouncer in transaction mode, with fewer server connections than we have workers."""
    port, config = free_port(), postgres.folder / "pgbouncer.ini"
    (postgres.folder / "users").write_text(f'"tests" "{PASSWORD}"\n')
    config.write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n"
        "default_pool_size = 2\nserver_round_robin = 1\n"
    )
    command = [find_program("pgbouncer"), "-q", config]
    with subprocess.Popen(command, cwd=postgres.folder, user=Server.user) as pooler:
        yield postgres.url.replace(f":{postgres.port}/", f":{port}/")
        pooler.kill()


class TestConformanceOnAnOddServer(StoreConformance):
    @pytest.fixture(params=["SQL_ASCII", "LATIN1"])
    def make_store(self, request, postgres, pooler_url):
        url = new_database(postgres, f"ENCODING {request.param}", ODD_DEFAULTS)
        if request.param == "LATIN1":
            url = f"{pooler_url.rpartition('/')[0]}/{url.rpartition('/')[2]}"
        return lambda: store_for(url)


async def test_behind_a_transaction_mode_pooler(open_host, client, pooler_url, anyio_backend):
    url = f"{pooler_url}?schema=pooled_{anyio_backend}"

    async def work():
        async with open_host(url, trigger_items=5) as host:
            for _ in range(10):
                await host.session("s").respond(client, "q", model="m")

    assert await gather(work(), work(), work()) == [None] * 3
    async with open_host(url) as host:
        assert (await host.session("s").status()).items == 60
        await assert_nothing_lost(host.session("s"))
