"""Building items and reading their text."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import msgspec

from .wire import Json


class _Model(Protocol):
    def to_dict(self, *, mode: Any, warnings: bool) -> dict[str, object]: ...


ItemLike = Mapping[str, Any] | _Model

THOUGHT = "Let me think."
INSTRUCTION_ROLES = ("system", "developer")
_TEXT_FIELDS = ("arguments", "input", "code", "action", "operation", "output", "result")
_PART_TEXT_FIELDS = ("text", "refusal", "stdout", "stderr")


def message(text: str) -> Json:
    """An assistant message. The service gives it an id when it sends it."""
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "message", "role": "assistant", "status": "completed", "content": [part]}


def function_call(
    name: str, arguments: Mapping[str, Any] | str = "{}", call_id: str | None = None
) -> Json:
    """A function call. The service fills in the id, and `call_id` if there is none."""
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(dict(arguments)).decode()
    call = {"type": "function_call", "name": name, "arguments": arguments, "status": "completed"}
    return call if call_id is None else {**call, "call_id": call_id}


def reasoning() -> Json:
    """A reasoning item. The service fills in the id, and encrypted content on request."""
    return {"type": "reasoning", "summary": []}


def texts(items: Iterable[ItemLike]) -> list[str]:
    """Each message text, call's arguments and tool output, in any of the three APIs' shapes."""
    return [text for item in as_dicts(items) for text in texts_of(item)]


def as_dicts(items: Iterable[ItemLike]) -> list[Json]:
    """Shallow copies of the items, as a client would send them."""
    copies = [_as_dict(item) for item in items]
    for item in copies:
        if isinstance(content := item.get("content"), list):
            item["content"] = [_as_dict(p) if hasattr(p, "to_dict") else p for p in content]
    return copies


def _as_dict(item: ItemLike) -> Json:
    return dict(item) if isinstance(item, Mapping) else item.to_dict(mode="json", warnings=False)


def kind_of(item: Json) -> str:
    return item.get("type") or ("message" if "role" in item else "item_reference")


def parts_of(item: Json) -> list[Json]:
    """The parts of a message's content or of a tool's output."""
    value = item.get("content") or item.get("output")
    if isinstance(value, list):
        return [part for part in value if isinstance(part, dict)]
    return [value] if isinstance(value, dict) else []


def all_parts(items: Iterable[Json]) -> Iterator[Json]:
    """In order, with those inside tool results and documents."""
    for item in items:
        for part in parts_of(item):
            yield part
            source = part.get("source")
            yield from all_parts([source if isinstance(source, dict) else part])


def blocks_of(message: Json) -> list[Json]:
    """An Anthropic message's content, however it is spelled."""
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else parts_of(message)


def texts_of(item: Json) -> list[str]:
    """A Chat or Anthropic message may hold tool results before its own text, and calls after."""
    results, calls = [], []
    for part in parts_of(item):
        if (kind := str(part.get("type"))).endswith("tool_result"):
            results.append(_flatten(part.get("content")))
        elif kind.endswith("tool_use"):
            calls.append(_flatten(part.get("input")))
    for call in item.get("tool_calls") or ():
        calls.append(
            text_of({"type": "call", **(call.get("function") or call.get("custom") or {})})
        )
    return [text for text in (*results, text_of(item), *calls) if text]


def text_of(item: Json) -> str:
    kind = kind_of(item)
    if kind == "message":
        return _flatten(item.get("content"))
    if kind == "image_generation_call":
        return ""
    return "\n".join(text for field in _TEXT_FIELDS if (text := _flatten(item.get(field))))


def _flatten(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(
            text
            for part in value
            if isinstance(part, dict)
            for field in _PART_TEXT_FIELDS
            if isinstance(text := part.get(field), str) and text
        )
    if isinstance(value, dict) and value.get("type") != "computer_screenshot":
        return msgspec.json.encode(value).decode()
    return ""
