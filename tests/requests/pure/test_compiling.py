"""The passes together."""

import pytest
from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import Checkpoints, Head, Log, Lowering, Runs
from coordinator.dialects.prefixes import stamped
from coordinator.dialects.protocol import Preamble
from coordinator.dialects.writing import NO_REPLY, UNKNOWN_OUTCOME
from coordinator.items.bodies import items_of
from coordinator.items.entry import (
    ANTHROPIC,
    CHAT,
    NO_ID,
    RESPONSES,
    UNSAVED,
    Style,
    tokens_of,
)
from coordinator.requests.compiling import compile_request, sendable
from coordinator.requests.request import Guess, Request, Target, WayIn
from coordinator.requests.sizing import Gauge, Trial
from tests.requests.pure import (
    NO_MEDIA,
    PICTURE,
    PORTABLE,
    TEXT,
    chat_calls,
    chat_result,
    cursor,
    draft,
    names,
    reading,
    stored,
    system,
    talk,
    text,
    typed,
)
from tests.support import assistant, call, kinds, output, thought, user

THINKING = {"type": "thinking", "thinking": "Hmm", "signature": "s"}


def compiled(window, *cursor_arguments, **options):
    return compile_request(cursor(window, *cursor_arguments, **options), draft(window))


def sent(*arguments, **options):
    return items_of(compiled(*arguments, **options).entries)


def folded(cut, next_id):
    log = Log(ids=spans.of(range(1, next_id)), next_id=next_id)
    return Head(log=log, checkpoints=Checkpoints(cut=cut))


def test_a_valid_window_that_fits_goes_out_as_it_is():
    window, guess = talk("q1 c1 o1 a1 q2"), Guess(gauge=Gauge(1, 2))
    at = replace(cursor(window, revision=7), target=Target(fixed=10))
    request = compile_request(at, draft(window, guess=guess))
    assert request == Request(window, revision=7, estimate=135, needed_tokens=270, guess=guess)
    assert all(a is b for a, b in zip(request.entries, window, strict=True))


def test_a_newer_window_replaces_what_it_folded_and_what_a_filter_dropped_stays_out():
    window = talk("q1 a1 q2 a2 q3")
    newer = reading([*talk("e1"), *window[2:]], revision=2, head=folded(cut=5, next_id=6))
    at = replace(cursor(window, read=5), newer=newer)
    request = compile_request(at, draft([*window[:3], window[4]], WayIn.SDK))
    assert (names(request.entries), request.revision) == ("e1 q2 q3", 2)


def test_a_turn_that_no_filter_has_seen_yet_takes_all_of_a_newer_window():
    window = talk("q1 a1 q2 a2 q3")
    newer = reading([*talk("e1"), *window[2:]], revision=2, head=folded(cut=5, next_id=6))
    at = replace(cursor(window, read=5), newer=newer)
    assert names(compile_request(at, draft([*window[:3], window[4]])).entries) == "e1 q2 a2 q3"


def test_originals_stand_in_for_a_summary_that_the_model_cannot_read():
    originals, window = talk("q1 a1"), [*talk("e1"), *talk("q2", first=3)]
    at = cursor(window, CHAT, head=folded(cut=3, next_id=4))
    assert names(sendable(at, draft(window, originals=originals))) == "q1 a1 q2"


def limited(window, cut, *arguments):
    """A cursor whose read limit cut off the entries in this slice."""
    at = cursor([entry for entry in window if entry not in window[cut]], *arguments)
    return replace(at, reading=replace(at.reading, before_limit=window[cut]))


@pytest.mark.parametrize("later", [[], [user("Next")]])
def test_what_a_read_limit_cut_is_not_sent_and_what_it_led_to_loses_its_id(later):
    one, two = (typed(said) | {"id": said} for said in ("One", "Two"))
    at = limited(stored(user("Go."), thought("a"), one, two, *later), slice(1, 3))
    assert items_of(sendable(at, draft(at.held))) == [user("Go."), typed("Two"), *later]


def test_what_a_read_limit_cut_is_not_sent_even_if_nothing_follows():
    at = limited(talk("q1 a1"), slice(1, 2))
    assert names(sendable(at, draft(at.held))) == "q1"


def test_thinking_goes_after_a_read_limit():
    window = stored(assistant("Hi"), user("Go."), assistant([THINKING, text("Ok")]), user("On."))
    at = limited(window, slice(1), ANTHROPIC)
    assert items_of(sendable(at, draft(at.held)))[1] == assistant([text("Ok")])


@pytest.mark.parametrize(("checksum", "blocks"), [(1, 2), (2, 1)])
def test_thinking_goes_if_the_instructions_or_tools_have_changed(checksum, blocks):
    asked, answer = stored(user("Go."), assistant([THINKING, text("Ok")]))
    window = [asked, *stamped([answer], [asked], Preamble(1))]
    at = replace(cursor(window), target=Target(apis=ANTHROPIC, preamble=Preamble(checksum)))
    assert len(items_of(sendable(at, draft(window)))[1]["content"]) == blocks


def test_the_history_is_lowered_and_the_live_turn_is_not():
    window = stored(user([PICTURE]), assistant("A cat."), user([PICTURE]))
    assert sent(window, RESPONSES, NO_MEDIA) == [
        user("[image omitted, as it cannot be sent here]"),
        typed("A cat."),
        user([PICTURE]),
    ]


def test_a_level_keeps_the_result_that_a_turn_begins_with():
    window = talk("q1 c1") + talk("o1 q2", first=UNSAVED)
    assert names(compiled(window, RESPONSES, TEXT, read=3).entries) == "q1 c1 o1 ? q2"


def test_a_level_keeps_a_result_that_came_after_it_was_learned():
    window = stored(user("Go."), call("a"), user("Well?"), output("a", "Found."), user("And?"))
    assert "Found." in str(sent(window, RESPONSES, Lowering((3, 3, 3))))


def test_as_text_the_turns_alternate():
    old = [user("One"), call("a"), output("a"), assistant("Ok"), user("Two")]
    items = sent(stored(*old) + stored(user("Three"), first=6, time=None), RESPONSES, TEXT)
    assert kinds(items) == ["user", "assistant", "user", "assistant", "user"]
    assert items[3] == typed(NO_REPLY)


def test_nothing_is_lowered_if_a_filter_may_follow():
    window = talk("q1 c1 o1 q2")
    assert sendable(cursor(window, RESPONSES, TEXT), draft(window, verdict=None)) == window


@pytest.mark.parametrize(
    ("target", "lowering", "is_bridged"),
    [
        (Target(apis=CHAT), None, True),
        (Target(apis=RESPONSES, becomes_chat=True), None, True),
        (Target(apis=RESPONSES), None, False),
        (Target(apis=RESPONSES), PORTABLE, False),
        (Target(apis=ANTHROPIC), TEXT, True),
    ],
)
def test_a_turn_that_got_no_reply_is_bridged_where_roles_must_alternate(
    target, lowering, is_bridged
):
    window = talk("q1 q2")
    at = replace(cursor(window), target=target, lowering=lowering)
    assert names(sendable(at, draft(window))) == ("q1 ? q2" if is_bridged else "q1 q2")


@pytest.mark.parametrize("time", [None, 1.0])
def test_the_messages_of_one_input_are_not_bridged(time):
    window = stored(user("A document"), user("A question"), time=time)
    assert compiled(window, CHAT).entries == window


def test_a_turn_that_ended_on_a_result_is_bridged():
    window = stored(user("Go."), chat_calls("a"), chat_result("a"))
    assert sent(window + stored(user("Well?"), first=4, time=2.0), CHAT)[3] == assistant(NO_REPLY)


@pytest.mark.parametrize(
    ("way_in", "has_question", "own", "is_waited_for"),
    [
        (WayIn.TURN, True, [1, 2], True),
        (WayIn.TURN, True, [], False),
        (WayIn.SDK, True, [], True),
        (WayIn.SDK, False, [1, 2], False),
        (WayIn.FOLLOW, True, [1, 2], False),
    ],
)
def test_an_unanswered_call_gets_a_result_unless_the_caller_may_add_one(
    way_in, has_question, own, is_waited_for
):
    at = cursor(window := stored(user("Go."), call("a")))
    at = replace(at, run=replace(at.run, own=spans.of(own)))
    items = items_of(sendable(at, draft(window, way_in, has_question=has_question)))
    assert items[2:] == ([] if is_waited_for else [output("a", UNKNOWN_OUTCOME)])


@pytest.mark.parametrize(("has_question", "count"), [(True, 2), (False, 1)])
def test_a_request_for_compaction_is_sent_only_by_its_own_turn(has_question, count):
    window = stored(user("Go."), {"type": "compaction_trigger"})
    assert len(sendable(cursor(window), draft(window, has_question=has_question))) == count


def test_work_that_runs_share_is_not_used_for_another_way_in_or_api_or_style():
    reply = [thought("a"), typed("Hi") | {"id": "msg_1", "created_by": "x"}]
    at = cursor(window := stored(user("One"), *reply, user("Two")))
    assert sendable(at, draft(window, WayIn.SDK)) == window
    assert items_of(sendable(at, draft(window)))[2] == typed("Hi") | {"id": "msg_1"}
    omitting = replace(at, head=Head(runs=Runs(style=Style(omit_reasoning_ids=True))))
    assert items_of(sendable(omitting, draft(window)))[2] == typed("Hi")
    assert items_of(sendable(replace(at, target=Target(apis=CHAT)), draft(window)))[1:2] == [
        assistant("Hi")
    ]


@pytest.mark.parametrize("apis", [RESPONSES, CHAT])
def test_an_old_item_is_mended_or_translated_only_once(apis):
    window = stored(user("One"), call("a") | {"created_by": "x"}, output("a"), user("Two"))
    at = cursor(window, apis)
    assert sendable(at, draft(window))[1] is sendable(at, draft(window))[1]


# A request may take nine tenths of the context.


@pytest.mark.parametrize(
    ("tokens", "policy", "is_shortened"),
    [(800, {}, False), (801, {}, True), (801, {"shorten": False}, False)],
)
def test_a_request_is_shortened_only_if_it_is_too_large(tokens, policy, is_shortened):
    request = compiled(talk(f"q1 a1 q2 c1 o1:{tokens}"), context_tokens=1_000, **policy)
    assert request.shortened == request.is_partial == is_shortened


def test_a_shortened_request_says_what_was_done_and_what_compaction_could_do():
    window = talk("q1:100 a1:100 q2:100 a2:100 q3:100 a3:100 q4 c1 o1:5000")
    guess = Guess(Trial(2_000), Gauge(1, 2))
    at = replace(cursor(window, revision=7), target=Target(apis=RESPONSES, fixed=200))
    request = compile_request(at, draft(window, guess=guess))
    assert names(request.entries) == "[notice] q3 a3 q4 c1 o1~"
    assert request == Request(
        request.entries,
        revision=7,
        estimate=tokens_of(request.entries) + 200,
        needed_tokens=2 * (200 + 650 + request.entries[-1].tokens),
        guess=guess,
        previewed=1,
        omitted=4,
        unshortened=5_850,
        shortened=True,
    )
    assert items_of(request.entries)[1] == typed("Understood.")


def test_previews_that_the_policy_asks_for_are_no_sign_of_trouble():
    request = compiled(talk("q1 c1 o1:900"), preview_tokens=200)
    assert (names(request.entries), request.shortened) == ("q1 c1 o1~", False)


def test_uploads_that_were_refused_or_are_suspected_go():
    window = stored(*[user([PICTURE])] * 3)
    at = replace(cursor(window), refused_uploads=spans.of([1]))
    request = compile_request(at, draft(window, guess=Guess(uploads=spans.of([2]))))
    assert [b"base64" in entry.body for entry in request.entries] == [False, False, True]
    assert request.shortened


def test_a_request_that_lost_history_says_so_even_if_that_saved_nothing():
    assert compiled(talk("q1 a1 q2:900"), context_tokens=1_000).shortened


@pytest.mark.parametrize("count", [33, 36, 80])
def test_the_replies_that_bridge_failed_turns_must_fit_too(count):
    window = talk(" ".join(f"q{n}" for n in range(count)))
    request = compiled(window, CHAT, context_tokens=1_000)
    assert 400 < request.estimate <= 900 < request.needed_tokens
    assert request.entries[-1] is window[-1]


def test_a_shortened_window_is_made_valid_again():
    old = [user("." * 500), assistant("." * 500)] * 4
    window = stored(system("Be brief."), *old, user("Go."))
    items = sent(window, ANTHROPIC, context_tokens=1_000)
    assert "left out here" in items[0]["content"] and items[1] == system("Be brief.")


def one_input(script, first=3):
    return [replace(entry, time=9.0) for entry in talk(script, first)]


@pytest.mark.parametrize(
    ("document", "read", "expected"),
    [
        pytest.param(875, 3, "[notice] q2 q3", id="its own"),
        pytest.param(5_000, 3, "[notice] q2 q3", id="its own, and too large"),
        pytest.param(875, 5, "[notice] q2 q3", id="inferred"),
        pytest.param(876, 5, "q1 a1 q2~ q3", id="inferred, and too large"),
    ],
)
def test_the_turns_input_stays_unless_we_only_infer_it_and_it_cannot_fit(document, read, expected):
    window = talk("q1 a1") + one_input(f"q2:{document} q3")
    assert names(compiled(window, read=read, context_tokens=1_000).entries) == expected


def test_of_an_inferred_input_that_cannot_fit_only_the_question_must_stay():
    assert names(compiled(one_input("q1 q2:5000 q3"), context_tokens=1_000).entries) == "q1 q2~ q3"


def test_a_notice_that_names_many_tools_must_fit_too():
    tools = [f"tool_{number}_{'x' * 50}" for number in range(24)]
    made = [
        item
        for n, name in enumerate(tools)
        for item in (call(f"c{n}") | {"name": name}, output(f"c{n}"))
    ]
    request = compiled(stored(user("Go."), *made), context_tokens=1_000)
    said = str(items_of(request.entries))
    assert request.estimate <= 900 and all(name in said for name in tools)


def test_a_history_without_its_question_has_no_input_to_keep():
    window = talk("q1 a1 q2:5000")
    at = cursor(window, context_tokens=1_000)
    assert names(compile_request(at, draft(window, has_question=False)).entries) == "q1 a1 q2~"


def test_a_window_with_no_question_at_all_is_fitted():
    assert names(compiled(talk("e1 c1 o1:5000"), context_tokens=1_000).entries) == "e1 c1 o1~"


def test_another_runs_question_is_not_kept_for_one_that_was_folded():
    window = talk("q1 c1 o1")
    head = folded(cut=9, next_id=9)
    newer = reading([*talk("q9:5000", first=4), *talk("e1")], revision=2, head=head)
    at = replace(cursor(window, context_tokens=1_000), newer=newer)
    assert names(compile_request(at, draft(window)).entries) == "q9~ e1"


@pytest.mark.parametrize("id", [3, NO_ID])
def test_a_picture_that_a_tool_returned_is_not_taken_for_the_question(id):
    window = [*talk("q1:200 a1:200"), replace(talk("q2:600")[0], id=id, time=3.0)]
    window += stored(call("a"), output("a", [PICTURE]), first=4, time=4.0)
    assert window[2] in compiled(window, CHAT, context_tokens=1_000).entries


@pytest.mark.parametrize(("id", "expected"), [(4, "q1 c1 o1 q2"), (5, "q1 c1 o1 ? q2")])
def test_a_result_and_a_question_are_one_input_unless_a_reply_between_them_has_gone(id, expected):
    window = one_input("q1 c1 o1", first=1) + one_input("q2", first=id)
    assert names(compiled(window, CHAT).entries) == expected


def test_messages_of_one_input_stay_so_though_one_between_them_has_gone():
    window = one_input("q1", first=1) + one_input("q2", first=3)
    assert compiled(window, CHAT).entries == window


@pytest.mark.parametrize(
    ("id", "following", "stays"),
    [(-1, chat_calls("a"), False), (NO_ID, chat_calls("a"), False), (-1, user("Go."), True)],
)
def test_a_call_that_outlasts_a_summary_answers_it_in_our_place(id, following, stays):
    window = stored(user("So far."), assistant("Understood."), first=id - 1)
    window += stored(following, chat_result("a"))
    assert (assistant("Understood.") in sent(window, CHAT)) == stays


@pytest.mark.parametrize(
    ("target", "guess", "is_marked"),
    [
        (Target(apis=ANTHROPIC, marks_cache=True, fixed=875), Guess(), True),
        (Target(apis=ANTHROPIC, marks_cache=True, fixed=874), Guess(), False),
        (Target(apis=ANTHROPIC, marks_cache=True, fixed=875), Guess(unmarked=True), False),
        (Target(apis=ANTHROPIC, fixed=875), Guess(), False),
        (Target(apis=RESPONSES, marks_cache=True, fixed=875), Guess(), False),
    ],
)
def test_a_request_is_marked_only_where_it_could_be_cached(target, guess, is_marked):
    at = replace(cursor(window := talk("q1")), target=target)
    (asked,) = compile_request(at, draft(window, guess=guess)).entries
    assert (b"cache_control" in asked.body) == is_marked


@pytest.mark.parametrize(
    ("own", "summary", "expected"),
    [
        ([1, 2, 3], 5_000, "[notice] q1 c1 o1"),
        ([1, 2, 3], 100, "e1 c1 o1~"),
        ([2, 3], 5_000, "[notice] c1 o1"),
    ],
)
def test_the_turns_question_comes_back_if_the_summary_that_stood_for_it_must_go(
    own, summary, expected
):
    (asked, *round), (made,) = talk(f"q1 c1 o1:{5_100 - summary}"), talk(f"e1:{summary}")
    made = replace(made, id=NO_ID, tokens=summary)
    window = [asked, made, *round]
    at = cursor(window, read=1, context_tokens=1_000)
    newer = reading([replace(made, id=-1)], revision=2, head=folded(cut=2, next_id=4))
    at = replace(at, run=replace(at.run, own=spans.of(own)), newer=newer)
    assert names(compile_request(at, draft(window)).entries) == expected


def test_a_kept_call_outlasts_the_rest_of_a_shortened_history():
    window = talk("q1:200 c1 o1:650 a1:200 q2")
    request = compiled(window, context_tokens=1_000, keep_latest=("tool",))
    assert request.shortened and window[2] in request.entries


def test_what_an_overlapping_turn_stored_is_lowered_with_the_history():
    window = stored(user("Mine."), user([PICTURE]), assistant("A cat."), user("Mine too."))
    at = cursor(window, lowering=NO_MEDIA, head=folded(cut=0, next_id=5))
    at = replace(at, run=replace(at.run, own=spans.of([1, 4])))
    assert "base64" not in str(items_of(sendable(at, draft(window[1:]))))
