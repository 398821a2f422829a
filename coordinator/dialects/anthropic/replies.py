"""Read one of Anthropic's replies."""

from coordinator.dialects.protocol import ModelReply, count_at, without_nulls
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

    cached = total("cache_read_input_tokens")
    return Usage(total(*_INPUT_COUNTS), total("output_tokens"), cached_tokens=cached)
