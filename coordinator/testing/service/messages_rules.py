"""What makes an Anthropic Messages request acceptable."""

from collections.abc import Collection, Iterable
from itertools import groupby

from .items import ItemLike, as_dicts, blocks_of, parts_of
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
    _check_client_tools(turns)
    _check_server_tools(turns)
    _check_compaction_blocks(_blocks(window))
    _check_cache_markers(_blocks(window))


def check_request(body: Json, betas: Collection[str], account: str) -> None:
    messages = body["messages"]
    if not isinstance(body.get("max_tokens"), int):
        raise Rejection(400, "missing_required_parameter", "max_tokens: Field required")
    check_messages(messages)
    system = parts_of({"content": body.get("system")})
    _check_cache_markers([body, *system, *(body.get("tools") or ()), *_blocks(messages)])
    _check_compaction_request(body, betas)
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


def _check_cache_markers(holders: list[Json]) -> None:
    nested = [part for holder in holders for part in parts_of(holder)]
    found = sum(bool(holder.get("cache_control")) for holder in (*holders, *nested))
    if found > MAX_CACHE_MARKERS:
        said = f"A maximum of {MAX_CACHE_MARKERS} blocks may have cache_control. Found {found}."
        raise Rejection(400, "too_many_cache_markers", said)


def _invalid(index: int, why: str) -> Rejection:
    return Rejection(400, "invalid_value", f"messages.{index}: {why}.")
