"""Changing history on the pure core: what goes, what stays, and which rows are left."""

import pytest
from msgspec.structs import replace

from coordinator import InvalidInput, OriginalsDropped, Reason
from coordinator.core import messages as m
from coordinator.core import rewrite, spans
from coordinator.core.context import Due
from coordinator.core.records import Followed, Marks
from coordinator.items.entry import ANY_API, CHAT
from coordinator.usage import Usage
from tests.support.core import Core, entries, names


def chain():
    """Three checkpoints, which cover 2, 4 and 6 items, and one item more."""
    core = Core()
    for turn, summary in (("u1 a2", "S11"), ("u3 a4", "u3 S12"), ("u5 a6", "S13")):
        core.add(turn)
        core.compact(summary)
    core.add("u7")
    return core


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize(
    ("id", "window", "stored"),
    [
        (7, "S13", "S13 S12 S11 u1 a2 u3 a4 u5 a6 # # #"),
        (6, "u3 S12 u5", "S12 S11 u1 a2 u3 a4 u5 # #"),
        (5, "u3 S12", "S12 S11 u1 a2 u3 a4 # #"),
        (4, "S11 u3", "S11 u1 a2 u3 #"),
        (3, "S11", "S11 u1 a2 #"),
        (2, "u1", "u1"),
    ],
)
def test_truncate_keeps_the_checkpoints_that_still_hold(id, window, stored, cold):
    core = chain()
    if cold:
        core.restart()
    assert core.send(m.Truncate(id)) == 8 - id
    assert (core.window, core.stored) == (window, stored)
    assert core.status.checkpoints == stored.count("#")
    assert core.status.covers == 2 * stored.count("#")


def test_undo_goes_back_one_checkpoint_at_a_time():
    core = chain()
    for window in ("u3 S12 u5 a6 u7", "S11 u3 a4 u5 a6 u7", "u1 a2 u3 a4 u5 a6 u7"):
        assert core.send(m.Undo()) is True
        assert core.window == window
    assert core.send(m.Undo()) is False
    for summary in ("S14", "S15"):  # checkpoints that are one item apart
        core.add("u8")
        core.compact(summary)
    core.send(m.Undo())
    assert core.window == "S14 u8"


def test_erase_says_what_went_and_from_where():
    core = Core("u1 u2 r3 c3 c4 o3 o4 a5")
    core.send(m.Erase(1))
    gone = [(position, names([entry])) for position, entry in core.send(m.Erase(6))]
    assert gone == [(1, "r3"), (2, "c3"), (3, "c4"), (4, "o3"), (5, "o4")]
    assert core.window == core.stored == "u2 a5"
    for message in (m.Erase(6), m.Truncate(0), m.Truncate(99)):
        with pytest.raises(InvalidInput, match=f"no item with the id {message.id}"):
            core.send(message)


def test_dropping_leaves_only_what_the_checkpoint_shows():
    core = chain()
    core.turn("a8 u9 a10", hiding="a8", showing="a10'1")
    core.compact("u9 S14")
    core.add("u20")
    assert core.send(m.DropOriginals()) == 10
    assert (core.window, core.stored) == ("u9 S14 a8 u20", "S14 a8 u9 u20 #")
    assert (core.status.items, core.status.checkpoints, core.status.withheld) == (11, 4, 1)
    assert core.send(m.DropOriginals()) == Core("u1").send(m.DropOriginals()) == 0
    for message in (m.Erase(1), m.Truncate(10), m.Undo(), m.Consider(m.REBUILD)):
        with pytest.raises(OriginalsDropped, match="originals were dropped"):
            core.send(message)
    with pytest.raises(InvalidInput):
        core.send(m.Erase(0))
    assert [position for position, _ in core.send(m.Erase(11))] == [10]
    assert core.head.log.apis == ANY_API
    with pytest.raises(OriginalsDropped, match="cannot pop"):
        core.send(m.Pop())
    core.add("u21 a22")
    core.compact("S23")
    core.add("u24")
    attempt = core.claim()
    assert core.send(m.DropOriginals()) == 2
    assert core.finish(attempt, "S25") is None


def test_a_deleted_item_takes_its_marks_forms_and_response_ids():
    core = Core("u1")
    core.turn("u2 a3", hiding="u2", showing="a3'1", unseen="u4", response_id="resp")
    core.turn("u5", verdict=m.Verdict(unobserved=True))
    core.add("u6")
    core.send(m.Truncate(2))
    marks = core.head.marks
    assert (marks.appended, marks.unseen, marks.withheld, marks.forms) == ((), (), (), {})
    core.turn("u7 a8", response_id="resp")
    core.send(m.Pop())
    assert (core.head.runs.responses, core.stored) == ((), "u1 u7")
    assert Core().send(m.Pop()) is None


def test_a_changed_summary_is_withheld_once_its_form_might_hold_a_deleted_item():
    core = chain()
    core.send(m.Truncate(4))
    core.turn("a8", showing="S11'1 u3'1")
    core.compact("S14")
    core.send(m.Undo())
    assert "S11'1" not in core.stored
    assert core.plan(m.Order(force=True)) == "u3'1 a8"


def test_clear_keeps_the_usage_and_delete_keeps_nothing():
    core = Core("u1 a2")
    core.compact("S3", billed=Usage(5, 1))
    core.send(m.Clear())
    assert (core.stored, core.status.usage.input_tokens, core.head.marks) == ("", 5, Marks())
    core.replica.state.metadata = b"set in the same commit"
    rewrite.clear(core.replica.state, m.Clear(), core.context)
    assert core.replica.state.metadata == b"set in the same commit"
    assert [core.send(m.Delete()), core.send(m.Delete())] == [True, False]
    core.send(m.Clear())
    assert core.tables.heads == {}
    assert not any(core.tables.logs.values())


def test_restore_fills_only_an_empty_session():
    source, target = chain(), Core()
    copy = m.Restore(source.head, list(source.rows.values()), b"{}")
    assert target.send(copy) is True
    assert target.tables.heads["s"].metadata == b"{}"
    assert target.send(copy) is False
    assert (target.window, target.stored) == (source.window, source.stored)
    assert target.head.log.cleared


def follow(core, kept, text, apis=ANY_API):
    reading = core.send(m.Follow(core.head, kept, entries(text), text.encode(), apis))
    return reading and names(reading.entries)


def test_following_appends_and_edits():
    core = Core(trigger_items=2)
    assert (follow(core, 0, ""), core.tables.heads) == ("", {})
    known = core.head
    assert follow(core, 0, "u1 a2", CHAT) == "u1 a2"
    assert core.head.marks.horizon == 3
    assert core.send(m.Follow(known, 0, entries("u9"), b"", ANY_API)) is None
    assert core.window == "u1 a2"
    assert follow(core, 0, "u1 c2 o2") == "u1 c2 o2"
    assert core.head.followed == Followed(b"u1 c2 o2", edited=1)
    core.events()
    assert follow(core, 3, "u3 a4") == "u1 c2 o2 u3 a4"
    assert core.events() == [Due("s", m.AUTOMATIC, 50)]
    assert core.plan() == "u1 c2 o2"
    assert follow(core, 5, "") == core.window
    assert core.head.followed == Followed(b"", edited=1, calm=1)
    follow(core, 5, "u5")
    core.send(m.Pop())
    assert core.head.followed == Followed(b"", edited=1, calm=2)


def test_a_session_is_followed_or_appended_to_but_not_both():
    with pytest.raises(InvalidInput, match="cannot follow"):
        follow(Core("u1"), 1, "a2")
    core = Core()
    follow(core, 0, "u1")
    for write in (core.add, core.turn):
        with pytest.raises(InvalidInput, match="takes no appends"):
            write("a2")


def test_each_edit_that_costs_a_summary_makes_the_edited_part_wait_longer():
    core = Core(trigger_items=1)
    follow(core, 0, "u1 a2 u3 a4")
    core.compact("S5")
    assert follow(core, 0, "u6 a7 u8 a9") is None
    assert core.plan() is Reason.UNSETTLED
    follow(core, 4, "u10")
    assert isinstance(core.claim(m.AUTOMATIC), m.Assignment)
    follow(core, 2, "u11 a12 u13")
    assert replace(core.head.followed, digest=b"") == Followed(losses=2, edited=7)
    for kept in (5, 6, 7):
        assert core.plan() == "u6 a7"
        assert "u11" in core.plan(m.Order(force=True))
        follow(core, kept, f"u{kept + 20}")
    assert "u11" in core.plan()


def test_a_reminder_that_moves_along_does_not_hide_an_edit_further_back():
    core = Core()
    follow(core, 0, "u1 a2 u3")
    for summary in ("S4", "S5"):
        core.compact(summary)
        follow(core, 0, "u1 a2 u3")
    assert replace(core.head.followed, digest=b"") == Followed(losses=2, edited=4)
    for calm, edited in ((1, 4), (2, 4), (0, 11)):
        follow(core, 2, "u6")
        assert replace(core.head.followed, digest=b"") == Followed(b"", 2, edited, calm)
    follow(core, 3, "u7")
    follow(core, 0, "u8 u9")
    assert replace(core.head.followed, digest=b"") == Followed(losses=2, edited=7)
    core.claim()
    follow(core, 1, "u10")
    assert replace(core.head.followed, digest=b"") == Followed(losses=3, edited=15)


def test_an_erase_reads_only_the_rows_nearby(monkeypatch):
    monkeypatch.setattr(rewrite, "REACH", 2)
    core = Core("c1 u2 u3 o1 c4 u5 u6 o4")
    assert [names([entry]) for id in (4, 5) for _, entry in core.send(m.Erase(id))] == ["o1", "c4"]


def test_what_is_at_hand_is_not_fetched_again():
    core = chain()
    core.add("u8 u9")
    core.send(m.Erase(8))
    state = core.replica.state
    assert names(state.originals(spans.of([7, 9]))) == "u7 u9"
    assert state.checkpoint(state.window.checkpoint.key) is state.window.checkpoint


def test_an_edit_behind_dropped_originals_starts_again():
    core = Core()
    follow(core, 0, "u1 a2")
    core.compact("S3")
    core.send(m.DropOriginals())
    assert follow(core, 2, "u4 a5") == "S3 u4 a5"
    assert follow(core, 3, "a6") == "S3 u4 a6"
    assert follow(core, 0, "u7") == core.stored == "u7"
