"""Reusing the work on old turns changes nothing but the work."""

from functools import partial

import pytest
from msgspec.structs import replace

from coordinator.dialects.protocol import Conditions, dialect_named
from coordinator.items.bodies import items_of
from coordinator.items.entry import RESPONSES
from coordinator.requests.reuse import reusing_old_turns
from coordinator.requests.windows import apply
from tests.requests.pure import names, stored, talk, typed
from tests.support import call, output, user

RULE = partial(apply, dialect_named("responses").turn_rules)
CONDITIONS = Conditions(RESPONSES, for_a_turn=True)
WAITING = replace(CONDITIONS, keep_open=lambda call: bool(call.opens))


def work_for(*scripts, conditions=CONDITIONS):
    """What the rule is given for the last window, with `!` if it is told that no turn follows."""
    memo, rows, given = {}, {}, []

    def rule(window, conditions):
        given.append(names(window) + {True: "!", False: ""}[conditions.is_latest])
        return RULE(window, conditions)

    for script in scripts:
        given.clear()
        window = [rows.setdefault((entry.id, entry.body), entry) for entry in talk(script)]
        assert reusing_old_turns(memo, "key", rule, window, conditions) == RULE(window, conditions)
    return given


@pytest.mark.parametrize(
    ("scripts", "work"),
    [
        (["q1 c1"], ["q1 c1!"]),
        (["a1"], ["a1!"]),
        (["q1 a1 q2"], ["q1 a1", "q2!"]),
        (["q1 a1 q2", "q1 a1 q2 c1 o1"], ["q2 c1 o1!"]),
        (["q1 c1 q2", "q1 c1 q2 a2 q3"], ["q2 a2", "q3!"]),
        (["q1 a1 q2", "q1 a1 q2 a2 q3", "q1 a1 q2 a2 q3"], ["q3!"]),
    ],
)
def test_only_new_turns_are_worked_on(scripts, work):
    assert work_for(*scripts) == work_for(*scripts, conditions=WAITING) == work


@pytest.mark.parametrize(
    ("scripts", "work"),
    [
        pytest.param(["q1 a1 q2", "q1 a9 q2"], ["q1 a9", "q2!"], id="an item changed"),
        pytest.param(["q1 a1 q2 a2 q3", "q1 a1 q2 a2"], ["q1 a1", "q2 a2!"], id="one was popped"),
        pytest.param(["q1 r1 q2", "q1 r1 a1 q2"], ["q1 r1 a1", "q2!"], id="the turn went on"),
        pytest.param(["q1 c1 q2", "q1 c1 q2 o1"], ["q1 c1 q2 o1!"], id="a late output"),
        pytest.param(
            ["q1 c1 q2", "q1 c1 q2 o1 q3"], ["q2 o1", "q1 c1 q2 o1", "q3!"], id="an old late output"
        ),
        pytest.param(
            ["q1 q2", "q1 q2 c1 q3", "q1 q2 c1 q3 o1"], ["q1 q2 c1 q3 o1!"], id="to a later turn"
        ),
    ],
)
def test_old_work_is_done_again_if_it_no_longer_holds(scripts, work):
    assert work_for(*scripts) == work


def test_a_call_that_is_no_longer_waited_for_gets_its_result():
    window, memo = talk("q1 a1 q2 c1 q3"), {}
    reusing_old_turns(memo, "key", RULE, window[:3], WAITING)
    assert reusing_old_turns(memo, "key", RULE, window, WAITING) == window
    assert reusing_old_turns(memo, "key", RULE, window, CONDITIONS) == RULE(window, CONDITIONS)


def test_each_key_has_its_own_results():
    window, memo = talk("q1 a1 q2"), {}
    reusing_old_turns(memo, "other", lambda window, conditions: [], window, CONDITIONS)
    assert reusing_old_turns(memo, "key", RULE, window, CONDITIONS) == window


def test_a_message_that_two_turns_hold_is_sent_once():
    said = typed("Hello") | {"id": "msg_1"}
    window = stored(user("One"), said, user("Two"), said)
    assert reusing_old_turns({}, "key", RULE, window, CONDITIONS) == window[:3]


@pytest.mark.parametrize("ids", [(["a", "a"], ["a_2"]), (["a_2"], ["a", "a"])])
def test_a_call_id_that_was_made_up_in_one_turn_is_not_used_in_another(ids):
    first, second = ([item for id in turn for item in (call(id), output(id))] for turn in ids)
    window = stored(user("One"), *first, user("Two"), *second)
    sent = items_of(reusing_old_turns({}, "key", RULE, window, CONDITIONS))
    assert len({item["call_id"] for item in sent if "call_id" in item}) == 3
