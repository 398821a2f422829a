"""pydantic-ai's messages as Chat Completions items, and back.

A response is one item. A request is one for each part, since a cut may fall between its parts.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from operator import is_
from typing import Any, TypeAlias

from pydantic_ai import messages as pai
from pydantic_core import to_jsonable_python

from coordinator.frameworks import items
from coordinator.frameworks.history import STAMP, Converter
from coordinator.items.bodies import Item

Piece: TypeAlias = tuple[pai.ModelMessage, Any]
"""A request and one of its parts, or a response and None."""

_CONTEXT = "context"
"""The role of what a tool or the framework adds. A user's message would start a turn, and the
latest one is never shortened."""
_PIN_MARK, _PINNED_KIND = "pydantic-ai-harness.compaction.pin.", "compaction.pinned"
_NO_TIME = datetime.fromtimestamp(0, UTC)
"""Of the messages that we make. A chain of stored responses needs them the same each time."""


def pieces_of(messages: Iterable[pai.ModelMessage]) -> list[Piece]:
    return [
        (message, part)
        for message in messages
        for part in (message.parts if message.kind == "request" else (None,))
    ]


def messages_of(pieces: Iterable[Piece]) -> list[pai.ModelMessage]:
    messages: list[pai.ModelMessage] = []
    for _, run in groupby(pieces, lambda piece: id(piece[0])):
        holders, parts = zip(*run, strict=True)
        message = holders[0]
        if message.kind == "response":
            messages += map(_without_blank_text, holders)
        elif len(parts) == len(message.parts) and all(map(is_, parts, message.parts)):
            messages.append(message)
        else:
            messages.append(replace(message, parts=list(parts)))
    return messages


def _without_blank_text(reply: pai.ModelResponse) -> pai.ModelResponse:
    """Claude writes blank text beside a call, and then refuses it."""
    parts = [p for p in reply.parts if p.part_kind != "text" or p.content.strip()]
    return replace(reply, parts=parts) if 0 < len(parts) < len(reply.parts) else reply


class PydanticAI(Converter[Piece]):
    # A model puts the agent's first instructions after any system messages that open a request, and
    # so after the changes that are meant to replace them.
    asides_open_the_window = False

    def item(self, message: Piece) -> Item | None:
        holder, part = message
        if holder.kind == "response":
            return _reply(holder)
        if _is_pinned(part):
            return None
        match part.part_kind:
            case "user-prompt" if holder.run_id and holder.parts[0].part_kind == "tool-return":
                # A tool attached it. A prompt that was merged with an earlier run's results is in
                # a request of no run.
                return {"role": _CONTEXT, "content": _content(part.content)}
            case "user-prompt" | "speech" | "compaction":
                return {"role": "user", "content": _content(part.content or "")}
            case "tool-return":
                item = _result(part, _returned(part))
                return item if part.outcome == "success" else item | {"status": part.outcome}
            case "retry-prompt" if part.tool_name is not None:
                return _result(part, part.model_response())
            case "retry-prompt" | "retry-feedback":
                return {"role": _CONTEXT, "content": part.model_response()}
            case "capability" if part.scope != "request" and self.subject(message) is None:
                return {"role": _CONTEXT, "content": _content(part.model_content())}
        return None

    def instruction(self, aside: Piece) -> str | None:
        return aside[1].content if isinstance(aside[1], pai.SystemPromptPart) else None

    def subject(self, aside: Piece) -> Hashable | None:
        _, part = aside
        if getattr(part, "scope", None) == "request":
            return None
        if _is_pinned(part):
            return part.part_kind, str(part.content)
        if getattr(part, "base_kind", None) == "pydantic_ai.state":
            return part.kind, part.key
        if isinstance(part, pai.SystemPromptPart | pai.InstructionCapabilityPart):
            return part.content
        if not isinstance(part, pai.CapabilityPart):
            # A change of tools, settings or instructions, which later ones build on.
            return id(part)
        # pydantic-ai 2.81 lacks the attribute.
        if (survival := getattr(part, "compaction_survival", None)) is None:
            return None
        return part.kind, *(repr(getattr(part, field, None)) for field in survival.keep_latest_by)

    def wording(self, aside: Piece) -> object:
        return str(getattr(aside[1], "content", ""))

    def new(self, item: Item) -> Piece:
        text = items.text_of(item)
        if item["role"] == "assistant":
            return pai.ModelResponse([pai.TextPart(text)], timestamp=_NO_TIME), None
        part: Any = pai.UserPromptPart(text, timestamp=_NO_TIME)
        if item["role"] == "tool":
            part = pai.ToolReturnPart("tool", text, item["tool_call_id"], timestamp=_NO_TIME)
        return pai.ModelRequest([part]), part

    def changed(self, message: Piece, item: Item) -> Piece:
        (holder, part), text = message, items.text_of(item)
        if holder.kind == "response":
            return _changed_reply(holder, text, item.get("tool_calls", ())), None
        if items.has_media(item):  # nothing that makes an item shorter or plainer has touched it
            return message
        if item["role"] == "tool":
            if getattr(part, "tool_kind", None) and item["content"] == _returned(part):
                return holder, replace(part, tool_call_id=item["tool_call_id"])
            outcome: Any = getattr(part, "outcome", "retried")
            return holder, pai.ToolReturnPart(
                part.tool_name, text, item["tool_call_id"], outcome=outcome, timestamp=_NO_TIME
            )
        if part.part_kind in ("user-prompt", "system-prompt", "capability", "compaction"):
            return holder, replace(part, content=text)
        return holder, pai.UserPromptPart(text, timestamp=_NO_TIME)

    def is_portable(self, message: Piece) -> bool:
        holder, _ = message
        parts = holder.parts if holder.kind == "response" else ()
        return not any(
            part.part_kind == "thinking" or getattr(part, "id", None) or part.provider_details
            for part in parts
        )

    def stamp(self, message: Piece) -> int | None:
        holder, _ = message
        if holder.kind == "response":
            for part in holder.parts:
                if part.part_kind == "thinking" and _is_bound(part, holder):
                    return int((part.provider_details or {}).get(STAMP, 0))
        return None

    def unbound(self, message: Piece) -> Piece:
        reply, _ = message
        assert reply.kind == "response"
        return replace(reply, parts=[p for p in reply.parts if not _is_bound(p, reply)]), None


def _is_pinned(part: Any) -> bool:
    """By `pin()` of pydantic-ai's harness, which need not be installed."""
    if part.part_kind != "user-prompt":
        return getattr(part, "kind", None) == _PINNED_KIND
    return not isinstance(part.content, str) and any(
        isinstance(each, pai.TextContent) and _PIN_MARK in str(each.metadata)
        for each in part.content
    )


def _is_bound(part: pai.ModelResponsePart, reply: pai.ModelResponse) -> bool:
    """OpenAI's reasoning is not: its message needs it, and the service drops it if it must."""
    return part.part_kind == "thinking" and (
        part.provider_name == "anthropic" or "claude" in (reply.model_name or "")
    )


def _reply(reply: pai.ModelResponse) -> Item:
    parts, calls = [], []
    for part in reply.parts:
        if part.part_kind == "text":
            parts.append(items.text_part(part.content))
        elif part.part_kind == "tool-call":
            calls.append(items.tool_call(part.tool_call_id, part.tool_name, part.args or "{}"))
        elif part.part_kind == "builtin-tool-call":
            parts.append(items.provider_part({"tool": part.tool_name, "input": part.args}))
        elif part.part_kind == "builtin-tool-return":
            parts.append(items.provider_part(_jsonable(part.content)))
        elif part.part_kind == "compaction":
            parts.append(items.provider_part(part.content))
        elif part.part_kind != "thinking":
            parts += _parts([part.content])
    item = {"role": "assistant", "content": items.content_of(parts)}
    return item | {"tool_calls": calls} if calls else item


def _changed_reply(reply: pai.ModelResponse, text: str, calls: Sequence[Item]) -> pai.ModelResponse:
    # Some models want their plain reasoning, or a call's signature, back with each call.
    parts: list[pai.ModelResponsePart] = [
        part
        for part in reply.parts
        if part.part_kind == "thinking"
        and not (part.signature or (part.id or "").startswith("rs_"))
    ]
    if text:
        parts.append(pai.TextPart(text))
    originals = {call.tool_call_id: call for call in reply.tool_calls}
    for call, in_its_place in zip(calls, reply.tool_calls, strict=False):
        original = originals.get(call["id"], in_its_place)  # a level may have changed its id
        # pydantic-ai knows the calls of its own tools, such as a capability's load, by their type.
        if original.tool_kind and items.arguments_of(call) == original.args_as_dict():
            parts.append(replace(original, tool_call_id=call["id"], id=None))
            continue
        parts.append(
            pai.ToolCallPart(
                call["function"]["name"],
                items.arguments_of(call),
                call["id"],
                provider_name=original.provider_name,
                provider_details=original.provider_details,
            )
        )
    return replace(reply, parts=parts, provider_response_id=None, history_digest=None)


def _result(part: Any, content: str | list[Item]) -> Item:
    return {
        "role": "tool",
        "content": content,
        "name": part.tool_name,
        "tool_call_id": part.tool_call_id,
    }


def _returned(part: pai.ToolReturnPart) -> str | list[Item]:
    """The same for a tool's own objects as for the JSON that a stored history has of them."""
    if isinstance(part.content, str):
        return part.content
    if part.files:
        return _content(part.content_items(mode="jsonable", wrap_if_error=False))
    return items.as_text(_jsonable(part.content))


def _jsonable(value: object) -> object:
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=str)


def _content(content: object) -> str | list[Item]:
    if isinstance(content, str):
        return content
    return items.content_of(_parts(content if isinstance(content, Sequence) else [content]))


def _parts(contents: Iterable[object]) -> list[Item]:
    parts = []
    for content in contents:
        if isinstance(content, pai.TextContent):
            parts.append(items.text_part(content.content))
        elif isinstance(content, pai.BinaryContent):
            parts.append(items.file_part({"file_data": content.data_uri}))
        elif isinstance(content, pai.FileUrl):
            parts.append(items.file_part({"url": content.url}))
        elif isinstance(content, pai.UploadedFile):
            parts.append(items.file_part({"file_id": content.file_id}))
        elif not isinstance(content, pai.CachePoint):
            parts.append(items.text_part(items.as_text(content)))
    return parts
