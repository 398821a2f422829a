"""Items of any API as the text that a summariser reads, and a summary as items."""

import re
from collections.abc import Iterable

import attrs
import msgspec

from coordinator.dialects.parts import Binary, Bound, Part, Text, ToolCall, every, texts_in
from coordinator.dialects.reading import read
from coordinator.dialects.writing import ACKNOWLEDGEMENT
from coordinator.items.bodies import Item, encode_json
from coordinator.requests.our_messages import summary_in

_DATA_URL = re.compile(r"data:([\w.+/-]+)(?:;[\w=.-]+)*;base64,[\w+/=-]+")
_BARE_BASE64 = re.compile(
    r"(?<![\w+/-])(?:[\w+/-]{1000,}|(?:[\w+/]{60,76}\r?\n){12,}[\w+/]*)=*", re.ASCII
)
_OMITTED = "[binary data]"


@attrs.frozen
class Excerpt:
    text: str
    """One JSON item a line."""
    items: list[Item]
    """What the lines hold."""
    earlier_summary: str
    earlier_names: list[str]


def excerpt_of(items: list[Item]) -> Excerpt:
    readable: list[Item] = []
    summary, names, follows_summary = "", list[str](), False
    for item in items:
        if not summary and (quoted := summary_in(item)):
            summary, names = quoted
            readable.append({"type": "earlier_summary", "content": summary})
            follows_summary = True
            continue
        if not (follows_summary and item.get("content") == ACKNOWLEDGEMENT):
            readable.append(_readable(item))
        follows_summary = False
    text = "\n".join(encode_json(item).decode() for item in readable)
    return Excerpt(text, readable, summary, names)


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
