"""What `SummaryCompactor` and `AnthropicCompactor` send, accept and keep."""

import base64
import json
import random

import anthropic
import httpx2
import pytest

from coordinator import (
    AnthropicCompactor,
    CompactionError,
    ContextOverflow,
    InvalidInput,
    OpenAICompactor,
    Reason,
    Skipped,
    SummaryCompactor,
    Usage,
)
from coordinator.dialects.anthropic.rules import ON_DEMAND_BETA
from coordinator.testing import Fault, check_chat, check_messages, check_window, folded_texts
from tests.support import assistant, chat, output, user
from tests.support.canned import (
    BUSY,
    GOOD,
    TOO_LONG,
    TRIP,
    TRIP_IN_CHINESE,
    answering,
    canned,
    reply,
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("make", ["client", "anthropic_client"])
async def test_a_summary_is_valid_in_every_grammar_and_folds_again(service, make):
    compactor = SummaryCompactor(getattr(service, make)(), "m")
    first = await compactor.compact(TRIP)
    second = await compactor.compact([*first.items, *TRIP_IN_CHINESE])
    window = [*second.items, user("next")]
    check_window(window)
    check_chat(window, alternating_roles=True)
    check_messages(window)
    assert "".join(folded_texts(window)).count(TRIP[0]["content"]) == 1
    assert (first.usage + second.usage).total_tokens == service.billed["chat"]
    assert "language" in json.dumps(service.requests("chat")[0])


@pytest.mark.parametrize("history", [TRIP, TRIP_IN_CHINESE])
@pytest.mark.parametrize(
    "refusal",
    [
        "I'm sorry, but I can't help with that request.",
        "Desculpe, mas não posso ajudar com esse pedido.",
        "Es tut mir leid, aber ich kann diese Anfrage nicht bearbeiten.",
        "抱歉。我无法帮您处理这个请求。",
        "Sure! Please provide the conversation that you would like summarised.",
    ],
)
async def test_a_refusal_is_a_billed_failure_and_the_retry_differs(history, refusal):
    compactor, sent = answering(reply(refusal))
    for _ in range(3):
        with pytest.raises(CompactionError, match="declined") as caught:
            await compactor.compact(history)
        assert caught.value.usage == Usage(10, 5, model="m")
    assert len({json.dumps(body) for body in sent}) == 3


@pytest.mark.parametrize(
    ("history", "text"),
    [
        (TRIP, GOOD),
        (TRIP, "A viagem de Marta Sousa ficou marcada: voo TP1342, por 860 euros."),
        (TRIP, f"Sorry, I can't be sure of the year. {GOOD}"),
        (TRIP_IN_CHINESE, "用户预订了去里斯本的航班和酒店。对花生过敏。"),
        (chat(2), "They talked."),
    ],
)
async def test_plain_prose_is_accepted(history, text):
    summary = await answering(reply(text))[0].compact(history)
    assert text in summary.items[0]["content"]


async def test_a_summary_longer_than_its_input_is_a_failure():
    with pytest.raises(CompactionError, match="no shorter"):
        await answering(reply(GOOD * 30))[0].compact(TRIP * 4)


@pytest.mark.parametrize(
    "content",
    [
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]},
            {"type": "text", "text": GOOD},
        ],
        f"<think>hm</think>{GOOD}",
        f"hm\n</think>\n{GOOD}",
    ],
)
async def test_thinking_is_left_out(content):
    summary = await answering(reply(content))[0].compact(TRIP)
    assert summary.items[0]["content"].endswith(f'\n"{GOOD}"')


async def test_a_model_that_thinks_its_tokens_away_is_given_more():
    compactor, sent = answering(reply("", "length", reasoning_content="hm"), reply(GOOD))
    assert (await compactor.compact(TRIP)).usage.calls == 2
    assert sent[1]["max_tokens"] > sent[0]["max_tokens"] + 4_000


async def test_a_limit_that_the_model_refuses_is_lowered():
    error = {"message": "max_tokens is too large: 4096. This model supports at most 2048."}
    compactor, sent = answering(httpx2.Response(400, json={"error": error}), reply(GOOD))
    await compactor.compact(TRIP * 60)
    assert [body["max_tokens"] for body in sent] == [4_096, 2_048]


async def test_the_limit_takes_the_name_that_the_model_wants():
    error = {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}
    compactor, sent = answering(httpx2.Response(400, json={"error": error}), reply(GOOD))
    await compactor.compact(TRIP)
    await compactor.compact(TRIP)
    assert ["max_tokens" in body for body in sent] == [True, False, False]
    compactor, sent = answering(reply(GOOD), max_completion_tokens=77)
    await compactor.compact(TRIP)
    assert sent[0]["max_completion_tokens"] == 77 and "max_tokens" not in sent[0]


@pytest.mark.parametrize("reserves_the_reply", [False, True])
async def test_a_small_context_works_by_default(open_host, reserves_the_reply):
    context, read = 2_048, []

    def answer(body):
        record, most = body["messages"][1]["content"], body["max_tokens"]
        tokens = len(json.dumps(body["messages"])) // 3
        reserved = most if reserves_the_reply else 0
        if tokens + reserved > context:
            said = (
                f"This model's maximum context length is {context} tokens. However, you requested "
                f"{tokens + reserved} tokens ({tokens} in the messages, "
                f"{reserved} in the completion)."
            )
            return httpx2.Response(400, json={"error": {"message": said}})
        wanted = int(record.rpartition("at most ")[2].split()[0]) * 2
        written = min(wanted, most, context - tokens)
        if written < wanted:
            return reply("cut", "length", tokens, written)
        read.append(record)
        return reply((GOOD * 99)[: written * 3], "stop", tokens, written)

    items = [item for n in range(60) for item in (user(f"step {n}."), *TRIP[1:])]
    async with open_host(compactor=SummaryCompactor(canned(answer), "m")) as host:
        await host.session("s").add_items(items)
        await host.session("s").compact()
        assert len(await host.session("s").get_items()) == 4  # the summary and the kept words
    assert all(f"step {n}." in "".join(read) for n in range(60))


async def test_media_and_opaque_state_are_never_sent():
    short, long = "QUJDREVG" * 8, base64.b64encode(random.Random(0).randbytes(3_000)).decode()
    source = {"type": "base64", "media_type": "image/png", "data": short}
    items = [
        {"type": "image_generation_call", "id": "ig", "result": short},
        {"type": "reasoning", "encrypted_content": short},
        user([{"type": "input_image", "image_url": f"data:image/png;base64,{short}"}]),
        user([{"type": "input_audio", "input_audio": {"data": short}}]),
        user([{"type": "tool_result", "content": [{"type": "image", "source": source}]}]),
        assistant(
            [{"type": "thinking", "signature": short}, {"type": "redacted_thinking", "data": short}]
        ),
        assistant([{"type": "tool_use", "input": {"signature": "f(x)"}}]),
        output("c", json.dumps({"screenshot": long, "gene": "ACGT" * 500})),
    ]
    compactor, sent = answering(reply("A screenshot, a gene and binary data: an image."))
    await compactor.compact(items)
    record = sent[0]["messages"][1]["content"]
    assert short not in record and long[:50] not in record
    assert "f(x)" in record and "ACGT" * 500 in record


async def test_anthropic_compaction_replays_and_folds_again(service):
    service.reasoning = True
    client = service.anthropic_client()
    options = {"model": "m", "max_tokens": 99, "system": "s", "betas": [ON_DEMAND_BETA]}
    compactor = AnthropicCompactor(client, "m")
    window = [assistant([{"type": "compaction", "content": "by threshold"}])]
    for question in "ab":
        window = (await compactor.compact(window)).items
        window.append(user(question))
        answer = await client.beta.messages.create(messages=window, **options)
        window.append(assistant([block.to_dict() for block in answer.content]))
    summary = await compactor.compact(window)
    assert [text for text in folded_texts(summary.items) if "Reply" not in text] == [
        "by threshold",
        "a",
        "b",
    ]
    assert summary.usage.input_tokens > 0 and service.rejections == []


async def test_anthropic_failures(service):
    compactor = AnthropicCompactor(service.anthropic_client(), "m")
    service.fail("compact", Fault.EMPTY)
    service.fail("compact", Fault.RATE_LIMIT, retry_after=7)
    service.fail("compact", Fault.DISCONNECT)
    errors = []
    for _ in range(3):
        with pytest.raises(CompactionError) as caught:
            await compactor.compact(TRIP)
        errors.append(caught.value)
    assert errors[0].usage.total_tokens == service.billed["compact"] > 0
    assert [(e.permanent, e.retry_after) for e in errors[1:]] == [(False, 7), (False, None)]
    service.context_tokens = 5
    with pytest.raises(ContextOverflow):
        await compactor.compact(TRIP)


async def test_usage_counts_the_cache_and_names_the_model():
    spent = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    block = {"type": "compaction", "content": "s", "signature": "x"}
    body = {"model": "claude", "content": [block], "usage": {"iterations": [spent, spent]}}
    body["stop_reason"] = "compaction"
    http = httpx2.AsyncClient(
        transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=body))
    )
    client = anthropic.AsyncAnthropic(api_key="-", base_url="http://127.0.0.1", http_client=http)
    first = (await AnthropicCompactor(client, "m").compact(TRIP)).usage
    assert first == Usage(642, 0, 1, 40, "claude", 600)

    usage = {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 4}}
    compacted = {"output": [{"type": "compaction", "encrypted_content": "x"}], "usage": usage}
    compactor = OpenAICompactor(canned(lambda _: httpx2.Response(200, json=compacted)), "gpt")
    assert first + (await compactor.compact(TRIP)).usage + Usage() == Usage(
        651, 0, 3, 44, "gpt", 600
    )


def test_accounts_and_wrong_clients(service):
    def account(kind=SummaryCompactor, **options):
        return kind(service.client(**options), "m").account

    assert account() == account(OpenAICompactor)
    assert len({account(), account(api_key="secret"), account(base_url="http://127.0.0.1")}) == 3
    assert "secret" not in repr(account(api_key="secret"))
    for kind, client in [
        (AnthropicCompactor, service.client()),
        (OpenAICompactor, service.anthropic_client()),
        (SummaryCompactor, anthropic.Anthropic(api_key="-", base_url="http://127.0.0.1")),
    ]:
        with pytest.raises(InvalidInput, match="Async"):
            kind(client, "m")


async def test_a_server_that_states_its_limit_is_only_busy_when_it_fails(open_host):
    compactor, sent = answering(TOO_LONG, BUSY, reply(GOOD))
    async with open_host(compactor=compactor) as host:
        session = host.session("s")
        await session.add_items(TRIP)
        assert await session.compact() == Skipped(Reason.SERVER_BUSY)
        assert (len(sent), (await session.status()).last_error) == (2, None)
        assert (await session.compact()).covers == len(TRIP)


async def test_a_server_that_may_be_busy_gets_less_and_is_not_given_up(open_host):
    compactor, sent = answering(BUSY)
    async with open_host(compactor=compactor) as host:
        await host.session("s").add_items(TRIP)
        with pytest.raises(CompactionError, match="just now") as failure:
            await host.session("s").compact()
    assert not failure.value.permanent
    assert len(json.dumps(sent[1])) < len(json.dumps(sent[0]))
