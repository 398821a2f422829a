"""Read and make a chat completion."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from coordinator.dialects.chat.items import SAID_FIELDS, text_block
from coordinator.dialects.protocol import ModelReply, construct, count_at, without_nulls
from coordinator.dialects.writing import simplest
from coordinator.items.bodies import Item
from coordinator.usage import Usage


def is_reply(reply: Item) -> bool:
    match reply:
        case {"choices": [{"message": dict()}, *_]}:
            return True
    return False


def read(reply: Item) -> ModelReply:
    choice, billed = reply["choices"][0], usage(reply)
    said: Item = {"role": "assistant", "content": None} | without_nulls(choice["message"])
    if calls := said.pop("tool_calls", None):
        said["tool_calls"] = [
            call | {"function": without_nulls(call["function"])} if call.get("function") else call
            for call in calls
        ]
    is_empty = not any(map(said.get, ("content", *SAID_FIELDS)))
    return ModelReply(
        [] if is_empty else [said],
        count_at(reply, "usage", "total_tokens"),
        model=reply.get("model"),
        stop_reason="refusal" if said.get("refusal") else choice.get("finish_reason"),
        thought=bool(
            said.get("reasoning_content")
            or said.get("reasoning")
            or count_at(reply, "usage", "completion_tokens_details", "reasoning_tokens")
            or billed.output_tokens > count_at(reply, "usage", "completion_tokens")
        ),
        usage=billed,
    )


def usage(reply: Item) -> Usage:
    """Gemini bills its thinking, but counts it only in the total."""
    read, written, total = (
        count_at(reply, "usage", f"{name}_tokens") for name in ("prompt", "completion", "total")
    )
    details = partial(count_at, reply, "usage", "prompt_tokens_details")
    return Usage(
        read,
        max(written, total - read) if read else written,
        cached_tokens=details("cached_tokens"),
        cache_write_tokens=details("cache_write_tokens"),
    )


def reply_from(items: list[Item], model: str) -> Item:
    """Another API's reply may have become several messages."""
    message: Item = {"role": "assistant", "content": None}
    blocks: list[Item] = []
    calls: list[Item] = []
    for item in map(without_nulls, items):
        if content := item.get("content"):
            blocks += [text_block("assistant", content)] if type(content) is str else content
        calls += item.get("tool_calls", ())
        message |= item
    if blocks:
        message["content"] = simplest(blocks)
    if calls:
        message["tool_calls"] = calls
    reason = "tool_calls" if calls else "stop"
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return {"object": "chat.completion", "model": model, "choices": [choice]}


def events_of(reply: Item) -> Iterator[Item]:
    choice = dict(reply["choices"][0])
    delta = dict(choice.pop("message"))
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    yield reply | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}


def as_reply(reply: Item, options: Item) -> Any:
    return construct("openai.types.chat.ChatCompletion", reply)


def as_event(event: Item, options: Item) -> Any:
    return construct("openai.types.chat.ChatCompletionChunk", event)
