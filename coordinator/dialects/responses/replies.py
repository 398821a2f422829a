"""Read a response."""

from collections import Counter

from coordinator.dialects.protocol import ModelReply, count_at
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
        dropped_reasoning=Counter(str(drop.get("reason")) for drop in drops),
    )


def usage(reply: Item) -> Usage:
    return Usage(
        count_at(reply, "usage", "input_tokens"),
        count_at(reply, "usage", "output_tokens"),
        cached_tokens=count_at(reply, "usage", "input_tokens_details", "cached_tokens"),
    )
