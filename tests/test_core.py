"""A session on the pure core, for tests that need no event loop; and the log's own rules.

Items have the simulation's names. Each counts 10 tokens, or 100 if its number starts with a zero.
"""

from functools import cache
from itertools import count

import pytest
from msgspec.structs import replace

from coordinator import InvalidInput, KeyReused, Limits, Policy, Reason, SessionCleared
from coordinator.compaction.selection import Selector, live_request
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.context import Context
from coordinator.core.records import Checkpoint
from coordinator.core.state import Missing
from coordinator.core.step import step
from coordinator.dialects.envelopes import entry_of
from coordinator.errors import CoordinatorError
from coordinator.items.bodies import items_of
from coordinator.items.entry import ANTHROPIC, CHAT, RESPONSES, SHORTENED, UNSAVED
from coordinator.outcomes import Status
from coordinator.requests.windows import assemble
from coordinator.runtime.replica import Replica
from coordinator.runtime.rows import decode_row
from coordinator.testing.simulation.disk import Tables
from coordinator.testing.simulation.names import item, names_of, original
from coordinator.usage import NO_USAGE, Usage

FORCE = m.Order(force=True)
LIMITS = Limits()


@cache
def _entry(name):
    entry = entry_of(item(name.removesuffix("~")), 0)
    return replace(entry, tokens=100 if name[1] == "0" else 10, traits=SHORTENED * ("~" in name))


def entries(text, first=UNSAVED):
    return [replace(_entry(name), id=id) for id, name in enumerate(text.split(), first)]


def names(entries):
    return " ".join(names_of(items_of(entries)))


def deliver(tables, replica, message, context):
    """The actor's loop, for one message."""
    while True:
        while (read := replica.next_read(message.needs_window)) is not None:
            replica.absorb(read, tables.page(read))
        context.effects = []
        try:
            answer = step(replica.state, message, context)
        except Missing as missing:
            replica.wanted = missing.keys
            continue
        except CoordinatorError as refusal:
            answer = refusal
        if replica.version == tables.version("s"):
            break
        replica.rewind()
    unwritten = replica.changed
    while unwritten:
        tables.apply(write := replica.next_write(context.now, writer=0))
        replica.committed(write)
        unwritten = replica.has_more
    replica.settle()
    while tables.sweep():
        pass
    if isinstance(answer, CoordinatorError):
        raise answer
    return answer


class Core:
    def __init__(self, text="", mode="auto", limits=LIMITS, **policy):
        draws = count(1_000)
        setup = m.Setup(Policy(**policy), mode, by_response=True)
        self.context = Context(setup, limits, lambda bits: next(draws), assemble, now=100.0)
        self.tables, self.replica, self.effects = Tables(), Replica("s"), []
        self.add(text)

    def send(self, message):
        answer = deliver(self.tables, self.replica, message, self.context)
        self.effects += self.context.effects
        return answer

    def restart(self):
        self.replica = Replica("s")

    def events(self):
        """Since they were last asked for."""
        events, self.effects = self.effects, []
        return events

    @property
    def head(self):
        return self.send(m.GetHead())

    @property
    def status(self):
        return self.send(m.GetStatus())

    @property
    def window(self):
        return names(self.send(m.GetWindow()).entries)

    @property
    def rows(self):
        log = self.tables.logs[self.head.incarnation]
        return {key: decode_row("s", key, log[key]) for key in sorted(log)}

    @property
    def stored(self):
        """Every row in the order of its key, with `#` for a checkpoint."""
        rows = self.rows.values()
        return " ".join("#" if isinstance(row, Checkpoint) else names([row]) for row in rows)

    def id(self, name):
        rows = (row for row in self.rows.values() if not isinstance(row, Checkpoint))
        return next(row.id for row in rows if names([row]) == name)

    def add(self, text, key=None):
        self.send(m.Append(entries(text), key))

    def begin(self, limit=None):
        return Run(self, self.send(m.Begin(limit)))

    def turn(self, text, **options):
        return self.begin().answer(text, **options)

    def claim(self, order=FORCE):
        return self.send(m.Claim(order, self.head.checkpoints.keys))

    def select(self, assignment):
        head, rows = assignment.head, self.rows
        forms = {id: rows[form.key] for id, form in assignment.forms.items() if form.key in rows}
        selector = Selector(
            RESPONSES, head.runs.style, head.marks.withheld, assignment.plan.held_back, forms
        )
        return selector.unfiltered([*assignment.base, *assignment.entries])

    def plan(self, order=m.AUTOMATIC):
        """What an attempt would send, or why there would be none."""
        answer = self.claim(order)
        if not isinstance(answer, m.Assignment):
            return answer.reason
        self.send(m.Abandoned(answer.attempt, Reason.STALE))
        return names(self.select(answer).sent)

    def finish(self, assignment, summary, **options):
        chosen = self.select(assignment)
        live = live_request(chosen.prefix, assignment.following)
        base = assemble(chosen.prefix, chosen.carry, entries(summary), RESPONSES, chosen.sent, live)
        cut = assignment.head.compaction.phase.cut
        return self.send(m.Folded(assignment.attempt, base, cut, **options))

    def compact(self, summary, order=FORCE, **options):
        return self.finish(self.claim(order), summary, **options)


class Run:
    def __init__(self, core, reading):
        self.core, self.run, self.held = core, reading.run, list(reading.entries)

    def verdict(self, new=(), hiding="", showing=""):
        held = [*self.held, *new]
        ids = {original(names([entry])): entry.id for entry in held}
        hidden = spans.of(ids[name] for name in hiding.split())
        forms = [entries(form, ids[original(form)])[0] for form in showing.split()]
        shown = spans.minus(spans.of({e.id for e in held} - {e.id for e in forms}), hidden)
        saw_whole_window = self.run.whole and not (hidden or forms)
        return m.Verdict(shown, hidden, forms, saw_whole_window, saw_whole_window)

    def write(self, text, pause=None):
        return self.send(m.Added(self.run, entries(text), pause))

    def answer(self, text, hiding="", showing="", unseen="", **options):
        new = entries(text)
        options.setdefault("verdict", self.verdict(new, hiding, showing))
        return self.send(m.Answered(self.run, entries(f"{text} {unseen}"), **options))

    def send(self, message):
        recorded = self.core.send(message)
        self.run, self.held = recorded.run, [*self.held, *recorded.entries]
        return recorded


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


def test_a_session_keeps_to_one_api_until_it_is_empty():
    core = Core("u1")
    chat = replace(_entry("u2"), apis=CHAT | ANTHROPIC)
    core.send(m.Append([chat]))
    with pytest.raises(InvalidInput, match=r"holds chat or anthropic items, .* for responses$"):
        core.add("c3")
    with pytest.raises(InvalidInput):
        core.turn("a3", apis=RESPONSES)
    core.send(m.Erase(1))
    assert core.head.log.apis == CHAT | ANTHROPIC
    core.send(m.Pop())
    core.add("c3")
    assert core.head.log.apis == RESPONSES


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
