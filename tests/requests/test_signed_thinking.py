"""Signed thinking goes back as it came while all before it stands, and otherwise not at all."""

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool

from coordinator import Coordinator, Policy
from coordinator.langchain import CompactionMiddleware
from coordinator.testing import function_call, message, reasoning
from tests.support import assistant, user

pytestmark = pytest.mark.anyio

OPTIONS = {"model": "m", "max_tokens": 99}


def thinking_in(messages):
    blocks = (b for m in messages if isinstance(m["content"], list) for b in m["content"])
    return [block for block in blocks if "thinking" in block["type"]]


def result(call_id, text):
    return user([{"type": "tool_result", "tool_use_id": call_id, "content": text}])


@pytest.mark.parametrize(
    ("policy", "thoughts"),
    [(Policy(), 2), (Policy(preview_tokens=200), 0), (Policy(context_tokens=2_000), 0)],
    ids=["whole", "previewed", "shortened to fit"],
)
async def test_imported_thinking_is_dropped_after_a_shortened_item(service, policy, thoughts):
    client, history = service.anthropic_client(), []

    async def say(said):
        history.append(said)
        reply = await client.messages.create(messages=history, **OPTIONS)
        history.append(assistant([block.to_dict() for block in reply.content]))

    service.script([function_call("read", {}, "toolu_1")], *[[reasoning(), message("Yes.")]] * 2)
    for said in (user("Read."), result("toolu_1", "word " * 4_000), user("Sure?")):
        await say(said)
    async with Coordinator(":memory:", policy=policy) as host:
        await host.session("s").add_items(history)
        await host.session("s").respond(client, "Go on.", **OPTIONS)
    sent = service.requests("create")[-1]["messages"]
    assert ("truncated" in str(sent), len(thinking_in(sent))) == (not thoughts, thoughts)
    assert service.rejections == []


@pytest.mark.parametrize(
    "block",
    [
        {"type": "thinking", "thinking": "Let me see. " * 150, "signature": "EqQB" * 100},
        {"type": "redacted_thinking", "data": "EmwK" * 450},
    ],
    ids=lambda block: block["type"],
)
async def test_a_shortened_message_keeps_its_thinking_whole(service, block):
    write = {"type": "tool_use", "id": "toolu_1", "name": "write", "input": {"text": "a " * 9_000}}
    async with Coordinator(":memory:", policy=Policy(context_tokens=3_000)) as host:
        session = host.session("s")
        await session.add_items([user("Write."), assistant([block, write])])
        await session.respond(service.anthropic_client(), [result("toolu_1", "done")], **OPTIONS)
    [request] = service.requests("create")
    assert "truncated" in str(request)
    assert thinking_in(request["messages"]) == [block]


@tool
def read(page: int) -> str:
    """Read a page."""
    return "word " * 30


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_reply_to_a_window_without_the_latest_round_keeps_its_thinking(
    service, monkeypatch
):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    too_many = [function_call("read", {"page": page}) for page in range(80)]
    service.script(too_many, [reasoning(), function_call("read", {"page": 0})], [message("Done.")])
    async with (
        service.serve() as url,
        Coordinator(":memory:", policy=Policy(context_tokens=1_500)) as host,
    ):
        model = ChatAnthropic(base_url=url, api_key="simulated", max_retries=0, **OPTIONS)
        agent = create_agent(model, [read], middleware=[CompactionMiddleware(host)])
        async with model._async_client:  # LangChain would keep its connections past this loop.
            await agent.ainvoke({"messages": ["Read."]}, {"configurable": {"thread_id": "t"}})
    _, without_the_round, last = (request["messages"] for request in service.requests("create"))
    assert "tool_result" not in str(without_the_round)
    assert last[: len(without_the_round)] == without_the_round
    assert (len(thinking_in(last)), service.rejections) == (1, [])
