"""What the Agents SDK's reads and writes mean, whether or not we see its requests."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import Pause
from coordinator.dialects.protocol import Conditions
from coordinator.dialects.responses.rules import PLACEHOLDER_ID, survivors
from coordinator.dialects.rules import with_call_id
from coordinator.items.entry import RESPONSES, SHORTENED, Entry, Kind
from coordinator.items.pairing import pair_calls
from coordinator.requests.compiling import sendable
from coordinator.requests.cursor import Cursor
from coordinator.requests.request import Draft, WayIn

INPUT = (Kind.USER, Kind.INSTRUCTION)

_COUNTED_ID = re.compile(r"[a-z_-]*\d{1,2}")


def as_sdk_items(entries: Sequence[Entry]) -> list[Entry]:
    """The SDK lets a message have the parts of another API, and converts them for its model."""
    return [e if e.apis & RESPONSES else replace(e, apis=RESPONSES) for e in entries]


def history(cursor: Cursor, resumed: bool = True) -> list[Entry]:
    """What the Runner is handed at a read, or was handed before it paused."""
    draft = Draft(WayIn.SDK, cursor.held, has_question=resumed)
    return with_spare_call_ids(sendable(cursor, draft), cursor.run.own)


def with_spare_call_ids(entries: Sequence[Entry], own: spans.Spans = ()) -> list[Entry]:
    """Some chat models call every tool `call_0`. The Runner would take the next such call for a
    repeat of one in the history, and part both from their outputs."""
    handed = list(entries)
    if any(entry.name == PLACEHOLDER_ID and entry.opens for entry in entries):
        for call, output, link in pair_calls(entries).answered:
            call_id, id = link.partition(":")[2], entries[call].id
            if _COUNTED_ID.fullmatch(call_id) and not spans.holds(own, id):
                for index in (call, output):
                    handed[index] = with_call_id(entries[index], link, f"{call_id}_item{id}")
    return handed


def cleaned_up(held: Sequence[Entry], missing: list[int]) -> set[int]:
    """What the Runner drops by itself: orphans, and all but the last of each id."""
    answered = {link for entry in held for link in entry.closes}
    if all(held[index].opens and answered.isdisjoint(held[index].opens) for index in missing):
        return set(missing)
    dropped = set(range(len(held))) - survivors(held, Conditions(for_sdk=True))
    earlier: dict[tuple[Kind, str], int] = {}
    for index, entry in enumerate(held):
        name = next(iter(entry.opens or entry.closes), entry.name or PLACEHOLDER_ID)
        unnamed = name == PLACEHOLDER_ID or name.endswith(":")
        if not unnamed and entry.kind not in (Kind.USER, Kind.ASSISTANT):
            if (entry.kind, name) in earlier:
                dropped.add(earlier[entry.kind, name])
            earlier[entry.kind, name] = index
    return dropped


def open_links(cursor: Cursor, entries: Sequence[Entry]) -> tuple[str, ...]:
    """The run's calls that have no output after this write."""
    if not any(entry.opens or entry.closes for entry in entries):
        return ()
    return tuple(link for _, link in pair_calls([*cursor.own(), *entries]).unanswered)


def may_go_on(entries: Sequence[Entry], judged: int, links: tuple[str, ...]) -> bool:
    """Tool outputs are written with the response that asked for them, before any request."""
    return bool(links) or (judged < len(entries) and entries[-1].kind is Kind.OUTPUT)


def pause(cursor: Cursor, links: tuple[str, ...]) -> Pause | None:
    """What another process would need in order to resume the run from here."""
    run = cursor.run
    if not cursor.reading.on_record:
        return None
    if run.whole:
        log = cursor.reading.head.log
        outside_log = spans.of(e.id for e in cursor.held if e.id and e.id < max(log.floor, 1))
        return Pause(links, run, spans.union(outside_log, spans.within(log.ids, stop=run.read)))
    return Pause(links, run, spans.of(e.id for e in cursor.held if not e.traits & SHORTENED))


def has_orphans(entries: Sequence[Entry]) -> bool:
    return bool(pair_calls(entries).orphans)
