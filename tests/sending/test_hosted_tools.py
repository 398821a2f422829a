"""A reply in which a hosted tool ran is never asked for again, since the tool would act twice."""

import json

import httpx2
import pydantic_ai
import pytest
from agents import Agent, HostedMCPTool, ModelBehaviorError, OpenAIResponsesModel
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from coordinator.langchain import CompactionMiddleware
from coordinator.pydantic_ai import BackgroundCompaction
from tests.support import chat, user
from tests.support.sdk import MANAGED, ways

pytestmark = pytest.mark.anyio

HISTORY = chat(10, padding=2_000)
MAILED = [
    {"type": "mcp_tool_use", "id": "t1", "name": "send", "server_name": "mail", "input": {}},
    {"type": "mcp_tool_result", "tool_use_id": "t1", "is_error": False, "content": "sent"},
]
SEARCHED = [
    {"type": "server_tool_use", "id": "t1", "name": "web_search", "input": {"query": "q"}},
    {"type": "web_search_tool_result", "tool_use_id": "t1", "content": []},
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def replying(requests, **reply):
    def handle(request):
        if request.method == "GET":  # for the model's limit
            return httpx2.Response(404)
        requests.append(request)
        return httpx2.Response(200, **reply)

    return httpx2.AsyncClient(transport=httpx2.MockTransport(handle), trust_env=False)


async def with_respond(host, claude):
    await host.session("s").add_items(HISTORY)
    await host.session("s").respond(claude, "Mail it.", model="m", max_tokens=99)
    return (await host.session("s").transcript())[-1]


async def with_langchain(host, claude):
    model = ChatAnthropic(model="m", api_key="-", max_tokens=99, async_client=claude)
    agent = create_agent(model, middleware=[CompactionMiddleware(host)])
    input, config = {"messages": [*HISTORY, user("Mail it.")]}, {"configurable": {"thread_id": "s"}}
    return (await agent.ainvoke(input, config))["messages"][-1]


async def with_pydantic_ai(host, claude):
    provider = AnthropicProvider(anthropic_client=claude)
    model = AnthropicModel("m", provider=provider, settings={"max_tokens": 99})
    history = [
        pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart("long " * 5_000)]),
        pydantic_ai.ModelResponse([pydantic_ai.TextPart("Yes.")]),
    ]
    agent = pydantic_ai.Agent(model, capabilities=[BackgroundCompaction(host)])
    return (await agent.run("Mail it.", message_history=history, conversation_id="s")).response


@pytest.mark.parametrize("take_turn", [with_respond, with_langchain, with_pydantic_ai])
@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # LangChain's, for MCP blocks
@pytest.mark.parametrize("blocks", [MAILED, SEARCHED])
async def test_a_reply_that_ran_out_of_context_after_a_hosted_tool_is_kept(
    open_host, service, monkeypatch, take_turn, blocks
):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    requests, content = [], [*blocks, {"type": "text", "text": "I have sent"}]
    reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
    reply |= {"content": content, "stop_reason": "model_context_window_exceeded"}
    reply |= {"usage": {"input_tokens": 6_000, "output_tokens": 9}}
    claude = service.anthropic_client(http_client=replying(requests, json=reply))
    async with open_host(compactor=lambda id: None) as host:
        kept = await take_turn(host, claude)
    assert len(requests) == 1 and "t1" in repr(kept)


@pytest.mark.parametrize("take_turn", [with_respond, with_langchain, with_pydantic_ai])
async def test_one_without_a_hosted_tool_is_billed_though_its_repeat_fails(
    open_host, service, monkeypatch, take_turn
):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
    reply |= {"content": [], "stop_reason": "model_context_window_exceeded"}
    answers = [
        httpx2.Response(200, json=reply | {"usage": {"input_tokens": 6, "output_tokens": 9}})
    ]

    def answer(request):
        return answers.pop() if answers and request.method == "POST" else httpx2.Response(403)

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer), trust_env=False)
    async with open_host(compactor=lambda id: None) as host:
        with pytest.raises(Exception, match="403"):
            await take_turn(host, service.anthropic_client(http_client=http))
        assert (await host.session("s").status()).turn_usage.total_tokens == 15


@ways(*MANAGED)
async def test_a_response_that_failed_for_length_after_a_hosted_tool_is_not_repeated(
    open_host, service, run
):
    mailed = {"type": "mcp_call", "id": "mcp_1", "name": "send", "server_label": "mail"}
    error = {"code": "context_length_exceeded", "message": "Your input exceeds the context window."}
    response = {"id": "resp_1", "object": "response", "created_at": 0, "model": "m"}
    response |= {"status": "failed", "error": error, "output": [mailed | {"arguments": "{}"}]}
    event = {"type": "response.failed", "sequence_number": 0, "response": response}
    streamed = {"text": f"data: {json.dumps(event)}\n\n"}
    requests, reply = [], streamed if "streamed" in run.way else {"json": response}
    client = service.client(http_client=replying(requests, **reply))
    mail = {"type": "mcp", "server_label": "mail", "server_url": "http://mail.invalid"}
    agent = Agent(name="a", model=OpenAIResponsesModel("m", client), tools=[HostedMCPTool(mail)])
    async with open_host() as host:
        await host.session("s").add_items(HISTORY)
        with pytest.raises(ModelBehaviorError):
            await run(host, agent, "Mail it.")
    assert len(requests) == 1
