"""A failure that does not come as a plain error status is repaired, or raised in its own words."""

import pydantic_ai
import pytest
from pydantic_ai.models.fallback import FallbackModel

from coordinator.pydantic_ai import BackgroundCompaction
from coordinator.testing import Rejection, SimulatedService, message
from tests.support import chat
from tests.support.ways import Talk, on, talking, through

pytestmark = pytest.mark.anyio

STREAMED = ("run_streamed", "langchain_streamed", "pydantic_ai_streamed")


@through(
    *on("responses", STREAMED),
    *on("chat", STREAMED),
    *on("anthropic", STREAMED),
    *on("chat", ("respond", "run")),
    "turn/responses",
    "respond/anthropic",
)
async def test_an_overflow_inside_a_200_is_repaired(route, service):
    service.context_tokens, service.overflow_in_reply = 4_000, True
    async with talking(route, service) as talk:
        await talk.seed(chat(10, padding=2_000))
        answer = await talk.say("Go on.")
    assert answer.startswith("Reply") and "".join(talk.shown) in ("", answer)


@through(
    *on("responses", ("respond", "turn", "run", "run_streamed")),
    *on("chat", ("respond", "run", "run_streamed", "langchain")),
    "respond/anthropic",
)
async def test_a_200_that_holds_only_an_error_is_raised_in_the_providers_words(route, service):
    service.refuse = lambda _: Rejection(200, "upstream", "The upstream provider is on fire.")
    async with talking(route, service) as talk:
        with pytest.raises(Exception, match="provider is on fire"):
            await talk.say("Hello.")
        service.refuse = None
        await talk.say("Hello again.")
        assert "on fire" not in str(await talk.session.transcript())


@through("pydantic_ai/chat")
async def test_an_overflow_of_every_fallback_model_is_repaired(route, service):
    service.context_tokens = 4_000
    async with talking(route, service) as talk:
        await talk.seed(chat(10, padding=2_000))
        spare = Talk(route, SimulatedService(1, context_tokens=4_000), talk.host)
        model = FallbackModel(talk.pydantic_model(), spare.pydantic_model())
        agent = pydantic_ai.Agent(model, capabilities=[BackgroundCompaction(talk.host)])
        result = await agent.run("Go on.", message_history=talk.history, conversation_id="s")
    assert result.output.startswith("Reply")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_replies_that_always_run_out_of_room_cost_every_way_the_same_few_calls():
    calls = {}
    for route in on("anthropic", ("respond", "turn", "langchain", "pydantic_ai")):
        service = SimulatedService(context_tokens=8_000, model=lambda _: [message("on " * 12_000)])
        async with talking(route, service) as talk:
            await talk.seed(chat(14, padding=2_000))
            await talk.say("Go on.")
        calls[route] = service.calls["create"]
    assert set(calls.values()) in ({2}, {3}), calls
