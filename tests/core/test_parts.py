"""The core's pure helpers: sets of ids, pairing and cuts."""

from itertools import combinations, product

import pytest
from msgspec.structs import replace

from coordinator import Policy, Reason
from coordinator.compaction.selection import live_request
from coordinator.core import spans
from coordinator.core.cuts import choose_cut, marked
from coordinator.core.records import Checkpoint
from coordinator.items.entry import HOSTED, MAY_STAY_OPEN
from coordinator.items.pairing import carried, leaders, open_calls, pair_calls, seams, with_partners
from coordinator.usage import NO_USAGE
from tests.support.core import entries, names

SETS = [set(chosen) for size in range(6) for chosen in combinations(range(-1, 4), size)]


def window(text, **changes):
    """Numbered from 1, with the fields of some named entries changed."""
    return [replace(e, **changes.get(names([e]), {})) for e in entries(text, 1)]


def test_spans_agree_with_sets():
    assert spans.of([7, 2, 1, 2]) == (1, 3, 7, 8)
    for one, other in product(SETS, repeat=2):
        a, b = spans.of(one), spans.of(other)
        assert spans.union(a, b) == spans.of(one | other)
        assert spans.minus(a, b) == spans.of(one - other)
        assert spans.common(a, b) == spans.of(one & other)
    for ids, start, stop in product(SETS, range(-1, 5), range(-1, 5)):
        a, between = spans.of(ids), set(range(start, stop))
        assert (list(spans.members(a)), spans.count(a)) == (sorted(ids), len(ids))
        assert spans.holds(a, start) == (start in ids)
        assert spans.minus(a, (start, stop)) == spans.of(ids - between)
        if start <= stop:
            assert spans.add(a, start, stop) == spans.of(ids | between)
            assert spans.within(a, start, stop) == spans.of(ids & between)
        assert spans.part(a, start + 1, stop + 1) == spans.of(sorted(ids)[start + 1 :][: stop + 1])


@pytest.mark.parametrize(
    ("keys", "runs"),
    [
        ([1, 2, 3, -2, -1, 7], (1, 4, -2, 0, 7, 8)),
        ([5, 4, 9, 10, 9], (5, 6, 4, 5, 9, 11, 9, 10)),
        ([1, 3, 4, 5, 4, 4], (1, 2, 3, 6, 4, 5, 4, 5)),
    ],
)
def test_a_checkpoint_keeps_its_keys_as_runs(keys, runs):
    assert spans.in_order(keys) == runs
    assert Checkpoint(0, 0, 0, runs, (0, 0), 0, 0, 0, NO_USAGE).window() == keys


@pytest.mark.parametrize(
    ("text", "answered", "unanswered", "orphans"),
    [
        ("c1 c2 o2 o1", [(1, 2), (0, 3)], [], []),
        ("o1 c2 u3", [], [1], [0]),
        ("c1 c1 o1 o1", [(0, 2), (1, 3)], [], []),
        ("c1 a2 c1 o1", [(0, 3)], [2], []),
        ("u4 c1 u2 c1 u3 c1 o1", [(5, 6)], [1, 3], []),
        ("c2 o2 c1 o1 o1", [(0, 1), (2, 4)], [], [3]),
    ],
)
def test_an_output_answers_the_latest_response_with_its_call(text, answered, unanswered, orphans):
    pairs = pair_calls(window(text))
    assert [(call, output) for call, output, _ in pairs.answered] == answered
    assert open_calls(window(text)) == unanswered
    assert [index for index, _ in pairs.orphans] == orphans
    for *indexes, link in (*pairs.answered, *pairs.unanswered, *pairs.orphans):
        assert link == f"function_call:{text.split()[indexes[0]][1:]}"


def test_a_second_output_with_no_call_id_replaces_nothing():
    unnamed = window("c1 o1 o1", c1={"opens": ("x:",)}, o1={"closes": ("x:",)})
    assert pair_calls(unnamed) == ([(0, 1, "x:")], [], [(2, "x:")])


def test_reasoning_leads_the_rest_of_its_response():
    assert leaders(window("a9 r1 a1 c2 o2 a3 r4 a4")) == {2: 1, 3: 1, 7: 6}
    assert leaders(window("r1 c1 o1 a2", o1={"traits": HOSTED})) == {1: 0, 2: 0, 3: 0}


def test_seams_lie_between_responses_and_rounds():
    assert seams(window("u1 r2 a2 c2 c3 o2 o3 a4 c5 a6 r7 u8 r9 d9")) == [1, 7, 8, 10, 11, 12]


@pytest.mark.parametrize(
    ("chosen", "alone", "whole"),
    [("u1", "u1", "u1"), ("o2", "r2 c2 o2", "r2 c2 c3 o2 o3"), ("o3", "c3 o3", "c3 o3")],
)
def test_partners(chosen, alone, whole):
    text = "a9 u1 r2 c2 c3 o2 o3 r4 u5 r6"
    at = text.split().index
    assert with_partners(window(text), [at(chosen)]) == set(map(at, alone.split()))
    found = with_partners(window(text), [at(chosen)], whole_responses=True)
    assert found == set(map(at, whole.split()))
    assert with_partners(window(text), [0, at("u5")]) == {0, at("u5")}


def test_a_call_goes_with_the_program_that_made_it():
    made = window("c1 c2 o2 o1 u3", c2={"caller": "function_call:1"})
    assert with_partners(made, [2]) == with_partners(made, [3]) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("text", "barrier", "keep", "cut"),
    [
        ("", 0, 0, Reason.NOTHING_TO_FOLD),
        ("u1 a2 u3 a4 u5", 5, 0, 5),
        ("u1 a2 u3 a4 u5", 5, 1, 4),
        ("u1 a2 u3 a4 u5", 5, 2, 2),
        ("u1 a2 u3 a4 u5", 5, 9, Reason.NOTHING_TO_FOLD),
        ("u1 a2 u3 a4 u5", 3, 1, 2),
        ("u1 a2 u3 a4 u5", 1, 1, Reason.UNCONFIRMED),
        ("a1 u2 a3", 3, 1, 1),
        ("a1 a2 u3", 1, 1, Reason.UNCONFIRMED),
        ("u1 a2", 0, 1, Reason.NOTHING_TO_FOLD),
        ("u1 a2 u3 c4", 4, 0, 2),
        ("u1 a2 u3 r4", 4, 0, 2),
        ("u1 c2", 2, 0, Reason.PENDING_CALL),
        ("u1 a2 u3 c4", 4, 2, Reason.NOTHING_TO_FOLD),
        # A turn of half the trigger is cut between its rounds.
        ("u1 a2 u3 c4 o4 c05 o05 c6 o6", 9, 1, 7),
        ("u1 a2 u3 c4 o4 c05 o05 c6 o6", 7, 1, 7),
        ("u1 a2 u3 c4 o4 c05 o05 c6 o6", 6, 1, 5),
        ("u1 a2 u3 c4 o4 c05 o05 c6 o6", 4, 2, 2),
        ("u1 a2 u3 c4 o4 c05 o05 c6 o6", 9, 0, 9),
        ("u1 a2 u3 c4 o04 c5 o5", 7, 1, 2),
        ("u1 a2 u03 a04", 4, 2, Reason.NOTHING_TO_FOLD),
    ],
)
def test_where_the_tail_is_cut(text, barrier, keep, cut):
    assert choose_cut(window(text), barrier, keep, Policy(trigger_tokens=400)) == cut


def test_a_turn_is_also_cut_when_it_has_many_items_or_does_not_fit():
    rounds = " ".join(f"c{n} o{n}" for n in range(2, 21))
    short, long, policy = f"u1 {rounds}", f"u1 {rounds} a30", Policy(trigger_items=5)
    assert choose_cut(window(short), 99, 1, policy) is Reason.NOTHING_TO_FOLD
    assert choose_cut(window(long), 99, 1, Policy()) is Reason.NOTHING_TO_FOLD
    assert choose_cut(window(long), 99, 1, policy) == 39
    assert choose_cut(window(short), 99, 1, policy, urgent=True) == 37
    assert choose_cut(window("u1 c2", c2={"traits": MAY_STAY_OPEN}), 2, 0, policy) == 2


def test_what_is_carried_past_a_cut():
    prefix = window("d1 d2 d3 u4 r5 c5 c6 o6 a7", d2={"id": -1}, d3={"id": 0})
    assert carried(prefix, []) == {0, 4, 5}
    assert carried(prefix, marked(prefix, (8, 9))) == {0, 4, 5, 6, 7}


def test_the_live_request_is_the_one_whose_turn_is_cut():
    u1, u2, c3, o3, a4, u5 = window("u1 u2 c3 o3 a4 u5")
    assert live_request([u1, u2, c3, o3], None) is live_request([u1, u2, c3, o3], a4) is u2
    assert live_request([u1, replace(u2, id=0), c3, o3], a4) is u1
    assert live_request([u2, c3, o3], u5) is live_request([u2, c3, o3, a4], None) is None
    assert live_request([c3, o3], a4) is None
