"""Shorten a copy of items that are too large to compact whole."""

from collections.abc import Sequence
from typing import Any

from coordinator.items.entry import (
    BYTES_PER_TOKEN,
    Entry,
    Item,
    Kind,
    encode_json,
    entry_of,
)

_SHORTEST = 200
_OPAQUE = frozenset({"encrypted_content", "id", "call_id", "image_url", "file_data", "result"})
_TAKES_TEXT = ("function_call_output", "custom_tool_call_output")


def clamp(entries: Sequence[Entry], tokens: int) -> list[Entry]:
    """Cut the largest entries down, so that all of them come to about `tokens`."""
    room = tokens * BYTES_PER_TOKEN
    share = room
    for left, size in zip(
        range(len(entries), 0, -1), sorted(entry.size for entry in entries), strict=True
    ):
        share = room // left
        if size > share:
            break
        room -= size
    return [_clamp_entry(entry, share) if entry.size > share else entry for entry in entries]


def _clamp_entry(entry: Entry, size: int) -> Entry:
    if entry.kind is Kind.USER:
        size //= 4  # the service retains user messages, so this one takes room from every piece
    item = entry.item()
    if entry.kind in (Kind.USER, Kind.ASSISTANT):
        item = {"role": item["role"], "content": _as_text(item.get("content"))}
    elif item.get("type") in _TAKES_TEXT:
        item["output"] = _as_text(item.get("output"))
    longest = size
    while True:
        clamped = entry_of(_clip_within(item, max(longest, _SHORTEST)), entry.serial)
        if clamped.size <= size or longest <= _SHORTEST:
            return clamped
        longest = min(longest * 3 // 4, longest * size // clamped.size)


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "\n".join(_part_text(part) for part in content)


def _part_text(part: Any) -> str:
    if isinstance(part, dict):
        return str(part.get("text") or f"[{part.get('type')} omitted: too large to compact]")
    return str(part)


def _clip_within(item: Item, longest: int) -> Item:
    return {
        key: value if key in _OPAQUE else _clip(key, value, longest) for key, value in item.items()
    }


def _clip(key: str, value: Any, longest: int) -> Any:
    if isinstance(value, dict):
        return _clip_within(value, longest)
    if isinstance(value, list):
        return [_clip(key, member, longest) for member in value]
    if not isinstance(value, str) or len(value) <= longest:
        return value
    half = longest // 2
    notice = f"[truncated: {len(value) - 2 * half:,} characters omitted, too large to compact]"
    text = f"{value[:half]}\n{notice}\n{value[-half:]}"
    return encode_json({"truncated": text}).decode() if key == "arguments" else text
