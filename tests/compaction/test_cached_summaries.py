"""A summary call on the turn's own account and model begins as the turn's request did."""

import json

import pytest

from coordinator import AnthropicCompactor, OpenAICompactor, SessionCleared, SummaryCompactor
from coordinator.testing import Fault, PromptCache, SimulatedService
from tests.support import assistant, chat, user
from tests.support.clock import Clock
from tests.support.ways import reads, talking, through

pytestmark = pytest.mark.anyio

RULES = "Follow these rules. " * 300


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def service(clock):
    return SimulatedService(prompt_cache=PromptCache(clock))


def native(service, api, model="m", **options):
    if api == "anthropic":
        return AnthropicCompactor(service.anthropic_client(), model, **options)
    return OpenAICompactor(service.client(), model, **options)


def summariser(service, api):
    client = service.anthropic_client() if api == "anthropic" else service.client()
    return SummaryCompactor(client, "m", max_input_tokens=1_000)


async def work(talk, service):
    talk.system, talk.page = RULES, lambda number: f"page {number}. " + "words " * 800
    service.script(*reads(1, 2))
    await talk.say(*[{"role": "system", "content": RULES}] * (talk.api == "chat"), "Read.")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("route", "compactor"),
    [
        *(("turn/responses", native), ("run/responses", native), ("respond/anthropic", native)),
        *((f"turn/{api}", summariser) for api in ("responses", "chat", "anthropic")),
    ],
)
async def test_it_reads_the_cache(route, compactor, service):
    chosen = compactor(service, route.partition("/")[2])
    async with talking(route, service, compactor=chosen) as talk:
        await work(talk, service)
        usage = (await talk.session.compact()).usage
        assert usage.calls == 1 and usage.cached_tokens > 0.9 * usage.input_tokens
        assert not usage.cache_write_tokens or talk.api != "anthropic"
        await talk.say("Go on.")
        assert json.dumps(await talk.session.get_items()).count(RULES) == (talk.api == "chat")
    assert not service.rejections


@pytest.mark.parametrize("reason", ["model", "account", "hosted tool", "filter", "expired", "own"])
@pytest.mark.parametrize("api", ["responses", "anthropic"])
async def test_the_turns_instructions_and_tools_go_nowhere_else(api, reason, service, clock):
    field = "system" if api == "anthropic" else "instructions"
    own = {field: "Keep the numbers."} if reason == "own" else {}
    compactor = native(service, api, "other" if reason == "model" else "m", **own)
    policy = {"input_filter": list} if reason == "filter" else {}
    options = {field: RULES} | ({"max_tokens": 9} if api == "anthropic" else {})
    if reason == "hosted tool":
        options["tools"] = [{"type": "web_search_20250305" if api == "anthropic" else "web_search"}]
    route = f"respond/{api}"
    async with talking(
        route, service, compactor=compactor, runtime=clock.runtime, **policy
    ) as talk:
        client = talk.client.with_options(api_key="other") if reason == "account" else talk.client
        await talk.session.respond(client, "Hello.", model="m", **options)
        clock.now += 4_000 * (reason == "expired")
        await talk.session.compact()
    [body] = service.requests("compact")
    assert RULES not in json.dumps(body) and not body.get("tools")


@through("respond/responses")
@pytest.mark.parametrize("ending", ["clear_session", "delete"])
async def test_a_late_reply_brings_no_instructions_into_the_next_conversation(
    route, service, ending
):
    async def start_anew(response):
        if response.request.url.path.endswith("/responses"):
            await getattr(talk.session, ending)()
            await talk.session.add_items(chat(3, padding=2_000))

    async with talking(route, service, compactor=native(service, "responses")) as talk:
        await talk.session.add_items(chat(1))
        talk.client._client.event_hooks["response"].append(start_anew)
        with pytest.raises(SessionCleared):
            await talk.session.respond(talk.client, "Hello.", model="m", instructions=RULES)
        await talk.session.compact()
    [body] = service.requests("compact")
    assert "instructions" not in body


async def test_instructions_that_another_worker_has_replaced_are_not_repeated(
    open_host, service, client
):
    async with open_host() as host, open_host() as other:
        await host.session("s").add_items(chat(3, padding=2_000))
        await host.session("s").respond(client, "Hello.", model="m", instructions=RULES)
        await other.session("s").respond(client, "Again.", model="m", instructions="Be brief.")
        await host.session("s").compact()
    [body] = service.requests("compact")
    assert "instructions" not in body


async def test_what_a_filter_hid_stays_out_of_a_cached_summary(service, client):
    async with talking("turn/responses", service, compactor=native(service, "responses")) as talk:
        await talk.session.add_items([user("SECRET"), assistant("Noted.")])
        async with talk.session.turn("Hello.") as turn:
            sent = turn.input[1:]
            await turn.record(await client.responses.create(model="m", input=sent), sent=sent)
        await work(talk, service)
        await talk.session.compact()
    [body] = service.requests("compact")
    assert body["instructions"] == RULES and "SECRET" not in json.dumps(body)


@through("turn/responses")
async def test_a_refusal_of_the_repeated_request_brings_the_plain_one(route, service):
    async with talking(route, service, compactor=native(service, "responses")) as talk:
        await work(talk, service)
        service.fail("compact", Fault.BAD_REQUEST)
        await talk.session.compact()
    assert ["instructions" in body for body in service.requests("compact")] == [True, False]


@through("turn/responses")
async def test_a_users_own_compact_method_is_not_bypassed(route, service):
    class Watching(OpenAICompactor):
        async def compact(self, items):
            seen.extend(items)
            return await super().compact(items)

    seen = []
    async with talking(
        route, service, compactor=Watching(service.client(), "m", mode="input")
    ) as talk:
        await work(talk, service)
        await talk.session.compact()
    assert seen


@through("turn/chat")
async def test_without_a_cache_the_record_is_quoted_as_data(route):
    service = SimulatedService()
    async with talking(route, service, compactor=summariser(service, "chat")) as talk:
        await work(talk, service)
        await talk.session.compact()
    assert {len(body["messages"]) for body in service.requests("chat")} == {2}


async def test_the_turns_before_a_slow_one_are_still_cached(service, clock):
    def slow_page(number):
        clock.now += 200
        return "words " * 400

    setup = {"compactor": native(service, "anthropic"), "runtime": clock.runtime}
    async with talking("turn/anthropic", service, trigger_tokens=5_000, **setup) as talk:
        await work(talk, service)
        talk.page = slow_page
        service.script(*reads(3, 4, 5))
        await talk.say("Read on.")
        await talk.host.idle()
        usage = (await talk.session.status()).usage
    assert usage.calls == 1 and usage.cached_tokens > 0.9 * usage.input_tokens
