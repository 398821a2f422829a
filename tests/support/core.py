"""A session on the pure core, for tests that need no event loop.

Items have the simulation's names. Each counts 10 tokens, or 100 if its number starts with a zero.
"""

from functools import cache
from itertools import count

from msgspec.structs import replace

from coordinator import Limits, Policy, Reason
from coordinator.compaction.selection import Selector, live_request
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.context import Context
from coordinator.core.records import Checkpoint
from coordinator.core.state import Missing
from coordinator.core.step import step
from coordinator.dialects.envelopes import entry_of
from coordinator.dialects.protocol import Conditions
from coordinator.errors import CoordinatorError
from coordinator.items.bodies import items_of
from coordinator.items.entry import RESPONSES, SHORTENED, UNSAVED
from coordinator.requests.windows import assemble
from coordinator.runtime.replica import Replica
from coordinator.runtime.rows import decode_row
from coordinator.testing.simulation.disk import Tables
from coordinator.testing.simulation.names import item, names_of, original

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
            Conditions(RESPONSES, head.runs.style),
            head.marks.withheld,
            assignment.plan.held_back,
            forms,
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
