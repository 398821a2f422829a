"""Streams, whole and cut at every event, against the clients' own accumulators."""

import copy
import json

import anyio
import httpx2
import openai
import pytest
from anthropic.lib.streaming._beta_messages import accumulate_event
from anthropic.types import Message
from anthropic.types.beta import BetaMessage
from openai._models import construct_type
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses._responses import ResponseStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from coordinator.dialects.anthropic.stream import AnthropicAssembler
from coordinator.dialects.chat.stream import ChatAssembler
from coordinator.dialects.encoding import plain
from coordinator.dialects.responses.stream import ResponsesAssembler
from coordinator.sending import native
from coordinator.testing import function_call, message, reasoning
from coordinator.testing.service import check_messages, check_window, messages_replies, streaming
from tests.dialects.pure.events import (
    FALLBACK,
    HEAD,
    HOSTED,
    OPENING,
    RESULT,
    SEARCH,
    TEXT,
    THINKING,
    USE,
    all_stopped,
    assistant,
    block,
    change,
    ending,
    event,
    output_of,
    reply_to,
    start,
    stop,
    without_id,
)
from tests.support import output, user


def read_reply(reply):
    return native.read_reply(reply)[1]


def decoded(sse):
    return [json.loads(line[5:]) for line in sse.splitlines() if line.startswith("data: {")]


def streamed(endpoint, **body):
    async def read():
        async with endpoint.with_streaming_response.create(model="m", stream=True, **body) as raw:
            return decoded(await raw.text())

    return anyio.run(read)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def spoken(items):
    return "".join(p["text"] for i in items if i["type"] == "message" for p in i["content"])


def compare_responses(events):
    """Yields each cut's items, once they agree with the client's."""
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    assembler, text, complete = ResponsesAssembler(), "", []
    for raw in events[:-1]:
        typed = construct_type(type_=ResponseStreamEvent, value=raw)
        state.handle_event(typed)
        snapshot = state._ResponseStreamState__current_snapshot
        text += assembler.add(raw)
        if raw["type"] == "response.output_item.done":
            complete.append(raw["item"])
        reply = assembler.reply()
        assert (assembler.finished, reply["status"], "id" in reply) == (False, "incomplete", False)
        assert text == snapshot.output_text
        whole = [item for item in reply["output"] if "id" in item]
        rest = reply["output"][len(whole) :]
        assert whole == complete[: len(whole)]
        assert {item["type"] for item in complete[len(whole) :]} <= {"reasoning"}
        assert spoken(rest).strip() == text.removeprefix(spoken(whole)).strip()
        yield read_reply(reply).items
    assert (assembler.add(events[-1]), assembler.finished) == ("", True)
    assert assembler.reply() == events[-1]["response"]


def test_responses_cut_anywhere_can_be_sent_again(service, client):
    service.script(
        [reasoning(), message("Let me look."), reasoning(), function_call("f", {"a": 1})]
    )
    options = {"store": False, "include": ["reasoning.encrypted_content"]}
    events = streamed(client.responses, input="go", **options)
    cuts = {json.dumps(items): items for items in compare_responses(events)}
    assert sorted({len(items) for items in cuts.values()}) == [0, 1, 2, 4]
    for items in cuts.values():
        results = [output(item["call_id"]) for item in items if "call_id" in item]
        streamed(client.responses, input=[user("go"), *items, *results, user("on")], **options)
    assert service.rejections == []
    Response.model_validate(reply_to(ResponsesAssembler, events))
    cut = Response.construct(**reply_to(ResponsesAssembler, events[:8]))
    assert (cut.output_text, cut.model, read_reply(cut).id) == ("Let me l", "m", None)


def test_recorded_responses_streams(recordings):
    recorded = json.loads((recordings / "compact/compact_stateful_mode_stream.json").read_text())
    streams = [decoded(exchange["response"]) for exchange in recorded["exchanges"]]
    assert streams
    for events in streams:
        *_, last = compare_responses(events)
        assert spoken(last) == spoken(events[-1]["response"]["output"])


def test_recorded_responses_items_retold_as_streams(recordings):
    seen = set()
    for conversation in lines_of(recordings / "conversations.jsonl"):
        items = [item for item in conversation["items"] if "id" in item]
        response = {"id": "resp_1", "object": "response", "status": "completed", "output": items}
        events = decoded(streaming.event_stream(response).decode())
        assembler = ResponsesAssembler()
        for raw in events[:-1]:
            assembler.add(raw)
            if kept := assembler.reply()["output"]:
                assert kept[-1]["type"] != "reasoning"
        assembler.add(event("completed", response=response | {"output": []}))
        assert assembler.reply()["output"] == items
        seen |= {item["type"] for item in items}
    assert seen >= {"reasoning", "web_search_call", "mcp_call"}


def test_hosted_work_that_lost_its_reasoning_gets_another_id(service, client):
    service.script([reasoning(), without_id(SEARCH), without_id(SEARCH)])
    events = streamed(client.responses, input="go")
    kept = output_of(events[:-1])
    assert [without_id(item) for item in kept] == [without_id(SEARCH)] * 2
    assert [(item["id"][:3], len(item["id"])) for item in kept] == [("ws_", 35)] * 2
    check_window([user("go"), *kept, user("on")])


def compare_chat(events):
    state, assembler, text = ChatCompletionStreamState(), ChatAssembler(), ""
    for raw in events:
        state.handle_chunk(ChatCompletionChunk.construct(**raw))
        text += assembler.add(raw)
        snapshot = plain(state.current_completion_snapshot)
        theirs = read_reply(snapshot).items
        assert assembler.finished == bool(snapshot["choices"][0]["finish_reason"])
        assert text == (snapshot["choices"][0]["message"]["content"] or "")
        for item in theirs:
            for call in item.get("tool_calls", ()):
                del call["index"]
            if not assembler.finished:
                calls = item.pop("tool_calls", ())
                if whole := [call for call in calls if is_json(call["function"]["arguments"])]:
                    item["tool_calls"] = whole
                item["content"] = item["content"] or None
        expected = [item for item in theirs if item["content"] or "tool_calls" in item]
        assert read_reply(assembler.reply()).items == expected
    return assembler.reply()


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def chat_stream(service, client, script):
    service.script(script)
    options = {"stream_options": {"include_usage": True}}
    return streamed(client.chat.completions, messages=[user("go")], **options)


@pytest.mark.parametrize("words", [[], [message("Let me look.")]])
def test_chat_cut_anywhere(service, client, words):
    script = [reasoning(), *words, function_call("f", {"a": {"b": 1}}), function_call("g")]
    reply = compare_chat(chat_stream(service, client, script))
    completion = ChatCompletion.model_validate(reply)
    assert len(completion.choices[0].message.tool_calls) == 2
    assert completion.usage.total_tokens == service.billed["create"]


def test_recorded_chat_replies_retold_as_streams(recordings, service, client):
    items = lines_of(recordings / "chat.jsonl")[0]["items"]
    replies = [item for item in items if item["role"] == "assistant"]
    assert replies
    for item in replies:
        script = [message(item["content"])] if item.get("content") else []
        for call in item.get("tool_calls") or ():
            script.append(function_call(**call["function"], call_id=call["id"]))
        (ours,) = read_reply(compare_chat(chat_stream(service, client, script))).items
        assert ours["content"] == item.get("content")
        assert ours.get("tool_calls") == item.get("tool_calls")


def accumulated(events):
    """The client's message after each event."""
    snapshot, buffers = None, {}
    for raw in copy.deepcopy(events):
        snapshot = accumulate_event(
            event=raw,
            current_snapshot=snapshot,
            json_bufs=buffers,
            request_headers=httpx2.Headers(),
        )
        yield snapshot


def compare_anthropic(events):
    assembler, text, stopped = AnthropicAssembler(), "", 0
    for raw, snapshot in zip(events, accumulated(events), strict=True):
        text += assembler.add(raw)
        stopped += raw["type"] == "content_block_stop"
        theirs, reply = plain(snapshot), assembler.reply()
        blocks = theirs["content"]
        assert text == "".join(b["text"] for b in blocks if b["type"] == "text")
        assert (assembler.finished, reply["usage"]) == (bool(snapshot.stop_reason), theirs["usage"])
        if not assembler.finished:
            blocks[stopped:] = [b for b in blocks[stopped:] if b.get("text", "").strip()]
            answered = [b.get("tool_use_id") for b in blocks]
            blocks[:] = [b for b in blocks if "_tool_use" not in b["type"] or b["id"] in answered]
            while blocks and blocks[-1]["type"].endswith("thinking"):
                blocks.pop()
            # A result that opens a reply needs the call in the reply before, which we lack here.
            if blocks and "tool_use_id" not in blocks[0]:
                results = [
                    block("tool_result", tool_use_id=b["id"])
                    for b in reply["content"]
                    if b["type"] == "tool_use"
                ]
                check_messages([user("go"), assistant(reply["content"]), user([*results, TEXT])])
        assert read_reply(reply) == read_reply(theirs)
    return assembler.reply()


def test_anthropic_cut_anywhere(service):
    service.script(
        [reasoning(), HOSTED, RESULT, message("Found it."), function_call("f", {"a": 1})]
    )
    events = streamed(service.anthropic_client().messages, messages=[user("go")], max_tokens=99)
    reply = compare_anthropic(events)
    assert len(Message.model_validate(reply).content) == 5
    assert BetaMessage.model_validate(reply).stop_reason == "tool_use"


def test_recorded_anthropic_replies_retold_as_streams(recordings):
    contents = [
        item["content"]
        for conversation in lines_of(recordings / "anthropic/conversations.jsonl")
        for item in conversation["items"]
        if item["role"] == "assistant" and isinstance(item["content"], list)
    ]
    assert contents
    for content in contents:
        whole = HEAD | {"content": content, "stop_reason": "end_turn"}
        events = decoded(messages_replies.event_stream(whole).decode())
        assert compare_anthropic(events)["content"] == content


def test_citations_and_compaction():
    cited = [block("char_location", cited_text=text) for text in "xy"]
    events = [OPENING, start(0, block("compaction", content=None))]
    events += [change(0, "compaction", content="So far", encrypted_content="e"), stop(0)]
    events += [start(1, TEXT), *(change(1, "citations", citation=c) for c in cited)]
    events += [change(1, "text", text="b"), stop(1), ending()]
    compare_anthropic(events)
    assert reply_to(AnthropicAssembler, events)["content"] == [
        block("compaction", content="So far", encrypted_content="e"),
        block("text", text="ab", citations=cited),
    ]


@pytest.mark.parametrize("short", [TEXT, THINKING, USE, block("redacted_thinking", data="x")])
@pytest.mark.parametrize("after", [[], [start(1, FALLBACK), stop(1)]])
def test_a_block_that_the_service_withdraws(short, after):
    events = [OPENING, *all_stopped(TEXT), start(1, short), stop(1, incomplete=True), *after]
    assert "incomplete_content" not in reply_to(AnthropicAssembler, events)
    events.append(ending("max_tokens"))
    *_, theirs = accumulated(events)
    ours = BetaMessage.construct(**reply_to(AnthropicAssembler, events))
    assert read_reply(ours) == read_reply(theirs)
    assert [b.model_dump() for b in ours.incomplete_content or ()] == [
        b.model_dump() for b in theirs.incomplete_content or ()
    ]
