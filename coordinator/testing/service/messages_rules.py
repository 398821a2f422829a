"""What makes an Anthropic Messages request acceptable."""

import re
from collections.abc import Collection, Iterable
from itertools import groupby

from .items import ItemLike, all_parts, as_dicts, blocks_of, parts_of
from .signatures import THINKING_BLOCKS, check_signatures, read_prefix
from .wire import Json, Rejection

ON_DEMAND_BETA = "compact-2026-09-04"
THRESHOLD_BETA = "compact-2026-01-12"
MAX_CACHE_MARKERS = 4

_REQUIRED = {
    "text": ("text",),
    "thinking": ("signature",),
    "redacted_thinking": ("data",),
    "tool_use": ("id", "name"),
    "server_tool_use": ("id",),
    "mcp_tool_use": ("id",),
    "tool_result": ("tool_use_id",),
}
_ONLY_FOR = {"tool_result": "user", **dict.fromkeys(("tool_use", *THINKING_BLOCKS), "assistant")}
_OTHER_APIS_PARTS = ("input_text", "output_text", "input_image", "image_url")
_CALL_ID = re.compile(r"[a-zA-Z0-9_-]+")
_CITED_BY = {"document": "document_index", "search_result": "search_result_index"}


def check_messages(messages: Iterable[ItemLike]) -> None:
    """Raise `Rejection` if Anthropic would refuse these messages on their structure.

    Signatures and beta headers are not checked: they depend on the rest of the request.
    """
    window = as_dicts(messages)
    for index, message in enumerate(window):
        _check_message(message, index, last=index == len(window) - 1)
    turns = [
        (role, [block for message in run for block in blocks_of(message)])
        for role, run in groupby(window, key=lambda message: message["role"])
    ]
    _check_system_messages(window)
    _check_citations(window)
    _check_client_tools(turns)
    _check_server_tools(turns)
    _check_compaction_blocks(_blocks(window))
    check_cache_markers({"messages": window})


def check_request(body: Json, betas: Collection[str], account: str) -> None:
    messages = body["messages"]
    if not isinstance(body.get("max_tokens"), int):
        raise Rejection(400, "missing_required_parameter", "max_tokens: Field required")
    check_messages(messages)
    check_cache_markers(body)
    _check_compaction_request(body, betas)
    check_thinking(body, account)


def check_cache_markers(body: Json) -> None:
    """They are read in this order: tools, system, messages, and then the request's own."""
    blocks = all_parts([{"content": body.get("system")}, *body["messages"]])
    holders = [*(body.get("tools") or ()), *blocks, body]
    markers = [holder["cache_control"] for holder in holders if holder.get("cache_control")]
    if (found := len(markers)) > MAX_CACHE_MARKERS:
        said = f"A maximum of {MAX_CACHE_MARKERS} blocks may have cache_control. Found {found}."
        raise Rejection(400, "too_many_cache_markers", said)
    lasting = [isinstance(marker, dict) and marker.get("ttl") == "1h" for marker in markers]
    if lasting != sorted(lasting, reverse=True):
        said = "A ttl='1h' cache_control block must not come after a ttl='5m' one."
        raise Rejection(400, "cache_ttl_order", said)


def check_thinking(body: Json, account: str) -> None:
    messages = body["messages"]
    check_signatures(messages, account)
    match body.get("thinking"):
        case {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}:
            return
    if strangers := read_prefix(body, messages)[1]:
        said = f"{strangers[0]}: The `thinking` block is bound to a different conversation."
        raise Rejection(400, "thinking_prefix_mismatch", said)


def threshold_edit(body: Json) -> Json | None:
    management = body.get("context_management") or {}
    edits = parts_of({"content": management.get("edits")})
    return next((edit for edit in edits if edit.get("type") == "compact_20260112"), None)


def _blocks(messages: list[Json]) -> list[Json]:
    return [block for message in messages for block in blocks_of(message)]


def _check_message(message: Json, index: int, last: bool) -> None:
    role, content = message.get("role"), message.get("content")
    if role not in ("user", "assistant", "system") or (role == "system" and index == 0):
        raise _invalid(index, f"the role cannot be {role!r} here")
    if role != "system" and (extra := message.keys() - {"role", "content"}):
        raise _invalid(index, f"extra inputs are not permitted: {min(extra)}")
    if not isinstance(content, str | list):
        raise _invalid(index, "content must be a string or a list of blocks")
    if not content and role != "system" and not (last and role == "assistant"):
        raise _invalid(index, "content must not be empty")
    for block in content if isinstance(content, list) else ():
        kind = block.get("type") if isinstance(block, dict) else None
        if not isinstance(kind, str) or kind in _OTHER_APIS_PARTS:
            raise _invalid(index, f"a block's type cannot be {kind!r}")
        if _ONLY_FOR.get(kind, role) != role:
            raise _invalid(index, f"a `{kind}` block cannot be in a {role} message")
        for field in _REQUIRED.get(kind, ()):
            if not block.get(field) or not isinstance(block[field], str):
                raise _invalid(index, f"a `{kind}` block needs a non-empty `{field}`")
        if kind == "tool_use" and not isinstance(block.get("input"), dict):
            raise _invalid(index, "a `tool_use` block's input must be an object")
        if kind == "tool_use" and not _CALL_ID.fullmatch(block["id"]):
            raise _invalid(index, f"tool_use.id: String should match '^{_CALL_ID.pattern}$'")
        if kind == "tool_result" and block.get("is_error") and not block.get("content"):
            raise _invalid(index, "a `tool_result` cannot be empty if `is_error` is true")
    blocks = blocks_of(message) if content else []
    for part in all_parts([{"content": blocks}]):
        if part.get("type") == "text" and not str(part.get("text") or "").strip():
            raise _invalid(index, "text content blocks must contain non-whitespace text")
    if blocks and blocks[-1]["type"] == "thinking":
        raise _invalid(index, "the final block in an assistant message cannot be `thinking`")


def _check_system_messages(window: list[Json]) -> None:
    """Several in a row count as one. One that only sets `output_config` may stand anywhere."""
    placed = [
        (index, message)
        for index, message in enumerate(window)
        if message["content"] or not message.get("output_config")
    ]
    for at, (index, message) in enumerate(placed):
        if message["role"] != "system":
            continue
        if not message["content"]:
            raise _invalid(index, "content must not be empty")
        before = placed[at - 1][1]
        if before["role"] == "assistant" and not _ends_in_server_result(before):
            raise _invalid(index, "role 'system' must follow a 'user' message")
        if any(after["role"] == "user" for _, after in placed[at + 1 : at + 2]):
            raise _invalid(
                index, "role 'system' must precede an 'assistant' message or end the array"
            )


def _ends_in_server_result(message: Json) -> bool:
    return any(block["type"].endswith("_tool_result") for block in blocks_of(message)[-1:])


def _check_citations(window: list[Json]) -> None:
    """A citation counts the request's documents, or its search results, from the first."""
    parts = list(all_parts(window))
    for kind, field in _CITED_BY.items():
        count = sum(part.get("type") == kind for part in parts)
        for part in parts:
            for citation in part.get("citations") or () if part.get("type") == "text" else ():
                if citation.get(field, -1) >= count:
                    said = f"citations: Invalid {field} {citation[field]}: there are {count}."
                    raise Rejection(400, "invalid_citation", said)


def _check_client_tools(turns: list[tuple[str, list[Json]]]) -> None:
    seen: set[str] = set()
    waiting: list[str] = []
    for _, blocks in [*turns, ("end", [])]:
        for block in blocks or [{"type": "nothing"}]:
            if block["type"] == "tool_result":
                if block["tool_use_id"] not in waiting:
                    said = f"`tool_result` {block['tool_use_id']} has no `tool_use` just before it."
                    raise Rejection(400, "missing_tool_call", said)
                waiting.remove(block["tool_use_id"])
            elif waiting:
                break
        if waiting:
            said = f"`tool_use` ids have no `tool_result` immediately after: {', '.join(waiting)}."
            raise Rejection(400, "missing_tool_output", said)
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for call_id in waiting:
            if call_id in seen:
                raise Rejection(400, "duplicate_call_id", "`tool_use` ids must be unique.")
            seen.add(call_id)


def _check_server_tools(turns: list[tuple[str, list[Json]]]) -> None:
    """A server tool's result may open the next response, if the user's turn has not begun."""
    waiting: set[str] = set()
    for role, blocks in turns:
        if waiting and role == "user" and blocks[0]["type"] != "tool_result":
            said = f"The server tool use {min(waiting)} has no result block."
            raise Rejection(400, "missing_tool_output", said)
        for block in blocks:
            if block["type"] in ("server_tool_use", "mcp_tool_use"):
                waiting.add(block["id"])
            elif block["type"].endswith("_tool_result"):
                if block.get("tool_use_id") not in waiting:
                    said = f"A `{block['type']}` block has no server tool use before it."
                    raise Rejection(400, "missing_tool_call", said)
                waiting.remove(block["tool_use_id"])


def _check_compaction_blocks(blocks: list[Json]) -> None:
    summaries = [block for block in blocks if block["type"] == "compaction"]
    if any(block.get("content") == "" for block in summaries):
        raise Rejection(400, "invalid_compaction", "A `compaction` block cannot be empty.")
    if any(block.get("signature") for block in summaries) and (
        sum(block.get("content") is not None for block in summaries) != 1
        or not (blocks[0]["type"] == "compaction" and blocks[0].get("signature"))
    ):
        said = "A signed `compaction` block must come first, and be the only one."
        raise Rejection(400, "invalid_compaction", said)


def _check_compaction_request(body: Json, betas: Collection[str]) -> None:
    summaries = [b for b in _blocks(body["messages"]) if b["type"] == "compaction"]
    asked = body.get("compaction")
    signed = asked is not None or any(block.get("signature") for block in summaries)
    by_threshold = threshold_edit(body) is not None or any(
        block.get("content") and not block.get("signature") for block in summaries
    )
    if asked is not None and asked.get("type") != "summarize":
        raise Rejection(400, "invalid_value", "compaction.type: Input should be 'summarize'")
    if (signed and by_threshold) or (asked and body.get("context_management")):
        said = "On-demand compaction cannot be combined with threshold compaction."
        raise Rejection(400, "invalid_compaction", said)
    for used, beta in ((signed, ON_DEMAND_BETA), (by_threshold, THRESHOLD_BETA)):
        if used and beta not in betas:
            raise Rejection(400, "missing_beta", f"This needs `anthropic-beta: {beta}`.")


def _invalid(index: int, why: str) -> Rejection:
    return Rejection(400, "invalid_value", f"messages.{index}: {why}.")
