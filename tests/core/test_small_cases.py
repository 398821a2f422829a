"""Every order of two runs, two attempts, a pop and a clear, over two workers, on the pure core.

The session starts as `u1 a2`. Each party sends its messages in order, through its own worker:

    worker 0    run A: begin, record     attempt 1: claim, fold    pop
    worker 1    run B: begin, record     attempt 2: claim, fold    clear

Run B's filter hides `a2`. The workers' clocks differ by more than a lease, so each attempt can
take over from the other. A worker knows only what it last read, and learns better from a conflict.
After every message the store is compared with plain lists. Orders that lead to the same state of
everything share their future, so each such state is explored once.
"""

import pickle
from functools import cache

import msgspec
import pytest
from msgspec.structs import replace

from coordinator import Limits, Policy, SessionCleared
from coordinator.core import messages as m
from coordinator.core import phases, spans
from coordinator.core.context import Context
from coordinator.core.cuts import marked
from coordinator.core.records import Checkpoint
from coordinator.items.entry import RESPONSES
from coordinator.requests.windows import assemble
from coordinator.runtime.replica import Replica
from coordinator.runtime.rows import decode_head, decode_row
from coordinator.testing.simulation.disk import Tables
from tests.support import core as pure
from tests.support.core import deliver

LIMITS, SETUP = Limits(), m.Setup(Policy(), "auto")
WORKER = {"A": 0, "S1": 0, "pop": 0, "B": 1, "S2": 1, "clear": 1}
RUNS = {"A": (("u3", "a4"), None), "B": (("u5", "a6"), "a2")}
"""What each writes, and what it hides."""
ORDERS = 226_800
"""Ten messages, four pairs of which are ordered: 10! / 2**4."""


@cache
def entries(names):
    return pure.entries(" ".join(names))


def names(entries):
    return tuple(pure.names(entries).split())


class Expected(msgspec.Struct):
    transcript: tuple = ()
    withheld: tuple = ()
    checkpoints: tuple = ()
    """Each is how many items it covers, and its window."""
    runs: dict = {}
    """The open runs, with whether they may still write."""
    attempt: tuple = ()
    """The one whose result must apply: its name, what it covers, and its part of the window."""

    @property
    def window(self):
        covers, base = self.checkpoints[-1] if self.checkpoints else (0, ())
        return base + self.transcript[covers:]

    def void_if_it_folds(self, name):
        if self.attempt and name in self.attempt[1]:
            self.attempt = ()


class World:
    def __init__(self):
        self.tables, self.workers = Tables(), [Replica("s"), Replica("s")]
        self.expected = Expected(transcript=("u1", "a2"))
        self.held = {}
        self.to_send = {party: 1 if party in ("pop", "clear") else 2 for party in WORKER}
        self.send("A", m.Append(entries(self.expected.transcript)))
        self.send("B", m.GetWindow())

    def send(self, party, message):
        worker = WORKER[party]
        # An id must differ from all others that are in use, and orders merge if it is the same.
        new_id = 1_000 * (2 * list(WORKER).index(party) + self.to_send[party])
        context = Context(SETUP, LIMITS, lambda bits: new_id, assemble, now=worker * 1_000)
        try:
            return deliver(self.tables, self.workers[worker], message, context)
        except SessionCleared as refusal:
            return refusal

    def move(self, party):
        first = self.to_send[party] == 2
        self.to_send[party] -= 1
        if party in RUNS:
            (self.begin if first else self.record)(party)
        elif party in ("pop", "clear"):
            getattr(self, party)()
        else:
            (self.claim if first else self.fold)(party)
        self.check_the_store()

    def begin(self, run):
        reading = self.send(run, m.Begin())
        self.held[run] = replace(reading, head=None, policy=None)
        assert names(reading.entries) == self.expected.window
        self.expected.runs[run] = True

    def record(self, run):
        reading, expected, (own, hidden) = self.held.pop(run), self.expected, RUNS[run]
        held = names(reading.entries)
        ids = dict(zip(held + own, (e.id for e in (*reading.entries, *entries(own))), strict=True))
        hides = spans.of([ids.pop(hidden)] if hidden in held else [])
        verdict = m.Verdict(spans.of(ids.values()), hides)
        answer = self.send(run, m.Answered(reading.run, entries(own), verdict=verdict))
        may_write = expected.runs.pop(run)
        assert isinstance(answer, m.Recorded) == may_write
        if may_write:
            expected.transcript += own
            if hidden in held and hidden in expected.transcript:
                expected.withheld = (hidden,)
                expected.void_if_it_folds(hidden)

    def claim(self, attempt):
        answer = self.send(attempt, m.Claim(m.Order(force=True), checkpoints=()))
        assert not isinstance(answer, m.Busy)
        if isinstance(answer, m.Assignment):
            head = answer.head
            self.held[attempt] = (
                *(answer.attempt, [*answer.base, *answer.entries], head.marks.withheld),
                *(head.compaction.phase.cut, head.checkpoints.covers + len(answer.entries)),
            )
            prefix = names([*answer.base, *answer.entries])
            assert prefix == self.expected.window[: len(prefix)]
            covered = self.expected.transcript[: head.checkpoints.covers + len(answer.entries)]
            self.expected.attempt = (attempt, covered, prefix)

    def fold(self, attempt):
        if (assignment := self.held.pop(attempt, None)) is None:
            return
        expected = self.expected
        id, prefix, withheld, cut, covers = assignment
        base = assemble(prefix, set(marked(prefix, withheld)), entries((attempt,)), RESPONSES)
        result = m.Folded(id, base, cut)
        applied = self.send(attempt, result) is not None
        assert applied == (expected.attempt[:1] == (attempt,))
        if applied:
            _, covered, given = expected.attempt
            assert covered == expected.transcript[:covers]
            carried = tuple(name for name in given if name in expected.withheld)
            expected.checkpoints += ((covers, (attempt, *carried)),)
            expected.attempt = ()

    def pop(self):
        popped, expected = self.send("pop", m.Pop()), self.expected
        assert names([popped] if popped else []) == expected.transcript[-1:]
        if popped:
            expected.void_if_it_folds(expected.transcript[-1])
            expected.transcript = expected.transcript[:-1]
            length = len(expected.transcript)
            expected.checkpoints = tuple(c for c in expected.checkpoints if c[0] <= length)

    def clear(self):
        self.send("clear", m.Clear())
        self.expected = Expected(runs=dict.fromkeys(self.expected.runs, False))

    def check_the_store(self):
        log = self.tables.logs[self.tables.heads["s"].log]
        rows = {key: decode_row("s", key, log[key]) for key in sorted(log)}
        chain = [row for row in rows.values() if isinstance(row, Checkpoint)]
        transcript = names(row for key, row in rows.items() if key > 0 and row not in chain)
        checkpoints = tuple((row.covers, names(map(rows.get, row.window()))) for row in chain)
        assert (transcript, checkpoints) == (self.expected.transcript, self.expected.checkpoints)

    def key(self):
        """Of a worker's version, all that matters is whether it is the store's. And a worker that
        has no more to send matters no more."""
        last = self.tables.heads["s"]
        workers = [
            (
                worker.version == last.version,
                worker.state.head,
                worker.state.loaded,
                worker.state.shelf,
                worker.state.window.entries(),
            )
            for number, worker in enumerate(self.workers)
            if any(left and WORKER[party] == number for party, left in self.to_send.items())
        ]
        store = (decode_head("s", last.head).head, sorted(self.tables.logs[last.log].items()))
        parts = (store, workers, self.expected, self.held, self.to_send)
        return msgspec.msgpack.encode(parts)


def explore(world, path, seen):
    """How many orders lead on from `world`. All of them are checked."""
    parties = [party for party, left in world.to_send.items() if left]
    if not parties:
        return 1
    if (key := world.key()) not in seen:
        frozen, orders = pickle.dumps(world) if len(parties) > 1 else None, 0
        for party in parties:
            successor = world if party == parties[-1] else pickle.loads(frozen)
            try:
                successor.move(party)
            except AssertionError as error:
                error.add_note(f"after {' '.join([*path, party])}")
                raise
            orders += explore(successor, [*path, party], seen)
        seen[key] = orders
    return seen[key]


def test_every_order_keeps_the_store_right_and_applies_just_the_results_that_are_not_stale():
    seen = {}
    assert explore(World(), [], seen) == ORDERS
    print(f"{len(seen):,} states")


def test_the_exploration_finds_a_stale_result_that_applies(monkeypatch):
    monkeypatch.setattr(phases, "void", lambda state, changed=None: False)
    with pytest.raises(AssertionError, match=r"after .*S\d"):
        explore(World(), [], {})
