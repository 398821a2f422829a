"""Against a real llama.cpp server. Set COORDINATOR_LLAMA to its address, on this machine."""

import os

import pytest
from agents import Agent, ModelSettings, OpenAIResponsesModel
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from coordinator import Coordinator, SummaryCompactor
from coordinator.agents import AgentSession

URL = os.environ.get("COORDINATOR_LLAMA")
CONTEXT_TOKENS = 2_048
TOPICS = ["harbour", "orchard", "railway", "bakery", "glacier", "library", "quarry", "theatre"]

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(1_800),
    pytest.mark.skipif(not URL, reason="set COORDINATOR_LLAMA to opt in"),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def note(n):
    """About 400 tokens."""
    topic = TOPICS[n % len(TOPICS)]
    days = (f"On day {day} the {topic} had {n * 31 + day} visitors." for day in range(28))
    return f"Note {n}, about the {topic}. {' '.join(days)} Say that you have read it."


@pytest.mark.parametrize("way", ["responses", "chat", "anthropic", "agents"])
async def test_a_conversation_of_three_times_the_context(sqlite_path, way):
    client = AsyncOpenAI(base_url=f"{URL}/v1", api_key="none")
    anthropic = AsyncAnthropic(base_url=URL, api_key="none")
    settings = ModelSettings(max_tokens=16)
    agent = Agent(name="a", model=OpenAIResponsesModel("m", client), model_settings=settings)
    compactor, events = SummaryCompactor(anthropic if way == "anthropic" else client, "m"), []

    async with Coordinator(sqlite_path, compactor=compactor, on_event=events.append) as host:
        session = host.session("s")
        for n in range(16):
            if way == "agents":
                await AgentSession("s", host).run(agent, note(n))
            elif way == "responses":
                await session.respond(client, note(n), model="m", max_output_tokens=16)
            else:
                sender = anthropic if way == "anthropic" else client
                await session.respond(sender, note(n), model="m", api=way, max_tokens=16)
        status = await session.status()
        stored = str(await session.transcript())
    print(way, status, [type(event).__name__ for event in events])
    assert all(note(n) in stored for n in range(16))
    assert status.context_tokens == CONTEXT_TOKENS
