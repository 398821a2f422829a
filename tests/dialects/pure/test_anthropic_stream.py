"""Anthropic's streams, whole and cut."""

import pytest

from coordinator.dialects.anthropic.stream import AnthropicAssembler
from tests.dialects.pure.events import (
    FALLBACK,
    HEAD,
    HOSTED,
    OPENING,
    RESULT,
    TEXT,
    THINKING,
    USE,
    all_stopped,
    block,
    change,
    ending,
    fed,
    reply_to,
    start,
    stop,
)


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


@pytest.mark.parametrize("last", [[], [ending()]])
def test_each_kind_of_block_is_put_together_from_its_deltas(last):
    cited = [block("char_location", cited_text=text) for text in "xy"]
    summary = {"content": "So far", "encrypted_content": "e"}
    events = [
        start(0, block("compaction", content=None)),
        change(0, "compaction", **summary),
        stop(0),
    ]
    events += [start(1, block("thinking", thinking="H")), change(1, "thinking", thinking="m")]
    events += [change(1, "signature", signature=signature) for signature in ("old", "s")]
    events += [stop(1), start(2, HOSTED | {"input": {}})]
    events += [change(2, "input_json", partial_json=piece) for piece in ('{"query', '":"q"}')]
    events += [stop(2), start(3, RESULT), stop(3), start(4, TEXT)]
    events += [change(4, "citations", citation=citation) for citation in cited]
    events += [change(4, "text", text=text) for text in "bc"]
    assembler, text = fed(AnthropicAssembler, [*events, *last])
    assert text == "abc"
    assert assembler.reply()["content"] == [
        block("compaction", **summary),
        THINKING,
        HOSTED,
        RESULT,
        block("text", text="abc", citations=cited),
    ]


def test_a_fallback_names_the_model_that_answered():
    assert reply_to(AnthropicAssembler, [OPENING, start(0, FALLBACK)])["model"] == "other"


def test_a_withdrawn_block_is_shown_apart_if_it_was_the_last():
    def ended(*events):
        reply = reply_to(AnthropicAssembler, events)
        return reply["content"], reply.get("incomplete_content")

    for short, shown in [
        (TEXT, [block("incomplete_text", text="a")]),
        (THINKING, [block("incomplete_thinking", thinking="Hm")]),
        (block("redacted_thinking", data="x"), []),
    ]:
        events = [start(0, short), stop(0, incomplete=True)]
        assert ended(*events) == ([], None)
        assert ended(*events, ending("max_tokens")) == ([], shown)
        assert ended(*events, start(1, TEXT), ending()) == ([TEXT], None)


def test_a_call_that_has_not_stopped_is_not_kept():
    assert reply_to(AnthropicAssembler, [start(0, TEXT), start(1, USE)])["content"] == [TEXT]
