"""Assemble a streamed reply of Chat Completions.

Compatible servers add fields of their own and want them back, so deltas merge by shape: strings
join, objects merge and lists grow.
"""

from typing import Any

from coordinator.dialects.streams import Assembler
from coordinator.dialects.writing import whole_arguments
from coordinator.errors import ErrorInReply
from coordinator.items.bodies import Item

_LABELS = frozenset({"role", "type", "index", "format", "channel"})
"""These describe output, and are none themselves."""
_SENT_WHOLE = _LABELS | {"id", "signature", "thought_signature"}
"""Servers may repeat these, but do not split them."""
_PROSE = ("text", "summary", "thinking")
_SIGNED_LISTS = ("thinking_blocks", "reasoning_details")


class _Pieces(list[str]):
    """A string that is still arriving."""


class ChatAssembler(Assembler):
    def __init__(self) -> None:
        self._completion: Item = {}
        self._choice: Item = {"index": 0, "finish_reason": None}
        self._logprobs: Item = {}
        self._text: list[str] = []
        self._calls: list[Item] = []
        self._other_fields: Item = {}

    def add(self, event: Item) -> str:
        if event.get("error"):
            raise ErrorInReply(event["error"])
        # Azure's first and last chunks have a blank id and model, and most chunks have null usage.
        for name, value in event.items():
            if value:
                self._completion[name] = value
        text = ""
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                text += self._add_choice(choice)
        return text

    def reply(self) -> Item:
        message = {"role": "assistant"} | _joined(self._other_fields)
        text = "".join(self._text) if self._text else None
        calls: list[Item] = []
        for call in map(_call, self._calls):
            # A call that is sent again whole, under its own id, must not run twice.
            if not (call["id"] and call in calls):
                calls.append(call)
        if not self.finished:
            message = _safe_message(message, text, calls)
        else:
            if parts := message.get("content"):
                message["content"] = parts + ([{"type": "text", "text": text}] if text else [])
            else:
                message["content"] = text
            if calls:
                message["tool_calls"] = calls
        choice = self._choice | {"message": message, "logprobs": _joined(self._logprobs) or None}
        completion = self._completion | {"object": "chat.completion", "choices": [choice]}
        completion.pop("obfuscation", None)
        return completion

    def _add_choice(self, choice: Item) -> str:
        if choice.get("error") or choice.get("finish_reason") == "error":
            raise ErrorInReply(choice.get("error") or {})
        text = ""
        for name, value in choice.items():
            if not value:
                continue
            if name == "delta":
                text = self._add_delta(value)
            elif name == "logprobs":
                _merge(self._logprobs, value)
            else:
                self._choice[name] = value
        self.finished = self._choice["finish_reason"] is not None
        return text

    def _add_delta(self, delta: Item) -> str:
        text = ""
        for name, value in delta.items():
            if value is None or name in ("role", "index"):
                continue
            if name == "content":
                text = value if isinstance(value, str) else self._add_parts(value)
                self._text.append(text)
            elif name == "tool_calls":
                for fragment in filter(_holds_output, value):
                    _merge(self._call_for(fragment), fragment)
            else:
                _merge(self._other_fields, {name: value})
        # A spoken reply may end with its expiry, and never give a finish reason.
        if "audio" in delta and _only_expiry(delta["audio"]):
            self._choice["finish_reason"] = self._choice["finish_reason"] or "stop"
        self.has_output = self.has_output or _holds_output(delta)
        return text

    def _add_parts(self, parts: list[Item]) -> str:
        """Mistral's reasoning models send their thinking as parts of the content."""
        _merge(self._other_fields, {"content": [part for part in parts if part["type"] != "text"]})
        return "".join(part["text"] for part in parts if part["type"] == "text")

    def _call_for(self, fragment: Item) -> Item:
        """Servers omit the index or give every call the same one, and likewise the id."""
        index, call_id = fragment.get("index"), fragment.get("id")
        calls = [call for call in self._calls if index in (None, call.get("index", index))]
        calls = [call for call in calls if call_id and call.get("id") == call_id] or calls
        if calls and not _begins_another(calls[-1], fragment):
            return calls[-1]
        self._calls.append({})
        return self._calls[-1]


def _begins_another(call: Item, fragment: Item) -> bool:
    new = fragment.get("function") or fragment.get("custom") or {}
    if not new.get("name"):
        return False
    if fragment.get("id") and call.get("id") not in (None, "", fragment["id"]):
        return True
    # Where ids do not help, a name is a repeat unless the last call's arguments have closed.
    old = call.get("function", {})
    differs = new["name"] != old.get("name") or (new.get("arguments") or "").startswith("{")
    return differs and _is_whole(_joined(old))


def _merge(merged: Item, delta: Item) -> None:
    """Copies what it takes, so that later deltas never change an earlier one."""
    for name, value in delta.items():
        old = merged.get(name)
        if value is None:
            continue
        if name in _SENT_WHOLE:
            merged[name] = old or value
        elif isinstance(value, str):
            if name == "name":
                merged[name] = value if old in (None, value) else f"{old}{value}"
            elif isinstance(old, _Pieces):
                old.append(value)
            else:
                merged[name] = _Pieces([value])
        elif isinstance(value, dict):
            merged[name] = old if isinstance(old, dict) else {}
            _merge(merged[name], value)
        elif isinstance(value, list):
            merged[name] = old if type(old) is list else []
            for entry in value:
                _extend(merged[name], entry)
        else:
            merged[name] = value


def _extend(entries: list[Any], entry: Any) -> None:
    """Join the fragments of a block of reasoning, since its signature covers the whole text."""
    if not isinstance(entry, dict) or entry.keys().isdisjoint((*_PROSE, "signature")):
        entries.append(entry)
        return
    if not (entries and _continues(entries[-1], entry)):
        entries.append({})
    block = entries[-1]
    # LiteLLM repeats all the thinking beside its signature.
    if entry.get("signature") and entry.get("thinking") == _joined(block.get("thinking")):
        entry = entry | {"thinking": None}
    _merge(block, entry)


def _continues(block: Any, fragment: Item) -> bool:
    """OpenRouter may give every block the same index, so the type counts too."""
    return (
        isinstance(block, dict)
        and any(name in block for name in _PROSE)
        and not block.get("signature")
        and all(block.get(name) == fragment.get(name) for name in ("type", "index"))
    )


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {name: _joined(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_joined(inner) for inner in value]
    return value


def _holds_output(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_holds_output(value[name]) for name in value.keys() - _LABELS)
    if isinstance(value, list):
        return any(map(_holds_output, value))
    return isinstance(value, str) and value != ""


def _only_expiry(audio: Item | None) -> bool:
    return [name for name, value in (audio or {}).items() if value] == ["expires_at"]


def _call(merged: Item) -> Item:
    call: Item = {"id": "", "type": "function"} | _joined(merged)
    call.pop("index", None)
    if "function" in call:
        call["function"].setdefault("arguments", "")
    return call


def _is_whole(function: Item) -> bool:
    """No chunk says that a call is complete, but nothing can follow an object's closing brace."""
    return bool(function.get("name")) and whole_arguments(function.get("arguments", "")) is not None


def _safe_message(fields: Item, text: str | None, calls: list[Item]) -> Item:
    """Reasoning stays only if something follows it. Audio goes: it is sent back by its id, which
    the service may not know."""
    said: Item = {}
    if text and text.strip():
        said["content"] = text
    if fields.get("refusal"):
        said["refusal"] = fields["refusal"]
    if _is_whole(fields.get("function_call", {})):
        said["function_call"] = fields["function_call"]
    if whole := [call for call in calls if _is_whole(call.get("function", {}))]:
        said["tool_calls"] = whole
    if said:
        for name, value in fields.items():
            if name in _SIGNED_LISTS:
                if signed := [b for b in value if b.get("signature") or b.get("data")]:
                    said[name] = signed
            elif name not in ("content", "function_call", "audio"):
                said[name] = value
    return {"role": "assistant", "content": None} | said
