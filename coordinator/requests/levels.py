"""Plainer forms of a history, for another API or for a service that refuses it as it is.

    exact      as stored
    portable   without what is bound to a provider, and without fields that the API does not define
    no_media   pictures and files give way to notices
    text       calls and results become quoted text, in plain alternating turns

Another API's items enter at `portable`, so changing provider and repairing a session are one
mechanism. No level drops a summary.
"""

from collections.abc import Hashable, Sequence
from enum import IntEnum
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from coordinator.core.records import Lowering
from coordinator.dialects.envelopes import entry_of
from coordinator.dialects.parts import (
    Binding,
    Media,
    Other,
    Part,
    Text,
    ToolCall,
    ToolResult,
    bound,
    every,
    texts_in,
    words_of,
)
from coordinator.dialects.protocol import Dialect
from coordinator.dialects.reading import content_of
from coordinator.dialects.writing import media_notice
from coordinator.errors import UnreadableSummary
from coordinator.items.bodies import encode_json
from coordinator.items.entry import LEFT_OUT, NO_ID, PINNED, PLAIN_TEXT, SHORTENED, Entry, Kind
from coordinator.requests.our_messages import summary_items


class Level(IntEnum):
    EXACT = 0
    PORTABLE = 1
    NO_MEDIA = 2
    TEXT = 3


_ROLES = {Kind.USER: "user", Kind.OUTPUT: "user", Kind.INSTRUCTION: "system"}
_LABELS = ("system", "user", "context")
"""The roles that do not speak for the assistant."""


def level_of(entry: Entry, lowering: Lowering) -> Level:
    covering = [level for level, stop in enumerate(lowering.below, 1) if entry.id < stop]
    return Level(max(covering, default=0))


def lowered_to(lowering: Lowering, level: Level, stop: int) -> Lowering:
    """With every item below the id `stop` at this level, unless it is at a lower one already."""
    below = [stop if at <= level else old for at, old in enumerate(lowering.below, 1)]
    return replace(lowering, below=tuple(below))


def for_api(
    window: list[Entry],
    dialect: Dialect,
    lowering: Lowering | None = None,
    live: int = 0,
    memo: dict[Hashable, Any] | None = None,
) -> list[Entry]:
    """The window in the dialect's own items, with those before the index `live` at their levels."""
    if lowering is None and all(entry.apis & dialect.bit for entry in window):
        return window
    memo, written = {} if memo is None else memo, []
    for index, entry in enumerate(window):
        level = level_of(entry, lowering) if lowering and index < live else Level.EXACT
        if not entry.apis & dialect.bit:
            level = max(level, Level.PORTABLE)
        if level is Level.EXACT:
            written.append(entry)
        elif not entry.key or entry.traits & LEFT_OUT:
            written += at_level(entry, dialect, level)
        else:
            if (key := (entry.key, dialect.bit, level)) not in memo:
                memo[key] = at_level(entry, dialect, level)
            written += memo[key]
    return written


def at_level(entry: Entry, dialect: Dialect, level: Level) -> list[Entry]:
    """One item may become several, which all keep its id."""
    content, is_own = content_of(entry), entry.apis & dialect.bit
    if entry.kind is Kind.COMPACTION:
        if summary := readable_summary(entry):
            said = [(item["role"], [Text(item["content"])]) for item in summary_items(summary)]
        elif is_own:
            return [entry]
        else:
            raise UnreadableSummary(UnreadableSummary.REMEDY, permanent=True)
    elif entry.kind in PINNED and entry.kind is not Kind.INSTRUCTION:
        return [entry] if is_own and level < Level.TEXT else []
    else:
        role = _ROLES.get(entry.kind, "user" if content.label in _LABELS else "assistant")
        parts = _carried(content.parts, with_media=level < Level.NO_MEDIA and role != "system")
        said = _as_text(role, parts) if level is Level.TEXT else _by_role(role, parts)

    items = [item for role, parts in said for item in dialect.write(role, parts)]
    traits = entry.traits & (SHORTENED | LEFT_OUT) | PLAIN_TEXT * (level is Level.TEXT)
    return [
        replace(piece, apis=piece.apis | dialect.bit, traits=piece.traits | traits, time=entry.time)
        for piece in (entry_of(item, entry.id) for item in items)
    ]


def readable_summary(entry: Entry) -> str:
    """The text of a provider's own summary. Empty if that is encrypted."""
    return "\n".join(texts_in(bound(Binding.SUMMARY, content_of(entry).parts)))


def _carried(parts: Sequence[Part], with_media: bool) -> list[Part]:
    carried: list[Part] = []
    for part in parts:
        if isinstance(part, ToolCall | ToolResult) and not part.hosted:
            carried.append(replace(part, parts=_carried(part.parts, with_media)))
        elif isinstance(part, Text):
            carried += [part] * bool(part.text.strip())
        elif isinstance(part, Media) and part.url and with_media:
            carried.append(part)
        elif isinstance(part, Media) and not part.is_text:
            carried.append(Text(media_notice(part, "as it cannot be sent here")))
        elif isinstance(part, Media | Other | ToolCall | ToolResult):
            carried += _quoted(part)
    return carried


def _by_role(role: str, parts: list[Part]) -> list[tuple[str, list[Any]]]:
    """No API takes media from the assistant, so they follow as the user's data."""
    media = [part for part in parts if isinstance(part, Media) and role == "assistant"]
    if not media:
        return [(role, parts)]
    said = [part for part in parts if not isinstance(part, Media)]
    return [(role, said), ("user", [Text("[Media from the assistant's reply:]"), *media])]


def _as_text(role: str, parts: list[Part]) -> list[tuple[str, list[Any]]]:
    """A tool's result goes with the assistant's turn, so it never reads as the user's words."""
    tools = [text for part in parts if not isinstance(part, Text) for text in _quoted(part)]
    words = [part for part in parts if isinstance(part, Text)]
    if role == "assistant":
        return [(role, [*words, *tools])]
    return [("assistant", tools), (role, words)]


def _quoted(part: Part) -> list[Part]:
    """As a label and JSON, from which no text can break out."""
    data: object = texts_in(part.parts)
    if isinstance(part, ToolCall):
        label, data = "Tool call", {"id": part.id, "tool": part.name, "arguments": part.arguments}
    elif isinstance(part, ToolResult):
        label, data = (
            "Tool result, as data",
            {"id": part.id, "failed" if part.failed else "text": data},
        )
    elif not (data or any(every(Part, part.parts))):
        return []
    else:
        kind = part.type if isinstance(part, Other) else "document"
        label, data = "Quoted as data", {kind: data}
    return [Text(f"[{label}: {encode_json(data).decode()}]")]


def in_alternating_turns(window: list[Entry], dialect: Dialect) -> list[Entry]:
    """Join the neighbours of one role among the entries that are plain text.

    Only the opening instructions stay a system message, since many templates take no other.
    """
    opening = next((i for i, e in enumerate(window) if e.kind is not Kind.INSTRUCTION), 0)

    def role_of(placed: tuple[int, Entry]) -> str | None:
        index, entry = placed
        if not entry.traits & PLAIN_TEXT:
            return None
        return (
            "assistant" if entry.kind is Kind.ASSISTANT else "system" if index < opening else "user"
        )

    turns: list[Entry] = []
    for role, run in groupby(enumerate(window), role_of):
        entries = [entry for _, entry in run]
        if role is None:
            turns += entries
            continue
        said = [(role, [Text(words_of(content_of(entry).parts)) for entry in entries])]
        if role == "assistant" and all(entry.kind is Kind.INSTRUCTION for entry in turns):
            said.insert(0, ("user", [Text("[The conversation begins.]")]))
        for item in (item for role, texts in said for item in dialect.write(role, texts)):
            turns.append(replace(entry_of(item, NO_ID), traits=PLAIN_TEXT))
    return turns
