"""Write an entry for any API, without what is bound to the provider that it came from."""

from collections.abc import Sequence

from msgspec.structs import replace

from coordinator.dialects.envelopes import entry_of
from coordinator.dialects.parts import Media, Other, Part, Text, ToolCall, ToolResult, texts_in
from coordinator.dialects.protocol import Dialect
from coordinator.dialects.reading import content_of
from coordinator.items.bodies import encode_json
from coordinator.items.entry import LEFT_OUT, SHORTENED, Entry, Kind

_ROLES = {Kind.USER: "user", Kind.OUTPUT: "user", Kind.INSTRUCTION: "system"}


def for_api(entries: list[Entry], dialect: Dialect) -> list[Entry]:
    """Those that are already the API's own stay as they are."""
    if all(entry.apis & dialect.bit for entry in entries):
        return entries
    return [
        e for old in entries for e in ((old,) if old.apis & dialect.bit else portable(old, dialect))
    ]


def portable(entry: Entry, dialect: Dialect) -> list[Entry]:
    """One item may become several, which all keep its id."""
    items = dialect.write(_ROLES.get(entry.kind, "assistant"), _carried(content_of(entry).parts))
    written = [entry_of(item, entry.id) for item in items]
    for piece in written:
        piece.time, piece.apis = entry.time, piece.apis | dialect.bit
        piece.traits |= entry.traits & (SHORTENED | LEFT_OUT)
    return written


def _carried(parts: Sequence[Part]) -> list[Part]:
    carried: list[Part] = []
    for part in parts:
        if isinstance(part, Other) or (isinstance(part, ToolCall | ToolResult) and part.hosted):
            if texts := texts_in(part.parts):
                carried.append(Text(encode_json(texts).decode()))
        elif isinstance(part, ToolResult):
            carried.append(replace(part, parts=_carried(part.parts)))
        elif isinstance(part, Media | ToolCall) or (isinstance(part, Text) and part.text.strip()):
            carried.append(part)
    return carried
