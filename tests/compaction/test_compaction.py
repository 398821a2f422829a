"""Races, triggers and cuts."""

import pytest

from coordinator import (
    Compacted,
    CompactionApplied,
    CompactionDiscarded,
    CompactionError,
    CompactionStalled,
    CompactionStarted,
    Coordinator,
    ModelCalled,
    Queued,
    Reason,
    Skipped,
)
from coordinator.testing import Fault, check_window, folded_texts, function_call, message, reasoning
from tests.support import (
    assert_nothing_lost,
    assistant,
    call,
    chat,
    during_compaction,
    gather,
    of_type,
    output,
    thought,
    user,
)

pytestmark = pytest.mark.anyio


async def test_an_append_returns_during_a_compaction_and_follows_it(open_host, any_db, service):
    async with open_host(any_db) as host:
        session = host.session("s")
        await session.add_items(chat(2))
        outcome = await during_compaction(service, session, lambda: session.add_items(chat(1, 2)))
        assert outcome.covers == 4
        assert (await session.get_items())[-2:] == chat(1, 2)
        await assert_nothing_lost(session)


async def clear(session):
    await session.clear_session()


async def clear_and_repeat(session):
    items = await session.transcript()
    await session.clear_session()
    await session.add_items(items)


async def pop_and_repeat(session):
    await session.add_items([await session.pop_item()])


async def undo(session):
    await session.undo_compaction()


async def withhold(session):
    async with session.turn("filtered") as turn:
        await turn.record({"output": []}, sent=turn.input[:-2] + turn.input[-1:])


@pytest.mark.parametrize("spoil", [clear, clear_and_repeat, pop_and_repeat, undo, withhold])
async def test_a_stale_result_is_discarded_but_counted(open_host, any_db, service, events, spoil):
    async with open_host(any_db) as host, open_host(any_db) as other:
        session, windows = host.session("s"), []
        await session.add_items(chat(1))
        await session.compact()
        await session.add_items(chat(1, 1))

        async def act():
            await spoil(other.session("s"))
            windows.append(await session.get_items())

        assert await during_compaction(service, session, act) == Skipped(Reason.STALE)
        assert await session.get_items() == windows[0]
        assert (await session.status()).usage.total_tokens == service.billed["compact"]
    assert len(of_type(events, CompactionDiscarded)) == 1


async def test_a_pop_past_the_prefix_voids_nothing(open_host, service):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(chat(1))

        async def act():
            await session.add_items([user("oops")])
            await session.pop_item()

        assert isinstance(await during_compaction(service, session, act), Compacted)


@pytest.mark.parametrize("fails", [False, True])
async def test_an_older_attempt_changes_nothing_of_a_newer_one(open_host, service, client, fails):
    async with open_host() as host, open_host() as other:
        session, windows = other.session("s"), []
        await session.add_items(chat(2))

        async def overtake():
            await session.pop_item()
            await session.compact()
            await session.respond(client, "newer", model="m")
            windows.append(await session.get_items())
            if fails:
                service.fail("compact", Fault.SERVER_ERROR)

        await during_compaction(service, host.session("s"), overtake)
        assert await session.get_items() == windows[0]
        assert (await session.status()).last_error is None
        await session.compact()
        assert "previous_response_id" in service.requests("compact")[-1]


@pytest.mark.parametrize(
    "fault", [Fault.EMPTY, Fault.NO_COMPACTION_ITEM, Fault.ERROR_TEXT, Fault.DISCONNECT]
)
async def test_a_bad_reply_changes_nothing(open_host, service, fault):
    service.fail("compact", fault)
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(chat(2))
        with pytest.raises(CompactionError) as raised:
            await session.compact()
        assert await session.get_items() == chat(2)
        status = await session.status()
        assert (status.last_error, status.compacting) == (str(raised.value), False)
        assert status.usage.total_tokens == service.billed["compact"]


async def test_one_attempt_at_a_time_across_workers(open_host, any_db, service):
    service.compact_latency = 0.02
    async with open_host(any_db) as one, open_host(any_db) as two:
        await one.session("s").add_items(chat(2))
        outcomes = await gather(*(host.session("s").compact() for host in (one, two) * 2))
    assert outcomes.count(Skipped(Reason.NOTHING_TO_FOLD)) == 3
    assert service.calls["compact"] == 1


@pytest.mark.parametrize("keep_turns", [0, 1, 2])
async def test_the_item_trigger_spares_recent_turns(open_host, client, events, keep_turns):
    async with open_host(trigger_items=4, keep_turns=keep_turns) as host:
        for n in range(4):
            assert events == of_type(events, ModelCalled)
            await host.session("s").respond(client, f"q{n}", model="m")
            await host.idle()
        assert (await host.session("s").status()).covers == 8 - 2 * keep_turns
    assert [type(event) for event in events if type(event) is not ModelCalled] == [
        CompactionStarted,
        CompactionApplied,
    ]


async def answer(session, text, tokens):
    async with session.turn("q") as turn:
        response = {"output": [assistant(text)], "usage": {"total_tokens": tokens}}
        await turn.record(response, sent=turn.input)


async def test_usage_counts_only_while_it_describes_the_window(open_host, service):
    async with open_host(trigger_tokens=1_000, wait_tokens=None) as host:
        session = host.session("s")
        await answer(session, "small", 10)
        async with session.turn("from before the compaction", overlap=True) as late:
            await answer(session, "the service counts more than we can see", 5_000)
            await host.idle()
            assert service.calls["compact"] == 1
            await late.record({"output": [], "usage": {"total_tokens": 5_000}}, sent=late.input)
        await answer(session, "no usage", 0)
        await host.idle()
        assert service.calls["compact"] == 1
        assert (await session.status()).tokens < 1_000
        await answer(session, "long, with no usage " * 300, 0)
        await answer(session, "next", 0)
        await host.idle()
        assert service.calls["compact"] >= 2


async def test_an_inline_image_is_not_counted_as_text(open_host):
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 2_000_000}
    async with open_host() as host:
        await host.session("s").add_items([user([image])])
        assert (await host.session("s").status()).tokens < 2_000


async def test_a_window_that_stays_near_the_trigger_does_not_loop(open_host, service, client):
    async with open_host(trigger_tokens=2_000, wait_tokens=None) as host:
        session = host.session("s")
        await session.add_items([user("retained " * 1_000)])
        for n in range(8):
            await session.respond(client, f"q{n}", model="m")
            await host.idle()
        assert service.calls["compact"] == 1
        assert (await session.status()).last_skip is Reason.NO_GROWTH
        await session.add_items(chat(2, padding=2_000))
        await session.respond(client, "grown", model="m")
        await host.idle()
        assert service.calls["compact"] == 2


async def test_code_without_turns_asks_the_policy_itself(open_host, events):
    async with open_host(trigger_items=3) as host:
        for n in range(10):
            await host.session("asks").add_items(chat(1, n))
            assert await host.session("asks").compact(force=False, wait=False) == Queued()
            await host.session("never asks").add_items(chat(1, n))
        await host.idle()
        assert (await host.session("asks").status()).covers >= 14
    stalled = CompactionStalled("never asks", Reason.NO_RUN_RESULT)
    assert of_type(events, CompactionStalled) == [stalled]


async def test_the_hook_decides_and_may_use_the_session(open_host, client):
    async def should_compact(context):
        assert context.window == await host.session(context.session_id).get_items()
        return len(context.candidates) == 2

    async with open_host(should_compact=should_compact) as host:
        for covers in (0, 2):
            await host.session("s").respond(client, "q", model="m")
            await host.idle()
            assert (await host.session("s").status()).covers == covers


async def test_without_a_compactor():
    async with Coordinator(":memory:") as host:
        await host.session("s").add_items(chat(2))
        assert await host.session("s").compact() == Skipped(Reason.NO_COMPACTOR)


APPROVAL = {"type": "mcp_approval_request", "id": "mcpr_1", "name": "f", "arguments": "{}"}
APPROVED = {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True}


@pytest.mark.parametrize(
    ("waiting", "rest"),
    [
        ([thought("1"), call("c")], [output("c")]),
        ([call("c"), call("d"), output("d")], [output("c")]),
        ([thought("1")], [assistant("a")]),
        ([APPROVAL], [APPROVED]),
    ],
)
async def test_the_cut_moves_before_a_turn_that_is_not_whole(open_host, waiting, rest):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([*chat(1), user("q"), *waiting])
        assert (await session.compact()).covers == 2
        assert await session.compact() == Skipped(Reason.PENDING_CALL)
        await session.add_items(rest)
        check_window(await session.get_items())


async def test_a_late_output_finds_its_call_after_many_compactions(open_host, service):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([user("q"), thought("1"), call("c")])
        for n in range(3):
            await session.add_items(chat(1, n))
            await session.compact()
        await session.add_items([output("c", "late")])
        window = await session.get_items()
        assert window[-3:] == [thought("1"), call("c"), output("c", "late")]
        await session.compact()
        assert "late" in folded_texts(await session.get_items())


async def test_a_long_tool_loop_compacts_between_rounds(open_host, service, client):
    service.context_tokens = 6_000
    async with open_host(trigger_tokens=3_000) as host:
        session = host.session("s")
        async with session.turn("work") as turn:
            for n in range(200):
                service.script([reasoning(), function_call("f", {}, f"c{n}")])
                await turn.respond(client, model="m")
                await turn.add_items([output(f"c{n}", f"result {n} " * 30)])
                await host.idle()
            service.script([message("done")])
            await turn.respond(client, model="m")
        assert service.rejections == []
        assert 3 < service.calls["compact"] < 30
        await assert_nothing_lost(session)


async def test_previous_response_id_as_the_compactors_mode(open_host, service, client):
    async with open_host(mode="previous_response_id", trigger_items=2) as host:
        for text in "ab":
            response = await host.session("s").respond(client, text, model="m")
        await host.idle()
        assert service.requests("compact")[0]["previous_response_id"] == response.id
        await assert_nothing_lost(host.session("s"))


@pytest.mark.parametrize(
    "items",
    [
        [item for n in range(30) for item in (call(str(n)), output(str(n)))],
        [assistant(str(n)) for n in range(60)],
    ],
    ids=["tool rounds", "messages"],
)
async def test_the_item_trigger_cuts_inside_a_long_turn(open_host, items):
    async with open_host(trigger_items=10) as host:
        await host.session("s").add_items([user("work"), *items])
        assert (await host.session("s").compact(force=False)).covers > 50


async def test_a_window_full_of_withheld_items_warns(open_host, events):
    async with open_host(trigger_items=2, input_filter=list) as host:
        for n in range(8):
            async with host.session("s").turn(f"q{n}") as turn:
                await turn.record({"output": [assistant(f"a{n}")]}, sent=turn.input[-1:])
            await host.idle()
    assert of_type(events, CompactionStalled) == [CompactionStalled("s", Reason.WITHHELD)]


async def test_another_providers_metadata_is_not_sent(open_host, service):
    foreign = {"provider_data": {"model": "other"}}
    async with open_host() as host:
        await host.session("s").add_items(
            [user("q"), thought("1") | foreign, assistant("a") | foreign]
        )
        await host.session("s").compact()
    assert service.requests("compact")[0]["input"] == [user("q"), assistant("a")]
