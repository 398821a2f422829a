"""Items of any API as the text that a summariser reads, and a summary as items."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import attrs
import msgspec

from coordinator.dialects.parts import (
    Binary,
    Bound,
    Part,
    Text,
    ToolCall,
    every,
    texts_in,
    words_of,
)
from coordinator.dialects.reading import read
from coordinator.dialects.writing import ACKNOWLEDGEMENT
from coordinator.items.bodies import Item, encode_json, items_of
from coordinator.items.entry import NO_ID, Entry, Kind
from coordinator.requests.our_messages import summary_in

_DATA_URL = re.compile(r"data:([\w.+/-]+)(?:;[\w=.-]+)*;base64,[\w+/=-]+")
_BARE_BASE64 = re.compile(
    r"(?<![\w+/-])(?:[\w+/-]{1000,}|(?:[\w+/]{60,76}\r?\n){12,}[\w+/]*)=*", re.ASCII
)
_OMITTED = "[binary data]"
_USE_DATES = "In the summary, give a date in place of words such as tomorrow."
_DATES_EXPLAINED = f"The items below were stored on this date, in UTC. {_USE_DATES}"
_MOST_DATES_IN_A_NOTE = 30
_OPENING_CHARACTERS = 40


class DatedItems(list[Item]):
    """The list that a compactor is given. `times` has when each item was stored, if we know."""

    def __init__(self, entries: Sequence[Entry], originals: Sequence[Entry]) -> None:
        super().__init__(items_of(entries))
        # A copy in a checkpoint has the checkpoint's time.
        known = {entry.id: entry.time for entry in originals if entry.id > 0 and entry.key >= 0}
        self.times = [known.get(entry.id) for entry in entries]
        for index in reversed(range(len(entries) - 1)):
            if entries[index].id == NO_ID:  # a filter changed it, so it goes by its reply
                self.times[index] = self.times[index + 1]


@attrs.frozen
class Excerpt:
    text: str
    """One JSON item a line, and a line wherever the date changes."""
    items: list[Item]
    earlier_summary: str


def excerpt_of(items: list[Item]) -> Excerpt:
    readable: list[Item] = []
    lines: list[Item] = []
    dates, summary, follows_summary = _new_dates(items), "", False
    for index, item in enumerate(items):
        if index in dates:
            note = {"note": _DATES_EXPLAINED} if index == next(iter(dates)) else {}
            lines.append({"type": "date", "date": dates[index], **note})
        is_answer = follows_summary and item.get("content") == ACKNOWLEDGEMENT
        quoted = None if summary else summary_in(item)
        follows_summary = quoted is not None
        if quoted:
            summary = quoted[0]
        if not is_answer:
            shown = {"type": "earlier_summary", "content": summary} if quoted else _readable(item)
            readable.append(shown)
            lines.append(shown)
    return Excerpt("\n".join(encode_json(line).decode() for line in lines), readable, summary)


def dates_note(window: Sequence[Entry]) -> str:
    """For a request that repeats the window, whose items cannot have lines put between them."""
    items = DatedItems([entry for entry in window if entry.kind is Kind.USER], window)
    firsts = [
        {"date": date, "from": words_of(read(items[index]).parts)[:_OPENING_CHARACTERS]}
        for index, date in _new_dates(items).items()
    ]
    if not firsts:
        return ""
    listed = encode_json(firsts[-_MOST_DATES_IN_A_NOTE:]).decode()
    return (
        f"\nThe record's dates in UTC, each from the user's message that begins so: {listed}. "
        + _USE_DATES
    )


def _new_dates(items: list[Item]) -> dict[int, str]:
    """By the index of each day's first item. The weekday lets a model work out "next Friday"."""
    if not isinstance(items, DatedItems) or len(items.times) != len(items):
        return {}
    dates, last = dict[int, str](), None
    for index, time in enumerate(items.times):
        if time is not None and (day := datetime.fromtimestamp(time, UTC).date()) != last:
            dates[index], last = f"{day:%A} {day}", day
    return dates


def texts_of(items: Iterable[Item]) -> list[str]:
    """What was said in some of an excerpt's items."""
    parts = [part for item in items for part in read(item).parts]
    return [*texts_in(parts), *(call.name for call in every(ToolCall, parts))]


def _readable(item: Item) -> Item:
    """A copy without media, encrypted content, or fields that say nothing."""
    noise = ("id", "status") if item.get("status") == "completed" else ("id",)
    content = read(msgspec.to_builtins(item))
    for part in every(Part, content.parts):
        if isinstance(part, Text):
            part.put(_BARE_BASE64.sub(_unless_text, _DATA_URL.sub(r"[\1 data]", part.text)))
        elif isinstance(part, Binary) and not part.encrypted:
            part.put(_OMITTED)
        elif isinstance(part, Binary) or (
            isinstance(part, Bound) and not (part.parts or part.block)
        ):
            content.remove([part])
    return {k: v for k, v in content.item.items() if v is not None and k not in noise}


def _unless_text(run: re.Match[str]) -> str:
    """Digits, a gene sequence or a ruled line are long too, but use few characters."""
    return _OMITTED if len(set(run[0])) > 40 else run[0]
