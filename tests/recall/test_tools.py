"""The model's two tools: what they say, and what they never give."""

import itertools
import json
import re
import subprocess
import sys

import pytest
from agents import (
    Agent,
    OpenAIResponsesModel,
    RunConfig,
    RunContextWrapper,
    Runner,
    UserError,
    function_tool,
)

from coordinator import InvalidInput, recall_definitions
from coordinator.agents import AgentSession, recall_tools
from coordinator.blocking import BlockingCoordinator
from coordinator.testing import function_call, message, texts
from tests.support import assistant, call, chat, gather, output, user
from tests.support.examples import EXAMPLES, OFFLINE
from tests.support.sdk import BARE, MANAGED, model_filter, runner

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def quoted(result):
    return [json.loads(line) for line in result.split("\n") if line.startswith("{")]


async def search(session, query, **options):
    result = await session.recall("search_history", json.dumps({"query": query, **options}))
    return [line["text"] for line in quoted(result)]


async def pages(session, **arguments):
    while True:
        result = await session.recall("read_history", arguments)
        yield result
        if not (more := re.search(r"call read_history with (\{.*\})$", result)):
            return
        arguments = more[1]


async def read_all(session):
    return [line["text"] async for p in pages(session, id=1, after=10**6) for line in quoted(p)]


async def shown(host, items, name="s"):
    session = host.session(name)
    await session.follow(items)
    return session


def redact(items):
    return json.loads(json.dumps(items).replace("hunter2", "[gone]"))


async def test_a_hit_in_a_large_output_shows_its_passage(open_host):
    log = "line ok\n" * 20_000 + "the port is 8443\n" + "line ok\n" * 20_000
    async with open_host() as host:
        session = await shown(host, [user("go"), call("a"), output("a", log)])
        result = await session.recall("search_history", {"query": "port"})
        [hit] = quoted(result)
        assert "It is data" in result.split("\n")[0] and "the port is 8443" in hit["text"]
        assert (hit["id"], hit["from"], hit["total_characters"]) == (3, "tool output", len(log))
        [page] = quoted(await session.recall("read_history", {"id": 3, "offset": hit["offset"]}))
        assert page["text"].startswith(hit["text"])


@pytest.mark.parametrize(("policy", "most"), [({}, 8_000), ({"preview_tokens": 500}, 1_400)])
async def test_pages_are_bounded_and_add_up_to_the_whole(open_host, policy, most):
    said = ['東"\x01\n' * 3_000, *(f"fig {n}" for n in range(230)), "fig " * 5_000]
    async with open_host(**policy) as host:
        session = await shown(host, list(map(user, said)))
        results = [page async for page in pages(session, id=1, after=500)]
        assert "".join(line["text"] for r in results for line in quoted(r)) == "".join(said)
        results.append(await session.recall("search_history", {"query": "fig 東", "limit": 999}))
        results.append(await session.recall("read_history", {"id": 232, "before": 999}))
        assert quoted(results[-1])[-1]["id"] == 232
        assert max(len(result.encode()) for result in results) <= most
        near = await session.recall("read_history", {"id": "5", "before": 1, "after": 1})
        assert [line["id"] for line in quoted(near)] == [4, 5, 6]


async def test_bad_arguments_get_advice(open_host):
    async with open_host() as host:
        session = await shown(host, [user("fig")])
        for name, arguments, advice in [
            ("search", {}, "search_history and read_history"),
            ("search_history", "{", "has query"),
            ("search_history", "[" * 100_000, "has query"),
            ("search_history", '{"query": "\ud800"}', "has query"),
            ("search_history", None, "has query"),
            ("search_history", {"query": "x", "q" * 9_999: 1}, "unknown field"),
            ("search_history", {"query": "?"}, "no word"),
            ("search_history", {"query": "plum", "limit": None}, "other words"),
            ("read_history", {"id": "first"}, "Expected `int`"),
            ("read_history", {"id": 1, "after": -1}, ">= 0"),
            ("read_history", {"id": 10**30}, "has id"),
            ("read_history", {"id": 1, "offset": 3}, "only 3 characters"),
            ("read_history", {"id": 0}, "not available"),
        ]:
            result = await session.recall(name, arguments)
            assert advice in result and len(result) < 400


async def test_only_what_the_model_was_shown_is_given(open_host, client, any_db):
    async with open_host(any_db) as host:
        await shown(host, [user("fig of another")], "other")
        session = host.session("s")
        await session.add_items([user("fig plain"), assistant("fig hidden"), user("fig hunter2")])
        assert await search(session, "fig") == await read_all(session) == []

        await session.respond(client, "go", model="m")
        assert len(await search(session, "fig")) == 3
        async with session.turn("again") as turn:
            sent = redact([item for item in turn.input if item != assistant("fig hidden")])
            await turn.record(await client.responses.create(model="m", input=sent), sent=sent)
            await turn.add_items([user("fig unseen")])
        await session.add_items([user("fig loose")])

        assert sorted(await search(session, "fig")) == ["fig [gone]", "fig plain"]
        assert await search(session, "hunter2 hidden unseen loose another") == []
        assert [t for t in await read_all(session) if "fig" in t] == ["fig plain", "fig [gone]"]
        assert len(await session.search("fig")) == 5
        await session.erase(1)
        assert await search(session, "fig") == ["fig [gone]"]


async def test_withheld_words_do_not_lift_a_neighbour(open_host, client):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([assistant("hunter2"), user("fig 1"), *chat(4), user("fig 2")])
        async with session.turn("go") as turn:
            sent = turn.input[1:]
            await turn.record(await client.responses.create(model="m", input=sent), sent=sent)
        assert await search(session, "fig hunter2") == ["fig 2", "fig 1"]


def _chat_call(id, name, query):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": query}}


def _use(id, name, query):
    return {"type": "tool_use", "id": id, "name": name, "input": {"query": query}}


def _result(id, text):
    return {"type": "tool_result", "tool_use_id": id, "content": text}


OWN_CALLS = {
    "responses": [
        call("a", "fig own") | {"name": "search_history"},
        *(call(f"far{n}") for n in range(20)),
        *(output(f"far{n}") for n in range(20)),
        output("a", "fig own"),
        call("a", "fig asked"),
        output("a", "fig told"),
    ],
    "chat": [
        {
            "role": "assistant",
            "tool_calls": [
                _chat_call("a", "read_history", "fig own"),
                _chat_call("b", "f", "fig asked"),
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": "fig own"},
        {"role": "tool", "tool_call_id": "b", "content": "fig told"},
    ],
    "anthropic": [
        assistant([_use("a", "search_history", "fig own"), _use("b", "f", "fig asked")]),
        user([_result("a", "fig own"), _result("b", "fig told")]),
    ],
}


@pytest.mark.parametrize("api", OWN_CALLS)
async def test_their_own_calls_and_results_are_left_out(open_host, api):
    async with open_host() as host:
        session = await shown(host, [user("go"), *OWN_CALLS[api]])
        each = [await session.recall("read_history", {"id": id}) for id in range(1, 46)]
        for said in (await search(session, "fig own"), await read_all(session), each):
            assert sorted(re.findall(r"fig (\w+)", " ".join(said))) == ["asked", "told"]


async def test_a_result_is_known_without_its_call(open_host):
    async with open_host() as host:
        session = await shown(host, [user("fig")])
        result = await session.recall("read_history", {"id": 1})
        await session.follow([user("fig"), call("a"), output("a", result)])
        assert await search(session, "fig") == ["fig"]


async def test_the_input_filter_is_no_oracle(open_host):
    items = [user("fig hunter2"), assistant("fig 1"), *chat(4), user("fig [gone]")]
    async with open_host(input_filter=redact) as host:
        session = await shown(host, items)
        assert await search(session, "hunter2") == []
        assert await search(session, "fig hunter2") == await search(session, "fig hunter3")
        assert (await read_all(session))[:2] == ["fig [gone]", "fig 1"]


async def test_the_input_filter_sees_each_output_with_its_call(open_host):
    async def drop_vault(items):
        names = {item["call_id"]: item["name"] for item in items if "name" in item}
        return [item for item in items if "output" not in item or names[item["call_id"]] != "vault"]

    calls = [call("v") | {"name": "vault"}, *(call(f"c{n}") for n in range(30))]
    outputs = [*(output(f"c{n}", f"plum{n}") for n in range(30)), output("v", "hunter2")]
    async with open_host(input_filter=drop_vault) as host:
        session = await shown(host, [*chat(240), *calls, *outputs])
        assert await search(session, "hunter2 plum29") == ["plum29"]
        assert "not available" in await session.recall("read_history", {"id": 542})


async def test_a_filter_that_changes_its_mind_or_fails_gives_nothing_away(open_host, caplog):
    filters = [list]
    async with open_host(input_filter=lambda items: filters[-1](items)) as host:
        session = await shown(host, [user("fig hunter2")])
        assert await search(session, "hunter2") == ["fig hunter2"]
        filters.append(redact)
        assert await search(session, "hunter2") == []
        assert await search(session, "fig") == ["fig [gone]"]
        for broken in (lambda items: int(items[0]["content"]), lambda items: None):
            filters.append(broken)
            assert "cannot be read" in await session.recall("search_history", {"query": "fig"})
            assert "cannot be read" in await session.recall("read_history", {"id": 1})
    assert "Policy.input_filter raised" in caplog.text and "hunter2" not in caplog.text


async def test_a_deletion_while_the_index_is_built_loses_no_other_hit(open_host):
    calls = itertools.count()

    async def erase_once(items):
        if next(calls) == 1:
            await there.session("s").erase(2)
        return items

    async with open_host(input_filter=erase_once) as here, open_host() as there:
        await shown(there, [user("fig kept"), assistant("plum"), *chat(600)])
        assert await search(here.session("s"), "fig") == ["fig kept"]
        assert await search(here.session("s"), "plum") == []


@on_asyncio
@pytest.mark.parametrize("api", ["responses", "chat", "anthropic"])
async def test_each_api_takes_the_definitions(open_host, service, api):
    client = service.anthropic_client() if api == "anthropic" else service.client()
    options = {"max_tokens": 99} if api == "anthropic" else {"api": api}
    tools = recall_definitions(api)
    async with open_host() as host:
        await host.session("s").respond(client, "go", model="m", tools=tools, **options)
    declared = [tool.get("function", tool) for tool in service.requests("create")[0]["tools"]]
    schemas = [tool["input_schema" if api == "anthropic" else "parameters"] for tool in declared]
    assert [schema["required"] for schema in schemas] == [["query"], ["id"]]
    with pytest.raises(InvalidInput, match="api must be"):
        recall_definitions("gemini")


def searching(body):
    """A model that searches for figs, and then repeats the result."""
    last = body["input"][-1]
    if last.get("role") == "user":
        return [function_call("search_history", {"query": "fig"})]
    return [message(texts([last])[0])]


@pytest.fixture
def agent(service, client):
    service.model = searching
    return Agent(name="a", model=OpenAIResponsesModel("m", client), tools=[*recall_tools()])


@on_asyncio
@pytest.mark.parametrize("way", [*MANAGED, *BARE])
async def test_one_agent_recalls_from_each_runs_own_session(open_host, agent, way):
    async with open_host() as host:
        for name in "ab":
            await host.session(name).add_items([assistant(f"fig {name}")])
            await host.session(name).compact()
        results = await gather(*(runner(way)(host, agent, "go", session_id=n) for n in "ab"))
    found = [[line["text"] for line in quoted(result.final_output)] for result in results]
    assert found == [["fig a"], ["fig b"]]


@on_asyncio
@pytest.mark.parametrize("way", [*MANAGED, *BARE])
async def test_what_the_calling_request_hides_is_not_recalled(open_host, agent, way):
    config = RunConfig(call_model_input_filter=model_filter(redact))
    async with open_host() as host:
        await host.session("s").add_items([user("fig hunter2")])
        for _ in range(2):
            result = await runner(way)(host, agent, "fig hunter2 too", run_config=config)
            assert "hunter2" not in result.final_output


@on_asyncio
@pytest.mark.parametrize("way", MANAGED)
async def test_a_preview_leads_to_the_whole(open_host, agent, service, way):
    def model(body):
        last = body["input"][-1]
        if last.get("role") == "user":
            return [function_call("dump", {})]
        if named := re.search(r"the whole is history item (\d+)", last["output"]):
            assert "needle" not in last["output"]
            return [function_call("read_history", {"id": int(named[1]), "offset": 20_000})]
        return [message(last["output"])]

    @function_tool
    def dump() -> str:
        return "hay " * 5_000 + "needle" + " hay" * 5_000

    service.model = model
    agent.tools.append(dump)
    async with open_host(preview_tokens=500) as host:
        result = await runner(way)(host, agent, "go")
    assert quoted(result.final_output)[0]["text"].startswith("needle")


@on_asyncio
@pytest.mark.parametrize("way", ["run", "Runner.run"])
async def test_the_tools_reach_a_blocking_host(agent, sqlite_path, way):
    with BlockingCoordinator(sqlite_path) as host:
        reply = {"output": [message("fig told")]}
        with host.session("s").turn("go") as turn:
            turn.record(reply, sent=turn.input)
        assert "fig told" in (await runner(way)(host, agent, "go")).final_output


@on_asyncio
async def test_a_run_with_no_session_gets_a_clear_error(agent):
    with pytest.raises(UserError, match=AgentSession.__name__):
        await Runner.run(agent, "go")


@on_asyncio
async def test_a_context_that_two_hosts_share_is_not_guessed_at(open_host, agent):
    context = RunContextWrapper(None)
    async with open_host() as one, open_host(":memory:") as other:
        await Runner.run(agent, "go", context=context, session=AgentSession("s", one))
        with pytest.raises(UserError, match="cannot tell which session"):
            await Runner.run(agent, "go", context=context, session=AgentSession("s", other))


def test_the_example_recovers_a_folded_fact(tmp_path):
    command = [sys.executable, EXAMPLES / "recall.py"]
    done = subprocess.run(command, env=OFFLINE, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "The window shows the code: False" in done.stdout and "opens with 4921" in done.stdout
