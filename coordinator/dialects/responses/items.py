"""Responses items as parts, and parts as Responses items."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from coordinator.dialects import reading, writing
from coordinator.dialects.parts import (
    Binary,
    Binding,
    Content,
    Media,
    Part,
    Text,
    ToolCall,
    ToolResult,
)
from coordinator.dialects.protocol import BlockReader
from coordinator.items.bodies import Item, encode_json
from coordinator.items.entry import ANY_API, HOSTED, MAY_STAY_OPEN, RESPONSES, Kind

_BOUND_TYPES = {
    "reasoning": (Kind.REASONING, Binding.THINKING),
    "compaction": (Kind.COMPACTION, Binding.SUMMARY),
}
_SETTINGS = {"additional_tools": Kind.TOOLS, "configuration_update": Kind.CONFIGURATION}
# Pairs that do not follow the pattern `x_call`, `x_call_output`, `call_id`.
_IRREGULAR_PAIRS = {
    "program": (Kind.CALL, "program", "call_id"),
    "program_output": (Kind.OUTPUT, "program", "call_id"),
    "tool_search_call": (Kind.CALL, "tool_search_call", "call_id"),
    "tool_search_output": (Kind.OUTPUT, "tool_search_call", "call_id"),
    "mcp_approval_request": (Kind.CALL, "mcp_approval_request", "id"),
    "mcp_approval_response": (Kind.OUTPUT, "mcp_approval_request", "approval_request_id"),
}
_OWN_FIELDS = frozenset({"id", "status", "phase"})
_HOSTED_FAMILIES = ("tool_search_call", "clock_call", "program", "video_")
_RUN_BY_THE_SERVICE = (*_HOSTED_FAMILIES, "mcp_")
_ARGUMENT_FIELDS = ("arguments", "input", "action", "actions", "operation", "code")


def _media(kind: Any, block: Item) -> Media:
    name = reading.string_at(block, "filename")
    return Media(kind, "application/pdf", name, block=block, parts=reading.inside(block))


BLOCKS: dict[str, BlockReader] = {
    "input_text": reading.text_block,
    "output_text": reading.text_block,
    "refusal": partial(reading.text_block, field="refusal"),
    "input_image": partial(_media, "image"),
    "input_file": partial(_media, "file"),
}


def read(item: Item) -> Content | None:
    item_type = item.get("type")
    if item_type == "message" and "stop_reason" not in item and not _OWN_FIELDS.isdisjoint(item):
        content = reading.read_message(item)
        content.apis = content.apis & RESPONSES or content.apis
        return content
    if type(item_type) is not str or item_type == "message":
        return None
    is_named_by_id = item_type == "local_shell_call_output" and not item.get("call_id")
    id_field = "id" if is_named_by_id else "call_id"
    if item_type in _IRREGULAR_PAIRS:
        kind, family, id_field = _IRREGULAR_PAIRS[item_type]
    elif item.get(id_field) and item_type.endswith("_call"):
        kind, family = Kind.CALL, item_type
    elif item.get(id_field) and item_type.endswith("_call_output"):
        kind, family = Kind.OUTPUT, item_type.removesuffix("_output")
    else:
        return _unpaired(item, item_type)

    link = f"{family}:{item.get(id_field) or ''}"
    part = _call(item, family, link) if kind is Kind.CALL else _result(item, link)
    # The service knows a request for approval by its id, so we cannot give it another.
    part.block, part.slot = item, None if family == "mcp_approval_request" else (item, id_field)
    content = Content(item, kind, [part], RESPONSES, item_type)
    if kind is Kind.CALL and (item.get("async") is True or item.get("execution") == "server"):
        content.traits |= MAY_STAY_OPEN
    if family.startswith(_HOSTED_FAMILIES):
        content.traits |= HOSTED
    if isinstance(caller := item.get("caller"), dict) and caller.get("caller_id"):
        content.caller = f"program:{caller['caller_id']}"
    return content


def _unpaired(item: Item, item_type: str) -> Content:
    if item_type in _BOUND_TYPES:
        kind, binding = _BOUND_TYPES[item_type]
        return Content(item, kind, [reading.bound_block(binding, item)], RESPONSES, item_type)
    part = reading.other(item)
    if item_type == "image_generation_call" and type(picture := item.get("result")) is str:
        others = [inner for inner in part.parts if inner.slot and inner.slot[1] != "result"]
        part.parts = [*others, Binary(picture, optional=True, slot=(item, "result"))]
    is_known = item_type in _SETTINGS or item_type.endswith(("_call", "_list_tools", "_reference"))
    kind = _SETTINGS.get(item_type, Kind.OTHER)
    return Content(item, kind, [part], RESPONSES if is_known else ANY_API, item_type)


def _call(item: Item, family: str, link: str) -> ToolCall:
    field = next((field for field in _ARGUMENT_FIELDS if item.get(field) is not None), None)
    arguments = item[field] if field else {}
    inner: list[Part] = []
    if field and type(arguments) is str:
        inner = [Text(arguments, is_json=field == "arguments", slot=(item, field))]
    elif field:
        inner = reading.strings_in(item, field)
    inner += reading.other_fields(item, (field, "name"))
    name = str(item.get("name") or family.removesuffix("_call"))
    return ToolCall(link, name, arguments, link.startswith(_RUN_BY_THE_SERVICE), parts=inner)


def _result(item: Item, link: str) -> ToolResult:
    output = reading.object_at(item, "output")
    if output.get("type") == "computer_screenshot":
        inner: list[Part] = [Media("image", parts=reading.inside(output))]  # it cannot be left out
    else:
        inner, _ = reading.read_blocks(item, "output")
    inner += reading.other_fields(item, ("output",))
    failed = item.get("status") == "failed"
    return ToolResult(link, failed, link.startswith(_RUN_BY_THE_SERVICE), parts=inner)


def text_block(role: str, text: str) -> Item:
    if role == "assistant":
        return {"type": "output_text", "text": text, "annotations": []}
    return {"type": "input_text", "text": text}


def write(role: str, parts: Sequence[Part]) -> list[Item]:
    results: list[Item] = [
        {
            "type": "function_call_output",
            "call_id": writing.portable_id(part.id),
            "output": _content(part.parts),
        }
        for part in parts
        if isinstance(part, ToolResult)
    ]
    calls: list[Item] = [
        {
            "type": "function_call",
            "call_id": writing.portable_id(part.id),
            "name": writing.portable_name(part),
            "arguments": encode_json(writing.arguments_object(part.arguments)).decode(),
        }
        for part in parts
        if isinstance(part, ToolCall)
    ]
    # llama.cpp takes an assistant's message only if it states its type.
    typed = {"type": "message"} if role == "assistant" else {}
    said = [{**typed, "role": role, "content": content}] if (content := _content(parts)) else []
    return [*results, *said, *calls]


def _content(parts: Sequence[Part]) -> str | list[Item]:
    return writing.simplest(writing.write_blocks(parts, partial(text_block, "user"), _media_block))


def _media_block(media: Media, url: str) -> Item | None:
    if media.kind == "image":
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if media.kind == "audio":
        return None
    if writing.split_data_url(url):
        return {"type": "input_file", "file_data": url, "filename": media.name or "file.pdf"}
    return {"type": "input_file", "file_url": url}
