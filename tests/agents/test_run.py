"""`AgentSession.run` is the Runner, for every agent of a run and for nobody else."""

import asyncio

import agents
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    OpenAIChatCompletionsModel,
    OpenAIProvider,
    OpenAIResponsesModel,
    RunConfig,
    RunHooks,
    Runner,
    RunState,
    SQLiteSession,
    function_tool,
    input_guardrail,
)

from coordinator import (
    InvalidInput,
    OpenAICompactor,
    SessionCleared,
    SummaryCompactor,
)
from coordinator.agents import AgentSession
from coordinator.blocking import BlockingCoordinator
from coordinator.testing import folded_texts, function_call, message, reasoning, texts
from tests.support import assert_nothing_lost, call, chat, gather, output, user
from tests.support.sdk import BARE, MANAGED, calling, runner, ways

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@function_tool
def read(n: int) -> str:
    return f"page {n} " + "text " * 400


@function_tool(needs_approval=True)
def risky() -> str:
    return "approved"


@pytest.fixture
def agent(client):
    return Agent(name="main", model=OpenAIResponsesModel("m", client), tools=[read, risky])


@ways(*MANAGED)
async def test_requests_and_results_are_the_runners_own(open_host, service, client, agent, run):
    named = Agent(name="named", model="gpt-5.4", tools=[read])
    main = agent.clone(handoffs=[named], instructions="be brief")
    config = RunConfig(model_provider=OpenAIProvider(openai_client=client))
    streamed, theirs, bodies = "streamed" in run.way, SQLiteSession("s"), []

    async def their_run(host, agent, text, **options):
        if not streamed:
            return await Runner.run(agent, text, session=theirs, **options)
        result = Runner.run_streamed(agent, text, session=theirs, **options)
        async for _ in result.stream_events():
            pass
        return result

    async with open_host() as host:
        for side in (run, their_run):
            for n in range(2):
                ids = [{"id": f"{kind}_{n}", "call_id": f"{kind}{n}"} for kind in "ab"]
                service.script(
                    [function_call("transfer_to_named") | ids[0]],
                    [function_call("read", {"n": n}) | ids[1]],
                    [message("done") | {"id": f"msg_{n}"}],
                )
                result = await side(host, main, f"q{n}", run_config=config)
                assert result.last_agent is named
            bodies.append((service.requests("create")[-6:], result.to_input_list()))
    assert bodies[0] == bodies[1]
    assert "reasoning" in bodies[0][0][-1]  # the named model's default settings
    assert type(agent.model) is OpenAIResponsesModel


@ways(*MANAGED)
@pytest.mark.parametrize("kind", ["named", "object", "in the config", "chat"])
async def test_an_agent_that_is_handed_to_is_covered(open_host, service, client, agent, run, kind):
    model = {"named": "n", "chat": OpenAIChatCompletionsModel("c", client)}.get(
        kind, OpenAIResponsesModel("o", client)
    )
    config = {"model_provider": OpenAIProvider(openai_client=client)}
    if kind == "in the config":
        config["model"] = model
    main = agent.clone(handoffs=[agent.clone(name="other", model=model)])
    service.context_tokens, service.model = 4_000, calling("read", 30)
    service.script([function_call("transfer_to_other")])
    compactor = SummaryCompactor(client, "s") if kind == "chat" else None
    async with open_host(compactor=compactor) as host:
        result = await run(host, main, "go", run_config=config, max_turns=50)
        assert (await host.session("s").status()).checkpoints > 1
    assert result.final_output == "done"


@ways(*MANAGED)
async def test_other_runs_inside_a_run_are_not_the_session(open_host, service, agent, run):
    @input_guardrail(run_in_parallel=False)
    async def check(context, _, input):
        await Runner.run(agent, input, context=context.context)
        return GuardrailFunctionOutput(None, False)

    main = agent.clone(tools=[agent.as_tool("helper", "Helps")], input_guardrails=[check])
    service.script([message("fine")], [function_call("helper", {"input": "sub task"})])
    async with open_host(context_tokens=2_000) as host:
        session = host.session("s")
        await session.add_items(chat(20, padding=400))
        await run(host, main, "go")
        assert (await session.status()).withheld == 0
        await assert_nothing_lost(session)
    guard, first, nested, last = (texts(body["input"]) for body in service.requests("create"))
    assert (len(guard), nested) == (41, ["sub task"])
    assert len(first) < 41 and last[: len(first)] == first


@ways(*MANAGED)
async def test_the_users_hooks_are_called(open_host, service, agent, run):
    calls = []

    class Hooks(RunHooks):
        async def on_llm_start(self, context, agent, system_prompt, input_items):
            calls.append("llm")
            input_items.append(user("from a hook"))

        async def on_tool_start(self, context, agent, tool):
            calls.append(tool.name)

        async def on_agent_end(self, context, agent, output):
            calls.append(output)

    service.model = calling("read", 1)
    async with open_host() as host:
        await run(host, agent, "go", hooks=Hooks())
        assert "from a hook" not in texts(await host.session("s").transcript())
        with pytest.raises(InvalidInput, match="its own session"):
            await run(host, agent, "go", session=SQLiteSession("x"))
    assert calls == ["llm", "read", "llm", "done"]
    assert texts(service.requests("create")[-1]["input"])[-1] == "from a hook"


@ways(*MANAGED)
@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("cleared", [False, True])
async def test_a_long_run_pauses_and_resumes(open_host, service, agent, run, fresh, cleared):
    service.context_tokens = 4_000
    service.script(
        *([function_call("read", {"n": n})] for n in range(15)), [function_call("risky")]
    )
    async with open_host() as host:
        state = (await run(host, agent, "go", max_turns=50)).to_state()
    if fresh:
        state = await RunState.from_string(agent, state.to_string())
    state.approve(state.get_interruptions()[0])
    service.script(*([function_call("read", {"n": n})] for n in range(15, 30)))
    async with open_host() as host:
        if cleared:
            await host.session("s").clear_session()
            with pytest.raises(SessionCleared):
                await run(host, agent, state)
            return
        await run(host, agent, state)
        assert (await host.session("s").status()).withheld == 0
        stored = texts(await host.session("s").transcript())
    last = service.requests("create")[-1]["input"]
    assert set(stored[:-1]) <= {*texts(last), *folded_texts(last)}
    assert "go" in texts(last) and "left out" not in str(last)


@ways(*MANAGED)
async def test_many_runs_share_one_model_object(open_host, service, agent, run):
    service.latency = (0, 0.005)
    async with open_host(trigger_items=4) as host:

        async def converse(name):
            for n in range(6):
                await run(host, agent, f"{name} {n}", session_id=name)

        assert await gather(*map(converse, "aabcd")) == [None] * 5
    for body in service.requests("create"):
        assert len({text[0] for text in texts(body["input"]) if not text.startswith("R")}) == 1
    assert type(agent.model) is OpenAIResponsesModel


@ways(*MANAGED)
async def test_an_item_erased_in_mid_run_is_not_sent_again(open_host, service, agent, run):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([*chat(1), user("SECRET"), *chat(1, 1)])
        await session.compact()

        @function_tool
        async def forget() -> str:
            await session.erase(3)
            return "gone"

        service.script([function_call("forget")])
        await run(host, agent.clone(tools=[forget]), "go")
    last = service.requests("create")[-1]["input"]
    assert texts(last)[:5] == ["q0", "a0", "q1", "a1", "go"] and folded_texts(last) == []


async def test_a_cancelled_stream_lets_go_of_the_model(open_host, service, agent):
    gate = service.hold("create")
    async with open_host() as host:
        result = AgentSession("s", host).run_streamed(agent, "go")
        await gate.arrived()
        ending = result.run_loop_task
        result.cancel()
        await asyncio.wait([ending])
        await runner("run")(host, agent, "again")
    assert type(agent.model) is OpenAIResponsesModel


def test_run_sync(sqlite_path, service):
    service.context_tokens, service.model = 4_000, calling("read", 20)
    agent = Agent(name="a", model=OpenAIResponsesModel("m", service.client()), tools=[read])
    with BlockingCoordinator(sqlite_path, compactor=OpenAICompactor(service.client(), "m")) as host:
        result = AgentSession("s", host).run_sync(agent, "go", max_turns=30)
        assert host.session("s").status().checkpoints
    assert (type(result), result.final_output) == (agents.RunResult, "done")


@ways(*MANAGED, *BARE)
async def test_a_chat_model_that_gives_every_call_one_id(open_host, service, client, run):
    agent = Agent(name="a", model=OpenAIChatCompletionsModel("m", client), tools=[read])
    async with open_host(compactor=SummaryCompactor(client, "s"), trigger_items=8) as host:
        for n in range(10):
            service.script([function_call("read", {"n": n}, "call_0")])
            await run(host, agent, f"q{n}")
            await host.idle()
        status = await host.session("s").status()
        folded = str(folded_texts(await host.session("s").get_items()))
    assert (status.covers >= 24, status.withheld, service.rejections) == (True, 0, [])
    assert all(f"page {n} " in folded for n in range(6))


@pytest.mark.parametrize("way", [*MANAGED, *BARE, "respond"])
async def test_repeated_call_ids_and_spent_triggers_are_mended(
    open_host, service, client, agent, way
):
    service.unique_call_ids = True
    history = [
        item for n in range(3) for item in (user(f"q{n}"), call("c"), output("c", f"result {n}"))
    ]
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([*history, {"type": "compaction_trigger"}, reasoning()])
        if way == "respond":
            await session.respond(client, "next", model="m")
        else:
            await runner(way)(host, agent, "next")
        await session.compact(mode="input")
        assert (await session.transcript())[:9] == history
    for endpoint in ("create", "compact"):
        assert texts(service.requests(endpoint)[0]["input"])[:9] == texts(history)


@ways(*MANAGED, *BARE)
async def test_an_output_without_a_call_names_the_cause(open_host, service, agent, run):
    service.script([function_call("risky")])
    async with open_host() as host:
        state = (await run(host, agent, "go")).to_state()
        state = await RunState.from_string(agent, state.to_string())
        state.approve(state.get_interruptions()[0])
        await host.session("other").add_items(chat(1))
        with pytest.raises(InvalidInput, match="never held"):
            await run(host, agent, state, session_id="other")
