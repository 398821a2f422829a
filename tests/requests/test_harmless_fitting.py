"""Making a request fit never costs the turn its input, its calls or the room for its reply."""

import random
import re

import anyio
import pytest

from coordinator import Coordinator, Policy
from coordinator.testing import function_call, message, texts
from tests.support import assistant, chat, user
from tests.support.frameworks import sent
from tests.support.ways import EACH_WAY, OURS, RUNS, on, parts, reads, talking, through

pytestmark = pytest.mark.anyio


@through(*EACH_WAY)
async def test_all_of_the_turns_input_stays(route, service):
    document, service.context_tokens = "The lease says: " + "term " * 7_000, 16_000
    async with talking(route, service, context_tokens=16_000) as talk:
        await talk.seed(chat(14, padding=3_000))
        await talk.say(document, "When does it end?")
    said = "\n".join(texts(sent(service)))
    assert (document in said, "When does it end?" in said, service.rejections) == (True, True, [])


@through(*EACH_WAY)
async def test_each_call_of_a_large_round_stays_with_some_of_its_result(route, service):
    service.context_tokens = 8_000
    service.script([function_call("read", {"page": n}) for n in range(60)], [message("Done.")])
    async with talking(route, service, context_tokens=8_000) as talk:
        talk.page = lambda number: f"page {number}. " + "text " * 400
        await talk.say("Read them all.")
    assert len(parts(sent(service), "call")) == 60
    assert len(set(re.findall(r"page \d+\.", str(sent(service))))) == 60
    assert service.rejections == []


@through("respond/chat", "turn/anthropic", "run/responses")
async def test_no_call_is_hidden_even_if_little_of_any_result_fits(route, service):
    service.context_tokens = 5_000
    service.script([function_call("read", {"page": n}) for n in range(60)], [message("Done.")])
    async with talking(route, service, context_tokens=5_000) as talk:
        talk.page = lambda _: "text " * 400
        await talk.say("Read them all.")
    assert (len(parts(sent(service), "call")), service.rejections) == (60, [])


@through(
    *on("responses", OURS),
    "turn/chat",
    "turn/anthropic",
    "run/responses",
    "langchain/chat",
    "langchain_streamed/anthropic",
)
async def test_a_call_whose_turn_was_cancelled_is_shown_with_an_unknown_outcome(route, service):
    acted = anyio.Event()

    async def act_and_hang(_):
        acted.set()
        await anyio.sleep_forever()

    service.script([function_call("read", {"page": 1})])
    async with talking(route, service) as talk:
        talk.page = act_and_hang
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(talk.say, "Read.")
            await acted.wait()
            tasks.cancel_scope.cancel()
        await talk.say("Did it work?")
        assert "outcome is unknown" not in str(await talk.session.transcript())
    assert len(parts(sent(service), "call")) == 1 and "outcome is unknown" in str(sent(service))
    assert service.rejections == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_followed_windows_of_numbers_fit():
    def fewest_tokens(window):
        # No common tokenizer takes more than three digits at once, or joins them to a comma.
        return len(re.findall(r"\d{1,3}|[,.\n]", "".join(texts(window))))

    numbers, history, sizes = random.Random(0), [], []
    async with Coordinator(":memory:", policy=Policy(context_tokens=16_000)) as host:
        for _ in range(16):
            rows = (f"{numbers.randrange(9_999)},{numbers.random() * 99:.2f}" for _ in range(300))
            history.append(user("\n".join(rows)))
            sizes.append(fewest_tokens(await host.session("s").follow(history)))
            history.append(assistant("Noted"))
    assert 8_000 < max(sizes) <= 16_000


@through("respond/responses", "respond/anthropic")
async def test_a_turns_input_has_the_limit_of_the_model_that_it_names(route, service):
    service.context_tokens = 4_000
    async with talking(route, service) as talk:
        await talk.seed(history := chat(20, padding=2_000))
        await talk.say("On the small model.")
        async with talk.session.turn("On the large one.", model="large", api=talk.api) as turn:
            assert turn.input[:40] == history
        async with talk.session.turn("On the small one.", model="m", api=talk.api) as turn:
            assert len("".join(texts(turn.input))) <= 4 * 4_000


@through(*on("responses", (*OURS, *RUNS)))
async def test_a_compaction_trigger_is_sent_once(route, service):
    trigger = {"type": "compaction_trigger"}
    async with talking(route, service) as talk:
        await talk.seed(chat(3))
        await talk.say(trigger)
        await talk.say("Go on.")
    assert sent(service, 0)[-1] == trigger and trigger not in sent(service)
    assert (service.calls["create"], service.rejections) == (2, [])


@through(*EACH_WAY)
async def test_the_reply_has_the_room_that_was_asked_for(route, service):
    service.context_tokens = 4_000 - 1_500
    async with talking(route, service, context_tokens=4_000) as talk:
        talk.max_tokens = 1_500
        await talk.seed(chat(12, padding=1_000))
        await talk.say("Go on.")
    assert service.rejections == [] and "q11" in texts(sent(service))


@through(*EACH_WAY)
async def test_a_long_turn_loses_its_rounds_before_its_question_and_answer(route, service):
    service.context_tokens = 4_000
    service.script(*reads(*range(10)))
    async with talking(route, service, context_tokens=4_000) as talk:
        talk.page = lambda number: f"page {number}. " + "text " * 320
        await talk.say("What does the report say?")
        await talk.say("Say that again, shorter.")
    assert {"What does the report say?", "Done."} <= set(texts(sent(service)))
    assert service.rejections == []
