"""A finished response, retold as server-sent events."""

from collections.abc import Iterator

import msgspec

from .items import parts_of
from .wire import Json

# Enough to exercise a client's reassembly, however long the text is.
_DELTAS_PER_TEXT = 4

Event = tuple[str, Json]


def event_stream(response: Json) -> bytes:
    return b"".join(
        b"event: %b\ndata: %b\n\n"
        % (name.encode(), msgspec.json.encode({"type": name, **fields, "sequence_number": number}))
        for number, (name, fields) in enumerate(_events(response))
    )


def _events(response: Json) -> Iterator[Event]:
    started: Json = {
        **response,
        "status": "in_progress",
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    yield "response.created", {"response": started}
    yield "response.in_progress", {"response": started}
    for index, item in enumerate(response["output"]):
        yield from _item_events(item, index)
    yield f"response.{response['status']}", {"response": response}


def _item_events(item: Json, index: int) -> Iterator[Event]:
    place = {"item_id": item["id"], "output_index": index}
    if item["type"] == "message":
        yield _added({**item, "status": "in_progress", "content": []}, index)
        for content_index, part in enumerate(parts_of(item)):
            yield from _part_events(part, {**place, "content_index": content_index})
    elif item["type"] == "function_call":
        yield _added({**item, "status": "in_progress", "arguments": ""}, index)
        for delta in deltas(item["arguments"]):
            yield "response.function_call_arguments.delta", {**place, "delta": delta}
        finished = {**place, "name": item["name"], "arguments": item["arguments"]}
        yield "response.function_call_arguments.done", finished
    else:
        yield _added(item, index)
    yield "response.output_item.done", {"output_index": index, "item": item}


def _part_events(part: Json, place: Json) -> Iterator[Event]:
    if part.get("type") == "output_text":
        yield "response.content_part.added", {**place, "part": {**part, "text": ""}}
        for delta in deltas(part["text"]):
            yield "response.output_text.delta", {**place, "delta": delta, "logprobs": []}
        yield "response.output_text.done", {**place, "text": part["text"], "logprobs": []}
    else:
        yield "response.content_part.added", {**place, "part": part}
    yield "response.content_part.done", {**place, "part": part}


def _added(item: Json, index: int) -> Event:
    return "response.output_item.added", {"output_index": index, "item": item}


def deltas(text: str) -> list[str]:
    size = len(text) // _DELTAS_PER_TEXT + 1
    return [text[start : start + size] for start in range(0, len(text), size)]
