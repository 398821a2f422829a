"""One `SummaryCompactor` serves many sessions, and what one of them teaches it harms no other."""

import httpx2
import pytest

from coordinator import CompactionError, ContextOverflow, SummaryCompactor, Usage
from tests.support import user
from tests.support.canned import GOOD, TOO_LONG, TRIP, answering, canned, reply

pytestmark = pytest.mark.anyio


def history(name, repeats=20):
    return [user(f"This is {name}."), *TRIP * repeats]


def refusal(status, message):
    return httpx2.Response(status, json={"error": {"message": message}})


def from_gemini(text, ending, read, written, thought):
    usage = {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written + thought,
    }
    return httpx2.Response(200, json=reply(text, ending).json() | {"usage": usage})


async def first_request(items):
    """What a compactor that has learned nothing sends."""
    compactor, sent = answering(reply(GOOD))
    await compactor.compact(items)
    return sent[0]


@pytest.mark.parametrize("thought", [300, 2_000])
async def test_thinking_that_shows_only_in_the_total_is_billed_and_given_room(open_host, thought):
    compactor, sent = answering(
        from_gemini("Marta", "length", 1_030, 12, thought), from_gemini(GOOD, "stop", 1_030, 30, 70)
    )
    async with open_host(compactor=compactor) as host:
        for name in "ab":
            await host.session(name).add_items(history(name, 10))
            await host.session(name).compact()
        usage = (await host.session("a").status()).usage
    assert usage == Usage(2_060, 112 + thought, calls=2, model="m")
    assert sent[1]["messages"] == sent[0]["messages"]
    assert sent[1]["max_tokens"] == sent[2]["max_tokens"] > sent[0]["max_tokens"] + 4_000


RATE = "Request too large on tokens per minute (TPM): Limit 1200, Requested 4300"
ODD_REPLIES = {
    "an early cut": [reply("Marta", "length", 1_730, 12)],
    "a count that looks truncated": [reply(GOOD, read=1_024)] * 2,
    "a rate limit sent as 413": [refusal(413, RATE)],
    "a rate limit sent as 429": [refusal(429, RATE)],
    "a refused limit": [refusal(400, "max_tokens is too large for this input")],
    "an error that quotes the session": [refusal(400, "Blocked: 'max_completion_tokens'")],
}


@pytest.mark.parametrize("odd", ODD_REPLIES)
async def test_one_sessions_odd_reply_changes_no_other_sessions_request(open_host, odd):
    compactor, sent = answering(*ODD_REPLIES[odd], reply(GOOD))
    async with open_host(compactor=compactor) as host:
        await host.session("a").add_items(history("a"))
        await host.session("a").compact()
    before = len(sent)
    await compactor.compact(history("b"))
    assert sent[before:] == [await first_request(history("b"))]


async def test_an_inferred_context_serves_the_later_pieces_of_its_own_history(open_host):
    compactor, sent = answering(reply("Marta", "length", 1_790, 10), reply(GOOD))
    async with open_host(compactor=compactor) as host:
        await host.session("a").add_items(history("a"))
        await host.session("a").compact()
    assert len(sent) > 2 and {body["max_tokens"] for body in sent[1:]} == {1_800 // 5}


async def test_a_stated_context_is_shared_once_a_smaller_request_was_answered():
    compactor, sent = answering(TOO_LONG, reply(GOOD))
    with pytest.raises(ContextOverflow):
        await compactor.compact(history("a"))
    await compactor.compact(history("b"))
    assert sent[-1] == await first_request(history("b"))
    await compactor.compact(history("a", 5))
    await compactor.compact(history("c"))
    assert sent[-1]["max_tokens"] == 2_048 // 5


async def test_a_summary_that_a_disproved_context_kept_short_is_asked_for_again():
    compactor, sent = answering(TOO_LONG, reply(GOOD), reply(GOOD, read=2_900))
    with pytest.raises(ContextOverflow):
        await compactor.compact(history("a"))
    await compactor.compact(history("a", 5))
    assert (await compactor.compact(history("b"))).usage.calls == 2
    assert sent[-1] == await first_request(history("b"))


@pytest.mark.parametrize("lesson", [TOO_LONG, reply("", "length", reasoning_content="Hm.")])
async def test_a_shared_lesson_lapses(lesson):
    compactor, sent = answering(lesson, reply(GOOD))
    if lesson is TOO_LONG:
        with pytest.raises(ContextOverflow):
            await compactor.compact(TRIP)
    await compactor.compact(TRIP)
    for number in range(60):
        await compactor.compact(history(number, 3))
    assert sent[2] != await first_request(history(0, 3))
    assert sent[-1] == await first_request(history(59, 3))


async def test_the_limit_keeps_its_name_unless_the_other_is_answered():
    names = []

    def answer(body):
        names.append("max_tokens" in body)
        if "This is a." in body["messages"][1]["content"]:
            return refusal(400, "Unsupported input: 'use max_completion_tokens instead'")
        return reply(GOOD)

    compactor = SummaryCompactor(canned(answer), "m")
    with pytest.raises(CompactionError):
        await compactor.compact(history("a", 1))
    await compactor.compact(history("b", 1))
    assert names[-1]


async def test_one_sessions_setbacks_do_not_shorten_a_summary_of_one_that_opens_alike():
    compactor, sent = answering(reply(""), reply(GOOD))
    with pytest.raises(CompactionError, match="empty"):
        await compactor.compact([*TRIP * 4, user("This is a.")])
    other = [*TRIP * 4, user("This is b.")]
    await compactor.compact(other)
    assert sent[-1] == await first_request(other)
