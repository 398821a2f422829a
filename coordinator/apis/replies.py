"""Read a model's reply. Its shape says which API it came from."""

from collections import Counter
from typing import Any

import attrs

from coordinator.compactors.api import count_at
from coordinator.dialects.encoding import plain
from coordinator.errors import InvalidInput, TurnError
from coordinator.items.bodies import Item
from coordinator.items.entry import ANTHROPIC, CHAT, RESPONSES, Style

_ANTHROPIC_COUNTS = (
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "output_tokens",
)
RAN_OUT = "model_context_window_exceeded"
"""Anthropic's reason for stopping a reply."""
_PARSED = ("parsed", "parsed_output", "parsed_arguments")
"""The clients' streaming helpers add these, and no service takes them back."""


@attrs.frozen
class Answer:
    apis: int
    items: list[Any]
    tokens: int
    model: str | None
    id: str | None = None
    style: Style | None = None
    dropped_reasoning: Counter[str] = attrs.Factory(Counter)
    """By the reason that the service gives."""


def read_reply(response: object) -> Answer:
    match reply := plain(response):
        case {"output": list()}:
            return _response(reply)
        case {"choices": [{"message": dict(message)}, *_]}:
            tokens = count_at(reply, "usage", "total_tokens")
            return Answer(CHAT, _chat_message(message), tokens, reply.get("model"))
        case {"role": "assistant", "content": list(blocks)} if "stop_reason" in reply:
            tokens = sum(count_at(reply, "usage", name) for name in _ANTHROPIC_COUNTS)
            return Answer(ANTHROPIC, _anthropic_messages(blocks), tokens, reply.get("model"))
    raise InvalidInput(
        "record takes a response, a chat completion or an Anthropic message; "
        "for a stream, the final one"
    )


def wants_more_room(response: object) -> bool:
    """It filled the context, and can be asked for again. Not if a hosted tool ran in it: that tool
    would act twice."""
    if getattr(response, "stop_reason", None) != RAN_OUT:
        return False
    types = [str(block.get("type")) for block in plain(response)["content"]]
    return not any(type.endswith(("_tool_use", "_tool_result")) for type in types)


def _response(reply: Item) -> Answer:
    if reply.get("status") not in (None, "completed", "incomplete"):
        raise TurnError(f"a response whose status is {reply['status']!r} cannot be recorded")
    stored = reply.get("store") is not False
    return Answer(
        RESPONSES,
        reply["output"],
        count_at(reply, "usage", "total_tokens"),
        reply.get("model"),
        reply.get("id") if stored else None,
        Style(unstored=not stored),
        Counter(str(drop.get("reason")) for drop in reply.get("input_transformations") or ()),
    )


def _chat_message(message: Item) -> list[Item]:
    said: Item = {"role": "assistant", "content": None} | _filled(message)
    if "tool_calls" in said:
        said["tool_calls"] = [
            call | {"function": _filled(call["function"])} if "function" in call else call
            for call in said["tool_calls"]
        ]
    return [said] if said.keys() & {"tool_calls", "refusal", "audio"} or said["content"] else []


def _anthropic_messages(blocks: list[Item]) -> list[Item]:
    """A compaction block gets a message of its own, since it becomes a checkpoint."""
    summaries = [block for block in blocks if block.get("type") == "compaction"]
    said = [_filled(block) for block in blocks if block.get("type") != "compaction"]
    contents = [[_filled(block)] for block in summaries[-1:] if block.get("content")] + [said]
    return [{"role": "assistant", "content": content} for content in contents if content]


def _filled(fields: Item) -> Item:
    return {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _PARSED and (name != "tool_calls" or value)
    }
