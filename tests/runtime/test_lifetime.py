"""Bounds, isolation and shutdown."""

import asyncio
import contextvars
import threading
from functools import partial

import anyio
import pytest

from coordinator import (
    CompactionError,
    Coordinator,
    Limits,
    OpenAICompactor,
    SessionCrashed,
    StoreError,
    Summary,
)
from coordinator.stores import SQLiteStore
from tests.support import assistant, chat, gather, user

pytestmark = pytest.mark.anyio


class HeldStore(SQLiteStore):
    """Commits wait at `gate` while it is clear."""

    def __init__(self, path):
        super().__init__(path)
        self.gate, self.batches = threading.Event(), []
        self.gate.set()

    def commit(self, writes):
        assert self.gate.wait(60)
        self.batches.append(len(writes))
        if any(write.session_id == "bad" for write in writes):
            raise StoreError("refused")
        return super().commit(writes)


async def test_waiting_sessions_share_a_transaction_and_a_bad_one_fails_alone():
    store = HeldStore(":memory:")
    async with Coordinator(store) as host:
        sessions = [host.session(name) for name in ("bad", *map(str, range(50)))]
        await gather(*(session.get_items() for session in sessions))
        bad, *good = await gather(*(session.add_items(chat(1)) for session in sessions))
        assert isinstance(bad, StoreError) and good == [None] * 50
        assert host.stats().commits <= 2
        assert await gather(*(s.get_items() for s in sessions)) == [[], *[chat(1)] * 50]


async def test_a_full_mailbox_makes_senders_wait_in_order():
    store = HeldStore(":memory:")
    async with Coordinator(store, limits=Limits(mailbox=4)) as host:
        session, leaving = host.session("s"), anyio.CancelScope()

        async def leave():
            with leaving:
                await session.add_items([user("left the line")])

        store.gate.clear()
        async with anyio.create_task_group() as tasks:
            for n in range(10):
                tasks.start_soon(session.add_items, [user(str(n))])
                await anyio.wait_all_tasks_blocked()
            tasks.start_soon(leave)
            await anyio.wait_all_tasks_blocked()
            assert (host.stats().mailbox_messages, host.stats().waiting_senders) == (4, 7)
            leaving.cancel()
            await anyio.wait_all_tasks_blocked()
            store.gate.set()
        assert await session.get_items() == [user(str(n)) for n in range(10)]


async def test_a_completion_does_not_wait_in_line():
    store, called, finish = HeldStore(":memory:"), anyio.Event(), anyio.Event()

    class Held:
        async def compact(self, items):
            called.set()
            await finish.wait()
            return Summary([assistant("summary")])

    async with Coordinator(store, compactor=Held(), limits=Limits(mailbox=1)) as host:
        session = host.session("s")
        await session.add_items(chat(1))
        await session.compact(wait=False)
        await called.wait()
        store.gate.clear()
        async with anyio.create_task_group() as tasks:
            for _ in range(5):
                tasks.start_soon(session.add_items, [user("x")])
            await anyio.wait_all_tasks_blocked()
            finish.set()
            await anyio.wait_all_tasks_blocked()
            assert (host.stats().mailbox_messages, host.stats().waiting_senders) == (2, 4)
            store.gate.set()


@pytest.mark.parametrize("limits", [Limits(live_sessions=3), Limits(live_bytes=500)])
async def test_more_sessions_than_fit_take_turns(open_host, limits):
    async with open_host(limits=limits) as host:

        async def write(name, writer):
            for n in range(5):
                await host.session(name).add_items([user(f"{writer}{n}")])
                assert host.stats().live_sessions <= limits.live_sessions

        names = [str(n) for n in range(20)]
        assert set(await gather(*(write(n, w) for n in names for w in "ab"))) == {None}
        assert host.stats().live_bytes <= limits.live_bytes
        assert {len(await host.session(name).get_items()) for name in names} == {10}


async def test_tasks_do_not_pile_up_as_sessions_come_and_go(open_host):
    async with open_host(limits=Limits(live_sessions=5)) as host:
        await anyio.wait_all_tasks_blocked()
        before = len(anyio.get_running_tasks())
        for wave in range(10):
            await gather(*(host.session(f"{wave}.{n}").add_items(chat(1)) for n in range(wave)))
        await anyio.wait_all_tasks_blocked()
        assert len(anyio.get_running_tasks()) - before == host.stats().live_sessions == 5


@pytest.mark.parametrize("force", [False, True])
async def test_asking_for_compaction_in_a_loop_lets_other_tasks_run(open_host, service, force):
    async with open_host(trigger_items=2) as host:
        session, gate = host.session("s"), service.hold("compact")
        await session.add_items(chat(3))
        for wait in (gate.arrived, session.status):
            await session.compact(force=force, wait=False)
            await wait()
        async with anyio.create_task_group() as tasks:
            bystander = tasks.start_soon(anyio.lowlevel.checkpoint)
            for _ in range(10):
                await session.compact(force=force, wait=False)
            status = bystander.status.name
        gate.release()
    assert status == "FINISHED"


async def test_a_suggestion_does_not_overtake_the_appends_before_it(open_host, service):
    store = HeldStore(":memory:")
    async with open_host(store, limits=Limits(mailbox=1), trigger_items=30, keep_turns=0) as host:
        session, gate = host.session("s"), service.hold("compact")
        await session.add_items(chat(30))
        for wait in (gate.arrived, session.status):
            await session.compact(force=False, wait=False)
            await wait()
        store.gate.clear()
        async with anyio.create_task_group() as tasks:
            for n in range(30):
                tasks.start_soon(session.add_items, chat(1, 30 + n))
            await anyio.wait_all_tasks_blocked()
            tasks.start_soon(partial(session.compact, force=False, wait=False))
            await anyio.wait_all_tasks_blocked()
            gate.release()
            store.gate.set()
        await host.idle()
        assert (await session.status()).covers == 120


async def test_a_crashed_actor_reloads_and_touches_no_other():
    class Garbling(SQLiteStore):
        garble = False

        def read(self, reads):
            pages = super().read(reads)
            for read, page in zip(reads, pages, strict=True):
                if self.garble and read.session_id == "a":
                    page.head = 7
            return pages

    store = Garbling(":memory:")
    async with Coordinator(store, limits=Limits(live_bytes=1)) as host:
        a, b = host.session("a"), host.session("b")
        await gather(a.add_items(chat(1)), b.add_items(chat(1)))
        store.garble = True
        crashed, fine = await gather(a.get_items(), b.get_items())
        assert isinstance(crashed, SessionCrashed) and fine == chat(1)
        store.garble = False
        assert await a.get_items() == chat(1)


@pytest.mark.parametrize("where", ["compactor", "should_compact", "input_filter"])
@pytest.mark.parametrize("error", [ValueError("quotes SECRET"), asyncio.CancelledError()])
async def test_user_code_that_raises_fails_only_its_attempt(
    open_host, client, caplog, where, error
):
    async def explode(*_):
        raise error

    culprit = type("Exploding", (), {"compact": explode})() if where == "compactor" else explode
    async with open_host(trigger_items=2, **{where: culprit}) as host:
        session = host.session("s")
        await session.add_items(chat(2))
        with pytest.raises(CompactionError, match=f"{where} raised"):
            await session.compact(force=False)
        await session.respond(client, "still fine", model="m")
        await host.session("other").respond(client, "fine", model="m")
        assert await session.get_items() == await session.transcript()
    assert "failed" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize("reply", [None, Summary([]), Summary("text"), Summary([{"a": b""}])])
async def test_a_compactors_reply_is_validated(open_host, reply):
    class Careless:
        async def compact(self, items):
            return reply

    async with open_host(compactor=Careless()) as host:
        await host.session("s").add_items(chat(1))
        with pytest.raises(CompactionError):
            await host.session("s").compact()
        assert await host.session("s").get_items() == chat(1)


async def test_background_work_does_not_inherit_a_callers_context(open_host):
    tenant, seen = contextvars.ContextVar("tenant", default="host"), []
    async with open_host(should_compact=lambda _: seen.append(tenant.get())) as host:
        tenant.set("caller")
        await host.session("s").add_items(chat(2))
        await host.session("s").compact(force=False)
    assert seen == ["host"]


@pytest.mark.parametrize("how", ["returns", "raises", "is cancelled"])
async def test_leaving_answers_every_caller(open_host, how):
    answers = []

    async def append(session):
        answers.extend(await gather(session.add_items([user("x")])))

    async with anyio.create_task_group() as tasks:
        try:
            with anyio.CancelScope() as scope:
                async with open_host(limits=Limits(mailbox=2)) as host:
                    for _ in range(20):
                        tasks.start_soon(append, host.session("s"))
                    await anyio.wait_all_tasks_blocked()
                    if how == "raises":
                        raise KeyError("mine")
                    if how == "is cancelled":
                        scope.cancel()
                        await anyio.sleep_forever()
        except KeyError:
            assert how == "raises"
    assert answers == [None] * 20
    async with open_host() as host:
        assert len(await host.session("s").get_items()) == 20


@pytest.mark.parametrize("kind", ["raises", "blocks", "waits"])
async def test_a_bad_listener_harms_nothing(client, kind):
    release = threading.Event()

    async def waits(event):
        await anyio.sleep_forever()

    listener = {"raises": lambda _: 1 / 0, "blocks": lambda _: release.wait(60), "waits": waits}
    async with Coordinator(
        ":memory:",
        compactor=OpenAICompactor(client, "m"),
        limits=Limits(events=2),
        on_event=listener[kind],
    ) as host:
        for n in range(3):
            await host.session("s").add_items(chat(1, n))
            await host.session("s").compact()
        stats = host.stats()
        release.set()
    assert stats.compactions_applied == 3
    assert kind == "raises" or stats.events_dropped == 3 * 3 - 2
