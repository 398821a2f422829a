"""What runs read and write on the pure core: marks, response ids, sizes and pauses."""

import pytest
from msgspec.structs import replace

from coordinator import HistoryChanged, InvalidInput, Reason, SessionCleared
from coordinator.core import messages as m
from coordinator.core.context import Due
from coordinator.core.records import Ceiling, Pause, ResponseRef, Size
from coordinator.core.spans import LOWEST
from coordinator.dialects.protocol import ModelReply
from coordinator.events import CompactionApplied, CompactionDiscarded, RunsDying
from coordinator.items.entry import HOSTED, Style
from coordinator.outcomes import DEATHS_BEFORE_WARNING, RUNS_KEEP_DYING
from coordinator.requests.coverage import all_shown
from coordinator.requests.cursor import Cursor
from coordinator.requests.request import Request
from coordinator.usage import NO_USAGE
from tests.support.core import FORCE, Core, Run, entries, names


@pytest.mark.parametrize(
    ("message", "held", "before_limit", "whole"),
    [
        (m.Begin(), "S9 r3 a3 u4 r5 c5 o5 a6", "", True),
        (m.Begin(9), "S9 r3 a3 u4 r5 c5 o5 a6", "", True),
        (m.Begin(7, keep_checkpoint=False), "r3 a3 u4 r5 c5 o5 a6", "", False),
        (m.Begin(6), "S9 a3 u4 r5 c5 o5 a6", "r3", False),
        (m.Begin(1), "S9 a6", "r5 c5 o5", False),
        (m.Begin(4), "S9 r5 c5 o5 a6", "", False),
    ],
)
def test_what_a_run_is_handed(message, held, before_limit, whole):
    core = Core("u1 a2")
    core.compact("S9")
    new = entries("r3 a3 u4 r5 c5 o5 a6")
    new[5] = replace(new[5], traits=HOSTED)
    core.send(m.Append(new))
    reading = core.send(message)
    assert (names(reading.entries), names(reading.before_limit), reading.run.whole) == (
        held,
        before_limit,
        whole,
    )
    assert (reading.head, reading.policy) == (core.head, core.context.setup.policy)


def test_outputs_that_come_with_a_response_are_not_shown_by_its_request():
    core = Core()
    recorded = core.turn("u1 c2", unseen="o2", response_id="resp")
    assert (recorded.head, recorded.response) == (core.head, None)
    core.begin(0).answer("u3 a4")
    assert core.plan(FORCE) == "u1 u3 a4"


def test_the_first_new_mark_decides_whether_an_attempt_is_void():
    core = Core("u1 a2")
    attempt = core.claim()
    core.turn("u3 a4", hiding="u1 u3")
    assert core.finish(attempt, "S5") is None
    attempt = core.claim()
    core.turn("u6 a7", hiding="u1 u6", showing="a7'1")
    assert core.finish(attempt, "S8")
    assert (core.window, core.head.marks.unseen) == ("S8 u1 u3 u6 a7", ())


def test_the_same_form_again_is_no_news_and_each_form_has_its_own_row():
    core = Core("u1 a2")
    core.turn("u3", showing="u1'1 a2'1")
    core.turn("u4", showing="u3'1")
    attempt = core.claim()
    core.turn("u5", showing="u1'1")
    assert core.stored == "u1 a2 u3 u4 u5 u1'1 a2'1 u3'1"
    assert core.finish(attempt, "S6")
    core.turn("u7", hiding="S6")
    assert core.plan(FORCE) == "u5 u7"


def test_a_verdict_on_deleted_items_leaves_nothing():
    core = Core("u1 a2 u3")
    run = core.begin()
    core.send(m.Truncate(2))
    run.answer("a4", hiding="a2", showing="u3'1")
    assert (core.stored, core.head.marks.withheld) == ("u1 a4", ())


def test_our_preview_is_a_form_only_until_the_item_is_shown_whole():
    core = Core("u1")
    run = core.begin()
    run.write("u2 u3")
    run.answer("a4", showing="u1'1~ u2'1~ u3'1~")
    assert core.plan(FORCE) == "u1 u2'1 u3'1 a4"
    core.begin(2).answer("a5")
    assert core.plan(FORCE) == "u1 u2'1 u3 a4 a5"
    assert "u3'1" not in core.stored


def test_a_request_that_we_cannot_see_confirms_nothing():
    core = Core("u1 a2", trigger_items=1)
    core.turn("u3 a4", verdict=m.Verdict(unobserved=True))
    assert (core.head.marks.horizon, core.plan()) == (3, Reason.UNKNOWN_COVERAGE)
    assert core.plan(FORCE) == "u1 a2"
    core.turn("u5 a6")
    assert core.plan() == "u1 a2 u3 a4"
    assert core.head.marks.appended == ()


def test_a_verdict_need_not_wait_for_a_write():
    core = Core("u1 a2 u3 a4", trigger_items=9)
    run, measure = core.begin(), m.Measure("model", correction=50)
    core.send(m.Judged(run.run, None, measure, urgent=True))
    assert (core.events(), core.head.size) == ([], Size(model="model"))
    verdict = run.verdict(entries("u5 u6"), hiding="u1 u5", showing="a2'1 u6'1")
    core.send(m.Judged(run.run, verdict, measure, urgent=False))
    assert (core.events(), core.head.marks.withheld) == ([], (1, 2))
    assert core.stored == "u1 a2 u3 a4 a2'1"
    core.send(m.Judged(run.run, None, measure, urgent=True))
    assert core.events() == [Due("s", m.URGENT, 40)]
    core.send(m.Clear())
    head = core.head
    core.send(m.Judged(run.run, verdict, measure, urgent=True))
    assert core.head == head


def test_a_limit_that_is_on_trial_holds_for_its_order_and_is_not_stored():
    core = Core("u1 a2 u3 a4")
    core.send(m.Judged(core.begin().run, m.Verdict(shown=(1, 5)), m.Measure(), True, 40))
    assert core.events() == [Due("s", replace(m.URGENT, context_tokens=40), 40)]
    assert core.status.context_tokens is None
    assert core.plan() is Reason.BELOW_TRIGGER
    assert core.plan(replace(m.AUTOMATIC, context_tokens=40)) == "u1 a2"


def test_a_response_id_is_kept_only_while_it_describes_the_window():
    core = Core("u1")
    assert core.turn("a2").response == ResponseRef("", (LOWEST, 3), True)
    core.turn("a3", response_id="short", measure=m.Measure(shortened=True))
    core.turn("c4", response_id="open")
    late = core.begin()
    core.send(m.Pop())
    late.answer("a5", response_id="late")
    assert core.head.runs.responses == ()
    for number in range(6, 11):
        core.turn(f"a{number}", response_id=f"resp{number}", hiding="a2")
    assert [ref.id for ref in core.head.runs.responses] == ["resp7", "resp8", "resp9", "resp10"]
    assert core.head.runs.responses[-1] == ResponseRef("resp10", (LOWEST, 2, 3, 11), False)


def test_a_response_id_may_come_after_the_write():
    core = Core("u1")
    recorded = core.turn("a2", style=Style(omit_reasoning_ids=True))
    told = m.Responded(recorded.run, replace(recorded.response, id="resp"), stored=True)
    core.send(replace(told, response=None))
    core.send(told)
    assert core.head.runs.responses == (told.response,)
    core.send(m.Pop())
    core.send(told)
    core.send(replace(told, stored=False))
    core.turn("a3")
    assert (core.head.runs.responses, core.head.runs.style) == ((), Style(True, True))
    core.turn("a4", style=Style())
    assert core.head.runs.style == Style(unstored=True)
    core.send(m.Clear())
    core.send(replace(told, stored=False))
    assert core.head.runs.style == Style()


def test_usage_corrects_the_estimate_while_the_window_is_the_same():
    core = Core()
    core.turn("u1", measure=m.Measure(fixed=7, tokens=500))
    assert core.status.tokens == 17
    core.turn("a2", measure=m.Measure(fixed=7, tokens=90, correction=70))
    core.turn("a3", measure=m.Measure(fixed=8))
    assert (core.status.tokens, core.head.size.largest) == (100, 500)
    late = core.begin()
    core.compact("S4")
    assert (core.status.tokens, core.head.size.unremoved) == (18, 70)
    late.answer("a5", measure=m.Measure(fixed=8, correction=999))
    assert (core.status.tokens, core.head.size.unremoved) == (28, 8)
    core.turn("a6", measure=m.Measure(correction=-99))
    assert (core.status.tokens, core.head.size.unremoved) == (0, 0)


def test_the_limits_of_recent_models_are_kept_for_a_time():
    core = Core()
    for model in ("a", "b", "c", "", "e"):
        core.turn("u1", measure=m.Measure(model, Ceiling(1_000, until=200)))
    assert list(core.head.size.ceilings) == ["b", "c", "", "e"]
    core.compact("S2")
    assert list(core.head.size.ceilings) == ["b", "c", "e"]
    for now, known in ((200, 1_000), (201, None)):
        core.context.now = now
        assert core.status.context_tokens == known
    core.turn("u3", measure=m.Measure("c"))
    assert list(core.head.size.ceilings) == ["b", "e"]


def test_runs_that_keep_dying_are_reported_once():
    core = Core()
    for alone in [False] + [True] * DEATHS_BEFORE_WARNING:
        recorded = core.send(m.Opened(core.begin().run, entries("u1"), alone=alone))
        assert core.events() == []
    assert (recorded.head, names(recorded.entries), recorded.run.own) == (core.head, "u1", (4, 5))
    assert core.status.last_error == RUNS_KEEP_DYING
    for _ in range(2):
        core.send(m.Opened(core.begin().run, entries("u1"), alone=True))
    assert core.events() == [RunsDying("s", DEATHS_BEFORE_WARNING)]
    core.turn("a2")
    assert (core.status.last_error, core.head.runs.unanswered) == (None, 0)


def test_the_policy_is_asked_at_the_next_run_if_the_last_might_have_gone_on():
    core = Core(trigger_items=1)
    core.turn("u1 a2 u3 a4", final=False)
    assert core.events() == []
    for name in ("u5", "u6"):
        core.send(m.Opened(core.begin().run, entries(name), alone=False))
    assert core.events() == [Due("s", m.AUTOMATIC, 50)]


def pause_on(core, text, limit=None):
    run = core.begin(limit)
    links = tuple(link for entry in entries(text) for link in entry.opens)
    held = (
        (core.head.checkpoints.last_made, run.run.read)
        if limit is None
        else (run.run.read - limit, run.run.read)
    )
    assert run.write(text, Pause(links, run.run, held)).head == core.head
    return run


def resume(core, text):
    return core.send(m.Resume(entries(text)))


def test_a_resumed_run_is_handed_what_it_had_and_is_forgotten_when_it_goes_on():
    core = Core("u1 a2")
    run = pause_on(core, "u3 c4", limit=1)
    pause_on(core, "u5 c6")
    pause_on(core, "u7", limit=0)
    reading = resume(core, "o4")
    assert reading == m.Reading(core.head, run.run, run.held, core.context.setup.policy)
    assert names(resume(core, "a8").entries) == "u7"
    Run(core, reading).write("o4")
    assert len(core.head.runs.pauses) == 2
    core.begin().write("o6")
    assert [pause.links for pause in core.head.runs.pauses] == [()]


def test_after_a_compaction_a_resumed_run_is_judged_only_on_the_originals():
    core = Core("u1 a2")
    core.compact("S3")
    pause_on(core, "u4 c5")
    assert names(resume(core, "o5").entries) == "S3 u4 c5"
    core.turn("u6 a7", showing="u4'1")
    core.compact("u4'1 S8")
    reading = resume(core, "o5")
    assert (names(reading.entries), reading.run.revision) == ("c5", 1)


@pytest.mark.parametrize("deleted", [False, True])
def test_a_resumed_run_leaves_no_response_id_once_something_was_deleted(deleted):
    """Its copy of the deleted item may have passed for another with the same text."""
    core = Core("u1 a2")
    pause_on(core, "u3 c4")
    core.compact("S5")
    cursor = Cursor.at(resume(core, "o4"))
    core.add("u6")
    if deleted:
        core.send(m.Pop())
    cursor = cursor.taking_up(core.send(m.Begin()))
    request = Request(cursor.newer.entries, cursor.revision, 0, 0)
    reply = ModelReply(entries=entries("a7"), id="resp")
    core.send(cursor.storing(request, all_shown(request.entries), (), reply))
    assert [response.id for response in core.head.runs.responses] == ["resp"] * (not deleted)


def test_a_pause_keeps_the_revision_of_what_the_run_had_and_not_of_its_last_request():
    core = Core("u1")
    run = core.begin().run
    pause = Pause(("function_call:2",), run, (LOWEST, run.read))
    core.send(m.Added(replace(run, revision=7), entries("c2"), pause))
    assert resume(core, "o2").run == replace(run, own=(2, 3))


def test_a_summary_that_a_filter_touched_is_withheld_even_if_it_has_left_the_window():
    for options in ({"hiding": "S3"}, {"showing": "S3'1"}):
        core = Core("u1 a2")
        core.compact("S3")
        core.add("u4")
        run = core.begin()
        core.compact("S5")
        run.answer("a6", **options)
        core.send(m.Undo())
        assert core.plan(FORCE) == "u4 a6"


def test_a_resumed_run_that_is_not_on_record_is_not_trusted():
    core = Core("u1 c2")
    reading = resume(core, "o2")
    assert (names(reading.entries), reading.on_record) == ("u1 c2", False)
    assert reading.run == replace(core.begin().run, revision=-1)
    assert (reading.head, reading.policy) == (core.head, core.context.setup.policy)
    assert not resume(Core("o1"), "c3 o3").on_record


@pytest.mark.parametrize(
    ("limit", "erased", "doubtful"),
    [(None, "u1", True), (None, "a2", True), (None, "u5", False), (1, "u5", True)],
)
def test_a_resumed_run_is_doubted_if_it_may_hold_what_was_erased(limit, erased, doubtful):
    core = Core("u1 a2")
    pause_on(core, "u3 c4", limit)
    core.add("u5")
    assert not resume(core, "o4").doubtful
    core.send(m.Erase(core.id(erased)))
    assert resume(core, "o4").doubtful is doubtful


def test_what_was_folded_under_a_paused_run_is_not_taken_for_deleted():
    core = Core("u1 a2")
    core.compact("S3")
    pause_on(core, "u4 c5")
    core.turn("u6 a7")
    core.compact("S8")
    core.add("u9")
    core.send(m.Pop())
    assert not resume(core, "o5").doubtful


def test_a_run_is_still_doubted_after_it_pauses_again():
    core = Core("u1 a2")
    pause_on(core, "u3 c4")
    core.send(m.Erase(core.id("u1")))
    reading = resume(core, "o4")
    still_there = (core.id("a2"), core.head.end)
    Run(core, reading).write("o4 c5", Pause(("function_call:5",), reading.run, still_there))
    assert resume(core, "o5").doubtful


def test_a_run_that_is_not_on_record_is_doubted_after_any_deletion():
    core = Core("u1 c2 u3")
    assert not resume(core, "o2").doubtful
    core.send(m.Pop())
    assert resume(core, "o2").doubtful


def test_a_write_is_refused_if_its_question_was_deleted_but_not_if_it_was_dropped():
    core = Core("u1 a2")
    core.compact("S3")
    core.send(m.DropOriginals())
    run = core.begin()
    run.write("u4")
    core.send(m.Added(run.run, entries("a5"), question=(1, 2, 3, 4)))
    core.send(m.Erase(core.id("u4")))
    with pytest.raises(HistoryChanged, match="question"):
        core.send(m.Added(run.run, entries("a6"), question=(3, 4)))
    assert core.window == "S3 a5"


def test_a_run_cannot_resume_on_a_call_that_is_gone():
    with pytest.raises(InvalidInput, match="never held"):
        resume(Core("u1"), "o2")
    for deletion in (m.Pop(), m.Clear(), m.Delete()):
        core = Core()
        pause_on(core, "u1 c2")
        core.send(deletion)
        assert core.head.runs.pauses == ()
        with pytest.raises(SessionCleared, match="no longer"):
            resume(core, "o2")
    core.add("u1")
    core.send(m.Clear())
    assert not resume(core, "c3 o3").on_record
    core.add("c4 o4 c5")
    assert resume(core, "a6").entries == resume(core, "o5").entries


def test_of_too_many_pauses_one_that_waits_on_no_call_goes_first():
    core = Core()
    for text in ("c1", "u2", "c3", "c4", "c5", "c6", "c7", "c8", "c9"):
        pause_on(core, text)
    assert [pause.run.own[0] for pause in core.head.runs.pauses] == [1, 3, 4, 5, 6, 7, 8, 9]
    pause_on(core, "u10")
    assert [pause.run.own[0] for pause in core.head.runs.pauses] == [3, 4, 5, 6, 7, 8, 9, 10]


def summarising(run, text, before, **options):
    return run.answer(text, summary=(before, *entries("S9", 0)), response_id="resp", **options)


def test_a_summary_within_a_response_becomes_the_checkpoint_and_carries_what_is_withheld():
    core = Core("d1 u2")
    core.turn("a3", hiding="u2")
    recorded = summarising(core.begin(), "u4 a5", 1)
    assert (recorded.checkpointed, recorded.head) == (True, core.head)
    assert (names(recorded.entries), recorded.run.own) == ("u4 a5", (4, 6))
    assert core.window == "d1 S9 u2 a5"
    assert recorded.summary_ids == (core.id("S9"), 0)
    assert core.events() == [CompactionApplied("s", None, 4, 50, 40, NO_USAGE)]
    assert summarising(core.begin(), "a6", 0).checkpointed


@pytest.mark.parametrize(
    ("text", "before", "hiding"), [("u3 a4", 1, "u1"), ("r3 a3", 1, ""), ("a3", 0, "")]
)
def test_a_summary_within_a_response_that_cannot_stand_is_discarded(text, before, hiding):
    core = Core("u1 a2" if before else "")
    assert not summarising(core.begin(), text, before, hiding=hiding).checkpointed
    assert core.events() == [CompactionDiscarded("s", None, NO_USAGE)]
    assert (core.status.checkpoints, core.head.runs.responses) == (0, ())


@pytest.mark.parametrize("unread", ["", "u3 a4"])
def test_a_summary_within_a_response_must_stand_for_the_dropped_originals_too(unread):
    core = Core("u1 a2")
    run = core.begin()
    core.add(unread)
    core.compact("S5")
    core.send(m.DropOriginals())
    assert summarising(run, "u6 a7", 1).checkpointed == (not unread)


def test_a_resumed_run_had_the_copies_in_its_own_window():
    core = Core("u1 a2")
    core.turn("a3", showing="u1'1")
    core.compact("u1'1 S4")
    pause_on(core, "u5 c6")
    assert names(resume(core, "o6").entries) == "u1'1 S4 u5 c6"


def test_a_run_that_ends_leaves_no_pause():
    core = Core("u1")
    run = core.begin()
    run.write("u2", Pause((), run.run, (1, 2)))
    run.answer("a3")
    assert core.head.runs.pauses == ()


def test_a_shortened_request_leaves_no_response_to_fold():
    core = Core("u1")
    core.turn("a2", response_id="resp", measure=m.Measure(shortened=True))
    assert core.head.runs.responses == ()


def test_a_run_that_made_its_session_cannot_write_to_the_next_one():
    core = Core()
    run = core.begin()
    run.write("u1")
    core.send(m.Delete())
    core.add("u2")
    with pytest.raises(SessionCleared):
        run.answer("a3")
