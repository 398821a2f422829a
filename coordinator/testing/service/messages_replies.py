"""What Anthropic Messages answers, whole or as a stream."""

from collections.abc import Iterator

import attrs
import msgspec

from .admission import Request
from .caching import CacheUse
from .faults import Fault
from .ids import Ids
from .items import THOUGHT, kind_of, text_of
from .messages_rules import threshold_edit
from .replies import billed_tokens
from .signatures import Prefix, read_prefix
from .streaming import Event, deltas
from .summaries import block_summary
from .tokens import SUMMARY_TOKENS
from .wire import Json

_DEFAULT_TRIGGER = 150_000


def message(request: Request, output: list[Json], ids: Ids, fault: Fault | None) -> Json:
    prefix, strangers = read_prefix(request.body, request.body["messages"])
    edit = threshold_edit(request.body)
    content: list[Json] = []
    iterations = []
    ending = "end_turn"
    if _passes_threshold(request) and fault is not Fault.EMPTY:
        failed = fault is Fault.NO_COMPACTION_ITEM
        text = None if failed else block_summary(request.window, request.inline_records)
        content.append({"type": "compaction", "content": text})
        prefix.add("assistant", content[0])
        iterations.append(
            _iteration("compaction", *billed_tokens(request, None, fault), request.cache)
        )
        if not failed:
            request = attrs.evolve(request, tokens=SUMMARY_TOKENS, cache=CacheUse())
    if content and edit and edit.get("pause_after_compaction"):
        return _reply(request, ids, content, "compaction", _usage(0, 0, CacheUse(), iterations))

    for item in output:
        content.append(_block(item, prefix, ids, request.account))
        prefix.add("assistant", content[-1])
    read, written = billed_tokens(request, output, fault)
    if fault is Fault.CUT_OFF:
        ending = "max_tokens"
    elif request.limit is not None and read + written > request.limit:
        content = [block for block in content if block["type"] != "tool_use"]
        ending = "model_context_window_exceeded"
    elif any(block["type"] == "tool_use" for block in content):
        ending = "tool_use"
    elif content and content[-1]["type"] == "server_tool_use":
        ending = "pause_turn"
    if edit is not None:
        iterations.append(_iteration("message", read, written, request.cache))
    reply = _reply(request, ids, content, ending, _usage(read, written, request.cache, iterations))
    if strangers:
        reply["input_transformations"] = [
            {"type": "thinking_dropped", "path": path, "reason": "prefix_binding_mismatch"}
            for path in strangers
        ]
    return reply


def _passes_threshold(request: Request) -> bool:
    edit = threshold_edit(request.body)
    if edit is None:
        return False
    return bool(request.tokens > (edit.get("trigger") or {}).get("value", _DEFAULT_TRIGGER))


def compacted(request: Request, ids: Ids, fault: Fault | None) -> Json:
    """The reply to on-demand compaction. One that fails is billed all the same."""
    work = _iteration("compaction", *billed_tokens(request, None, fault), request.cache)
    usage = _usage(0, 0, CacheUse(), [work])
    if fault in (Fault.EMPTY, Fault.NO_COMPACTION_ITEM):
        return _reply(request, ids, [], "max_tokens", usage)
    prefix, _ = read_prefix(request.body, request.body["messages"])
    text = block_summary(request.window, request.inline_records)
    return _reply(request, ids, [prefix.compaction(text, request.account)], "compaction", usage)


def total_tokens(reply: Json) -> int:
    parts = reply["usage"].get("iterations") or [reply["usage"]]
    return sum(count for part in parts for name, count in part.items() if name.endswith("_tokens"))


def _block(item: Json, prefix: Prefix, ids: Ids, account: str) -> Json:
    kind = kind_of(item)
    if kind == "message":
        return {"type": "text", "text": text_of(item)}
    if kind == "reasoning":
        return prefix.thinking(THOUGHT, ids.unique(), account)
    if kind == "function_call":
        call_id = item.get("call_id") or ids.new("toolu")
        arguments = msgspec.json.decode(item["arguments"])
        return {"type": "tool_use", "id": call_id, "name": item["name"], "input": arguments}
    return item  # a script may hold Anthropic's own blocks


def _reply(request: Request, ids: Ids, content: list[Json], ending: str, usage: Json) -> Json:
    return {
        "id": ids.new("msg"),
        "type": "message",
        "role": "assistant",
        "model": request.body["model"],
        "content": content,
        "stop_reason": ending,
        "stop_sequence": None,
        "usage": usage,
    }


def _usage(read: int, written: int, cache: CacheUse, iterations: list[Json]) -> Json:
    """Unlike OpenAI's, these input tokens leave out what the cache read or wrote."""
    return {
        "input_tokens": read - cache.read - cache.written,
        "output_tokens": written,
        "cache_creation_input_tokens": cache.written,
        "cache_read_input_tokens": cache.read,
        "cache_creation": {
            "ephemeral_5m_input_tokens": cache.written - cache.written_for_an_hour,
            "ephemeral_1h_input_tokens": cache.written_for_an_hour,
        },
        **({"iterations": iterations} if iterations else {}),
    }


def _iteration(kind: str, read: int, written: int, cache: CacheUse) -> Json:
    return {"type": kind, **_usage(read, written, cache, [])}


def event_stream(reply: Json) -> bytes:
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode({"type": name, **fields}))
        for name, fields in _events(reply)
    )


def _events(reply: Json) -> Iterator[Event]:
    usage = {**reply["usage"], "output_tokens": 0}
    usage.pop("iterations", None)
    yield (
        "message_start",
        {"message": {**reply, "content": [], "stop_reason": None, "usage": usage}},
    )
    for index, block in enumerate(reply["content"]):
        blank, changes = _in_steps(block)
        yield "content_block_start", {"index": index, "content_block": {**block, **blank}}
        for change in changes:
            yield "content_block_delta", {"index": index, "delta": change}
        yield "content_block_stop", {"index": index}
    ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
    yield "message_delta", {"delta": ending, "usage": reply["usage"]}
    yield "message_stop", {}


def _in_steps(block: Json) -> tuple[Json, list[Json]]:
    """The fields that a block starts without, and the deltas that fill them in."""
    match block:
        case {"type": "text", "text": text, "citations": [*cited]}:
            return {"text": "", "citations": []}, [
                *({"type": "citations_delta", "citation": citation} for citation in cited),
                *({"type": "text_delta", "text": part} for part in deltas(text)),
            ]
        case {"type": "text", "text": text}:
            return {"text": ""}, [{"type": "text_delta", "text": part} for part in deltas(text)]
        case {"type": "thinking", "thinking": text, "signature": signature}:
            return {"thinking": "", "signature": ""}, [
                *({"type": "thinking_delta", "thinking": part} for part in deltas(text)),
                {"type": "signature_delta", "signature": signature},
            ]
        case {"type": "tool_use" | "server_tool_use", "input": arguments}:
            parts = deltas(msgspec.json.encode(arguments).decode())
            return {"input": {}}, [{"type": "input_json_delta", "partial_json": p} for p in parts]
        case {"type": "compaction", "content": text} if "signature" not in block:
            return {"content": None}, [{"type": "compaction_delta", "content": text}]
    return {}, []
