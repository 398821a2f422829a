"""Anthropic's messages as parts, and parts as its messages."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from coordinator.dialects import reading, writing
from coordinator.dialects.parts import (
    Binding,
    Content,
    Media,
    Part,
    ToolCall,
    ToolResult,
)
from coordinator.dialects.protocol import BlockReader
from coordinator.items.bodies import Item
from coordinator.items.entry import ANTHROPIC, DECLARES, THINKS, Kind

_TOOL_CHANGES = ("tool_addition", "tool_removal")
_MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp", "application/pdf")


def _media(kind: Any, block: Item) -> Media:
    source = reading.object_at(block, "source")
    media_type, name = reading.string_at(source, "media_type"), reading.string_at(block, "title")
    is_text = source.get("type") in ("text", "content")
    return Media(kind, media_type, name, is_text, block=block, parts=reading.inside(block))


_BLOCKS: dict[str, BlockReader] = {
    "text": reading.text_block,
    "thinking": partial(reading.bound_block, Binding.THINKING),
    "redacted_thinking": partial(reading.bound_block, Binding.THINKING),
    "compaction": partial(reading.bound_block, Binding.SUMMARY),
    **dict.fromkeys(
        ("search_result", "container_upload", "mcp_tool_listing", "fallback", *_TOOL_CHANGES),
        reading.other,
    ),
    "image": partial(_media, "image"),
    "document": partial(_media, "file"),
}


def block_reader(block_type: str) -> BlockReader | None:
    if block_type.endswith("tool_use"):
        return _call
    return _result if block_type.endswith("tool_result") else _BLOCKS.get(block_type)


def _call(block: Item) -> ToolCall:
    inner = reading.strings_in(block, "input") if "input" in block else []
    inner += reading.other_fields(block, ("input", "name"))
    link, hosted = _link(block, "id")
    name, arguments = str(block.get("name")), block.get("input", {})
    return ToolCall(link, name, arguments, hosted, block=block, slot=(block, "id"), parts=inner)


def _result(block: Item) -> ToolResult:
    inner = reading.read_blocks(block, "content")[0] + reading.other_fields(block, ("content",))
    link, hosted = _link(block, "tool_use_id")
    failed, slot = bool(block.get("is_error")), (block, "tool_use_id")
    return ToolResult(link, failed, hosted, block=block, slot=slot, parts=inner)


def _link(block: Item, field: str) -> tuple[str, bool]:
    hosted = block["type"] not in ("tool_use", "tool_result")
    return f"{'server_' * hosted}tool_use:{block.get(field)}", hosted


def read(item: Item) -> Content | None:
    """The messages of which their blocks' types do not say enough."""
    content = item.get("content")
    types, thinks, cites = [], False, False
    for block in content if type(content) is list else ():
        if type(block) is dict:
            types.append(block_type := block.get("type"))
            # Other servers' thinking is not signed.
            is_signed = block_type == "thinking" and bool(block.get("signature"))
            thinks = thinks or is_signed or block_type == "redacted_thinking"
            cites = cites or "citations" in block
    if item.get("role") == "system":
        if "output_config" in item or any(kind in _TOOL_CHANGES for kind in types):
            return replace(reading.read_message(item), apis=ANTHROPIC, traits=DECLARES)
        return replace(reading.read_message(item), apis=ANTHROPIC) if "clear_at" in item else None
    if types == ["compaction"]:
        return replace(reading.read_message(item), kind=Kind.COMPACTION)
    if thinks or cites:
        return replace(reading.read_message(item), apis=ANTHROPIC, traits=THINKS * thinks)
    return None


def text_block(role: str, text: str) -> Item:
    return {"type": "text", "text": text}


def write(role: str, parts: Sequence[Part]) -> list[Item]:
    results = [
        {
            "type": "tool_result",
            "tool_use_id": writing.portable_id(part.id),
            "content": writing.simplest(_blocks(part.parts)),
            **({"is_error": True} if part.failed and part.parts else {}),
        }
        for part in parts
        if isinstance(part, ToolResult)
    ]
    calls = [
        {
            "type": "tool_use",
            "id": writing.portable_id(part.id),
            "name": writing.portable_name(part),
            "input": writing.arguments_object(part.arguments),
        }
        for part in parts
        if isinstance(part, ToolCall)
    ]
    content = writing.simplest([*results, *_blocks(parts), *calls])
    return [{"role": role, "content": content}] if content else []


def _blocks(parts: Sequence[Part]) -> list[Item]:
    return writing.write_blocks(parts, partial(text_block, ""), _media_block)


def _media_block(media: Media, url: str) -> Item | None:
    media_type, data = writing.split_data_url(url) or (None, None)
    if media.kind == "audio" or (data is not None and media_type not in _MEDIA_TYPES):
        return None
    source = {"type": "base64", "media_type": media_type, "data": data}
    is_image = media.kind == "image" or str(media_type).startswith("image/")
    return {
        "type": "image" if is_image else "document",
        "source": source if data else {"type": "url", "url": url},
    }
