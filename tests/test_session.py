"""Reading and writing history, on every store."""

import pytest
from openai.types.responses import ResponseFunctionToolCall

from coordinator import Compacted, InvalidInput, KeyReused, Limits, Reason, Skipped
from tests.support import assert_nothing_lost, assistant, call, chat, gather, kinds, user

pytestmark = pytest.mark.anyio


async def test_history_survives_a_restart(open_host, any_db):
    async with open_host(any_db) as host:
        await host.session("s").add_items(chat(3))
        await host.session("s").compact()
        await host.session("s").add_items(chat(1, start=3))
        window = await host.session("s").get_items()
    async with open_host(any_db) as host:
        assert await host.session("s").get_items() == window
        assert await host.session("s").transcript() == chat(4)
        assert await host.session("other").get_items() == []


@pytest.mark.parametrize("limit", [0, 1, 2, 3, 5, 99])
async def test_a_limit_gives_exactly_the_last_items_of_the_window(open_host, limit):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(chat(2))
        await session.compact()
        await session.add_items(chat(1, start=2))
        window = await session.get_items()
        assert await session.get_items(limit) == (window[-limit:] if limit else [])


async def test_callers_own_what_they_give_and_get(open_host):
    async with open_host() as host:
        session, item = host.session("s"), {"role": "user", "content": [{"text": "a"}]}
        await session.add_items([item])
        item["content"].clear()
        (await session.get_items())[0]["content"].clear()
        assert await session.get_items() == [{"role": "user", "content": [{"text": "a"}]}]


async def test_openai_models_go_in_without_gaining_nulls(open_host):
    async with open_host() as host:
        await host.session("s").add_items([ResponseFunctionToolCall(**call("c"))])
        assert await host.session("s").get_items() == [call("c")]


async def test_pop_and_clear(open_host, any_db):
    async with open_host(any_db) as host:
        session = host.session("s")
        assert await session.pop_item() is None
        await session.add_items(chat(2))
        assert await session.pop_item() == assistant("a1")
        await session.add_items([assistant("again")])
        assert await session.transcript() == [*chat(2)[:3], assistant("again")]
        await session.clear_session()
        assert await session.get_items() == await session.transcript() == []


async def test_pop_after_a_compaction_takes_the_last_original(open_host, any_db):
    async with open_host(any_db) as host:
        session = host.session("s")
        await session.add_items(chat(2))
        await session.compact()
        first = await session.get_items()
        await session.add_items(chat(1, start=2))
        await session.compact()
        assert await session.pop_item() == assistant("a2")
        assert await session.get_items() == [*first, user("q2")]
        popped = await gather(*(session.pop_item() for _ in range(6)))
        assert sorted(map(str, popped)) == sorted(map(str, [*chat(3)[:5], None]))
        assert await session.get_items() == []


async def test_a_retried_append_is_stored_once_even_after_a_clear(open_host, any_db):
    async with open_host(any_db) as one, open_host(any_db) as two:
        sessions = [one.session("s"), two.session("s")] * 3
        assert await gather(*(s.add_items(chat(1), key="k") for s in sessions)) == [None] * 6
        await sessions[0].add_items([dict(reversed(item.items())) for item in chat(1)], key="k")
        assert await sessions[1].transcript() == chat(1)
        with pytest.raises(KeyReused):
            await sessions[0].add_items(chat(2), key="k")
        await sessions[0].clear_session()
        await sessions[1].add_items(chat(1), key="k")
        assert await sessions[0].get_items() == []


async def test_only_recent_keys_are_remembered(open_host):
    async with open_host(limits=Limits(append_keys=2)) as host:
        for key in "abcca":
            await host.session("s").add_items([user(key)], key=key)
        assert await host.session("s").get_items() == [user(key) for key in "abca"]


async def test_a_long_transcript_loads_and_pages(open_host, any_db):
    items = chat(800)
    async with open_host(any_db) as host:
        await host.session("s").add_items(items)
    async with open_host(any_db) as host:
        session = host.session("s")
        assert await session.transcript() == items
        for start, limit in [(0, 0), (0, 500), (3, 1001), (1599, 5), (1600, 5), (9999, None)]:
            assert await session.transcript(start=start, limit=limit) == items[start:][:limit]
        assert host.stats().live_sessions == 0
        assert await session.get_items() == items
        with pytest.raises(InvalidInput, match="limit"):
            await session.get_items(-1)


async def test_large_items_load_a_few_at_a_time(open_host, any_db):
    items = [user(str(n) * 3_000_000) for n in range(7)]
    async with open_host(any_db) as writer, open_host(any_db) as reader:
        await writer.session("s").add_items(items)
        assert await reader.session("s").get_items() == items
        assert await reader.session("s").transcript(start=1, limit=5) == items[1:6]


async def test_compact_status_and_undo(open_host, any_db):
    async with open_host(any_db) as host:
        session = host.session("s")
        assert await session.compact() == Skipped(Reason.NOTHING_TO_FOLD)
        assert await host.sessions() == []
        await session.add_items(chat(3, padding=2000))
        outcome = await session.compact()
        assert isinstance(outcome, Compacted)
        assert outcome.tokens_after < outcome.tokens_before
        assert kinds(await session.get_items()) == ["user", "user", "user", "compaction"]
        await session.add_items(chat(1, start=3))
        await assert_nothing_lost(session)

        status = await session.status()
        assert (status.items, status.window_items, status.covers) == (8, 6, 6)
        assert status.usage == outcome.usage

        assert await session.undo_compaction()
        assert await session.get_items() == await session.transcript()
        assert not await session.undo_compaction()


@pytest.mark.parametrize("padding", [0, 600_000])
async def test_readers_who_ask_together_each_own_their_items(open_host, padding):
    item = {"role": "user", "content": [{"type": "input_text", "text": "x" + "." * padding}]}
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([item] * 4)
        first, *others, last = await gather(*map(session.get_items, [None] * 20 + [1]))
        first[0]["content"].clear()
        assert (first[1:], others, last) == ([item] * 3, [[item] * 4] * 19, [item])
