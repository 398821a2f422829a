"""`Policy(keep_latest=...)`, and what the frameworks keep without being asked."""

import json

import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import TodoListMiddleware
from langchain_core.tools import tool
from pydantic_ai.capabilities import Capability

from coordinator import InvalidInput, Policy
from coordinator.langchain import CompactionMiddleware
from coordinator.pydantic_ai import BackgroundCompaction
from coordinator.testing import SimulatedService, folded_texts, function_call, message
from tests.support import assistant, call, chat, output, user
from tests.support.frameworks import sent
from tests.support.ways import history_of, reads, talking, through

pytestmark = pytest.mark.anyio


def planned(name, text):
    """A whole turn in which the tool `plan` is called."""
    made = call(name, json.dumps({"steps": f"{name} steps"})) | {"name": "plan"}
    return [user("Plan it."), made, output(name, text), assistant("Planned.")]


def shown(service, at=-1):
    return json.dumps(sent(service, at))


@through(
    "respond/chat", "turn/anthropic", "run/responses", "langchain/anthropic", "pydantic_ai/chat"
)
async def test_the_latest_call_is_carried_until_another_supersedes_it(route):
    service = SimulatedService(alternating_roles=True)
    async with talking(route, service, summarises=True, keep_latest=["read"]) as talk:
        talk.page = lambda number: f"<page {number}>"
        service.script(*reads(1, 2))
        for question in ("q0", "q1", "q2", "q3"):
            await talk.say(question)
            await talk.session.compact()
        assert "<page 2>" in shown(service) and "<page 1>" not in shown(service)
        assert "<page 2>" in json.dumps(service.requests("chat")[0])

        service.script(*reads(3))
        await talk.say("q4")
        await talk.session.compact()
        await talk.say("q5")
        assert "<page 3>" in shown(service) and "<page 2>" not in shown(service)
        assert (await talk.session.status()).lowered is None
    assert len(service.requests("create")) == 9


async def test_a_call_past_the_cut_supersedes_too(open_host, service, client):
    async with open_host(keep_latest=("plan",), trigger_items=1) as host:
        session = host.session("s")
        await session.add_items(planned("old", "the old plan"))
        service.script([function_call("plan", {})], [message("Done.")])
        async with session.turn("Again.") as turn:
            [made] = (await turn.respond(client, model="m")).output
            await host.idle()
            await session.undo_compaction()
            await turn.add_items([output(made.call_id, "the new plan")])
            await turn.respond(client, model="m")
        await host.idle()
        window = await session.get_items()
    assert "the old plan" in folded_texts(window) and output("old", "the old plan") not in window


async def test_it_is_kept_as_filtered_and_goes_when_erased(open_host):
    def redact(items):
        return json.loads(json.dumps(items).replace("secret", "[redacted]"))

    async with open_host(keep_latest=("plan",), input_filter=redact) as host:
        session = host.session("s")
        await session.add_items([*planned("a", "a secret plan"), *chat(1)])
        for _ in range(2):
            await session.compact()
            assert (await session.get_items())[-1] == output("a", "a [redacted] plan")
            await session.add_items(chat(1))
        await session.erase(3)
        await session.compact()
        window = await session.get_items()
    assert "] plan" not in json.dumps([window, folded_texts(window)])


async def test_it_is_kept_as_the_model_was_shown_it(open_host, client):
    async with open_host(keep_latest=("plan",)) as host:
        session = host.session("s")
        await session.add_items(planned("a", "a secret plan"))
        async with session.turn("q") as turn:
            input = json.loads(json.dumps(turn.input).replace("secret", "good"))
            await turn.record(await client.responses.create(model="m", input=input), sent=input)
        await session.compact()
        assert (await session.get_items())[-1] == output("a", "a good plan")


async def test_a_call_that_would_leave_no_room_is_only_summarised(open_host):
    async with open_host(keep_latest=("plan",), context_tokens=1_000) as host:
        session = host.session("s")
        await session.add_items(planned("a", "step " * 400))
        assert (await session.compact()).tokens_after < 450


@pytest.mark.parametrize("words", [100, 3_000])
async def test_it_stays_whole_though_the_compactor_gets_it_clamped(open_host, service, words):
    service.compact_context_tokens = 2_000
    async with open_host(keep_latest=("plan",), kept_tokens=0) as host:
        session, plan = host.session("s"), "step " * words
        await session.add_items(planned("a", plan))
        for name in "bc":
            large = [user("q"), call(name), output(name, "word " * 4_000), assistant("a")]
            await session.add_items([*large, *chat(1)])
            await session.compact()
            assert (await session.get_items())[-1] == output("a", plan)


async def test_another_calls_large_output_does_not_come_along(open_host):
    def tool_call(name):
        return {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}

    def result(name, text):
        return {"role": "tool", "tool_call_id": name, "content": text}

    both = {"role": "assistant", "tool_calls": [tool_call("plan"), tool_call("read")]}
    async with talking(
        "respond/chat", SimulatedService(), summarises=True, keep_latest=["plan"]
    ) as talk:
        plan, page = result("plan", "step " * 600), result("read", "word " * 9_000)
        await talk.seed([user("q"), both, plan, page, assistant("a")])
        await talk.session.compact()
        window = await talk.session.get_items()
    assert window[-3:-1] == [both, plan] and len(window[-1]["content"]) < 2_500


@through("respond/chat", "respond/anthropic", "respond/responses")
@pytest.mark.parametrize(("words", "stays"), [(900, True), (3_000, False)])
async def test_shortening_gives_it_up_last(route, words, stays):
    service = SimulatedService(context_tokens=2_000, alternating_roles=True)
    options = {"context_tokens": 2_000, "preview_tokens": 200, "keep_latest": ["plan"]}
    async with talking(route, service, **options) as talk:
        await talk.seed([*chat(2), *planned("a", plan := "step " * words), *chat(30, padding=400)])
        await talk.say("now")
        assert (await talk.session.status()).shortened
    # On Responses, only the lowest level makes the roles alternate around a tool round.
    assert len(service.requests("create")) == 1 or route == "respond/responses"
    assert (plan in shown(service)) == stays and "a29" in shown(service)


async def test_it_is_not_cleared(open_host, service, client):
    async with open_host(keep_latest=("plan",), trigger_tokens=8_000, clear=True) as host:
        session = host.session("s")
        old, new = "old " * 3_000, "new " * 1_000
        await session.add_items([*planned("a", old), *planned("b", new), *chat(8, padding=1_000)])
        for question in ("q", "again"):
            await session.respond(client, question, model="m")
    assert new in shown(service) and old not in shown(service)


@pytest.mark.parametrize("names", ["plan", None, [1], [""]])
def test_the_names_are_checked(names):
    with pytest.raises(InvalidInput, match="keep_latest"):
        Policy(keep_latest=names)


@through("langchain/chat")
async def test_langchains_todo_list_stays(route, service):
    todos = [{"content": "Paint the fence twice", "status": "in_progress"}]
    service.script([function_call("write_todos", {"todos": todos})], *reads(*range(23)))
    async with talking(route, service, summarises=True, trigger_tokens=4_000) as talk:

        @tool
        async def read(page: int) -> str:
            """Read a page."""
            await talk.host.idle()
            return "word " * 300

        middleware = [TodoListMiddleware(), CompactionMiddleware(talk.host)]
        agent = create_agent(talk.chat_model(), [read], middleware=middleware)
        config = {"configurable": {"thread_id": "s"}, "recursion_limit": 200}
        await agent.ainvoke({"messages": [user("Do the chores.")]}, config)
        assert (await talk.session.status()).checkpoints > 1
    requests = [history_of(body) for body in service.requests("create")[1:]]
    assert len(requests) == 24
    for history in requests:
        calls = [call["function"] for item in history for call in item.get("tool_calls", ())]
        lists = [json.loads(call["arguments"]) for call in calls if call["name"] == "write_todos"]
        assert lists == [{"todos": todos}]


async def converse(talk, agent, history=()):
    """Three turns, with a summary after each."""
    for question in ("q0", "q1", "q2"):
        result = await agent.run(question, message_history=history, conversation_id="s")
        history = result.all_messages()
        await talk.session.compact()


def agent_with_capabilities(talk):
    def capability(name):
        tool = pydantic_ai.Tool(lambda: "done", name=f"{name}_tool")
        return Capability(id=name, description=name, tools=[tool], defer_loading=True)

    capabilities = [*map(capability, ("one", "two", "three")), BackgroundCompaction(talk.host)]
    model, settings = talk.pydantic_model(), {"max_tokens": 100}
    return pydantic_ai.Agent(model, capabilities=capabilities, model_settings=settings)


@through("pydantic_ai/chat", "pydantic_ai/responses")
async def test_pydantic_ais_capabilities_stay_loaded(route, service):
    service.script(*([function_call("load_capability", {"id": name})] for name in ("one", "two")))
    async with talking(route, service, summarises=True) as talk:
        await converse(talk, agent_with_capabilities(talk))
    loaded, last = service.requests("create")[2], service.requests("create")[-1]
    assert last["tools"] == loaded["tools"] and "summary" in shown(service)
    assert all(f"'name': '{name}_tool'" in str(last) for name in ("one", "two"))


@through("pydantic_ai/chat")
async def test_a_capability_stays_loaded_in_a_lowered_history(route):
    service = SimulatedService(max_images=0)
    service.script([function_call("load_capability", {"id": "one"})])
    async with talking(route, service, summarises=True) as talk:
        agent = agent_with_capabilities(talk)
        history = (await agent.run("q", conversation_id="s")).all_messages()
        picture = pydantic_ai.ImageUrl("https://example.com/a.png")
        history.append(pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart([picture])]))
        history.append(pydantic_ai.ModelResponse([pydantic_ai.TextPart("Nice.")]))
        await agent.run("again", message_history=history, conversation_id="s")
        assert (await talk.session.status()).lowered is not None
    assert "one_tool" in str(service.requests("create")[-1]["tools"])


@through("pydantic_ai/chat")
async def test_the_harnesss_pins_and_plan_stay(route, service):
    pin = pytest.importorskip("pydantic_ai_harness.compaction").pin
    planning = pytest.importorskip("pydantic_ai_harness.planning").Planning()
    service.script([function_call("write_plan", {"items": [{"content": "Paint the fence"}]})])
    history = [
        pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart("Hello."), pin("<the user's pin>")]),
        pydantic_ai.ModelResponse([pydantic_ai.TextPart("Hello.")]),
        pydantic_ai.ModelRequest([pin("a tool wrote this pin", source="tool")]),
    ]
    async with talking(route, service, summarises=True) as talk:
        capabilities = [planning, BackgroundCompaction(talk.host)]
        await converse(
            talk, pydantic_ai.Agent(talk.pydantic_model(), capabilities=capabilities), history
        )
    assert "summary" in shown(service)
    assert (
        shown(service).count("<the user's pin>") == shown(service).count("a tool wrote this") == 1
    )
    assert any("Paint the fence" in str(item) for item in sent(service) if item["role"] == "tool")


async def test_it_outlasts_the_services_own_summary(open_host, service, client):
    async with open_host(keep_latest=("plan",)) as host:
        session = host.session("s")
        await session.add_items([*planned("a", "the plan"), *chat(4, padding=2_000)])
        compacts = [{"type": "compaction", "compact_threshold": 1_000}]
        await session.respond(client, "q", model="m", context_management=compacts)
        assert (await session.status()).covers > 12
        await session.respond(client, "again", model="m")
    assert output("a", "the plan") in sent(service)
