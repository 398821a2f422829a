"""When the pure core starts an attempt, over what, and what each ending leaves."""

import pytest
from msgspec.structs import replace

from coordinator import Compacted, Limits, Reason, Skipped, events
from coordinator.core import messages as m
from coordinator.core.context import Due
from coordinator.core.records import BackingOff, Idle, ResponseRef
from coordinator.core.spans import LOWEST
from coordinator.items.entry import Kind
from coordinator.usage import NO_USAGE, Usage
from tests.support.core import FORCE, Core, entries, names

OPTIONAL = m.Order()
PAID = Usage(5, 1)


def due(**options):
    core = Core(**{"trigger_items": 2, **options})
    core.turn("u1 a2 u3 a4")
    core.events()
    return core


@pytest.mark.parametrize("policy", [{"trigger_items": 3}, {"trigger_tokens": 60}])
def test_a_run_result_queues_an_order_at_the_trigger(policy):
    core = Core(**policy)
    core.turn("u1 a2 u3 a4")
    assert (core.plan(), core.events()) == (Reason.BELOW_TRIGGER, [])
    core.turn("u5 a6")
    assert core.events() == [Due("s", m.AUTOMATIC, 60)]


def test_without_a_compactor_nothing_is_due():
    core = Core("u1 a2", mode=None, trigger_items=1)
    core.turn("u3 a4")
    assert (core.events(), core.plan(FORCE)) == ([], Reason.NO_COMPACTOR)


def test_a_hook_is_asked_whatever_the_triggers_say_and_only_about_the_window_that_it_saw():
    core = Core(should_compact=bool)
    core.turn("u1 a2")
    assert core.events() == []
    core.compact("S3")
    core.turn("u4 a5 u6 a7")
    assert core.events()[-1] == Due("s", m.AUTOMATIC, 50)
    prospect = core.send(m.Consider(m.AUTOMATIC))
    assert (names(prospect.base), names(prospect.tail)) == ("S3", "u4 a5 u6 a7")
    assert core.send(m.Consider(FORCE)) == m.Prospect(50, core.head.checkpoints.keys)
    assert core.plan() == "S3 u4 a5"
    core.send(m.Undo())
    assert core.send(m.Claim(m.AUTOMATIC, prospect.checkpoints)) == Skipped(Reason.STALE)
    assert isinstance(core.send(m.Claim(FORCE, prospect.checkpoints)), m.Assignment)
    assert core.send(m.Consider(FORCE)) == m.Busy(30)


def test_a_session_that_nothing_asks_about_stalls_with_one_warning():
    core = Core("u1 a2", trigger_items=2)
    assert core.events() == []
    for _ in range(5):
        core.add("a3")
    skipped = events.CompactionSkipped("s", Reason.NO_RUN_RESULT)
    assert core.events() == [*[skipped] * 3, events.CompactionStalled("s", Reason.NO_RUN_RESULT)]


@pytest.mark.parametrize("message", [m.Suggest(OPTIONAL), m.Consider(OPTIONAL), None])
def test_a_session_that_was_asked_about_is_not_neglected(message):
    core = Core("u1", trigger_items=1)
    core.send(message) if message else core.turn("u2")
    core.add("a3 u4")
    assert core.events() == []
    core.send(m.Suggest(OPTIONAL))
    assert core.events() == [Due("s", OPTIONAL, core.status.tokens)]


def test_skips_stall_only_past_the_trigger_and_a_checkpoint_ends_the_stall():
    core = Core(trigger_items=3, should_compact=bool)
    for _ in range(5):
        core.turn("u1 a2", verdict=m.Verdict(unobserved=True))
    skipped = events.CompactionSkipped("s", Reason.UNKNOWN_COVERAGE)
    assert core.events() == [*[skipped] * 5, events.CompactionStalled("s", skipped.reason)]
    core.send(m.Suggest(m.AUTOMATIC))
    assert (core.events(), core.head.compaction.stalls) == ([skipped], 3)
    core.compact("S3", m.Order(force=True, mode="input"))
    assert (core.head.compaction.stalls, core.status.last_skip) == (0, None)


@pytest.mark.parametrize(
    ("options", "order", "sent"),
    [
        ({}, m.AUTOMATIC, "u1 a2 u3 a4"),
        ({}, OPTIONAL, "u1 a2 u3 a4 u5 a6"),
        ({}, FORCE, "u1 a2 u3 a4 u5 a6"),
        ({}, m.URGENT, "u1 a2 u3 a4"),
        ({}, m.Order(force=True, include_withheld=True), "u1 a2 u3 a4 u5 a6 u7 a8 u9"),
        ({}, m.Order(mode="input"), "u1 a2 u3 a4 u5 a6 u7 a8"),
        ({"mode": "input"}, FORCE, "u1 a2 u3 a4 u5 a6 u7 a8 u9"),
        ({"mode": "input"}, OPTIONAL, "u1 a2 u3 a4 u5 a6"),
        ({"input_filter": list}, OPTIONAL, "u1 a2 u3 a4 u5 a6 u7 a8"),
    ],
)
def test_who_vouches_for_items_that_no_request_has_shown(options, order, sent):
    core = due(**options, keep_turns=1)
    core.add("u5 a6")
    core.begin().write("u7 a8 u9")
    assert core.plan(order) == sent


@pytest.mark.parametrize("options", [{"mode": "input"}, {"input_filter": list}])
def test_a_mode_or_a_filter_vouches_for_requests_that_we_cannot_see(options):
    core = Core(trigger_items=1, **options)
    for text in ("u1 a2", "u3 a4"):
        core.turn(text, verdict=m.Verdict(unobserved=True))
    assert core.plan() == "u1 a2"


@pytest.mark.parametrize(("keep", "sent"), [(0, "u1 a2 u3 a4 u5 a6"), (2, "u1 a2")])
def test_the_policy_says_how_many_turns_are_spared(keep, sent):
    core = due(keep_turns=keep)
    core.turn("u5 a6")
    assert core.plan() == sent


def test_a_first_turn_that_no_request_has_shown_is_unconfirmed():
    core = Core(trigger_items=1)
    core.begin().write("u1 a2 u3")
    assert core.plan() is Reason.UNCONFIRMED


def test_an_item_that_no_request_has_shown_blocks_nothing_once_it_is_behind_the_cut():
    core = Core()
    core.begin().write("u1")
    core.compact("S2", m.Order(force=True, include_withheld=True))
    core.add("u3 a4")
    assert core.plan(FORCE) == "S2 u3 a4"


def test_an_urgent_order_spares_one_turn_and_cuts_inside_it():
    core = Core(keep_turns=5)
    core.turn("u1 a2 u3 a4")
    assert core.plan(m.URGENT) == "u1 a2"
    core.turn("u5 c6 o6 c7 o7")
    core.compact("S8", m.URGENT)
    assert core.window == "S8 u5 c7 o7"


def test_what_an_urgent_cut_carried_is_still_not_sent_before_a_request():
    core = Core(trigger_items=1, keep_turns=0)
    core.turn("u1 a2")
    run = core.begin()
    core.add("u3 a4")
    run.answer("u5 a6 u7 a8")
    core.compact("S9", m.URGENT)
    assert core.window == "S9 u3 a4 u7 a8"
    assert core.plan() == "S9 u7 a8"


def test_once_a_mark_has_voided_an_attempt_automatic_cuts_stay_behind_the_marks():
    core = due()
    core.turn("u5 a6 u7 a8 u9 a10", hiding="u1")
    assert core.plan() == "a2 u3 a4 u5 a6 u7 a8"
    core.claim()
    core.turn("u11 a12", hiding="u5")
    assert core.plan() == "a2 u3 a4"
    core.turn("u13 a14", hiding="a6 u7")
    assert core.plan() == "a2 u3 a4"
    core.turn("u15 a16", hiding="u9")
    assert core.plan() == "a2 u3 a4 a8"
    assert core.plan(FORCE).endswith("a16")
    core.send(m.Abandoned(core.claim().attempt, Reason.NOTHING_TO_FOLD))
    assert core.plan().endswith("a14")
    assert core.head.marks.frontier == 0


def test_a_cut_behind_the_marks_must_be_worth_paying_for():
    core = due(trigger_items=8)
    core.compact("S20")
    core.turn("u5 a6 u7 " + "a8 " * 8 + "u9 a10")
    core.claim()
    core.turn("u11", hiding="u7")
    assert core.plan().endswith("a10")


@pytest.mark.parametrize(
    ("policy", "summary", "little", "more"),
    [
        ({"trigger_items": 8}, "S9", "u3 a4 u5" + " a6" * 7, "a4 u3 a4 u5" + " a6" * 7),
        ({"trigger_tokens": 120}, "S9", "u3 a4 u5 a06", "u3 a4 a4 u5 a06"),
        ({"trigger_tokens": 80}, "S09 u08", "u3 a4 a4 a4 u5", "u3 a4 a4 a4 a4 u5"),
    ],
)
def test_folding_again_needs_growth_of_a_quarter(policy, summary, little, more):
    for text, grown in ((little, False), (more, True)):
        core = Core("u1 a2", **policy)
        core.compact(summary)
        core.turn(text)
        plan = core.plan()
        assert not isinstance(plan, Reason) if grown else plan is Reason.NO_GROWTH


def test_usage_counts_as_growth_unless_the_last_compaction_left_it():
    core = Core(trigger_tokens=400)
    core.turn("u1 a2", measure=m.Measure(correction=400))
    core.compact("S3")
    core.turn("u4 a5 u6", measure=m.Measure(correction=479))
    assert core.plan() is Reason.NO_GROWTH
    core.turn("a7", measure=m.Measure(correction=480))
    assert core.plan() == "S3 u4 a5"


def response_for(core, order=FORCE):
    assignment = core.claim(order)
    core.send(m.Abandoned(assignment.attempt, Reason.STALE))
    plan = assignment.plan
    return plan.response and (plan.response.id, plan.by_response_only)


def test_a_response_id_stands_in_for_input_only_if_it_holds_just_the_prefix():
    core = Core(trigger_items=1)
    core.turn("u1 a2", response_id="one")
    core.turn("u3 a4", response_id="two")
    assert response_for(core) == ("two", False)
    assert response_for(core, m.AUTOMATIC) is None
    assert response_for(core, m.Order(response_id="one")) == ("one", False)
    for option in ("unstored", "include_withheld", "rebuild"):
        assert response_for(core, replace(FORCE, **{option: True})) is None
    assert response_for(core, replace(FORCE, mode="input")) is None
    run = core.begin()
    core.add("u5")
    run.answer("a6", response_id="gap")
    assert response_for(core) is None
    run = core.begin()
    inexact = replace(run.verdict(entries("a7")), exact=False)
    run.answer("a7", response_id="added to", verdict=inexact)
    assert response_for(core) is None


def test_the_explicit_mode_folds_what_the_response_holds():
    order = m.Order(force=True, mode="previous_response_id", response_id="theirs", unstored=True)
    core = Core("u1 a2")
    assert response_for(core, replace(order, mode=None, unstored=False)) is None
    assignment = core.claim(order)
    assert assignment.plan.response == ResponseRef("theirs", (LOWEST, 3), exact=False)
    assert (names(assignment.entries), assignment.plan.by_response_only) == ("u1 a2", True)
    for spoiler in (m.Pop(), m.Clear(), None):
        core = Core("u1 a2")
        core.send(spoiler) if spoiler else core.turn("a3")
        core.add("u4 a5")
        assert response_for(core, order) is None


@pytest.mark.parametrize("spoiler", ["hiding", "showing", "configuration"])
def test_a_response_that_holds_a_filtered_item_is_not_used(spoiler):
    core = Core("u1", mode="previous_response_id")
    if spoiler == "configuration":
        core.send(m.Append([replace(*entries("d9"), kind=Kind.CONFIGURATION)]))
    core.turn("a2", response_id="resp")
    core.turn("u3 a4", hiding="u3")
    if spoiler != "configuration":
        assert response_for(core) == ("resp", True)
        core.turn("a5", **{spoiler: "u1" if spoiler == "hiding" else "u1'1"})
    assert core.claim().plan.response is None


def test_an_attempt_from_its_claim_to_its_checkpoint():
    core = due()
    assignment = core.claim(m.AUTOMATIC)
    assert names([assignment.following]) == "u3"
    attempt = assignment.attempt
    for now, renewed in ((105, 100), (106, 106)):
        core.context.now = now
        assert core.send(m.Renew(attempt)) is True
        assert core.head.compaction.phase.since == renewed
    applied = core.finish(assignment, "S5", billed=PAID, total=PAID)
    assert (names(applied.base), applied.outcome) == ("S5", Compacted(2, 40, 30, PAID))
    assert core.events() == [
        events.CompactionStarted("s", attempt, 40),
        events.CompactionApplied("s", attempt, 2, 40, 30, PAID),
    ]
    summary, *_, checkpoint = core.rows.values()
    assert (summary.id, summary.time, checkpoint.made_at, checkpoint.usage) == (-1, 106, 106, PAID)
    assert (checkpoint.tokens_before, checkpoint.tokens_after) == (40, 30)
    assert core.send(m.Renew(attempt)) is False
    assert core.finish(assignment, "S6", billed=PAID) is None
    assert core.status.usage == PAID + PAID


def test_the_pieces_of_an_attempt_leave_one_checkpoint_and_a_rebuild_leaves_one_in_all():
    core = Core("u1 a2")
    core.compact("S11")
    core.add("u3 a4 u5 a6")
    attempt, summaries = core.claim().attempt, entries("S12", 0) + entries("S13", 0)
    first = core.send(m.Folded(attempt, summaries[:1], 5, last=False))
    assert (core.window, core.status.compacting) == ("S12 u5 a6", True)
    second = core.send(m.Folded(attempt, summaries[1:], 7, first.outcome))
    assert second.outcome == Compacted(6, 50, 10, NO_USAGE)
    assert core.stored == "S13 S11 u1 a2 u3 a4 u5 a6 # #"
    core.compact("S14", m.Order(force=True, include_withheld=True))
    assert core.stored == "S14 S11 u1 a2 u3 a4 u5 a6 # #"
    assert core.plan(m.REBUILD) == "S14"
    core.add("u7")
    core.compact("S15", m.REBUILD, rebuilt=True)
    assert (core.stored, core.status.checkpoints) == ("S15 u1 a2 u3 a4 u5 a6 u7 #", 1)
    assert Core().plan(m.REBUILD) is Reason.NOTHING_TO_FOLD


def test_failures_back_off_for_twice_as_long_each_time_until_one_succeeds():
    core = due(limits=Limits(retries=10))
    core.context.draw = lambda bits: 2 ** (bits - 1)
    pauses = [core.send(m.Failed(core.claim().attempt, "down", PAID, PAID)) for _ in range(11)]
    assert pauses == [1.5 * 2 ** min(n, 8) for n in range(10)] + [None]
    assert core.events()[-1] == events.CompactionFailed("s", 2**61 + 1, "down", PAID)
    assert core.head.compaction.phase == BackingOff(100, 384, 11, "down")
    assert core.status.usage.calls == 11
    for now, answer in ((483.5, Reason.BACKING_OFF), (484, "u1 a2"), (-284, "u1 a2")):
        core.context.now = now
        assert core.plan() == answer
    core.compact("S5", last=False)
    assert core.status.last_error is None


def test_a_permanent_failure_waits_for_growth():
    core = due()
    assert core.send(m.Failed(core.claim().attempt, "never", permanent=True)) is None
    core.context.now += 60
    core.turn("u5")
    assert core.plan() is Reason.NO_GROWTH
    core.turn("a6")
    assert core.plan() == "u1 a2 u3 a4"


def test_a_deletion_may_have_cured_a_permanent_failure():
    core = due()
    core.send(m.Failed(core.claim().attempt, "never", permanent=True))
    core.send(m.Erase(1))
    assert core.head.compaction.phase.refused_tokens == 0
    core.context.now += 60
    assert core.plan() == "a2"


def test_only_a_trigger_that_is_reached_measures_growth():
    core = Core("u1 a2", trigger_items=4, trigger_tokens=200)
    core.compact("S03 u04")
    core.turn("u5 a6 u7")
    assert core.plan() is Reason.NO_GROWTH
    core = Core("u1 a2", trigger_items=8, trigger_tokens=400)
    core.compact("S3")
    core.add("u04 u05")
    core.context.now += 1
    core.turn("u6" + " a7" * 8)
    assert core.plan() is Reason.NO_GROWTH


def test_a_failure_spoils_the_response_ids_that_it_could_have_used_and_no_other_attempt():
    core = Core()
    core.turn("u1 a2", response_id="old")
    attempt = core.claim().attempt
    core.turn("u3", response_id="new")
    assert core.send(m.Failed(attempt + 1, "another's")) is None
    assert core.status.last_error is None
    core.send(m.Failed(attempt, "down"))
    assert [ref.id for ref in core.head.runs.responses] == ["new"]
    assignment = core.claim()
    core.send(m.Failed(None, "the hook"))
    assert (core.status.last_error, core.head.runs.responses) == ("the hook", ())
    assert core.finish(assignment, "S4")


def test_a_host_that_closes_on_a_paid_attempt_counts_as_a_failure():
    core = due()
    core.send(m.Abandoned(core.claim().attempt, Reason.HOST_CLOSED))
    core.send(m.Abandoned(core.claim().attempt, Reason.STALE, total=PAID))
    assert core.head.compaction.phase == Idle()
    for _ in range(2):
        attempt = core.claim().attempt
        core.send(m.Abandoned(attempt, Reason.HOST_CLOSED, PAID, PAID))
    assert core.events()[-1] == events.CompactionDiscarded("s", attempt, PAID, Reason.HOST_CLOSED)
    assert (core.head.compaction.failure.interruptions, core.status.usage.calls) == (2, 2)
    assert core.head.compaction.failure.refused_tokens == 0
    assert core.status.last_error == Reason.HOST_CLOSED.explanation
    core.claim()
    core.send(m.Abandoned(attempt, Reason.STALE))
    core.send(m.Abandoned(None, Reason.DECLINED))
    assert (core.status.compacting, core.status.last_skip) == (True, Reason.DECLINED)


@pytest.mark.parametrize("policy", [{"trigger_items": 2}, {"trigger_tokens": 20}])
@pytest.mark.parametrize(
    ("hiding", "reason"),
    [("", Reason.NOTHING_TO_FOLD), ("u1", Reason.TRANSFORMED), ("u1 a2", Reason.WITHHELD)],
)
def test_withheld_items_that_reach_the_trigger_by_themselves_are_a_stall(policy, hiding, reason):
    core, clogged = Core(**policy), reason is Reason.WITHHELD
    core.turn("u1 a2 u3 a4", hiding=hiding)
    for summary in ("S5", "S6"):
        core.compact(summary)
        core.add("u7")
    core.send(m.Abandoned(core.claim().attempt, Reason.NOTHING_TO_FOLD))
    assert core.status.last_skip is reason
    assert (events.CompactionStalled("s", Reason.WITHHELD) in core.events()) == clogged


def test_a_checkpoint_that_withheld_items_clog_can_raise_the_warning():
    core = Core(trigger_items=1)
    core.turn("u1 a2", hiding="u1")
    for summary in ("S3", "S4", "S5"):
        core.add("u6")
        core.compact(summary)
    assert core.events().count(events.CompactionStalled("s", Reason.WITHHELD)) == 1


def test_including_what_was_withheld_sends_originals_and_not_forms():
    core = Core("u1")
    core.turn("a2", showing="u1'1")
    assert core.plan(FORCE) == "u1'1 a2"
    assert core.plan(replace(FORCE, include_withheld=True)) == "u1 a2"


def test_a_rebuild_with_no_tail_to_fold_still_holds_back_what_was_never_shown():
    core = Core()
    core.turn("u1 a2")
    core.compact("S3")
    core.begin().write("u4")
    assignment = core.claim(m.REBUILD)
    assert (names(assignment.entries), assignment.plan.held_back) == ("", (3, 4))


def overtaken(**options):
    """The response holds u1 and a3, but not u2, which came between them."""
    core = Core("u1", **options)
    run = core.begin()
    core.context.now += 1
    core.add("u2")
    run.answer("a3", response_id="resp")
    return core


def test_a_response_with_a_gap_reaches_to_its_last_item():
    assert names(overtaken(mode="previous_response_id").claim().entries) == "u1 u2 a3"
    core = overtaken(trigger_items=1)
    assignment = core.claim(m.AUTOMATIC)
    assert (names(assignment.entries), assignment.plan.response) == ("u1", None)
    core.send(m.Failed(assignment.attempt, "down"))
    assert [response.id for response in core.head.runs.responses] == ["resp"]


def test_the_latest_turn_may_be_a_lone_question():
    core = Core(trigger_items=1, keep_turns=0)
    core.turn("u1 c2 u3")
    assert core.plan() == "u1 u3"


def test_an_old_permanent_failure_does_not_hold_back_the_order_after_a_newer_attempt():
    core = due()
    core.send(m.Failed(core.claim().attempt, "never", permanent=True))
    core.claim()
    core.events()
    core.turn("u5")
    assert [type(event) for event in core.events()] == [Due]


def test_no_cut_parts_the_messages_of_one_input():
    core = Core("u1 a2", trigger_items=1)
    core.turn("u3 u4 a5")
    assert core.plan() == "u1 a2"
