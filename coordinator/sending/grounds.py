"""Which stored items a turn's write stands on. If one is deleted first, the write is refused."""

from collections.abc import Sequence

from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.spans import Spans
from coordinator.items.entry import UNSAVED, Entry, Kind
from coordinator.requests import sdk
from coordinator.requests.cursor import Cursor


def last_question(window: Sequence[Entry]) -> Spans:
    """For a turn without input, which answers the user's latest message again."""
    id = next((entry.id for entry in reversed(window) if entry.kind is Kind.USER), 0)
    return (id, id + 1) if id > 0 else ()


def calls_answered(entries: Sequence[Entry], held: Sequence[Entry], own: Spans) -> Spans:
    """The turn's own calls, to which the entries hold outputs."""
    if not (links := {link for entry in entries for link in entry.closes}):
        return ()
    calls = (entry for entry in held if entry.opens and not links.isdisjoint(entry.opens))
    return spans.common(spans.of(entry.id for entry in calls), own)


def sent_originals(first: m.Reading, newer: m.Reading | None, verdict: m.Verdict) -> Spans:
    """Those that a request held, as items or inside a summary, if made from the later reading."""
    reading = newer or first
    head = reading.head
    shown = spans.union(verdict.shown, spans.of(form.id for form in verdict.forms))
    # If the first reading's summary has gone since, its originals were sent in its place.
    folded = spans.within(head.log.ids, stop=max(_summarised(reading), _summarised(first)))
    # What was deleted before the reading was left out of the request.
    read = spans.common(spans.union(shown, folded), head.log.ids)
    written_since = spans.within(shown, reading.run.read, UNSAVED)
    return spans.minus(spans.union(read, written_since), verdict.hidden)


def _summarised(reading: m.Reading) -> int:
    """The id below which it has the originals in a summary. The SDK's read limit may cut that."""
    has_summary = reading.run.whole or any(entry.id < 0 for entry in reading.entries)
    return reading.head.checkpoints.cut if has_summary else 0


def of_sdk_write(cursor: Cursor, entries: Sequence[Entry], sent: Spans) -> Spans:
    """The Runner writes a call only once its tool has acted, and that must stay on record."""
    has_calls = any(entry.opens or entry.closes for entry in entries)
    return spans.union(sdk.question(cursor), () if has_calls else sent)
