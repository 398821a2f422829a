"""Pieces of the Chat Completions items that stand for a framework's messages."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from coordinator.dialects.parts import Media, texts_in
from coordinator.dialects.reading import read_blocks
from coordinator.dialects.writing import arguments_object
from coordinator.items.bodies import BYTES_PER_TOKEN, Item

# Sorted, since a database may hand the same message back with its keys in another order.
_sorted_json = json.JSONEncoder(
    ensure_ascii=False, sort_keys=True, separators=(",", ":"), default=str
).encode


def as_text(value: object) -> str:
    return value if isinstance(value, str) else _sorted_json(value)


def estimate(values: Iterable[object]) -> int:
    """In tokens."""
    return sum([len(as_text(value)) for value in values]) // BYTES_PER_TOKEN


def text_part(text: str) -> Item:
    return {"type": "text", "text": text}


def file_part(file: object) -> Item:
    """Media of any kind. A preview leaves it out."""
    return {"type": "file", "file": msgspec.to_builtins(file, enc_hook=str)}


def provider_part(value: object) -> Item:
    """What Chat Completions has no shape for, such as the work of a hosted tool."""
    return {"type": "provider", "value": msgspec.to_builtins(value, enc_hook=str)}


def has_provider_parts(item: Item) -> bool:
    content = item["content"]
    return isinstance(content, list) and any(part["type"] == "provider" for part in content)


def content_of(parts: list[Item]) -> str | list[Item]:
    match parts:
        case [{"type": "text", "text": str(text)}]:
            return text
    return parts or ""


def text_of(item: Item) -> str:
    parts = read_blocks(item, "content")[0]
    return "\n".join(texts_in(part for part in parts if not isinstance(part, Media)))


def has_media(item: Item) -> bool:
    return any(isinstance(part, Media) for part in read_blocks(item, "content")[0])


def tool_call(call_id: str | None, name: str | None, arguments: object) -> Item:
    function = {"name": name, "arguments": as_text(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def arguments_of(call: Item) -> dict[str, Any]:
    """Frameworks need an object, whatever the model wrote."""
    return arguments_object(call["function"]["arguments"])
