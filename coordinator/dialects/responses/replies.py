"""Read and make a response."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from coordinator.dialects.protocol import ModelReply, construct, count_at
from coordinator.dialects.responses.items import text_block
from coordinator.errors import TurnError
from coordinator.items.bodies import Item
from coordinator.items.entry import Style
from coordinator.usage import Usage


def read(reply: Item) -> ModelReply:
    if reply.get("status") not in (None, "completed", "incomplete"):
        raise TurnError(f"a response whose status is {reply['status']!r} cannot be recorded")
    stored, drops = reply.get("store") is not False, reply.get("input_transformations") or ()
    return ModelReply(
        reply["output"],
        count_at(reply, "usage", "total_tokens"),
        id=reply.get("id") if stored else None,
        style=Style(unstored=not stored),
        model=reply.get("model"),
        stop_reason=reply.get("status"),
        dropped_reasoning=Counter(str(drop.get("reason")) for drop in drops),
        usage=usage(reply),
    )


def usage(reply: Item) -> Usage:
    return Usage(
        count_at(reply, "usage", "input_tokens"),
        count_at(reply, "usage", "output_tokens"),
        cached_tokens=count_at(reply, "usage", "input_tokens_details", "cached_tokens"),
        cache_write_tokens=count_at(reply, "usage", "input_tokens_details", "cache_write_tokens"),
    )


def reply_from(items: list[Item], model: str) -> Item:
    """A plain message, as another API may have left it, is not in the shape of an output."""
    output = [
        item | {"type": "message", "content": [text_block("assistant", item["content"])]}
        if type(item.get("content")) is str
        else item
        for item in items
    ]
    return {"object": "response", "status": "completed", "model": model, "output": output}


def events_of(reply: Item) -> Iterator[Item]:
    yield {"type": "response.created", "response": reply | {"status": "in_progress", "output": []}}
    for index, item in enumerate(reply["output"]):
        place = {"output_index": index, "item_id": item.get("id")}
        for at, block in enumerate(item["content"] if item.get("type") == "message" else ()):
            if block.get("type") == "output_text":
                delta = {"content_index": at, "delta": block["text"]}
                yield {"type": "response.output_text.delta", **place, **delta}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": reply}


def as_reply(reply: Item, options: Item) -> Any:
    return construct("openai.types.responses.Response", reply)


def as_event(event: Item, options: Item) -> Any:
    return construct("openai.types.responses.ResponseStreamEvent", event)
