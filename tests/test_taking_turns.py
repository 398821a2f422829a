"""Turns on several workers: one at a time, once for each key, and never past an edit."""

from contextlib import asynccontextmanager
from functools import partial

import anyio
import openai
import pytest
import trio

from coordinator import (
    AlreadyAnswered,
    Coordinator,
    HistoryChanged,
    HostClosed,
    InvalidInput,
    KeyReused,
    Limits,
    SessionBusy,
    SessionCleared,
    StoreError,
    TurnIncomplete,
    TurnTakenOver,
)
from coordinator.stores.sqlite.direct import DirectStore
from coordinator.testing import Fault, function_call, message, reasoning, texts
from tests.support import assistant, chat, gather, output, user
from tests.support.databases import Watched, row_counts
from tests.support.virtual import Inline

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])
each_store = pytest.mark.parametrize(
    ("anyio_backend", "any_db"),
    [("asyncio", "postgres_url"), ("trio", "sqlite_path")],
    indirect=["any_db"],
)


@asynccontextmanager
async def workers(db):
    async with Coordinator(db) as one, Coordinator(db) as two:
        yield one, two


@pytest.fixture
def worker(sqlite_path):
    """Opens hosts on one file. They use no threads, so they can run on virtual time."""

    def worker(runtime=Inline, **limits):
        store = DirectStore(sqlite_path, sqlite_path, create=True)
        return Coordinator(store, limits=Limits(**limits), runtime=runtime)

    return worker


def virtually(scenario):
    trio.run(scenario, clock=trio.testing.MockClock(autojump_threshold=0))


async def answer(turn, text="a"):
    await turn.record({"output": [assistant(text)]}, sent=turn.input)


async def during_reply(service, reply, action):
    """What `reply` returns or raises, if `action` happens while the model is answering."""
    gate = service.hold("create")

    async def act():
        await gate.arrived()
        try:
            await action()
        finally:
            gate.release()

    outcome, error = await gather(reply, act())
    if error is not None:
        raise error
    return outcome


async def read_stream(session, client, question, **options):
    async with session.stream(client, question, model="m", **options) as stream:
        text = "".join([text async for text in stream.text_stream])
    assert text == stream.response.output_text
    return stream.response


# One at a time


@each_store
async def test_six_turns_on_two_workers_take_turns(any_db, service, client):
    async with workers(any_db) as hosts:
        one, two = (host.session("s") for host in hosts)
        asked = [s.respond(client, "q", model="m") for s in (one, two, one, two)]
        replies = await gather(*asked, *(read_stream(s, client, "q") for s in (one, two)))
        assert all(reply.output_text for reply in replies)
    assert [len(body["input"]) for body in service.requests("create")] == [1, 3, 5, 7, 9, 11]


async def test_a_lone_turn_costs_one_more_commit_which_need_not_be_flushed(client):
    store = Watched(":memory:")
    async with Coordinator(store) as host:
        session = host.session("s")
        await session.respond(client, "first", model="m")
        await read_stream(session, client, "second", key="k")
        await session.respond(client, "third", model="m", overlap=True)
    assert [write.durable for [write] in store.batches] == [False, True, False, True, True]


def test_a_live_turn_keeps_its_lease_and_waiting_has_a_bound(worker):
    async def scenario():
        async with worker() as one, worker(turn_wait_seconds=40) as two:

            async def ask(**options):
                async with two.session("s").turn("other", **options):
                    return trio.current_time() - began

            began = trio.current_time()
            async with one.session("s").turn("long") as turn:
                waits = await gather(ask(), ask(), ask(overlap=True))
                assert sorted(type(w).__name__ for w in waits[:2]) == [SessionBusy.__name__] * 2
                assert (waits[2], round(trio.current_time() - began)) == (0, 40)
                await answer(turn)
            assert await ask() < 41
            assert texts(await two.session("s").transcript()) == ["other", "long", "a", "other"]

    virtually(scenario)


class Ahead(Inline):
    """To this worker, the others have been silent for a minute."""

    def now(self):
        return super().now() + 60


@pytest.mark.parametrize("taken_over", [False, True])
def test_a_slow_turn_is_refused_only_if_another_took_over(worker, taken_over):
    async def scenario():
        async with worker() as slow, worker(Ahead) as other:
            async with slow.session("s").turn("slow") as turn:
                async with other.session("s").turn("other", overlap=not taken_over):
                    pass
                [outcome] = await gather(answer(turn))
            assert isinstance(outcome, TurnTakenOver) == taken_over
            stored = texts(await other.session("s").transcript())
            assert stored == (["other"] if taken_over else ["other", "slow", "a"])

    virtually(scenario)


def test_a_turn_that_could_not_release_holds_up_only_other_workers_and_only_for_its_lease(
    sqlite_path, worker
):
    def refuse(writes):
        raise StoreError("no")

    async def scenario():
        store = Watched(DirectStore(sqlite_path, sqlite_path, create=True))
        async with Coordinator(store, runtime=Inline) as one, worker() as two:
            for host, wait in ((one, 0), (two, 30)):
                async with one.session("s").turn("q") as turn:
                    await answer(turn)
                    store.faults.append(refuse)
                await one.idle()
                began = trio.current_time()
                async with host.session("s").turn("next"):
                    assert round(trio.current_time() - began) == wait

    virtually(scenario)


@pytest.mark.parametrize("end", ["cancelled", "cancelled at once", "failed", "host closed"])
def test_a_first_turn_shows_nowhere_and_leaves_nothing(worker, sqlite_path, end):
    async def scenario():
        async with worker(turn_wait_seconds=1) as other:
            await other.session("t").add_items(chat(1))
            async with worker() as host:
                turn = host.session("s").turn("q", key="k")
                with anyio.CancelScope() as scope:
                    if end == "cancelled at once":
                        scope.cancel()
                    await turn.__aenter__()
                    assert [info.session_id for info in await other.sessions(limit=1)] == ["t"]
                    assert await other.session("s").status() == await other.session("u").status()
                    with pytest.raises(InvalidInput, match="no session"):
                        await other.session("s").fork("copy")
                    if end == "cancelled":
                        scope.cancel()
                    if end != "host closed":
                        await turn.__aexit__(OSError, OSError(), None)
            assert row_counts(sqlite_path)[0] == 1
            if end == "host closed":
                with pytest.raises(HostClosed):
                    await turn.__aexit__(None, None, None)
            async with other.session("s").turn("another question", key="k"):
                pass

    virtually(scenario)


async def test_a_first_turn_that_fails_ends_no_other():
    async with Coordinator(":memory:") as host:
        session = host.session("s")
        async with session.turn("stays", overlap=True) as turn:
            with pytest.raises(OSError):
                async with session.turn("fails"):
                    raise OSError
            await answer(turn)
        assert texts(await session.transcript()) == ["stays", "a"]


async def test_a_fork_takes_neither_lease_nor_keys():
    async with Coordinator(":memory:", limits=Limits(turn_wait_seconds=0)) as host:
        session = host.session("s")
        async with session.turn("q", key="k", overlap=True) as turn:
            await answer(turn)
            copy = await session.fork("copy")
            async with copy.turn("q", key="k"):
                pass


# Keys


@each_store
async def test_three_submits_of_one_key_make_one_call(any_db, service, client):
    service.reasoning = True
    async with workers(any_db) as hosts:
        for overlap in (False, True):
            one, two = (host.session(f"s{overlap}") for host in hosts)
            options = {"key": "k", "overlap": overlap}
            replies = await gather(
                one.respond(client, "q", model="m", **options),
                two.respond(client, "q", model="m", **options),
                read_stream(two, client, "q", **options),
            )
            replies.append(await read_stream(one, client, "q", **options))
            assert all(isinstance(reply, openai.types.responses.Response) for reply in replies)
            assert len({reply.output_text for reply in replies}) == 1
            assert len(await one.transcript()) == 3
            with pytest.raises(KeyReused):
                await two.respond(client, "other", model="m", **options)
    assert len(service.requests("create")) == 2


@asyncio_only
async def test_a_key_is_answered_from_behind_a_checkpoint(open_host, service, client):
    async with open_host(":memory:", limits=Limits(turn_keys=2)) as host:
        session = host.session("s")
        ask = partial(session.respond, client, "q", model="m")
        service.fail("create", Fault.SERVER_ERROR)
        with pytest.raises(openai.InternalServerError):
            await session.respond(client, "frees its key", model="m", key="k")
        first = await ask(key="k")
        await session.compact()
        assert (await ask(key="k")).output_text == first.output_text
        await session.drop_originals()
        with pytest.raises(AlreadyAnswered):
            await ask(key="k")
        for key in ("second", "third", "k"):
            await ask(key=key)
        assert (await session.status()).items == 8
        with pytest.raises(InvalidInput, match="key"):
            await ask(key="")


async def test_a_turn_that_has_finished_raises_with_its_reply():
    async with Coordinator(":memory:") as host:
        async with host.session("s").turn("q", key="k") as turn:
            await answer(turn, "SECRET")
        with pytest.raises(AlreadyAnswered) as raised:
            async with host.session("s").turn("q", key="k"):
                pass
    assert raised.value.reply == [assistant("SECRET")] and "SECRET" not in repr(raised.value)


@asyncio_only
@pytest.mark.parametrize("end", ["failed", "stopped", "stopped in a turn", "erased", "cleared"])
async def test_a_key_whose_turn_is_not_whole_calls_no_model(service, client, end):
    async with Coordinator(":memory:") as host:
        session = host.session("s")
        if end == "failed":
            with pytest.raises(OSError):
                async with session.turn("q", key="k") as turn:
                    await answer(turn)
                    raise OSError
        elif end == "stopped":
            async with session.stream(client, "q", model="m", key="k") as stream:
                await anext(stream.text_stream)
        elif end == "stopped in a turn":
            async with session.turn("q", key="k") as turn, turn.stream(client, model="m") as stream:
                await anext(stream.text_stream)
        else:
            await session.respond(client, "q", model="m", key="k")
            await (session.pop_item() if end == "erased" else session.clear_session())
        calls = len(service.requests("create"))
        with pytest.raises(TurnIncomplete):
            await session.respond(client, "q", model="m", key="k")
        assert len(service.requests("create")) == calls


# An edit wins


@each_store
async def test_a_deletion_ends_a_first_reply(any_db, service, client):
    async with workers(any_db) as (host, other):
        deletions = (
            other.session("s").delete,
            other.session("s").clear_session,
            partial(other.delete, "s"),
            partial(other.expire, 0),
        )
        for overlap in (False, True):
            for delete in deletions:

                async def delete_nothing(delete=delete):
                    assert not await delete()

                reply = host.session("s").respond(client, "q", model="m", overlap=overlap)
                assert type(await during_reply(service, reply, delete_nothing)) is SessionCleared
                assert await other.sessions() == []


@asyncio_only
@pytest.mark.parametrize(
    ("case", "ends"),
    [("sent", True), ("streamed", True), ("folded", True), ("beyond limit", False), ("new", False)],
)
async def test_an_erase_ends_a_reply_whose_request_held_it(open_host, service, client, case, ends):
    async with open_host(":memory:") as host:
        session = host.session("s")
        await session.add_items(chat(2))
        if case == "folded":
            await session.compact()

        async def erase():
            await session.add_items([user("new")])
            await session.erase(5 if case == "new" else 2)

        reply = session.respond(client, "q", model="m", limit=2 if case == "beyond limit" else None)
        if case == "streamed":
            reply.close()
            reply = read_stream(session, client, "q")
        assert isinstance(await during_reply(service, reply, erase), HistoryChanged) == ends
        assert ("q" in texts(await session.transcript())) != ends


@asyncio_only
@pytest.mark.parametrize(("erased", "ends"), [(1, False), (3, True), (5, True)])
@pytest.mark.parametrize("regenerates", [False, True])
async def test_an_erase_between_two_calls(service, client, erased, ends, regenerates):
    service.script([reasoning(), function_call("f", {}, "c")], [message("done")])
    async with Coordinator(":memory:") as host:
        session = host.session("s")
        await session.add_items([*chat(1), *[user("question")] * regenerates])

        async def take_turn():
            async with session.turn(() if regenerates else "question") as turn:
                await turn.respond(client, model="m")
                await session.erase(erased)
                await turn.add_items([output("c", "result")])
                await turn.respond(client, model="m")

        [outcome] = await gather(take_turn())
        assert isinstance(outcome, HistoryChanged) if ends else outcome is None
        assert (output("c", "result") in await session.transcript()) != ends
    assert ends or "q0" not in texts(service.requests("create")[-1]["input"])
