"""A model's limit is known before any refusal, where its server, framework or a package has it."""

from unittest.mock import AsyncMock

import anyio
import httpx2
import pytest

from coordinator.testing import Fault, SimulatedService
from tests.support import chat
from tests.support.frameworks import sent
from tests.support.ways import FRAMEWORKS, Talk, on, talking, through

pytestmark = pytest.mark.anyio

LONG = chat(12, padding=2_000)


async def limit_after_a_turn(talk):
    await talk.say("Hello.")
    await talk.host.idle()
    return (await talk.session.status()).context_tokens


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("server", "route"),
    [
        *(("anthropic", route) for route in on("anthropic", ("respond", "langchain"))),
        *(("vllm", route) for route in on("chat", ("turn", "run", "pydantic_ai"))),
        *(("llama.cpp", route) for route in ("respond/chat", "run_streamed/responses")),
        ("llama.cpp", "turn/anthropic"),
    ],
)
async def test_the_server_is_asked_once_for_all_sessions(route, service, server):
    service.context_tokens, service.reports_limit = 4_000, server
    async with talking(route, service) as talk:
        assert await limit_after_a_turn(talk) == 4_000
        asked = service.requests("models")
        other = Talk(route, service, talk.host, "other")
        await other.seed(LONG)
        assert await limit_after_a_turn(other) == 4_000
    assert (service.requests("models"), service.rejections) == (asked, [])


@through("respond/chat")
async def test_each_server_speaks_only_for_itself(route, service):
    service.context_tokens, service.reports_limit = 4_000, "vllm"
    large = SimulatedService(1, context_tokens=64_000, reports_limit="llama.cpp")
    async with talking(route, service) as talk:
        assert await limit_after_a_turn(talk) == 4_000
        asked = service.requests("models")
        other = Talk(route, large, talk.host, "other")
        other.client = large.client(base_url="http://large.invalid/v1")
        assert await limit_after_a_turn(other) == 64_000
    assert service.requests("models") == asked


@through("respond/anthropic", "run/chat")
async def test_a_slow_look_up_holds_up_no_turn(route, service):
    service.context_tokens = 4_000
    service.reports_limit = "anthropic" if route.endswith("anthropic") else "vllm"
    gate = service.hold("models")
    async with talking(route, service) as talk:
        with anyio.fail_after(3):
            await talk.say("Hello.")
            await gate.arrived()
            await talk.say("Hello again.")
        gate.release()
        assert await limit_after_a_turn(talk) == 4_000


@through("respond/chat", "respond/anthropic")
@pytest.mark.parametrize("fault", [None, Fault.SERVER_ERROR, Fault.DISCONNECT, Fault.ERROR_TEXT])
async def test_a_look_up_that_fails_costs_nothing_and_is_not_repeated(
    route, service, fault, caplog
):
    if fault:
        service.fail("models", fault, times=100)
    async with talking(route, service) as talk:
        assert await limit_after_a_turn(talk) is None
        asked = service.requests("models")
        await limit_after_a_turn(talk)
    assert asked and service.requests("models") == asked
    assert [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")] == []


@through("respond/chat")
async def test_a_refusal_corrects_what_was_looked_up(route, service):
    service.context_tokens, service.reports_limit = 64_000, "vllm"
    async with talking(route, service) as talk:
        assert await limit_after_a_turn(talk) == 64_000
        service.context_tokens, service.reports_limit = 4_000, None
        await talk.seed(LONG)
        assert [await limit_after_a_turn(talk) for _ in range(2)] == [4_000, 4_000]
    assert len(service.rejections) == 1


@through("respond/chat")
async def test_a_lower_limit_that_was_given_stands(route, service):
    service.context_tokens, service.reports_limit = 64_000, "vllm"
    async with talking(route, service, context_tokens=4_000) as talk:
        await limit_after_a_turn(talk)
        await talk.seed(LONG)
        assert await limit_after_a_turn(talk) == 4_000
    assert len(sent(service)) < len(LONG)


@through("respond/responses", "run/chat")
async def test_openais_limits_come_from_a_package_and_only_for_openai(route, service):
    async with talking(route, service) as talk:
        talk.model = "gpt-4o"
        assert await limit_after_a_turn(talk) is None
        asked = service.requests("models")
        other = Talk(route, service, talk.host, "other")
        # Only the name changes: the client's transport still leads to the simulated service.
        other.model, other.client = "gpt-4o", service.client(base_url="https://api.openai.com/v1")
        assert await limit_after_a_turn(other) == 128_000
    assert service.requests("models") == asked


@through(*on("chat", FRAMEWORKS))
async def test_a_frameworks_own_figure_serves_from_the_first_request(route, service):
    service.context_tokens = 4_000
    async with talking(route, service) as talk:
        talk.profile = {"max_input_tokens" if "langchain" in route else "context_window": 4_000}
        await talk.seed(LONG)
        assert await limit_after_a_turn(talk) == 4_000
    assert service.rejections == []


@through("langchain/chat", "pydantic_ai/chat")
@pytest.mark.parametrize(
    ("address", "given"),
    [("http://service.invalid/v1", None), ("https://api.openai.com/v1", 64_000)],
)
async def test_a_tables_figure_yields_to_another_server_and_to_the_user(
    route, service, address, given
):
    history = chat(30, padding=2_000)
    async with talking(route, service, context_tokens=given) as talk:
        talk.model, talk.client = "gpt-4", service.client(base_url=address)
        await talk.seed(history)
        assert [await limit_after_a_turn(talk) for _ in range(2)] == [given, given]
    assert len(sent(service)) > len(history)


@through("respond/chat")
async def test_a_larger_request_that_is_answered_corrects_it(route, service):
    service.context_tokens, service.reports_limit = 4_000, "vllm"
    async with talking(route, service) as talk:
        assert await limit_after_a_turn(talk) == 4_000
        service.context_tokens = None
        await talk.say("word " * 8_000)
        assert (await talk.session.status()).context_tokens > 8_000


@through("respond/chat")
async def test_nothing_is_asked_if_the_limit_is_given_or_the_client_is_mocked(route, service):
    async with talking(route, service, context_tokens=4_000) as talk:
        await limit_after_a_turn(talk)
    async with talking(route, service) as talk:
        completions = talk.client.chat.completions
        reply = await completions.create(model="m", messages=chat(1)[:1])
        completions.create = AsyncMock(return_value=reply)
        await limit_after_a_turn(talk)
    assert service.requests("models") == []


@through("respond/chat")
async def test_a_look_up_follows_no_redirect(route, service):
    def answer(request):
        hosts.append(request.url.host)
        if request.method == "GET":
            return httpx2.Response(307, headers={"location": "http://other.invalid/v1/models"})
        return httpx2.Response(200, json=reply.to_dict())

    hosts, reply = (
        [],
        await service.client().chat.completions.create(model="m", messages=chat(1)[:1]),
    )
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer), follow_redirects=True)
    async with talking(route, service) as talk:
        talk.client = service.client(http_client=http)
        assert await limit_after_a_turn(talk) is None
    assert hosts == ["service.invalid"] * 2


@through("respond/chat")
async def test_a_summary_compactor_knows_its_own_servers_limit(route, service):
    service.compact_context_tokens, service.reports_limit = 4_000, "vllm"
    async with talking(route, service, summarises=True) as talk:
        await talk.seed(LONG)
        assert (await talk.session.compact()).covers == len(LONG)
    assert service.calls["chat"] > 1 and service.rejections == []
