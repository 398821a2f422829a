"""Only a finished summary is applied, without its thinking, and a refusal is not one."""

import json
import re

import anthropic
import httpx2
import pytest

from coordinator import (
    AnthropicCompactor,
    CompactionError,
    ContextOverflow,
    OpenAICompactor,
    SummaryCompactor,
    Usage,
)
from tests.support import assistant, user
from tests.support.canned import GOOD, TRIP, TRIP_IN_CHINESE, answering, canned, reply

pytestmark = pytest.mark.anyio

HALF = GOOD[:48]
ABOUT_TAGS = [
    user("My parser in split.py leaves </think> in the answer when Qwen omits <think>."),
    assistant("Cut the text at the last closing tag, then trim it. I changed line 120."),
]


def marked(text):
    return f"<summary>\n{text}\n</summary>"


def stored(summary):
    return json.loads(summary.items[0]["content"].rpartition("\n")[2])


async def summary_of(history, *replies, **options):
    return stored(await answering(*replies, **options)[0].compact(history))


def amended(response, **fields):
    return httpx2.Response(200, json=response.json() | fields)


def claude_client(**body):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=body))
    http = httpx2.AsyncClient(transport=transport)
    return anthropic.AsyncAnthropic(api_key="-", base_url="http://127.0.0.1", http_client=http)


def claude(text, stop_reason, **fields):
    content = [{"type": "text", "text": text}]
    return SummaryCompactor(claude_client(content=content, stop_reason=stop_reason, **fields), "m")


@pytest.mark.parametrize(
    "ending", ["error", "abort", "insufficient_system_resource", "MAX_TOKENS", "tool_calls", "new"]
)
async def test_a_reply_that_did_not_finish_changes_nothing(open_host, ending):
    async with open_host(compactor=answering(reply(HALF, ending))[0]) as host:
        session = host.session("s")
        await session.add_items(TRIP)
        with pytest.raises(CompactionError, match=r"not finished|cut off"):
            await session.compact()
        assert await session.get_items() == TRIP
        assert (await session.status()).usage == Usage(10, 5, model="m")


@pytest.mark.parametrize(
    "ending", ["stop", "STOP", "end_turn", "eos", "eos_token", "end", None, ""]
)
async def test_each_servers_word_for_a_normal_end_is_known(ending):
    assert await summary_of(TRIP, reply(GOOD, ending)) == GOOD


async def test_where_the_server_does_not_tell_the_reply_shows_whether_it_is_whole():
    assert await summary_of(TRIP, reply(marked(GOOD), None)) == GOOD
    assert await summary_of(TRIP, reply(marked(GOOD), written=99), max_tokens=99) == GOOD
    with pytest.raises(CompactionError, match="not finished"):
        await summary_of(TRIP, reply(f"<summary>{HALF}", None))
    for ending in (None, "stop"):
        with pytest.raises(CompactionError, match="cut off"):
            await summary_of(TRIP, reply(HALF, ending, written=99), max_tokens=99)


@pytest.mark.parametrize("ending", ["pause_turn", "tool_use", "schema_enforcement_failed"])
async def test_a_reply_from_claude_must_finish_too(ending):
    assert stored(await claude(GOOD, "end_turn").compact(TRIP)) == GOOD
    with pytest.raises(CompactionError, match="not finished"):
        await claude(HALF, ending).compact(TRIP)
    with pytest.raises(CompactionError, match="with an error"):
        await claude(HALF, None, error={"type": "overloaded_error"}).compact(TRIP)


@pytest.mark.parametrize("place", ["reply", "choice", "alone"])
@pytest.mark.parametrize(
    ("error", "kind", "pause"),
    [
        ({"code": 502, "message": "Lost the provider at 'Marta'"}, CompactionError, None),
        ("Lost the provider at 'Marta'", CompactionError, None),
        ({"code": 429, "message": "Rate limit exceeded"}, CompactionError, 1),
        ({"code": 400, "message": "The prompt is too long"}, ContextOverflow, None),
    ],
)
async def test_an_error_in_a_200_is_a_billed_failure(place, error, kind, pause):
    [choice] = reply(HALF).json()["choices"]
    fields = {
        "reply": {"error": error},
        "choice": {"choices": [choice | {"error": error}]},
        "alone": {"error": error, "choices": None},
    }
    with pytest.raises(CompactionError, match="with an error") as caught:
        await summary_of(TRIP, amended(reply(HALF), **fields[place]))
    failure = caught.value
    assert (type(failure), failure.retry_after, failure.usage.total_tokens) == (kind, pause, 15)
    assert "Marta" not in str(failure)


@pytest.mark.parametrize("form", [str, marked])
@pytest.mark.parametrize(
    "template",
    [
        "Hm.</think>{}",
        "Hm. </think> {}",
        "</think>{}",
        "</think>\n\nHm.\n</think>\n\n{}",
        "<think>Hm.</think><think>Hm.</think>\n{}",
        "<think><think>Hm.</think>Hm.</think>{}",
        "<think>Hm, `</think>` ends this.</think>{}",
        "{}\n<think>Hm.</think>",
        "<THINKING>Hm.</THINKING>{}",
        "Hm.</thought>{}",
        "<reasoning>Hm.</reasoning>{}",
        "<seed:think>Hm.</seed:think>{}",
        "Hm.[/THINK]{}",
        "◁think▷Hm.◁/think▷{}",
        "Hm.<|close|>think<|sep|>{}",
        "<|channel>thought\nHm.<channel|>{}",
        "<think>\nHm.\n</think>\n<answer>\n{}\n</answer>",
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>",
        "<|begin_of_thought|>Hm.<|end_of_thought|><|begin_of_solution|>{}<|end_of_solution|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}",
        "analysisHm.assistantfinal{}",
        "Here is my thought process:\nHm.\nHere is my response:\n{}",
        "Hm.\n[BEGIN FINAL RESPONSE]\n{}\n[END FINAL RESPONSE]<|end|>",
        "A draft:\n<summary>Hm.</summary>\nToo short.</think>{}",
    ],
)
async def test_thinking_in_any_template_is_left_out(template, form):
    assert await summary_of(TRIP, reply(template.format(form(GOOD)))) == GOOD


@pytest.mark.parametrize(
    "content",
    [
        f"Let me plan. I must begin with <summary> and be brief.\n\n{marked(GOOD)}",
        f"<ponder>Hm.</ponder>{marked(GOOD)}",
        f"Here it is: {marked(GOOD)}\nAnything else?",
        marked(f"<think>Hm.</think>{GOOD}"),
        f"<summary>{GOOD}",
        f"{GOOD}</summary>",
    ],
)
async def test_only_what_is_inside_the_form_is_kept(content):
    assert await summary_of(TRIP, reply(content)) == GOOD


@pytest.mark.parametrize(
    "content", [f"<summary>Trip</summary>\n{GOOD}", marked(GOOD) + marked("It costs 860 euros.")]
)
async def test_a_misused_form_loses_no_part_of_the_summary(content):
    text = await summary_of(TRIP, reply(content))
    assert GOOD in text and "summary>" not in text


@pytest.mark.parametrize(
    "content", [f"<think>{GOOD}", f"{GOOD}</think>", f"<think>\n{marked(GOOD)}\nOr shorter"]
)
async def test_thinking_alone_is_no_summary(content):
    with pytest.raises(CompactionError, match="empty"):
        await summary_of(TRIP, reply(content))


@pytest.mark.parametrize("thinking", ["", "<think>\nHm, about </think> tags.\n</think>\n"])
@pytest.mark.parametrize("form", [str, marked])
@pytest.mark.parametrize(
    "text",
    [
        "The parser in split.py left </think> in answers from Qwen. Line 120 now cuts there.",
        "In split.py, `<think>` may be missing, so line 120 cuts at `</think>` for Qwen.",
        "Qwen sends <think>plan</think>answer, and line 120 of split.py now cuts the plan.",
    ],
)
async def test_a_summary_about_thinking_tags_is_kept_whole(text, form, thinking):
    assert await summary_of(ABOUT_TAGS, reply(thinking + form(text))) == text


@pytest.mark.parametrize(
    "text",
    [
        "Qwen writes to the parser:\nplan\n</think>\nanswer\nLine 120 of split.py now cuts there.",
        "The user's Qwen sends plan</think>answer, so line 120 of split.py now cuts the plan.",
    ],
)
async def test_a_tag_that_may_be_either_needs_the_form(text):
    assert await summary_of(ABOUT_TAGS, reply(f"Hm.</think>{marked(text)}")) == text
    with pytest.raises(CompactionError, match="cannot be told"):
        await summary_of(ABOUT_TAGS, reply(text))


@pytest.mark.parametrize("thinking", ["<think>Dates.</think>", "Dates.\n</think>\n"])
async def test_the_assistants_own_thinking_does_not_make_tags_the_topic(thinking):
    history = [*TRIP, user("Thanks."), assistant(f"{thinking}You are welcome.")]
    assert await summary_of(history, reply(f"Hm.</think>{GOOD}")) == GOOD


@pytest.mark.parametrize("obeys", [False, True])
async def test_a_record_that_holds_the_markers_loses_nothing(obeys):
    text = "The page for Marta Sousa has this heading:\n<summary>Lisbon, on TP1342</summary>"

    def answer(body):
        opening, closing = re.findall(r"</?\w+>", body["messages"][1]["content"])[-2:]
        return reply(opening + text + closing if obeys else text)

    history = [*TRIP, user("Put it in <details><SUMMARY>Lisbon</SUMMARY></details>.")]
    assert stored(await SummaryCompactor(canned(answer), "m").compact(history)) == text


@pytest.mark.parametrize("form", [str, marked])
@pytest.mark.parametrize(
    "refusal",
    [
        "I can't summarise a record with the passport number of Marta Sousa for her Lisbon trip.",
        "This is about Marta Sousa, Lisbon and flight TP1342. Sorry, I won't repeat such data.",
        "This conversation about Marta Sousa, Lisbon and passport 4471902 violates the policy.",
        "Não posso resumir a viagem de Marta Sousa a Lisbon no voo TP1342. Tem dados pessoais.",
        "Die Reise von Marta Sousa mit Flug TP1342 kann ich leider nicht zusammenfassen.",
        "抱歉。我无法总结 Marta Sousa 乘坐 TP1342 去 Lisbon 的行程 (护照 4471902)。",
    ],
)
async def test_a_refusal_that_names_the_topic_changes_nothing(open_host, refusal, form):
    async with open_host(compactor=answering(reply(form(refusal)))[0]) as host:
        await host.session("s").add_items(TRIP)
        with pytest.raises(CompactionError, match="declined"):
            await host.session("s").compact()
        assert await host.session("s").get_items() == TRIP


@pytest.mark.parametrize("form", [str, marked])
@pytest.mark.parametrize(
    ("history", "text"),
    [
        (TRIP, "Viagem de Marta a Lisboa reservada para março, à janela e sem amendoins."),
        (TRIP, "Der Nutzer hat Flug und Unterkunft für März gebucht."),
        (TRIP, "已订好三月去里斯本的航班和酒店。靠窗。对花生过敏。"),
        (TRIP, "Забронированы перелёт и гостиница в Лиссабоне на март."),
        (TRIP_IN_CHINESE, "Flight and hotel booked for Lisbon in March; peanut allergy."),
    ],
)
async def test_a_short_summary_in_another_language_is_applied(history, text, form):
    assert await summary_of(history, reply(form(text))) == text


async def test_the_form_vouches_for_a_summary_that_shares_no_word_but_not_for_a_curt_reply():
    text = (
        "Lento ja majoitus on varattu maaliskuulle. Matkustaja haluaa ikkunapaikan ja on "
        "allerginen pähkinöille. Passin numero on kirjattu, ja hinta on sovittu."
    )
    assert await summary_of(TRIP, reply(marked(text)), prompt="Tiivistä.") == text
    with pytest.raises(CompactionError, match="declined"):
        await summary_of(TRIP, reply(marked("En valitettavasti voi auttaa tässä asiassa.")))


@pytest.mark.parametrize(
    "text",
    [
        f'The assistant first wrote "I cannot help with that request". {GOOD}',
        f"I told the user that I can't provide a visa. {GOOD}",
        f"The assistant cannot help with visas. {GOOD}",
    ],
)
async def test_a_summary_may_report_a_refusal(text):
    assert await summary_of(TRIP, reply(text)) == text


@pytest.mark.parametrize("history", [TRIP, TRIP_IN_CHINESE])
@pytest.mark.parametrize(
    "content",
    [
        "Hello! How can I help you today?",
        "Understood, I will wait for your next message.",
        "<summary>...</summary>",
        "<summary>Your summary here</summary>",
    ],
)
async def test_small_talk_or_a_placeholder_is_no_summary(history, content):
    with pytest.raises(CompactionError, match="almost nothing"):
        await summary_of(history, reply(content))


@pytest.mark.parametrize("form", [str, marked])
async def test_an_echo_of_the_prompt_is_no_summary(form):
    client = canned(lambda body: reply(form(body["messages"][0]["content"])))
    with pytest.raises(CompactionError, match="repeats the instructions"):
        await SummaryCompactor(client, "m").compact(TRIP)


async def test_a_model_that_keeps_the_form_cannot_decline_in_words_that_we_do_not_know():
    declined = "Passport details such as those of Marta Sousa for Lisbon are best left unrecorded."
    long = " ".join([GOOD] * 8)
    replies = [*[marked(GOOD)] * 3, declined, marked(GOOD), long, GOOD]
    compactor, _ = answering(*map(reply, replies))
    for _ in range(3):
        await compactor.compact(TRIP)
    with pytest.raises(CompactionError, match="out of form"):
        await compactor.compact(TRIP)
    # A long reply without markers shows that the model has changed, and short ones pass again.
    assert [stored(await compactor.compact(TRIP)) for _ in range(3)] == [GOOD, long, GOOD]


@pytest.mark.parametrize("ending", ["max_tokens", "refusal", "model_context_window_exceeded"])
async def test_claudes_own_compaction_must_finish_too(ending):
    block = {"type": "compaction", "content": HALF, "signature": "x"}
    with pytest.raises(CompactionError):
        await AnthropicCompactor(claude_client(content=[block], stop_reason=ending), "m").compact(
            TRIP
        )


@pytest.mark.parametrize("fault", [{"status": "incomplete"}, {"error": {"message": "upstream"}}])
async def test_and_so_must_openais(fault):
    body = {"output": [{"type": "compaction", "encrypted_content": "x"}], **fault}
    with pytest.raises(CompactionError, match="did not finish"):
        await OpenAICompactor(canned(lambda _: httpx2.Response(200, json=body)), "m").compact(TRIP)
