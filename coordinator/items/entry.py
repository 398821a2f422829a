"""An item as we hold it: its JSON, and the few facts about it that decisions need."""

import re
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import msgspec

Item = dict[str, Any]

BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 1_000
"""An inline image or file costs the model far less than its base64 suggests."""

UNSAVED = 2**62
"""Entries that are not stored yet are numbered from here."""


class Kind(IntEnum):
    USER = 0
    ASSISTANT = 1
    REASONING = 2
    CALL = 3
    OUTPUT = 4
    INSTRUCTION = 5
    TOOLS = 6
    CONFIGURATION = 7
    COMPACTION = 8
    OTHER = 9


class Entry(msgspec.Struct, gc=False):
    serial: int
    """Names the item within its session for good: never reused, negative if a compactor made it."""
    held: bytes | Item
    """Its JSON, which is small and immutable. But an item of ASCII strings alone is held as a
    dict, which is about as small and is copied several times faster than JSON is parsed."""
    size: int
    kind: Kind
    tokens: int
    link: str | None
    """What a call and its output share: `<type of the call>:<call id>`."""
    id: str | None
    digest: str | None = None
    """A memo for the Agents SDK adapter, which would otherwise hash the window on every run."""
    scrubbed: bool = False
    """A memo for replay: the item is known to have no field that the service would refuse."""

    def item(self) -> Item:
        return self.held.copy() if isinstance(self.held, dict) else decode_item(self.held)

    @property
    def body(self) -> bytes:
        return encode_json(self.held) if isinstance(self.held, dict) else self.held


decode_item = msgspec.json.Decoder(Item).decode
encode_json = msgspec.json.Encoder().encode

_ROLES = {
    "user": Kind.USER,
    "assistant": Kind.ASSISTANT,
    "system": Kind.INSTRUCTION,
    "developer": Kind.INSTRUCTION,
}
_TYPES = {
    "reasoning": Kind.REASONING,
    "additional_tools": Kind.TOOLS,
    "configuration_update": Kind.CONFIGURATION,
    "compaction": Kind.COMPACTION,
}
# Pairs that do not follow the pattern `x_call`, `x_call_output`, `call_id`.
_IRREGULAR_PAIRS = {
    "program": (Kind.CALL, "program", "call_id"),
    "program_output": (Kind.OUTPUT, "program", "call_id"),
    "tool_search_call": (Kind.CALL, "tool_search_call", "call_id"),
    "tool_search_output": (Kind.OUTPUT, "tool_search_call", "call_id"),
    "mcp_approval_request": (Kind.CALL, "mcp_approval_request", "id"),
    "mcp_approval_response": (Kind.OUTPUT, "mcp_approval_request", "approval_request_id"),
}
_BASE64 = b";base64,"
_INLINE_MEDIA = re.compile(rb'"data:[\w.+/-]{1,100};base64,')


def entry_of(item: Item, serial: int, body: bytes | None = None) -> Entry:
    """`item` must be plain JSON that nobody will change. `body` is its encoding, if at hand."""
    if body is None:
        body = encode_json(item)
    kind, link = classify(item)
    item_id = item.get("id")
    held: bytes | Item = item if body.isascii() else body
    for value in item.values():
        if type(value) is not str:
            held = body
            break
    item_id = item_id if type(item_id) is str else None
    return Entry(serial, held, len(body), kind, _estimate_tokens(body), link, item_id)


def stored_entry(serial: int, body: bytes) -> Entry:
    return entry_of(decode_item(body), serial, body)


def classify(item: Item) -> tuple[Kind, str | None]:
    name = item.get("type")
    if name is None or name == "message":
        role = item.get("role")
        return (_ROLES.get(role, Kind.OTHER) if isinstance(role, str) else Kind.OTHER), None
    if not isinstance(name, str):
        return Kind.OTHER, None
    if name in _TYPES:
        return _TYPES[name], None
    if name in _IRREGULAR_PAIRS:
        kind, family, field = _IRREGULAR_PAIRS[name]
        return kind, f"{family}:{item.get(field) or ''}"
    call_id = item.get("call_id") or (name == "local_shell_call_output" and item.get("id"))
    if call_id and name.endswith("_call"):
        return Kind.CALL, f"{name}:{call_id}"
    if call_id and name.endswith("_call_output"):
        return Kind.OUTPUT, f"{name.removesuffix('_output')}:{call_id}"
    return Kind.OTHER, None


def _estimate_tokens(body: bytes) -> int:
    size = len(body)
    if size > MEDIA_TOKENS * BYTES_PER_TOKEN and _BASE64 in body:
        for media in _INLINE_MEDIA.finditer(body):
            length = body.index(b'"', media.end()) - media.end()
            size -= max(0, length - MEDIA_TOKENS * BYTES_PER_TOKEN)
    return size // BYTES_PER_TOKEN + 1


def items_of(entries: Iterable[Entry]) -> list[Item]:
    return [e.held.copy() if isinstance(e.held, dict) else decode_item(e.held) for e in entries]


def tokens_of(entries: Iterable[Entry]) -> int:
    return sum([entry.tokens for entry in entries])


def size_of(entries: Iterable[Entry]) -> int:
    return sum([entry.size for entry in entries])
