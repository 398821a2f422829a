"""Against a real llama.cpp server. Set COORDINATOR_LLAMA to its address, on this machine.

    llama-server -m smol.gguf -c 4096 --chat-template-file tests/sending/llama_tools.jinja

SmolLM2-135M will do. Its own template has no tools, so without that file the tool loop is skipped.
It cannot write a summary, so a grammar dictates one. Use `pytest -s` to see the times and events.
"""

import os
import time
from contextlib import asynccontextmanager

import httpx2
import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from coordinator import Coordinator, SummaryCompactor
from coordinator.testing import texts
from tests.support import assistant, user

URL = os.environ.get("COORDINATOR_LLAMA")
CONTEXT_TOKENS = 4_096
TOPICS = ["harbour", "orchard", "railway", "bakery", "glacier", "library", "quarry", "theatre"]
SUMMARY = 'root ::= "<summary>The user asked for notes on visitors to be read.</summary>"'
CALL = 'Hi.\n<tool_call>\n{"name": "w", "arguments": {"city": "Paris"}}\n</tool_call>'
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not URL, reason="set COORDINATOR_LLAMA to opt in"),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def refusals():
    return []


@pytest.fixture
async def http(refusals):
    async def note_refusal(response):
        if response.is_error and response.request.method == "POST":
            refusals.append(await response.aread())

    hooks = {"response": [note_refusal]}
    async with httpx2.AsyncClient(event_hooks=hooks, timeout=600, trust_env=False) as http:
        yield http


@pytest.fixture
def client(http):
    return AsyncOpenAI(base_url=f"{URL}/v1", api_key="none", http_client=http, max_retries=0)


@asynccontextmanager
async def conversation(client):
    """No limit is given, to the host or to the compactor."""
    began = time.monotonic()

    def log(what):
        print(f"{time.monotonic() - began:6.1f} s  {what}")

    compactor = SummaryCompactor(client, "m", grammar=SUMMARY)
    async with Coordinator(":memory:", compactor=compactor, on_event=log) as host:
        yield host.session("s"), log


def note(n):
    """About 700 tokens."""
    topic = TOPICS[n % len(TOPICS)]
    days = (
        f"On day {day} the {topic} had {n * 31 + day} visitors, and most of them stayed until the "
        "late evening."
        for day in range(29)
    )
    return f"Note {n}, about the {topic}. {' '.join(days)}"


async def test_nine_turns_all_succeed_and_a_summary_lands(client, refusals):
    async with conversation(client) as (session, log):
        for n in range(9):
            reply = await session.respond(client, note(n), model="m", api="chat", max_tokens=4)
            log(f"turn {n + 1}: {reply.usage.prompt_tokens} tokens")
        status, stored = await session.status(), str(await session.transcript())
    assert all(note(n) in stored for n in range(9))
    assert (status.context_tokens, refusals) == (CONTEXT_TOKENS, []) and status.checkpoints


async def test_a_streamed_tool_loop_outgrows_the_context(client, http, refusals):
    if not (await http.get(f"{URL}/props")).json()["chat_template_caps"]["supports_tool_calls"]:
        pytest.skip("the server's template has no tools")
    tools = [{"type": "function", "function": {"name": "w", "parameters": CITY}}]
    options = {"model": "m", "api": "chat", "tools": tools, "max_tokens": 45, "temperature": 0}
    # So small a model calls a tool only if it has just seen that done, so each result shows it.
    example = f"<|im_end|>\n<|im_start|>assistant\n{CALL}<|im_end|>\n<|im_start|>user\nAgain."
    async with conversation(client) as (session, log):
        await session.add_items([user("Weather in Paris?"), assistant(CALL)] * 3)
        async with session.turn("Weather in Paris?") as turn:
            for n in range(7):
                async with turn.stream(client, **options) as stream:
                    events = [event async for event in stream]
                call, *_ = stream.response.choices[0].message.tool_calls
                log(f"round {n + 1}: {len(events)} events, {stream.response.usage.prompt_tokens}")
                result = note(n) + example * 2
                await turn.add_items([{"role": "tool", "tool_call_id": call.id, "content": result}])
        status = await session.status()
    assert (status.context_tokens, refusals) == (CONTEXT_TOKENS, []) and status.checkpoints


@pytest.mark.parametrize("api", ["responses", "chat", "anthropic"])
async def test_a_stream_is_read_whole_or_stopped_and_the_session_goes_on(
    client, http, refusals, api
):
    anthropic = AsyncAnthropic(base_url=URL, api_key="none", http_client=http, max_retries=0)
    limit = "max_output_tokens" if api == "responses" else "max_tokens"
    options = {"model": "m", "api": api, limit: 12, "extra_body": {"temperature": 0}}

    async def say(text, most_pieces=None):
        pieces = []
        async with session.stream(
            anthropic if api == "anthropic" else client, text, **options
        ) as s:
            async for piece in s.text_stream:
                pieces.append(piece)
                if len(pieces) == most_pieces:
                    break
        log(pieces)
        return "".join(pieces)

    async with conversation(client) as (session, log):
        said = [
            await say("Describe a harbour."),
            await say("And a bakery?", 2),
            await say("Go on."),
        ]
        stored, status = await session.get_items(), await session.status()
    assert all(said) and texts(stored)[1::2] == said
    assert (status.context_tokens, refusals) == (CONTEXT_TOKENS, [])
