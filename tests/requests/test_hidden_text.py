"""What a filter hid or a user erased does not come back in a newer window, a cache or recall."""

import json

import pytest
from agents import Agent, ModelSettings, OpenAIResponsesModel, RunConfig, function_tool

from coordinator import has_compaction
from coordinator.testing import folded_texts, function_call, message, texts
from tests.support import assistant, call, chat, output, user
from tests.support.sdk import MANAGED, model_filter, ways

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

SECRET = "SENTINEL"
SERVER_SIDE = [{"type": "compaction", "compact_threshold": 1_000}]


def redact(items):
    return json.loads(json.dumps(items).replace(SECRET, "[redacted]"))


def filtered_by(change):
    return RunConfig(call_model_input_filter=model_filter(change))


def agent_with(client, action, **options):
    """An agent whose one tool, `act`, awaits the action."""

    @function_tool
    async def act() -> str:
        return await action() or "done"

    return Agent(name="main", model=OpenAIResponsesModel("m", client), tools=[act], **options)


def readable(request):
    """All that the model can read in a request, in its summaries too."""
    return str([request["input"], folded_texts(request["input"])])


@on_asyncio
@ways(*MANAGED)
@pytest.mark.parametrize("role", ["developer", "user"])
async def test_a_newer_window_brings_no_original_of_what_another_run_redacted(
    open_host, service, client, run, role
):
    async def talk_meanwhile_and_compact():
        theirs = [{"role": role, "content": f"the key is {SECRET}"}, user("and mine?")]
        async with session.turn(theirs, overlap=True) as turn:
            await turn.record({"output": [message("noted")]}, sent=redact(turn.input))
        await session.compact()
        return "long " * 900  # The run now needs the room that the newer window has.

    service.script([function_call("act")], [message("done")])
    async with open_host(context_tokens=4_000, should_compact=lambda _: False) as host:
        session = host.session("s")
        await session.add_items(chat(4, padding=2_800))
        agent = agent_with(client, talk_meanwhile_and_compact)
        await run(host, agent, "go", run_config=filtered_by(redact))
        assert f"the key is {SECRET}" in texts(await session.transcript())
    first, second = service.requests("create")
    assert not has_compaction(first["input"]) and "noted" in folded_texts(second["input"])
    assert SECRET not in readable(second)


@pytest.mark.parametrize("erased", [1, 3])
async def test_a_turn_drops_its_server_side_summary_of_an_erased_item(
    open_host, service, client, erased
):
    history = chat(3, padding=2_000)
    history[erased - 1] = user(SECRET)
    service.script([function_call("tool", {}, "c")])
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(history)
        async with session.turn("go") as turn:
            reply = await turn.respond(client, model="m", context_management=SERVER_SIDE)
            assert SECRET in folded_texts(reply.output)
            await session.erase(erased)
            await turn.add_items([output("c")])
            await turn.respond(client, model="m")
    last = readable(service.requests("create")[-1])
    assert SECRET not in last and "q2" in last


@on_asyncio
@ways(*MANAGED)
async def test_a_run_drops_its_server_side_summary_of_an_erased_item(
    open_host, service, client, run
):
    async def erase_in_the_second_round():
        if service.calls["create"] == 2:
            await host.session("s").erase(1)

    settings = ModelSettings(extra_body={"context_management": SERVER_SIDE})
    agent = agent_with(client, erase_in_the_second_round, model_settings=settings)
    service.script([function_call("act")], [function_call("act")], [message("done")])
    async with open_host() as host:
        await host.session("s").add_items([user(SECRET), *chat(3, padding=2_000)])
        await run(host, agent, "go")
    _, before, after = service.requests("create")
    assert SECRET in folded_texts(before["input"])
    assert SECRET not in readable(after) and "q2" in readable(after)


@on_asyncio
@ways(*MANAGED)
@pytest.mark.parametrize("place", range(6))
async def test_a_redaction_that_begins_in_mid_run_holds_for_any_earlier_item(
    open_host, service, client, run, place
):
    async def begin_to_redact():
        changes.append(redact)

    changes, history = [list], chat(3)
    history[place]["content"] = f"the key is {SECRET}"
    config = filtered_by(lambda items: changes[-1](items))
    service.script([function_call("act")])
    async with open_host() as host:
        await host.session("s").add_items(history)
        for _ in range(2):
            await run(host, agent_with(client, begin_to_redact), "go", run_config=config)
    said = [texts(request["input"])[place] for request in service.requests("create")]
    assert said == [f"the key is {SECRET}", *["the key is [redacted]"] * 2]


@pytest.mark.parametrize("between", [0, 20, 300, 1_200])
async def test_recall_gives_no_filtered_output_however_far_back_its_call_is(open_host, between):
    def drop_vault(items):
        secret = {item["call_id"] for item in items if item.get("name") == "vault"}
        return [item for item in items if item.get("call_id") not in secret]

    others = [f"c{number}" for number in range(between // 2)]
    history = [
        user("go"),
        call("v") | {"name": "vault"},
        *map(call, others),
        *map(output, others),
        output("v", f"the key is {SECRET}"),
        assistant("the key is safe"),
    ]
    async with open_host(input_filter=drop_vault) as host:
        session = host.session("s")
        await session.follow(history)
        found = await session.recall("search_history", {"query": "key"})
        read = await session.recall("read_history", {"id": len(history) - 1, "after": 1})
    assert "the key is safe" in found
    assert SECRET not in found + read
