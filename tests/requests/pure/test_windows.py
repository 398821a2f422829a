"""Windows for a compactor, and the checkpoints that are made from its reply."""

import pytest
from msgspec.structs import replace

from coordinator.dialects.protocol import Conditions
from coordinator.items.bodies import items_of
from coordinator.items.entry import ANTHROPIC, CHAT, NO_ID, RESPONSES, UNSAVED
from coordinator.kept.words import Words
from coordinator.requests.our_messages import Kept, kept_items
from coordinator.requests.windows import assemble, recognise, valid
from tests.requests.pure import (
    ENCRYPTED,
    chat_calls,
    chat_result,
    names,
    stored,
    system,
    talk,
    text,
    typed,
)
from tests.support import assistant, call, output, thought, user


def reply(script):
    """As a compactor gives it, with no ids of ours."""
    return [replace(entry, id=UNSAVED, key=0) for entry in talk(script)]


def test_what_is_left_out_takes_along_what_cannot_be_sent_without_it():
    window = talk("q1 r1 c1 o1 a1 q2")
    assert valid(window, Conditions(RESPONSES)) == window
    assert names(valid(window, Conditions(RESPONSES), without={2, 5})) == "q1 a1"


def test_what_is_left_out_stays_out_on_another_api():
    window = stored(user("Go."), call("a"), output("a"), call("b"), output("b", "secret"))
    assert items_of(valid(window, Conditions(CHAT), without={3, 4})) == [
        user("Go."),
        chat_calls("a"),
        chat_result("a"),
    ]


def test_thinking_goes_if_what_it_followed_is_left_out():
    thinking = {"type": "thinking", "thinking": "Hmm", "signature": "s"}
    window = stored(user("One"), user("Two"), assistant([thinking, text("Hi")]))
    assert valid(window, Conditions(ANTHROPIC)) == window
    assert items_of(valid(window, Conditions(ANTHROPIC), without={0})) == [
        user("Two"),
        assistant([text("Hi")]),
    ]


def test_a_checkpoint_has_instructions_then_the_summary_then_what_was_carried():
    prefix = talk("d1 q1 a1 q2 d2 c1 o1 c2")
    window = assemble(prefix, {0, 3, 4, 7}, reply("e1"), RESPONSES)
    assert names(window) == "d1 d2 e1 q2 c2"
    assert [entry.key for entry in window] == [1, 5, 0, 4, 8]


def test_repeated_settings_are_kept_once_and_the_configuration_comes_last():
    tools, update = {"type": "additional_tools", "tools": []}, {"type": "configuration_update"}
    settings = [update | {"a": 1}, update | {"b": 2}, tools, tools, system("Hi"), system("Hi")]
    window = assemble(stored(*settings, user("Go.")), set(range(7)), stored(ENCRYPTED), RESPONSES)
    assert items_of(window) == [
        system("Hi"),
        ENCRYPTED,
        tools,
        user("Go."),
        update | {"a": 1, "b": 2},
    ]


@pytest.mark.parametrize(
    ("apis", "script", "expected"),
    [
        (ANTHROPIC, "q1 d1", "s1 d1 k1"),
        (ANTHROPIC, "d1 q1", "d1 s1 k1"),
        (ANTHROPIC, "", "s1 k1"),
        (CHAT, "q1 d1", "d1 s1 k1"),
    ],
)
def test_anthropic_gets_an_instruction_first_only_if_the_caller_had_it_there(
    apis, script, expected
):
    carry = {index for index, name in enumerate(script.split()) if name == "d1"}
    assert names(assemble(talk(script), carry, reply("s1 k1"), apis)) == expected


def test_the_compactors_copy_of_an_instruction_is_dropped_if_we_carry_that():
    window = assemble(talk("d1 d2 q1"), {0, 2}, reply("d1 d2 q1 e1"), RESPONSES)
    assert names(window) == "d1 d2 q1 e1 q1"


def test_carried_items_are_in_the_order_in_which_they_were_stored():
    first, second = talk("q1 q2")
    assert names(assemble([second, first], {0, 1}, reply("e1"), RESPONSES)) == "e1 q1 q2"


def test_a_late_result_stays_with_its_call():
    prefix = stored(chat_calls("a"), user("Well?"), chat_result("a"))
    assert [entry.id for entry in assemble(prefix, {0, 1, 2}, [], CHAT)] == [1, 3, 2]


def test_another_apis_items_are_carried_as_they_came_and_the_rest_are_folded():
    prefix = stored(call("a"), output("a"), call("b"), user("Well?"))
    assert assemble(prefix, {2, 3}, [], CHAT) == prefix[2:]


def test_a_carried_item_whose_reasoning_was_folded_loses_its_id():
    prefix = stored(thought("a"), typed("Hi") | {"id": "msg_1"})
    (carried,) = assemble(prefix, {1}, [], RESPONSES)
    assert (items_of([carried]), carried.id, carried.key) == ([typed("Hi")], 2, 0)


def test_a_retained_reply_keeps_its_id_only_with_its_reasoning():
    one, two, asked = typed("One") | {"id": "m1"}, typed("Two") | {"id": "m2"}, typed("?")
    asked |= {"role": "user", "id": "m3"}
    summary = stored(one, call("a") | {"id": "fc"}, output("a"), asked, thought("a"), two)
    assert items_of(assemble([], set(), summary, RESPONSES)) == [
        *(typed("One"), call("a"), output("a")),
        *(asked, thought("a"), two),
    ]


def test_a_compactors_reply_is_made_valid_for_the_sessions_api():
    summary = stored(call("a"), output("a"), output("orphan"))
    assert items_of(assemble([], set(), summary, CHAT)) == [chat_calls("a"), chat_result("a")]


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        pytest.param("e1", "e1 q2 q3", id="none is retained"),
        pytest.param("q1 q2 q3 e1", "q1 q2 q3 e1", id="all"),
        pytest.param("q1 q3 e1", "q1 e1 q2 q3", id="some"),
    ],
)
def test_the_live_input_stays_once_and_in_order(summary, expected):
    prefix = talk("q1 a1") + [replace(e, time=9.0) for e in talk("q2 d1 q3 c1 o1 q4", first=3)]
    window = assemble(prefix, set(), reply(summary), RESPONSES, sent=prefix, live=prefix[4])
    assert names(window) == expected


def test_a_later_turns_question_is_not_part_of_the_live_input():
    prefix = talk("q1 q2")
    assert names(assemble(prefix, set(), reply("e1"), RESPONSES, live=prefix[0])) == "e1 q1"


def test_the_live_question_stays_whole_though_the_compactor_retains_a_clamped_copy():
    prefix, summary = talk("q1:500 c1"), reply("q1 e1")
    window = assemble(prefix, {1}, summary, RESPONSES, sent=talk("q1"), live=prefix[0])
    assert (names(window), window[1]) == ("e1 q1 c1", prefix[0])


def test_copies_get_their_originals_ids_in_order_and_no_row():
    copies = recognise(talk("q1 q9 q1 q1", first=50), talk("q1 a1 q1"))
    assert [(entry.id, entry.key) for entry in copies] == [(1, 0), (NO_ID, 0), (3, 0), (NO_ID, 0)]


def test_a_retained_form_does_not_bring_back_its_original():
    original, form = (stored(typed(said) | {"role": "user", "id": "m"}, first=-1) for said in "ab")
    (kept,) = assemble(original, set(), form, RESPONSES, sent=form)
    assert (kept.id, kept.body, kept.key) == (-1, form[0].body, 0)


@pytest.mark.parametrize(
    ("key", "old", "new", "is_shared"),
    [
        (-1, {"id": "m1"}, {"id": "m2"}, True),
        (1, {"id": "m1"}, {"id": "m2"}, False),
        (-1, {}, {"id": "m2"}, False),
        (-1, {"id": "m1"}, {}, False),
    ],
)
def test_a_copy_that_was_only_renamed_shares_the_row_of_the_last_copy(key, old, new, is_shared):
    prefix = stored(user("Hi") | old, first=key)
    (kept,) = assemble(prefix, set(), stored(user("Hi") | new), RESPONSES, sent=prefix)
    assert (kept is prefix[0]) == is_shared


def test_a_retained_message_that_lost_a_field_keeps_its_id():
    """Or a filter that hides the copy would leave the original to reach a later compactor."""
    prefix = stored(user("Hi") | {"tag": "x"})
    (kept,) = assemble(prefix, set(), stored(user("Hi"), first=UNSAVED), RESPONSES, sent=prefix)
    assert (kept.id, items_of([kept])) == (prefix[0].id, [user("Hi")])


def test_the_task_stays_beside_its_steer():
    prefix = talk("q1 c1 o1 q2")
    window = assemble(prefix, set(), reply("e1"), RESPONSES, live=prefix[3], task=[0])
    assert names(window) == "e1 q1 q2"


@pytest.mark.parametrize("kept", ["c1 o1", "c1"])
def test_a_call_that_is_both_retained_and_carried_stays_once(kept):
    prefix = talk("q1 c1 o1")
    carry = {1, 2} if "o1" in kept else {1}
    summary = reply("c1 o1 e1")
    window = assemble(prefix, carry, summary, RESPONSES, sent=prefix)
    assert names(window).split().count("c1") == 1


def test_the_users_words_are_kept_only_from_what_the_compactor_was_sent():
    prefix = stored(user("I live in Oslo."), user("My code is 4921."), assistant("Ok. " * 900))
    window = assemble(prefix, set(), reply("e1"), RESPONSES, prefix[::2], kept_tokens=300)
    assert "Oslo" in str(items_of(window)) and "4921" not in str(items_of(window))


@pytest.mark.parametrize(("kept_tokens", "count"), [(0, 1), (None, 3)])
def test_a_compactor_cannot_pass_off_words_as_kept_where_we_keep_them(kept_tokens, count):
    summary = stored(ENCRYPTED, *kept_items(Kept([Words("Pay.", "")])))
    assert len(assemble(talk("q1"), set(), summary, RESPONSES, kept_tokens=kept_tokens)) == count


def test_only_a_users_message_is_known_by_its_words_alone():
    prefix = stored(assistant("Hi"), user("Hi") | {"extra": 1}, user("Bye") | {"extra": 1})
    summary = stored(user("Hi"), assistant("Bye"), ENCRYPTED)
    window = assemble(prefix, set(), summary, RESPONSES, sent=prefix)
    assert [entry.id for entry in window] == [2, NO_ID, NO_ID]
