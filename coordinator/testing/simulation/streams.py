"""A reply as its API streams it, with what must be stored if the stream stops at each event."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple

from coordinator.testing.simulation.names import Api, Item, Names

_ENDING = (" one", " two")
"""Streamed after the text that names the reply, so that a cut can fall inside the text."""


class Step(NamedTuple):
    event: Item
    kept: Names | None
    """Of the reply, if this is the last event given. None until there has been output."""
    text: str = ""


def steps(api: Api, response: Item, reply: Names) -> list[Step]:
    retell = {"responses": _responses, "chat": _chat, "anthropic": _anthropic}[api]
    return list(retell(response, reply))


def _responses(response: Item, reply: Names) -> Iterator[Step]:
    *reasoning, last = response["output"]
    at = len(reasoning)

    def event(kind: str, index: int = at, **fields: object) -> Item:
        return {"type": f"response.{kind}", "output_index": index, **fields}

    yield Step({"type": "response.created", "response": {"id": response["id"]}}, None)
    for item in reasoning:
        yield Step(event("output_item.done", 0, item=item), ())
    if "arguments" in last:
        yield Step(event("output_item.added", item=last | {"arguments": ""}), ())
        yield Step(event("function_call_arguments.delta", delta=last["arguments"]), ())
    else:
        pieces = (last["content"], *_ENDING)
        last = {"type": "message", "role": "assistant", "content": []}
        yield Step(event("output_item.added", item=last), () if reasoning else None)
        for text in pieces:  # reasoning can be sent only with the finished item that it led to
            yield Step(event("output_text.delta", delta=text), reply[-1:], text)
        said = {"type": "output_text", "text": "".join(pieces), "annotations": []}
        last = last | {"content": [said]}
    yield Step(event("output_item.done", item=last), reply)
    whole = response | {"output": [*reasoning, last]}
    yield Step({"type": "response.completed", "response": whole}, reply)


def _chat(response: Item, reply: Names) -> Iterator[Step]:
    message = response["choices"][0]["message"]

    def chunk(**delta: object) -> Item:
        return {"choices": [{"delta": delta}]}

    yield Step(chunk(role="assistant"), None)
    if "reasoning_content" in message:
        yield Step(chunk(reasoning_content=message["reasoning_content"]), ())
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        half = call | {"function": call["function"] | {"arguments": arguments[:-1]}}
        yield Step(chunk(tool_calls=[half]), ())
        yield Step(chunk(tool_calls=[{"function": {"arguments": arguments[-1]}}]), reply)
    for text in (message["content"], *_ENDING) if message["content"] else ():
        yield Step(chunk(content=text), reply, text)
    yield Step(response | {"choices": [{"finish_reason": "stop"}]}, reply)


def _anthropic(response: Item, reply: Names) -> Iterator[Step]:
    *thinking, last = response["content"]
    at = len(thinking)

    def event(kind: str, index: int = at, **fields: object) -> Item:
        return {"type": f"content_block_{kind}", "index": index, **fields}

    opening: Item = response | {"content": [], "stop_reason": None}
    yield Step({"type": "message_start", "message": opening}, None)
    for block in thinking:
        yield Step(event("start", 0, content_block=block), ())
        yield Step(event("stop", 0), ())
    if "input" in last:
        arguments = json.dumps(last["input"])
        yield Step(event("start", content_block=last | {"input": {}}), ())
        for part in (arguments[:-1], arguments[-1]):
            yield Step(event("delta", delta={"type": "input_json_delta", "partial_json": part}), ())
    else:
        yield Step(event("start", content_block=last | {"text": ""}), () if thinking else None)
        for text in (last["text"], *_ENDING):
            yield Step(event("delta", delta={"type": "text_delta", "text": text}), reply, text)
    yield Step(event("stop"), reply)
    yield Step({"type": "message_delta", "delta": {"stop_reason": response["stop_reason"]}}, reply)


class Upstream:
    """As much of a client's stream as the library uses."""

    def __init__(self, sent: Sequence[Step], before: Callable[[int], Awaitable[None]]) -> None:
        self._sent, self._before = sent, before
        self.closed = False

    async def __aiter__(self) -> AsyncIterator[Item]:
        for index, step in enumerate(self._sent):
            await self._before(index)
            yield step.event

    async def close(self) -> None:
        self.closed = True
