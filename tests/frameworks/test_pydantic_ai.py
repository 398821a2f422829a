"""`BackgroundCompaction`, through real agents and model classes."""

import asyncio
import itertools
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import date

import anyio
import pytest
from openai import AsyncOpenAI
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    ModelHTTPError,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    RequestUsage,
    RunContext,
    SystemPromptPart,
    TextPart,
    ToolReturn,
    UserPromptPart,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import NativeToolCallPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from coordinator import InvalidInput, InvalidItem, SummaryCompactor, WrongLoop
from coordinator.blocking import BlockingCoordinator
from coordinator.pydantic_ai import BackgroundCompaction
from coordinator.recall.tools import TOOLS
from coordinator.testing import Fault, function_call, message, reasoning, texts
from tests.support.frameworks import known, sent, summarised

pytestmark = pytest.mark.anyio

every_api = pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def api():
    return "chat"


@pytest.fixture
def model(service, client, api):
    if api == "anthropic":
        provider = AnthropicProvider(anthropic_client=service.anthropic_client())
        return AnthropicModel("m", provider=provider, settings={"max_tokens": 4_096})
    provider = OpenAIProvider(openai_client=client)
    if api == "chat":
        return OpenAIChatModel("m", provider=provider)
    return OpenAIResponsesModel("gpt-6.1-sol", provider=provider)  # one that replays reasoning


@pytest.fixture
def open_agent(open_host, client, model):
    @asynccontextmanager
    async def open_agent(*others, recall=False, **options):
        async with open_host(compactor=SummaryCompactor(client, "s"), **options) as host:
            agent = Agent(
                model,
                instructions="Be brief.",
                tools=[read],
                capabilities=[BackgroundCompaction(host, recall=recall), *others],
            )
            yield agent, host

    return open_agent


async def read(page: int, words: int = 200, note: str = "") -> str:
    return f"page-{page} " + "word " * words


def chat(turns):
    return [
        message
        for n in range(turns)
        for message in (ModelRequest([UserPromptPart(f"q{n}")]), ModelResponse([TextPart(f"a{n}")]))
    ]


def reads(count, **arguments):
    return [[reasoning(), function_call("read", {"page": n, **arguments})] for n in range(count)]


def stored(history):
    """As it comes back from a database that keeps no order of keys."""
    dumped = json.loads(ModelMessagesTypeAdapter.dump_json(history))
    return ModelMessagesTypeAdapter.validate_json(json.dumps(dumped, sort_keys=True))


async def say(agent, prompt, history=(), **options):
    result = await agent.run(prompt, message_history=history, conversation_id="c", **options)
    return result.all_messages()


async def folded(agent, host, opening=(), **options):
    history = await say(agent, "first", [*opening, *chat(10)], **options)
    await host.idle()
    return history


@every_api
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_long_tool_run_on_a_small_context_finishes(open_agent, service, streamed):
    service.context_tokens, service.compact_context_tokens = 2_000, 50_000
    service.script(*reads(16), [message("Done.")])
    async with open_agent() as (agent, host):
        if streamed:
            async with agent.run_stream("Read on.") as result:
                assert await result.get_output() == "Done."
        else:
            result = await agent.run("Read on.")
        assert host.stats().compactions_applied
    history = result.all_messages()
    assert len(history) == 34 and all(len(m.parts[0].content) > 1_000 for m in history[2::2])
    assert len(service.rejections) == 1  # the overflow that taught us the limit
    assert "Read on." in texts(sent(service))


@every_api
async def test_no_turn_waits_for_the_summariser(open_agent, service):
    async with open_agent(trigger_items=5) as (agent, host):
        gate = service.hold("chat")
        history = await say(agent, "first", chat(10))
        await gate.arrived()
        history = await say(agent, "second", history)
        assert "a0" in texts(sent(service))
        gate.release()
        await host.idle()
        history = await say(agent, "third", history)
    assert "a0" in summarised(service) and "a0" not in texts(sent(service))
    assert known(service) >= {m.parts[0].content for m in history[:-1]}
    assert len(history) == 26 and service.rejections == []


@every_api
async def test_a_second_worker_and_a_restart_pay_for_no_summary_twice(open_agent, service):
    @dataclass
    class Weather:
        when: date
        degrees: float

    def look(city: str, alone: bool) -> list:
        if alone:
            raise ModelRetry("Not alone.")
        return [Weather(date(2020, 1, 1), 1.5), BinaryContent(b"png", media_type="image/png")]

    def weather() -> Weather:
        return Weather(date(2020, 1, 1), 1.5)

    looks = [function_call("look", {"city": "Oslo", "alone": alone}) for alone in (True, False, 7)]
    service.script([*looks, function_call("weather")])
    async with open_agent(trigger_items=9) as a, open_agent(trigger_items=99) as (b, _):
        a[0].tool_plain(retries=3)(look), a[0].tool_plain(weather)
        history = await say(b, "second", stored(await folded(*a)))
    async with open_agent(trigger_items=9) as (restarted, host):
        await say(restarted, "third", stored(history))
        await host.idle()
        assert [o.id for o in await host.session("c").originals()] == list(range(1, 31))
    assert service.calls["chat"] == 1 and "a0" in summarised(service)


async def test_the_tail_goes_on_as_the_runs_own_objects(open_agent):
    seen = []

    class Watch(AbstractCapability):
        def get_ordering(self):
            return CapabilityOrdering(position="innermost", wrapped_by=[BackgroundCompaction])

        async def prepare_model_request(self, ctx, request_context):
            seen[:] = request_context.messages, list(ctx.messages)
            return request_context

    async with open_agent(Watch(), trigger_items=5) as (agent, host):
        await say(agent, "second", await folded(agent, host))
    window, history = seen
    assert len(window) == 5 and list(map(id, window[2:])) == list(map(id, history[-3:]))


@every_api
async def test_system_prompts_survive_and_may_vary(open_agent, service):
    clock = itertools.count()
    async with open_agent(trigger_items=9) as (agent, host):
        agent.system_prompt(dynamic=True)(lambda: f"The time is {next(clock)}.")
        history = [*await say(agent, "hi"), ModelRequest([SystemPromptPart("A later rule.")])]
        await say(agent, "second", await folded(agent, host, history))
    request = str(service.requests("create")[-1])
    assert all(text in request for text in ("The time is 2.", "A later rule.", "Be brief."))
    assert "hi" in summarised(service) and "hi" not in texts(sent(service))
    assert service.calls["chat"] == 1 and service.rejections == []


@pytest.mark.skipif(not hasattr(Agent, "state"), reason="this pydantic-ai has no state parts")
async def test_the_latest_state_survives(open_agent, service):
    async with open_agent(trigger_items=9) as (agent, host):

        @agent.state(authority="operator")
        def mood(ctx: RunContext) -> str:
            return ctx.deps

        history = []
        for deps in ("calm", "gloomy", "cheerful"):
            history = await say(agent, "hi", history, deps=deps)
        await say(
            agent, "second", await folded(agent, host, history, deps="cheerful"), deps="cheerful"
        )
    request = str(sent(service))
    assert "cheerful" in request and "gloomy" not in request and "a0" in summarised(service)


async def test_an_edit_in_place_drops_the_summary_that_covered_it(open_agent, service):
    async with open_agent(trigger_items=5) as (agent, host):
        history = await folded(agent, host)
        history[3].parts[0].content = "edited"
        history = await say(agent, "second", history)
    assert texts(sent(service))[1:] == [m.parts[0].content for m in history[:-1]]


async def test_time_travel_shows_nothing_of_the_abandoned_future(open_agent, service):
    async with open_agent(trigger_items=5) as (agent, host):
        future = await folded(agent, host)
        await say(agent, "another way", future[:2])
        assert texts(sent(service)) == ["Be brief.", "q0", "a0", "another way"]
        await say(agent, "back again", future)
    assert "a9" in known(service) and "another way" not in known(service)


@every_api
async def test_an_interrupted_run_resumes_on_another_worker(open_agent, service):
    def pay() -> str:
        return "paid"

    service.script([reasoning(), function_call("pay"), function_call("read", {"page": 1})])
    async with open_agent(trigger_items=9) as (agent, host):
        agent.tool_plain(requires_approval=True)(pay)
        paused = await agent.run(
            "first",
            message_history=chat(10),
            conversation_id="c",
            output_type=[str, DeferredToolRequests],
        )
        await host.idle()
    async with open_agent(trigger_items=9) as (agent, host):
        agent.tool_plain(requires_approval=True)(pay)
        approved = paused.output.build_results(approve_all=True)
        await say(agent, None, stored(paused.all_messages()), deferred_tool_results=approved)
    assert "paid" in texts(sent(service)) and "a0" in summarised(service)
    assert service.calls["chat"] == 1 and service.rejections == []


@pytest.mark.parametrize("hook", ["before_model_request", "prepare_model_request"])
async def test_a_filter_leaks_nothing_wherever_it_is_listed(open_agent, service, hook):
    async def hide(self, ctx, request):
        return replace(request, messages=[m for m in request.messages if "secret" not in str(m)])

    hiding = type("Hide", (AbstractCapability,), {hook: hide})()
    opening = [ModelRequest([UserPromptPart("a secret")]), ModelResponse([TextPart("secret too")])]
    async with open_agent(hiding, trigger_items=5) as (agent, host):
        await say(agent, "second", await folded(agent, host, opening))
        kept = await host.session("c").transcript()
    assert "a0" in summarised(service)
    assert "secret" not in str([kept, service.requests("chat"), service.requests("create")])


@pytest.mark.parametrize("api", ["anthropic"])
async def test_only_thinking_from_another_window_is_dropped(open_agent, service):
    def thoughts():
        return str(sent(service)).count("'type': 'thinking'")

    service.reasoning = True
    async with open_agent(trigger_items=9) as (agent, host):
        history = await folded(agent, host)
        async with agent.run_stream("second", message_history=history) as result:
            await result.get_output()
        assert thoughts() == 0
    async with open_agent(trigger_items=99) as (agent, host):
        history = await say(agent, "third", stored(result.all_messages()))
        assert thoughts() == 1
        await host.session("c").undo_compaction()
        history = await say(agent, "fourth", history)
        assert thoughts() == 0
    assert all(m.thinking for m in history[21::2]) and service.rejections == []


@pytest.mark.parametrize("api", ["responses"])
async def test_a_chain_of_stored_responses_starts_again_from_a_summary(open_agent, service):
    chained = {"model_settings": {"openai_previous_response_id": "auto"}}
    async with open_agent(trigger_items=9) as (agent, host):
        history = await say(agent, "second", await folded(agent, host, **chained), **chained)
        assert "a0" in summarised(service)
        await say(agent, "third", history, **chained)
    assert ["previous_response_id" in body for body in service.requests("create")] == [0, 0, 1]


@every_api
async def test_what_is_too_large_by_itself_is_previewed_in_a_copy(open_agent, service):
    service.script(*reads(1, words=5_000), *reads(1, note="long " * 3_000))
    async with open_agent(context_tokens=2_000) as (agent, _):
        history = await say(agent, "Read.")
    assert "truncated" in texts(sent(service, 1))[-1] and "truncated" in texts(sent(service))[-2]
    assert len(history[2].parts[0].content) > 25_000
    assert len(history[3].tool_calls[0].args_as_dict()["note"]) == 15_000
    assert service.rejections == []


async def test_a_prompt_after_a_structured_answer_is_still_the_users(open_agent, service):
    service.model = lambda body: [function_call("final_result", {"response": 1})]
    async with open_agent() as (agent, host):
        history = []
        for prompt in "abc":
            history = stored(await say(agent, prompt, history, output_type=int))
        originals = await host.session("c").originals()
    assert [o.id for o in originals if o.item["role"] == "user"] == [1, 4, 7]


async def test_what_a_tool_attaches_is_shortened_too(open_agent, service):
    async def attach() -> ToolReturn:
        image = BinaryContent(b"png" * 1_000, media_type="image/png")
        return ToolReturn("Attached.", content=["long " * 3_000, image])

    service.context_tokens, service.compact_context_tokens = 2_000, 50_000
    service.script([function_call("attach")])
    async with open_agent(context_tokens=2_000) as (agent, _):
        agent.tool_plain(attach)
        await say(agent, "Fetch it.")
    assert {"Fetch it.", "Attached."} <= set(texts(sent(service)))
    assert "truncated" in texts(sent(service))[-1] and service.rejections == []


@pytest.mark.parametrize("api", ["anthropic"])
async def test_a_reply_that_fills_the_context_is_tried_again_with_room(open_agent, service):
    service.context_tokens, service.compact_context_tokens = 2_000, 50_000
    service.model = lambda body: [message("word " * 400 + "End.")]
    async with open_agent() as (agent, _):
        history = await say(
            agent, "Go on.", [ModelRequest([UserPromptPart("long " * 1_400)]), chat(1)[1]]
        )
    assert history[-1].text.endswith("End.") and service.calls["create"] == 2


async def test_an_error_that_we_cannot_repair_is_raised(open_agent, service):
    async with open_agent() as (agent, _):
        service.fail("create", Fault.SERVER_ERROR)
        with pytest.raises(ModelHTTPError, match="500"):
            await say(agent, "hi")
        assert service.calls["create"] == 1
        service.context_tokens = 200
        with pytest.raises(ModelHTTPError, match="context_length_exceeded"):
            await say(agent, "long " * 1_000)


@pytest.mark.parametrize("hosted", [[], [NativeToolCallPart("web_search")]])
async def test_usage_counts_unless_it_is_summed_over_hosted_tools(open_agent, hosted):
    reply = ModelResponse([*hosted, TextPart("hi")], usage=RequestUsage(input_tokens=50_000))
    async with open_agent() as (agent, host):
        await say(agent, "hi", model=FunctionModel(lambda *_: reply))
        assert ((await host.session("c").status()).tokens == 50_000) is not bool(hosted)


async def test_runs_at_once_keep_to_their_own_conversations(open_agent, service):
    service.context_tokens, service.compact_context_tokens = 400, 50_000
    service.model = lambda body: [message(texts(body["messages"])[-1])]
    answers = {}

    async def run(name):
        history = chat(300)
        result = await agent.run(name, message_history=history, conversation_id=name)
        answers[name] = result.output

    async with open_agent() as (agent, _), anyio.create_task_group() as tasks:
        for name in "xyz":
            tasks.start_soon(run, name)
    assert answers == {name: name for name in "xyz"} and service.rejections


async def test_a_subagent_in_the_same_conversation_has_its_own_session(open_agent, service):
    async with open_agent(recall=True, trigger_items=9) as (agent, host):

        @agent.tool
        async def delegate(ctx: RunContext, task: str) -> str:
            return (await agent.run(task, conversation_id=ctx.conversation_id)).output

        history = await folded(agent, host)
        service.script(
            [function_call("delegate", {"task": "Count the sheep."})],
            [function_call(TOOLS[1].name, {"id": 1})],
        )
        await say(agent, "second", history)
        assert len(await host.sessions(prefix="c/")) == 1
    assert "sheep" in texts(sent(service, -2))[-1]
    assert service.calls["chat"] == 1 and "a0" in summarised(service)


@every_api
async def test_the_model_can_recall_what_was_folded(open_agent, service):
    search, read_item = (tool.name for tool in TOOLS)
    async with open_agent(recall=True, trigger_items=9) as (agent, host):
        history = await folded(agent, host, await say(agent, "My locker code is 4711."))
        service.script(
            [function_call(search, {"query": "locker"}), function_call(read_item, {"id": 1})],
            [function_call(read_item, {"id": "one"})],
        )
        history = await say(agent, "What was it?", history)
    assert ["4711" in part.content for part in history[-4].parts] == [True, True]
    assert "Bad arguments" in history[-2].parts[0].content and service.rejections == []


async def test_run_sync_needs_a_blocking_host(open_host, sqlite_path, service):
    def run(host):
        provider = OpenAIProvider(base_url=url, api_key="simulated")
        ours = BackgroundCompaction(host, prefix="p/")
        agent = Agent(OpenAIChatModel("m", provider=provider), tools=[read], capabilities=[ours])
        try:
            return agent.run_sync("Read on.", conversation_id="c").output
        finally:
            loop = asyncio.get_event_loop()  # the one that run_sync made for this thread
            loop.run_until_complete(provider.client.close())

    def run_blocking():
        client = AsyncOpenAI(base_url=url, api_key="simulated")
        with BlockingCoordinator(sqlite_path, compactor=SummaryCompactor(client, "s")) as host:
            output = run(host)
            host.idle()
            host.submit(client.close).result()
            return output, host.session("p/c").status()

    service.context_tokens, service.compact_context_tokens = 2_000, 50_000
    service.script(*reads(10), [message("Done.")])
    async with service.serve() as url, open_host() as host:
        output, status = await anyio.to_thread.run_sync(run_blocking)
        assert output == "Done." and status.checkpoints
        with pytest.raises(WrongLoop, match="BlockingCoordinator"):
            await anyio.to_thread.run_sync(run, host)


async def test_a_history_needs_a_conversation_id_but_a_new_run_gets_one(open_agent, service):
    async with open_agent() as (agent, host):
        with pytest.raises(InvalidInput, match="needs a conversation id"):
            await agent.run("hi", message_history=chat(1))
        assert not service.calls
        first = await agent.run("hi")
        await agent.run("again", message_history=stored(first.all_messages()))
        assert [info.session_id for info in await host.sessions()] == [first.conversation_id]
        await agent.run("fork", message_history=first.all_messages(), conversation_id="new")
        assert len(await host.sessions()) == 2


@pytest.mark.parametrize("method", ["add_items", "follow"])
async def test_serialised_messages_given_to_a_session_point_to_the_adapter(open_host, method):
    async with open_host() as host:
        with pytest.raises(InvalidItem, match="BackgroundCompaction"):
            dumped = ModelMessagesTypeAdapter.dump_python(chat(1), mode="json")
            await getattr(host.session("s"), method)(dumped)


@every_api
@pytest.mark.parametrize("cut", ["inside the turn", "after it"])
async def test_instructions_keep_their_order_across_a_summary(open_agent, service, cut):
    access = "may write"
    async with open_agent(trigger_tokens=1_000) as (agent, host):

        @agent.instructions(name="access", on_change="append")
        def rights() -> str:
            return f"Access: {access}"

        @agent.tool_plain
        async def restrict() -> str:
            nonlocal access
            access = "read only"
            await host.idle()
            return "restricted"

        service.script([function_call("restrict")], *reads(8), [function_call("restrict")])
        history = await say(agent, "the task")
        if cut == "after it":
            await say(agent, "next", history)
    body = service.requests("create")[-1]
    said = str([body.get("instructions"), body.get("system"), sent(service)])
    assert "restricted" in summarised(service) and service.rejections == []
    assert 0 < said.rfind("Access: may write") < said.rfind("Access: read only")
