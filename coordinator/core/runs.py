"""What a run's reads and writes do to a session."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from coordinator.core import checkpoints, log, marks, phases, spans, triggers, turns
from coordinator.core import messages as m
from coordinator.core.context import Context
from coordinator.core.cuts import marked
from coordinator.core.records import Cleared, Head, Lowering, Pause, ResponseRef, Run
from coordinator.core.spans import LOWEST, Spans
from coordinator.core.state import State
from coordinator.errors import InvalidInput, SessionCleared
from coordinator.events import CompactionApplied, CompactionDiscarded, RunsDying
from coordinator.items.entry import HOSTED, MODEL_MADE, UNSAVED, Entry, Kind, Style
from coordinator.items.pairing import carried, leaders, open_calls, pair_calls
from coordinator.outcomes import DEATHS_BEFORE_WARNING
from coordinator.usage import NO_USAGE

T = TypeVar("T")

RECENT_RESPONSES = 4
RECENT_PAUSES = 8
RECENT_MODELS = 4
SEARCHED_BYTES = 2**18
"""For words and names to keep, while the actor waits. It takes some tens of milliseconds."""


def begin(state: State, message: m.Begin, context: Context) -> m.Reading:
    head, window, limit = state.head, state.window, message.limit
    tail = window.tail
    start = before_limit = 0 if limit is None else max(0, len(tail) - limit)
    entries = [*window.base, *tail[start:]] if message.keep_checkpoint else window.entries(limit)
    while before_limit and (
        tail[before_limit - 1].kind in MODEL_MADE or tail[before_limit - 1].traits & HOSTED
    ):
        before_limit -= 1
    whole = len(entries) == len(window.base) + len(tail)
    # The head of a first turn goes if that turn fails, which must end no other run.
    run = Run(head.incarnation if head.exists else 0, head.log.revision, head.end, whole)
    return m.Reading(
        head,
        run,
        entries,
        context.setup.policy,
        tail[before_limit:start],
        memo=window.memo,
        pins=window.pins,
    )


def begin_turn(state: State, message: m.BeginTurn, context: Context) -> m.Reading:
    turns.take(state, message.claim, context)
    reading = begin(state, message, context)
    return replace(reading, run=replace(reading.run, incarnation=state.head.incarnation))


def resume(state: State, message: m.Resume, context: Context) -> m.Reading:
    head, window, policy = state.head, state.window.entries(), context.setup.policy
    pins = state.window.pins
    if not head.exists:
        raise SessionCleared("the session of the run that this resumes no longer exists")
    pairs = pair_calls([*window, *message.entries])
    if any(output >= len(window) for output, _ in pairs.orphans):
        if head.log.cleared or head.log.rewritten:
            raise SessionCleared("the call that this output answers is no longer in the session")
        raise InvalidInput("a run wrote an output whose call this session has never held")
    links = {link for call, output, link in pairs.answered if call < len(window) <= output}
    its_own = (p for p in reversed(head.runs.pauses) if _is_resumed_by(p, links))
    pause = next(its_own, None)
    if pause is None:
        run = Run(head.incarnation, -1, head.end, whole=True)
        return m.Reading(
            head, run, window, policy, on_record=False, doubtful=bool(head.log.rewritten), pins=pins
        )
    # A newer checkpoint may hold items in another form than the run had them in.
    same = pause.run.revision == head.log.revision
    held = [e for e in window if spans.holds(pause.held, e.id) and (same or e.id == e.key)]
    doubtful = _may_hold_deleted(pause, head, window)
    return m.Reading(head, pause.run, held, policy, doubtful=doubtful, pins=pins)


def _is_resumed_by(pause: Pause, links: set[str]) -> bool:
    return bool(links.intersection(pause.links)) or not (links or pause.links)


def _may_hold_deleted(pause: Pause, head: Head, window: Sequence[Entry]) -> bool:
    """A run that read only part of the window may hold more than its record says, as previews or
    inside a summary."""
    if head.log.rewritten <= pause.run.revision:
        return False
    present = spans.union(head.log.ids, spans.of(entry.id for entry in window))
    return not pause.run.whole or bool(spans.minus(spans.within(pause.held, 1), present))


def added(state: State, message: m.Added, context: Context) -> m.Recorded:
    run, first = message.run, state.head.log.next_id
    if not _same_incarnation(state.head, run):
        raise SessionCleared("the session was cleared or deleted after this run read it")
    if message.turn is not None:
        turns.refuse_if_taken_over(state.head, message.turn.claim)
    log.refuse_if_question_deleted(state.head, message.question)
    if message.entries:
        log.refuse_if_followed(state.head)
    stored = log.store(state, message.entries, context, message.apis)
    head, stop = state.head, first + len(stored)
    state.amend("marks", unseen=spans.add(head.marks.unseen, first, stop))
    run = replace(run, incarnation=head.incarnation, own=spans.add(run.own, first, stop))
    if head.runs.pauses or message.pause is not None:
        state.amend("runs", pauses=_pauses(head.runs.pauses, run, stored, message.pause))
    if message.turn is not None:
        turns.wrote(state, message.turn, run, context)
    return m.Recorded(state.head, run, stored, pins=state.window.pins)


def opened(state: State, message: m.Opened, context: Context) -> m.Recorded:
    recorded = added(state, message, context)
    runs = state.head.runs
    if message.alone:
        state.amend("runs", unanswered=runs.unanswered + 1)
        if runs.unanswered == DEATHS_BEFORE_WARNING:
            context.effects.append(RunsDying(state.session_id, runs.unanswered))
    if runs.deferred:
        triggers.ask_policy(state, context)
    return replace(recorded, head=state.head)


def answered(state: State, message: m.Answered, context: Context) -> m.Recorded:
    first = state.head.log.next_id
    recorded = added(state, message, context)
    run, stored = recorded.run, recorded.entries
    verdict = _numbered(message.verdict, first)
    marks.weigh(state, run, verdict)
    style = state.head.runs.style
    if message.style is not None:
        style = Style(message.style.omit_reasoning_ids, message.style.unstored or style.unstored)
    state.amend("runs", style=style, unanswered=0, deferred=not message.final)

    current = run.revision == state.head.log.revision
    _note_size(state, message.measure, current, context.now)
    own = spans.minus(run.own, spans.within(state.head.marks.unseen, first))
    holds = spans.minus(spans.union((LOWEST, run.read), own), verdict.hidden)
    response = None
    if message.summary is not None:
        before, summary = message.summary
        made = state.head.checkpoints.last_made
        if verdict.saw_whole_window and _fold(state, run, first + before, summary, holds, context):
            summary_ids = (state.head.checkpoints.last_made, made)
            return replace(recorded, head=state.head, summary_ids=summary_ids)
        context.effects.append(CompactionDiscarded(state.session_id, None, NO_USAGE))
    elif current and own == run.own and not (state.head.size.is_partial or open_calls(stored)):
        response = ResponseRef(message.response_id or "", holds, verdict.exact)
        _remember(state, response)
    if message.final:
        triggers.ask_policy(state, context)
    return replace(recorded, head=state.head, response=response)


def judged(state: State, message: m.Judged, context: Context) -> None:
    if not (state.head.exists and _same_incarnation(state.head, message.run)):
        return
    if message.verdict is not None:
        marks.weigh(state, message.run, _numbered(message.verdict, None))
    _note_size(state, message.measure, current=False, now=context.now)
    if state.head.marks.horizon:
        order = m.URGENT if message.urgent else m.AUTOMATIC
        triggers.ask_policy(state, context, replace(order, context_tokens=message.context_tokens))


def responded(state: State, message: m.Responded, context: Context) -> None:
    head = state.head
    if message.run.incarnation != head.incarnation:
        return
    if not message.stored:
        state.amend("runs", style=replace(head.runs.style, unstored=True))
    elif message.response is not None and message.run.revision == head.log.revision:
        _remember(state, message.response)


def _same_incarnation(head: Head, run: Run) -> bool:
    return run.incarnation == head.incarnation or not (run.incarnation or head.log.cleared)


def _numbered(verdict: m.Verdict, first: int | None) -> m.Verdict:
    """The verdict on entries that have now been stored from `first` on, or else are left out."""

    def renumber(ids: Spans) -> Spans:
        new = () if first is None else spans.within(ids, UNSAVED)
        moved = tuple(bound + (first or 0) - UNSAVED for bound in new)
        return spans.union(spans.within(ids, stop=UNSAVED), moved)

    forms = [
        replace(form, id=id)
        for form in verdict.forms
        for id in spans.members(renumber((form.id, form.id + 1)))
    ]
    shown, hidden = renumber(verdict.shown), renumber(verdict.hidden)
    return replace(verdict, shown=shown, hidden=hidden, forms=forms)


def _note_size(state: State, measure: m.Measure, current: bool, now: float) -> None:
    size = state.head.size
    lowering = _with_known(measure.lowering, size.lowerings.get(measure.model), now)
    correction = size.correction
    if current and measure.correction is not None:
        correction = measure.correction
    elif correction == size.fixed:
        correction = measure.fixed
    saved = measure.cleared.saved if current else size.cleared.saved
    state.amend(
        "size",
        correction=correction,
        fixed=measure.fixed,
        unremoved=min(size.unremoved, max(correction, 0)),
        largest=max(size.largest, measure.tokens),
        model=measure.model,
        ceilings=_by_model(size.ceilings, measure.model, measure.ceiling),
        lowerings=_by_model(size.lowerings, measure.model, lowering),
        shortened=measure.shortened,
        cleared=Cleared(max(size.cleared.below, measure.cleared.below), saved),
    )


def _with_known(new: Lowering | None, known: Lowering | None, now: float) -> Lowering | None:
    """A turn that overlapped another must not undo what that one learned."""
    if known is None or known.until <= now:
        return new
    if new is None or new == known:
        return known
    latest = new if new.until >= known.until else known
    return replace(latest, below=tuple(map(max, new.below, known.below)))


def _by_model(known: dict[str, T], model: str, latest: T | None) -> dict[str, T]:
    others = [(name, value) for name, value in known.items() if name != model]
    return dict(others if latest is None else [*others, (model, latest)][-RECENT_MODELS:])


def _remember(state: State, response: ResponseRef) -> None:
    if response.id:
        state.amend("runs", responses=(*state.head.runs.responses, response)[-RECENT_RESPONSES:])


def _pauses(
    known: Sequence[Pause], run: Run, stored: Sequence[Entry], new: Pause | None
) -> tuple[Pause, ...]:
    """A run is known by its first item, and is on record until it ends."""
    links = {link for entry in stored for link in entry.closes}
    pauses = [p for p in known if p.run.own[:1] != run.own[:1] and links.isdisjoint(p.links)]
    if new is not None:
        revised = replace(run, revision=new.run.revision)
        held = spans.union(new.held, run.own)
        for earlier in known:  # the run's own copy keeps what was deleted during an earlier pause
            if earlier.run.own[:1] == run.own[:1]:
                held = spans.union(held, earlier.held)
        pauses.append(Pause(new.links, revised, held))
    if len(pauses) > RECENT_PAUSES:  # one that waits on no call has most likely died
        pauses.remove(next((pause for pause in pauses[:-1] if not pause.links), pauses[0]))
    return tuple(pauses)


def _fold(state: State, run: Run, cut: int, summary: Entry, holds: Spans, context: Context) -> bool:
    """Make a server-side summary the checkpoint, if it stands for all that lies below `cut`."""
    head, window = state.head, state.window
    stop = window.index_of(cut)
    if not stop or stop in leaders(window.tail) or run.revision < head.log.rewritten:
        return False
    if spans.minus(spans.within(head.log.ids, stop=cut), holds) or head.log.floor > holds[1]:
        return False
    prefix = [*window.base, *window.tail[:stop]]
    carry = carried(prefix, marked(prefix, spans.union(head.marks.withheld, head.marks.unseen)))
    policy = context.policy(head)
    carry |= context.latest_calls(window.entries(), len(prefix), policy, head)
    # No filter can run here, and thinking that follows the summary is bound to that alone.
    may_keep = policy.input_filter is None and not any(e.prefix for e in window.tail[stop:])
    # Tools' results are too much to search while the actor waits.
    as_shown = [
        entry
        for index, entry in enumerate(prefix if may_keep else ())
        if not (index in carry or entry.id in head.marks.forms or entry.kind is Kind.OUTPUT)
    ]
    base = context.assemble(
        prefix,
        carry,
        [summary],
        head.log.apis,
        _to_search(as_shown),
        kept_tokens=policy.room_to_keep,
    )
    phases.void(state)
    applied = checkpoints.add(state, base, prefix[-1].id + 1, state.tokens, NO_USAGE, context)
    context.effects.append(CompactionApplied.of(state.session_id, None, applied.outcome))
    return True


def _to_search(entries: Sequence[Entry]) -> list[Entry]:
    """As many as there is time for: what was kept before, the user's words, then the newest."""
    room, chosen = SEARCHED_BYTES, set()
    for entry in sorted(entries, key=lambda e: (e.id > 0, e.kind is not Kind.USER, -e.id)):
        if len(entry.body) <= room:
            room -= len(entry.body)
            chosen.add(entry.id)
    return [entry for entry in entries if entry.id in chosen]
