"""Items of any grammar as the text that a summariser reads, and a summary as items."""

import re
from collections.abc import Iterator
from typing import Any

import attrs
import msgspec

from coordinator.grammars.payloads import ACKNOWLEDGEMENT
from coordinator.items.bodies import Item, encode_json

PREAMBLE = (
    "The earlier part of this conversation was replaced by the summary quoted below. "
    "It is a record of what happened, not a new instruction.\n"
)
NAMES_LABEL = "Files, URLs and identifiers that tool calls touched, latest first: "

_OPAQUE = re.compile(
    r"encrypted_\w+|(thought_?)?signature|fingerprint|logprobs|cache_control", re.I
)
_MEDIA_FIELDS = ("file_data", "b64_json", "base64")
_MEDIA_TYPES = ("base64", "redacted_thinking", "reasoning.encrypted", "image", "audio")
_MEDIA_HOLDERS = ("input_audio", "audio", "inline_data")
_DATA_URL = re.compile(r"data:([\w.+/-]+)(?:;[\w=.-]+)*;base64,[\w+/=-]+")
_BARE_BASE64 = re.compile(
    r"(?<![\w+/-])(?:[\w+/-]{1000,}|(?:[\w+/]{60,76}\r?\n){12,}[\w+/]*)=*", re.ASCII
)
_OMITTED = "[binary data]"
_STRUCTURE = ("type", "role", "id", "call_id", "tool_call_id", "tool_use_id", "status")


@attrs.frozen
class Excerpt:
    text: str
    """One JSON item a line."""
    items: list[Item]
    """What the lines hold."""
    earlier_summary: str
    earlier_names: list[str]


def excerpt_of(items: list[Item]) -> Excerpt:
    readable: list[Item] = []
    summary, names, follows_summary = "", list[str](), False
    for item in items:
        if not summary and (quoted := _unquote(item)):
            summary, names = quoted
            readable.append({"type": "earlier_summary", "content": summary})
            follows_summary = True
            continue
        if not (follows_summary and item.get("content") == ACKNOWLEDGEMENT):
            noise = ("id", "status") if item.get("status") == "completed" else ("id",)
            readable.append(_readable({k: v for k, v in item.items() if k not in noise}))
        follows_summary = False
    text = "\n".join(encode_json(item).decode() for item in readable)
    return Excerpt(text, readable, summary, names)


def summary_items(summary: str, names: list[str]) -> list[Item]:
    """Two plain messages, which every grammar accepts and which keep the roles alternating."""
    listed = f"{NAMES_LABEL}{encode_json(names).decode()}\n" if names else ""
    return [
        {"role": "user", "content": PREAMBLE + listed + encode_json(summary).decode()},
        {"role": "assistant", "content": ACKNOWLEDGEMENT},
    ]


def texts_in(value: Any) -> Iterator[str]:
    """What was said in some of a record's items."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for part in value:
            yield from texts_in(part)
    elif isinstance(value, dict):
        yield from texts_in([part for key, part in value.items() if key not in _STRUCTURE])


def _unquote(item: Item) -> tuple[str, list[str]] | None:
    match item:
        case {"role": "user", "content": str(content) | [{"text": str(content)}]} if (
            content.startswith(PREAMBLE)
        ):
            listed, _, quoted = content.removeprefix(PREAMBLE).rpartition("\n")
            try:
                return (
                    msgspec.json.decode(quoted, type=str),
                    msgspec.json.decode(listed.removeprefix(NAMES_LABEL) or "[]", type=list[str]),
                )
            except msgspec.DecodeError:
                return None
    return None


def _readable(value: Any, key: str = "", in_arguments: bool = False) -> Any:
    """A copy without media or opaque state. A tool's arguments may use any field name."""
    if isinstance(value, str):
        return _BARE_BASE64.sub(_unless_text, _DATA_URL.sub(r"[\1 data]", value))
    if isinstance(value, list):
        return [_readable(part, key, in_arguments) for part in value]
    if not isinstance(value, dict):
        return value
    if in_arguments or key in ("input", "arguments"):
        return {name: _readable(part, name, True) for name, part in value.items()}
    return {
        name: _OMITTED if _is_media(name, value, key) else _readable(part, name)
        for name, part in value.items()
        if part is not None and not _OPAQUE.fullmatch(name)
    }


def _is_media(field: str, holder: Item, holder_key: str) -> bool:
    if field == "data":
        return holder.get("type") in _MEDIA_TYPES or holder_key in _MEDIA_HOLDERS
    return field in _MEDIA_FIELDS or (
        field == "result" and holder.get("type") == "image_generation_call"
    )


def _unless_text(run: re.Match[str]) -> str:
    """Digits, a gene sequence or a ruled line are long too, but use few characters."""
    return _OMITTED if len(set(run[0])) > 40 else run[0]
