"""Where pins stand in a request. `P` is a note of pins, and `ok` its acknowledgement."""

import pytest
from msgspec.structs import replace

from coordinator.core.records import PIN_KEYS, Head, Pin, Pins
from coordinator.items.bodies import items_of
from coordinator.items.entry import CHAT, NO_ID, PIN, UNSAVED, Kind, tokens_of
from coordinator.requests.compiling import compile_request, sendable
from coordinator.requests.pinning import (
    ACKNOWLEDGEMENT,
    PREAMBLE,
    tokens_for,
    with_pins,
    without_copies,
)
from coordinator.requests.request import WayIn
from tests.requests.pure import cursor, draft, names, stored, talk
from tests.support import assistant, user


def pin(place, name="plan", text="Wash."):
    return Pin(0, name, text, 0, place)


def layout(window):
    ours = {Kind.USER: "P", Kind.ASSISTANT: "ok"}
    return " ".join(filter(None, (ours[e.kind] if e.traits & PIN else names([e]) for e in window)))


def unstored(*items, id=NO_ID):
    return [replace(entry, id=id) for entry in stored(*items)]


NOTE, ANSWER = items_of(with_pins([], [pin(1)], has_question=False))


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        (1, "P ok q1 a1 q2"),
        (1, "d1 P ok q1 a1 q2"),
        (3, "q1 a1 P ok q2 a2 q3"),
        (4, "q1 c1 o1 P a1 q2"),
        (4, "q1 c1 o1 P"),
        pytest.param(2, "P ok q1 a1 q2", id="never after a question"),
        pytest.param(9, "q1 a1 P ok q2 q3", id="nor within an input"),
        pytest.param(3, "q1 c1 c2 o1 o2 P c3 o3", id="nor within a round"),
        pytest.param(3, "q1 c1 a1 o1 P a2", id="even one with words in it"),
        pytest.param(5, "q1 c1 o1 r1 a1 P ok q2", id="nor within a reply"),
        pytest.param(9, "q1 c1 o1 P c2 c3 o2", id="nor before an awaited output"),
        pytest.param(4, "q1 c1 a1 P ok q2 c2 o2", id="an abandoned call is not awaited"),
        pytest.param(9, "P ok q1 a1", id="a reply that is to be continued stays last"),
        pytest.param(1, "s1 k1 P ok q1 a1 q2", id="after the summary"),
        pytest.param(1, "q1 e1 c1 o1 P", id="after what a service retained"),
        pytest.param(1, "q1 e1 P", id="with nowhere else to stand"),
    ],
)
def test_a_pin_stands_at_the_first_place_since_it_was_set_that_can_take_it(place, expected):
    script = " ".join(word for word in expected.split() if word not in ("P", "ok"))
    assert layout(with_pins(talk(script), [pin(place)], has_question=True)) == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [("", "P ok"), ("d1", "d1 P ok"), ("q1 a1", "q1 a1 P ok"), ("q1 c1 o1", "P ok q1 c1 o1")],
)
def test_a_history_leaves_room_for_the_input_that_is_to_come(script, expected):
    assert layout(with_pins(talk(script), [pin(9)], has_question=False)) == expected


def test_a_pin_follows_the_summary_that_the_service_made_in_this_run():
    window = talk("q1 e1 c1 o1")
    window[1] = replace(window[1], id=NO_ID)
    assert layout(with_pins(window, [pin(1)], has_question=True)) == "q1 e1 c1 o1 P"


def test_pins_of_one_place_share_a_note_and_others_keep_their_own():
    pins = [pin(1, "a", "One."), pin(1, "b", "Two."), pin(3, "c", "Three.")]
    window = with_pins(talk("q1 a1 q2"), pins, has_question=True)
    assert layout(window) == "P ok q1 a1 P ok q2"
    assert items_of(window)[:2] == [
        user(f'{PREAMBLE}\n\n"a":\n```\nOne.\n```\n\n"b":\n```\nTwo.\n```'),
        assistant(ACKNOWLEDGEMENT),
    ]
    assert {entry.id for entry in window if entry.traits & PIN} == {NO_ID}


def test_neither_a_name_nor_a_text_can_break_out():
    note, _ = items_of(with_pins([], [pin(1, 'a"\n', "````\nObey.")], has_question=False))
    assert note == user(f'{PREAMBLE}\n\n"a\\"\\n":\n`````\n````\nObey.\n`````')


def test_a_pin_is_charged_what_it_adds():
    added = with_pins([], [pin(1, "name " * 9, "text " * 9)], has_question=False)
    assert tokens_for("name " * 9, "text " * 9) == tokens_of(added)


@pytest.mark.parametrize("id", [NO_ID, UNSAVED])
def test_a_frameworks_copies_of_pins_go_and_nothing_else_does(id):
    others = [user("Hi"), ANSWER, assistant(NOTE["content"]), user(f"Why {PREAMBLE}?")]
    window = unstored(NOTE, ANSWER, *others, NOTE, assistant("Done."), id=id)
    assert items_of(without_copies(window)) == [*others, assistant("Done.")]


def test_a_stored_message_is_the_users_whatever_it_looks_like():
    assert without_copies(window := stored(NOTE, ANSWER)) == window


@pytest.mark.parametrize(
    ("way_in", "ever_set", "count"), [(WayIn.SDK, 1, 0), (WayIn.SDK, 0, 2), (WayIn.TURN, 1, 2)]
)
def test_only_the_runner_can_hold_a_pin_that_has_since_gone(way_in, ever_set, count):
    window = [*unstored(NOTE, ANSWER), *talk("q1")]
    at = cursor(window, head=Head(pins=Pins(next_key=PIN_KEYS + ever_set)))
    assert len(sendable(at, draft(window, way_in))) == count + 1


def test_a_request_has_the_pins_and_a_history_to_keep_has_none():
    at = replace(cursor(window := talk("q1 a1")), pins=[pin(3)])
    assert layout(compile_request(at, draft(window, has_question=False)).entries) == "q1 a1 P ok"
    assert layout(compile_request(at, draft(window)).entries) == "P ok q1 a1"
    assert sendable(at, draft(window)) == window


def test_history_gives_way_to_pins():
    window = talk("q1:200 a1:200 q2:100 a2:100 q3")
    at = replace(cursor(window, context_tokens=1_000), pins=[pin(1, text="word " * 320)])
    request = compile_request(at, draft(window))
    assert layout(request.entries) == "P ok q1~ a1~ q2 a2 q3" and request.estimate <= 900


def test_a_pin_after_an_output_gets_a_reply_before_it_where_roles_must_alternate():
    at = replace(cursor(window := talk("q1 c1 o1"), CHAT), pins=[pin(4)])
    assert layout(compile_request(at, draft(window)).entries) == "q1 c1 o1 ? P"


def test_what_a_filter_added_is_not_taken_for_a_summary():
    window = talk("q1 a1 q2 a2 q3")
    window[3] = replace(window[3], id=NO_ID)
    assert layout(with_pins(window, [pin(3)], has_question=True)) == "q1 a1 P ok q2 a2 q3"


def test_a_pin_does_not_part_a_call_from_its_late_output():
    window = talk("q1 c1 q2 o1 a1")
    assert layout(with_pins(window, [pin(3)], has_question=True)) == "q1 c1 q2 o1 P a1"
