import pytest

from coordinator.kept.words import Words
from coordinator.requests.our_messages import Kept, kept_items
from coordinator.stress.calls import Answer, Append, Outcome, Pop, TakeTurn
from coordinator.stress.ledger import Ledger
from coordinator.testing.service.summaries import compaction_item
from tests.support import assistant, call, output, user

Q, A, OLD = user("q"), assistant("a"), user("from before the clear")
APPEND = Append("s", [Q, A], "key")
TOOL_TURN = TakeTurn("s", [(Q, call("c")), (output("c"), A)], through_client=False)

OK, UNKNOWN, CLEARED = Answer(), Answer(Outcome.UNKNOWN), Answer(Outcome.CLEARED)
POPPED_A, POP_IN_DOUBT = (Pop("s"), Answer(popped=A)), (Pop("s"), UNKNOWN)


def verdict(history, transcript, window=None, raced_clear=False):
    ledger = Ledger()
    for work, answer in history:
        ledger.enter(work, answer, raced_clear=raced_clear)
    return [found.violation for found in ledger.audit(transcript, window or transcript)]


def summary(*items):
    return compaction_item("cmp_1", "a", list(items), retained=[])


@pytest.mark.parametrize(
    ("history", "transcript", "expected"),
    [
        ([(APPEND, OK)], [Q, A], []),
        ([(APPEND, OK)], [Q], ["lost"]),
        ([(APPEND, OK)], [Q, A, A], ["doubled"]),
        ([(APPEND, OK)], [OLD, Q, A], ["revived"]),
        ([(APPEND, OK), POPPED_A], [Q], []),
        ([(APPEND, OK), POPPED_A], [Q, A], ["revived"]),
        ([(APPEND, OK), POP_IN_DOUBT], [Q, A], []),
        ([(APPEND, OK), POP_IN_DOUBT], [Q], []),
        ([(APPEND, OK), POP_IN_DOUBT], [], ["lost"]),
        ([(APPEND, UNKNOWN)], [], []),
        ([(APPEND, UNKNOWN)], [Q, A], []),
        ([(APPEND, UNKNOWN)], [Q], ["lost"]),
        ([(APPEND, UNKNOWN)], [Q, A, Q, A], ["doubled", "doubled"]),
        ([(TOOL_TURN, UNKNOWN)], [Q, call("c")], []),
    ],
)
def test_the_transcript_is_held_against_the_answers(history, transcript, expected):
    assert verdict(history, transcript) == expected


def test_a_turn_may_end_only_if_something_was_popped_and_then_stores_no_answer():
    ended = (TOOL_TURN, Answer(Outcome.EDITED))
    pops = [(Pop("s"), Answer(popped=item)) for item in (call("c"), Q)]
    assert verdict([ended, *pops], []) == []
    assert verdict([ended, *pops], [A]) == ["revived"]
    assert verdict([ended], [Q, call("c")]) == ["errors"]


def test_a_write_that_raced_the_clear_may_be_gone_and_a_refused_one_must_be():
    assert verdict([(APPEND, OK)], [], raced_clear=True) == []
    assert verdict([(TOOL_TURN, CLEARED)], [Q], raced_clear=True) == ["revived"]


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ([summary(Q, A)], []),
        ([Q, summary(Q), A], []),
        ([summary(Q), Q, A], []),
        ([summary(Q), Q, Q, A], ["doubled"]),
        ([summary(Q)], ["lost"]),
        ([summary(Q, A), A], ["doubled"]),
        ([summary(OLD, Q), A], ["revived"]),
        ([OLD, summary(Q), A], ["revived"]),
        ([summary(Q, A), *kept_items(Kept([Words(Q["content"], "")]))], []),
        ([summary(Q, A), *kept_items(Kept([Words(OLD["content"], "")]))], ["revived"]),
    ],
)
def test_the_window_is_held_against_what_summaries_folded(window, expected):
    assert verdict([(APPEND, OK)], [Q, A], window) == expected
