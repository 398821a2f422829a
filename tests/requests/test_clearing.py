"""Old tool outputs give way to stubs, where the model can get them back."""

import json
import re

import pytest

from coordinator import OpenAICompactor, OutputsCleared, recall_definitions
from coordinator.testing import function_call, message
from tests.support import call, of_type, output, sent_to_compactor, user
from tests.support.clock import Clock
from tests.support.ways import EACH_ADAPTER, history_of, reads, talking, through

pytestmark = pytest.mark.anyio

TRIGGER = 16_000


def page(number):
    return f"page {number}. {'words ' * 330}middle {number}. {'words ' * 330}"


def whole_pages(body):
    return [int(number) for number in re.findall(r"middle (\d+)", json.dumps(body))]


async def read_pages(talk, service, pages, recall=True):
    talk.page, talk.recall = page, recall
    service.script(*reads(*pages))
    await talk.say("Read.")


@through(*EACH_ADAPTER, "turn/anthropic")
async def test_outputs_are_cleared_rarely_and_can_be_recalled(route, service):
    async with talking(route, service, trigger_tokens=TRIGGER) as talk:
        await read_pages(talk, service, range(14))
        last = service.requests("create")[-1]
        assert whole_pages(last)[0] > 5 and whole_pages(last)[-1] == 13
        id = int(re.search(r"the whole is history item (\d+)", json.dumps(history_of(last)))[1])
        assert "middle 0" in await talk.session.recall("read_history", {"id": id})
        assert whole_pages(await talk.session.transcript()) == list(range(14))
        status = await talk.session.status()
        assert status.cleared_tokens > 5_000 and status.tokens < TRIGGER and not status.shortened
    assert len(of_type(talk.events, OutputsCleared)) in (1, 2) and not service.rejections


@pytest.mark.parametrize(
    ("recall", "policy", "clears"),
    [(False, {}, False), (True, {"clear": False}, False), (False, {"clear": True}, True)],
)
async def test_the_default_needs_the_recall_tools(service, recall, policy, clears):
    async with talking("turn/responses", service, trigger_tokens=TRIGGER, **policy) as talk:
        await read_pages(talk, service, range(14), recall)
    assert (0 not in whole_pages(service.requests("create")[-1])) == clears


async def test_another_worker_sends_the_same_bytes_and_its_summary_gets_the_originals(
    service, sqlite_path
):
    options = {"db": sqlite_path, "trigger_tokens": TRIGGER}
    async with talking("turn/responses", service, **options) as talk:
        await read_pages(talk, service, range(14))
    before = history_of(service.requests("create")[-1])
    compactor = OpenAICompactor(service.client(), "m")
    async with talking("turn/responses", service, compactor=compactor, **options) as talk:
        await read_pages(talk, service, [])
        assert history_of(service.requests("create")[-1])[: len(before)] == before
        await talk.session.compact()
        assert (await talk.session.status()).cleared_tokens == 0
    assert whole_pages(sent_to_compactor(service)) == list(range(14))


async def test_an_agent_without_the_tools_gets_the_outputs_back(service):
    async with talking("turn/responses", service, trigger_tokens=TRIGGER) as talk:
        await read_pages(talk, service, range(14))
        await read_pages(talk, service, [], recall=False)
    assert whole_pages(service.requests("create")[-1]) == list(range(14))


async def test_it_clears_sooner_when_the_cache_has_expired(service):
    clock = Clock()
    async with talking(
        "turn/anthropic", service, trigger_tokens=TRIGGER, runtime=clock.runtime
    ) as talk:
        await read_pages(talk, service, range(7))
        await talk.say("Go on.")
        assert 0 in whole_pages(service.requests("create")[-1])
        clock.now += 301
        await talk.say("Go on.")
    assert 0 not in whole_pages(service.requests("create")[-1])


async def test_long_arguments_keep_their_names_and_short_values(service):
    writes = [[function_call("read", {"page": n, "text": page(n)})] for n in range(14)]
    service.script(*writes, [message("Done.")])
    async with (
        talking("turn/responses", service, trigger_tokens=TRIGGER) as talk,
        talk.session.turn("Write.") as turn,
    ):
        for _ in range(15):
            reply = await turn.respond(talk.client, model="m", tools=recall_definitions())
            calls = [item for item in reply.output if item.type == "function_call"]
            await turn.add_items([output(item.call_id) for item in calls])
    first = json.loads(history_of(service.requests("create")[-1])[1]["arguments"])
    assert first["page"] == 0 and "history item 2" in first["text"]


async def test_what_no_request_has_shown_is_not_cleared(service):
    """The recall tools would not give it."""
    async with talking("turn/responses", service, trigger_tokens=TRIGGER) as talk:
        rounds = [item for n in range(14) for item in (call(f"c{n}"), output(f"c{n}", page(n)))]
        await talk.session.add_items([user("Read."), *rounds])
        await read_pages(talk, service, [])
        await read_pages(talk, service, [])
    assert [0 in whole_pages(body) for body in service.requests("create")] == [True, False]


async def test_a_stub_names_what_it_left_out(service):
    async with talking("turn/responses", service, trigger_tokens=TRIGGER) as talk:
        talk.recall, talk.page = True, lambda n: page(n).replace("middle ", "load_page_")
        service.script(*reads(*range(14)))
        await talk.say("Read.")
    assert "it names load_page_0]" in json.dumps(service.requests("create")[-1])


async def test_an_erased_output_leaves_no_stub(service):
    async with talking("turn/responses", service, trigger_tokens=TRIGGER) as talk:
        await read_pages(talk, service, range(14))
        first = next(o for o in await talk.session.originals() if "middle 0" in str(o.item))
        before = await talk.session.status()
        await talk.session.erase(first.id)
        after = await talk.session.status()
        assert 1_000 < before.cleared_tokens - after.cleared_tokens < 1_200
        await talk.say("Go on.")
    assert "page 0." not in json.dumps(service.requests("create")[-1])


async def test_the_services_own_compaction_gets_no_stubs(service):
    async with talking("turn/responses", service, trigger_tokens=TRIGGER) as talk:
        await read_pages(talk, service, range(14))
        edits = [{"type": "compaction", "compact_threshold": 100_000}]
        await talk.session.respond(
            talk.client, "Go on.", model="m", tools=recall_definitions(), context_management=edits
        )
    assert 0 in whole_pages(service.requests("create")[-1])


def private_page(number):
    return page(number).replace(f"middle {number}.", f"middle {number}. <pii>ada_lovelace</pii>")


def redacted(items):
    return json.loads(re.sub("<pii>.*?</pii>", "[removed]", json.dumps(items)))


async def test_a_stub_does_not_carry_a_name_past_the_callers_filter(service):
    service.script(*reads(*range(14)))
    async with (
        talking("turn/responses", service, trigger_tokens=TRIGGER, clear=True) as talk,
        talk.session.turn("Read.") as turn,
    ):
        for number in range(15):
            sent = redacted(turn.input)
            reply = await talk.client.responses.create(model="m", input=sent)
            await turn.record(reply, sent=sent)
            said = (private_page if number == 1 else page)(number)
            calls = [item for item in reply.output if item.type == "function_call"]
            await turn.add_items([output(item.call_id, said) for item in calls])
    assert 0 not in whole_pages(service.requests("create")[-1])
    assert "ada_lovelace" not in json.dumps(service.requests("create"))


async def test_what_recall_cannot_give_back_is_not_cleared(service):
    picture = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 4_000}
    async with talking("turn/responses", service, trigger_tokens=TRIGGER) as talk:
        await read_pages(talk, service, [99])
        recalled = await talk.session.recall("read_history", {"id": 4})
        kept = [output("a", recalled), output("b", [picture])]
        await talk.session.add_items([call("a"), kept[0], call("b"), kept[1]])
        await read_pages(talk, service, range(14))
    last = history_of(service.requests("create")[-1])
    assert 0 not in whole_pages(last)
    assert [item in last for item in kept] == [True, True]
