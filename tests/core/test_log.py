"""The log's own rules, on the pure core."""

import pytest
from msgspec.structs import replace

from coordinator import KeyReused, Limits, Reason, SessionCleared
from coordinator.core import messages as m
from coordinator.items.entry import ANTHROPIC, ANY_API, CHAT, RESPONSES
from coordinator.outcomes import Status
from coordinator.usage import NO_USAGE, Usage
from tests.support.core import FORCE, Core, entries, names


def test_items_are_numbered_and_timed_and_ids_are_not_reused():
    core = Core("u1 a2")
    core.send(m.Pop())
    core.context.now = 200.0
    core.add("a3")
    assert [(e.id, e.key, e.time) for e in core.rows.values()] == [(1, 1, 100.0), (3, 3, 200.0)]
    assert (core.head.log.length, core.head.log.position(3)) == (2, 1)
    core.send(m.Clear())
    core.add("u4")
    assert core.id("u4") == 4


def test_a_limit_counts_back_through_the_checkpoint():
    core = Core("u1 a2")
    core.compact("u1 S3")
    core.add("u4 a5")
    got = [names(core.send(m.GetWindow(limit)).entries) for limit in range(6)]
    assert got == ["", "a5", "u4 a5", "S3 u4 a5", "u1 S3 u4 a5", "u1 S3 u4 a5"]


def test_the_window_knows_its_size_through_every_change():
    core = Core("u1 a2 u3 a4")
    for change in ("S5", "u6", "S7", m.Undo(), m.Pop(), m.Pop()):
        if isinstance(change, str):
            (core.compact if change[0] == "S" else core.add)(change)
        else:
            core.send(change)
        window = core.send(m.GetWindow())
        assert window.most_bytes == sum(len(entry.body) for entry in window.entries)
        assert core.status.tokens == 10 * len(window.entries)


def test_a_key_makes_an_append_happen_once_until_it_is_forgotten():
    core = Core(limits=Limits(append_keys=2))
    keys = [b"key no." + bytes([n]) + b"contents" for n in range(3)]
    for key in (keys[0], keys[0], keys[1], keys[0], keys[1]):
        core.add(f"u{key[7] + 1}", key)
    assert core.window == "u1 u2"
    with pytest.raises(KeyReused, match="this key was already used in this session, for other"):
        core.add("u9", keys[1][:8] + b"whatever")
    core.add("u3", keys[2])
    core.add("u2", keys[1])
    core.add("u1", keys[0])
    assert core.window == "u1 u2 u3 u1"
    core.send(m.Clear())
    core.add("u1", keys[0])
    assert core.window == ""


def test_a_session_is_in_the_api_of_its_newest_items():
    core = Core("u1")
    core.send(m.Append([replace(entries("u2")[0], apis=CHAT | ANTHROPIC)]))
    core.send(m.Erase(1))
    assert core.head.log.apis == CHAT | ANTHROPIC
    core.add("c3")
    assert core.head.log.apis == RESPONSES
    core.add("u4")
    assert core.head.log.apis == RESPONSES
    core.turn("a5", apis=CHAT)
    assert core.head.log.apis == CHAT
    core.send(m.Truncate(2))
    assert core.head.log.apis == ANY_API


def test_a_write_across_a_clear_says_why_it_is_refused():
    core = Core("u1")
    run = core.begin()
    core.send(m.Clear())
    with pytest.raises(SessionCleared, match="cleared or deleted after this run read it"):
        run.write("u2")


def test_metadata_makes_a_session_and_leaves_its_items_alone():
    core = Core()
    core.send(m.SetMetadata(b"{}"))
    assert core.tables.heads["s"].metadata == b"{}"
    core.add("u1")
    core.send(m.SetMetadata(b"[]"))
    assert (core.tables.heads["s"].metadata, core.stored) == (b"[]", "u1")
    core.restart()
    core.add("u2")
    assert core.tables.heads["s"].metadata is None  # which keeps what is stored


def test_status():
    core = Core(context_tokens=5_000)
    assert core.status.last_write is None
    core.turn("u1 a2 u3 a4", hiding="a2")
    core.compact("S5", billed=Usage(7, 1))
    core.send(m.DropOriginals())
    core.send(m.Failed(None, "broken"))
    assert core.plan() is Reason.BELOW_TRIGGER
    assert core.plan(FORCE) is Reason.NOTHING_TO_FOLD
    assert not core.status.compacting
    core.turn("u6 a7", measure=m.Measure(shortened=True))
    core.claim()
    assert core.status == Status(
        items=6,
        window_items=4,
        tokens=40,
        covers=4,
        checkpoints=1,
        dropped=4,
        withheld=1,
        compacting=True,
        last_skip=Reason.NOTHING_TO_FOLD,
        last_error="broken",
        usage=NO_USAGE + Usage(7, 1),
        last_write=100.0,
        context_tokens=5_000,
        shortened=True,
    )
    core.context.last_write, core.context.now = 50.0, 129.5
    assert (core.status.last_write, core.status.compacting) == (50.0, True)
    assert Core("u1").status.withheld == 0
