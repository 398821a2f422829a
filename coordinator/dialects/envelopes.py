"""Make an item's envelope. Its shape says which grammars it could belong to."""

from typing import Any

from coordinator.grammars.payloads import estimate_tokens
from coordinator.items.bodies import Item, encode_json
from coordinator.items.entry import (
    ANTHROPIC,
    ANY_API,
    CHAT,
    HOSTED,
    MAY_STAY_OPEN,
    RESPONSES,
    THINKS,
    Entry,
    Kind,
)

_ROLES = {
    "user": Kind.USER,
    "assistant": Kind.ASSISTANT,
    "system": Kind.INSTRUCTION,
    "developer": Kind.INSTRUCTION,
}
_TYPES = {
    "reasoning": Kind.REASONING,
    "additional_tools": Kind.TOOLS,
    "configuration_update": Kind.CONFIGURATION,
    "compaction": Kind.COMPACTION,
}
# Pairs that do not follow the pattern `x_call`, `x_call_output`, `call_id`.
_IRREGULAR_PAIRS = {
    "program": (Kind.CALL, "program", "call_id"),
    "program_output": (Kind.OUTPUT, "program", "call_id"),
    "tool_search_call": (Kind.CALL, "tool_search_call", "call_id"),
    "tool_search_output": (Kind.OUTPUT, "tool_search_call", "call_id"),
    "mcp_approval_request": (Kind.CALL, "mcp_approval_request", "id"),
    "mcp_approval_response": (Kind.OUTPUT, "mcp_approval_request", "approval_request_id"),
}
_HOSTED_FAMILIES = ("tool_search_call", "clock_call", "program", "video_")
_PARTS = {
    **dict.fromkeys(("input_text", "output_text", "input_image", "input_file"), RESPONSES),
    **dict.fromkeys(("image_url", "file"), CHAT),
    **dict.fromkeys(("text", "thinking"), CHAT | ANTHROPIC),
    **dict.fromkeys(
        ("image", "document", "search_result", "redacted_thinking", "compaction"), ANTHROPIC
    ),
}


def entry_of(item: Item, id: int, body: bytes | None = None) -> Entry:
    """`item` must be plain JSON. `body` is its encoding, if at hand."""
    if body is None:
        body = encode_json(item)
    entry = Entry(id, body, Kind.OTHER, estimate_tokens(item, body))
    if type(name := item.get("id")) is str:
        entry.name = name
    item_type = item.get("type")
    if item_type is None or item_type == "message":
        _read_message(entry, item)
    elif type(item_type) is str:
        _read_responses_item(entry, item, item_type)
    return entry


def _read_responses_item(entry: Entry, item: Item, item_type: str) -> None:
    call_id = item.get("call_id") or (item_type == "local_shell_call_output" and item.get("id"))
    if item_type in _IRREGULAR_PAIRS:
        entry.kind, family, field = _IRREGULAR_PAIRS[item_type]
        call_id = item.get(field) or ""
    elif call_id and item_type.endswith("_call"):
        entry.kind, family = Kind.CALL, item_type
    elif call_id and item_type.endswith("_call_output"):
        entry.kind, family = Kind.OUTPUT, item_type.removesuffix("_output")
    else:
        entry.kind = _TYPES.get(item_type, Kind.OTHER)
        if item_type in _TYPES or item_type.endswith("_call"):
            entry.apis = RESPONSES
        return

    entry.apis = RESPONSES
    if entry.kind is Kind.OUTPUT:
        entry.closes = (f"{family}:{call_id}",)
    else:
        entry.opens = (f"{family}:{call_id}",)
        if item.get("async") is True or item.get("execution") == "server":
            entry.traits |= MAY_STAY_OPEN
    if family.startswith(_HOSTED_FAMILIES):
        entry.traits |= HOSTED
    if isinstance(caller := item.get("caller"), dict) and caller.get("caller_id"):
        entry.caller = f"program:{caller['caller_id']}"


def _read_message(entry: Entry, item: Item) -> None:
    role, content, calls = item.get("role"), item.get("content"), item.get("tool_calls")
    if type(role) is not str:
        return
    entry.kind = _ROLES.get(role, Kind.OTHER)
    if role == "tool":
        entry.kind, entry.apis = Kind.OUTPUT, CHAT
        entry.closes = (chat_link(item.get("tool_call_id")),)
    elif calls and type(calls) is list and all(type(call) is dict for call in calls):
        entry.kind, entry.apis = Kind.CALL, CHAT
        entry.opens = tuple(chat_link(call.get("id")) for call in calls)
    elif type(content) is list:
        _read_parts(entry, content)


def _read_parts(entry: Entry, parts: list[Any]) -> None:
    apis = ANY_API
    for part in parts:
        if type(part) is not dict or type(part_type := part.get("type")) is not str:
            continue
        if part_type in _PARTS:
            apis &= _PARTS[part_type]
            if part_type == "redacted_thinking" or part.get("signature"):
                apis &= ANTHROPIC
                entry.traits |= THINKS if part_type != "compaction" else 0
            if part_type == "compaction" and len(parts) == 1:
                entry.kind = Kind.COMPACTION
        elif link := block_link(part):
            apis &= ANTHROPIC
            if part_type.endswith("_use"):
                entry.kind, entry.opens = Kind.CALL, (*entry.opens, link)
            elif link in entry.opens:  # the service ran it within this message
                entry.opens = tuple(other for other in entry.opens if other != link)
                entry.kind = Kind.CALL if entry.opens else Kind.ASSISTANT
                entry.traits |= HOSTED
            else:
                entry.closes = (*entry.closes, link)
                entry.kind = Kind.OUTPUT if part_type == "tool_result" else entry.kind
    entry.apis = apis or ANY_API


def chat_link(call_id: object) -> str:
    return f"tool_call:{call_id or ''}"


def block_link(block: Any) -> str | None:
    """Of an Anthropic block that uses a tool, or holds a tool's result."""
    block_type = str(block.get("type")) if isinstance(block, dict) else ""
    if not block_type.endswith(("tool_use", "tool_result")):
        return None
    family = "tool_use" if block_type.startswith("tool_") else "server_tool_use"
    return f"{family}:{block.get('tool_use_id') or block.get('id')}"


def changed(entry: Entry, item: Item) -> Entry:
    """Another version of the entry, which no row holds."""
    version = entry_of(item, entry.id)
    version.prefix, version.time = entry.prefix, entry.time
    version.traits |= entry.traits & ~THINKS
    return version
