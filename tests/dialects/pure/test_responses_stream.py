"""Streams of the Responses API, whole and cut."""

import pytest

from coordinator.dialects.responses.stream import ResponsesAssembler
from tests.dialects.pure.events import (
    CALL,
    OPEN_MESSAGE,
    SEARCH,
    UNSIGNED,
    added,
    all_done,
    cut_message,
    done,
    event,
    fed,
    output_of,
    reply_to,
    said,
    says,
    without_id,
)
from tests.support import thought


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


def test_the_output_of_the_last_event_outweighs_what_came_before():
    assert output_of([says("a"), event("completed", response={"output": [CALL]})]) == [CALL]


def test_a_message_that_was_never_announced_is_found_by_its_id():
    events = [says(text, item_id=id) for text, id in ("ax", "by", "cx")]
    assert output_of(events) == [cut_message("ac"), cut_message("b")]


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


def test_a_message_of_blank_parts_is_not_kept():
    assert output_of([done(said("", content=[{"text": " "}, {"text": ""}]))]) == []


def test_reasoning_that_is_still_open_is_not_kept():
    assert output_of([added(thought(1), 0), done(CALL, 1)]) == [without_id(CALL)]


def test_items_that_share_an_id_are_each_kept_once():
    first, second = said("a", id="x"), said("b", id="x")
    assert output_of([done(first), done(second), done(second)]) == [first, second]
