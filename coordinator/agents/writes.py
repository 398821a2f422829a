"""What a run's write means, whether or not we see its requests. Pure."""

from collections.abc import Sequence

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.entry import RESPONSES, SHORTENED, Entry, Kind
from coordinator.core.pairing import pair_calls
from coordinator.core.records import Pause, Style
from coordinator.grammars.responses.replay import PLACEHOLDER_ID, survivors
from coordinator.requests.cursor import Cursor

INPUT = (Kind.USER, Kind.INSTRUCTION)


def as_sdk_items(entries: Sequence[Entry]) -> list[Entry]:
    """The SDK lets a message have the parts of another API, and converts them for its model."""
    return [e if e.grammars & RESPONSES else replace(e, grammars=RESPONSES) for e in entries]


def cleaned_up(had: Sequence[Entry]) -> set[int]:
    """What the Runner drops by itself: orphans, and all but the last of each id."""
    dropped = set(range(len(had))) - survivors(had, Style(), (), lambda call: False, for_sdk=True)
    earlier: dict[tuple[Kind, str], int] = {}
    for index, entry in enumerate(had):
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
    if not cursor.reading.certain:
        return None
    if run.whole:
        return Pause(links, run, (spans.LOWEST, run.read))
    return Pause(links, run, spans.of(e.id for e in cursor.had if not e.traits & SHORTENED))


def has_orphans(entries: Sequence[Entry]) -> bool:
    return bool(pair_calls(entries).orphans)
