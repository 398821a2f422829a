"""An item in a few words, whichever API it comes from. Items may have any shape."""

import json

from coordinator.items.bodies import Item

EXCERPT_CHARACTERS = 200

_THOUGHTS = ("thinking", "redacted_thinking")


def label(item: Item) -> str:
    """A role, a tool's name or a type. Anthropic sends tool results as the user."""
    if any(_is_result(part) for part in _parts(item)) and item.get("role") == "user":
        return "tool"
    return str(item.get("role") or item.get("name") or item.get("type") or "item")


def extras(item: Item) -> list[str]:
    """The tools that a message calls, and its reasoning, which Responses keeps as items apart."""
    found = []
    for part in _parts(item):
        if _is_call(part):
            found.append(str(part.get("name")))
        elif part.get("type") in _THOUGHTS:
            found.append("reasoning")
    match item:
        case {"tool_calls": list(calls)}:
            for call in calls:
                match call:
                    case {"function": {"name": name}} | {"custom": {"name": name}}:
                        found.append(str(name))
    return found


def said(item: Item) -> str:
    """A message's own words, without its calls, results and reasoning."""
    content = item.get("content")
    if isinstance(content, list):
        content = [
            part
            for part in _parts(item)
            if not (_is_call(part) or _is_result(part) or part.get("type") in _THOUGHTS)
        ]
    return _short(_text(content))


def excerpt(item: Item) -> str:
    """Its words, or failing those the arguments or output that it carries."""
    fields = ("content", "output", "arguments", "input", "tool_calls", "summary")
    return said(item) or _short(_text([item[field] for field in fields if item.get(field)]))


def _parts(item: Item) -> list[Item]:
    content = item.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _is_call(part: Item) -> bool:
    return str(part.get("type")).endswith("tool_use")


def _is_result(part: Item) -> bool:
    return str(part.get("type")).endswith("tool_result")


def _short(text: str) -> str:
    return " ".join(text[:EXCERPT_CHARACTERS].split())


def _text(content: object) -> str:
    match content:
        case str(text) | {"text": str(text)} | {"function": {"arguments": str(text)}}:
            return text
        case {"content": inner}:
            return _text(inner)
        case {"input": arguments}:
            return json.dumps(arguments, ensure_ascii=False)
        case {"type": str(kind)}:
            return f"<{kind}>"
        case list(parts):
            return " ".join(map(_text, parts))
    return ""
