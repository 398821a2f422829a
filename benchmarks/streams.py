"""A reply of 400 text deltas as each API streams it, with the fields that the services send."""

import json
import re

from benchmarks import traffic
from coordinator.testing import texts

DELTAS = 400


def _deltas():
    """Words of the coding session's answers. The first makes each reply's text its own."""
    answers = texts(item for item in traffic.coding() if item.get("role") == "assistant")
    return ["SERIAL.", *re.findall(r"\s+\S+", " ".join(answers))[: DELTAS - 1]]


def _sent(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


def _responses(reply):
    deltas, [item] = _deltas(), reply["output"]
    text = "".join(deltas)
    part = {"type": "output_text", "annotations": [], "logprobs": [], "text": text}
    item = item | {"content": [part]}
    # Deltas are matched to their item by index, so they can share an id of the usual length.
    place = {"item_id": "msg_" + "0" * 50, "output_index": 0, "content_index": 0}
    begun = {"response": reply | {"status": "in_progress", "output": [], "usage": None}}
    padding = {"logprobs": [], "obfuscation": "kZ3vQ8pLm2"}
    events = [
        ("created", begun),
        ("in_progress", begun),
        ("output_item.added", {"output_index": 0, "item": item | {"content": []}}),
        ("content_part.added", place | {"part": part | {"text": ""}}),
        *(("output_text.delta", place | {"delta": delta} | padding) for delta in deltas),
        ("output_text.done", place | {"text": text, "logprobs": []}),
        ("content_part.done", place | {"part": part}),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": reply | {"output": [item]}}),
    ]
    for number, (kind, fields) in enumerate(events):
        yield _sent({"type": f"response.{kind}", "sequence_number": number, **fields})


def _chat(reply):
    chunk = reply | {"id": "chatcmpl-" + "0" * 29, "object": "chat.completion.chunk", "usage": None}

    def choice(delta, reason=None):
        choices = [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}]
        return _sent(chunk | {"choices": choices, "obfuscation": "kZ3vQ8pLm2"})

    yield choice({"role": "assistant", "content": ""})
    yield from (choice({"content": delta}) for delta in _deltas())
    yield choice({}, "stop")
    yield _sent(chunk | {"choices": [], "usage": reply["usage"]})
    yield b"data: [DONE]\n\n"


def _anthropic(reply):
    def block(kind, **fields):
        return _sent({"type": f"content_block_{kind}", "index": 0, **fields})

    yield _sent({"type": "message_start", "message": reply | {"content": [], "stop_reason": None}})
    yield block("start", content_block={"type": "text", "text": ""})
    yield _sent({"type": "ping"})
    yield from (block("delta", delta={"type": "text_delta", "text": text}) for text in _deltas())
    yield block("stop")
    ending = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": DELTAS}}
    yield _sent({"type": "message_delta", **ending})
    yield _sent({"type": "message_stop"})


RETELLERS = {"/v1/responses": _responses, "/v1/chat/completions": _chat, "/v1/messages": _anthropic}
"""By path, from a whole reply to the bytes of each event."""
