"""Histories, items and windows that do not fit, and summaries that cannot be read."""

import json

import openai
import pytest

from coordinator import (
    Compacted,
    CompactionError,
    OpenAICompactor,
    RetainedOverflow,
    Skipped,
    UnreadableSummary,
)
from coordinator.testing import Fault, folded_texts, function_call, texts
from tests.support import (
    assert_nothing_lost,
    assistant,
    call,
    chat,
    gather,
    output,
    user,
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("limit", ["compact_context_tokens", "max_body_bytes"])
async def test_twenty_times_the_context_folds_whole(open_host, service, client, limit, known):
    setattr(service, limit, 10_000 if limit == "compact_context_tokens" else 40_000)
    items = chat(100, padding=8_000)
    compactor = OpenAICompactor(client, "m", max_input_tokens=9_000 if known else None)
    async with open_host(compactor=compactor) as host:
        session = host.session("s")
        await session.add_items(items)
        outcome = await session.compact()
        assert folded_texts(await session.get_items()) == texts(items)
        assert 20 <= outcome.usage.calls <= 100
        assert outcome.usage.total_tokens == service.billed["compact"]
        assert await session.undo_compaction()
        assert await session.get_items() == items


@pytest.mark.parametrize("then", ["fails", "is voided"])
async def test_each_piece_is_kept_and_checks_again(open_host, service, client, then):
    async with open_host(compactor=OpenAICompactor(client, "m", max_input_tokens=3_000)) as host:
        session = host.session("s")
        await session.add_items(chat(10, padding=4_000))
        first, second = service.hold("compact"), service.hold("compact")

        async def interfere():
            await first.arrived()
            first.release()
            await second.arrived()
            if then == "fails":
                service.fail("compact", Fault.SERVER_ERROR)
            else:
                await session.pop_item()
            second.release()

        outcome, _ = await gather(session.compact(), interfere())
        assert isinstance(outcome, CompactionError if then == "fails" else Skipped)
        status = await session.status()
        assert (status.covers, service.calls["compact"]) == (4, 2)
        assert status.usage.total_tokens == service.billed["compact"]
        await session.compact()
        assert folded_texts(await session.get_items()) == texts(await session.transcript())


HUGE = "start " + "x" * 200_000 + " end"
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 200_000}


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(
    "turn",
    [
        [user("q"), call("c"), output("c", HUGE)],
        [user("q"), call("c", json.dumps({"text": HUGE})), output("c")],
        [user("q"), call("c"), output("c", [{"type": "input_text", "text": "part"}] * 50_000)],
        [user([{"type": "input_text", "text": HUGE}, IMAGE]), assistant("a")],
    ],
    ids=["output", "arguments", "parts", "message"],
)
async def test_an_item_too_large_alone_is_clamped_in_the_copy(
    open_host, service, client, turn, known
):
    service.compact_context_tokens = 5_000
    items = [*chat(2), *turn, *chat(2, 2)]
    compactor = OpenAICompactor(client, "m", max_input_tokens=4_000 if known else None)
    async with open_host(compactor=compactor) as host:
        session = host.session("s")
        await session.add_items(items)
        assert (await session.compact()).covers == len(items)
        folded = folded_texts(await session.get_items())
        assert sum("[truncated: " in text for text in folded) == 1
        assert set(texts(chat(4))) <= set(folded)
        assert await session.transcript() == items


async def test_a_carried_call_makes_its_piece_smaller_rather_than_clamped(open_host, client):
    async with open_host(compactor=OpenAICompactor(client, "m", max_input_tokens=3_000)) as host:
        session = host.session("s")
        await session.add_items([user("q"), call("c", json.dumps("x" * 6_000)), *chat(1)])
        await session.compact()
        await session.add_items([output("c"), *chat(4, 1, padding=2_400)])
        await session.compact()
        await assert_nothing_lost(session)


async def test_retained_messages_that_fill_the_context_stop_the_paying(open_host, service, client):
    service.compact_context_tokens = 3_000
    async with open_host(trigger_items=1) as host:
        session = host.session("s")
        await session.add_items(
            [i for n in range(40) for i in (user(f"{n}" * 400), assistant("a"))]
        )
        with pytest.raises(RetainedOverflow, match="retained"):
            await session.compact()
        billed = service.billed["compact"]
        for n in range(3):
            await session.respond(client, f"q{n}", model="m")
            await host.idle()
        assert service.billed["compact"] == billed
        assert "truncated" not in str(await session.get_items())
        await assert_nothing_lost(session)


async def test_respond_compacts_and_tries_once_more(open_host, service, client):
    service.context_tokens = 3_000
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(chat(10, padding=2_000))
        await session.respond(client, "fits after all", model="m")
        assert service.calls["create"] == 2
        assert texts(await session.transcript()).count("fits after all") == 1
        with pytest.raises(openai.BadRequestError):
            await session.respond(client, "never fits " * 9_000, model="m")
        assert service.calls["create"] == 3
        await session.respond(client, "and only that turn failed", model="m")


async def test_a_turn_survives_a_tool_output_that_overflows_it(open_host, service, client):
    service.context_tokens = 5_000
    service.script([function_call("f", {}, "c")])
    async with open_host() as host:
        async with host.session("s").turn("go") as turn:
            await turn.respond(client, model="m")
            await turn.add_items([output("c", HUGE)])
            await turn.respond(client, model="m")
        assert output("c", HUGE) in await host.session("s").transcript()


@pytest.mark.parametrize("automatic", [False, True])
async def test_a_change_of_account_is_repaired_by_a_rebuild(
    open_host, any_db, service, client, automatic
):
    service.reasoning = True
    options = {"model": "m", "include": ["reasoning.encrypted_content"]}
    async with open_host(any_db, auto_rebuild=automatic) as host:
        session = host.session("s")
        for text in "ab":
            await session.respond(client, text, **options)
            await session.compact()
        await session.respond(client, "c", **options)
        service.account = "another"
        if not automatic:
            with pytest.raises(UnreadableSummary, match="rebuild"):
                await session.respond(client, "d", **options)
            with pytest.raises(UnreadableSummary, match="rebuild"):
                await session.compact(mode="input")
            assert isinstance(await session.rebuild(), Compacted)
        await session.respond(client, "d", **options)
        await host.idle()
        assert (await session.status()).checkpoints == 1
        await assert_nothing_lost(session)


async def test_a_rebuild_that_fails_early_changes_nothing(open_host, service, client):
    async with open_host() as host:
        await host.session("s").add_items(chat(10, padding=4_000))
        await host.session("s").compact()
    async with open_host(compactor=OpenAICompactor(client, "m", max_input_tokens=3_000)) as host:
        session = host.session("s")
        window = await session.get_items()

        async def fail_the_next():
            gate = service.hold("compact")
            first.release()
            await gate.arrived()
            service.fail("compact", Fault.SERVER_ERROR)
            gate.release()

        first = service.hold("compact")
        error, _ = await gather(session.rebuild(), fail_the_next())
        assert isinstance(error, CompactionError)
        assert await session.get_items() == window
