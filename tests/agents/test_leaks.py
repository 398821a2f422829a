"""However a run ends, what no request showed stays out of the compactor, and blocks nothing."""

import asyncio
import json
from contextlib import suppress

import openai
import pytest
from agents import (
    Agent,
    AgentsException,
    GuardrailFunctionOutput,
    ModelSettings,
    OpenAIResponsesModel,
    RunConfig,
    SessionSettings,
    function_tool,
    input_guardrail,
    output_guardrail,
)

from coordinator.testing import Fault, function_call, message
from tests.support import call, chat, kinds, output, sent_to_compactor, user
from tests.support.sdk import BARE, MANAGED, model_filter, ways

pytestmark = pytest.mark.anyio

SECRET = "SENTINEL"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@function_tool
def vault() -> str:
    return f"the key is {SECRET}"


@function_tool
def lookup() -> str:
    return "found"


@function_tool(needs_approval=True)
def risky() -> str:
    return "done"


@pytest.fixture
def agent(client):
    return Agent(name="main", model=OpenAIResponsesModel("m", client), tools=[vault, lookup, risky])


def redact(items):
    return json.loads(json.dumps(items).replace(SECRET, "[redacted]"))


REDACTING = RunConfig(call_model_input_filter=model_filter(redact))
FILLER = [{"role": "user", "content": f"and {n}"} for n in range(4)]


def tripping(*_):
    return GuardrailFunctionOutput(None, tripwire_triggered=True)


ENDINGS = ["500", "stop", "cancel", "input guardrail", "output guardrail", "pause", "max turns"]


@ways(*MANAGED, *BARE)
@pytest.mark.parametrize("limit", [None, 4])
@pytest.mark.parametrize("ending", ENDINGS)
async def test_what_was_never_shown_is_never_sent(open_host, service, agent, run, limit, ending):
    options = {"run_config": REDACTING, "settings": SessionSettings(limit=limit)}
    calls = [function_call("vault"), *[function_call("lookup")] * 4]
    first, input, gate = agent, "go", None
    if ending == "input guardrail":
        first = agent.clone(input_guardrails=[input_guardrail(tripping, run_in_parallel=False)])
        input = [user(SECRET), *FILLER]
    else:
        service.script(calls + [function_call("risky")] * (ending == "pause"))
    if ending in ("stop", "output guardrail"):
        guardrails = [output_guardrail(tripping)] * (ending != "stop")
        first = agent.clone(tool_use_behavior="stop_on_first_tool", output_guardrails=guardrails)
    if ending in ("500", "cancel"):
        service.hold("create").release()
        gate = service.hold("create")

    async with open_host(trigger_items=4) as host:
        turns = 1 if ending == "max turns" else 9
        running = asyncio.ensure_future(run(host, first, input, max_turns=turns, **options))
        if gate is not None:
            await gate.arrived()
            running.cancel() if ending == "cancel" else service.fail("create", Fault.SERVER_ERROR)
            gate.release()
        with suppress(openai.InternalServerError, AgentsException, asyncio.CancelledError):
            await running
    async with open_host(trigger_items=4) as host:  # as after a crash
        for n in range(8):
            await run(host, agent, f"q{n}", **options)
            await host.idle()
        assert "q3" in sent_to_compactor(service)
        await host.session("s").compact()
        await host.session("s").rebuild()
    assert SECRET not in str(service.requests("compact"))
    assert SECRET not in str(service.requests("create"))


@ways(*MANAGED, *BARE)
async def test_in_input_mode_too_an_item_waits_for_a_request(open_host, service, agent, run):
    strip = model_filter(lambda items: [item for item in items if "call_id" not in item])
    agent = agent.clone(tool_use_behavior="stop_on_first_tool")
    async with open_host(mode="input", keep_turns=0, trigger_items=1) as host:
        for n in range(5):
            service.script([message(f"a{n}"), function_call("vault")])
            await run(host, agent, f"q{n}", run_config=RunConfig(call_model_input_filter=strip))
            await host.idle()
    assert "a1" in sent_to_compactor(service)
    assert SECRET not in str(service.requests("compact"))


@ways(*MANAGED)
async def test_a_changed_item_is_folded_as_it_was_shown(open_host, service, agent, run):
    async with open_host(trigger_items=2) as host:
        await host.session("s").add_items([*chat(1), user(f"mine is {SECRET}"), *chat(1, 1)])
        service.script([function_call("vault")])
        for n in range(4):
            await run(host, agent, f"q{n}", run_config=REDACTING)
            await host.idle()
        assert {"mine is [redacted]", "the key is [redacted]"} <= set(sent_to_compactor(service))
        assert (await host.session("s").status()).withheld == 0
        assert user(f"mine is {SECRET}") in await host.session("s").transcript()
        copy = host.session("copy")
        await copy.restore(await host.session("s").export())
        for session in (copy, await host.session("s").fork("fork")):
            await session.rebuild()
    assert SECRET not in str(service.requests("compact"))


@ways(*MANAGED)
async def test_a_window_taken_up_in_mid_run_keeps_the_filters_choices(
    open_host, service, agent, run
):
    def hide(items):
        return redact([item for item in items if item != user("hidden")])

    service.script(*[[function_call("vault"), message("long " * 200)]] * 12)
    config = RunConfig(call_model_input_filter=model_filter(hide))
    async with open_host(context_tokens=1_500) as host:
        await host.session("s").add_items([user("hidden"), user(SECRET)])
        await run(host, agent, f"mine is {SECRET}", run_config=config, max_turns=20)
    sent = str([service.requests("create"), service.requests("compact")])
    assert "compaction" in str(service.requests("create")[-1])
    assert SECRET not in sent and "hidden" not in sent


async def test_of_a_preview_made_ahead_of_the_filter_only_the_preview_is_folded(
    open_host, service, client
):
    long = "a " * 3_000 + SECRET + " b" * 3_000
    async with open_host(preview_tokens=300) as host:
        async with host.session("s").turn("go") as turn:
            await turn.record({"output": [call("c")]}, sent=turn.input)
            await turn.add_items([output("c", long)])
            await turn.record({"output": [message("done")]}, sent=redact(turn.input))
        assert (await host.session("s").compact()).covers == 4
    assert SECRET not in str(service.requests("compact"))


@ways(*MANAGED)
async def test_a_summary_that_a_resumed_run_hides_stays_hidden(open_host, service, agent, run):
    hide = model_filter(lambda items: [i for i in items if i.get("type") != "compaction"])
    service.script([function_call("risky")])
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(chat(2))
        await session.compact()
        paused = await run(host, agent, "go")
        await session.add_items([user("by mistake")])
        await session.pop_item()
        state = paused.to_state()
        state.approve(paused.interruptions[0])
        await run(host, agent, state, run_config=RunConfig(call_model_input_filter=hide))
        await session.compact()
    assert "compaction" not in kinds(service.requests("create")[-1]["input"])
    assert "compaction" not in kinds(service.requests("compact")[-1]["input"])


@ways(*MANAGED, *BARE)
async def test_a_server_side_summary_that_its_own_run_hides_stays_hidden(
    open_host, service, agent, run
):
    hide = model_filter(lambda items: [i for i in items if i.get("type") != "compaction"])
    managed = [{"type": "compaction", "compact_threshold": 50}]

    def only_at_first(data):
        if service.calls["create"]:
            data.agent.model_settings = ModelSettings()
        return hide(data)

    agent = agent.clone(model_settings=ModelSettings(context_management=managed))
    service.script([function_call("lookup")])
    async with open_host() as host:
        await run(
            host, agent, "go " * 99, run_config=RunConfig(call_model_input_filter=only_at_first)
        )
        status = await host.session("s").status()
        await host.session("s").compact()
    assert (status.checkpoints, status.withheld) == (1, 1)
    assert "compaction" not in kinds(service.requests("compact")[-1]["input"])
