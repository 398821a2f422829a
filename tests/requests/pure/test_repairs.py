"""What is tried after a refusal that we do not understand."""

import pytest
from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import Checkpoints, Head, Log, Lowering
from coordinator.core.spans import LOWEST
from coordinator.items.entry import NO_ID, UNSAVED
from coordinator.requests.repairs import guesses_to_try
from tests.requests.pure import cursor, draft, talk

FOLDED = Head(checkpoints=Checkpoints(cut=2))


def tries(window, is_unreadable=False, **options):
    guesses = guesses_to_try(cursor(window, **options), draft(window), is_unreadable, "")
    return [guess.lowering for guess in guesses if guess.lowering]


def test_the_history_goes_down_a_level_at_a_time_and_the_live_turn_stays():
    assert tries(talk("q1 a1 q2 c1 o1")) == [
        Lowering(),
        Lowering((3, LOWEST, LOWEST), items=2),
        Lowering((3, 3, LOWEST), items=2),
        Lowering((3, 3, 3), items=2),
    ]


@pytest.mark.parametrize("id", [UNSAVED, NO_ID])
def test_a_question_that_is_not_stored_yet_is_never_covered(id):
    window = [*talk("q1 a1"), replace(talk("q2")[0], id=id)]
    assert tries(window, read=3)[-1] == Lowering((3, 3, 3), items=2)


def test_a_first_turn_has_nothing_to_cover():
    assert tries(talk("q1 c1 o1"))[-1] == Lowering((1, 1, 1))


def test_what_was_learned_before_is_kept():
    learned = Lowering((3, 3, 3))
    assert tries(talk("q1 a1 q2 a2 q3"), lowering=learned)[:2] == [
        Lowering((3, 3, 3), items=2),
        Lowering((5, 3, 3), items=4),
    ]


@pytest.mark.parametrize(
    ("is_unreadable", "policy", "expected"),
    [
        (False, {}, "exact portable no_media text text+"),
        (True, {}, "exact portable portable+ no_media+ text+"),
        (True, {"lowest_level": "exact"}, "exact exact+"),
        (False, {"lowest_level": "no_media"}, "exact portable no_media"),
        (True, {"auto_rebuild": False}, "exact portable no_media text"),
    ],
)
def test_a_summarys_originals_come_last_unless_the_service_cannot_decrypt(
    is_unreadable, policy, expected
):
    """A plus marks the tries with the originals in place of the summary."""
    tried = tries(talk("e1 q1"), is_unreadable, head=FOLDED, **policy)
    assert " ".join(t.outcome().level + "+" * (t.unreadable == -1) for t in tried) == expected


def test_our_marker_goes_before_any_history_and_each_level_has_its_reason():
    window = talk("q1 a1 q2")
    first, *later = guesses_to_try(cursor(window), draft(window), False, "No.")
    assert first.unmarked and first.lowering is None
    assert {(guess.unmarked, guess.lowering.refusal) for guess in later} == {(True, "No.")}


def test_what_overlapping_turns_stored_is_lowered_too():
    window = talk("q1 a1 q2 q3 a3 q4")
    at = cursor(window, head=Head(log=Log(spans.of(range(1, 7)), next_id=7)))
    at = replace(at, run=replace(at.run, own=spans.of([1, 3, 6])))
    *_, last = guesses_to_try(at, draft(window), False, "")
    assert last.lowering.below == (6, 6, 6)
