"""A call whose output was never stored is shown with an unknown outcome, which is never stored."""

import asyncio
from contextlib import suppress

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrailTripwireTriggered,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    function_tool,
    handoff,
    input_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools

from coordinator.agents import AgentSession
from coordinator.testing import function_call, message, reasoning, texts
from tests.support import chat, kinds, output
from tests.support.frameworks import sent
from tests.support.sdk import MANAGED, NEEDS_0_30, runner, ways

pytestmark = pytest.mark.anyio

UNKNOWN = "outcome is unknown"
managed_and_bare = ways("run", "Runner.run")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def host(open_host):
    async with open_host(":memory:") as host:
        yield host


@pytest.fixture
def acted():
    return asyncio.Event()


@pytest.fixture
def agent(client, acted):
    @function_tool
    async def hang() -> str:
        acted.set()
        await asyncio.Event().wait()

    @function_tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    return Agent(name="main", model=OpenAIResponsesModel("m", client), tools=[hang, pay])


async def cancel_once(acted, way, host, agent, meanwhile=None):
    session = AgentSession("s", host)
    if way == "run":
        running = asyncio.create_task(session.run(agent, "Go."))
    else:
        running = session.run_streamed(agent, "Go.")
    await acted.wait()
    if meanwhile:
        await meanwhile()
    running.cancel()
    if way == "run":
        with pytest.raises(asyncio.CancelledError):
            await running
    else:
        async for _ in running.stream_events():
            pass


async def approved(running):
    state = (await running).to_state()
    state.approve(state.get_interruptions()[0])
    return state


@ways(*MANAGED)
async def test_a_cancelled_run_keeps_only_the_calls_that_started(host, service, agent, acted, run):
    service.script([reasoning(), message("Unchecked."), *map(function_call, ("pay", "hang"))])
    await cancel_once(acted, run.way, host, agent)
    assert [item.get("name") for item in await host.session("s").transcript()] == [None, "hang"]
    await run(host, agent, "Did it work?")
    assert kinds(sent(service)) == ["user", "function_call", "function_call_output", "user"]
    assert UNKNOWN in str(sent(service)) and service.rejections == []


@pytest.mark.parametrize("filtered", [False, True])
async def test_a_call_that_a_handoff_filter_would_judge_is_not_kept(
    host, service, agent, acted, filtered
):
    other = handoff(agent.clone(name="other"), input_filter=remove_all_tools if filtered else None)
    service.script([function_call("hang"), function_call("transfer_to_other")])
    await cancel_once(acted, "run", host, agent.clone(handoffs=[other]))
    assert len(await host.session("s").transcript()) == (1 if filtered else 2)


async def test_a_cancelled_run_brings_no_deleted_session_back(host, service, agent, acted):
    service.script([function_call("hang")])
    await cancel_once(acted, "run", host, agent, meanwhile=host.session("s").delete)
    assert await host.session("s").transcript() == []


@ways(*MANAGED)
@NEEDS_0_30
async def test_a_run_that_a_guardrail_stops_keeps_no_call(host, service, agent, acted, run):
    @input_guardrail
    async def late(*_):
        with suppress(TimeoutError):  # a Runner may wait for us before it starts the tool
            await asyncio.wait_for(acted.wait(), 0.3)
        return GuardrailFunctionOutput(None, True)

    service.script([function_call("hang")])
    with pytest.raises(InputGuardrailTripwireTriggered):
        await run(host, agent.clone(input_guardrails=[late]), "Go.")
    assert kinds(await host.session("s").transcript()) == ["user"]


@managed_and_bare
@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
async def test_the_input_may_bring_the_real_output(host, service, client, agent, run, kind):
    agent = agent.clone(model=kind("m", client))
    service.script([reasoning(), function_call("pay", {}, "call_0")])
    await run(host, agent, "Pay.")
    await run(host, agent, [output("call_0", "paid by hand")])
    await run(host, agent, "Thanks.")
    for request in (sent(service, 1), sent(service, 2)):
        assert "paid by hand" in str(request) and UNKNOWN not in str(request)
    assert ((await host.session("s").status()).withheld, service.rejections) == (0, [])


@managed_and_bare
async def test_approvals_go_on_around_an_ignored_one(host, service, agent, run):
    session = host.session("s")
    service.script([reasoning(), function_call("pay")], [reasoning(), function_call("pay")])
    first = await approved(run(host, agent, "Pay one."))
    second = await approved(run(host, agent, "Pay another."))
    await run(host, agent, second)
    assert str(sent(service)).count(UNKNOWN) == 1
    await run(host, agent, first)
    await run(host, agent, "Thanks.")
    assert texts(sent(service)).count("paid") == 2 and UNKNOWN not in str(sent(service))
    assert UNKNOWN not in str(await session.transcript())
    assert ((await session.status()).withheld, service.rejections) == (0, [])


@managed_and_bare
async def test_a_callback_that_rewrites_our_result_does_not_store_it(host, service, agent, run):
    def label(history, new):
        return [
            i | {"output": f"Tool: {i['output']}"} if "output" in i else i for i in history
        ] + new

    service.script([function_call("pay")])
    await run(host, agent, "Pay.")
    await run(host, agent, "Never mind.", run_config=RunConfig(session_input_callback=label))
    assert UNKNOWN in str(sent(service)) and service.rejections == []
    assert UNKNOWN not in str(await host.session("s").transcript())


async def test_our_result_stays_beside_its_call_in_a_newer_window(host, service, agent):
    @function_tool
    async def forget() -> str:
        await session.compact()
        await session.erase(1)
        return "gone"

    session, run = host.session("s"), runner("run")
    await session.add_items(chat(1))
    service.script([function_call("pay")], [message("Fine.")], [function_call("forget")])
    for question in ("Pay.", "Never mind.", "Forget."):
        await run(host, agent.clone(tools=[forget, *agent.tools]), question)
    items = sent(service)
    assert UNKNOWN in items[kinds(items).index("function_call") + 1]["output"]
    assert "q0" not in texts(items) and service.rejections == []
