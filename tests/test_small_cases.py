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
from coordinator.core.coverage import judge

from coordinator import Limits, Policy, SessionCleared
from coordinator.core import attempts
from coordinator.core import messages as m
from coordinator.core.context import Context
from coordinator.core.cuts import marked
from coordinator.core.records import decode_checkpoint
from coordinator.core.state import State
from coordinator.core.step import step
from coordinator.grammars.encoding import encode_items
from coordinator.grammars.payloads import items_of
from coordinator.grammars.windows import assemble
from coordinator.testing.simulation.disk import Rows
from coordinator.testing.simulation.names import items, name_of, names_of
from coordinator.usage import NO_USAGE

LIMITS, POLICY = Limits(), Policy()
WORKER = {"A": 0, "S1": 0, "pop": 0, "B": 1, "S2": 1, "clear": 1}
RUNS = {"A": (("u3", "a4"), None), "B": (("u5", "a6"), "a2")}
"""What each writes, and what it hides."""
ORDERS = 226_800
"""Ten messages, four pairs of which are ordered: 10! / 2**4."""


@cache
def entries(names):
    return encode_items(items(names), LIMITS)


def names(entries):
    return names_of(items_of(entries))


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

    def void_if_it_folds(self, *any_of):
        if self.attempt and set(any_of) & set(self.attempt[1]):
            self.attempt = ()


class World:
    def __init__(self):
        self.rows, self.workers = Rows(), [State("s"), State("s")]
        self.expected = Expected(transcript=("u1", "a2"))
        self.held = {}
        self.to_send = {party: 1 if party in ("pop", "clear") else 2 for party in WORKER}
        self.send("A", m.Append(entries(self.expected.transcript)))
        self.send("B", m.GetWindow())

    def send(self, party, message):
        """The actor's loop, for one message."""
        worker = WORKER[party]
        state = self.workers[worker]
        # An id must differ from all others that are in use, and orders merge if it is the same.
        new_id = 1_000 * (2 * list(WORKER).index(party) + self.to_send[party])
        context = Context(POLICY, LIMITS, "auto", False, lambda bits: new_id, now=worker * 1_000)
        while True:
            while (read := state.missing()) is not None:
                state.absorb(read, self.rows.page(read))
            try:
                answer = step(state, message, context)
            except SessionCleared as refusal:
                answer = refusal
            if state.version == self.rows.version:
                break
            state.rewind()
        if state.dirty:
            write = state.write(0.0, writer=0)
            self.rows.apply(write)
            state.committed(write)
        return answer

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
        reading = self.held[run] = self.send(run, m.Begin())
        assert names(reading.entries) == self.expected.window
        self.expected.runs[run] = True

    def record(self, run):
        reading, expected, (own, hidden) = self.held.pop(run), self.expected, RUNS[run]
        had = names(reading.entries)
        exchange = judge(reading, reading.entries, had, tuple(n for n in had if n != hidden))
        answer = self.send(run, m.Record(reading.run, entries(own), exchange, judged=len(own)))
        may_write = expected.runs.pop(run)
        assert isinstance(answer, m.Recorded) == may_write
        if may_write:
            expected.transcript += own
            if hidden in had:
                expected.withheld = (hidden,)
                # A mark voids whatever reaches past its place, even if its item has been popped.
                expected.void_if_it_folds(hidden, *expected.transcript[1:2])

    def claim(self, attempt):
        answer = self.send(attempt, m.Claim(m.Order(force=True), checkpoint=0))
        assert not isinstance(answer, m.Busy)
        if isinstance(answer, m.Assignment):
            self.held[attempt] = answer
            prefix = names([*answer.base, *answer.entries])
            assert prefix == self.expected.window[: len(prefix)]
            covered = self.expected.transcript[: answer.start + len(answer.entries)]
            self.expected.attempt = (attempt, covered, prefix)

    def fold(self, attempt):
        if (assignment := self.held.pop(attempt, None)) is None:
            return
        expected = self.expected
        prefix = [*assignment.base, *assignment.entries]
        base = assemble(prefix, set(marked(prefix, assignment.withheld)), (), entries((attempt,)))
        covers = assignment.start + len(assignment.entries)
        result = m.Folded(
            assignment.attempt, base, covers, 0, NO_USAGE, NO_USAGE, True, False, False
        )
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
        rows = sorted(self.rows.items.values())
        transcript = tuple(name_of(msgspec.json.decode(body)) for _, _, body in rows)
        records = [decode_checkpoint(body) for _, body in sorted(self.rows.checkpoints.items())]
        checkpoints = tuple((record.ref.covers, names(record.entries())) for record in records)
        assert (transcript, checkpoints) == (self.expected.transcript, self.expected.checkpoints)

    def key(self):
        workers = [[getattr(state, slot) for slot in State.__slots__] for state in self.workers]
        parts = (self.rows, workers, self.expected, self.held, self.to_send)
        return msgspec.msgpack.encode(parts)


def explore(world, path, seen):
    """How many orders lead on from `world`. All of them are checked."""
    parties = [party for party, left in world.to_send.items() if left]
    if not parties:
        return 1
    if (key := world.key()) not in seen:
        frozen, orders = pickle.dumps(world), 0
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
    monkeypatch.setattr(attempts, "_is_current", lambda state, attempt: True)
    with pytest.raises(AssertionError, match=r"after .*S\d"):
        explore(World(), [], {})
