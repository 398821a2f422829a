"""Make a window of Anthropic messages valid to send."""

from collections.abc import Callable, Container, Sequence
from typing import Any
from zlib import crc32

from coordinator.dialects.envelopes import block_link, changed
from coordinator.grammars.calls import paired_in_place, repeated_ids
from coordinator.grammars.payloads import THINKING_BLOCKS, fingerprint
from coordinator.items.bodies import item_of
from coordinator.items.entry import SHORTENED, THINKS, Entry, Kind

MOST_CACHE_MARKERS = 4

_NO_PREFIX = 1
"""A checksum starts here, since zero means that an entry's prefix is not known."""


def replay(
    entries: Sequence[Entry], without: Container[int], keep_open: Callable[[Entry], bool]
) -> list[Entry]:
    paired = paired_in_place(entries, without, keep_open, _strip)
    window = [_bare(entry) if entry.name else entry for entry in paired]
    for call, output, link, unique in list(repeated_ids(window)):
        window[call] = _renamed(window[call], link, "id", unique)
        window[output] = _renamed(window[output], link, "tool_use_id", unique)
    first = next((i for i, entry in enumerate(window) if entry.kind is not Kind.INSTRUCTION), 0)
    if first:  # a system message cannot come first
        window.insert(0, window.pop(first))
    has_gap = any(index in without for index in range(len(entries)))
    return _with_few_markers(_without_stale_thinking(window, has_gap))


def prefix_of(entries: Sequence[Entry]) -> int:
    """The checksum that the reply to these entries carries."""
    checksum = _NO_PREFIX
    for entry in entries:
        checksum = crc32(fingerprint(entry), checksum)
    return checksum


def _without_stale_thinking(window: list[Entry], altered: bool) -> list[Entry]:
    """Thinking is bound to all that came before it. The oldest may go, but there can be no gap."""
    if not any(entry.traits & THINKS for entry in window):
        return window
    checksum, stale = _NO_PREFIX, 0
    for index, entry in enumerate(window):
        if entry.traits & THINKS and (entry.prefix != checksum if entry.prefix else altered):
            stale = index + 1
        checksum = crc32(fingerprint(entry), checksum)
        altered = altered or entry.id <= 0 or bool(entry.traits & SHORTENED)
    older = (
        _keeping(entry, _is_said) if entry.traits & THINKS else entry for entry in window[:stale]
    )
    return [*filter(None, older), *window[stale:]]


def _is_said(block: Any) -> bool:
    return not (isinstance(block, dict) and block.get("type") in THINKING_BLOCKS)


def _strip(entry: Entry, links: list[str]) -> Entry | None:
    return _keeping(entry, lambda block: block_link(block) not in links)


def _keeping(entry: Entry, wanted: Callable[[Any], bool]) -> Entry | None:
    message = item_of(entry)
    blocks = list(filter(wanted, message["content"]))
    return changed(entry, message | {"content": blocks}) if any(map(_is_said, blocks)) else None


def _renamed(entry: Entry, link: str, field: str, unique: str) -> Entry:
    message = item_of(entry)
    next(b for b in message["content"] if field in b and block_link(b) == link)[field] = unique
    return changed(entry, message)


def _bare(entry: Entry) -> Entry:
    """A whole reply was stored, with its id, model and usage."""
    message = item_of(entry)
    return changed(entry, {field: message.get(field) for field in ("role", "content")})


def _with_few_markers(window: list[Entry]) -> list[Entry]:
    """A marker on each turn's message adds up, so only the newest stay."""
    marked = [index for index, entry in enumerate(window) if b'"cache_control"' in entry.body]
    room = MOST_CACHE_MARKERS - 2  # the caller's `system` and `tools` may have one each
    for index in reversed(marked if len(marked) > room else ()):
        message = item_of(window[index])
        for block in reversed(message["content"]):
            if isinstance(block, dict) and block.get("cache_control") and (room := room - 1) < 0:
                del block["cache_control"]
        if room < 0:
            window[index] = changed(window[index], message)
    return window
