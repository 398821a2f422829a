"""Read and make one of Anthropic's replies."""

from collections.abc import Iterator
from typing import Any

from coordinator.dialects.anthropic.rules import BETA_OPTIONS
from coordinator.dialects.protocol import ModelReply, construct, count_at, without_nulls
from coordinator.items.bodies import Item
from coordinator.usage import Usage

RAN_OUT = "model_context_window_exceeded"

_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def is_reply(reply: Item) -> bool:
    return isinstance(reply.get("content"), list) and "stop_reason" in reply


def read(reply: Item) -> ModelReply:
    """A compaction block gets a message of its own, since it becomes a checkpoint."""
    blocks = [without_nulls(block) for block in reply["content"]]
    types = [str(block.get("type")) for block in blocks]
    summaries = [block for block in blocks if block.get("type") == "compaction"]
    said = [block for block in blocks if block.get("type") != "compaction"]
    contents = [[block] for block in summaries[-1:] if block.get("content")] + [said]
    return ModelReply(
        [{"role": "assistant", "content": content} for content in contents if content],
        sum(count_at(reply, "usage", name) for name in (*_INPUT_COUNTS, "output_tokens")),
        model=reply.get("model"),
        stop_reason=reply["stop_reason"],
        ran_out=reply["stop_reason"] == RAN_OUT,
        hosted=any(type.endswith(("_tool_use", "_tool_result")) for type in types),
        usage=usage(reply),
    )


def usage(reply: Item) -> Usage:
    """A compaction is billed in `iterations` alone, and `input_tokens` leaves the cache out."""
    match reply:
        case {"usage": {"iterations": [_, *_] as passes}}:
            pass
        case _:
            passes = [reply.get("usage")]

    def total(*fields: str) -> int:
        return sum(count_at(each, field) for each in passes for field in fields)

    return Usage(
        total(*_INPUT_COUNTS),
        total("output_tokens"),
        cached_tokens=total("cache_read_input_tokens"),
        cache_write_tokens=total("cache_creation_input_tokens"),
    )


def reply_from(items: list[Item], model: str) -> Item:
    blocks: list[Item] = []
    for content in (item["content"] for item in items):
        blocks += [{"type": "text", "text": content}] if type(content) is str else content
    reason = "tool_use" if any(block.get("type") == "tool_use" for block in blocks) else "end_turn"
    reply = {"type": "message", "role": "assistant", "model": model, "content": blocks}
    return reply | {"stop_reason": reason, "usage": {"input_tokens": 0, "output_tokens": 0}}


def events_of(reply: Item) -> Iterator[Item]:
    yield {"type": "message_start", "message": reply | {"content": [], "stop_reason": None}}
    for index, block in enumerate(reply["content"]):
        is_text = block.get("type") == "text"
        opening = block | {"text": ""} if is_text else block
        yield {"type": "content_block_start", "index": index, "content_block": opening}
        if is_text:
            delta = {"type": "text_delta", "text": block["text"]}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": reply["stop_reason"]}
    yield {"type": "message_delta", "delta": ending, "usage": reply["usage"]}
    yield {"type": "message_stop"}


def as_reply(reply: Item, options: Item) -> Any:
    return construct(_type_named("Message", options), reply)


def as_event(event: Item, options: Item) -> Any:
    return construct(_type_named("RawMessageStreamEvent", options), event)


def _type_named(name: str, options: Item) -> str:
    return f"anthropic.types.{'beta.Beta' if options.keys() & BETA_OPTIONS else ''}{name}"
