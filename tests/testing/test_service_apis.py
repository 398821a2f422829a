"""The simulated Chat Completions and Anthropic Messages, through real clients and frameworks."""

import json
import subprocess
import sys

import anthropic
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from coordinator.clients.overflow import overflow_of
from coordinator.dialects.anthropic.rules import ON_DEMAND_BETA, THRESHOLD_BETA
from coordinator.testing import (
    Fault,
    Rejection,
    check_chat,
    check_messages,
    folded_texts,
    function_call,
    message,
    reasoning,
    texts,
)
from tests.support import assistant, user

pytestmark = pytest.mark.anyio

SYSTEM = {"role": "system", "content": "rules"}
TEXT = {"type": "text", "text": "t"}
SIGNED = {"type": "compaction", "content": "s", "signature": "x"}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
LOOK = [reasoning(), message("Looking."), function_call("look", {"a": 1}, call_id="c")]
SUMMARISE = {"compaction": {"type": "summarize"}, "betas": [ON_DEMAND_BETA]}


def calls(*ids):
    function = {"name": "f", "arguments": "{}"}
    listed = [{"id": name, "type": "function", "function": function} for name in ids]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def tool(name):
    return {"role": "tool", "tool_call_id": name, "content": "seen"}


def use(name):
    return {"type": "tool_use", "id": name, "name": "f", "input": {}}


def result(name):
    return {"type": "tool_result", "tool_use_id": name, "content": "seen"}


async def claude(service, messages, streamed=False, **options):
    api = service.anthropic_client().beta.messages
    request = {"model": "m", "max_tokens": 100, "messages": messages, **options}
    if not streamed:
        return await api.create(**request)
    async with api.stream(**request) as stream:
        return await stream.get_final_message()


async def refused(service, request):
    with pytest.raises((anthropic.BadRequestError, openai.BadRequestError)):
        await request
    return service.rejections[-1].code


def test_anthropic_is_imported_only_when_used():
    code = "import sys, coordinator, coordinator.testing; sys.exit('anthropic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("messages", "code"),
    [
        ([calls("a")], "missing_tool_output"),
        ([calls("a", "a"), tool("a"), user("q")], "missing_tool_output"),
        ([calls("a"), user("q"), tool("a")], "missing_tool_output"),
        ([user("q"), tool("a")], "missing_tool_call"),
        ([calls()], "invalid_value"),
        ([assistant(None)], "invalid_value"),
        ([user([{"type": "input_text", "text": "q"}])], "invalid_value"),
        ([function_call("f")], "invalid_value"),
    ],
)
async def test_broken_chat_messages_are_refused(service, client, messages, code):
    with pytest.raises(Rejection, match=code):
        check_chat(messages)
    request = client.chat.completions.create(model="m", messages=messages)
    assert await refused(service, request) == code


@pytest.mark.parametrize(
    ("option", "messages"),
    [
        ("alternating_roles", [SYSTEM, user("a"), user("b")]),
        ("alternating_roles", [assistant("a"), user("b")]),
        ("unique_call_ids", [user("q"), calls(""), tool(""), calls(""), tool("")]),
        ("needs_reasoning_content", [user("q"), calls("a"), tool("a")]),
    ],
)
async def test_rules_that_only_some_servers_have(service, client, option, messages):
    await client.chat.completions.create(model="m", messages=messages)
    setattr(service, option, True)
    await refused(service, client.chat.completions.create(model="m", messages=messages))
    valid = [SYSTEM, user("q"), calls("a"), tool("a"), assistant("a"), user("r")]
    await client.chat.completions.create(model="m", messages=valid)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_chat_reply_follows_the_script(service, client, streamed):
    service.script(LOOK)
    request = {"model": "m", "messages": [SYSTEM, user("q")]}
    if streamed:
        usage = {"include_usage": True}
        async with client.chat.completions.stream(**request, stream_options=usage) as stream:
            reply = await stream.get_final_completion()
    else:
        reply = await client.chat.completions.create(**request)
    (choice,) = reply.choices
    assert texts([choice.message, tool("c")]) == ["Looking.", '{"a":1}', "seen"]
    assert choice.finish_reason == "tool_calls" and choice.message.reasoning_content
    assert service.billed == {"create": reply.usage.total_tokens}


async def test_a_summary_request_is_told_from_a_conversation(service, client):
    service.summary_models = {"small"}
    for model, text in [("m", "q"), ("m", json.dumps(user("q"))), ("small", "q")]:
        await client.chat.completions.create(model=model, messages=[SYSTEM, user(text)])
    assert service.calls == {"create": 1, "chat": 2}


@pytest.mark.parametrize(
    ("messages", "code"),
    [
        ([user("q"), assistant([use("a")])], "missing_tool_output"),
        ([assistant([use("a")]), user([TEXT, result("a")])], "missing_tool_output"),
        ([assistant([use("a"), use("b")]), user([result("a")])], "missing_tool_output"),
        ([assistant([use("a")]), user([result("a")])] * 2, "duplicate_call_id"),
        ([user([result("a")])], "missing_tool_call"),
        ([assistant([SEARCH]), user("q")], "missing_tool_output"),
        ([user("q"), assistant([FOUND])], "missing_tool_call"),
        ([SYSTEM, user("q")], "invalid_value"),
        ([assistant([]), user("q")], "invalid_value"),
        ([{**user("q"), "id": "m"}], "invalid_value"),
        ([user([{**TEXT, "cache_control": {"type": "ephemeral"}}] * 5)], "too_many_cache_markers"),
        ([user("q"), assistant([SIGNED])], "invalid_compaction"),
        ([assistant([SIGNED, SIGNED])], "invalid_compaction"),
    ],
)
async def test_broken_anthropic_messages_are_refused(service, messages, code):
    with pytest.raises(Rejection, match=code):
        check_messages(messages)
    assert await refused(service, claude(service, messages)) == code


def test_a_server_result_may_open_the_next_response():
    window = [assistant([SEARCH, use("a")]), user([result("a")]), user("q"), assistant([FOUND])]
    check_messages(window)
    assert texts(window) == ["{}", "{}", "seen", "q"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_thinking_is_bound_to_its_prefix(service, streamed):
    service.reasoning = True
    history = []
    for question in "abc":
        history.append(user(question))
        reply = await claude(service, history, streamed, system="s")
        history.append(assistant(reply.content))
    history.append(user("d"))

    def without_thinking(at):
        return [*history[:at], assistant(history[at]["content"][1:]), *history[at + 1 :]]

    await claude(service, without_thinking(1), system="s")
    for changed in [
        claude(service, without_thinking(3), system="s"),
        claude(service, history[2:], system="s"),
        claude(service, history, system="other"),
    ]:
        assert await refused(service, changed) == "thinking_prefix_mismatch"
    lenient = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert len((await claude(service, history, thinking=lenient)).input_transformations) == 3


async def test_on_demand_compaction_keeps_the_tails_thinking_under_the_same_system(service):
    folded = [user("a"), assistant("b")]
    service.script(LOOK)
    reply = await claude(service, [*folded, user("q")], system="s")
    tail = [user("q"), assistant(reply.content), user([result("c")])]
    same, other = [await claude(service, folded, system=s, **SUMMARISE) for s in ("s", "t")]
    assert (same.stop_reason, same.usage.input_tokens) == ("compaction", 0)
    assert same.usage.iterations[0].input_tokens > 0
    window = [assistant(same.content), *tail]
    assert folded_texts(window) == ["a", "b"]

    replay = {"system": "s", "betas": [ON_DEMAND_BETA]}
    await claude(service, window, **replay)
    edited = {**same.content[0].to_dict(), "content": "other"}
    for code, messages, options in [
        ("missing_beta", window, {"system": "s"}),
        ("thinking_prefix_mismatch", [assistant(other.content), *tail], replay),
        ("thinking_prefix_mismatch", [window[0], user("carried"), *tail], replay),
        ("invalid_signature", [assistant([edited]), user("q")], replay),
        ("invalid_compaction", folded, {**SUMMARISE, "context_management": {"edits": []}}),
    ]:
        assert await refused(service, claude(service, messages, **options)) == code


@pytest.mark.parametrize("streamed", [False, True])
async def test_threshold_compaction(service, streamed):
    edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 100}}
    options = {"context_management": {"edits": [edit]}, "betas": [THRESHOLD_BETA]}
    service.reasoning = True
    history = [user("a" * 800)]
    service.fail("create", Fault.NO_COMPACTION_ITEM)
    assert (await claude(service, history, streamed, **options)).content[0].content is None
    reply = await claude(service, history, streamed, **options)
    assert [part.type for part in reply.usage.iterations] == ["compaction", "message"]
    history += [assistant(reply.content), user("b")]
    assert folded_texts(history) == ["a" * 800]
    for window in (history, history[1:]):
        later = await claude(service, window, streamed, **options)
        assert [block.type for block in later.content] == ["thinking", "text"]
    assert await refused(service, claude(service, history)) == "missing_beta"


async def test_anthropic_overflow_over_http(service):
    service.context_tokens = 10
    async with service.serve() as url:
        direct = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        async with anthropic.AsyncAnthropic(
            api_key="-", base_url=url, http_client=direct
        ) as remote:
            options = {"model": "m", "max_tokens": 9}
            reply = await remote.messages.create(messages=[user("x" * 40)], **options)
            assert reply.stop_reason == "model_context_window_exceeded"
            await remote.beta.messages.create(messages=[user("x")], **options, **SUMMARISE)
            with pytest.raises(anthropic.BadRequestError, match="11 tokens > 10 maximum"):
                await remote.messages.create(messages=[user("x" * 41)], **options)


def look(a: int) -> str:
    """Look at something."""
    return "seen"


async def run_langchain(service, api, streamed, question):
    if api == "chat":
        client = service.client()
        model = ChatOpenAI(
            model="m", api_key="-", root_async_client=client, async_client=client.chat.completions
        )
    else:
        client = service.anthropic_client()
        model = ChatAnthropic(model="m", api_key="-", max_tokens=99, async_client=client)
    agent = create_agent(model, [look], system_prompt="rules")
    modes = ["values", "messages"] if streamed else ["values"]
    steps = agent.astream({"messages": [user(question)]}, stream_mode=modes)
    return [value async for mode, value in steps if mode == "values"][-1]["messages"][-1].text


async def run_pydantic_ai(service, api, streamed, question):
    if api == "chat":
        model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=service.client()))
    else:
        provider = AnthropicProvider(anthropic_client=service.anthropic_client())
        model = AnthropicModel("m", provider=provider)

    async def drain(context, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(model, tools=[look], instructions="rules")
    return (await agent.run(question, event_stream_handler=drain if streamed else None)).output


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # The frameworks run on nothing else.
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["chat", "anthropic"])
@pytest.mark.parametrize("run", [run_langchain, run_pydantic_ai])
async def test_a_framework_runs_a_tool_loop_and_meets_the_limit(
    anyio_backend, service, monkeypatch, run, api, streamed
):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    service.script(LOOK, [message("Done.")])
    assert await run(service, api, streamed, "q") == "Done."
    last = service.requests("create")[-1]
    assert texts(last["messages"])[-1] == "seen"
    assert (service.calls, service.rejections) == ({"create": 2}, [])
    assert last.get("stream") or not streamed

    service.context_tokens = 50
    with pytest.raises(Exception, match="50") as caught:
        await run(service, api, streamed, "q" * 400)
    assert overflow_of(caught.value).limit == 50


def test_recorded_conversations_are_valid(recordings):
    for name, check in [
        ("chat.jsonl", check_chat),
        ("anthropic/conversations.jsonl", check_messages),
    ]:
        for line in (recordings / name).read_text().splitlines():
            items = json.loads(line)["items"]
            ends = [at for at, item in enumerate(items, 1) if item["role"] == "user"]
            check(items[: ends[-1]])


async def test_recorded_threshold_requests_are_accepted(service, recordings):
    for path in (recordings / "anthropic").glob("*.json"):
        for exchange in json.loads(path.read_text()):
            body = exchange["request"]
            await claude(service, body["messages"], extra_body=body, betas=[THRESHOLD_BETA])
    assert service.calls["create"] and not service.rejections
