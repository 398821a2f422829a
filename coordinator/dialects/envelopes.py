"""From an item's parts to its entry: its kind, its links and its size."""

from hashlib import blake2b

import msgspec

from coordinator.dialects.parts import (
    Binary,
    Binding,
    Content,
    Part,
    ToolCall,
    ToolResult,
    bound,
    every,
)
from coordinator.dialects.reading import OUTPUT_ONLY, read
from coordinator.items.bodies import BYTES_PER_TOKEN, Item, encode_json, item_of
from coordinator.items.entry import HOSTED, THINKS, Entry, Kind

MEDIA_TOKENS = 1_000
"""An inline image or file costs the model far less than its base64 suggests."""
ENCRYPTED_SHARE = 1 / 4
"""Encrypted content costs between a fifteenth and two fifths of what text of its size would."""

_SMALL_BYTES = 1_000
"""The size of such an item is taken as it is, whatever it holds."""
_LINKED = (ToolCall, ToolResult)
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def entry_of(item: Item, id: int, body: bytes | None = None) -> Entry:
    """`item` must be plain JSON. `body` is its encoding, if at hand."""
    return _enveloped(read(item), id, encode_json(item) if body is None else body)


def _enveloped(content: Content, id: int, body: bytes) -> Entry:
    size = len(body) if len(body) <= _SMALL_BYTES else _size_as_text(content, body)
    entry = Entry(id, body, content.kind, size // BYTES_PER_TOKEN + 1, content.apis)
    entry.traits, entry.caller = content.traits, content.caller
    if type(name := content.item.get("id")) is str:
        entry.name = name
    for part in content.parts:
        if type(part) in _LINKED:
            _add_links(entry, content.parts)
            break
    return entry


def _add_links(entry: Entry, parts: list[Part]) -> None:
    opens, closes = [], []
    waiting = set()
    for part in parts:
        if type(part) is ToolCall:
            opens.append(part.link)
            waiting.add(part.link)
            entry.kind = Kind.CALL
        elif type(part) is ToolResult and part.link in waiting:  # the service ran it just now
            waiting.remove(part.link)
            entry.kind = Kind.CALL if waiting else Kind.ASSISTANT
            entry.traits |= HOSTED
        elif type(part) is ToolResult:
            closes.append(part.link)
            entry.kind = entry.kind if part.hosted else Kind.OUTPUT
    if entry.traits & HOSTED:
        opens = [link for link in opens if link in waiting]
    entry.opens, entry.closes = tuple(opens), tuple(closes)


def _size_as_text(content: Content, body: bytes) -> int:
    """The bytes of prose that would cost as many tokens."""
    size, binaries = len(body), every(Binary, content.parts)
    for binary in binaries:
        if binary.encrypted:
            size -= int(len(binary.data) * (1 - ENCRYPTED_SHARE))
        else:
            size -= max(len(binary.data) - MEDIA_TOKENS * BYTES_PER_TOKEN, 0)
    # Tokenizers take at most three digits at once, and each separator by itself.
    digits = 0 if binaries else size - len(body.translate(None, b"0123456789"))
    return size + 2 * digits * (4 * digits > size)


def changed(entry: Entry, item: Item) -> Entry:
    """Another version of the entry, which no row holds."""
    return _version(entry, read(item))


def if_anything_is_left(entry: Entry, item: Item) -> list[Entry]:
    """The same for an item that has lost parts, and may have nothing more to say."""
    content = read(item)
    return [_version(entry, content)] if item and content.says_something else []


def _version(entry: Entry, content: Content) -> Entry:
    version = _enveloped(content, entry.id, encode_json(content.item))
    version.prefix, version.time = entry.prefix, entry.time
    version.traits |= entry.traits & ~THINKS
    return version


def fingerprint(entry: Entry) -> bytes:
    """What an item says, apart from ids, status, thinking, caching and the form of its text."""
    if entry.fingerprint is None:
        item = item_of(entry)
        if entry.traits & THINKS or b'"cache_control"' in entry.body:
            content = read(item)
            content.remove(bound(Binding.CACHE_MARKER, content.parts))
            content.remove(bound(Binding.THINKING, content.parts) if entry.traits & THINKS else ())
        said = _said(item)
        if said.get("type") == "message":
            del said["type"]
        if isinstance(blocks := said.get("content"), list):
            said["content"] = [_said(b) if isinstance(b, dict) else b for b in blocks]
        match said.get("content"):
            case [{"type": "input_text" | "output_text" | "text", "text": text}]:
                said["content"] = text
        entry.fingerprint = blake2b(_encode_sorted(said), digest_size=16).digest()
    return entry.fingerprint


def _said(item: Item) -> Item:
    return {
        key: value
        for key, value in item.items()
        if value not in (None, [])
        and key not in ("id", "status", "cache_control", *OUTPUT_ONLY)
        and not key.startswith("_agents_")
    }
