"""`CompactionMiddleware.wrap`, in a plain LangGraph `StateGraph`."""

import anyio
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessageChunk, SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langsmith import tracing_context
from pydantic import BaseModel

from coordinator import InvalidInput
from coordinator.blocking import BlockingCoordinator
from coordinator.langchain import CompactionMiddleware
from coordinator.testing import Rejection, function_call, texts
from tests.support import chat
from tests.support.frameworks import sent
from tests.support.ways import history_of, parts, reads, talking, through

pytestmark = pytest.mark.anyio

THREAD = {"configurable": {"thread_id": "s"}}


@tool
def read(page: int) -> str:
    """Read a page."""
    return f"page {page}. " + "text " * 320


def graph_of(model, blocking=False):
    def prompt(state):
        return [SystemMessage("Be brief."), *state["messages"]]

    async def ask(state):
        return {"messages": [await model.ainvoke(prompt(state))]}

    def ask_and_block(state):
        return {"messages": [model.invoke(prompt(state))]}

    graph = StateGraph(MessagesState).add_node("model", ask_and_block if blocking else ask)
    graph.add_node("tools", ToolNode([read])).add_conditional_edges("model", tools_condition)
    return graph.add_edge(START, "model").add_edge("tools", "model").compile()


def wrapped(talk):
    return CompactionMiddleware(talk.host).wrap(talk.chat_model())


@through("langchain/chat", "langchain/anthropic", "langchain_streamed/responses")
async def test_a_long_tool_loop_fits_and_the_graph_keeps_every_message(route, service):
    service.context_tokens, service.compact_context_tokens = 2_000, 50_000
    service.script(*reads(*range(8)))
    async with talking(route, service, summarises=True) as talk:
        graph = graph_of(wrapped(talk).bind_tools([read]))
        modes = ["values", "messages"] if "streamed" in route else ["values"]
        seen = [
            each
            async for each in graph.astream({"messages": ["Read on."]}, THREAD, stream_mode=modes)
        ]
        await talk.host.idle()
        assert (await talk.session.status()).checkpoints
    state = [data for mode, data in seen if mode == "values"][-1]["messages"]
    assert [m.type for m in state] == ["human", *["ai", "tool"] * 8, "ai"]
    assert all(len(m.content) > 1_600 for m in state if m.type == "tool")
    chunks = [data[0] for mode, data in seen if mode == "messages"]
    shown = "".join(chunk.text for chunk in chunks if isinstance(chunk, AIMessageChunk))
    assert shown == ("Done." if "streamed" in route else "")
    last = service.requests("create")[-1]
    assert all(words in str(last) for words in ("Be brief.", "Read on.", "Read a page."))
    assert len(service.rejections) == 1


@through("langchain/chat")
async def test_a_node_can_stream_from_it_and_a_refusal_is_repaired_unseen(route, service):
    async def ask(state):
        chunks.extend([chunk async for chunk in model.astream(state["messages"])])

    service.context_tokens, chunks = 4_000, []
    async with talking(route, service) as talk:
        model = wrapped(talk)
        graph = StateGraph(MessagesState).add_node(ask).add_edge(START, "ask").compile()
        await graph.ainvoke({"messages": [*chat(12, padding=2_000), "Go on."]}, THREAD)
    pieces = [chunk.text for chunk in chunks if chunk.text]
    assert len(pieces) > 1 and "".join(pieces).count("Reply") == 1
    assert len(service.rejections) == 1


@through("langchain/chat")
async def test_it_lowers_a_history_that_is_refused(route, service):
    service.script(*reads(1))
    async with talking(route, service) as talk:
        graph = graph_of(wrapped(talk).bind_tools([read]))
        state = await graph.ainvoke({"messages": ["Read."]}, THREAD)
        service.refuse = lambda body: (
            Rejection(400, "e7", "Flux.") if parts(history_of(body), "call") else None
        )
        await graph.ainvoke({"messages": [*state["messages"], "Go on."]}, THREAD)
        assert (await talk.session.status()).lowered.level == "text"


@through("langchain/chat")
async def test_it_needs_a_thread_id(route, service):
    async with talking(route, service) as talk:
        with pytest.raises(InvalidInput, match="thread"):
            await graph_of(wrapped(talk)).ainvoke({"messages": ["Hello."]})
    assert service.calls["create"] == 0


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_invoke_works_with_a_blocking_host(service):
    def converse(url):
        model = ChatOpenAI(model="m", base_url=url, api_key="simulated", max_retries=0)
        with BlockingCoordinator(":memory:") as host, tracing_context(enabled=False):
            graph = graph_of(CompactionMiddleware(host).wrap(model), blocking=True)
            return graph.invoke({"messages": [*chat(12, padding=2_000), "Go on."]}, THREAD)

    service.context_tokens = 4_000
    async with service.serve() as url:
        state = await anyio.to_thread.run_sync(converse, url)
    assert len(state["messages"]) == 26 and "Go on." in texts(sent(service))
    assert len(service.rejections) == 1


class Page(BaseModel):
    page: int


class Runs(BaseCallbackHandler):
    def __init__(self):
        self.started = []

    def on_chat_model_start(self, serialized, messages, *, tags, **_):
        self.started.append(tags)


@through("langchain/chat")
@pytest.mark.parametrize("include_raw", [False, True])
async def test_structured_output_is_fitted_too(route, service, include_raw):
    service.context_tokens = 4_000
    service.script([function_call("Page", {"page": 7})])
    async with talking(route, service) as talk:
        model = wrapped(talk).with_structured_output(
            Page, method="function_calling", include_raw=include_raw
        )
        output = await model.ainvoke([*chat(12, padding=2_000), "Which page?"], THREAD)
    assert (output["parsed"] if include_raw else output) == Page(page=7)
    assert len(service.rejections) == 1


@through("langchain/chat")
async def test_callbacks_see_each_request_once(route, service):
    runs = Runs()
    config = {**THREAD, "callbacks": [runs], "tags": ["mine"]}
    async with talking(route, service) as talk:
        await graph_of(wrapped(talk)).ainvoke({"messages": ["Hello."]}, config)
        assert [chunk async for chunk in wrapped(talk).astream("Hello.", config)]
    assert ["mine" in tags for tags in runs.started] == [True, True]


@through("langchain/anthropic")
async def test_streamed_thinking_stays_valid_in_a_shortened_window(route, service):
    service.script(*reads(1))
    messages = [*chat(12, padding=2_000), "Read."]
    async with talking(route, service, context_tokens=4_000) as talk:
        model = wrapped(talk).bind_tools([read])
        for _ in range(2):
            first, *rest = [chunk async for chunk in model.astream(messages, THREAD)]
            reply = first + rest
            messages += [reply, *[await read.ainvoke(call) for call in reply.tool_calls]]
    assert reply.text == "Done." and service.rejections == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_stream_works_with_a_blocking_host(service):
    def converse(url):
        model = ChatOpenAI(model="m", base_url=url, api_key="simulated", max_retries=0)
        with BlockingCoordinator(":memory:") as host, tracing_context(enabled=False):
            model = CompactionMiddleware(host).wrap(model)
            next(model.stream("Hello.", THREAD))
            return [c.text for c in model.stream([*chat(12, padding=2_000), "Go on."], THREAD)]

    service.context_tokens = 4_000
    async with service.serve() as url:
        pieces = await anyio.to_thread.run_sync(converse, url)
    assert "".join(pieces).startswith("Reply") and len(service.rejections) == 1
    assert service.requests("models") == []  # the async client is not the host's to use
