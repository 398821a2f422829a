"""Every request fits: inside a run, without tuning, and with no compactor to help."""

import logging
from itertools import pairwise

import httpx2
import openai
import pytest
from agents import (
    Agent,
    ModelSettings,
    OpenAIResponsesModel,
    RunConfig,
    SessionSettings,
    function_tool,
)
from agents.extensions import ToolOutputTrimmer
from agents.sandbox.capabilities import Compaction

from coordinator import (
    Coordinator,
    Limits,
    Policy,
    RequestShortened,
    RunsDying,
    SummaryCompactor,
    TurnWaited,
)
from coordinator.agents import AgentSession
from coordinator.runtime import Runtime
from coordinator.testing import Fault, folded_texts, function_call, message, reasoning, texts
from tests.support import (
    assert_nothing_lost,
    assistant,
    call,
    chat,
    kinds,
    of_type,
    output,
    sent_to_compactor,
    user,
)
from tests.support.sdk import BARE, MANAGED, calling, runner, ways

pytestmark = pytest.mark.anyio

HUGE = "start " + "word " * 60_000 + "end"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def page(n):
    return f"page {n} " + "text " * 800


@function_tool
def read(n: int) -> str:
    return page(n)


@function_tool
def dump(n: int) -> str:
    return HUGE


@pytest.fixture
def agent(client):
    return Agent(name="main", model=OpenAIResponsesModel("m", client), tools=[read, dump])


def last_request(service):
    return service.requests("create")[-1]["input"]


@pytest.mark.parametrize(
    ("run", "told"), [("run", False), ("run_streamed", True)], indirect=["run"]
)
async def test_a_run_of_many_times_the_context_finishes(
    open_host, service, events, agent, run, told
):
    service.context_tokens, service.model = 30_000, calling("read", 210)
    async with open_host(context_tokens=30_000 if told else None) as host:
        result = await run(host, agent, "read it all", max_turns=300)
        stored = texts(await host.session("s").transcript())
    assert result.final_output == "done"
    assert len(service.rejections) <= (0 if told else 3)
    pages, last = set(map(page, range(210))), last_request(service)
    assert pages <= set(stored) and pages <= {*texts(last), *folded_texts(last)}
    assert "read it all" in texts(last)
    assert of_type(events, RequestShortened) == []
    assert not (told and of_type(events, TurnWaited))
    starts = [body["input"][:2] for body in service.requests("create")][1:]
    assert sum(a != b for a, b in pairwise(starts)) <= 16


@ways(*MANAGED)
async def test_a_move_to_a_smaller_model_is_learned_once_and_kept(open_host, service, agent, run):
    async with open_host() as host:
        await host.session("s").add_items(chat(30, padding=2_000))
        await run(host, agent, "on the large model")
    service.context_tokens, service.compact_context_tokens = 4_000, 100_000
    for n in range(3):
        async with open_host() as host:
            for turn in range(8):
                service.script([message("long " * 400)])
                await run(host, agent, f"q{n}.{turn}")
            assert (await host.session("s").status()).context_tokens == 4_000
            await assert_nothing_lost(host.session("s"))
    assert len(service.rejections) == 1


async def test_a_stated_limit_serves_other_sessions_and_can_rise_again(open_host, service, client):
    class Clock(Runtime):
        ahead = 0

        def now(self):
            return super().now() + Clock.ahead

    service.context_tokens, service.compact_context_tokens = 4_000, 100_000
    async with open_host(runtime=Clock) as host:
        for name in "abc":
            await host.session(name).add_items(chat(20, padding=2_000))
        for name in "ab":
            await host.session(name).respond(client, "q", model="m")
        assert len(service.rejections) == 1
        await host.session("c").respond(client, "another model", model="large")
        assert len(service.rejections) == 2

        service.context_tokens, Clock.ahead = None, Limits().relearn_seconds + 1
        await host.session("a").add_items(chat(20, 20, padding=2_000))
        await host.session("a").respond(client, "q", model="m")
        assert len(last_request(service)) > 40
        assert (await host.session("a").status()).context_tokens is None


@ways(*MANAGED)
async def test_an_oversized_output_is_previewed_and_the_run_goes_on(
    open_host, service, events, agent, run, caplog
):
    service.context_tokens, service.model = 8_000, calling("dump", 1)
    async with open_host() as host:
        session = host.session("s")
        assert (await run(host, agent, "go")).final_output == "done"
        [original] = [o for o in await session.originals() if o.item.get("output") == HUGE]
        shown = last_request(service)[-1]["output"]
        assert shown.startswith("start") and f"history item {original.id}]" in shown
        assert (await session.status()).shortened
        await run(host, agent, "and on")
        await host.idle()
        await run(host, agent, "and on")
        assert not (await session.status()).shortened
    assert of_type(events, RequestShortened)[0].previewed == 1
    assert caplog.text.count("did not fit") == 1


@ways(*MANAGED)
async def test_an_oversized_paste_fails_only_its_own_run(open_host, service, agent, run):
    service.context_tokens = 8_000
    async with open_host() as host:
        await run(host, agent, "before")
        with pytest.raises(openai.BadRequestError):
            await run(host, agent, HUGE)
        for n in range(3):
            await run(host, agent, f"after {n}")
        assert "before" in [*texts(last_request(service)), *folded_texts(last_request(service))]


@ways(*MANAGED)
async def test_an_oversized_import_is_folded_before_the_first_answer(
    open_host, service, events, agent, run
):
    service.context_tokens = 8_000
    async with open_host() as host:
        await host.session("s").add_items(history := chat(60, padding=4_000))
        await run(host, agent, "q")
    last = last_request(service)
    assert set(texts(history)) <= {*texts(last), *folded_texts(last)}
    assert of_type(events, RequestShortened) == []


@pytest.fixture(params=[*MANAGED, "respond", "own loop"])
def take_turn(request, agent, client):
    async def take_turn(host, text):
        session = host.session("s")
        if request.param == "respond":
            return await session.respond(client, text, model="m")
        if request.param in MANAGED:
            return await runner(request.param)(host, agent, text)
        for last_try in (False, True):  # we learn of the refusal only as it leaves the turn
            try:
                async with session.turn(text) as turn:
                    sent = turn.input
                    response = await client.responses.create(model="m", input=sent)
                    return await turn.record(response, sent=sent)
            except openai.BadRequestError:
                assert not last_try
        return None

    return take_turn


@pytest.mark.parametrize("fault", [Fault.SERVER_ERROR, Fault.HANG])
async def test_with_the_compactor_down_no_turn_fails(open_host, service, take_turn, fault):
    service.context_tokens, service.model = 5_000, lambda body: [message(page(len(body["input"])))]
    service.compact_context_tokens = 1_000_000
    service.fail("compact", fault, times=999)
    limits = Limits(wait_seconds=0.01, shutdown_seconds=0, lease_seconds=0.3)
    async with open_host(limits=limits) as host:
        await host.session("s").add_items([{"role": "system", "content": "rules"}])
        for n in range(30):
            await take_turn(host, f"q{n}")
        assert (await host.session("s").status()).checkpoints == 0
    said = texts(last_request(service))
    assert (said[0], said[-1]) == ("rules", "q29")
    assert any("left out" in text for text in said)
    assert len(service.rejections) == 1

    service._lanes["compact"].faults.clear()
    async with open_host() as host:
        await host.session("s").compact()
        await assert_nothing_lost(host.session("s"))
        assert "left out" not in str(sent_to_compactor(service))


async def test_the_last_resort_can_be_turned_off(open_host, service, client):
    service.context_tokens = 3_000
    service.fail("compact", Fault.SERVER_ERROR, times=9)
    async with open_host(shorten=False) as host:
        await host.session("s").add_items(chat(10, padding=2_000))
        with pytest.raises(openai.BadRequestError):
            await host.session("s").respond(client, "q", model="m")
    assert service.calls["create"] == 1


async def test_large_outputs_can_be_previewed_from_the_start(open_host, service, client, events):
    async with open_host(preview_tokens=300) as host:
        session = host.session("s")
        await session.add_items(
            [user("q"), call("a"), output("a", page(1)), call("b"), output("b")]
        )
        await session.respond(client, "next", model="m")
        await session.compact()
    first, second = (item["output"] for item in last_request(service) if "output" in item)
    assert (len(first) < 1_200, "history item 3]" in first, second) == (True, True, "done")
    assert page(1) in sent_to_compactor(service)
    assert of_type(events, RequestShortened) == []


WORDINGS = [
    (429, "Request too large for m on tokens per min (TPM): Limit 3000, Requested 5100."),
    (400, "The input token count (5100) exceeds the maximum number of tokens allowed (3000)."),
    (400, "This model's maximum prompt length is 3000 but the request contains 5100 tokens."),
    (500, "Context size has been exceeded."),
    (413, "too large"),
]


def refusing(service, status, wording):
    """A client for a service that words its refusals otherwise."""
    inner = service.client()._client

    async def handle(request):
        if len(request.content) > 12_000 and request.url.path.endswith("/responses"):
            return httpx2.Response(status, json={"error": {"message": wording}})
        return await inner.send(request)

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(handle), trust_env=False)
    return service.client().with_options(http_client=http)


@ways(*MANAGED)
@pytest.mark.parametrize(("status", "wording"), WORDINGS)
async def test_any_refusal_for_length_leads_to_a_smaller_request(
    open_host, service, run, status, wording
):
    agent = Agent(name="a", model=OpenAIResponsesModel("m", refusing(service, status, wording)))
    async with open_host() as host:
        await host.session("s").add_items(chat(10, padding=2_000))
        assert (await run(host, agent, "q")).final_output


async def test_an_ordinary_rate_limit_changes_nothing(open_host, service, client):
    service.fail("create", Fault.RATE_LIMIT)
    async with open_host() as host:
        await host.session("s").add_items(chat(10, padding=2_000))
        with pytest.raises(openai.RateLimitError):
            await host.session("s").respond(client, "q", model="m")
        assert (await host.session("s").status()).context_tokens is None
    assert service.calls["compact"] == 0


@ways(*MANAGED)
async def test_a_trimming_filter_does_not_stop_compaction(open_host, service, agent, run):
    config = RunConfig(call_model_input_filter=ToolOutputTrimmer(recent_turns=1))
    async with open_host(trigger_items=12, keep_turns=2) as host:
        for n in range(12):
            service.script([function_call("read", {"n": n})])
            await run(host, agent, f"q{n}", run_config=config)
            await host.idle()
        status = await host.session("s").status()
    assert (status.covers > 24, status.withheld, service.rejections) == (True, 0, [])
    shown = {text for body in service.requests("create") for text in texts(body["input"])}
    assert page(0) not in sent_to_compactor(service)
    assert any("page 0" in text for text in set(sent_to_compactor(service)) & shown)


@ways(*MANAGED)
async def test_nested_handoff_history_does_not_stop_compaction(open_host, service, agent, run):
    service.reasoning = True
    main = agent.clone(handoffs=[agent.clone(name="other")])
    async with open_host(trigger_items=8) as host:
        for n in range(10):
            service.script([reasoning(), function_call("transfer_to_other", {})])
            await run(host, main, f'q{n}\n"é"', run_config=RunConfig(nest_handoff_history=True))
            await host.idle()
        status = await host.session("s").status()
    assert (status.covers > 30, status.withheld, service.rejections) == (True, 0, [])


def since_compaction(data):
    data.model_data.input = Compaction().process_context(data.model_data.input)
    return data.model_data


@ways(*MANAGED, *BARE)
async def test_a_filter_that_starts_at_the_compaction_item(open_host, service, agent, run):
    async with open_host(trigger_items=3) as host:
        for n in range(12):
            config = RunConfig(call_model_input_filter=since_compaction)
            await run(host, agent, f"q{n}", run_config=config)
            await host.idle()
        window = await host.session("s").get_items()
        assert (await host.session("s").status()).covers > 16
    asked = [[t for t in texts(b["input"]) if t[0] == "q"] for b in service.requests("create")]
    assert all(ts == sorted(ts, key=lambda t: int(t[1:])) for ts in asked)
    assert sorted(t for t in texts(window) if t[0] == "q") == sorted(f"q{n}" for n in range(12))
    assert kinds(window).count("compaction") == 1


@ways(*MANAGED, *BARE)
async def test_every_server_side_compaction_of_a_run_applies(open_host, service, agent, run):
    service.model = calling("read", 12)
    managed = [{"type": "compaction", "compact_threshold": 2_500}]
    agent = agent.clone(model_settings=ModelSettings(context_management=managed))
    async with open_host() as host:
        await run(host, agent, "go", max_turns=20)
        assert (await host.session("s").status()).checkpoints == 4
        await assert_nothing_lost(host.session("s"))
    assert service.calls["compact"] == 0


@pytest.mark.parametrize("way", [*MANAGED, *BARE, "respond"])
async def test_usage_summed_over_hosted_searches_is_not_the_window(open_host, service, way):
    inner = service.client()._client

    async def inflate(request):
        reply = await inner.send(request)
        body = (await reply.aread()).replace(b'"total_tokens":', b'"total_tokens":2700')
        return httpx2.Response(
            200, content=body, headers={"content-type": reply.headers["content-type"]}
        )

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(inflate), trust_env=False)
    client = service.client().with_options(http_client=http)
    search = {"type": "web_search_call", "status": "completed", "action": {"type": "search"}}
    service.model = lambda body: [search, message("found " * 100)]
    async with open_host() as host:
        for n in range(6):
            if way == "respond":
                await host.session("s").respond(client, f"q{n}", model="m")
            else:
                agent = Agent(name="a", model=OpenAIResponsesModel("m", client))
                await runner(way)(host, agent, f"q{n}")
        await host.idle()
        assert (await host.session("s").status()).tokens < 3_000
    assert service.calls["compact"] == 0


@ways(*MANAGED, *BARE)
@pytest.mark.parametrize("limit", range(1, 7))
async def test_a_read_limit_parts_no_call_from_its_reasoning(open_host, service, agent, run, limit):
    calls = [function_call("read", {"n": n}) for n in range(2)]
    service.script([reasoning(), *calls], [reasoning(), message("a")])
    async with open_host() as host:
        await run(host, agent, "first")
        await run(host, agent, "second", settings=SessionSettings(limit=limit))
    assert service.rejections == []


@ways(*BARE)
@pytest.mark.parametrize("cause", ["output", "paste", "import"])
async def test_the_bare_form_recovers_from_something_oversized(
    open_host, service, agent, run, cause
):
    service.context_tokens, service.model = 20_000, calling("dump", cause == "output")
    async with open_host() as host:
        if cause == "import":
            await host.session("s").add_items(chat(300, padding=2_000))
            service.context_tokens = 128_000
        else:
            with pytest.raises(openai.BadRequestError):
                await run(host, agent, HUGE if cause == "paste" else "go")
        for n in range(5):
            assert (await run(host, agent, f"q{n}")).final_output == "done"
            await host.idle()
        status = await host.session("s").status()
        assert status.checkpoints and not status.shortened


@ways(*BARE)
async def test_bare_runs_that_keep_dying_are_reported_and_get_going(
    open_host, service, events, agent, run, caplog
):
    service.model = lambda body: [message(page(0))]
    service.context_tokens, service.compact_context_tokens = 5_000, 100_000
    outcomes, errors = "", set()
    async with open_host() as host:
        for n in range(12):
            try:
                await run(host, agent, f"q{n}")
                outcomes += "."
            except openai.BadRequestError:
                outcomes += "x"
                errors.add((await host.session("s").status()).last_error)
            await host.idle()
    assert outcomes == ".....xxx...."
    assert any("AgentSession.run" in str(error) for error in errors)
    assert of_type(events, RunsDying) == [RunsDying("s", 3)]
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert sum("AgentSession.run" in warning for warning in warnings) == 1


async def test_the_live_request_survives_a_cut_inside_its_turn(open_host, service):
    service.retain = "none"
    rounds = [item for n in range(9) for item in (call(str(n)), output(str(n), page(n)))]
    async with open_host(trigger_tokens=4_000, kept_tokens=0) as host:
        session = host.session("s")
        await session.add_items([*chat(1), user("the task"), *rounds])
        await session.compact(force=False)
        assert kinds(await session.get_items())[:3] == ["compaction", "user", "function_call"]
        assert user("the task") in await session.get_items()
        await session.add_items([assistant("done"), user("thanks")])
        await session.compact()
        assert kinds(await session.get_items()) == ["compaction"]


async def test_generated_media_is_not_counted_or_clamped_as_text(open_host, service):
    image = {"type": "image_generation_call", "id": "ig", "status": "completed"}
    service.max_body_bytes = 100_000
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([user("draw"), image | {"result": "iVBO" * 267_000}, *chat(1)])
        assert (await session.status()).tokens < 1_200
        assert (await session.compact()).covers == 4
    sent = [item for body in service.requests("compact") for item in body["input"]]
    assert image | {"result": None} in sent


@pytest.mark.parametrize("made_by", ["a summary", "a notice"])
@pytest.mark.parametrize("way", ["respond", "run"])
async def test_our_own_assistant_messages_state_their_type(service, client, agent, made_by, way):
    """The Responses endpoint of llama.cpp refuses them otherwise."""
    compactor = SummaryCompactor(client, "m") if made_by == "a summary" else None
    async with Coordinator(
        ":memory:", compactor=compactor, policy=Policy(context_tokens=4_000)
    ) as host:
        session = host.session("s")
        for n in range(12):
            if way == "run":
                await AgentSession("s", host).run(agent, page(n))
            else:
                await session.respond(client, page(n), model="m")
            await host.idle()
    replies = [item for item in last_request(service) if item.get("role") == "assistant"]
    assert any("id" not in item for item in replies)
    assert {item.get("type") for item in replies} == {"message"}


async def test_a_busy_server_does_not_lower_the_limit_that_it_stated(open_host, service, client):
    """The slots of llama.cpp share one context, so it answers 500 while another request has it."""
    service.context_tokens, service.compact_context_tokens = 4_000, 100_000
    answers = [httpx2.Response(500, json={"error": {"message": "Context size has been exceeded."}})]

    async def busy_once(request):
        return answers.pop() if answers else await client._client.send(request)

    transport = httpx2.AsyncClient(transport=httpx2.MockTransport(busy_once))
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(chat(20, padding=2_000))
        await session.respond(client, "q", model="m")
        await session.add_items(chat(2, 20, padding=2_000))
        await session.respond(client.copy(http_client=transport, max_retries=0), "q", model="m")
        assert (answers, (await session.status()).context_tokens) == ([], 4_000)
