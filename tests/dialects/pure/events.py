"""The events of each API's streams."""

import copy

from coordinator.dialects.responses.stream import ResponsesAssembler
from coordinator.testing import function_call, message


def fed(kind, events):
    """An assembler that has taken the events, and the text that it gave."""
    before, assembler = copy.deepcopy(events), kind()
    text = "".join([assembler.add(event) for event in events])
    assert assembler.reply() == assembler.reply()
    assert events == before
    return assembler, text


def reply_to(kind, events):
    return fed(kind, events)[0].reply()


def said(text, **fields):
    return message(text) | fields


def cut_message(text, **fields):
    part = {"type": "output_text", "text": text, "annotations": []}
    return message("") | {"status": "incomplete", "content": [part]} | fields


def event(kind, index=None, **fields):
    place = {} if index is None else {"output_index": index}
    return {"type": f"response.{kind}", **place, **fields}


def added(item, index=None):
    return event("output_item.added", index, item=item)


def done(item, index=None):
    return event("output_item.done", index, item=item)


def says(text, index=None, **fields):
    return event("output_text.delta", index, delta=text, **fields)


def all_done(*items):
    return [done(item, index) for index, item in enumerate(items)]


def output_of(events):
    return reply_to(ResponsesAssembler, events)["output"]


def without_id(item):
    return {name: value for name, value in item.items() if name != "id"}


OPEN_MESSAGE = said("", id="msg_1", status="in_progress", content=[])
CALL = function_call("f", {"a": 1}, "c1") | {"id": "fc_1"}
SEARCH = {"type": "web_search_call", "id": "ws_1_a", "status": "completed"}
UNSIGNED = {"type": "reasoning", "id": "rs_0", "summary": []}


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def fragment(arguments=None, name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def tool_call(call_id, name, arguments, **fields):
    function = {"name": name, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function, **fields}


def assistant(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


F, G = {"name": "f", "id": "a"}, {"name": "g", "id": "b"}


def block(kind, **fields):
    return {"type": kind, **fields}


def start(index, content):
    return {"type": "content_block_start", "index": index, "content_block": content}


def change(index, kind, **fields):
    return {
        "type": "content_block_delta",
        "index": index,
        "delta": block(f"{kind}_delta", **fields),
    }


def stop(index, **fields):
    return {"type": "content_block_stop", "index": index, **fields}


def ending(reason="end_turn", **fields):
    usage = {"output_tokens": 9}
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage, **fields}


def all_stopped(*blocks):
    return [raw for index, b in enumerate(blocks) for raw in (start(index, b), stop(index))]


HEAD = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "m",
    "content": [],
    "stop_reason": None,
    "usage": {"input_tokens": 5, "output_tokens": 1},
}
OPENING = {"type": "message_start", "message": HEAD}
TEXT, BLANK = block("text", text="a"), block("text", text="")
THINKING = block("thinking", thinking="Hm", signature="s")
USE = block("tool_use", id="t", name="f", input={})
HOSTED = block("server_tool_use", id="s", name="web_search", input={"query": "q"})
RESULT = block("web_search_tool_result", tool_use_id="s", content=[])
FALLBACK = block("fallback", to={"model": "other"})
