"""Where requests share one context, as on llama.cpp, our summary never costs a turn its place."""

import anyio
import pytest

from coordinator import Limits
from coordinator.testing import SimulatedService
from tests.support import chat, gather
from tests.support.virtual import Inline, on_virtual_time
from tests.support.ways import on, talking, through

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
        await talk.host.idle()
        assert (await talk.session.status()).checkpoints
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
