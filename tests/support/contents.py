"""What a conversation says, read in the same way from the items of any API."""

import json
from dataclasses import dataclass, field

from tests.support.validity import blocks


@dataclass
class Contents:
    """Calls and results count only in pairs. What is bound to a provider is left out."""

    texts: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    """Each is a name, the parsed arguments or None, and the texts of its result."""
    media: list = field(default_factory=list)
    """Each is "image" or "file", and its base64 data or its address."""


def contents(items):
    found, waiting = Contents(), {}

    def read(parts, texts):
        for part in parts:
            match part:
                case {"text": str(text)} | {"source": {"type": "text", "data": text}}:
                    texts += [text.strip()] if text.strip() else []
                case {"type": "tool_use"}:
                    waiting[part["id"]] = part["name"], part["input"]
                case {"type": "tool_result"}:
                    answer(part["tool_use_id"], blocks(part))
                case _:
                    found.media += _media(part)
        return texts

    def answer(id, parts):
        if id in waiting:
            found.calls.append((*waiting.pop(id), read(parts, [])))

    for item in items:
        if item.get("type") == "function_call":
            waiting[item["call_id"]] = item["name"], _parsed(item["arguments"])
        elif item.get("type") == "function_call_output":
            answer(item["call_id"], blocks({"content": item["output"]}))
        elif item.get("role") == "tool":
            answer(item["tool_call_id"], blocks(item))
        elif "role" in item:
            read(blocks(item), found.texts)
            for call in item.get("tool_calls") or ():
                function = call["function"]
                waiting[call["id"]] = function["name"], _parsed(function["arguments"])
    return found


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def _media(part):
    """Pictures and PDFs, which every API takes. A file's id means nothing to another provider."""
    kind = "image" if "image" in part["type"] else "file"
    match part:
        case {"source": {"data": source}} | {"source": {"url": source}}:
            return [(kind, source)]
        case {"image_url": {"url": source}} | {"image_url": str(source)}:
            return [(kind, source.rpartition(";base64,")[2])]
        case {"file_url": str(source)}:
            return [(kind, source)]
        case {"file": {"file_data": source}} | {"file_data": source} if "/pdf;" in source:
            return [(kind, source.rpartition(";base64,")[2])]
    return []
