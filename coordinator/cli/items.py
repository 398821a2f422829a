"""An item in a few words, whichever API it comes from."""

from collections.abc import Iterable

from coordinator.dialects.parts import (
    Binding,
    Bound,
    Media,
    Other,
    Part,
    Text,
    ToolCall,
    ToolResult,
    texts_in,
)
from coordinator.dialects.reading import read
from coordinator.items.bodies import Item

EXCERPT_CHARACTERS = 200


def label(item: Item) -> str:
    """A role, a tool's name or a type. Anthropic sends tool results as the user."""
    content = read(item)
    match content.parts:
        case [ToolCall() as call] if call.block is item:
            return call.name
        case [ToolResult(), *_] if content.label == "user":
            return "tool"
    return content.label


def is_result(item: Item) -> bool:
    return any(isinstance(part, ToolResult) for part in read(item).parts)


def extras(item: Item) -> list[str]:
    """The tools that a message calls, and its reasoning, which Responses keeps as items apart."""
    return [
        part.name if isinstance(part, ToolCall) else "reasoning"
        for part in read(item).parts
        if part.block not in (None, item) and (isinstance(part, ToolCall) or _is_thinking(part))
    ]


def said(item: Item) -> str:
    """A message's own words, without its calls, results and reasoning."""
    return _short(part for part in read(item).parts if isinstance(part, Text | Media))


def excerpt(item: Item) -> str:
    """Its words, or failing those the arguments or output that it carries."""
    return said(item) or _short(read(item).parts)


def _is_thinking(part: Part) -> bool:
    return isinstance(part, Bound) and part.kind is Binding.THINKING


def _short(parts: Iterable[Part]) -> str:
    return " ".join(" ".join(map(_text, parts))[:EXCERPT_CHARACTERS].split())


def _text(part: Part) -> str:
    match part:
        case Text():
            return part.text
        case Media():
            return f"<{part.kind}>"
        case ToolCall():
            return part.arguments_text
        case Other() | Bound():
            return " ".join(texts_in(part.parts))
    return " ".join(map(_text, part.parts))
