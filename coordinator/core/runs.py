"""What a run's reads and writes do to a session: confirmations, withheld marks, response ids."""

from collections.abc import Sequence

from msgspec.structs import replace

from coordinator.core import messages as m
from coordinator.core import spans, triggers
from coordinator.core.attempts import make_checkpoint
from coordinator.core.context import Context
from coordinator.core.coverage import Exchange, Reading
from coordinator.core.cuts import carried, marked
from coordinator.core.events import CompactionApplied, CompactionDiscarded
from coordinator.core.pieces import assemble
from coordinator.core.records import Coverage, Head, ResponseRef, Run
from coordinator.core.spans import LOWEST, Spans
from coordinator.core.state import State
from coordinator.errors import SessionCleared
from coordinator.items.entry import UNSAVED, Entry, Kind, tokens_of
from coordinator.items.pairing import leaders, open_calls, orphan_outputs, pair_calls
from coordinator.items.replay import Style, scrub
from coordinator.usage import NO_USAGE

RECENT_RESPONSES = 4
RECENT_PAUSES = 8


def begin(state: State, message: m.Begin, context: Context) -> Reading:
    head, limit = state.head, message.limit
    if limit is not None and message.keep_checkpoint:
        entries = [*state.base, *_last(state.tail, limit)]
    else:
        entries = state.window(limit)
    whole = len(entries) == len(state.base) + len(state.tail)
    crowded = context.policy.past_wait(state.tokens if whole else tokens_of(entries))
    if crowded and message.hurry and head.coverage is not None:
        triggers.ask_policy(state, context)
    leased = bool(head.attempt and head.attempt.lease_left(context.now))
    run = Run(head.life, head.shape, head.next_serial, whole)
    return Reading(run, entries, head.style, crowded=crowded, leased=leased)


def _last(tail: list[Entry], limit: int) -> list[Entry]:
    """The end of the tail. Items that the limit parts from their reasoning lose their ids."""
    kept = tail[max(0, len(tail) - limit) :]
    if len(kept) < len(tail):
        for index, entry in enumerate(kept):
            if entry.kind in (Kind.USER, Kind.REASONING):
                break
            kept[index] = scrub(entry, drop_id=entry.kind in (Kind.ASSISTANT, Kind.CALL))
    return kept


def resume(state: State, message: m.Resume, context: Context) -> Reading:
    head, window = state.head, state.window()
    entries = [*window, *message.entries]
    if any(index >= len(window) for index in orphan_outputs(entries)):
        raise SessionCleared("the call that this output answers is no longer in the session")
    mates = pair_calls(entries)
    answered = [mates[i] for i in range(len(window), len(entries)) if mates.get(i, i) < i]
    links = {entries[call].link for call in answered if call < len(window)}
    for pause in reversed(head.pauses):
        if links.intersection(pause.links) or not (links or pause.links):
            # A newer checkpoint retains items in another form than the run had them in.
            present = window if pause.run.shape == head.shape else state.tail
            had = [entry for entry in present if spans.holds(pause.had, entry.serial)]
            return Reading(pause.run, had, head.style)
    if head.cleared and answered and not links:
        raise SessionCleared("the run that this write resumes is no longer in the session")
    run = Run(head.life, head.shape, head.next_serial, whole=True)
    return Reading(run, window, head.style, certain=False)


def record(state: State, message: m.Record, context: Context) -> m.Recorded:
    run, exchange = message.run, message.exchange
    if not _same_life(state.head, run):
        raise SessionCleared("the session was cleared after this run read it")
    context.edit(state)
    head = state.head
    first = state.append(message.entries)
    stored = state.tail[len(state.tail) - len(message.entries) :]
    head.pending = spans.add(head.pending, first, head.next_serial)
    shown = spans.add(run.own, first, first + message.judged)
    run = replace(run, life=head.life, own=spans.add(run.own, first, head.next_serial))
    _track_pause(head, message, run)

    if exchange is None:
        if message.opening and head.undecided:
            triggers.ask_policy(state, context)
        return m.Recorded(run, stored, None, head.shape)

    withheld = spans.of(s + first - UNSAVED if s >= UNSAVED else s for s in exchange.withheld)
    holds = spans.minus(spans.union((LOWEST, run.read), shown), withheld)
    _weigh(head, exchange, holds, withheld)
    if message.style is not None:
        unstored = message.style.unstored or head.style.unstored
        head.style = Style(message.style.omit_reasoning_ids, unstored)

    response = None
    current = run.shape == head.shape
    if message.compaction is not None:
        before, item = message.compaction
        stop = len(state.tail) - len(stored) + before
        if (
            current
            and exchange.coverage is Coverage.FULL
            and _fold(state, stop, item, holds, context)
        ):
            return m.Recorded(run, stored, None, head.shape, checkpointed=True)
        context.effects.append(CompactionDiscarded(state.session_id, None, NO_USAGE))
    elif current:
        if message.tokens and exchange.coverage is Coverage.FULL:
            head.bias = message.tokens - exchange.estimate
            head.overhead = min(head.overhead, max(head.bias, 0))
        if message.judged == len(stored) and not open_calls(stored):
            response = ResponseRef(message.response_id or "", holds, exchange.exact)
            _remember(head, response)

    head.undecided = not message.settled
    if message.settled:
        triggers.ask_policy(state, context)
    return m.Recorded(run, stored, response, head.shape)


def responded(state: State, message: m.Responded, context: Context) -> None:
    head = state.head
    if message.run.life != head.life:
        return
    if not message.stored:
        if not head.style.unstored:
            context.edit(state)
            head.style = replace(head.style, unstored=True)
    elif message.response is not None and message.run.shape == head.shape:
        context.edit(state)
        _remember(head, message.response)


def _same_life(head: Head, run: Run) -> bool:
    return run.life == head.life or not (run.life or head.cleared)


def _weigh(head: Head, exchange: Exchange, holds: Spans, withheld: Spans) -> None:
    """Leave the two durable traces of a run result."""
    head.coverage = exchange.coverage
    if exchange.coverage.confirms:
        head.loose = spans.minus(head.loose, holds)
        head.pending = spans.minus(head.pending, holds)
    elif new_marks := spans.minus(withheld, head.withheld):
        head.withheld = spans.union(head.withheld, new_marks)
        voids = head.attempt is not None and new_marks[0] < head.attempt.stop
        if voids:
            head.attempt = None
        if voids or head.frontier:
            head.frontier = max(head.frontier, new_marks[-1] - 1)


def _remember(head: Head, response: ResponseRef) -> None:
    if response.id:
        head.responses = (*head.responses, response)[-RECENT_RESPONSES:]


def _track_pause(head: Head, message: m.Record, run: Run) -> None:
    """A run is known by its first item, and is on record until it settles."""
    if not head.pauses and message.pause is None:
        return
    links = {entry.link for entry in message.entries}
    pauses = [p for p in head.pauses if p.run.own[:1] != run.own[:1] and links.isdisjoint(p.links)]
    if message.pause is not None:
        pauses.append(replace(message.pause, run=run, had=spans.union(message.pause.had, run.own)))
    if len(pauses) > RECENT_PAUSES:  # one that waits on no call has most likely died
        pauses.remove(next((pause for pause in pauses[:-1] if not pause.links), pauses[0]))
    head.pauses = tuple(pauses)


def _fold(state: State, stop: int, item: Entry, holds: Spans, context: Context) -> bool:
    """Make a server-side compaction item the checkpoint, if it covers a contiguous prefix."""
    prefix: Sequence[Entry] = [*state.base, *state.tail[:stop]]
    if not stop or stop in leaders(state.tail):
        return False
    if not all(spans.holds(holds, entry.serial) for entry in prefix):
        return False
    base = assemble(prefix, carried(prefix, marked(prefix, state.head.withheld)), (), [item])
    state.head.attempt = None
    outcome = make_checkpoint(state, base, state.start + stop, state.tokens, NO_USAGE, context)
    context.effects.append(CompactionApplied.of(state.session_id, None, outcome))
    return True
