"""What the Responses API answers to a request that it has admitted."""

import functools
from typing import Literal

from .admission import Request
from .faults import Fault
from .ids import Ids, extend_digest, reasoning_with_changed_prefix
from .items import kind_of
from .pairing import OUTPUT_OF_CALL
from .summaries import compaction_item, encrypted_reasoning, server_side_item
from .tokens import REASONING_TOKENS, SUMMARY_TOKENS, item_tokens
from .wire import Json

Retain = Literal["none", "user", "messages"]
RETAINED_ROLES = {"none": (), "user": ("user",), "messages": ("user", "assistant")}

# Fixed, so that one seed always gives the same bytes.
CREATED_AT = 1_800_000_000
_ID_PREFIXES = {
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "compaction": "cmp",
    "mcp_approval_request": "mcpr",
    "web_search_call": "ws",
    "computer_call": "cu",
    "program": "prog",
    "clock_call": "clk",
}
_BOUND_TO_REASONING = (
    "message",
    "function_call",
    "web_search_call",
    "computer_call",
    "program",
    "clock_call",
)
_NEED_NO_CALL_ID = ("tool_search_call", "mcp_approval_request")


def response(request: Request, output: list[Json], ids: Ids, fault: Fault | None) -> Json:
    """The reply of the create endpoint. Completes the items of `output` in place."""
    body = request.body
    _complete(output, request, ids)
    output_tokens = sum(map(item_tokens, output))
    if fault not in (Fault.EMPTY, Fault.NO_COMPACTION_ITEM) and (
        request.window[-1].get("type") == "compaction_trigger"
        or _passes_threshold(body, request.tokens + output_tokens)
    ):
        folded = request.window + output
        output.append(
            server_side_item(ids.new("cmp"), request.account, folded, request.inline_records)
        )
        output_tokens += SUMMARY_TOKENS

    thought = REASONING_TOKENS * sum(item.get("type") == "reasoning" for item in output)
    cut_off = fault is Fault.CUT_OFF
    reply = {
        "id": ids.new("resp"),
        "object": "response",
        "created_at": CREATED_AT,
        "status": "incomplete" if cut_off else "completed",
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "model": body["model"],
        "instructions": body.get("instructions"),
        "metadata": body.get("metadata") or {},
        "output": output,
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "previous_response_id": body.get("previous_response_id"),
        "safety_identifier": body.get("safety_identifier"),
        "store": body.get("store") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": _usage(request, output_tokens, thought, fault),
    }
    if dropped := reasoning_with_changed_prefix(request.window):
        reply["input_transformations"] = [
            {"type": "reasoning", "id": item_id, "action": "removed", "reason": "prefix_mismatch"}
            for item_id in dropped
        ]
    return reply


def compacted_response(request: Request, retain: Retain, ids: Ids, fault: Fault | None) -> Json:
    retained = [
        _retained(item, ids)
        for item in request.window
        if kind_of(item) == "message" and item["role"] in RETAINED_ROLES[retain]
    ]
    if fault is Fault.EMPTY:
        output = []
    elif fault is Fault.NO_COMPACTION_ITEM:
        output = retained
    else:
        summary = compaction_item(
            ids.new("cmp"), request.account, request.window, retained, request.inline_records
        )
        output = [*retained, summary]
    return {
        "id": ids.new("resp"),
        "object": "response.compaction",
        "created_at": CREATED_AT,
        "output": output,
        "usage": _usage(request, SUMMARY_TOKENS, 0, fault),
    }


def billed_tokens(
    request: Request, output: list[Json] | None, fault: Fault | None
) -> tuple[int, int]:
    """The tokens read and written. No output stands for a compaction."""
    if fault is Fault.ZERO_USAGE:
        return 0, 0
    written = SUMMARY_TOKENS if output is None else sum(map(item_tokens, output))
    if fault is Fault.CUT_OFF:
        body = request.body
        written = body.get("max_tokens") or body.get("max_completion_tokens") or written
    return request.tokens, written


def _complete(output: list[Json], request: Request, ids: Ids) -> None:
    """Fill in the ids, call ids and encrypted content that the items lack."""
    leader = None
    for position, item in enumerate(output):
        kind = item["type"] = kind_of(item)
        if kind == "reasoning":
            digest = functools.reduce(extend_digest, request.window + output[:position], 0)
            ids.name_reasoning(item, request.body.get("store") is not False, digest)
            leader = item["id"]
            if "reasoning.encrypted_content" in (request.body.get("include") or ()):
                item.setdefault("encrypted_content", encrypted_reasoning(leader, request.account))
        elif leader and kind in _BOUND_TO_REASONING:
            ids.name_follower(item, _ID_PREFIXES[kind], leader, position)
        elif not item.get("id"):
            item["id"] = ids.new(_ID_PREFIXES.get(kind, "item"))
        if kind in OUTPUT_OF_CALL and kind not in _NEED_NO_CALL_ID and not item.get("call_id"):
            item["call_id"] = ids.new("call")


def _passes_threshold(body: Json, tokens: int) -> bool:
    return any(
        entry.get("type") == "compaction"
        and isinstance(threshold := entry.get("compact_threshold"), int)
        and tokens > threshold
        for entry in body.get("context_management") or ()
    )


def _retained(item: Json, ids: Ids) -> Json:
    content = item["content"]
    if isinstance(content, list):
        parts = [
            {"detail": "auto", "file_id": None, "image_url": None, **part}
            if part.get("type") == "input_image"
            else part
            for part in content
        ]
    elif item["role"] == "assistant":
        parts = [{"type": "output_text", "text": content, "annotations": [], "logprobs": []}]
    else:
        parts = [{"type": "input_text", "text": content}]
    item_id = item.get("id") or ids.new("msg")
    return {**item, "id": item_id, "type": "message", "status": "completed", "content": parts}


def cache_details(request: Request) -> Json:
    return {"cached_tokens": request.cache.read, "cache_write_tokens": request.cache.written}


def _usage(request: Request, written: int, thought: int, fault: Fault | None) -> Json:
    read = request.tokens
    if fault is Fault.ZERO_USAGE:
        read = written = thought = 0
    return {
        "input_tokens": read,
        "input_tokens_details": cache_details(request),
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": thought},
        "total_tokens": read + written,
    }
