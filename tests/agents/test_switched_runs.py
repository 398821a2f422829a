"""Runs go on from the items of other APIs, one of which may be handed over as several."""

import json

import pytest
from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    SessionSettings,
    function_tool,
)

from coordinator import AnthropicCompactor, HistoryChanged
from coordinator.agents import AgentSession
from coordinator.testing import folded_texts, function_call, texts
from tests.support import assistant, chat, user
from tests.support.frameworks import sent
from tests.support.sdk import model_filter, ways

pytestmark = pytest.mark.anyio

SECRET = "SENTINEL"
_CALL = {"id": "call_0", "type": "function", "function": {"name": "look", "arguments": "{}"}}
ROUNDS = {
    "chat": [
        assistant(SECRET) | {"tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "call_0", "content": "found"},
    ],
    "anthropic": [
        assistant(
            [
                {"type": "text", "text": SECRET},
                {"type": "tool_use", "id": "call_0", "name": "look", "input": {}},
            ]
        ),
        user([{"type": "tool_result", "tool_use_id": "call_0", "content": "found"}]),
    ],
}
"""The first item of each, whose id will be 2, becomes a message and a call."""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=ROUNDS)
def api(request):
    return request.param


@pytest.fixture
async def host(open_host, api):
    async with open_host(":memory:") as host:
        await host.session("s").add_items([user("Look."), *ROUNDS[api], assistant("Seen.")])
        yield host


@pytest.fixture
def agent(client, host):
    @function_tool
    def look() -> str:
        return "found again"

    @function_tool
    async def forget() -> str:
        await host.session("s").erase(2)
        return "gone"

    return Agent(name="main", model=OpenAIResponsesModel("m", client), tools=[look, forget])


def known(items):
    return json.dumps([items, folded_texts(items)])


async def respond_on(api, service, session):
    client = service.anthropic_client() if api == "anthropic" else service.client()
    await session.respond(client, "And back.", model="m", api=api, max_tokens=100)


@ways("run", "run_streamed", "Runner.run")
async def test_there_and_back(host, service, agent, api, run):
    session = host.session("s")
    service.script([function_call("look", {}, "call_0")])
    await run(host, agent, "Look again.")
    assert {SECRET, "found", "Seen.", "found again"} <= set(texts(sent(service)))
    await respond_on(api, service, session)
    assert all(text in known(sent(service)) for text in (SECRET, "found again"))
    assert ((await session.status()).withheld, service.rejections) == (0, [])


@ways("run", "run_streamed", "Runner.run")
async def test_anthropics_summary_is_read_by_a_run(open_host, service, client, run):
    compactor = AnthropicCompactor(service.anthropic_client(), "m")
    async with open_host(":memory:", compactor=compactor) as host:
        session = host.session("s")
        await session.add_items([user("Look."), *ROUNDS["anthropic"], *chat(2)])
        await session.compact()
        assert '"compaction"' in json.dumps(await session.get_items())
        await run(host, Agent(name="main", model=OpenAIResponsesModel("m", client)), "Go on.")
        assert SECRET in known(sent(service))
        await respond_on("anthropic", service, session)
        assert SECRET in known(sent(service)) and "Go on." in known(sent(service))
        assert ((await session.status()).withheld, service.rejections) == (0, [])


@ways("run", "Runner.run")
@pytest.mark.parametrize("api", ["chat"])
@pytest.mark.parametrize(
    "conceal",
    [
        lambda items: [item for item in items if SECRET not in json.dumps(item)],
        lambda items: json.loads(json.dumps(items).replace(SECRET, "[redacted]")),
    ],
    ids=["hidden", "redacted"],
)
async def test_a_filter_on_one_piece_holds_for_the_item(host, service, agent, run, conceal):
    config = RunConfig(call_model_input_filter=model_filter(conceal))
    for question in ("One.", "Two.", "Three."):
        await run(host, agent, question, run_config=config)
        await host.session("s").compact()
    assert service.calls["compact"] and service.rejections == []
    for body in (*service.requests("create"), *service.requests("compact")):
        assert SECRET not in known(body["input"])


@ways("run")
async def test_every_piece_of_an_erased_item_goes(host, service, agent, run):
    service.script([function_call("forget")])
    await run(host, agent, "Forget.")
    assert texts(sent(service)) == ["Look.", "Seen.", "Forget.", "{}", "gone"]


@ways("run")
@pytest.mark.parametrize("api", ["chat"])
async def test_a_run_stops_if_a_filter_moved_one_piece_of_an_erased_item(host, service, agent, run):
    def quote(items):
        return [items[0], *items[2:], user(f"You said: {texts(items[1:2])[0]}")]

    service.script([function_call("forget")])
    with pytest.raises(HistoryChanged):
        config = RunConfig(call_model_input_filter=model_filter(quote))
        await run(host, agent, "Forget.", run_config=config)
    assert service.calls["create"] == 1


@ways("run", "Runner.run")
@pytest.mark.parametrize("api", ["anthropic"])
async def test_a_read_limit_lets_no_piece_through(host, service, agent, run):
    await run(host, agent, "Go on.", settings=SessionSettings(limit=2))
    assert texts(sent(service)) == ["Seen.", "Go on."] and service.rejections == []


async def test_a_chat_model_gets_the_originals_behind_openais_summary(host, service, client):
    await host.session("other").add_items(chat(3))
    await host.session("other").compact()
    agent = Agent(name="main", model=OpenAIChatCompletionsModel("m", client))
    await AgentSession("other", host).run(agent, "Go on.")
    await host.idle()
    assert texts(sent(service)) == [*texts(chat(3)), "Go on."]
    assert (service.calls["compact"], service.rejections) == (1, [])
