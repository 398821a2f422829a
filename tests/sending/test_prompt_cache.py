"""Our cache markers on Anthropic."""

import json
from itertools import pairwise

import pytest

from coordinator import ModelCalled
from coordinator.testing import PromptCache, Rejection, SimulatedService, function_call, message
from tests.support import of_type, user
from tests.support.clock import Clock
from tests.support.ways import parts, reads, talking

pytestmark = pytest.mark.anyio

RULES = "Follow these rules. " * 300
MARKER = {"type": "ephemeral"}


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def service(clock):
    return SimulatedService(prompt_cache=PromptCache(clock))


def markers(service):
    return [json.dumps(body).count("cache_control") for body in service.requests("create")]


async def ask(talk, said="Go on.", system=RULES, **options):
    reply = await talk.session.respond(
        talk.client, said, model="m", max_tokens=99, system=system, **options
    )
    return reply.usage


async def test_each_request_reads_all_that_the_one_before_it_sent(service):
    service.script(*reads(1, 2))
    async with talking("turn/anthropic", service) as talk:
        talk.system = RULES
        await talk.say("Read.")
        await talk.say("Thanks.")
        assert "cache_control" not in json.dumps(await talk.session.transcript())
    usages = [event.usage for event in of_type(talk.events, ModelCalled)]
    assert len(usages) == 4 and usages[0].cache_write_tokens == usages[0].input_tokens
    for before, usage in pairwise(usages):
        assert usage.cached_tokens == pytest.approx(before.input_tokens, rel=0.02)
    last = service.requests("create")[-1]
    assert "cache_control" not in last and len(parts(last["messages"], "reasoning")) == 2


async def test_a_round_of_many_calls_does_not_lose_the_cache(service):
    service.script([function_call("read", {"page": n}) for n in range(15)], [message("Done.")])
    async with talking("turn/anthropic", service) as talk:
        talk.system = RULES
        await talk.say("Read.")
    assert of_type(talk.events, ModelCalled)[1].usage.cached_tokens > 1_000


@pytest.mark.parametrize(
    "own",
    [
        {"cache_control": MARKER},
        {"extra_body": {"cache_control": MARKER}},
        {"system": [{"type": "text", "text": RULES, "cache_control": MARKER}]},
        {"said": [user([{"type": "text", "text": "Hello.", "cache_control": MARKER}])]},
    ],
)
async def test_a_callers_own_marker_is_the_only_one(service, own):
    async with talking("respond/anthropic", service) as talk:
        await ask(talk, **own)
    assert markers(service) == [1]


async def test_a_short_request_and_a_policy_that_says_no_get_none(service):
    async with talking("respond/anthropic", service) as talk:
        await ask(talk, system="Be brief.")
    async with talking("respond/anthropic", service, cache_prompts=False) as talk:
        await ask(talk)
    assert markers(service) == [0, 0]


@pytest.mark.parametrize("says_why", [True, False])
async def test_a_marker_that_is_refused_goes_before_any_history_does(service, clock, says_why):
    service.refuses_cache_control = says_why
    service.refuse = lambda body: (
        Rejection(400, "e7", "Flux.") if "cache_control" in json.dumps(body) else None
    )
    async with talking("respond/anthropic", service, runtime=clock.runtime) as talk:
        await ask(talk)
        await ask(talk)
        assert markers(service) == ([1, 0, 0] if says_why else [1, 1, 0, 0])
        assert (await talk.session.status()).lowered is None
        service.refuses_cache_control, service.refuse = False, None
        clock.now += 3_601
        await ask(talk)
    assert markers(service)[-1]


async def test_a_refusal_of_the_history_does_not_cost_the_cache(service):
    service.script(*reads(1))
    async with talking("turn/anthropic", service) as talk:
        talk.system = RULES
        await talk.say("Read.")
        service.refuse = lambda body: (
            Rejection(400, "e7", "Flux.") if parts(body["messages"], "call") else None
        )
        await talk.say("Go on.")
        await talk.say("And on.")
    assert markers(service)[-1]


async def test_writes_that_nobody_reads_stop_until_a_read_is_likely(service, clock):
    async with talking("respond/anthropic", service, runtime=clock.runtime) as talk:
        for _ in range(8):
            clock.now += 600
            await ask(talk)
        assert list(map(bool, markers(service))) == [True] * 3 + [False] * 5
        await ask(talk)
        assert (await ask(talk)).cache_read_input_tokens > 1_000


async def test_instructions_that_change_with_each_turn_stop_the_writes(service):
    async with talking("respond/anthropic", service) as talk:
        for minute in range(20):
            await ask(talk, system=f"It is {minute} past. {RULES}")
    assert sum(map(bool, markers(service))) == 3
