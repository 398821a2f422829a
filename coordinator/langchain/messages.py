"""LangChain's messages as Chat Completions items, and back."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import attrs
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from coordinator.frameworks import items
from coordinator.frameworks.history import STAMP, Converter
from coordinator.items.bodies import Item

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_TEXT = ("text", "input_text", "output_text")
_THINKING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_CALLS = ("tool_use", "computer_call")
"""Blocks that need a result, even if `tool_calls` does not list them."""
_LISTED_CALLS = ("tool_call", "invalid_tool_call", "function_call", "custom_tool_call")
_MEDIA = (
    *("image", "image_url", "audio", "video", "file", "document", "media", "text-plain"),
    *("input_image", "input_audio", "input_file"),
)
_BOUND_FIELDS = ("cache_control", "citations", "annotations", "phase", "extras")
_COPIES = (
    "tool_calls",
    "function_call",
    "reasoning",
    "tool_outputs",
    "__openai_function_call_ids__",
)
"""Keys of `additional_kwargs` that repeat a reply's content, or hold the ids of its items."""


@attrs.frozen
class LangChain(Converter[BaseMessage]):
    asides_open_the_window = True  # some models take system messages nowhere else

    chains: bool = False
    """The model continues from its latest stored response, instead of sending the messages."""

    def item(self, message: BaseMessage) -> Item | None:
        content, kind = message.content, message.type
        role = message.role if kind == "chat" and isinstance(message, ChatMessage) else kind
        if role in ("system", "developer"):
            return None
        item: Item = {
            "role": _ROLES.get(role, role),
            "content": content if isinstance(content, str) else _content(content),
        }
        if message.name:
            item["name"] = message.name
        if role == "human":
            return item
        if isinstance(message, AIMessage):
            if calls := _calls(message):
                item["tool_calls"] = calls
        elif isinstance(message, ToolMessage):
            item |= {"role": "tool", "tool_call_id": message.tool_call_id}
            if message.status == "error":
                item["status"] = "error"
        return item

    def instruction(self, aside: BaseMessage) -> str:
        return aside.text

    def subject(self, aside: BaseMessage) -> Hashable:
        return items.as_text(aside.content)

    def wording(self, aside: BaseMessage) -> object:
        return aside.content

    def new(self, item: Item) -> BaseMessage:
        if item["role"] == "tool":
            return ToolMessage(items.text_of(item), tool_call_id=item["tool_call_id"])
        make = {"assistant": AIMessage, "system": SystemMessage}.get(item["role"], HumanMessage)
        message: BaseMessage = make(items.text_of(item))
        return message

    def changed(self, message: BaseMessage, item: Item) -> BaseMessage:
        if not isinstance(message, AIMessage):
            content: Any = items.text_of(item)
            if items.has_media(item) and not isinstance(message.content, str):
                media = [b for b in map(_native, message.content) if b.get("type") in _MEDIA]
                content = [*[items.text_part(content)] * bool(content), *map(_unmarked, media)]
            ids = {"tool_call_id": item["tool_call_id"]} if "tool_call_id" in item else {}
            return message.model_copy(update={"content": content, **ids})
        return AIMessage(
            items.text_of(item),
            name=message.name,
            tool_calls=[
                {"id": c["id"], "name": c["function"]["name"] or "", "args": items.arguments_of(c)}
                for c in item.get("tool_calls", ())
            ],
            additional_kwargs={
                key: value for key, value in message.additional_kwargs.items() if key not in _COPIES
            },
        )

    def is_portable(self, message: BaseMessage) -> bool:
        blocks = () if isinstance(message.content, str) else map(_native, message.content)
        return not message.additional_kwargs.keys() & {"reasoning", "tool_outputs"} and not any(
            block.get("type") in _THINKING or any(map(block.get, _BOUND_FIELDS)) for block in blocks
        )

    def stamp(self, message: BaseMessage) -> int | None:
        content = message.content
        if (self.chains and "id" in message.response_metadata) or (
            not isinstance(content, str) and any(map(_is_bound, content))
        ):
            return int(message.response_metadata.get(STAMP, 0))
        return None

    def unbound(self, message: BaseMessage) -> BaseMessage:
        content = message.content
        if not isinstance(content, str):
            content = [block for block in content if not _is_bound(block)]
        metadata = {key: value for key, value in message.response_metadata.items() if key != "id"}
        return message.model_copy(update={"content": content, "response_metadata": metadata})


def with_results_apart(messages: Iterable[BaseMessage]) -> Iterator[BaseMessage]:
    """A history that came from Anthropic's own client has tool results inside human messages."""
    for message in messages:
        content = message.content
        if isinstance(content, str) or message.type != "human":
            yield message
            continue
        rest = []
        for block in content:
            if isinstance(block, dict) and block.get("type") == "tool_result":
                yield ToolMessage(
                    block.get("content") or "",
                    tool_call_id=block.get("tool_use_id"),
                    status="error" if block.get("is_error") else "success",
                )
            else:
                rest.append(block)
        if len(rest) == len(content):
            yield message
        elif rest:
            yield message.model_copy(update={"content": rest})


def _native(block: str | Item) -> Item:
    if isinstance(block, str):
        return items.text_part(block)
    return block["value"] if block.get("type") == "non_standard" else block


def _unmarked(block: Item) -> Item:
    return {field: value for field, value in block.items() if field not in _BOUND_FIELDS}


def _is_bound(block: str | Item) -> bool:
    """OpenAI's reasoning is not: its message needs it, and the service drops it if it must."""
    native = _native(block)
    if native.get("type") == "reasoning":
        return "signature" in (native.get("extras") or ())
    return native.get("type") in _THINKING


def _content(blocks: list[str | dict[str, Any]]) -> str | list[Item]:
    parts = []
    for block in map(_native, blocks):
        kind = block.get("type")
        if kind in _TEXT:
            parts.append(items.text_part(block.get("text") or ""))
        elif kind in _MEDIA:
            # Base64 is known for media, and not counted as text, under the name `data`.
            named = {"data" if key == "base64" else key: value for key, value in block.items()}
            parts.append(items.file_part(named))
        elif kind not in (*_THINKING, *_CALLS, *_LISTED_CALLS):
            parts.append(items.provider_part(block))
    return items.content_of(parts)


def _calls(message: AIMessage) -> list[Item]:
    calls = [
        items.tool_call(call.get("id"), call.get("name"), call.get("args"))
        for call in (*message.tool_calls, *message.invalid_tool_calls)
    ]
    if not isinstance(message.content, str):
        for block in map(_native, message.content):
            call_id = block.get("call_id") or block.get("id")
            if block.get("type") in _CALLS and all(call["id"] != call_id for call in calls):
                arguments = block.get("input", block.get("action"))
                calls.append(items.tool_call(call_id, block.get("name", "computer"), arguments))
    return calls
