"""Streams, whole and cut at every event, against the clients' own accumulators."""

import copy
import json
import pickle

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

from coordinator import ErrorInReply
from coordinator.dialects.anthropic.stream import AnthropicAssembler
from coordinator.dialects.chat.stream import ChatAssembler
from coordinator.dialects.encoding import plain
from coordinator.dialects.responses.stream import ResponsesAssembler
from coordinator.errors import CoordinatorError
from coordinator.sending import native
from coordinator.testing import function_call, message, reasoning
from coordinator.testing.service import check_messages, check_window, messages_replies, streaming
from tests.support import output, thought, user


def read_reply(reply):
    return native.read_reply(reply)[1]


def fed(kind, events):
    """An assembler that has taken the events, and the text that it gave."""
    before, assembler = copy.deepcopy(events), kind()
    text = "".join([assembler.add(event) for event in events])
    assert assembler.reply() == assembler.reply()
    assert events == before
    return assembler, text


def reply_to(kind, events):
    return fed(kind, events)[0].reply()


def decoded(sse):
    return [json.loads(line[5:]) for line in sse.splitlines() if line.startswith("data: {")]


def streamed(endpoint, **body):
    async def read():
        async with endpoint.with_streaming_response.create(model="m", stream=True, **body) as raw:
            return decoded(await raw.text())

    return anyio.run(read)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


# Responses


def said(text, **fields):
    return message(text) | fields


def cut_message(text, **fields):
    part = {"type": "output_text", "text": text, "annotations": []}
    return message("") | {"status": "incomplete", "content": [part]} | fields


def event(kind, index=None, **fields):
    place = {} if index is None else {"output_index": index}
    return {"type": f"response.{kind}", **place, **fields}


def added(item, index=None):
    return event("output_item.added", index, item=item)


def done(item, index=None):
    return event("output_item.done", index, item=item)


def says(text, index=None, **fields):
    return event("output_text.delta", index, delta=text, **fields)


def all_done(*items):
    return [done(item, index) for index, item in enumerate(items)]


def output_of(events):
    return reply_to(ResponsesAssembler, events)["output"]


def spoken(items):
    return "".join(p["text"] for i in items if i["type"] == "message" for p in i["content"])


def without_id(item):
    return {name: value for name, value in item.items() if name != "id"}


OPEN_MESSAGE = said("", id="msg_1", status="in_progress", content=[])
CALL = function_call("f", {"a": 1}, "c1") | {"id": "fc_1"}
SEARCH = {"type": "web_search_call", "id": "ws_1_a", "status": "completed"}
UNSIGNED = {"type": "reasoning", "id": "rs_0", "summary": []}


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


@pytest.mark.parametrize("status", ["completed", "incomplete"])
@pytest.mark.parametrize("last", [{}, {"output": []}, {"output": None}])
def test_a_last_event_without_output_gets_the_items(status, last):
    usage = {"total_tokens": 7}
    events = [*all_done(UNSIGNED, CALL), added(OPEN_MESSAGE, 2), says("Hi", 2), added(SEARCH, 3)]
    events.append(event(status, response={"id": "resp_1", "usage": usage, **last}))
    assert reply_to(ResponsesAssembler, events) == {
        "id": "resp_1",
        "object": "response",
        "status": status,
        "usage": usage,
        "output": [UNSIGNED, CALL, cut_message("Hi")],
    }


@pytest.mark.parametrize("kind", ["created", "queued", "in_progress"])
def test_a_cut_response_keeps_its_settings(kind):
    opening = event(kind, response={"id": "resp_1", "status": kind, "store": False})
    assert reply_to(ResponsesAssembler, [opening]) == {
        "object": "response",
        "status": "incomplete",
        "error": None,
        "store": False,
        "output": [],
    }


def test_events_without_indexes_go_by_id():
    """As from llama.cpp, which also leaves every item open until the end."""
    first, second = without_id(CALL), without_id(CALL) | {"call_id": "c2"}
    events = [added(OPEN_MESSAGE), added(first | {"arguments": ""}), added(second)]
    events += [says("Hi", item_id="msg_1"), says(".", item_id="msg_1")]
    assert output_of(events) == [cut_message("Hi.")]
    events += [done(second), done(first), done(said("Hi.", id="msg_1"))]
    assert output_of(events) == [said("Hi.", id="msg_1"), first, second]
    assert fed(ResponsesAssembler, events)[1] == "Hi."


def test_an_index_outweighs_an_id_that_changes():
    events = [added(OPEN_MESSAGE | {"phase": "commentary"}, 0), says("a", 0, item_id="x")]
    events += [says("b", 1, item_id="y"), says("c", 0, item_id="y")]
    assert output_of(events) == [cut_message("ac", phase="commentary"), cut_message("b")]


def test_a_cut_message_keeps_its_parts_and_annotations():
    note = {"type": "file_path", "file_id": "f", "index": 0}
    events = [added(OPEN_MESSAGE), says("a", content_index=0), says("b", content_index=1)]
    events += [event("output_text.annotation.added", content_index=1, annotation=note)]
    events += [says(" ", content_index=2), event("refusal.delta", content_index=3, delta="No")]
    events[1:] = [raw | {"item_id": "msg_1"} for raw in events[1:]]
    assembler, text = fed(ResponsesAssembler, events)
    assert text == "ab "
    assert [item["content"] for item in assembler.reply()["output"]] == [
        [
            {"type": "output_text", "text": "a", "annotations": []},
            {"type": "output_text", "text": "b", "annotations": [note]},
            {"type": "refusal", "refusal": "No"},
        ]
    ]


def test_text_that_comes_without_deltas_is_given_once():
    refusal = said("", content=[{"type": "refusal", "refusal": "No"}])
    thinking = UNSIGNED | {"content": [{"type": "output_text", "text": "Hm"}]}
    items = [thinking, said("a"), refusal, said("b")]
    last = event("completed", response={"output": items})
    for events in (
        [last],
        [added(items[1], 1), last],
        [*all_done(*items), done(items[3], 3), last],
    ):
        assembler, text = fed(ResponsesAssembler, events)
        assert (text, assembler.has_output) == ("ab", True)
    assert output_of([*all_done(*items), done(items[3], 3)]) == items[1:]


@pytest.mark.parametrize(
    ("items", "kept"),
    [
        ([thought(1)], []),
        ([thought(1), thought(2), CALL, SEARCH], [thought(1), thought(2), CALL, SEARCH]),
        ([thought(1), UNSIGNED, CALL], [without_id(CALL)]),
        ([UNSIGNED, said("a", id="msg_1"), CALL], [said("a"), without_id(CALL)]),
        ([UNSIGNED, said("a"), thought(1), CALL], [said("a"), thought(1), CALL]),
        ([thought(1), said(" "), said(""), CALL], [without_id(CALL)]),
        ([said(" "), CALL], [CALL]),
        ([thought(1), CALL | {"status": "incomplete"}], []),
        ([CALL | {"arguments": '{"a'}], []),
        ([CALL | {"arguments": ""}], [CALL | {"arguments": ""}]),
        ([UNSIGNED, {"type": "custom_tool_call", "id": "ctc_1"}], [{"type": "custom_tool_call"}]),
        ([UNSIGNED, {"type": "tool_search_call"}], [{"type": "tool_search_call"}]),
        *(
            ([UNSIGNED, {"type": kind, "id": "x"}], [{"type": kind, "id": "x"}])
            for kind in ("compaction", "mcp_approval_request")
        ),
    ],
)
def test_what_a_cut_response_keeps_of_items_that_are_done(items, kept):
    assert output_of(all_done(*items)) == kept


def test_reasoning_that_is_still_open_is_not_kept():
    assert output_of([added(thought(1), 0), done(CALL, 1)]) == [without_id(CALL)]


def test_hosted_work_that_lost_its_reasoning_gets_another_id(service, client):
    service.script([reasoning(), without_id(SEARCH), without_id(SEARCH)])
    events = streamed(client.responses, input="go")
    kept = output_of(events[:-1])
    assert [without_id(item) for item in kept] == [without_id(SEARCH)] * 2
    assert [(item["id"][:3], len(item["id"])) for item in kept] == [("ws_", 35)] * 2
    check_window([user("go"), *kept, user("on")])


# Chat Completions


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def chat_message(*deltas, finish="stop"):
    events = [*(chunk(**delta) for delta in deltas), chunk(finish)]
    return reply_to(ChatAssembler, events)["choices"][0]["message"]


def fragment(arguments=None, name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def tool_call(call_id, name, arguments, **fields):
    function = {"name": name, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function, **fields}


def assistant(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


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


F, G = {"name": "f", "id": "a"}, {"name": "g", "id": "b"}
TWO = [tool_call("a", "f", '{"x":{}}'), tool_call("b", "g", "{}")]


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        pytest.param(
            [
                fragment('{"x":', **F, index=0),
                fragment("{}", **G, index=1),
                fragment("{}}", index=0),
            ],
            TWO,
            id="interleaved",
        ),
        pytest.param(
            [fragment('{"x":', **F), fragment("{}}"), fragment("{", **G), fragment("}")],
            TWO,
            id="no index",
        ),
        pytest.param(
            [fragment('{"x":', **F), fragment("{}", **G), fragment("{}}", id="a")],
            TWO,
            id="interleaved by id",
        ),
        pytest.param(
            [fragment('{"x":{}}', **F, index=0), fragment(**G, index=0), fragment("{}", index=0)],
            TWO,
            id="one index",
        ),
        pytest.param(
            [fragment(text, **F, type="function") for text in ('{"x":', "{}}", "", None)],
            TWO[:1],
            id="everything repeated",
        ),
        pytest.param(
            [fragment('{"x":', **F), fragment("{}}", id="other", index=0)],
            TWO[:1],
            id="a new id on each fragment",
        ),
        *(
            pytest.param(
                [fragment('{"x":', "f", id=blank), fragment("{}}", **F)], TWO[:1], id="a late id"
            )
            for blank in (None, "")
        ),
        pytest.param([fragment('{"x":{}}', **F)] * 2, TWO[:1], id="sent twice"),
        pytest.param(
            [fragment("{}", **F, index=0), fragment("{}", "g", id="a", index=1)],
            [tool_call("a", "f", "{}"), tool_call("a", "g", "{}")],
            id="one id",
        ),
        pytest.param(
            [fragment("{}", "f"), fragment("{}", "f", id=""), fragment(None, "g")],
            [tool_call("", "f", "{}"), tool_call("", "f", "{}"), tool_call("", "g", "")],
            id="neither",
        ),
        pytest.param(
            [fragment(None, "get_", id="a"), fragment("{}", "time"), {"index": 1, "type": "x"}],
            [tool_call("a", "get_time", "{}")],
            id="a name in pieces, and an empty fragment",
        ),
    ],
)
def test_fragments_find_their_call(fragments, calls):
    assert chat_message(*({"tool_calls": [f]} for f in fragments)) == assistant(tool_calls=calls)


def test_custom_calls_are_whole_only_at_the_end():
    calls = [{"id": n, "type": "custom", "custom": {"name": "sh", "input": "l"}} for n in "ab"]
    deltas = [{"tool_calls": calls}, {"tool_calls": [{"custom": {"input": "s"}}]}]
    last = calls[1] | {"custom": {"name": "sh", "input": "ls"}}
    assert chat_message(*deltas) == assistant(tool_calls=[calls[0], last])
    assert chat_message(*deltas, finish=None) == assistant()


@pytest.mark.parametrize("finish", ["stop", None])
def test_a_thought_signature_stays_with_its_call(finish):
    extra = {"extra_content": {"google": {"thought_signature": "sig"}}}
    deltas = [{"tool_calls": [fragment("{}", **F, **extra)]}, {"tool_calls": [extra], **extra}]
    expected = assistant(tool_calls=[tool_call("a", "f", "{}", **extra)], **extra)
    assert chat_message(*deltas, finish=finish) == expected


def block(kind, **fields):
    return {"type": kind, **fields}


@pytest.mark.parametrize(
    ("field", "values", "whole"),
    [
        ("refusal", [None, "I can", "not."], "I cannot."),
        ("reasoning", ["ha", "ha", None], "haha"),
        ("channel", ["analysis"] * 2, "analysis"),
        ("index", [0], None),
        ("role", ["model"], "assistant"),
        ("extra", [{"n": 1, "m": "a"}, {"n": 2, "m": None}], {"n": 2, "m": "a"}),
        ("extra", ["a", ["b"], ["c"]], ["b", "c"]),
        ("extra", ["a", {"b": 1}, "c"], "c"),
        ("extra", [["a", {"n": 1}], [{"text": "b"}]], ["a", {"n": 1}, {"text": "b"}]),
        ("extra", [["a"], [{"text": "b"}]], ["a", {"text": "b"}]),
        ("annotations", [[block("url_citation")]] * 2, [block("url_citation")] * 2),
        (
            "reasoning_details",
            [
                *([block("summary", summary=s, index=0, format="v1", id="r")] for s in "ab"),
                *([block("text", text=t, index=index)] for t, index in ("c0", "d1", "e1")),
                [block("text", signature="s", index="1")],
                [block("encrypted", data="x"), block("encrypted", data="y")],
            ],
            [
                block("summary", summary="ab", index=0, format="v1", id="r"),
                block("text", text="c", index="0"),
                block("text", text="de", index="1", signature="s"),
                *(block("encrypted", data=data) for data in "xy"),
            ],
        ),
        (
            "reasoning_details",
            [[block("summary", summary="a")], [block("text", text="b")]],
            [block("summary", summary="a"), block("text", text="b")],
        ),
        *(
            (
                "thinking_blocks",
                [
                    [block("thinking", thinking=text, signature=signature)]
                    for text, signature in [("a", ""), ("a", ""), (last, "s"), ("b", "t")]
                ],
                [
                    block("thinking", thinking=whole, signature="s"),
                    block("thinking", thinking="b", signature="t"),
                ],
            )
            for last, whole in [("", "aa"), ("aa", "aa"), ("c", "aac")]
        ),
    ],
)
def test_other_fields_merge_by_their_shape(field, values, whole):
    assert chat_message(*({field: value} for value in values)).get(field) == whole


def test_thinking_in_the_content_is_not_reply_text():
    def thinking(text):
        return block("thinking", thinking=[block("text", text=text)])

    deltas = [{"content": [thinking("H")]}, {"content": [thinking("m")]}]
    assert chat_message(*deltas) == assistant([thinking("Hm")])
    deltas += [{"content": [block("text", text="a"), block("text", text="b")]}, {"content": "c"}]
    assert fed(ChatAssembler, [chunk(**delta) for delta in deltas])[1] == "abc"
    assert chat_message(*deltas) == assistant([thinking("Hm"), block("text", text="abc")])
    assert chat_message(*deltas, finish=None) == assistant("abc")


def test_audio_ends_with_its_expiry():
    events = [chunk(audio={"id": "au", "transcript": "H", "data": "AAAA"}), chunk(audio=None)]
    events += [chunk(audio={"id": "au", "transcript": "i", "data": "BBBB", "expires_at": 1})]
    assert reply_to(ChatAssembler, events)["choices"][0]["message"] == assistant()
    audio = {"id": "au", "transcript": "Hi", "data": "AAAABBBB", "expires_at": 9}
    for before, ending in (([], "stop"), ([chunk("length")], "length")):
        last = chunk(audio={"expires_at": 9, "id": None})
        (choice,) = reply_to(ChatAssembler, [*events, *before, last])["choices"]
        assert (choice["message"], choice["finish_reason"]) == (assistant(audio=audio), ending)


SIGNED = [block("thinking", thinking="a", signature="s"), block("redacted", data="x")]
HALF = [block("thinking", thinking="b")]
LEGACY = {"name": "f", "arguments": "{}"}


@pytest.mark.parametrize(
    ("delta", "kept"),
    [
        ({"content": " \n", "reasoning_content": "Hm", "thinking_blocks": SIGNED}, {}),
        ({"refusal": "No"}, {"refusal": "No"}),
        ({"function_call": LEGACY}, {"function_call": LEGACY}),
        ({"content": "a", "function_call": {"name": "f"}, "audio": {"id": "x"}}, {"content": "a"}),
        ({"tool_calls": [fragment("{}", id="a"), fragment("1", **G)]}, {}),
        ({"content": "a", "thinking_blocks": HALF, "reasoning_details": HALF}, {"content": "a"}),
        (
            {"content": "a", "thinking_blocks": SIGNED + HALF},
            {"content": "a", "thinking_blocks": SIGNED},
        ),
    ],
)
def test_what_a_cut_completion_keeps(delta, kept):
    assert chat_message(delta, finish=None) == assistant(**kept)


def test_the_completion_around_the_message():
    def choice(text, **fields):
        return {"delta": {"content": text}, "logprobs": {"content": [{"token": text}]}, **fields}

    events = [
        {"id": "c", "model": "m", "obfuscation": "x", "choices": [choice("a", finish_reason="")]},
        {"choices": [choice("z", index=1, finish_reason="length"), choice("b"), choice("c")]},
        {"usage": {"total_tokens": 3}},
        {"choices": [{"delta": None, "finish_reason": "stop", "stop_reason": 7}]},
        {"id": "", "model": "", "usage": None, "choices": [{"finish_reason": None}]},
    ]
    assert not fed(ChatAssembler, events[:3])[0].finished
    assembler, text = fed(ChatAssembler, events)
    assert (text, assembler.finished) == ("abc", True)
    assert assembler.reply() == {
        "id": "c",
        "model": "m",
        "object": "chat.completion",
        "usage": {"total_tokens": 3},
        "choices": [
            {
                "index": 0,
                "finish_reason": "stop",
                "stop_reason": 7,
                "message": assistant("abc"),
                "logprobs": {"content": [{"token": token} for token in "abc"]},
            }
        ],
    }
    assert ChatAssembler().reply()["choices"] == [
        {"index": 0, "finish_reason": None, "message": assistant(), "logprobs": None}
    ]


# Anthropic


def start(index, content):
    return {"type": "content_block_start", "index": index, "content_block": content}


def change(index, kind, **fields):
    return {
        "type": "content_block_delta",
        "index": index,
        "delta": block(f"{kind}_delta", **fields),
    }


def stop(index, **fields):
    return {"type": "content_block_stop", "index": index, **fields}


def ending(reason="end_turn", **fields):
    usage = {"output_tokens": 9}
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage, **fields}


def all_stopped(*blocks):
    return [raw for index, b in enumerate(blocks) for raw in (start(index, b), stop(index))]


HEAD = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "m",
    "content": [],
    "stop_reason": None,
    "usage": {"input_tokens": 5, "output_tokens": 1},
}
OPENING = {"type": "message_start", "message": HEAD}
TEXT, BLANK = block("text", text="a"), block("text", text="")
THINKING = block("thinking", thinking="Hm", signature="s")
USE = block("tool_use", id="t", name="f", input={})
HOSTED = block("server_tool_use", id="s", name="web_search", input={"query": "q"})
RESULT = block("web_search_tool_result", tool_use_id="s", content=[])
FALLBACK = block("fallback", to={"model": "other"})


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


def test_the_last_counts_stand_unless_they_are_null():
    usage = {"input_tokens": None, "output_tokens": 12, "iterations": []}
    delta = {"stop_reason": None, "container": None}
    events = [OPENING, ending(None), ending(delta={"container": {"id": "c"}}, usage=None)]
    assert not fed(AnthropicAssembler, events)[0].finished
    events += [ending(), ending(delta=delta, usage=usage, context_management={"applied_edits": []})]
    assert reply_to(AnthropicAssembler, events) == HEAD | {
        "stop_reason": "end_turn",
        "container": {"id": "c"},
        "context_management": {"applied_edits": []},
        "usage": {"input_tokens": 5, "output_tokens": 12, "iterations": []},
    }


def test_a_message_that_comes_whole_in_its_opening():
    events = [{"type": "message_start", "message": {"content": [TEXT, TEXT, USE]}}]
    assert reply_to(AnthropicAssembler, events) == {
        "type": "message",
        "role": "assistant",
        "content": [TEXT, TEXT, USE],
        "stop_reason": None,
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }
    assembler, text = fed(AnthropicAssembler, [*events, stop(7), {"type": "message_stop"}])
    assert (text, assembler.finished) == ("aa", True)


def test_a_call_without_input_and_a_newer_kind_of_delta():
    events = [start(0, block("tool_use", id="t", name="f")), start(1, block("connector_text"))]
    events += [change(1, "connector_text", connector_text=text) for text in "ab"]
    events += [change(0, "input_json", partial_json=""), change(1, "new", new=1), ending()]
    assembler, text = fed(AnthropicAssembler, events)
    assert text == ""
    assert assembler.reply()["content"] == [USE, block("connector_text", connector_text="ab")]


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


def test_half_a_call_is_left_out_of_a_finished_message():
    pieces = [change(0, "input_json", partial_json=text) for text in ('{"a', '":')]
    reply = reply_to(AnthropicAssembler, [start(0, USE), *pieces, stop(0), ending("max_tokens")])
    half = block("incomplete_tool_use", name="f", tool_use_id="t", partial_json='{"a":')
    assert (reply["content"], reply["incomplete_content"]) == ([], [half])


@pytest.mark.parametrize(
    ("blocks", "kept"),
    [
        ([THINKING, block("text", text=" \n")], []),
        ([THINKING | {"signature": ""}, TEXT], [TEXT]),
        ([TEXT, THINKING, block("redacted_thinking", data="x"), FALLBACK], [TEXT]),
        ([HOSTED, TEXT, HOSTED | {"type": "mcp_tool_use", "id": "m"}], [TEXT]),
        ([HOSTED, USE | {"caller": {"tool_id": "s"}}], []),
        ([HOSTED | {"id": "code"}, HOSTED | {"caller": {"tool_id": "code"}}, RESULT, TEXT], [TEXT]),
        ([RESULT, USE], [RESULT, USE]),
    ],
)
def test_what_a_cut_message_keeps_of_blocks_that_stopped(blocks, kept):
    assert reply_to(AnthropicAssembler, all_stopped(*blocks))["content"] == kept
    assert reply_to(AnthropicAssembler, [*all_stopped(*blocks), ending()])["content"] == blocks


# All three

QUIET = {
    ResponsesAssembler: [
        event("created", response={"output": []}),
        added(UNSIGNED, 0),
        added(OPEN_MESSAGE, 1),
        added(None, 2),
        done(None, 2),
        says("", 1),
        event("reasoning_text.delta", 0, delta=""),
        {"type": "keepalive"},
        {},
    ],
    ChatAssembler: [
        {"choices": [], "error": None},
        chunk(role="assistant", content="", refusal=None, tool_calls=[], index=0),
        chunk(extra={"n": 1}, reasoning_details=[block("text", text="", format="v1")]),
        {"choices": [{"index": 1, "delta": {"content": "a"}}]},
    ],
    AnthropicAssembler: [
        OPENING,
        {"type": "ping"},
        start(0, block("thinking", thinking="", signature="")),
        change(0, "thinking", thinking=""),
        change(0, "signature", signature=""),
        start(1, BLANK),
        change(1, "text", text=""),
    ],
}
OUTPUT = {
    ResponsesAssembler: [
        says(" ", 1),
        event("refusal.delta", 1, delta="No"),
        event("reasoning_summary_text.delta", 0, delta="Hm"),
        added(SEARCH, 2),
        done(thought(1), 0),
        done(UNSIGNED | {"summary": [{"text": "Hm"}]}, 0),
        done(said("", content=[{"refusal": "No"}]), 1),
    ],
    ChatAssembler: [
        chunk(content=" "),
        chunk(reasoning_content="Hm"),
        chunk(tool_calls=[fragment(**F)]),
    ],
    AnthropicAssembler: [
        change(1, "text", text=" "),
        change(0, "thinking", thinking="Hm"),
        change(0, "signature", signature="s"),
        start(2, HOSTED),
        start(2, THINKING),
    ],
}


@pytest.mark.parametrize(("kind", "first"), [(k, raw) for k in OUTPUT for raw in OUTPUT[k]])
def test_the_first_output_is_noticed(kind, first):
    assembler, text = fed(kind, QUIET[kind])
    assert (text, assembler.has_output, assembler.finished) == ("", False, False)
    assert read_reply(assembler.reply()).items == []
    for raw in (first, *QUIET[kind]):
        assembler.add(raw)
        assert assembler.has_output is True


ERROR = {"type": "invalid_request_error", "code": "too_long", "message": "Too long."}
FLAT = {"code": "too_long", "message": "Too long."}


@pytest.mark.parametrize(
    ("kind", "raw", "body"),
    [
        *((kind, {"error": ERROR}, ERROR) for kind in QUIET),
        *((kind, {"type": "error", "error": ERROR}, ERROR) for kind in QUIET),
        (ResponsesAssembler, {"type": "error", **FLAT}, FLAT),
        (ResponsesAssembler, event("failed", response={"error": ERROR}), ERROR),
        (ResponsesAssembler, event("failed", response={"error": None, "output": [UNSIGNED]}), {}),
        (ChatAssembler, {"error": "Too long."}, {"message": "Too long."}),
        (ChatAssembler, {"choices": [{"error": ERROR}]}, ERROR),
        (ChatAssembler, chunk("error"), {}),
        (AnthropicAssembler, ERROR, ERROR),
    ],
)
def test_an_error_is_raised(kind, raw, body):
    assembler = kind()
    with pytest.raises(ErrorInReply) as raised:
        assembler.add(raw)
    assert (raised.value.body, str(raised.value)) == (
        body,
        "Too long." if body else "the service reported an error",
    )
    assert (assembler.has_output, assembler.finished) == (False, False)


def test_a_failed_response_tells_that_a_tool_ran():
    assembler = ResponsesAssembler()
    failed = {"status": "failed", "error": ERROR, "output": [SEARCH], "usage": {"total_tokens": 4}}
    with pytest.raises(ErrorInReply):
        assembler.add(event("failed", response=failed))
    answer = read_reply(assembler.reply())
    assert (assembler.has_output, answer.items, answer.tokens) == (True, [], 4)


@pytest.mark.parametrize(
    ("body", "code", "status"),
    [
        (ERROR, "too_long", None),
        ({"type": "overloaded_error"}, "overloaded_error", None),
        ({"code": 400, "status": "INVALID_ARGUMENT"}, 400, 400),
        ({"code": "599"}, "599", 599),
        ({"code": 600, "status": 399}, 600, None),
        ({"status": 429}, None, 429),
        ({"status_code": 503}, None, 503),
    ],
)
def test_a_failure_has_a_code_and_a_status(body, code, status):
    failure = pickle.loads(pickle.dumps(ErrorInReply(body)))
    assert isinstance(failure, CoordinatorError)
    assert (failure.args, failure.code, failure.status_code) == ((body,), code, status)
