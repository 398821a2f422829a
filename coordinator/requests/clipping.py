"""Shorter copies of an item: the start and the end of each text, and a notice."""

import sys
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from coordinator.dialects.envelopes import changed
from coordinator.dialects.parts import (
    Binary,
    Binding,
    Bound,
    Content,
    Media,
    Other,
    Part,
    Text,
    ToolCall,
    every,
    words_of,
)
from coordinator.dialects.protocol import dialect_for
from coordinator.dialects.reading import content_of, read
from coordinator.dialects.writing import media_notice
from coordinator.items.bodies import BYTES_PER_TOKEN, encode_json
from coordinator.items.entry import SHORTENED, UNSAVED, Entry, Kind

SHORTEST = 200
"""Characters of one text."""

_SHORTEST_LIST = 8


def fair_share(sizes: Sequence[int], room: int) -> int:
    """The size to cut the largest down to, so that all of them fit in `room`."""
    for smaller, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - smaller)):
            return share
        room -= size
    return max(sizes, default=0)


def clamp(entries: Sequence[Entry], tokens: int) -> list[Entry]:
    """For a compactor: cut the largest entries down, so that all come to about `tokens`."""
    share = fair_share(list(map(_size, entries)), tokens * BYTES_PER_TOKEN)
    # The service retains user messages, so a large one would take room from every later piece.
    return [
        clip(entry, share // 4 if entry.kind is Kind.USER else share, "too large to compact")
        if _size(entry) > share
        else entry
        for entry in entries
    ]


def _size(entry: Entry) -> int:
    """In bytes of ordinary text. Digits take more tokens than their bytes suggest."""
    return max(len(entry.body), (entry.tokens - 1) * BYTES_PER_TOKEN)


def preview(entry: Entry, tokens: int, shortest: int = SHORTEST) -> Entry:
    """For a model. The entry itself if that is no larger.

    A text that is cut to less than `SHORTEST` has no room to say what is missing.
    """
    shorter = _for_model(entry, tokens * BYTES_PER_TOKEN, shortest)
    return shorter if shorter.tokens < entry.tokens else entry


def without_media(entry: Entry) -> Entry:
    """For a model: all of its text, and a notice in place of each picture or file."""
    return _for_model(entry, sys.maxsize)


def media_in(entry: Entry) -> set[str]:
    """The kinds of media that a notice could stand for."""
    return {media.kind for media in every(Media, content_of(entry).parts) if media.block}


def _for_model(entry: Entry, size: int, shortest: int = SHORTEST) -> Entry:
    where = f"; the whole is history item {entry.id}" if 0 < entry.id < UNSAVED else ""
    shorter = clip(entry, size, f"to save room{where}", shortest)
    return replace(shorter, traits=shorter.traits | SHORTENED)


def clip(entry: Entry, size: int, why: str, shortest: int = SHORTEST) -> Entry:
    longest = size
    while True:
        content = content_of(entry)
        join_blocks(content, [content.parts, *(part.parts for part in content.parts)], why)
        clip_parts(read(content.item).parts, max(longest, shortest), why)
        clipped = changed(entry, content.item)
        if _size(clipped) <= size or longest <= shortest:
            return clipped
        longest = min(longest * 3 // 4, longest * size // _size(clipped))


def join_blocks(content: Content, lists: Sequence[Sequence[Part]], why: str) -> None:
    """Each run of text and media becomes one text, since many small blocks cannot be clipped."""
    text_block, spare = dialect_for(content.apis).text_block, list[Part]()
    for siblings in lists:
        for is_plain, run in groupby(siblings, _is_plain_block):
            first, *rest = members = list(run)
            if is_plain and first.block is not None:
                texts = [
                    media_notice(part, why) if isinstance(part, Media) else words_of([part])
                    for part in members
                ]
                first.block.clear()
                first.block.update(text_block(content.label, "\n".join(texts)))
                spare += rest
    content.remove(spare)


def _is_plain_block(part: Part) -> bool:
    return isinstance(part, Text | Media) and part.block is not None


def clip_parts(parts: Sequence[Part], longest: int, why: str) -> None:
    for part in parts:
        if isinstance(part, Text) and len(part.text) > longest:
            half = longest // 2
            notice = f"[truncated: {len(part.text) - 2 * half:,} characters omitted, {why}]"
            text = f"{part.text[:half]}\n{notice}\n{part.text[-half:]}"
            if longest < SHORTEST:
                text = f"{part.text[:longest]}[cut]"
            part.put(encode_json({"truncated": text}).decode() if part.is_json else text)
        elif isinstance(part, Binary) and part.optional and len(part.data) > longest:
            part.put(None)  # part of it would be no use
        if not _is_signed(part):
            clip_parts(part.parts, longest, why)
    most = max(_SHORTEST_LIST, longest // 100)
    for part in parts:
        if isinstance(part, Other | ToolCall):
            _cut_lists(part.arguments if isinstance(part, ToolCall) else part.block, most)
        elif isinstance(part, Bound) and part.slot and not _is_signed(part):
            _cut_lists(part.slot[0][part.slot[1]], most)


def _is_signed(part: Part) -> bool:
    """It must go back unchanged."""
    return (
        isinstance(part, Bound)
        and part.kind in (Binding.THINKING, Binding.SUMMARY)
        and (part.block is not None or any(every(Binary, part.parts)))
    )


def _cut_lists(value: Any, most: int) -> None:
    if isinstance(value, list):
        del value[most:]
    if isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            _cut_lists(member, most)
