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
from itertools import groupby, takewhile, zip_longest
from typing import Any

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import Lowering
from coordinator.core.spans import Spans
from coordinator.dialects.envelopes import entry_of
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
from coordinator.items.entry import DECLARES, LEFT_OUT, NO_ID, PLAIN_TEXT, SHORTENED, Entry, Kind
from coordinator.items.pairing import pair_calls, turn_input, with_partners
from coordinator.requests.our_messages import summary_items


class Level(IntEnum):
    EXACT = 0
    PORTABLE = 1
    NO_MEDIA = 2
    TEXT = 3


_Message = tuple[str, Sequence[Part]]
"""A role, and what it says."""


def level_of(entry: Entry, lowering: Lowering) -> Level:
    covering = [level for level, stop in enumerate(lowering.below, 1) if entry.id < stop]
    return Level(max(covering, default=0))


def lowered_to(lowering: Lowering, level: Level, stop: int) -> Lowering:
    """With every item below the id `stop` at this level, unless it is at a lower one already."""
    below = [max(stop, old) if at <= level else old for at, old in enumerate(lowering.below, 1)]
    return replace(lowering, below=tuple(below))


def history_of(window: Sequence[Entry], first_own: int, others: Spans) -> Sequence[Entry]:
    """What comes before the live turn, whose ids start at `first_own`, but for `others`."""
    since = (index for index, entry in enumerate(window) if entry.id >= first_own)
    own = (index for index in since if not spans.holds(others, window[index].id))
    return window[: min((*own, *own_input(window, first_own, others)), default=len(window))]


def own_input(window: Sequence[Entry], first_own: int, others: Spans) -> list[int]:
    """The indexes of the live turn's input. A newer window may hold overlapping turns' too."""
    return [i for i in turn_input(window, first_own) if not spans.holds(others, window[i].id)]


def levels_in(
    window: Sequence[Entry], lowering: Lowering, first_own: int, others: Spans = ()
) -> list[Level]:
    """One for each entry before the live turn.

    A result is valid only with a call in the same form. So it takes its call's level, and a call
    that the live turn answers stays exact.
    """
    levels = [level_of(entry, lowering) for entry in history_of(window, first_own, others)]
    answered_live = []
    for call, output, _ in pair_calls(window).answered:
        if output < len(levels):
            levels[output] = levels[call]
        elif call < len(levels):
            answered_live.append(call)
    exact = with_partners(window, answered_live, whole_responses=True)
    return [Level.EXACT if index in exact else level for index, level in enumerate(levels)]


def for_api(
    window: list[Entry],
    dialect: Dialect,
    levels: Sequence[Level] = (),
    memo: dict[Hashable, Any] | None = None,
) -> list[Entry]:
    """The window in the dialect's own items, with its first entries at these levels."""
    if not levels and all(apis & dialect.bit for apis in {entry.apis for entry in window}):
        return window
    memo, written = {} if memo is None else memo, list[Entry]()
    for entry, wanted in zip_longest(window, levels):
        if not wanted and entry.apis & dialect.bit:
            written.append(entry)
        elif not entry.traits & LEFT_OUT:
            # A key does not tell an entry from a changed copy of it, so the memo holds both sides.
            level = wanted or Level.PORTABLE
            source, pieces = memo.get(key := (entry.key, dialect.bit, level), (None, None))
            if source != entry:
                pieces = _at_level(entry, dialect, level)
                memo[key] = (entry, pieces)
            written += pieces
    return written


def _at_level(entry: Entry, dialect: Dialect, level: Level) -> list[Entry]:
    """One item may become several, which all keep its id."""
    is_own, is_text = entry.apis & dialect.bit, level is Level.TEXT
    is_setting = entry.kind in (Kind.TOOLS, Kind.CONFIGURATION)
    if is_own and not is_text and (is_setting or entry.traits & DECLARES):
        return [entry]
    if is_setting:
        return []

    said: list[_Message]
    if entry.kind is not Kind.COMPACTION:
        content = content_of(entry)
        role = _role_of(content)
        parts = _carried(content.parts, with_media=level < Level.NO_MEDIA and role != "system")
        said = _as_text(role, parts) if is_text else _by_role(role, parts)
    elif summary := readable_summary(entry):
        said = [(item["role"], [Text(item["content"])]) for item in summary_items(summary)]
    elif is_own:
        return [entry]
    else:
        raise UnreadableSummary(UnreadableSummary.REMEDY, permanent=True)

    traits = entry.traits & SHORTENED | PLAIN_TEXT * is_text
    return [
        replace(piece, apis=piece.apis | dialect.bit, traits=traits, time=entry.time)
        for piece in _written(said, dialect, entry.id)
    ]


def _written(said: Sequence[_Message], dialect: Dialect, id: int) -> list[Entry]:
    return [entry_of(item, id) for role, parts in said for item in dialect.write(role, parts)]


def _role_of(content: Content) -> str:
    """A hosted tool's result is the service's work, so it goes with the assistant's turn."""
    if content.kind is Kind.INSTRUCTION:
        return "system"
    answers = any(isinstance(part, ToolResult) and not part.hosted for part in content.parts)
    # pydantic-ai sends what it adds as the user's. We store that under the role `context`.
    is_users = content.kind is Kind.USER or content.label == "context"
    return "user" if is_users or answers else "assistant"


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
        elif not isinstance(part, Bound) or part.kind is Binding.SUMMARY:
            carried += _quoted(part)
    return carried


def _by_role(role: str, parts: list[Part]) -> list[_Message]:
    """No API takes media from the assistant, so they follow as the user's data."""
    media = [part for part in parts if isinstance(part, Media) and role == "assistant"]
    if not media:
        return [(role, parts)]
    said = [part for part in parts if not isinstance(part, Media)]
    return [(role, said), ("user", [Text("[Media from the assistant's reply:]"), *media])]


def _as_text(role: str, parts: list[Part]) -> list[_Message]:
    """A tool's result goes with the assistant's turn, so it never reads as the user's words."""
    tools = [text for part in parts if not isinstance(part, Text) for text in _quoted(part)]
    words = [part for part in parts if isinstance(part, Text)]
    if role == "assistant":
        return [(role, [*words, *tools])]
    return [("assistant", tools), (role, words)]


def _quoted(part: Part) -> list[Part]:
    """As a label and JSON, from which no text can break out."""
    texts, label = texts_in(part.parts), "Quoted as data"
    data: dict[str, object]
    if isinstance(part, ToolCall):
        label, data = "Tool call", {"id": part.id, "tool": part.name, "arguments": part.arguments}
    elif isinstance(part, ToolResult):
        label = "Tool result, as data"
        data = {"id": part.id, "failed" if part.failed else "text": texts}
    elif isinstance(part, Other) and part.value is not None:
        for binary in every(Binary, part.parts):
            binary.put(None)
        if not (fields := {k: v for k, v in part.value.items() if k not in ("type", "id")}):
            return []
        data = {part.type: fields}
    elif not part.parts:
        return []
    elif isinstance(part, Other):
        data = {part.type: texts}
    else:
        data = {"document" if isinstance(part, Media) else "summary": texts}
    return [Text(f"[{label}: {encode_json(data).decode()}]")]


def in_alternating_turns(window: list[Entry], dialect: Dialect) -> list[Entry]:
    """Join the neighbours of one role among the entries that are plain text.

    Only the opening instructions stay a system message, since many templates take no other.
    """
    opening = len(list(takewhile(lambda entry: entry.kind is Kind.INSTRUCTION, window)))

    def role_of(placed: tuple[int, Entry]) -> str | None:
        index, entry = placed
        if not entry.traits & PLAIN_TEXT:
            return None
        if index < opening:
            return "system"
        return "assistant" if entry.kind is Kind.ASSISTANT else "user"

    turns: list[Entry] = []
    for role, run in groupby(enumerate(window), role_of):
        entries = [entry for _, entry in run]
        if role is None:
            turns += entries
            continue
        said = [(role, [Text(words_of(content_of(entry).parts)) for entry in entries])]
        if role == "assistant" and all(entry.kind is Kind.INSTRUCTION for entry in turns):
            said.insert(0, ("user", [Text("[The conversation begins.]")]))
        turns += _written(said, dialect, NO_ID)
    return turns
