"""What a chat product needs: erase, edit, branch, delete, metadata and listing."""

import time

import pytest

from coordinator import (
    HistoryChanged,
    InvalidInput,
    OriginalsDropped,
    Reason,
    SessionCleared,
    Skipped,
)
from coordinator.blocking import BlockingCoordinator
from coordinator.testing import folded_texts, message, texts
from tests.support import (
    assert_nothing_lost,
    assistant,
    call,
    chat,
    during_compaction,
    gather,
    output,
    sent_to_compactor,
    thought,
    user,
)

pytestmark = pytest.mark.anyio


async def ids(session):
    return {text: o.id for o in await session.originals() for text in texts([o.item])}


async def three_checkpoints(session):
    for n in range(3):
        await session.add_items(chat(2, 2 * n))
        await session.compact()
    await session.add_items(chat(1, 6))


async def test_originals_page_from_the_newest_end(open_host, any_db):
    async with open_host(any_db) as host:
        session, began = host.session("s"), time.time()
        await session.add_items([*chat(2), user("popped")])
        await session.pop_item()
        await session.compact()
        await session.add_items(chat(1, 2))
        page = await session.originals(limit=3)
        assert [(o.id, o.position, o.item) for o in page] == [
            (4, 3, assistant("a1")),
            (6, 4, user("q2")),
            (7, 5, assistant("a2")),
        ]
        assert all(began <= o.time <= time.time() for o in page)
        assert [o.id for o in await session.originals(before=page[0].id, limit=9)] == [1, 2, 3]
        assert await session.originals(before=1) == await session.originals(limit=0) == []


async def test_an_erase_takes_what_came_from_the_item_and_no_more(
    open_host, any_db, service, client
):
    async with open_host(any_db, trigger_items=3) as host, open_host(any_db) as other:
        session = host.session("s")
        await three_checkpoints(session)
        before = await ids(session)
        await other.session("s").get_items()
        [gone] = await session.erase(before.pop("a2"))
        assert (gone.item, gone.position) == (assistant("a2"), 5)

        window = await other.session("s").get_items()
        assert "a2" not in [*texts(window), *folded_texts(window)]
        assert await ids(other.session("s")) == before
        assert (await session.status()).checkpoints == 1
        asked = len(sent_to_compactor(service))
        await session.respond(client, "next", model="m")
        await host.idle()
        assert (await session.status()).covers == 13
        assert "a2" not in sent_to_compactor(service)[asked:]
        await assert_nothing_lost(session)


@pytest.mark.parametrize(
    ("id", "removed"), [(1, [1]), (3, [2, 3, 4]), (4, [2, 3, 4]), (5, [5, 7]), (8, [6, 8])]
)
async def test_an_erase_takes_the_items_partners(open_host, id, removed):
    items = [user("q"), thought("a"), call("a"), output("a")]
    items += [call("b"), call("c"), output("b"), output("c")]
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(items)
        await session.compact()
        assert [o.id for o in await session.erase(id)] == removed
        assert await session.get_items() == [i for n, i in enumerate(items, 1) if n not in removed]


async def test_no_run_or_attempt_that_read_an_erased_item_folds_it(open_host, service, client):
    managed = {"context_management": [{"type": "compaction", "compact_threshold": 1}]}
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([user("SECRET"), *chat(1), user("SECRET")])
        outcome = await during_compaction(service, session, lambda: session.erase(1))
        assert outcome == Skipped(Reason.STALE)
        async with session.turn("q") as turn:
            sent = turn.input
            await session.erase(4)
            response = await client.responses.create(model="m", input=sent, **managed)
            with pytest.raises(HistoryChanged):
                await turn.record(response, sent=sent)
        await session.compact()
        assert "SECRET" not in folded_texts(await session.get_items())


async def test_erasing_what_is_not_there(open_host):
    async with open_host() as host:
        session = host.session("s")
        await three_checkpoints(session)
        await session.drop_originals()
        for change in (session.erase, session.truncate):
            with pytest.raises(OriginalsDropped, match="clear or delete"):
                await change(3)
            for id in (0, 99, None, "1"):
                with pytest.raises(InvalidInput):
                    await change(id)
        assert await session.truncate(13) == 2


@pytest.mark.parametrize(("id", "checkpoints"), [(1, 0), (4, 0), (5, 1), (12, 2), (13, 3)])
async def test_truncating_keeps_the_checkpoints_that_hold(open_host, any_db, id, checkpoints):
    async with open_host(any_db) as host:
        await three_checkpoints(host.session("s"))
    async with open_host(any_db) as host:
        session = host.session("s")
        assert await session.truncate(id) == 15 - id
        await session.add_items([user("edited")])
        assert await session.transcript() == [*chat(7)[: id - 1], user("edited")]
        assert (await session.status()).checkpoints == checkpoints
        assert (await session.originals(limit=1))[0].id == 15
        await assert_nothing_lost(session)


async def test_a_fork_reuses_checkpoints_and_is_then_on_its_own(open_host, any_db, service):
    async with open_host(any_db) as host:
        source = host.session("s")
        await source.set_metadata({"title": "t"})
        async with source.turn([user("SECRET"), user("first")]) as turn:
            await turn.record({"output": [message("a")]}, sent=turn.input[1:])
        await three_checkpoints(source)
        paid, originals = service.calls["compact"], await source.originals()
        fork = await source.fork("f", before=(await ids(source))["q5"])
        status = await fork.status()
        assert (status.checkpoints, status.withheld, status.usage.calls) == (2, 1, 0)
        assert (service.calls["compact"], await fork.metadata()) == (paid, {"title": "t"})
        assert await fork.originals() == originals[:13]

        await source.delete()
        await fork.add_items([user("branch")])
        await fork.rebuild()
        await assert_nothing_lost(fork)
        assert "SECRET" not in sent_to_compactor(service)
        with pytest.raises(InvalidInput, match="not empty"):
            await fork.fork("f")
        with pytest.raises(InvalidInput, match="no session"):
            await source.fork("g")


async def test_deleting_one_session_or_a_users(open_host, any_db):
    names = ["a/1", "a/2", "a%/1", "ab", "b/1"]
    async with open_host(any_db) as host, open_host(any_db) as other:
        await gather(*(host.session(name).add_items(chat(1), key="k") for name in names))
        await host.session("unknown").clear_session()
        with pytest.raises(SessionCleared):
            async with other.session("a/1").turn("spans the deletion"):
                assert await host.delete("a/") == 2
        assert [await host.session("ab").delete() for _ in range(2)] == [True, False]
        assert [info.session_id for info in await other.sessions()] == ["a%/1", "b/1"]
        await other.session("ab").add_items([user("new")], key="k")
        assert await host.session("ab").get_items() == [user("new")]
        with pytest.raises(InvalidInput, match="every session"):
            await host.delete("")


async def test_metadata(open_host, any_db, service, client):
    async with open_host(any_db) as host, open_host(any_db) as other:
        session = host.session("s")
        assert await session.metadata() == {}
        await session.set_metadata({"title": "TITLE é"})
        await session.respond(client, "q", model="m")
        await session.compact()
        await session.clear_session()
        [info] = await other.sessions()
        assert info.metadata == await other.session("s").metadata() == {"title": "TITLE é"}
        for bad in ({"x": "y" * 20_000}, {"x": b""}, ["x"]):
            with pytest.raises(InvalidInput, match="metadata"):
                await session.set_metadata(bad)
        await session.set_metadata({})
        assert await other.session("s").metadata() == {}
    assert "TITLE" not in str([service.requests("create"), service.requests("compact")])


async def test_listing_by_the_latest_item(open_host, any_db):
    async with open_host(any_db) as host:
        for name in ("u/b", "u/c", "v/a", "u/a", "u/c"):
            await host.session(name).add_items(chat(1))
        await host.session("u/b").compact()
        await host.session("u/b").set_metadata({"read": True})
        first = await host.sessions(prefix="u/", recent_first=True, limit=2)
        assert [info.session_id for info in first] == ["u/c", "u/a"]
        for after in (first[-1], "u/a"):
            [rest] = await host.sessions(prefix="u/", recent_first=True, after=after)
            assert rest.session_id == "u/b"
        assert [info.session_id for info in await host.sessions(prefix="u/")] == [
            "u/a",
            "u/b",
            "u/c",
        ]


def test_in_the_blocking_host(sqlite_path):
    with BlockingCoordinator(sqlite_path) as host:
        session = host.session("u/s")
        session.add_items(chat(3))
        session.set_metadata({"a": 1})
        assert [o.item for o in session.erase(2)] == [assistant("a0")]
        assert session.truncate(5) == 2
        fork = session.fork("u/f", before=4)
        assert (texts(fork.get_items()), fork.metadata()) == (["q0", "q1"], {"a": 1})
        assert (session.delete(), host.delete("u/"), host.sessions()) == (True, 1, [])
