"""Chat Completions and Anthropic Messages get the same guarantees as Responses items."""

import json

import httpx2
import pytest

from coordinator import (
    AnthropicCompactor,
    CompactionError,
    InvalidItem,
    SummaryCompactor,
)
from coordinator.testing import (
    Fault,
    Rejection,
    check_chat,
    check_messages,
    folded_texts,
    function_call,
    message,
    reasoning,
    texts,
)
from tests.support import assistant, chat, kinds, user

pytestmark = pytest.mark.anyio

CHECK = {"chat": check_chat, "anthropic": check_messages}


def calls(api, *ids):
    if api == "chat":
        function = {"name": "f", "arguments": "{}"}
        made = [{"id": id, "type": "function", "function": function} for id in ids]
        return {"role": "assistant", "content": None, "tool_calls": made}
    return assistant([{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in ids])


def results(api, *ids, text="done"):
    if api == "chat":
        return [{"role": "tool", "tool_call_id": id, "content": text} for id in ids]
    return [user([{"type": "tool_result", "tool_use_id": id, "content": text} for id in ids])]


@pytest.fixture(params=["chat", "anthropic"])
def api(request):
    return request.param


@pytest.fixture
def anthropic(service):
    return service.anthropic_client()


@pytest.fixture
def target(api, client, anthropic):
    """The client and options for `respond`."""
    if api == "chat":
        return client, {"model": "m", "api": "chat"}
    return anthropic, {"model": "m", "max_tokens": 100}


def call_ids(api, reply):
    if api == "chat":
        return [call.id for call in reply.choices[0].message.tool_calls or ()]
    return [block.id for block in reply.content if block.type == "tool_use"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_recorded_conversations_stay_valid_when_compacted_after_each_message(
    open_host, service, target, api, recordings
):
    file = recordings / {"chat": "chat.jsonl", "anthropic": "anthropic/conversations.jsonl"}[api]
    async with open_host(":memory:", compactor=SummaryCompactor(target[0], "s")) as host:
        # A compaction for each message is slow. The property tests go through every conversation.
        for line in file.read_text().splitlines()[::3]:
            record = json.loads(line)
            session, items = host.session(record["session_id"]), record["items"]
            for count, item in enumerate(items, 1):
                await session.add_items([item])
                await session.compact()
                # A system message that is added straight after a summary is placed when it is sent.
                if is_valid(api, items[:count]) and item["role"] != "system":
                    CHECK[api](await session.get_items())
                async with session.turn(api=api) as turn:
                    assert count == 1 or is_valid(api, turn.input)
            assert await session.transcript() == items
    assert service.rejections == []


def is_valid(api, messages):
    try:
        CHECK[api](messages)
    except Rejection:
        return False
    return True


async def test_only_the_copy_that_is_sent_is_mended(open_host, api):
    stored = [
        *(user("q"), calls(api, "a", "never"), *results(api, "a"), *results(api, "orphan")),
        *(user("again"), calls(api, "a"), user("early"), *results(api, "a", text="late")),
    ]
    async with open_host() as host:
        await host.session("s").add_items(stored)
        async with host.session("s").turn() as turn:
            CHECK[api](turn.input)
            assert texts(turn.input)[-2:] == ["late", "early"]
        assert await host.session("s").get_items() == stored


async def test_chat_calls_that_share_an_id_pair_by_position(open_host, client):
    turn = [user("q"), calls("chat", "", ""), *results("chat", "", "")]
    async with open_host(compactor=SummaryCompactor(client, "s")) as host:
        session = host.session("s")
        await session.add_items([*turn, *turn[:-1]])
        await session.compact()
        await session.add_items(turn[-1:])
        check_chat(window := await session.get_items())
        assert window[-4:] == turn


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize("compactor", ["summary", "native", "down"])
async def test_a_long_tool_turn_fits_a_small_context(
    open_host, service, target, api, own_loop, compactor
):
    if (api, compactor) == ("chat", "native"):
        pytest.skip("Chat Completions has no compaction of its own")
    client, options = target
    service.context_tokens, service.alternating_roles = 4_000, True
    thinking = [reasoning()] * (api == "anthropic")
    service.script(*[[*thinking, function_call("f"), function_call("f")]] * 20)
    service.fail("chat", Fault.SERVER_ERROR, times=99 * (compactor == "down"))
    folder = (AnthropicCompactor if compactor == "native" else SummaryCompactor)(client, "s")
    async with open_host(compactor=folder, context_tokens=4_000 if own_loop else None) as host:
        session = host.session("s")
        await session.add_items(chat(2))
        async with session.turn("the task") as turn:
            for n in range(21):
                if not own_loop:
                    reply = await turn.respond(client, **options)
                elif api == "chat":
                    reply = await client.chat.completions.create(model="m", messages=turn.input)
                else:
                    betas = ["compact-2026-09-04"]
                    reply = await client.beta.messages.create(
                        **options, messages=turn.input, betas=betas
                    )
                if own_loop:
                    await turn.record(reply, sent=turn.input)
                if ids := call_ids(api, reply):
                    await turn.add_items(results(api, *ids, text=f"page {n} " + "text " * 300))
        status = await session.status()
        assert (status.checkpoints > 1, status.withheld) == (compactor != "down", 0)
    last = service.requests("create")[-1]["messages"]
    assert "the task" in texts(last)
    assert {r.code for r in service.rejections if "long" not in r.message} <= {
        "context_length_exceeded"
    }
    if compactor != "down":
        assert all(f"page {n} " in str([last, folded_texts(last)]) for n in range(20))


async def test_thinking_is_kept_while_its_prefix_stands(open_host, service, anthropic):
    def thoughts():
        return str(service.requests("create")[-1]["messages"]).count("'type': 'thinking'")

    service.reasoning = True
    async with open_host(compactor=SummaryCompactor(anthropic, "s"), trigger_items=4) as host:
        counts = []
        for n in range(7):
            await host.session("s").respond(anthropic, f"q{n}", model="m", max_tokens=99)
            counts.append(thoughts())
            await host.idle()
    assert (counts, service.rejections) == ([0, 1, 2, 3, 0, 1, 2], [])


async def test_threshold_compaction_becomes_a_checkpoint(open_host, service, anthropic):
    edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50_000}}
    options = {"context_management": {"edits": [edit]}, "betas": ["compact-2026-01-12"]}
    async with open_host(compactor=SummaryCompactor(anthropic, "s")) as host:
        session = host.session("s")
        await session.add_items(chat(3, padding=80_000))
        await session.respond(anthropic, "q", model="m", max_tokens=99, **options)
        assert kinds(await session.get_items()) == ["assistant", "user", "assistant", "assistant"]
        assert "'compaction'" not in str(await session.transcript())
        await session.respond(anthropic, "next", model="m", max_tokens=99)
        assert "q0" in folded_texts(service.requests("create")[-1]["messages"])
    assert (service.calls["chat"], service.rejections) == (0, [])


@pytest.mark.parametrize("name", ["end_to_end", "round_trip", "usage_with_cache"])
async def test_recorded_compaction_exchanges_replay(open_host, anthropic, recordings, name):
    exchanges = json.loads((recordings / f"anthropic/anthropic_compaction_{name}.json").read_text())
    for number, exchange in enumerate(exchanges):
        request, reply = exchange["request"], exchange["response"]
        if not isinstance(reply, dict):  # an event stream
            canned = httpx2.Response(200, text=reply, headers={"content-type": "text/event-stream"})
            http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _, r=canned: r))
            beta = anthropic.with_options(http_client=http).beta
            async with beta.messages.stream(model="m", max_tokens=9, messages=[]) as stream:
                reply = (await stream.get_final_message()).to_dict()
        summaries = [b for b in reply["content"] if b["type"] == "compaction" and b["content"]]
        async with open_host() as host:
            session = host.session(str(number))
            async with session.turn(request["messages"]) as turn:
                assert turn.input == request["messages"]
                await turn.record(reply, sent=request["messages"])
            window = await session.get_items()
            assert (await session.status()).checkpoints == len(summaries)
        assert [b["content"] for b in summaries] == [
            b["content"] for b in window[0]["content"] if summaries
        ]


async def test_markers_and_a_leading_system_message_are_made_valid(open_host):
    marked = [{"type": "text", "text": "q", "cache_control": {"type": "ephemeral"}}]
    turn = [user(marked), calls("anthropic", "a"), *results("anthropic", "a"), assistant("a")]
    async with open_host() as host:
        await host.session("s").add_items([{"role": "system", "content": "rules"}, *turn * 6])
        async with host.session("s").turn() as turn:
            check_messages(turn.input)
            assert "cache_control" in turn.input[-4]["content"][0]


async def test_a_streamed_reply_is_recorded_without_the_helpers_fields(
    open_host, service, target, api
):
    client, _ = target
    service.script([message("hm"), function_call("f", {"a": 1})])
    async with open_host() as host, host.session("s").turn("q") as turn:
        if api == "chat":
            async with client.chat.completions.stream(model="m", messages=turn.input) as stream:
                reply = await stream.get_final_completion()
        else:
            async with client.messages.stream(
                model="m", max_tokens=9, messages=turn.input
            ) as stream:
                reply = await stream.get_final_message()
        await turn.record(reply, sent=turn.input)
        sent = [*turn.input, *results(api, *call_ids(api, reply))]
        CHECK[api](sent)
        await turn.record(reply.to_dict() | {"usage": None}, sent=sent)
        stored = await host.session("s").transcript()
    assert stored[:3] == sent and "parsed" not in str(stored)


async def test_a_compactor_for_another_api_says_so_before_any_call(open_host, service, target, api):
    client, options = target
    async with open_host() as host:
        await host.session("s").respond(client, "only plain text", **options)
        with pytest.raises(CompactionError, match=f"{api} items, which OpenAICompactor cannot"):
            await host.session("s").compact()
    assert service.calls["compact"] == 0


@pytest.mark.parametrize(
    ("item", "adapter"),
    [
        ({"type": "human", "data": {"content": "q"}}, "CompactionMiddleware"),
        ({"type": "ai", "content": "a", "additional_kwargs": {}}, "CompactionMiddleware"),
        ({"lc": 1, "type": "constructor", "id": ["x"], "kwargs": {}}, "CompactionMiddleware"),
        ({"kind": "request", "parts": []}, "BackgroundCompaction"),
    ],
)
async def test_a_frameworks_messages_point_to_its_adapter(open_host, item, adapter):
    async with open_host() as host:
        with pytest.raises(InvalidItem, match=adapter):
            await host.session("s").add_items([item])
