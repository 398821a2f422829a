"""`CompactionMiddleware`, through real agents and model classes."""

import re
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

import anyio
import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_model_call
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.load import dumpd
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    message_to_dict,
)
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from coordinator import InvalidInput, InvalidItem, SummaryCompactor
from coordinator.blocking import BlockingCoordinator
from coordinator.langchain import CompactionMiddleware
from coordinator.recall.tools import TOOLS
from coordinator.testing import Fault, function_call, message, reasoning, texts
from tests.support.frameworks import known, sent, summarised

pytestmark = pytest.mark.anyio

THREAD = {"configurable": {"thread_id": "t"}}
every_api = pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")


@pytest.fixture
def api():
    return "chat"


@pytest.fixture
async def model(service, api):
    async with service.serve() as url:
        options = {"model": "m", "base_url": url, "api_key": "simulated", "max_retries": 0}
        if api == "anthropic":
            model = ChatAnthropic(max_tokens=4_096, **options)
        else:
            model = ChatOpenAI(use_responses_api=api == "responses", stream_usage=True, **options)
        # LangChain keeps its clients for good, and their connections would outlive this loop.
        async with model._async_client if api == "anthropic" else model.root_async_client:
            yield model


@pytest.fixture
def open_agent(open_host, client, model):
    """Every agent of a test shares one checkpointer and one database."""
    saver = InMemorySaver()

    @asynccontextmanager
    async def open_agent(*ahead, recall=False, **options):
        async with open_host(compactor=SummaryCompactor(client, "s"), **options) as host:
            middleware = [*ahead, CompactionMiddleware(host, recall=recall)]
            agent = create_agent(
                model, [read], system_prompt="Be brief.", middleware=middleware, checkpointer=saver
            )
            yield agent, host

    return open_agent


@tool
def read(page: int, words: int = 200) -> str:
    """Read a page."""
    return f"page-{page} " + "word " * words


def chat(turns):
    return [m for n in range(turns) for m in (HumanMessage(f"q{n}"), AIMessage(f"a{n}"))]


def reads(count, **arguments):
    return [[reasoning(), function_call("read", {"page": n, **arguments})] for n in range(count)]


async def say(agent, *messages, config=THREAD):
    return (await agent.ainvoke({"messages": list(messages)}, config))["messages"]


async def folded(agent, host, *opening):
    state = await say(agent, *opening, *chat(10), "first")
    await host.idle()
    return state


@every_api
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_long_tool_run_on_a_small_context_finishes(open_agent, service, streamed):
    service.context_tokens, service.compact_context_tokens = 2_000, 50_000
    service.script(*reads(16), [message("Done.")])
    async with open_agent() as (agent, host):
        if streamed:
            stream = agent.astream({"messages": ["Read on."]}, THREAD, stream_mode="messages")
            assert "".join([chunk.text async for chunk, _ in stream]).endswith("Done.")
        else:
            await say(agent, "Read on.")
        assert host.stats().compactions_applied
    state = agent.get_state(THREAD).values["messages"]
    assert [m.type for m in state] == ["human", *["ai", "tool"] * 16, "ai"]
    assert all(len(m.content) > 1_000 for m in state if m.type == "tool")
    assert len(service.rejections) == 1  # the overflow that taught us the limit
    assert "Read on." in texts(sent(service))


@every_api
async def test_no_turn_waits_for_the_summariser(open_agent, service):
    async with open_agent(trigger_items=5) as (agent, host):
        gate = service.hold("chat")
        await say(agent, *chat(10), "first")
        await gate.arrived()
        await say(agent, "second")
        assert "a0" in texts(sent(service))
        gate.release()
        await host.idle()
        state = await say(agent, "third")
    assert "a0" in summarised(service) and "a0" not in texts(sent(service))
    assert known(service) >= {m.text for m in state[:-1]}
    assert len(state) == 26 and service.rejections == []


@every_api
async def test_a_second_worker_and_a_restart_pay_for_no_summary_twice(open_agent, service):
    service.script(*reads(2))
    async with open_agent(trigger_items=9) as a, open_agent(trigger_items=9) as (b, _):
        await folded(*a)
        await say(b, "second")
    async with open_agent(trigger_items=9) as (restarted, host):
        await say(restarted, "third")
        await host.idle()
        assert [o.id for o in await host.session("t").originals()] == list(range(1, 30))
    assert service.calls["chat"] == 1 and "a0" in summarised(service)


async def test_the_tail_goes_on_as_the_graphs_own_objects(open_host, client, model):
    seen = []

    @wrap_model_call
    async def watch(request, handler):
        seen[:] = request.messages, request.state["messages"]
        return await handler(request)

    async with open_host(compactor=SummaryCompactor(client, "s"), trigger_items=5) as host:
        agent = create_agent(model, middleware=[CompactionMiddleware(host, prefix="p/"), watch])
        history = await folded(agent, host, SystemMessage("Rule one."), SystemMessage("Rule two."))
        await say(agent, *history, "second")
        assert [info.session_id for info in await host.sessions()] == ["p/t"]
    window, state = seen
    assert [m.type for m in window] == ["system", "system", "human", "ai", "human", "ai", "human"]
    assert [id(m) for m in window[:2] + window[4:]] == [id(m) for m in state[:2] + state[-3:]]


async def test_system_messages_survive_and_may_vary(open_agent, service):
    async with open_agent(trigger_items=5) as (agent, host):
        await folded(agent, host, SystemMessage("At 9.", id="clock"), "hi", SystemMessage("Rule."))
        await say(agent, SystemMessage("At 10.", id="clock"), "second")
    assert texts(sent(service)[:3]) == ["Be brief.", "At 10.", "Rule."]
    assert "a0" in summarised(service) and service.calls["chat"] == 1


@pytest.mark.parametrize("edit", [partial(AIMessage, "edited"), RemoveMessage])
async def test_an_edit_drops_the_summary_that_covered_it(open_agent, service, edit):
    async with open_agent(trigger_items=5) as (agent, host):
        state = await folded(agent, host)
        await agent.aupdate_state(THREAD, {"messages": [edit(id=state[3].id)]})
        state = await say(agent, "second")
    assert "a1" not in known(service)
    said = [text for text in texts(sent(service))[1:] if text != "[No reply was given.]"]
    assert said == [m.text for m in state[:-1]]


async def test_a_message_that_is_changed_in_place_is_noticed(open_host, client, model, service):
    history = [
        *chat(1),
        AIMessage("", tool_calls=[{"id": "c", "name": "read", "args": {"page": "secret"}}]),
        ToolMessage("result", tool_call_id="c"),
        *chat(10),
    ]
    async with open_host(compactor=SummaryCompactor(client, "s"), trigger_items=5) as host:
        agent = create_agent(model, middleware=[CompactionMiddleware(host)])
        await folded(agent, host, *history)
        history[2].tool_calls[0]["args"]["page"] = "redacted"
        await folded(agent, host, *history)
    assert "secret" not in str(known(service)) and "redacted" in str(known(service))


async def test_time_travel_shows_nothing_of_the_abandoned_future(open_agent, service):
    async with open_agent(trigger_items=5) as (agent, host):
        await say(agent, "start")
        past = agent.get_state(THREAD).config
        await folded(agent, host)
        future = agent.get_state(THREAD).config
        state = await say(agent, "another way", config=past)
        assert texts(sent(service)) == ["Be brief.", *[m.text for m in state[:3]]]
        await say(agent, "back again", config=future)
    assert "a0" in known(service) and "another way" not in known(service)


@every_api
async def test_an_interrupted_run_resumes_on_another_worker(open_agent, service):
    approval = HumanInTheLoopMiddleware({"read": True})
    service.script(*reads(1))
    async with open_agent(approval, trigger_items=5) as (agent, host):
        assert (await folded(agent, host))[-1].tool_calls
    async with open_agent(approval, trigger_items=5) as (agent, host):
        await agent.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert texts(sent(service))[-1].startswith("page-0") and "a0" in summarised(service)
    assert service.calls["chat"] == 1 and service.rejections == []


@every_api
async def test_a_call_that_was_never_answered_has_an_unknown_outcome(open_agent, service):
    service.script([reasoning(), message("Let me see."), function_call("read", {"page": 1})])
    async with open_agent(HumanInTheLoopMiddleware({"read": True})) as (agent, _):
        await say(agent, "first")
        state = await say(agent, "Never mind.")
    said = "\n".join(texts(sent(service)))
    assert re.search(r"first\nLet me see.*outcome is unknown.*Never mind.$", said, re.DOTALL)
    assert state[1].tool_calls and service.rejections == []


async def test_a_filter_ahead_of_ours_leaks_nothing(open_agent, service):
    @wrap_model_call
    async def hide(request, handler):
        shown = [m for m in request.messages if "secret" not in m.text]
        return await handler(request.override(messages=shown))

    hidden = ToolMessage("shown", tool_call_id="c", artifact="a secret artifact")
    asked = AIMessage("", tool_calls=[{"id": "c", "name": "read", "args": {}}])
    async with open_agent(hide, trigger_items=5) as (agent, host):
        await folded(agent, host, "a secret", "hi", asked, hidden)
        state = await say(agent, "second")
        stored = await host.session("t").transcript()
    assert "shown" in summarised(service) and state[0].text == "a secret"
    assert "secret" not in str([stored, service.requests("chat"), service.requests("create")])


@pytest.mark.parametrize("api", ["anthropic"])
@pytest.mark.parametrize("version", ["v0", "v1"])
async def test_only_thinking_from_another_window_is_dropped(open_agent, service, model, version):
    def thoughts():
        return str(sent(service)).count("'type': 'thinking'")

    service.reasoning, model.output_version = True, version
    async with open_agent(trigger_items=9) as (agent, host):
        await folded(agent, host)
        await say(agent, "second")
        assert thoughts() == 0
    async with open_agent(trigger_items=99) as (agent, host):
        await say(agent, "third")
        assert thoughts() == 1
        await host.session("t").undo_compaction()
        state = await say(agent, "fourth")
        assert thoughts() == 0
    assert all(len(m.content) == 2 for m in state[21::2]) and service.rejections == []


@pytest.mark.parametrize("api", ["responses"])
async def test_a_chain_of_stored_responses_starts_again_from_a_summary(open_agent, service, model):
    model.use_previous_response_id = True
    async with open_agent(trigger_items=9) as (agent, host):
        await folded(agent, host)
        await say(agent, "second")
        assert "a0" in summarised(service)
        await say(agent, "third")
    assert ["previous_response_id" in body for body in service.requests("create")] == [0, 0, 1]


@every_api
async def test_what_is_too_large_by_itself_is_previewed_in_a_copy(open_agent, service):
    wordy = [reasoning(), function_call("read", {"page": 2, "note": "long " * 3_000})]
    service.script(*reads(1, words=5_000), wordy)
    async with open_agent(context_tokens=2_000) as (agent, _):
        state = await say(agent, "Read.")
    assert "truncated" in texts(sent(service, 1))[-1] and "truncated" in texts(sent(service))[-2]
    assert len(state[2].content) > 25_000 and len(state[3].tool_calls[0]["args"]["note"]) == 15_000
    assert service.rejections == []


@pytest.mark.parametrize("api", ["anthropic"])
async def test_a_reply_that_fills_the_context_is_tried_again_with_room(open_agent, service):
    service.context_tokens, service.compact_context_tokens = 2_000, 50_000
    service.model = lambda body: [message("word " * 400 + "End.")]
    async with open_agent() as (agent, _):
        history = await say(agent, "long " * 1_400, AIMessage("Yes."), "Go on.")
    assert history[-1].text.endswith("End.") and service.calls["create"] == 2


async def test_an_error_that_we_cannot_repair_is_raised(open_agent, service):
    async with open_agent() as (agent, _):
        service.fail("create", Fault.SERVER_ERROR)
        with pytest.raises(openai.InternalServerError):
            await say(agent, "hi")
        assert service.calls["create"] == 1
        service.context_tokens = 200
        with pytest.raises(openai.BadRequestError, match="context length"):
            await say(agent, "long " * 1_000)


@pytest.mark.parametrize("api", ["anthropic"])
async def test_media_and_anthropics_own_shapes_go_through(open_agent, service):
    image = {"type": "image", "base64": "iVBOR" * 40_000, "mime_type": "image/png"}
    history = [
        HumanMessage(["Look.", image]),
        AIMessage([{"type": "tool_use", "id": "c", "name": "read", "input": {"page": 1}}]),
        HumanMessage([{"type": "tool_result", "tool_use_id": "c", "content": "a cat"}, "And?"]),
    ]
    async with open_agent() as (agent, host):
        await say(agent, *history)
        assert [i["role"] for i in await host.session("t").transcript()][1:3] == [
            "assistant",
            "tool",
        ]
        assert (await host.session("t").status()).tokens < 2_000
    assert {"a cat", "And?"} <= known(service) and image["base64"] in str(sent(service))


@pytest.mark.parametrize(("block", "counts"), [("text", True), ("web_search_call", False)])
async def test_usage_counts_unless_it_is_summed_over_hosted_tools(open_host, block, counts):
    usage = {"input_tokens": 50_000, "output_tokens": 1, "total_tokens": 50_001}
    reply = AIMessage([{"type": block, "text": "hi"}], usage_metadata=usage)
    async with open_host() as host:
        model = GenericFakeChatModel(messages=iter([reply]))
        await say(create_agent(model, middleware=[CompactionMiddleware(host)]), "hi")
        assert ((await host.session("t").status()).tokens == 50_000) is counts


async def test_subagents_and_subgraphs_have_sessions_of_their_own(
    open_host, client, model, service
):
    @tool
    async def delegate(task: str) -> str:
        """Ask a colleague."""
        return (await helper.ainvoke({"messages": [task]}))["messages"][-1].text

    async with open_host(compactor=SummaryCompactor(client, "s"), trigger_items=9) as host:
        ours = CompactionMiddleware(host)
        helper = create_agent(model, middleware=[ours])
        graph = StateGraph(MessagesState).add_edge(START, "lead")
        graph.add_node("lead", create_agent(model, [delegate], middleware=[ours]))
        agent = graph.compile(checkpointer=InMemorySaver())
        await folded(agent, host)
        service.script([function_call("delegate", {"task": task}) for task in "xy"])
        await say(agent, "second")
        await host.idle()
        assert len(await host.sessions(prefix="t/lead/")) == len(await host.sessions()) == 3
    assert service.calls["chat"] == 1 and "a0" in summarised(service)


@every_api
async def test_the_model_can_recall_what_was_folded(open_agent, service):
    search, read_item = (tool.name for tool in TOOLS)
    async with open_agent(recall=True, trigger_items=9) as (agent, host):
        await folded(agent, host, "My locker code is 4711.", AIMessage("Noted."))
        service.script(
            [function_call(search, {"query": "locker"}), function_call(read_item, {"id": 1})],
            [function_call(read_item, {"id": "one"})],
        )
        found, whole, _, refused, _ = (await say(agent, "What was it?"))[-5:]
    assert "4711" in found.text and "4711" in whole.text and "Bad arguments" in refused.text
    assert service.rejections == []


@pytest.mark.parametrize("how", ["invoke", "stream", "ainvoke"])
async def test_a_blocking_host_serves_sync_and_async_calls(sqlite_path, service, model, how):
    def run():
        client = openai.AsyncOpenAI(base_url=model.openai_api_base, api_key="simulated")
        options = {"compactor": SummaryCompactor(client, "s")}
        with BlockingCoordinator(sqlite_path, **options) as host:
            agent = create_agent(
                model, [read], middleware=[CompactionMiddleware(host, recall=True)]
            )
            calls = {
                "invoke": agent.invoke,
                "stream": lambda *arguments: list(agent.stream(*arguments))[-1]["model"],
                "ainvoke": partial(anyio.from_thread.run, agent.ainvoke),
            }
            state = calls[how]({"messages": ["Read on."]}, THREAD)
            host.idle()
            host.submit(client.close).result()
            return state, host.stats()

    service.context_tokens, service.compact_context_tokens = 3_000, 50_000
    service.script(*reads(14), [function_call(TOOLS[1].name, {"id": 3})], [message("Done.")])
    state, stats = await anyio.to_thread.run_sync(run)
    assert state["messages"][-1].text == "Done." and stats.compactions_applied
    assert "page-0" in texts(sent(service))[-1] and len(service.rejections) == 1


async def test_misuse_is_named(open_agent, service):
    async with open_agent() as (agent, host):
        with pytest.raises(InvalidInput, match="need a BlockingCoordinator"):
            agent.invoke({"messages": ["hi"]}, THREAD)
        with pytest.raises(InvalidInput, match="needs a thread id"):
            await say(agent.copy({"checkpointer": None}), "hi", config={})
        with pytest.raises(InvalidInput, match="not Session"):
            CompactionMiddleware(host.session("t"))
    assert not service.calls


@pytest.mark.parametrize("dump", [lambda m: m, lambda m: m.model_dump(), dumpd, message_to_dict])
async def test_langchain_messages_given_to_a_session_point_to_the_adapter(open_host, dump):
    async with open_host() as host:
        for write in (host.session("s").add_items, host.session("s").follow):
            with pytest.raises(InvalidItem, match="CompactionMiddleware"):
                await write([dump(message) for message in chat(1)])


def test_the_base_install_needs_no_framework():
    code = """
import importlib, sys, coordinator, coordinator.blocking, coordinator.testing
extras = {"anthropic", "langchain", "langchain_core", "pydantic_ai", "agents"}
print(extras & sys.modules.keys())
sys.modules.update(dict.fromkeys(extras))
for name in ("langchain", "pydantic_ai"):
    try:
        importlib.import_module(f"coordinator.{name}")
    except coordinator.MissingExtra as error:
        print(error.extra)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert printed.stdout.split() == ["set()", "langchain", "pydantic-ai"], printed.stderr


async def test_system_messages_keep_their_order_around_a_task_that_is_kept(open_agent, service):
    def rounds(start):
        for n in range(start, start + 4):
            yield AIMessage("", tool_calls=[{"id": str(n), "name": "read", "args": {"page": n}}])
            yield ToolMessage("word " * 200, tool_call_id=str(n))

    history = [*chat(1), SystemMessage("May write."), HumanMessage("The task."), *rounds(0)]
    history += [SystemMessage("Read only."), *rounds(4)]
    async with open_agent(context_tokens=1_500) as (agent, _):
        await say(agent, *history)
    said = texts(sent(service))
    assert said[:3] == ["Be brief.", "May write.", "Read only."] and "The task." in said
