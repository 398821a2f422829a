"""What an item says, as recall searches and shows it."""

from collections.abc import Iterable, Iterator

from coordinator.dialects.envelopes import if_anything_is_left
from coordinator.dialects.parts import Linked, ToolCall, ToolResult, every, texts_in
from coordinator.dialects.reading import content_of
from coordinator.items.entry import Entry
from coordinator.requests.stubs import RECALL_HEADING, is_from_recall

SEARCH = "search_history"
READ = "read_history"


def text_of(entry: Entry) -> str:
    texts: list[str] = []
    for part in content_of(entry).parts:
        texts += (
            (part.name, part.arguments_text) if isinstance(part, ToolCall) else texts_in([part])
        )
    return "\n".join(texts)


def without_recall(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Without calls to our tools and their results. A message keeps whatever else it holds."""
    ours: set[str] = set()
    for entry in entries:
        ours.difference_update(entry.opens)  # some servers give every call the same id
        if entry.opens and (SEARCH.encode() in entry.body or READ.encode() in entry.body):
            calls = every(ToolCall, content_of(entry).parts)
            ours.update(call.link for call in calls if call.name in (SEARCH, READ))
        # A result is known by its heading too, since its call may be gone, or renamed.
        if entry.closes and RECALL_HEADING.encode() in entry.body:
            results = every(ToolResult, content_of(entry).parts)
            ours.update(result.link for result in results if is_from_recall(result))
        if ours.isdisjoint((*entry.opens, *entry.closes)):
            yield entry
        else:
            content = content_of(entry)
            content.remove(part for part in every(Linked, content.parts) if part.link in ours)
            yield from if_anything_is_left(entry, content.item)
