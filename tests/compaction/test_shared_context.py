"""Where requests share one context, as on llama.cpp, our summary never costs a turn its place."""

import asyncio

import anyio
import pytest

from coordinator import Limits
from coordinator.events import TurnWaited
from coordinator.testing import SimulatedService
from tests.support import chat, gather
from tests.support.virtual import Inline, on_virtual_time
from tests.support.ways import on, reads, talking, through

STREAMED = on("chat", ("run_streamed", "langchain_streamed", "pydantic_ai_streamed"))
IMPATIENT = Limits(wait_seconds=0.05)


@pytest.fixture
def service():
    return SimulatedService(
        context_tokens=4_096, llama_cpp=True, shared_context=True, reports_limit="llama.cpp"
    )


@pytest.mark.parametrize("summary_seconds", [20, 45])
@on_virtual_time
async def test_nine_turns_on_a_small_server_all_succeed_and_a_summary_lands(
    service, summary_seconds
):
    service.latency, service.compact_latency = 14, summary_seconds
    async with talking("respond/chat", service, summarises=True, runtime=Inline) as talk:
        for n in range(9):
            started = anyio.current_time()
            await talk.say(f"Note {n}: " + "word " * 560)
            assert anyio.current_time() - started <= 14 + Limits().wait_seconds + 1
        assert (await talk.session.status()).checkpoints  # though the turns left it no pause
        await talk.host.idle()
    assert service.rejections == []


async def nearly_due(talk):
    """Its window and a summary of it do not fit together, once the next turn is added."""
    await talk.seed(chat(6, padding=1_100))
    await talk.say("Hello.")
    await talk.host.idle()


@pytest.mark.anyio
@through(*STREAMED, "respond/chat")
async def test_a_turn_is_not_ended_by_a_summary_that_is_under_way(route, service):
    async with talking(route, service, summarises=True, limits=IMPATIENT) as talk:
        await nearly_due(talk)
        summary = service.hold("chat")
        await talk.session.compact(wait=False)
        await summary.arrived()
        try:
            answer = await talk.say("word " * 800)
        finally:
            summary.release()
    assert answer.startswith("Reply") and service.rejections == []


@pytest.mark.anyio
@through(*STREAMED)
async def test_a_summary_does_not_end_a_stream_that_is_under_way(route, service):
    async def compact_meanwhile():
        await stream.arrived()
        await talk.session.compact(wait=False)
        # It should not come at all while the stream is held, so no event can end this wait.
        with anyio.move_on_after(0.1):
            await summary.arrived()
        stream.release()
        summary.release()

    async with talking(route, service, summarises=True, limits=IMPATIENT) as talk:
        await nearly_due(talk)
        stream, summary = service.hold("create"), service.hold("chat")
        answer, _ = await gather(talk.say("word " * 800), compact_meanwhile())
        assert service.rejections == [] and answer.startswith("Reply")
        await talk.host.idle()
        assert (await talk.session.status()).checkpoints


@on_virtual_time
async def test_one_summary_is_waited_for_once_and_lands_after_it_was_displaced(service):
    async with talking("respond/chat", service, summarises=True, runtime=Inline) as talk:
        await nearly_due(talk)
        service.latency, service.compact_latency = 1, 100
        await talk.session.compact(wait=False)
        for name in "ab":
            await anyio.sleep(1)
            async with talk.host.session(name).turn("word " * 2_600) as turn:
                await turn.respond(talk.client, model="m", api="chat")
        await talk.host.idle()
        assert (await talk.session.status()).checkpoints
    assert [event.timed_out for event in talk.events if isinstance(event, TurnWaited)] == [True]
    assert service.rejections == []


@pytest.mark.anyio
@through(*STREAMED[1:], "respond/chat")
async def test_a_cancelled_turn_gives_its_room_back(route, service):
    async with talking(route, service, summarises=True) as talk:
        await nearly_due(talk)
        request = service.hold("create")
        turn = asyncio.create_task(talk.say("word " * 800))
        await request.arrived()
        turn.cancel()
        await asyncio.wait([turn])
        with anyio.fail_after(5):
            assert (await talk.session.compact()).covers


@on_virtual_time
async def test_a_tool_loop_waits_once_for_a_slow_summary(service):
    service.latency, service.compact_latency = 1, 500
    async with talking("turn/chat", service, summarises=True, runtime=Inline) as talk:
        talk.page = lambda number: "word " * 560
        await nearly_due(talk)
        await talk.session.compact(wait=False)
        await anyio.sleep(1)
        service.script(*reads(*range(5)))
        assert await talk.say("Read on.") == "Done."
    assert [event.timed_out for event in talk.events if isinstance(event, TurnWaited)] == [True]
    assert service.rejections == []
