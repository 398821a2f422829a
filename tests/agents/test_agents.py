"""`AgentSession` under the bare Runner, plain and streamed."""

import json
import logging

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    ModelSettings,
    OpenAIResponsesModel,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunState,
    SessionSettings,
    ShellTool,
    function_tool,
    handoff,
    output_guardrail,
)
from agents.run import ModelInputData

from coordinator import Compacted, CompactionError, Limits, Reason, SessionCleared, Skipped
from coordinator.agents import AgentSession
from coordinator.testing import Fault, folded_texts, function_call, message, reasoning, texts
from tests.support import (
    assert_nothing_lost,
    assistant,
    call,
    chat,
    gather,
    kinds,
    output,
    sent_to_compactor,
    user,
)
from tests.support.sdk import NEEDS_0_30

pytestmark = pytest.mark.anyio

SECRET = "SENTINEL"
FORCE = {"force": True}


@pytest.fixture
def anyio_backend():
    return "asyncio"  # the SDK's only one


@function_tool
async def lookup() -> str:
    return "found"


@function_tool(needs_approval=True)
async def risky() -> str:
    return f"{SECRET} result"


@pytest.fixture
def agent(client):
    return Agent(name="main", model=OpenAIResponsesModel("m", client), tools=[lookup, risky])


@pytest.fixture(params=["plain", "streamed"])
def run(request, agent):
    """Each run gets a session object of its own."""

    async def run(host, input, *, agent=agent, settings=None, context=None, **config):
        options = {
            "session": AgentSession("s", host, settings),
            "run_config": RunConfig(**config),
            "context": context,
        }
        if request.param == "plain":
            return await Runner.run(agent, input, **options)
        result = Runner.run_streamed(agent, input, **options)
        async for _ in result.stream_events():
            pass
        return result

    return run


def hide(items):
    return [item for item in items if SECRET not in json.dumps(item)]


def redact(items):
    return json.loads(json.dumps(items).replace(SECRET, "[redacted]"))


def model_filter(change):
    return lambda data: ModelInputData(change(data.model_data.input), data.model_data.instructions)


async def assert_kept_secret(host, service):
    session = host.session("s")
    assert SECRET not in str(sent_to_compactor(service))
    assert all("previous_response_id" not in body for body in service.requests("compact"))
    assert SECRET not in str(folded_texts(await session.get_items()))
    assert SECRET in str(await session.get_items())
    assert SECRET in str(await session.transcript())


async def assert_compacts_cleanly(host, service):
    await host.idle()
    status = await host.session("s").status()
    assert (status.checkpoints > 0, status.withheld, service.rejections) == (True, 0, [])
    await assert_nothing_lost(host.session("s"))


@pytest.fixture(params=["callback", "model filter", "redaction", "handoff", "tool then handoff"])
def filtered_run(request, run, agent, service):
    async def filtered_run(host, text):
        if request.param == "callback":
            return await run(host, text, session_input_callback=lambda old, new: hide(old) + new)
        if "handoff" not in request.param:
            change = redact if request.param == "redaction" else hide
            return await run(host, text, call_model_input_filter=model_filter(change))
        to_other = handoff(
            agent.clone(name="other"),
            input_filter=lambda data: data.clone(input_history=tuple(hide(data.input_history))),
        )
        if request.param == "tool then handoff":
            service.script([function_call("lookup", {})])
        service.script([function_call("transfer_to_other", {})])
        return await run(host, text, agent=agent.clone(handoffs=[to_other]))

    return filtered_run


async def test_a_hidden_item_is_never_folded(open_host, service, run, filtered_run):
    async with open_host(trigger_items=2) as host:
        await host.session("s").add_items([*chat(2), user(SECRET), assistant("noted")])
        for n in range(2):
            await filtered_run(host, f"filtered {n}")
            await host.idle()
        assert "q0" in sent_to_compactor(service)
        await AgentSession("s", host).run_compaction(FORCE)
        await assert_kept_secret(host, service)
    async with open_host(trigger_items=2) as host:
        for n in range(5):
            await run(host, f"open {n}")
            await host.idle()
        assert "open 2" in sent_to_compactor(service)
        await AgentSession("s", host).run_compaction(FORCE)
        await assert_kept_secret(host, service)
        assert service.rejections == []


@pytest.mark.parametrize("input_filter", [hide, redact])
async def test_with_an_input_filter_filtered_runs_compact(
    open_host, service, filtered_run, input_filter
):
    async with open_host(trigger_items=2, input_filter=input_filter) as host:
        await host.session("s").add_items([*chat(2), user(SECRET), assistant("noted")])
        await filtered_run(host, "go")
        await host.idle()
        assert "noted" in sent_to_compactor(service)
        assert SECRET not in str([sent_to_compactor(service), await host.session("s").get_items()])
        assert user(SECRET) in await host.session("s").transcript()


async def approved(result, agent, fresh):
    state = result.to_state()
    if fresh:
        state = await RunState.from_string(agent, state.to_string())
    state.approve(state.get_interruptions()[0])
    return state


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("limit", [None, 4])
async def test_what_is_hidden_only_after_a_resume_is_never_folded(
    open_host, service, run, agent, fresh, limit
):
    settings = SessionSettings(limit=limit)
    async with open_host(trigger_items=2) as host:
        await host.session("s").add_items([*chat(2), user(SECRET), assistant("noted")])
        service.script([function_call("risky", {})])
        state = await approved(await run(host, "do it", settings=settings), agent, fresh)
        await host.idle()
    async with open_host(trigger_items=2) as host:
        await run(host, state, settings=settings, call_model_input_filter=model_filter(redact))
        assert (await host.session("s").status()).withheld == 2
        for n in range(3):
            await run(host, f"open {n}")
        await AgentSession("s", host).run_compaction(FORCE)
        assert "open 2" in sent_to_compactor(service)
        await assert_kept_secret(host, service)
        await assert_nothing_lost(host.session("s"))


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("limit", [None, 2])
async def test_compacting_while_a_call_awaits_approval(
    open_host, service, run, agent, fresh, limit
):
    settings = SessionSettings(limit=limit)
    async with open_host(trigger_items=3) as host:
        await run(host, "first", settings=settings)
        service.script([function_call("risky", {})])
        paused = await run(host, "do it", settings=settings)
        assert isinstance(await AgentSession("s", host).run_compaction(FORCE), Compacted)
        assert kinds(await host.session("s").get_items())[-2:] == ["user", "function_call"]
        await run(host, await approved(paused, agent, fresh), settings=settings)
        resumed = service.requests("create")[-1]["input"]
        assert kinds(resumed)[-2:] == ["function_call", "function_call_output"]
        await AgentSession("s", host).run_compaction(FORCE)
        assert "do it" in sent_to_compactor(service)
        await assert_compacts_cleanly(host, service)


@pytest.mark.parametrize("fresh", [False, True])
async def test_a_resume_after_a_clear_leaves_no_orphan_output(
    open_host, service, run, agent, fresh
):
    async with open_host() as host:
        service.script([function_call("risky", {})])
        state = await approved(await run(host, "do it"), agent, fresh)
        await host.session("s").clear_session()
        with pytest.raises(SessionCleared):
            await run(host, state)
        assert await host.session("s").transcript() == []


async def test_a_run_that_spans_a_clear_writes_nothing(open_host, service, run):
    async with open_host() as host:
        gate = service.hold("create")

        async def clear():
            await gate.arrived()
            await host.session("s").clear_session()
            gate.release()

        result, _ = await gather(run(host, "hello"), clear())
        assert result.final_output
        assert await host.session("s").transcript() == []


@pytest.mark.parametrize("policy", ["preserve", "omit"])
@pytest.mark.parametrize("limit", [None, pytest.param(1, marks=NEEDS_0_30), 2, 3, 7])
async def test_ordinary_runs_are_not_mistaken_for_filtered(
    open_host, service, run, agent, policy, limit
):
    main = agent.clone(handoffs=[agent.clone(name="other")])
    config = {"reasoning_item_id_policy": policy, "session_settings": SessionSettings(limit=limit)}
    async with open_host(trigger_items=12) as host:
        await host.session("s").add_items(
            [user("died halfway"), reasoning(), call("dead"), user("twice"), call("c"), output("c")]
        )
        await host.session("s").add_items([call("c"), output("c", "again")])
        for n in range(4):
            service.script(
                [reasoning(), function_call("lookup", {}), function_call("lookup", {})],
                [reasoning(), message("passing on"), function_call("transfer_to_other", {})],
                [reasoning(), message(f"done {n}")],
            )
            await run(host, f"q{n} é", agent=main, **config)
            await host.idle()
        status = await host.session("s").status()
        assert (status.checkpoints > 1, status.withheld, service.rejections) == (True, 0, [])
        sent = [item for body in service.requests("compact") for item in body["input"]]
        with_id = {"id" in item for item in sent if item.get("type") == "reasoning"}
        assert with_id == {policy == "preserve"}


async def test_a_read_limit_hides_nothing_from_the_trigger_or_the_compactor(
    open_host, service, run
):
    seen = []
    async with open_host(should_compact=lambda context: seen.append(context)) as host:
        settings = SessionSettings(limit=4)
        for n in range(6):
            await run(host, f"q{n}", settings=settings)
            await host.idle()
        assert (len(seen[-1].window), len(seen[-1].candidates)) == (12, 6)
        session = AgentSession("s", host, settings)
        assert len(await session.get_items()) == 4
        assert await session.run_compaction() == Skipped(Reason.DECLINED)
        await session.run_compaction(FORCE)
        assert sent_to_compactor(service) == texts(await host.session("s").transcript())


@pytest.mark.parametrize("limit", [None, 4])
async def test_compaction_progresses_under_constant_overlap(open_host, service, run, limit):
    service.latency = (0.001, 0.01)
    async with open_host(trigger_items=6) as host:

        async def converse(name):
            for n in range(8):
                await run(host, f"{name}{n}", settings=SessionSettings(limit=limit))

        assert await gather(*map(converse, "abcd")) == [None] * 4
        assert service.calls["compact"] > 0
        assert len(await host.session("s").transcript()) == 64
        await assert_compacts_cleanly(host, service)


async def test_compacting_by_one_runs_response_keeps_the_overlapping_turn(open_host, service, run):
    async with open_host() as host:
        gate = service.hold("create")

        async def overtake():
            await gate.arrived()
            result = await run(host, "B")
            gate.release()
            return result

        a, b = await gather(run(host, "A"), overtake())
        by_id = {"compaction_mode": "previous_response_id", "response_id": a.last_response_id}
        await AgentSession("s", host).run_compaction(FORCE | by_id)
        assert service.requests("compact")[0]["previous_response_id"] == a.last_response_id
        assert texts(await host.session("s").get_items())[-2:] == ["B", b.final_output]
        await assert_compacts_cleanly(host, service)


async def test_a_response_id_from_before_a_clear_brings_nothing_back(open_host, service, run):
    async with open_host() as host:
        old = await run(host, SECRET)
        session = AgentSession("s", host)
        await session.clear_session()
        by_id = {"compaction_mode": "previous_response_id", "response_id": old.last_response_id}
        assert await session.run_compaction(FORCE | by_id) == Skipped(Reason.NOTHING_TO_FOLD)
        await session.add_items(chat(1))
        await session.run_compaction(FORCE | by_id)
        assert folded_texts(await session.get_items()) == ["q0", "a0"]


@pytest.mark.parametrize("case", ["stored", "unstored", "expired", "after a failure"])
async def test_auto_mode_uses_a_response_id_only_when_it_is_proven(
    open_host, service, run, agent, case
):
    service.reasoning = True
    agent = agent.clone(model_settings=ModelSettings(store=case != "unstored"))
    async with open_host() as host:
        session = AgentSession("s", host)
        await run(host, "q", agent=agent)
        if case == "expired":
            service.forget_responses()
        if case == "after a failure":
            service.fail("compact", Fault.SERVER_ERROR)
            with pytest.raises(CompactionError):
                await session.run_compaction(FORCE)
        assert isinstance(await session.run_compaction(FORCE), Compacted)
        assert ("input" in service.requests("compact")[-1]) == (case != "stored")
        await assert_nothing_lost(host.session("s"))


@pytest.mark.parametrize("fault", [Fault.SERVER_ERROR, Fault.RATE_LIMIT, Fault.HANG])
async def test_runs_neither_wait_for_the_compactor_nor_fail_with_it(open_host, service, run, fault):
    service.fail("compact", fault, times=99)
    async with open_host(trigger_items=1, limits=Limits(shutdown_seconds=0)) as host:
        for n in range(5):
            assert (await run(host, f"q{n}")).final_output
        assert service.calls["compact"] >= 1
        assert await host.session("s").get_items() == await host.session("s").transcript()


async def test_an_abandoned_approval_blocks_nothing(open_host, service, run):
    async with open_host(trigger_items=5) as host:
        service.script([reasoning(), function_call("risky", {})])
        await run(host, "never approved")
        for n in range(30):
            await run(host, f"q{n}")
        await assert_compacts_cleanly(host, service)
        assert (await host.session("s").status()).covers > 40
        assert kinds(await host.session("s").get_items()).count("function_call") == 1


async def test_runs_that_stop_on_their_first_tool_compact(open_host, service, run, agent):
    agent = agent.clone(tool_use_behavior="stop_on_first_tool")
    async with open_host(trigger_items=4) as host:
        for n in range(4):
            service.script([function_call("lookup", {})])
            await run(host, f"q{n}", agent=agent)
        await assert_compacts_cleanly(host, service)


async def test_a_context_that_is_reused_carries_no_old_evidence(open_host, service, run):
    context = RunContextWrapper(None)
    async with open_host(trigger_items=3) as host:
        for limit in (None, 2, None, 2):
            await run(host, "same", context=context, settings=SessionSettings(limit=limit))
        await assert_compacts_cleanly(host, service)


async def test_server_side_compaction_becomes_a_checkpoint(open_host, service, run, agent):
    managed = [{"type": "compaction", "compact_threshold": 50}]
    agent = agent.clone(model_settings=ModelSettings(extra_body={"context_management": managed}))
    async with open_host() as host:
        for n in range(4):
            await run(host, f"q{n} " * 30, agent=agent)
        await assert_compacts_cleanly(host, service)
        assert "compaction" not in kinds(await host.session("s").transcript())
        assert service.calls["compact"] == 0


@NEEDS_0_30
async def test_a_session_that_keeps_being_skipped_warns_once(open_host, service, run, caplog):
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    async with open_host(trigger_items=1) as host:
        await host.session("s").add_items([update])
        for n in range(6):
            await run(host, f"{SECRET} {n}")
        await host.idle()
    [warning] = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert "unknown_coverage" in warning and "input_filter" in warning and SECRET not in warning
    assert service.calls["compact"] == 0


@pytest.mark.parametrize("input", [[], [assistant("hm"), user("q")], [output("open")]])
async def test_a_limited_run_is_judged_whatever_its_input_begins_with(open_host, run, input):
    async with open_host() as host:
        await host.session("s").add_items([*chat(3), user(SECRET), call("open")])
        settings = SessionSettings(limit=4)
        await run(host, input, settings=settings, call_model_input_filter=model_filter(hide))
        assert (await host.session("s").status()).withheld == 1


@pytest.mark.parametrize("then", [pytest.param("resumed", marks=NEEDS_0_30), "cleared"])
async def test_a_write_that_the_runner_held_back_during_a_pause(
    open_host, service, run, agent, caplog, then
):
    allow = output_guardrail(lambda *_: GuardrailFunctionOutput(None, False), name="allow")
    stop = {"stop_at_tool_names": ["lookup"]}
    agent = agent.clone(output_guardrails=[allow], tool_use_behavior=stop)
    config = {"agent": agent, "call_model_input_filter": model_filter(redact)}
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([user(SECRET)])
        service.script([function_call("risky", {})])
        state = await approved(await run(host, "go", **config), agent, fresh=True)
        if then == "resumed":
            await run(host, state, **config)
            assert (await session.status()).withheld == 2
        else:
            await session.clear_session()
            with pytest.raises(SessionCleared):
                await run(host, state, **config)
            assert await session.transcript() == []
    assert "this version" not in caplog.text


async def test_a_hosted_shell_is_not_mistaken_for_a_filter(open_host, service, run, agent):
    agent = agent.clone(tools=[ShellTool(environment={"type": "container_auto"})])
    printed = [{"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
    async with open_host(trigger_items=4) as host:
        for n in range(3):
            shell = {"call_id": f"sh{n}", "status": "completed"}
            asked = {"type": "shell_call", "action": {"commands": ["ls"]}, **shell}
            answered = {"type": "shell_call_output", "output": printed, **shell}
            service.script([asked, answered, message("done")])
            await run(host, f"q{n}", agent=agent)
        await assert_compacts_cleanly(host, service)
