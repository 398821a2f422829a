"""Shorter copies of an item, in any grammar: the start and the end of each text, and a notice."""

import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from coordinator.dialects.envelopes import changed
from coordinator.grammars.payloads import NOT_TEXT, THINKING_BLOCKS, is_media
from coordinator.items.bodies import BYTES_PER_TOKEN, Item, encode_json, item_of
from coordinator.items.entry import SHORTENED, UNSAVED, Entry, Kind

SHORTEST = 200
"""Characters of one text."""

_MEDIA_PARTS = (
    "input_image",
    "input_file",
    "input_audio",
    "image_url",
    "file",
    "image",
    "document",
)
IMAGE_PARTS = frozenset({"input_image", "image_url", "image"})
_TEXT_PARTS = ("input_text", "output_text", "text")
_SEALED_PARTS = (*THINKING_BLOCKS, "compaction", "reasoning")
_SHORTEST_LIST = 8


def clamp(entries: Sequence[Entry], tokens: int) -> list[Entry]:
    """For a compactor: cut the largest entries down, so that all come to about `tokens`."""
    share = room = tokens * BYTES_PER_TOKEN
    for smaller, size in enumerate(sorted(len(entry.body) for entry in entries)):
        share = room // (len(entries) - smaller)
        if size > share:
            break
        room -= size
    # The service retains user messages, so a large one would take room from every later piece.
    return [
        clip(entry, share // 4 if entry.kind is Kind.USER else share, "too large to compact")
        if len(entry.body) > share
        else entry
        for entry in entries
    ]


def preview(entry: Entry, tokens: int) -> Entry:
    """For a model. The entry itself if that is no larger."""
    shorter = _for_model(entry, tokens * BYTES_PER_TOKEN)
    return shorter if shorter.tokens < entry.tokens else entry


def without_media(entry: Entry) -> Entry:
    """For a model: all of its text, and a notice in place of each picture or file."""
    return _for_model(entry, sys.maxsize)


def media_in(entry: Entry) -> set[str]:
    """The types of its parts that are pictures or files."""

    def types(value: Any) -> Iterator[str]:
        for field in ("content", "output"):
            parts = value.get(field)
            for part in parts if isinstance(parts, list) else ():
                if isinstance(part, dict):
                    yield from (part["type"],) if part.get("type") in _MEDIA_PARTS else types(part)

    return set(types(item_of(entry)))


def _for_model(entry: Entry, size: int) -> Entry:
    where = f"; the whole is history item {entry.id}" if 0 < entry.id < UNSAVED else ""
    shorter = clip(entry, size, f"to save room{where}")
    shorter.traits |= SHORTENED
    return shorter


def clip(entry: Entry, size: int, why: str) -> Entry:
    item, longest = item_of(entry), size
    while True:
        clipped = changed(entry, _Clipper(max(longest, SHORTEST), why).within(item))
        if len(clipped.body) <= size or longest <= SHORTEST:
            return clipped
        longest = min(longest * 3 // 4, longest * size // len(clipped.body))


class _Clipper:
    def __init__(self, longest: int, why: str) -> None:
        self._longest, self._why = longest, why

    def within(self, item: Item) -> Item:
        if item.get("type") in _SEALED_PARTS:
            return item
        return {k: v if k in NOT_TEXT else self._value(k, v) for k, v in item.items()}

    def _value(self, field: str, value: Any) -> Any:
        if isinstance(value, dict):
            return self.within(value)
        if isinstance(value, list):
            if field in ("content", "output"):
                value = self._joined(value)
            elif field != "tool_calls":
                value = value[: max(_SHORTEST_LIST, self._longest // 100)]
            return [self._value(field, member) for member in value]
        if not isinstance(value, str) or len(value) <= self._longest:
            return value
        if is_media(field, value):  # part of it would be no use, and only a result may be null
            return None if field == "result" else value
        half = self._longest // 2
        notice = f"[truncated: {len(value) - 2 * half:,} characters omitted, {self._why}]"
        text = f"{value[:half]}\n{notice}\n{value[-half:]}"
        return encode_json({"truncated": text}).decode() if field == "arguments" else text

    def _joined(self, parts: list[Any]) -> list[Any]:
        """Each run of text and media as one text, since many small parts cannot be clipped."""
        joined: list[Any] = []
        for plain, run in groupby(parts, _is_plain):
            if not plain:
                joined += run
                continue
            first, *_ = members = list(run)
            text = "\n".join(
                str(part.get("text", f"[{part['type']} omitted, {self._why}]")) for part in members
            )
            if first["type"] == "output_text":
                joined.append({"type": "output_text", "text": text, "annotations": []})
            else:
                is_input = any(p["type"] in ("input_text", *_MEDIA_PARTS[:2]) for p in members)
                joined.append({"type": "input_text" if is_input else "text", "text": text})
        return joined


def _is_plain(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *_MEDIA_PARTS)
