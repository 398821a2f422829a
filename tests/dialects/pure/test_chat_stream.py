"""Streams of Chat Completions, whole and cut."""

import pytest

from coordinator.dialects.chat.stream import ChatAssembler
from tests.dialects.pure.events import (
    F,
    G,
    assistant,
    block,
    chunk,
    fed,
    fragment,
    reply_to,
    tool_call,
)


def chat_message(*deltas, finish="stop"):
    events = [*(chunk(**delta) for delta in deltas), chunk(finish)]
    return reply_to(ChatAssembler, events)["choices"][0]["message"]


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


def test_text_may_share_a_delta_with_a_role_and_nulls():
    assert chat_message({"role": "assistant", "refusal": None, "content": "a"}) == assistant("a")


def test_a_name_may_follow_its_id():
    deltas = [{"tool_calls": [{"id": "a"}]}, {"tool_calls": [fragment("{}", "f")]}]
    assert chat_message(*deltas) == assistant(tool_calls=[tool_call("a", "f", "{}")])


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
