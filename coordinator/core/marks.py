"""What the model was shown, which is all that a compactor or a recall tool may get.

    loose      added outside any run    any later request that does not hide it clears the mark
    unseen     added by a run           only a request that shows it clears the mark
    withheld   hidden by a filter       for good: it stays in the window, and is never sent
    a form     changed by a filter      the last changed form is sent in its place

An automatic cut stops before a loose or unseen item until some request has come after it. From
then on an unseen item is carried past cuts, so that it blocks nothing.
"""

from collections.abc import Sequence
from zlib import crc32

from msgspec.structs import replace

from coordinator.core import phases, spans
from coordinator.core.messages import Verdict
from coordinator.core.records import Form, Head, Run
from coordinator.core.spans import Spans
from coordinator.core.state import State
from coordinator.items.entry import SHORTENED, Entry


def weigh(state: State, run: Run, verdict: Verdict) -> None:
    """Leave the durable traces of one request."""
    marks = state.head.marks
    horizon = max(marks.horizon, run.read)
    if verdict.unobserved:
        state.amend("marks", horizon=horizon, unobserved=True)
        return
    if verdict.hidden or verdict.forms or marks.forms:
        _note_changes(state, verdict)
        marks = state.head.marks
    judged = spans.union(verdict.hidden, spans.of(form.id for form in verdict.forms))
    state.amend(
        "marks",
        appended=spans.within(marks.appended, run.read),
        unseen=spans.minus(spans.minus(marks.unseen, verdict.shown), judged),
        horizon=horizon,
        unobserved=False,
    )


def _note_changes(state: State, verdict: Verdict) -> None:
    marks = state.head.marks
    # The run may have had items that were deleted since.
    present = spans.union(state.head.log.ids, spans.of(entry.id for entry in state.window.base))
    # An undo may bring back a summary that has left the window, so that is withheld as well.
    touched = spans.union(verdict.hidden, spans.of(entry.id for entry in verdict.forms))
    bygone = spans.minus(spans.within(touched, stop=0), present)
    hidden = spans.minus(spans.union(spans.common(verdict.hidden, present), bygone), marks.withheld)
    new_forms = [
        entry
        for entry in changed_forms(state.head, verdict.forms)
        if spans.holds(present, entry.id)
    ]
    shown_whole = [
        id for id, form in marks.forms.items() if form.ours and spans.holds(verdict.shown, id)
    ]
    _drop_forms(state, spans.of([*shown_whole, *(entry.id for entry in new_forms)]))
    forms = dict(state.head.marks.forms)
    for key, entry in enumerate(new_forms, marks.next_form):
        forms[entry.id] = Form(key, crc32(entry.body), ours=bool(entry.traits & SHORTENED))
        state.added.append(replace(entry, key=key))

    frontier = marks.frontier
    news = spans.union(hidden, spans.of(entry.id for entry in new_forms))
    if news and (phases.void(state, news[0]) or frontier):
        frontier = max(frontier, news[-1] - 1)
    state.amend(
        "marks",
        withheld=spans.union(marks.withheld, hidden),
        forms=forms,
        next_form=marks.next_form + len(new_forms),
        frontier=frontier,
    )


def changed_forms(head: Head, forms: Sequence[Entry]) -> list[Entry]:
    """The forms that are not on record. Our preview matters only if it is all that was shown."""
    marks = head.marks
    return [
        entry
        for entry in forms
        if (
            spans.holds(marks.unseen, entry.id)
            if entry.traits & SHORTENED
            else entry.id not in marks.forms or marks.forms[entry.id].checksum != crc32(entry.body)
        )
    ]


def forget(state: State, ids: Spans) -> None:
    """The items are gone, so their marks and forms go."""
    _drop_forms(state, ids)
    marks = state.head.marks
    state.amend(
        "marks",
        appended=spans.minus(marks.appended, ids),
        unseen=spans.minus(marks.unseen, ids),
        withheld=spans.minus(marks.withheld, ids),
    )


def withhold_changed_summaries(state: State) -> None:
    """A summary's form may hold deleted text, so it goes, and the summary is not sent instead."""
    if changed := spans.of(id for id in state.head.marks.forms if id < 0):
        _drop_forms(state, changed)
        state.amend("marks", withheld=spans.union(state.head.marks.withheld, changed))


def _drop_forms(state: State, ids: Spans) -> None:
    forms = state.head.marks.forms
    if gone := {id for id in forms if spans.holds(ids, id)}:
        state.doom(spans.of(forms[id].key for id in gone))
        state.amend("marks", forms={id: form for id, form in forms.items() if id not in gone})
