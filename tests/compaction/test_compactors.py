"""What the built-in compactors send, and what is made of their replies."""

import json

import httpx2
import openai
import pytest

from coordinator import (
    CompactionError,
    ContextOverflow,
    InvalidInput,
    OpenAICompactor,
    SummaryCompactor,
    UnreadableSummary,
    compact_context,
    has_compaction,
    is_compaction,
    trim,
)
from coordinator.testing import Fault, check_window, folded_texts, texts
from tests.support import assert_nothing_lost, assistant, call, chat, kinds, output, user
from tests.support.canned import canned

pytestmark = pytest.mark.anyio


def tool(name, **more):
    return {"type": "function", "name": name, **more}


def defined(name):
    return {"definition": tool(name, parameters={})}


def update(**settings):
    return {"type": "configuration_update", **settings}


@pytest.mark.parametrize("retain", ["none", "user", "messages"])
async def test_instructions_tools_and_configuration_survive_once(
    open_host, service, client, retain
):
    service.retain, service.reasoning = retain, True
    system = {"role": "system", "content": "rules"}
    developer = {"role": "developer", "content": "more rules"}
    declared = {"type": "additional_tools", "role": "developer", "tools": [tool("f")]}
    updates = [
        update(reasoning={"effort": "low"}, tools={"add": [defined("a"), defined("b")]}),
        update(text={"format": {"type": "text"}}, tools={"remove": [tool("b")]}),
        update(reasoning={"effort": "high"}, tools={"add": [{"reference": tool("a")}]}),
    ]
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([developer, declared])
        for change in updates:
            await session.respond(client, [system, change, user("q")], model="m")
            await session.compact()
        window = await session.get_items()
        await assert_nothing_lost(session)
    assert window[:2] == [developer, system]
    assert kinds(window).count("system") == 1
    assert window[-2:] == [
        declared,
        update(
            reasoning={"effort": "high"},
            text={"format": {"type": "text"}},
            tools={"add": [defined("a")], "remove": [tool("b")]},
        ),
    ]
    assert service.rejections == []


async def test_a_retained_image_is_valid_to_send(open_host):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}
    async with open_host() as host:
        await host.session("s").add_items([user([image]), assistant("a cat")])
        await host.session("s").compact()
        window = await host.session("s").get_items()
    assert window[0]["content"] == [image]
    check_window(window)


async def test_options_pass_through_to_an_azure_deployment(open_host, service):
    options = {"instructions": "be brief", "tools": [tool("f")], "safety_identifier": "u1"}
    async with service.serve() as url:
        azure_url = url.replace("/v1", "/openai/v1")
        async with openai.AsyncOpenAI(api_key="-", base_url=azure_url) as client:
            compactor = OpenAICompactor(client, "my-deployment", extra_body={"x": 1}, **options)
            async with open_host(compactor=compactor) as host:
                await host.session("s").add_items(chat(1))
                await host.session("s").compact()
    sent = {"model": "my-deployment", "input": chat(1), "x": 1, **options}
    assert service.requests("compact") == [sent]


async def test_compact_context(service, client):
    system = {"role": "system", "content": "rules"}
    result = await compact_context(client, "m", [system, *chat(1), call("open")])
    assert kinds(result.items) == ["system", "user", "compaction", "function_call"]
    assert result.usage.total_tokens == service.billed["compact"]
    with pytest.raises(openai.BadRequestError):
        await client.responses.create(
            model="m", input="q", previous_response_id=result.compaction_response_id
        )

    assert folded_texts((await compact_context(client, "m", "text")).items) == ["text"]
    response = await client.responses.create(model="m", input="q")
    by_id = await compact_context(client, "m", previous_response_id=response.id)
    assert folded_texts(by_id.items) == ["q", response.output_text]
    for items, response_id in [(None, None), ("q", response.id), ([], None)]:
        with pytest.raises(InvalidInput):
            await compact_context(client, "m", items, previous_response_id=response_id)


def test_trim_and_friends():
    summary = {"type": "compaction", "id": "cmp_1", "encrypted_content": "x"}
    model = openai.types.responses.ResponseCompactionItem(**summary)
    assert is_compaction(summary) and is_compaction(model) and not is_compaction(user("q"))
    assert has_compaction([user("q"), model]) and not has_compaction(chat(1))
    assert trim([user("a"), summary, user("b"), model, user("c")]) == [model, user("c")]
    assert trim(chat(2)) == chat(2)


@pytest.mark.parametrize("known", [False, True])
async def test_a_chat_model_is_shown_everything_and_its_summary_has_no_authority(
    open_host, service, client, known
):
    service.compact_context_tokens = 4_000
    items = [*chat(30, padding=1_000), user("q"), call("c", "[1]"), output("c", "result")]
    size = 3_000 if known else None
    compactor = SummaryCompactor(client, "llama", prompt="Sum up.", max_input_tokens=size)
    async with open_host(compactor=compactor) as host:
        await host.session("s").add_items(items)
        await host.session("s").compact()
        window = await host.session("s").get_items()
    assert (kinds(window), window[-1]) == (["user", "assistant"] * 2 + ["user"], user("q"))
    record = "".join(folded_texts(window))
    assert all(text in record for text in texts(items))
    assert {body["messages"][0]["content"] for body in service.requests("chat")} == {"Sum up."}


@pytest.mark.parametrize("fault", [Fault.EMPTY, Fault.CUT_OFF, Fault.ERROR_TEXT])
async def test_an_empty_or_cut_off_summary_is_a_failure(open_host, service, client, fault):
    service.fail("chat", fault)
    async with open_host(compactor=SummaryCompactor(client, "llama")) as host:
        await host.session("s").add_items(chat(1))
        with pytest.raises(CompactionError):
            await host.session("s").compact()
        assert await host.session("s").get_items() == chat(1)


async def test_a_server_that_truncates_silently_is_sent_less(open_host):
    read = []

    def reply(body):
        record = body["messages"][1]["content"][-4_096 * 4 :]
        read.append(record)
        choice = {"finish_reason": "stop", "message": {"content": "<think>hm</think> summary"}}
        usage = {"prompt_tokens": len(record) // 4, "completion_tokens": 1}
        return httpx2.Response(200, json={"choices": [choice], "usage": usage})

    items = chat(40, padding=1_000)
    async with open_host(compactor=SummaryCompactor(canned(reply), "llama")) as host:
        await host.session("s").add_items(items)
        await host.session("s").compact()
        assert (await host.session("s").get_items())[0]["content"].endswith('\n"summary"')
    assert all(json.dumps(text) in "".join(read) for text in texts(items))


def completion(text, prompt_tokens):
    choice = {"finish_reason": "stop", "message": {"content": text}}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 1}
    return httpx2.Response(200, json={"choices": [choice], "usage": usage})


@pytest.mark.parametrize(("bytes_per_token", "calls"), [(3, 1), (4, 1), (9, 2)])
@pytest.mark.parametrize("tokens", [4_090, 4_096, 8_194])
async def test_an_honest_count_near_a_power_of_two_is_believed(tokens, bytes_per_token, calls):
    sizes = []

    def reply(body):
        sizes.append(len(body["messages"][1]["content"]))
        return completion("summary", tokens + (sizes[-1] - sizes[0]) // bytes_per_token)

    text = "x" * (tokens * bytes_per_token)
    summary = await SummaryCompactor(canned(reply), "llama").compact([user(text)])
    assert summary.usage.calls == len(sizes) == calls


@pytest.mark.parametrize("context", [20_000, 17_777, 4_096])
@pytest.mark.parametrize("excess", [1.02, 1.5, 3])
async def test_a_server_that_keeps_half_of_its_context_is_noticed(context, excess):
    def reply(body):
        tokens = int(len(body["messages"][1]["content"]) / 2.5)
        return completion("summary", tokens if tokens <= context else context // 2 + 2)

    compactor = SummaryCompactor(canned(reply), "llama")
    with pytest.raises(ContextOverflow, match="only part"):
        await compactor.compact([user("x" * int(context * 2.5 * excess))])
    await compactor.compact([user("x" * context * 2)])


@pytest.mark.parametrize("kind", [OpenAICompactor, SummaryCompactor])
@pytest.mark.parametrize(
    ("status", "error", "headers", "permanent", "pause"),
    [
        (503, {}, {"retry-after": "40"}, False, 40),
        (503, {}, {}, False, None),
        (429, {}, {}, False, 1),
        (429, {"code": "insufficient_quota"}, {"retry-after": "40"}, True, None),
        (429, {"type": "insufficient_quota"}, {}, True, None),
    ],
)
async def test_when_to_try_again(kind, status, error, headers, permanent, pause):
    client = canned(lambda _: httpx2.Response(status, json={"error": error}, headers=headers))
    with pytest.raises(CompactionError) as caught:
        await kind(client, "m").compact(chat(1))
    assert (caught.value.permanent, caught.value.retry_after) == (permanent, pause)


async def test_moving_to_another_provider_needs_a_rebuild(open_host, client):
    async with open_host() as host:
        await host.session("s").add_items(chat(2))
        await host.session("s").compact()
    async with open_host(compactor=SummaryCompactor(client, "llama"), auto_rebuild=False) as host:
        await host.session("s").add_items(chat(1, 2))
        with pytest.raises(UnreadableSummary, match="rebuild"):
            await host.session("s").compact()
        await host.session("s").rebuild()
        assert '"a0"' in "".join(folded_texts(await host.session("s").get_items()))


def recorded_exchanges(recordings):
    files = sorted((recordings / "compact").glob("*.json"))
    return [exchange for path in files for exchange in json.loads(path.read_text())["exchanges"]]


async def test_recorded_replies_are_replayed_as_they_came(open_host, recordings):
    exchanges = [e for e in recorded_exchanges(recordings) if e["url"].endswith("/compact")]
    assert exchanges
    for number, exchange in enumerate(exchanges):
        reply = exchange["response"]
        client = canned(lambda _, reply=reply: httpx2.Response(200, json=reply))
        async with open_host(compactor=OpenAICompactor(client, "m")) as host:
            session = host.session(str(number))
            await session.add_items(exchange["request"]["input"] or chat(1))
            assert (await session.compact()).usage.total_tokens == reply["usage"]["total_tokens"]
            async with session.turn() as turn:
                assert turn.input == reply["output"]


async def test_recorded_server_side_compactions_become_checkpoints(open_host, recordings):
    applied = 0
    async with open_host(kept_tokens=0) as host:
        for number, exchange in enumerate(recorded_exchanges(recordings)):
            reply = exchange["response"]
            if isinstance(reply, str):
                reply = json.loads(reply.rpartition("data: ")[2])["response"]
            if exchange["url"].endswith("/responses") and has_compaction(reply["output"]):
                async with host.session(str(number)).turn(exchange["request"]["input"]) as turn:
                    await turn.record(reply, sent=turn.input)
                    assert turn.input == trim(reply["output"])
                    applied += 1
    assert applied == 2


async def test_recorded_conversations_compact_into_valid_windows(open_host, service, recordings):
    async with open_host() as host:
        for line in (recordings / "conversations.jsonl").read_text().splitlines():
            conversation = json.loads(line)
            session = host.session(conversation["session_id"])
            await session.add_items([*conversation["items"], *chat(1)])
            await session.compact()
            await assert_nothing_lost(session)
    assert service.rejections == []
