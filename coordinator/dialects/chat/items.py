"""Chat messages as parts, and parts as Chat messages."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from coordinator.dialects import reading, writing
from coordinator.dialects.parts import (
    Binding,
    Content,
    Media,
    Other,
    Part,
    Text,
    ToolCall,
    ToolResult,
)
from coordinator.dialects.protocol import BlockReader
from coordinator.items.bodies import Item, encode_json
from coordinator.items.entry import CHAT, THINKS

_OWN_FIELDS = frozenset(
    {
        *("name", "refusal", "annotations", "audio", "function_call", "tool_calls"),
        *("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks"),
        "extra_content",
    }
)
"""Those of a message that no other API has."""
SAID_FIELDS = ("refusal", "tool_calls", "function_call", "audio")
"""Those that hold what the assistant said or did, which another API must be told."""
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}


def _media(kind: Any, block: Item) -> Media:
    source = reading.object_at(block, block["type"])
    media_type = f"audio/{source.get('format')}" if kind == "audio" else "application/pdf"
    name = reading.string_at(source, "filename")
    return Media(kind, media_type, name, block=block, parts=reading.inside(block))


BLOCKS: dict[str, BlockReader] = {
    "text": reading.text_block,
    "refusal": partial(reading.text_block, field="refusal"),
    "thinking": partial(reading.bound_block, Binding.THINKING),
    "image_url": partial(_media, "image"),
    "file": partial(_media, "file"),
    "input_audio": partial(_media, "audio"),
}


def read(item: Item) -> Content | None:
    role = item.get("role")
    if role == "tool":
        content = reading.read_message(item)
        link, failed = _link(item.get("tool_call_id")), item.get("status") == "error"
        slot = (item, "tool_call_id")
        content.parts = [ToolResult(link, failed, block=item, slot=slot, parts=content.parts)]
    elif type(role) is str and not _OWN_FIELDS.isdisjoint(item):
        content = reading.read_message(item, SAID_FIELDS)
        for field in SAID_FIELDS:
            if item.get(field):
                content.parts += _said_in(item, field)
    else:
        return None
    content.apis, content.traits = CHAT, THINKS if item.get("thinking_blocks") else 0
    return content


def _said_in(item: Item, field: str) -> list[Part]:
    value = item[field]
    if field == "tool_calls" and type(value) is list and all(type(v) is dict for v in value):
        return list(map(_call, value))
    if field == "refusal" and type(value) is str:
        return [Text(value, slot=(item, field))]
    return [Other(field, parts=reading.strings_in(item, field))]


def _call(call: Item) -> ToolCall:
    kind, field = ("custom", "input") if call.get("custom") else ("function", "arguments")
    tool = reading.object_at(call, kind)
    arguments = tool.get(field)
    inner: list[Part] = []
    if type(arguments) is str:
        inner = [Text(arguments, is_json=kind == "function", slot=(tool, field))]
    elif arguments:
        inner = reading.strings_in(tool, field, any_names=True)
    inner += reading.other_fields(call, (kind,) if tool else ())
    link, name = _link(call.get("id")), str(tool.get("name") or "")
    return ToolCall(link, name, arguments or "", block=call, slot=(call, "id"), parts=inner)


def _link(call_id: object) -> str:
    return f"tool_call:{call_id or ''}"


def unknown_outcome(link: str) -> Item:
    call_id = link.partition(":")[2]
    return {"role": "tool", "tool_call_id": call_id, "content": writing.UNKNOWN_OUTCOME}


def without_refused_fields(item: Item) -> None:
    if item.get("tool_calls") == []:
        del item["tool_calls"]
    if item.get("type") == "message":  # the Responses API's, on a plain message
        del item["type"]


def text_block(role: str, text: str) -> Item:
    return {"type": "text", "text": text}


def write(role: str, parts: Sequence[Part]) -> list[Item]:
    """A tool's message cannot hold media, so those follow it in a user's message."""
    messages: list[Item] = []
    attached: list[Part] = []
    for result in (part for part in parts if isinstance(part, ToolResult)):
        call_id = writing.portable_id(result.id)
        said = _content([part for part in result.parts if isinstance(part, Text)])
        messages.append({"role": "tool", "tool_call_id": call_id, "content": said})
        if media := [part for part in result.parts if isinstance(part, Media)]:
            attached += [Text(f"[Data that the tool call {call_id} returned:]"), *media]
    content = _content([*attached, *parts])
    if calls := [_written_call(part) for part in parts if isinstance(part, ToolCall)]:
        return [*messages, {"role": role, "content": content or None, "tool_calls": calls}]
    return [*messages, {"role": role, "content": content}] if content else messages


def _written_call(call: ToolCall) -> Item:
    arguments = encode_json(writing.arguments_object(call.arguments)).decode()
    function = {"name": writing.portable_name(call), "arguments": arguments}
    return {"id": writing.portable_id(call.id), "type": "function", "function": function}


def _content(parts: Sequence[Part]) -> str | list[Item]:
    return writing.simplest(writing.write_blocks(parts, partial(text_block, ""), _media_block))


def _media_block(media: Media, url: str) -> Item | None:
    if media.kind == "image":
        return {"type": "image_url", "image_url": {"url": url}}
    media_type, data = writing.split_data_url(url) or (None, None)
    if media_type in _AUDIO_FORMATS:
        audio = {"data": data, "format": _AUDIO_FORMATS[media_type]}
        return {"type": "input_audio", "input_audio": audio}
    if media.kind == "file" and data:
        return {"type": "file", "file": {"file_data": url, "filename": media.name or "file.pdf"}}
    return None
