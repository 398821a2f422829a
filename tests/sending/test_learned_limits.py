"""A limit belongs to one account's model, and is kept only once an answer has proved it."""

import json
import re
from contextlib import asynccontextmanager, suppress

import httpx2
import openai
import pydantic_ai
import pytest
from agents import Agent, ModelSettings, OpenAIResponsesModel
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from coordinator import SummaryCompactor
from coordinator.langchain import CompactionMiddleware
from coordinator.pydantic_ai import BackgroundCompaction
from coordinator.testing import Fault, function_call, texts
from tests.support import assistant, chat, output, user
from tests.support.frameworks import sent
from tests.support.sdk import BARE, MANAGED, runner

pytestmark = pytest.mark.anyio

HISTORY = chat(40, padding=1_000)
CONTEXT = (400, "This model's maximum context length is 6000 tokens. You sent 10500 tokens.")
RATE = (413, "Request too large for m on tokens per minute (TPM): Limit 6000, Requested 10500")
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64," + "UPLOAD" * 50_000}
FILE = {"type": "input_file", "file_id": "file-UPLOAD"}
UPLOADS = {
    "a picture, 413": (PICTURE, (413, "too large")),
    "a file, with counts": (FILE, (400, "prompt is too long: 900000 tokens > 200000 maximum")),
    "a file, without": (FILE, (400, "Your input exceeds the context window of this model.")),
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def refused():
    return []


@pytest.fixture
def refusing(service, refused):
    """Makes a client whose server refuses the turns for which `rule(body)` is true."""
    inner = service.client()._client

    def refusing(rule, refusal, **options):
        async def handle(request):
            if request.url.path.endswith("/compact") or not rule(request.content):
                return await inner.send(request)
            refused.append(json.loads(request.content))
            return httpx2.Response(refusal[0], json={"error": {"message": refusal[1]}})

        http = httpx2.AsyncClient(transport=httpx2.MockTransport(handle), trust_env=False)
        return service.client(http_client=http, **options)

    return refusing


def too_long(body):
    return len(body) > 24_000


def has_upload(body):
    return b"UPLOAD" in body


async def take_turn(way, host, session_id, client, input):
    session = host.session(session_id)
    if way == "respond":
        return await session.respond(client, input, model="m")
    if way == "own request":
        async with session.turn(input) as turn:
            request = turn.input
            return await turn.record(
                await client.responses.create(model="m", input=request), sent=request
            )
    agent = Agent(name="a", model=OpenAIResponsesModel("m", client))
    return await runner(way)(host, agent, input, session_id=session_id)


async def converse(way, host, session_id, client):
    """One turn on `HISTORY`."""
    if way == "langchain":
        model = ChatOpenAI(
            model="m", api_key="-", root_async_client=client, async_client=client.chat.completions
        )
        agent = create_agent(model, middleware=[CompactionMiddleware(host)])
        config = {"configurable": {"thread_id": session_id}}
        return await agent.ainvoke({"messages": [*HISTORY, user("q")]}, config)
    if way == "pydantic-ai":
        model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
        history = [
            pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart(item["content"])])
            if item["role"] == "user"
            else pydantic_ai.ModelResponse([pydantic_ai.TextPart(item["content"])])
            for item in HISTORY
        ]
        agent = pydantic_ai.Agent(model, capabilities=[BackgroundCompaction(host)])
        return await agent.run("q", message_history=history, conversation_id=session_id)
    await host.session(session_id).add_items(HISTORY)
    return await take_turn(way, host, session_id, client, "q")


@pytest.mark.parametrize("way", ["respond", "run", "langchain", "pydantic-ai"])
@pytest.mark.parametrize(
    ("other", "refusal"),
    [
        ({"api_key": "other"}, RATE),
        ({"base_url": "http://other.invalid/v1"}, CONTEXT),
        ({"default_headers": {"x-gateway-key": "other"}}, CONTEXT),
        ({"default_query": {"api-key": "other"}}, CONTEXT),
    ],
)
async def test_a_limit_serves_its_own_account_and_no_other(
    open_host, service, client, refusing, refused, monkeypatch, way, other, refusal
):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    small = refusing(too_long, refusal, **other)
    async with open_host(compactor=SummaryCompactor(client, "s")) as host:
        for name in ("small 1", "small 2"):
            await converse(way, host, name, small)
            assert (await host.session(name).status()).context_tokens == 6_000
        assert len(refused) == 1
        await converse(way, host, "large", client)
        assert (await host.session("large").status()).context_tokens is None
    assert texts(sent(service)) == [*texts(HISTORY), "q"]


@pytest.mark.parametrize("way", ["respond", "run", "own request"])
async def test_an_account_that_only_the_request_names_keeps_its_limit_to_itself(
    open_host, service, client, refusing, way
):
    small, tenant = refusing(too_long, CONTEXT), {"extra_headers": {"x-api-key": "small"}}
    async with open_host(compactor=lambda id: None) as host:
        session = host.session("small")
        await session.respond(client, "first", model="m")
        await session.add_items(HISTORY)
        if way == "respond":
            await session.respond(small, "q", model="m", **tenant)
        elif way == "run":
            model, settings = OpenAIResponsesModel("m", small), ModelSettings(**tenant)
            agent = Agent(name="a", model=model, model_settings=settings)
            await runner(way)(host, agent, "q", session_id="small")
        else:
            with pytest.raises(openai.BadRequestError):
                await take_turn(way, host, "small", small, "q")
            await take_turn(way, host, "small", small, "q")
        assert (await session.status()).context_tokens == 6_000
        await converse("respond", host, "large", client)
    assert texts(sent(service)) == [*texts(HISTORY), "q"]


@pytest.mark.parametrize("way", [*MANAGED, *BARE])
async def test_a_run_that_dies_of_something_else_loses_no_upload(open_host, service, client, way):
    service.fail("create", Fault.SERVER_ERROR)
    async with open_host() as host:
        with pytest.raises(openai.InternalServerError):
            await take_turn(way, host, "s", client, [user([FILE])])
        for _ in range(2):
            await take_turn(way, host, "s", client, "Try again.")
            assert user([FILE]) in sent(service)


async def test_a_session_that_moves_to_another_account_leaves_its_limit(
    open_host, service, client, refusing
):
    async with open_host() as host:
        await converse("respond", host, "s", refusing(too_long, CONTEXT, api_key="small"))
        await host.session("s").undo_compaction()
        await take_turn("respond", host, "s", client, "again")
    assert texts(sent(service))[:80] == texts(HISTORY)


async def test_a_client_whose_account_is_unknown_shares_nothing(open_host, service, refusing):
    def small(body):
        return too_long(body) and not service.calls["create"]

    async with open_host() as host:
        client = refusing(small, CONTEXT)
        client.api_key = None
        client._custom_headers = {"Authorization": "Bearer from a proxy"}
        await converse("respond", host, "first", client)
        assert (await host.session("first").status()).context_tokens == 6_000
        await converse("respond", host, "second", client)
    assert texts(sent(service)) == [*texts(HISTORY), "q"]


@asynccontextmanager
async def changing_nothing(open_host, service, context_tokens):
    async with open_host(context_tokens=context_tokens) as host:
        await host.session("s").add_items(HISTORY)
        yield host
        await host.idle()
        status = await host.session("s").status()
    assert (status.context_tokens, service.calls["compact"]) == (context_tokens, 0)
    assert texts(sent(service))[:80] == texts(HISTORY)


@pytest.mark.parametrize("way", ["respond", "own request", *MANAGED, *BARE])
@pytest.mark.parametrize("upload", UPLOADS)
@pytest.mark.parametrize("context_tokens", [None, 200_000])
async def test_a_refused_upload_fails_its_own_turn_and_changes_nothing_else(
    open_host, service, refusing, way, upload, context_tokens
):
    part, refusal = UPLOADS[upload]
    client = refusing(has_upload, refusal)
    async with changing_nothing(open_host, service, context_tokens) as host:
        # In the bare form we see no error, and one death may have had any cause.
        for input in [[user([part])], "again"][: 1 + (way in BARE)]:
            with pytest.raises(openai.APIStatusError):
                await take_turn(way, host, "s", client, input)
        for n in range(3):
            await take_turn(way, host, "s", client, f"next {n}")


@pytest.mark.parametrize("way", ["respond", "own request", *MANAGED])
async def test_a_paste_that_is_too_long_by_itself_teaches_nothing(
    open_host, service, refusing, way
):
    client = refusing(lambda body: len(body) > 100_000, (413, "too large"))
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(HISTORY)
        with pytest.raises(openai.APIStatusError):
            await take_turn(way, host, "s", client, "word " * 30_000)
        await host.idle()
        status = await session.status()
    assert (status.context_tokens, service.calls["compact"]) == (None, 0)


@pytest.mark.parametrize("upload", UPLOADS)
async def test_a_tools_refused_upload_gives_way_to_a_notice(open_host, service, refusing, upload):
    part, refusal = UPLOADS[upload]
    client = refusing(has_upload, refusal)
    service.script([function_call("fetch", call_id="c")])
    async with changing_nothing(open_host, service, None) as host:
        async with host.session("s").turn("go") as turn:
            await turn.respond(client, model="m")
            await turn.add_items([output("c", [{"type": "input_text", "text": "here"}, part])])
            await turn.respond(client, model="m")
        assert re.match(r"here\n\[(image|file) omitted", texts(sent(service))[-1])


async def test_a_file_that_fits_with_less_history_is_sent_whole(open_host, service, refusing):
    client = refusing(
        lambda body: has_upload(body) and too_long(body), UPLOADS["a file, without"][1]
    )
    async with changing_nothing(open_host, service, None) as host:
        await take_turn("respond", host, "s", client, [user([FILE]), user("What does it say?")])
        assert user([FILE]) in sent(service)
        await take_turn("respond", host, "s", client, "next")


async def test_a_file_that_the_service_has_taken_is_not_blamed(open_host, service, refusing):
    client = refusing(too_long, UPLOADS["a file, without"][1])
    async with open_host(compactor=lambda id: None) as host:
        await host.session("s").add_items([*HISTORY, user([FILE]), assistant("I have read it.")])
        await take_turn("respond", host, "s", client, "What does it say?")
        assert (await host.session("s").status()).context_tokens
    assert user([FILE]) in sent(service)


async def test_a_limit_is_not_kept_until_a_smaller_request_is_answered(
    open_host, service, refusing, refused
):
    down = refusing(lambda body: True, CONTEXT)
    async with open_host() as host:
        with pytest.raises(openai.BadRequestError):
            await converse("respond", host, "s", down)
        assert len(refused) > 1 and (await host.session("s").status()).context_tokens is None
        await converse("respond", host, "other", service.client())
    assert texts(sent(service)) == [*texts(HISTORY), "q"]


@pytest.mark.parametrize(("inputs", "outcomes"), [("aab", "x.."), ("abc", "xx.")])
async def test_a_callers_own_requests_get_going_without_a_compactor(
    open_host, service, refusing, inputs, outcomes
):
    client, seen = refusing(too_long, CONTEXT), ""
    async with open_host(compactor=lambda id: None) as host:
        await host.session("s").add_items(HISTORY)
        for input in inputs:
            seen += "x"
            with suppress(openai.BadRequestError):
                await take_turn("own request", host, "s", client, input)
                seen = seen[:-1] + "."
            limit = (await host.session("s").status()).context_tokens
            assert limit == (6_000 if "." in seen else None)
    assert seen == outcomes
