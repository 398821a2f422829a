"""What the Agents SDK's reads and writes mean, whether or not we see its requests."""

import re
from collections.abc import Container, Sequence
from itertools import takewhile

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import Pause
from coordinator.dialects.protocol import Conditions
from coordinator.dialects.responses.rules import PLACEHOLDER_ID, survivors
from coordinator.dialects.rules import with_call_id
from coordinator.items.entry import MODEL_MADE, NO_ID, RESPONSES, SHORTENED, Entry, Kind
from coordinator.items.pairing import pair_calls
from coordinator.requests.compiling import sendable
from coordinator.requests.cursor import Cursor
from coordinator.requests.pinning import without_copies
from coordinator.requests.request import Draft, WayIn
from coordinator.requests.swapping import is_made_up

INPUT = (Kind.USER, Kind.INSTRUCTION)

_COUNTED_ID = re.compile(r"[a-z_-]*\d{1,2}")


def as_sdk_items(entries: Sequence[Entry]) -> list[Entry]:
    """The SDK lets a message have the parts of another API, and converts them for its model."""
    return [e if e.apis & RESPONSES else replace(e, apis=RESPONSES) for e in entries]


def history(cursor: Cursor, answered: Container[str]) -> list[Entry]:
    """What the Runner is handed at a read. The run's input answers the calls with these ids."""
    window = sendable(cursor, Draft(WayIn.SDK, cursor.held, has_question=False))
    return with_spare_call_ids(
        [e for e in window if not (is_made_up(e) and call_id_of(e.closes[0]) in answered)]
    )


def history_before_any_input(window: Sequence[Entry]) -> list[Entry]:
    """The input may answer the calls that end the window, so those must keep their ids. The Runner
    prefers a real output to ours, but a counted id with our output would have to be changed."""
    last_round = list(takewhile(lambda entry: entry.kind is Kind.OUTPUT, reversed(window)))
    counted = [
        entry
        for entry in last_round
        if is_made_up(entry) and _COUNTED_ID.fullmatch(call_id_of(entry.closes[0]))
    ]
    return with_spare_call_ids([entry for entry in window if entry not in counted])


def resumed_history(cursor: Cursor) -> list[Entry]:
    """What the Runner was handed before it paused, and has written since."""
    return with_spare_call_ids(sendable(cursor, Draft(WayIn.SDK, cursor.held)), cursor.run.own)


def less_made_up(entries: list[Entry], cursor: Cursor) -> list[Entry]:
    """The Runner writes all that a `session_input_callback` changed, even our results and pins."""
    if cursor.head.pins.were_ever_set:  # the last is the user's own, whatever it looks like
        entries = [*without_copies(entries[:-1]), *entries[-1:]]
    if not any(map(is_made_up, entries)):
        return entries
    handed = {entry.closes for entry in cursor.held if entry.id == NO_ID}
    return [entry for entry in entries if not (is_made_up(entry) and entry.closes in handed)]


def question(cursor: Cursor) -> spans.Spans:
    """The ids of the run's stored input. A resumed run may know only where that began."""
    if not (own := cursor.run.own):
        return ()
    opening = takewhile(lambda entry: entry.kind not in MODEL_MADE, cursor.own())
    return spans.of([own[0], *(entry.id for entry in opening if entry.kind is Kind.USER)])


def call_id_of(link: str) -> str:
    return link.partition(":")[2]


def may_be_call(entry: Entry, call_id: str | None) -> bool:
    """Whether a tool that started for this id, or for none that we were told, may be running it."""
    if entry.kind is not Kind.CALL or not entry.opens:
        return False
    if call_id is None:
        return entry.opens[0].startswith(("shell_call:", "apply_patch_call:"))
    return call_id_of(entry.opens[0]) == call_id


def with_spare_call_ids(entries: Sequence[Entry], own: spans.Spans = ()) -> list[Entry]:
    """Some chat models call every tool `call_0`. The Runner would take the next such call for a
    repeat of one in the history, and part both from their outputs."""
    handed = list(entries)
    # A call that no row holds was translated, perhaps from such a model's own items.
    if any(entry.opens and (entry.name == PLACEHOLDER_ID or not entry.key) for entry in entries):
        for call, output, link in pair_calls(entries).answered:
            call_id, id = call_id_of(link), entries[call].id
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
