"""Every model call that we see is reported, and its totals are stored."""

import agents
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from coordinator import HistoryChanged, ModelCalled, Usage
from coordinator.agents import AgentSession
from coordinator.blocking import BlockingCoordinator
from coordinator.telemetry import OpenTelemetryListener
from coordinator.testing import PromptCache, SimulatedService, function_call
from tests.support import chat, of_type
from tests.support.sdk import MANAGED, ways
from tests.support.ways import EACH_WAY, reads, talking, through

pytestmark = pytest.mark.anyio

RULES = "Follow these rules. " * 300


@pytest.fixture
def service():
    return SimulatedService(prompt_cache=PromptCache())


def total(events):
    return sum((event.usage for event in of_type(events, ModelCalled)), Usage(calls=0))


@through(*EACH_WAY)
async def test_events_and_status_agree_with_the_bill(route, service, sqlite_path):
    service.script(*reads(1))
    async with talking(route, service, db=sqlite_path) as talk:
        await talk.say(RULES)
    async with talking(route, service, db=sqlite_path) as other:
        usage = (await other.session.status()).turn_usage
    assert usage == total(talk.events) and (usage.calls, usage.model) == (2, "m")
    if route != "run_streamed/chat":  # the SDK asks a compatible server's stream for no usage
        assert usage.total_tokens == service.billed["create"]
    if route in ("respond/chat", "turn/anthropic", "run/responses", "langchain/responses"):
        assert usage.cached_tokens > 1_000 and usage.cache_write_tokens < usage.input_tokens


async def test_summary_calls_are_told_apart(service):
    async with talking("respond/chat", service, summarises=True) as talk:
        await talk.say("Hello.")
        await talk.session.compact()
        status = await talk.session.status()
    called = [(e.model, e.for_summary, e.usage) for e in of_type(talk.events, ModelCalled)]
    assert called == [("m", False, status.turn_usage), ("s", True, status.usage)]


async def test_a_reply_that_cannot_be_stored_is_still_billed(service, client):
    async with talking("respond/responses", service) as talk:
        await talk.session.add_items(chat(1))
        with pytest.raises(HistoryChanged):
            async with talk.session.turn("Hello.") as turn:
                sent = turn.input
                await talk.session.erase(1)
                await turn.record(await client.responses.create(model="m", input=sent), sent=sent)
        assert (await talk.session.status()).turn_usage.total_tokens == service.billed["create"]


async def test_a_clear_keeps_the_totals_and_a_delete_does_not(service):
    async with talking("respond/responses", service) as talk:
        await talk.say("Hello.")
        await talk.session.clear_session()
        assert [info.turn_usage.calls for info in await talk.host.sessions()] == [1]
        await talk.session.delete()
        assert (await talk.session.status()).turn_usage.calls == 0


@through("run/responses")
@pytest.mark.parametrize("way", ["bare", "tripped", "nested"])
async def test_runs_that_end_in_other_ways_are_billed_too(route, service, way):
    @agents.output_guardrail
    def trip(*_):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    async with talking(route, service) as talk:
        model = agents.OpenAIResponsesModel("m", talk.client)
        agent, session = agents.Agent("main", model=model), AgentSession("s", talk.host)
        if way == "bare":
            await agents.Runner.run(agent, "Hello.", session=session)
        elif way == "tripped":
            with pytest.raises(agents.OutputGuardrailTripwireTriggered):
                await session.run(agent.clone(output_guardrails=[trip]), "Hello.")
        else:
            service.script([function_call("inner", {"input": "Look."})])
            await session.run(agent.clone(tools=[agent.as_tool("inner", "Looks.")]), "Hello.")
        usage = (await talk.session.status()).turn_usage
    assert (usage.calls, usage.total_tokens) == (service.calls["create"], service.billed["create"])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@ways(*MANAGED)
async def test_a_paused_call_that_the_runner_holds_back_is_billed(open_host, service, client, run):
    allow = agents.output_guardrail(
        lambda *_: agents.GuardrailFunctionOutput(None, False), name="a"
    )
    agent = agents.Agent(
        "main",
        model=agents.OpenAIResponsesModel("m", client),
        tools=[agents.function_tool(lambda: "", name_override="risky", needs_approval=True)],
        output_guardrails=[allow],
        tool_use_behavior="stop_on_first_tool",
    )
    service.script([function_call("risky")])
    async with open_host(":memory:") as host:
        assert (await run(host, agent, "Hello.")).interruptions
        assert (await host.session("s").status()).turn_usage.calls == 1


def test_a_blocking_run_that_fails_is_billed(service):
    class Failing(agents.RunHooks):
        async def on_llm_end(self, *_):
            raise KeyError

    agent = agents.Agent("main", model=agents.OpenAIResponsesModel("m", service.client()))
    with BlockingCoordinator(":memory:") as host:
        with pytest.raises(KeyError):
            AgentSession("s", host).run_sync(agent, "Hello.", hooks=Failing())
        assert host.session("s").status().turn_usage.calls == 1


def test_opentelemetry_counts_each_price_apart_and_by_tenant():
    reader = InMemoryMetricReader()
    listener = OpenTelemetryListener(
        meter_provider=MeterProvider([reader]), attributes=lambda id: {"tenant": id.split("/")[0]}
    )
    listener(ModelCalled("acme/1", "m", Usage(100, 7, cached_tokens=60, cache_write_tokens=30)))
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    [points] = [m.data.data_points for m in scope.metrics if m.name == "coordinator.model.tokens"]
    counted = {point.attributes["type"]: point.value for point in points}
    assert counted == {"input": 10, "cache_read": 60, "cache_write": 30, "output": 7}
    assert {point.attributes["tenant"] for point in points} == {"acme"}
