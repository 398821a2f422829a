"""Runs stay valid and fit when they pause for approval, nest, or stream without usage."""

import pytest
from agents import Agent, OpenAIResponsesModel, function_tool

from coordinator import RequestShortened, SummaryCompactor
from coordinator.testing import Rejection, function_call, message, reasoning, texts
from tests.support import chat, of_type
from tests.support.frameworks import sent
from tests.support.sdk import BARE, MANAGED, ways
from tests.support.ways import RUNS, on, reads, talking, through

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def page(n):
    return f"page {n}. " + "text " * 320


@function_tool
def read(page_number: int) -> str:
    return page(page_number)


@function_tool(needs_approval=True)
def pay() -> str:
    return "paid"


@ways(*MANAGED, *BARE)
async def test_an_ignored_approval_leaves_the_other_call_valid(open_host, service, client, run):
    agent = Agent(name="main", model=OpenAIResponsesModel("m", client), tools=[read, pay])
    service.script([reasoning(), function_call("pay"), function_call("read", {"page_number": 1})])
    async with open_host(":memory:") as host:
        assert (await run(host, agent, "Pay and read.")).interruptions
        await run(host, agent, "Never mind.")
    assert page(1) in texts(sent(service)) and service.rejections == []


@ways(*MANAGED)
@pytest.mark.parametrize("told", [False, True])
async def test_an_agent_used_as_a_tool_is_fitted(open_host, service, client, run, told):
    model = OpenAIResponsesModel("m", client)
    reader = Agent(name="reader", model=model, tools=[read])
    desk = Agent(name="desk", model=model, tools=[pay], handoffs=[reader])
    agent = Agent(name="main", model=model, tools=[desk.as_tool("ask", "Ask.", max_turns=40)])
    service.context_tokens, service.compact_context_tokens = 4_000, 50_000
    rounds = ([function_call("read", {"page_number": n})] for n in range(30))
    scripts = {
        "ask": iter([[function_call("ask", {"input": "Read it all."})], [message("Done.")]]),
        "pay": iter([[function_call("transfer_to_reader")]]),
        "read": iter([*rounds, [message("It is about tides.")]]),
    }
    service.model = lambda body: next(scripts[body["tools"][0]["name"]])
    async with open_host(":memory:", context_tokens=4_000 if told else None) as host:
        result = await run(host, agent, "What is it about?")
        stored = texts(await host.session("s").transcript())
    assert result.final_output == "Done."
    assert "It is about tides." in texts(sent(service)) and page(0) not in stored
    assert len(service.rejections) <= (0 if told else 2) and service.calls["compact"] == 0


@ways(*MANAGED)
async def test_a_resumed_run_keeps_its_rounds_folded(open_host, service, client, events, run):
    @function_tool
    async def read(page_number: int) -> str:
        await host.idle()
        return page(page_number)

    rounds = [[function_call("read", {"page_number": n})] for n in range(15)]
    service.script(*rounds[:9], [function_call("pay")], *rounds[9:], [message("Done.")])
    service.context_tokens, service.compact_context_tokens = 4_000, 50_000
    agent = Agent(name="main", model=OpenAIResponsesModel("m", client), tools=[read, pay])
    compactor = SummaryCompactor(client, "s")
    async with open_host(":memory:", compactor=compactor, context_tokens=4_000) as host:
        paused = await run(host, agent, "Read and pay.", max_turns=40)
        await host.idle()
        assert (await host.session("s").status()).checkpoints
        state = paused.to_state()
        state.approve(paused.interruptions[0])
        assert (await run(host, agent, state, max_turns=40)).final_output == "Done."
    assert not any(
        "page 0." in str(texts(body["input"])) for body in service.requests("create")[10:]
    )
    assert (of_type(events, RequestShortened), service.rejections) == ([], [])


@through(*on("chat", RUNS))
async def test_dense_text_fits_whether_streamed_or_not(route, service):
    async def read_once_idle(number):
        await talk.host.idle()
        return f"page {number}. " + "text " * 120

    service.context_tokens, service.compact_context_tokens, service.token_scale = 4_000, 50_000, 2.5
    service.script(*reads(*range(14)))
    async with talking(route, service, summarises=True, context_tokens=4_000) as talk:
        talk.page = read_once_idle
        assert await talk.say("Read on.") == "Done."
    assert (service.rejections, of_type(talk.events, RequestShortened)) == ([], [])


@through(*on("chat", ["run_streamed"]))
async def test_a_server_that_refuses_to_report_usage_is_not_asked_for_it(route, service):
    refusal = Rejection(422, "extra_forbidden", "Extra inputs are not permitted: stream_options")
    service.refuse = lambda body: refusal if "stream_options" in body else None
    service.script(*reads(1))
    async with talking(route, service, context_tokens=4_000) as talk:
        talk.model = "strict"
        assert await talk.say("Read.") == "Done."
    assert len(service.rejections) == 1


@through("run/responses")
async def test_an_overflow_in_a_response_that_holds_only_an_error_is_repaired(route, service):
    service.context_tokens, service.overflow_in_reply = 4_000, True
    async with talking(route, service) as talk:
        await talk.seed(chat(10, padding=2_000))
        assert (await talk.say("Go on.")).startswith("Reply")
