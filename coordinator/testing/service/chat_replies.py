"""What Chat Completions answers, whole or as a stream."""

from collections.abc import Iterator

import msgspec

from .admission import Request
from .faults import Fault
from .gateway import thinking_block
from .ids import Ids
from .items import THOUGHT, kind_of, text_of
from .replies import CREATED_AT, billed_tokens, cache_details
from .streaming import deltas
from .wire import Json


def completion(
    request: Request, output: list[Json], ids: Ids, fault: Fault | None, gateway: bool
) -> Json:
    message: Json = {"role": "assistant", "content": None, "refusal": None}
    for item in output:
        kind = kind_of(item)
        if kind == "message":
            message["content"] = (message["content"] or "") + text_of(item)
        elif kind == "reasoning":
            message["reasoning_content"] = THOUGHT
            if gateway:
                block = thinking_block(request.body, ids.unique(), request.account)
                message["thinking_blocks"] = [block]
        elif kind == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call_id = item["call_id"] if "call_id" in item else ids.new("call")
            call = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        else:
            raise ValueError(f"Chat Completions cannot reply with a {kind} item")
    ending = "tool_calls"
    if "tool_calls" not in message:
        message["content"], ending = message["content"] or "", "stop"
    read, written = billed_tokens(request, output, fault)
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": "length" if fault is Fault.CUT_OFF else ending,
        "logprobs": None,
    }
    return {
        "id": ids.new("chatcmpl"),
        "object": "chat.completion",
        "created": CREATED_AT,
        "model": request.body["model"],
        "choices": [choice],
        "usage": {
            "prompt_tokens": read,
            "prompt_tokens_details": cache_details(request),
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }


def event_stream(reply: Json, body: Json) -> bytes:
    (choice,) = reply["choices"]
    head = {**reply, "object": "chat.completion.chunk", "usage": None}
    steps: list[tuple[Json, str | None]] = [(delta, None) for delta in _deltas(choice["message"])]
    chunks = [
        {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": ending}]}
        for delta, ending in [*steps, ({}, choice["finish_reason"])]
    ]
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({**head, "choices": [], "usage": reply["usage"]})
    return b"".join(
        b"data: %b\n\n" % data for data in (*map(msgspec.json.encode, chunks), b"[DONE]")
    )


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant", "content": None if message["content"] is None else ""}
    if "thinking_blocks" in message:
        yield {"thinking_blocks": message["thinking_blocks"]}
    for field in ("reasoning_content", "content"):
        for text in deltas(message.get(field) or ""):
            yield {field: text}
    for index, call in enumerate(message.get("tool_calls", ())):
        opened = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
        yield {"tool_calls": [opened]}
        for text in deltas(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
