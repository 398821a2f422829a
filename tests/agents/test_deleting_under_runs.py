"""A run sends nothing that was deleted under it, and a paused one brings no session back."""

import asyncio
from contextlib import suppress

import openai
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    OpenAIResponsesModel,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunState,
    SessionSettings,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
)

from coordinator import (
    CoordinatorError,
    HistoryChanged,
    SessionCleared,
    StoreError,
    StoreUnavailable,
)
from coordinator.agents import AgentSession
from coordinator.testing import Fault, folded_texts, function_call, message, texts
from tests.support import call, chat, kinds, output, user
from tests.support.databases import Watched
from tests.support.sdk import BARE, MANAGED, NEEDS_0_30, ways

pytestmark = pytest.mark.anyio

SECRET = "SENTINEL"
HISTORY = [*chat(1), user(SECRET), *chat(1, 1)]
DELETIONS = {
    "erase": lambda host: host.session("s").erase(3),
    "truncate": lambda host: host.session("s").truncate(3),
    "clear": lambda host: host.session("s").clear_session(),
    "delete": lambda host: host.session("s").delete(),
    "expire": lambda host: host.expire(0),
}
every_way = ways(*MANAGED, *BARE)
fresh_or_not = pytest.mark.parametrize("fresh", [False, True])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def acts():
    return []


@pytest.fixture
def agent(client, acts):
    @function_tool(needs_approval=True)
    def risky(what: str = "") -> str:
        acts.append(what)
        return "acted"

    @function_tool
    def lookup() -> str:
        return "found"

    return Agent(name="main", model=OpenAIResponsesModel("m", client), tools=[risky, lookup])


@pytest.fixture
def guarded(agent):
    """The Runner holds this agent's paused call back, and stores it with its output."""
    allow = output_guardrail(lambda *_: GuardrailFunctionOutput(None, False), name="allow")
    stop = {"stop_at_tool_names": ["lookup"]}
    return agent.clone(output_guardrails=[allow], tool_use_behavior=stop)


def sent_after(service, count):
    """Every text that the later requests showed, or held in a summary."""
    inputs = [body["input"] for body in service.requests("create")[count:]]
    return str([(input, folded_texts(input)) for input in inputs])


async def approved(result, agent, fresh):
    state = result.to_state()
    if fresh:
        state = await RunState.from_string(agent, state.to_string())
    state.approve(state.get_interruptions()[0])
    return state


def only_a_brief(data):
    return data.clone(input_history=(user("A brief."),), pre_handoff_items=(), new_items=())


async def outcome_of(running):
    try:
        return (await running).final_output
    except CoordinatorError as error:
        return type(error).__name__


@every_way
@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("deletion", ["erase", "truncate", "clear", "delete"])
async def test_another_worker_deletes_while_a_tool_runs(
    open_host, service, agent, run, deletion, folded
):
    @function_tool
    async def slow() -> str:
        await DELETIONS[deletion](other)
        return "acted"

    service.script([function_call("slow")], [function_call("lookup")], [message("done")])
    async with open_host() as host, open_host() as other:
        await host.session("s").add_items(HISTORY)
        if folded:
            await host.session("s").compact()
        outcome = await outcome_of(run(host, agent.clone(tools=[slow, *agent.tools]), "go"))
        stored = texts(await host.session("s").transcript())
    assert SECRET in sent_after(service, 0) and SECRET not in sent_after(service, 1)
    if deletion in ("clear", "delete"):
        assert (outcome, stored) == ("SessionCleared", [])
    elif deletion == "truncate":  # the run's question went too
        assert (outcome, stored) == ("HistoryChanged", ["q0", "a0"])
    else:
        assert outcome == ("done" if run.way in MANAGED else "HistoryChanged")
        assert "acted" in stored


@ways(*MANAGED)
@pytest.mark.parametrize("deletion", ["erase", "delete"])
async def test_a_deletion_after_the_runs_last_write_counts_too(
    open_host, service, agent, run, deletion
):
    async def slow_filter(data):
        await DELETIONS[deletion](other)
        return data.model_data

    async with open_host() as host, open_host() as other:
        await host.session("s").add_items(HISTORY)
        config = RunConfig(call_model_input_filter=slow_filter)
        outcome = await outcome_of(run(host, agent, "go", run_config=config))
    assert SECRET not in sent_after(service, 0)
    assert (outcome == "SessionCleared") == (deletion == "delete")


@every_way
async def test_a_deletion_before_the_input_is_stored(open_host, service, agent, run):
    async def merge(history, new):
        await host.session("s").erase(3)
        return history + new

    passing = input_guardrail(lambda *_: GuardrailFunctionOutput(None, False), name="pass")
    async with open_host() as host:
        await host.session("s").add_items(HISTORY)
        config = RunConfig(session_input_callback=merge)
        agent = agent.clone(input_guardrails=[passing])
        await outcome_of(run(host, agent, "go", run_config=config))
    assert SECRET not in sent_after(service, 0)


@ways(*MANAGED)
async def test_an_erased_item_that_a_handoff_has_quoted_stops_the_run(
    open_host, service, agent, run
):
    @function_tool
    async def forget() -> str:
        await host.session("s").erase(3)
        return "gone"

    main = agent.clone(handoffs=[agent.clone(name="other", tools=[forget])])
    service.script([function_call("transfer_to_other")], [function_call("forget")])
    async with open_host() as host:
        await host.session("s").add_items(HISTORY)
        config = RunConfig(nest_handoff_history=True)
        assert await outcome_of(run(host, main, "go", run_config=config)) == "HistoryChanged"
    assert service.calls["create"] == 2


@ways("run")  # a streamed run stores its question only after the filter
async def test_no_request_is_made_for_a_deleted_question(open_host, service, agent, run):
    async def take_back(data):
        assert await session.pop_item() == user("q")
        return data.model_data

    async with open_host(":memory:") as host:
        session = host.session("s")
        await session.add_items(chat(1))
        with pytest.raises(HistoryChanged, match="question"):
            await run(host, agent, "q", run_config=RunConfig(call_model_input_filter=take_back))
        assert (await session.transcript(), service.calls["create"]) == (chat(1), 0)


@every_way
@pytest.mark.parametrize("when", ["during the answer", "during a pause"])
async def test_a_run_stores_no_more_once_its_question_is_erased(
    open_host, service, agent, run, when
):
    async def erase(*_):
        await session.erase(3)
        left.extend(await session.transcript())

    left, input, hooks = [], SECRET, RunHooks()
    async with open_host(":memory:") as host:
        session = host.session("s")
        await session.add_items(chat(1))
        if when == "during a pause":
            service.script([function_call("risky")])
            input = await approved(await run(host, agent, input), agent, fresh=False)
            await erase()
        else:
            hooks.on_llm_end = erase
        with pytest.raises(HistoryChanged, match="question"):
            await run(host, agent, input, hooks=hooks)
        assert (await session.transcript(), service.calls["create"]) == (left, 1)


def erase_during_the_next_request(client, session):
    async def erase(response):
        if response.request.method == "POST":
            hooks.remove(erase)
            await session.erase(3)

    (hooks := client._client.event_hooks["response"]).append(erase)


@every_way
@pytest.mark.parametrize("had", ["the item", "its summary", "neither"])
async def test_an_answer_is_not_stored_if_what_it_may_quote_was_erased(
    open_host, service, client, agent, run, had
):
    service.script([message(f"You said {SECRET}.")])
    settings = SessionSettings(limit=2 if had == "neither" else None)
    async with open_host(":memory:") as host:
        session = host.session("s")
        await session.add_items(HISTORY)
        if had != "the item":
            await session.compact()
            await session.add_items(chat(1, 2))
        erase_during_the_next_request(client, session)
        outcome = await outcome_of(run(host, agent, "go", settings=settings))
        is_stored = SECRET in str(await session.transcript())
    assert (outcome != "HistoryChanged") == is_stored == (had == "neither")


@ways(*MANAGED)
async def test_nor_is_a_call_run_or_stored(open_host, service, client, agent, acts, run):
    service.script([function_call("act", {"what": SECRET})])
    act = function_tool(lambda what: acts.append(what), name_override="act", strict_mode=False)
    async with open_host(":memory:") as host:
        session = host.session("s")
        await session.add_items(HISTORY)
        erase_during_the_next_request(client, session)
        assert await outcome_of(run(host, agent.clone(tools=[act]), "go")) == "HistoryChanged"
        assert not acts and SECRET not in str(await session.transcript())
        assert (await session.status()).turn_usage.calls == 1


@every_way
async def test_deleting_what_the_run_never_had_does_not_stop_it(open_host, service, agent, run):
    @function_tool
    async def meddle() -> str:
        await session.add_items([user("by mistake")])
        await session.pop_item()
        return "acted"

    service.script([function_call("meddle")], [function_call("risky")], [message("done")])
    agent = agent.clone(tools=[meddle, *agent.tools])
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(HISTORY)
        await session.erase(3)
        state = await approved(await run(host, agent, "go"), agent, fresh=True)
        await session.add_items([user("again")])
        await session.pop_item()
        assert await outcome_of(run(host, agent, state)) == "done"


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("deletion", ["erase", "truncate"])
@pytest.mark.parametrize("next_step", ["add_items", "respond", "record"])
async def test_a_turn_ends_when_its_question_is_deleted(
    open_host, service, client, deletion, next_step
):
    service.script([function_call("lookup")])
    async with open_host() as host, open_host() as other:
        session = host.session("s")
        await session.add_items(chat(1))
        async with session.turn(SECRET) as turn:
            asked = (await turn.respond(client, model="m")).output[0]
            result = {"type": "function_call_output", "call_id": asked.call_id, "output": "found"}
            if next_step != "add_items":
                await turn.add_items([result])
            if next_step == "record":
                sent = turn.input
                answer = await client.responses.create(model="m", input=sent)
            await DELETIONS[deletion](other)
            left, requests = await session.transcript(), service.calls["create"]
            with pytest.raises(HistoryChanged, match="question"):
                if next_step == "add_items":
                    await turn.add_items([result])
                elif next_step == "respond":
                    await turn.respond(client, model="m")
                else:
                    await turn.record(answer, sent=sent)
        assert (await session.transcript(), service.calls["create"]) == (left, requests)
        await session.respond(client, "And now?", model="m")
    assert SECRET not in sent_after(service, requests)


async def test_a_reply_stands_on_the_originals_that_replaced_its_summary(open_host, client):
    async def erase_one(response):
        if response.request.method == "POST":
            await session.erase(1)

    async with open_host() as host:
        session = host.session("s")
        await session.add_items(chat(6, padding=400))
        await session.compact()
        client._client.event_hooks["response"].append(erase_one)
        with pytest.raises(HistoryChanged):
            async with session.turn("Go on.") as turn:
                await session.pop_item()
                await turn.respond(client, model="m")
        assert len(await session.transcript()) == 10


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("deletion", ["erase", "delete"])
async def test_a_turns_next_request_knows_of_a_deletion(open_host, service, client, deletion):
    service.script([function_call("lookup", call_id="c")])
    async with open_host() as host, open_host() as other:
        await host.session("s").add_items(HISTORY)
        with suppress(SessionCleared):
            async with host.session("s").turn("go") as turn:
                await turn.respond(client, model="m")
                await turn.add_items([output("c")])
                await DELETIONS[deletion](other)
                await turn.respond(client, model="m")
    assert service.calls["create"] == (2 if deletion == "erase" else 1)
    assert SECRET not in sent_after(service, 1)


@every_way
@fresh_or_not
@pytest.mark.parametrize("limit", [None, 4])
@pytest.mark.parametrize("folded", [False, True])
async def test_a_resumed_run_stores_its_call_and_sends_nothing_erased(
    open_host, service, agent, acts, run, fresh, limit, folded
):
    settings = SessionSettings(limit=limit)
    service.script([function_call("risky")])
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(HISTORY)
        if folded:
            await session.compact()
        state = await approved(await run(host, agent, "go", settings=settings), agent, fresh)
        await session.erase(3)
        for _ in range(2):  # the application tries again
            assert await outcome_of(run(host, agent, state, settings=settings)) == "HistoryChanged"
        assert texts(await session.transcript()).count("acted") == len(acts) == 1
        await run(host, agent, "go on")
    assert SECRET not in sent_after(service, 1) and "acted" in sent_after(service, 1)


@every_way
@fresh_or_not
@pytest.mark.parametrize(
    ("deletion", "then", "stops_at"),
    [
        ("delete", "nothing", "risky"),
        ("expire", "nothing", "lookup"),
        ("delete", "the same question", "lookup"),
        ("delete", "another pause", "risky"),
    ],
)
@NEEDS_0_30
async def test_a_held_back_call_brings_no_deleted_session_back(
    open_host, service, guarded, run, fresh, deletion, then, stops_at
):
    guarded = guarded.clone(tool_use_behavior={"stop_at_tool_names": [stops_at]})
    service.script([function_call("risky", {"what": SECRET})])
    async with open_host() as host:
        state = await approved(await run(host, guarded, "go"), guarded, fresh)
        await DELETIONS[deletion](host)
        if then == "another pause":
            service.script([function_call("risky")])
        if then != "nothing":
            await run(host, guarded, "go" if then == "the same question" else "other")
        before = await host.session("s").transcript(), await host.sessions()
        with pytest.raises(SessionCleared):
            await run(host, guarded, state)
        assert (await host.session("s").transcript(), await host.sessions()) == before


@every_way
@pytest.mark.parametrize(
    "case", ["no input", "many later runs", "a handoff", "a filtered handoff", "once cleared"]
)
@NEEDS_0_30
async def test_a_held_back_call_is_stored_in_its_own_session(
    open_host, service, guarded, run, case
):
    first, input, config = guarded, "go", RunConfig(nest_handoff_history=True)
    async with open_host() as host:
        session = host.session("s")
        if case == "once cleared":
            await session.add_items(chat(1))
            await session.clear_session()
        if case in ("no input", "once cleared"):
            await session.add_items([user("go")])
            input = []
        if "handoff" in case:
            brief = handoff(guarded, input_filter=only_a_brief)
            first = guarded.clone(name="first", handoffs=[brief if "filtered" in case else guarded])
            service.script([function_call("transfer_to_main")])
        service.script([function_call("risky", {"what": "mine"})])
        state = await approved(await run(host, first, input, run_config=config), first, fresh=True)
        for n in range(9 * (case == "many later runs")):
            service.script([function_call("risky")])
            await run(host, guarded.clone(output_guardrails=[]), f"q{n}")
        await run(host, first, state, run_config=config)
        assert texts(await session.transcript())[-3:-1] == ['{"what":"mine"}', "acted"]


@every_way
@fresh_or_not
@pytest.mark.parametrize("held_back", [False, pytest.param(True, marks=NEEDS_0_30)])
@pytest.mark.parametrize("landed", [False, True])
async def test_an_approved_call_is_stored_after_a_fault_and_a_compaction(
    open_host, sqlite_path, service, agent, guarded, acts, run, fresh, held_back, landed
):
    agent, store = guarded if held_back else agent, Watched(sqlite_path)

    def fail(writes):
        if landed:
            store.real.commit(writes)
            raise RuntimeError("the answer was lost")
        raise StoreError("the disk is full")

    service.script([function_call("risky")])
    async with open_host(store) as host:
        session = host.session("s")
        await session.add_items(chat(3))
        state = await approved(await run(host, agent, "go"), agent, fresh)
        store.faults = [fail]
        with pytest.raises(StoreUnavailable if landed else StoreError):
            await run(host, agent, state)
        assert (await session.compact()).covers >= 6
        if fresh:
            state = await RunState.from_string(agent, state.to_string())
        await run(host, agent, state)
        stored = kinds(await session.transcript())
    assert (stored.count("function_call"), stored.count("function_call_output")) == (1, 1)
    assert len(acts) == 1


@ways(*BARE)
async def test_a_limited_run_on_a_used_context_still_gets_the_window(
    open_host, service, agent, run
):
    context, settings = RunContextWrapper(None), SessionSettings(limit=50)
    async with open_host() as host:
        await host.session("s").add_items([*chat(2), call("c"), output("c")])
        await run(host, agent, "first", context=context, settings=settings)
        await host.session("s").compact()
        await run(host, agent, "second", context=context, settings=settings)
    assert "compaction" in kinds(service.requests("create")[-1]["input"])


@every_way
@pytest.mark.parametrize("case", ["in a fork", "tried again", "after many other pauses"])
async def test_a_deletion_from_before_a_run_does_not_stop_its_resume(
    open_host, service, agent, run, case
):
    service.script([function_call("risky")])
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(HISTORY)
        await session.erase(3)
        await session.compact()
        state = await approved(await run(host, agent, "go"), agent, fresh=False)
        saved = state.to_string()
        if case == "in a fork":
            session = await session.fork("fork")
        elif case == "tried again":
            service.fail("create", Fault.SERVER_ERROR)
            with pytest.raises(openai.InternalServerError):
                await run(host, agent, state)
        else:
            for n in range(8):
                service.script([function_call("risky")])
                await run(host, agent, f"q{n}")
        service.script([message("done")])
        state = await RunState.from_string(agent, saved)
        assert await outcome_of(run(host, agent, state, session_id=session.session_id)) == "done"


@every_way
async def test_erasing_what_a_read_limit_left_out_does_not_stop_a_run(
    open_host, service, agent, run
):
    @function_tool
    async def forget() -> str:
        await host.session("s").erase(3)
        return "gone"

    service.script([function_call("forget")], [message("done")])
    async with open_host() as host:
        await host.session("s").add_items(HISTORY)
        running = run(host, agent.clone(tools=[forget]), "go", settings=SessionSettings(limit=2))
        assert await outcome_of(running) == "done"


@pytest.mark.parametrize("deletion", ["erase", "delete"])
async def test_a_users_session_that_awaits_ours_in_another_task(
    open_host, service, agent, deletion
):
    class InTasks(AgentSession):
        async def get_items(self, limit=None, *, wrapper=None):
            return await asyncio.create_task(super().get_items(limit, wrapper=wrapper))

        async def add_items(self, items, *, wrapper=None):
            return await asyncio.create_task(super().add_items(items, wrapper=wrapper))

    service.script([function_call("risky")])
    async with open_host() as host:
        await host.session("s").add_items(HISTORY)
        session = InTasks("s", host)
        state = await approved(await Runner.run(agent, "go", session=session), agent, fresh=True)
        await DELETIONS[deletion](host)
        outcome = await outcome_of(Runner.run(agent, state, session=session))
    assert outcome == {"erase": "HistoryChanged", "delete": "SessionCleared"}[deletion]
    assert service.calls["create"] == 1
