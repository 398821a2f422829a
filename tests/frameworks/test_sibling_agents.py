"""Agents that run side by side inside another never share a session, however alike they begin."""

import asyncio
import itertools

import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send
from pydantic_ai.models.function import FunctionModel

from coordinator.frameworks import nesting
from coordinator.langchain import CompactionMiddleware
from coordinator.pydantic_ai import BackgroundCompaction

pytestmark = pytest.mark.anyio

CALLS = [("fetch", {}), ("wait", {}), ("search_history", {"query": "secret"})]
"""Each sibling fetches a secret of its own, waits until the other has too, and then searches."""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture
def tools():
    numbers, barrier = itertools.count(), asyncio.Barrier(2)

    async def fetch() -> str:
        """Get a secret."""
        return f"secret number{next(numbers)}"

    async def wait() -> str:
        """Wait for the other."""
        await barrier.wait()
        return "done"

    return [fetch, wait]


def assert_each_found_only_its_own(answers):
    """An answer is what its agent fetched and then what it found."""
    assert len(answers) == 2
    assert sorted((a.count("number0"), a.count("number1")) for a in answers) == [(0, 2), (2, 0)]


class Scripted(BaseChatModel):
    _llm_type = "scripted"
    persists: bool = True

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        outputs = [message.text for message in messages if message.type == "tool"]
        if self.persists:
            outputs = [text for text in outputs if "Call this tool again" not in text]
        reply = AIMessage(" ".join(outputs))
        if len(outputs) < len(CALLS):
            name, args = CALLS[len(outputs)]
            reply = AIMessage(
                "", tool_calls=[{"id": str(len(messages)), "name": name, "args": args}]
            )
        return ChatResult(generations=[ChatGeneration(message=reply)])


def fanning_out(host, tools, saver, *ahead):
    """Sends the graph's own messages to one agent twice, and keeps only the answers."""
    middleware = [*ahead, CompactionMiddleware(host, recall=True)]
    helper = create_agent(Scripted(), list(map(tool, tools)), middleware=middleware)

    async def work(state):
        return {"messages": (await helper.ainvoke(state))["messages"][-1:]}

    graph = StateGraph(MessagesState).add_node(work)
    graph.add_conditional_edges(START, lambda state: [Send("work", state)] * 2)
    return graph.compile(checkpointer=saver)


@pytest.mark.parametrize("saver", [None, InMemorySaver])
async def test_langgraph_siblings(open_host, tools, saver):
    async with open_host() as host:
        graph = fanning_out(host, tools, saver and saver())
        input = {"messages": [HumanMessage("Find it.")]}
        state = await graph.ainvoke(input, {"configurable": {"thread_id": "t"}})
        assert len(await host.sessions(prefix="t/")) == 2
    assert_each_found_only_its_own([message.text for message in state["messages"][1:]])


@pytest.mark.parametrize("first", [0, -1])
async def test_langgraph_siblings_that_resume_in_another_process(open_host, tools, first):
    config, saver = {"configurable": {"thread_id": "t"}}, InMemorySaver()
    approval = HumanInTheLoopMiddleware({"search_history": True})
    async with open_host() as host:
        graph = fanning_out(host, tools, saver, approval)
        state = await graph.ainvoke({"messages": [HumanMessage("Find it.")]}, config)
        nesting._holders.clear()  # as a new process would have it
        while waiting := state.get("__interrupt__"):
            paused = waiting[first]
            approve = Command(resume={paused.id: {"decisions": [{"type": "approve"}]}})
            state = await graph.ainvoke(approve, config)
    assert_each_found_only_its_own([message.text for message in state["messages"][1:]])


def returned(messages):
    return [p.content for m in messages for p in m.parts if p.part_kind == "tool-return"]


def working(messages, _):
    outputs = returned(messages)
    if len(outputs) < len(CALLS):
        return pydantic_ai.ModelResponse([pydantic_ai.ToolCallPart(*CALLS[len(outputs)])])
    return pydantic_ai.ModelResponse([pydantic_ai.TextPart(" ".join(outputs))])


def leading(messages, info):
    if returned(messages):
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart("done")])
    [delegate] = info.output_tools or info.function_tools
    return pydantic_ai.ModelResponse([pydantic_ai.ToolCallPart(delegate.name)])


@pytest.mark.parametrize("caller", ["tool", "output function"])
async def test_pydantic_ai_siblings(open_host, tools, caller):
    answers = []

    async def delegate(ctx: pydantic_ai.RunContext) -> str:
        runs = [helper.run("Find it.", conversation_id=ctx.conversation_id) for _ in range(2)]
        answers.extend(result.output for result in await asyncio.gather(*runs))
        return "done"

    async with open_host() as host:
        recalling = [BackgroundCompaction(host, recall=True)]
        helper = pydantic_ai.Agent(FunctionModel(working), tools=tools, capabilities=recalling)
        calls = {"tools": [delegate]} if caller == "tool" else {"output_type": delegate}
        ours = [BackgroundCompaction(host)]
        before_limit = pydantic_ai.Agent(FunctionModel(leading), capabilities=ours, **calls)
        await before_limit.run("Go.", conversation_id="c")
        assert len(await host.sessions(prefix="c/")) == 2
    assert_each_found_only_its_own(answers)


@pytest.mark.parametrize("framework", ["LangChain", "pydantic-ai"])
async def test_runs_that_are_given_one_id_never_recall_each_others_text(
    open_host, tools, framework
):
    async def run():
        if framework == "LangChain":
            ours = [CompactionMiddleware(host, recall=True)]
            agent = create_agent(Scripted(persists=False), list(map(tool, tools)), middleware=ours)
            config = {"configurable": {"thread_id": "t"}}
            return (await agent.ainvoke({"messages": ["Find it."]}, config))["messages"][-1].text
        ours = [BackgroundCompaction(host, recall=True)]
        agent = pydantic_ai.Agent(FunctionModel(working), tools=tools, capabilities=ours)
        return (await agent.run("Find it.", conversation_id="c")).output

    async with open_host() as host:
        answers = await asyncio.gather(run(), run())
    assert sorted(("number0" in a, "number1" in a) for a in answers) == [(0, 1), (1, 0)]
