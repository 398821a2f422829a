"""Make a window of Chat Completions messages valid to send. Unknown fields are kept."""

from collections.abc import Callable, Container, Sequence

from coordinator.dialects.envelopes import changed, chat_link
from coordinator.grammars.calls import paired_in_place
from coordinator.items.bodies import item_of
from coordinator.items.entry import Entry, Kind


def replay(
    entries: Sequence[Entry], without: Container[int], keep_open: Callable[[Entry], bool]
) -> list[Entry]:
    return paired_in_place(entries, without, keep_open, _strip)


def _strip(entry: Entry, links: list[str]) -> Entry | None:
    if entry.kind is Kind.OUTPUT:
        return None
    message = item_of(entry)
    calls = message["tool_calls"]
    for link in links:  # of calls that share an id, the first ones were answered
        del calls[max(at for at, call in enumerate(calls) if chat_link(call.get("id")) == link)]
    if not calls:
        del message["tool_calls"]
    return changed(entry, message) if calls or message.get("content") else None
