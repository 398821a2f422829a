"""`session.search`: what it finds, and that it is never out of date."""

import json
import statistics

import anyio
import pytest

from benchmarks.recall import evidence_recall, messages
from coordinator import InvalidInput, Limits
from coordinator.blocking import BlockingCoordinator
from tests.support import assistant, call, chat, gather, output, user

pytestmark = pytest.mark.anyio


async def found(session, query, limit=10):
    return [hit.id for hit in await session.search(query, limit=limit)]


def index_bytes(host):
    return host._engine.store.cache.bytes


ITEMS = [
    user("I bought two paintings at the Café Zoë"),
    call("a", json.dumps({"path": "src/app/main.py", "text": "one\nnaïve 北海道"})),
    output("a", "failed with ERR_CONN_RESET (0x80070005) in C:\\new\\table"),
    assistant("我们明天去东京开会。ありがとうございました"),
    user("the main app is in src, and is not py. ＦＵＬＬ great🤩 Straße नमस्ते a\0nul"),  # noqa: RUF001
]
QUERIES = {
    "when did I buy it?": 1,
    "painting": 1,
    "CAFE zoe": 1,
    "src/app/main.py": 2,
    "naive": 2,
    "北海道": 2,
    "ERR_CONN_RESET": 3,
    "0x80070005": 3,
    "table": 3,
    "东京": 4,
    "什么时候去东京": 4,
    "ありがとう": 4,
    **dict.fromkeys(["full", "great", "strasse", "नमस्ते", "nul", "is"], 5),
}


async def test_it_finds_words_paths_codes_and_other_scripts_after_folding(open_host, any_db):
    async with open_host(any_db) as host:
        session = host.session("s")
        await session.add_items(ITEMS)
        await session.compact()
        assert {query: (await found(session, query))[0] for query in QUERIES} == QUERIES
        assert await session.search("cafe") == (await session.originals())[:1]
        assert await found(host.session("other"), "cafe") == []
        assert await found(session, "京都") == []


async def test_it_finds_the_arguments_of_the_other_grammars(open_host):
    function = {"name": "f", "arguments": '{"port": 8443}'}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {"port": 8443}}
    async with open_host() as host:
        await host.session("a").add_items([assistant([use])])
        await host.session("c").add_items(
            [{"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}]
        )
        assert [await found(host.session(name), "8443") for name in "ac"] == [[1], [1]]


async def test_a_query_is_never_syntax(open_host):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([user("apple"), user("pear")])
        for query in ['"apple', "apple*", "NOT apple", "text:apple", "^apple\0\ud800", "(apple"]:
            assert await found(session, query) == [1]
        for query in ["", " ", '"', "*", "app*", "\u0301", "x " * 100_000]:
            assert await found(session, query) == []
        assert await found(session, "apple", limit=0) == []
        for arguments in [(None,), ("apple", -1), ("apple", None)]:
            with pytest.raises(InvalidInput):
                await session.search(*arguments)


async def test_a_neighbours_words_count_for_a_part(open_host):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([user("Which port?"), assistant("Use 81"), *chat(5)])
        await session.add_items([assistant("Use 82")])
        assert await found(session, "use") == [13, 2]
        assert await found(session, "use port") == [2, 1, 13]


async def test_it_follows_another_workers_changes(open_host, any_db):
    async with open_host(any_db) as here, open_host(any_db) as there:
        session, other = here.session("s"), there.session("s")
        await other.add_items([user("fig one"), user("fig two"), user("fig six")])
        assert await found(session, "fig") == [3, 2, 1]
        await other.erase(2)
        await other.add_items([user("fig ten")])
        hits = await session.search("fig two")
        assert [(hit.id, hit.position) for hit in hits] == [(4, 2), (3, 1), (1, 0)]
        await other.delete()
        await other.add_items([user("plum")] * 4)
        assert await found(session, "fig") == []
        await other.compact()
        await other.drop_originals()
        assert await found(session, "plum") == []


async def test_deleting_drops_the_index_and_other_writes_keep_it(open_host):
    async with open_host() as host:
        session = host.session("s")
        for delete in (session.pop_item, session.clear_session, lambda: host.delete("s")):
            await session.add_items(chat(3))
            await session.search("q1")
            await session.set_metadata({"a": 1})
            await session.compact()
            await session.undo_compaction()
            assert index_bytes(host) > 0
            await delete()
            assert index_bytes(host) == 0


async def test_an_idle_index_is_dropped(open_host):
    async with open_host(limits=Limits(idle_seconds=0.02)) as host:
        await host.session("s").add_items(chat(1))
        assert await found(host.session("s"), "q0") == [1]
        with anyio.fail_after(30):
            while index_bytes(host):
                await anyio.sleep(0.01)


async def test_results_do_not_depend_on_the_room_for_indexes(open_host):
    queries, results = ["w0", "w3 w50 w900", "w200 w201"], []
    async with open_host() as host:
        for name in "ab":
            await host.session(name).add_items(messages(1_200))
    for room in (2**28, 1_500_000, 600_000, 1):
        async with open_host(limits=Limits(search_bytes=room)) as host:
            searches = [found(host.session(name), query) for query in queries for name in "ab"]
            results.append(await gather(*searches))
            assert index_bytes(host) <= room
    assert all(len(ids) == 10 for ids in results[0])
    assert results == results[:1] * 4


async def test_an_old_item_wins_by_joining_common_words(open_host):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([user("red blue"), *chat(3), user("red rare"), *chat(3)])
        await session.add_items([user("rare"), *chat(3)])
        await session.add_items([*[user("red x")] * 2_500, *chat(3), *[user("blue x")] * 2_500])
        for _ in range(2):
            assert (await found(session, "red blue"))[0] == 1
            assert await found(session, "red rare", limit=2) == [8, 15]
            await session.add_items([user("blue x")])
        assert len(await found(session, "x", limit=9_000)) == 5_002


async def test_a_cancelled_search_leaves_the_index_sound(open_host):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([user("fig"), *messages(2_000), user("fig")])
        for seconds in (0, 0.002, 0.005, 0.01, 0.02):
            with anyio.move_on_after(seconds):
                await session.search("fig")
        assert await found(session, "fig") == [2_002, 1]


def test_the_blocking_host_searches(sqlite_path):
    with BlockingCoordinator(sqlite_path) as host:
        host.session("s").follow([user("fig")])
        assert [hit.item for hit in host.session("s").search("figs")] == [user("fig")]
        assert '"text":"fig"' in host.session("s").recall("read_history", {"id": 1})


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_ten_hits_hold_most_of_locomos_evidence(recordings, sqlite_path):
    lines = (recordings / "recall.jsonl").read_text().splitlines()
    assert statistics.mean(await evidence_recall(sqlite_path, map(json.loads, lines))) >= 0.70
