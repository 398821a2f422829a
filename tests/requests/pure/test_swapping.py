"""A run takes up a newer window, or a summary's originals, and its filter's choices stand."""

import pytest
from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import Checkpoints, Form, Head, Log, Marks
from coordinator.dialects.writing import UNKNOWN_OUTCOME
from coordinator.items.entry import NO_ID, UNSAVED
from coordinator.requests.swapping import swapped, unfolded
from tests.requests.pure import names, reading, stored, talk
from tests.support import output, user


def head(cut, marks=None, deleted=(), rewritten=0):
    ids = spans.minus(spans.of(range(1, 10)), spans.of(deleted))
    log = Log(ids, next_id=10, rewritten=rewritten)
    return Head(log=log, checkpoints=Checkpoints(cut=cut), marks=marks or Marks())


def unstored(script, id=NO_ID):
    return [replace(entry, id=id) for entry in talk(script)]


def swap(entries, newer, cut, held=None, is_filtered=True, read=99, revision=0, **changes):
    """With a `revision`, the run was resumed after the window had changed."""
    held = entries if held is None else held
    first, now = reading(held, revision, read=read), reading(newer, head=head(cut, **changes))
    return names(swapped(entries, held, first, now, is_filtered))


SUMMARY = talk("e1")


def test_what_was_folded_or_deleted_goes_and_what_is_not_stored_yet_stays():
    window = [*talk("q1 a1 q2 a2 q3"), *talk("a3", first=10), *unstored("q4", UNSAVED)]
    assert swap(window, [*SUMMARY, *window[2:5]], cut=3, deleted=[4]) == "e1 q2 q3 a3 q4"


def test_a_carried_item_stays_as_the_filter_left_it():
    held = talk("d1 q1 q2 q3 q4")
    shown = [held[0], *talk("q9", first=2), *held[3:]]
    newer = [*talk("d7"), *SUMMARY, *held[1:4]]
    assert swap(shown, newer, cut=5, held=held) == "d7 e1 q9 q3 q4"


def test_the_whole_checkpoint_is_taken_wherever_later_items_stand_in_it():
    window = talk("q1 a1 q2")
    assert swap(window, [window[2], *SUMMARY], cut=3) == "e1 q2"


@pytest.mark.parametrize(
    "marks",
    [
        *(Marks(**{mark: spans.of([2])}) for mark in ("withheld", "unseen", "appended")),
        Marks(forms={2: Form(1, 1)}),
    ],
)
def test_no_item_comes_in_past_a_filter_unless_some_request_showed_it_as_it_is(marks):
    window, newer = talk("q3", first=5), [*SUMMARY, *talk("q1 q2")]
    assert swap(window, newer, cut=5, marks=marks) == "e1 q1 q3"
    assert swap(window, newer, cut=5, marks=marks, is_filtered=False) == "e1 q1 q2 q3"


def test_an_item_that_a_filter_added_before_the_run_had_it_is_not_replaced():
    assert swap(talk("q9"), [*SUMMARY, *talk("q1")], cut=2, held=[]) == "e1 q9"


@pytest.mark.parametrize(
    ("carried", "changes", "expected"),
    [
        pytest.param([], {}, "e1 q2 c1", id="folded"),
        pytest.param([2, 3], {}, "e1 q3 q2 c1", id="before another's"),
        pytest.param([0, 2, 4], {}, "e1 q1 q2 d1 c1", id="carried"),
        pytest.param([], {"deleted": [3]}, "e1 c1", id="deleted"),
    ],
)
def test_the_runs_own_question_stays_the_last(carried, changes, expected):
    log = talk("q1 a1 q2 q3 d1 c1")
    window, newer = [*log[:3], log[5]], [*SUMMARY, *(log[index] for index in carried)]
    assert swap(window, newer, cut=6, read=3, **changes) == expected


def test_the_question_stays_folded_only_into_the_services_summary_of_this_run():
    window = [*talk("q1"), *unstored("e1"), *talk("c1", first=2)]
    assert swap(window, SUMMARY, cut=2, read=1) == "e1 c1"
    assert swap(window, talk("e2"), cut=2, read=1) == "e2 q1 c1"


@pytest.mark.parametrize(("rewritten", "expected"), [(0, "e1 q2 e2 c1"), (1, "e1 q2 c1")])
def test_the_runs_own_summary_goes_once_something_was_deleted(rewritten, expected):
    window = [*talk("q1 a1 q2"), *unstored("e2"), *talk("c1", first=4)]
    assert swap(window, SUMMARY, cut=3, rewritten=rewritten) == expected


def test_what_a_filter_added_keeps_its_place():
    window = [*unstored("q8"), *talk("q1 a1 q2"), *unstored("q1 q9")]
    assert swap(window, [*SUMMARY, window[1]], cut=3) == "q8 e1 q1 q2 q1 q9"


def test_a_resumed_run_loses_old_history_that_we_no_longer_recognise():
    window = [*unstored("d1 q7 a7"), *talk("q2", first=3), *unstored("q1 q9")]
    assert swap(window, [*SUMMARY, *talk("q1")], cut=3, revision=-1) == "d1 e1 q1 q2 q9"


def test_our_result_for_a_folded_call_goes_but_no_real_item_does():
    ours, quoting = stored(output("a", UNKNOWN_OUTCOME), user(f"q8 {UNKNOWN_OUTCOME}"))
    added = [replace(entry, id=NO_ID) for entry in (ours, quoting)]
    window = [*talk("q1 c1"), *added, *unstored("o9"), replace(ours, id=3)]
    assert swap(window, SUMMARY, cut=3) == "e1 q8 o9 ?"


ORIGINALS = talk("q1 a1 q2 a2")
CHECKPOINT = [ORIGINALS[0], ORIGINALS[2], *SUMMARY]


def unfold(entries, originals=ORIGINALS, checkpoint=CHECKPOINT, marks=None):
    return names(unfolded(entries, originals, reading(checkpoint, head=head(5, marks))))


def test_originals_take_the_summarys_place_between_what_a_filter_added():
    window = [*unstored("d1"), *CHECKPOINT, *talk("q3", first=5), *unstored("q9")]
    assert unfold(window) == "d1 q1 a1 q2 a2 q3 q9"


def test_an_original_that_the_filter_changed_or_dropped_does_not_come_back():
    assert unfold([*talk("q9", first=3), *SUMMARY]) == "a1 q9 a2"


def test_nor_does_one_that_is_withheld():
    assert unfold(CHECKPOINT, marks=Marks(withheld=spans.of([3]))) == "q1 a1 a2"


@pytest.mark.parametrize("other", [talk("s1"), unstored("e2")])
def test_no_original_comes_back_if_the_filter_dropped_the_summary(other):
    window = [*other, *talk("q3", first=5)]
    assert unfold(window) == names(window)


def test_of_what_was_never_folded_instructions_go_first_and_the_rest_last():
    log = talk("q1 d1 a1 c1")
    checkpoint = [*SUMMARY, log[1], log[3]]
    assert unfold(checkpoint, [log[0], log[2]], checkpoint) == "d1 q1 a1 c1"


def test_a_carried_question_that_is_the_last_keeps_its_place():
    window = talk("q1 d1 c1")
    assert swap(window, [*SUMMARY, *window[:2]], cut=3, read=1) == "e1 q1 d1 c1"
