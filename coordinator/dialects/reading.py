"""From an item to its parts. Items may have any shape, so nothing here refuses one.

Every API has messages of a role and content, which are read here. A dialect adds its types of
block, and the items that only it has.
"""

import re
from collections.abc import Container
from functools import lru_cache
from typing import Any

from coordinator.dialects.parts import Binary, Binding, Bound, Content, Other, Part, Text
from coordinator.dialects.protocol import DIALECTS, BlockReader
from coordinator.items.bodies import Item, item_of
from coordinator.items.entry import ANY_API, Entry, Kind

OUTPUT_ONLY = ("created_by", "parsed_arguments", "provider_data")

_ROLES = {
    "user": Kind.USER,
    "assistant": Kind.ASSISTANT,
    "system": Kind.INSTRUCTION,
    "developer": Kind.INSTRUCTION,
}
_PLAIN_ROLES = ("user", "assistant")
"""With a text and nothing else, such a message is no dialect's own."""
_STRUCTURE = frozenset(
    {
        *("type", "role", "status", "phase", "detail", "media_type", "format", *OUTPUT_ONLY),
        *("id", "call_id", "tool_call_id", "tool_use_id", "approval_request_id", "caller_id"),
    }
)
_REPLY_FIELDS = ("content", "model", "stop_reason", "usage")
"""A whole reply may have been stored as a message."""
_USUAL_IN_A_MESSAGE = _STRUCTURE | {"content"}
_BINDINGS = {
    "cache_control": Binding.CACHE_MARKER,
    "citations": Binding.CITATION,
    "annotations": Binding.CITATION,
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking_blocks"), Binding.THINKING),
}
_WORDLESS = ("cache_control", "logprobs")
_USUAL_NAMES_OF_TEXT = frozenset({"text", "name", "description", "title", "url", "query"})
_ENCRYPTED = re.compile(r"encrypted_\w+|(thought_?)?signature|fingerprint", re.IGNORECASE)
_ENCRYPTED_TYPES = ("redacted_thinking", "reasoning.encrypted")
_BASE64_FIELDS = ("file_data", "b64_json", "base64")
_HOLD_MEDIA = ("base64", "image", "audio", "input_audio", "inline_data")
"""The types and names of objects whose `data` is media."""
_DATA_URL = re.compile(r"data:[\w.+/-]{1,100};base64,")
_BASE64 = re.compile(r"[\w+/=-]{1000}", re.ASCII)


def content_of(entry: Entry) -> Content:
    """A fresh copy, which the caller may change."""
    return read(item_of(entry))


def read(item: Item) -> Content:
    if len(item) == 2 and type(item.get("content")) is str and item.get("role") in _PLAIN_ROLES:
        text = Text(item["content"], slot=(item, "content"))
        return Content(item, _ROLES[item["role"]], [text], ANY_API, item["role"])
    for dialect in DIALECTS:
        if (content := dialect.read_item(item)) is not None:
            return content
    return read_message(item)


def read_message(item: Item, known: tuple[str, ...] = ()) -> Content:
    """`known` are the fields that the caller reads for itself."""
    role = item.get("role")
    if type(role) is not str:
        return Content(item, Kind.OTHER, [other(item)], label=str(item.get("type") or "item"))
    parts, apis = read_blocks(item, "content")
    if not (parts and _USUAL_IN_A_MESSAGE.issuperset(item)):
        parts += other_fields(item, _REPLY_FIELDS + known)
    return Content(item, _ROLES.get(role, Kind.OTHER), parts, apis or ANY_API, role)


def read_blocks(holder: Item, field: str) -> tuple[list[Part], int]:
    """The parts in a field, and the APIs that have blocks of all those types."""
    blocks = holder.get(field)
    if type(blocks) is str:
        return [Text(blocks, slot=(holder, field))], ANY_API
    if type(blocks) is not list:
        return ([other(blocks, is_block=False)] if type(blocks) is dict else []), ANY_API
    parts: list[Part] = []
    apis = ANY_API
    for index, block in enumerate(blocks):
        if type(block) is dict:
            reader, knowing = _reader_of(str(block.get("type")), len(DIALECTS))
            parts.append(reader(block))
            apis &= knowing
        else:
            parts += strings_in(blocks, index)
    return parts, apis


@lru_cache(maxsize=256)
def _reader_of(type: str, dialects: int) -> tuple[BlockReader, int]:
    """`dialects` is their number, so that a new one is noticed."""
    found = [(reader, d.bit) for d in DIALECTS if (reader := d.block_reader(type))]
    return (found[-1][0], sum(bit for _, bit in found)) if found else (other, ANY_API)


def text_block(block: Item, field: str = "text") -> Part:
    if type(text := block.get(field)) is not str:
        return other(block)
    extras = other_fields(block, (field,)) if len(block) > 2 else ()
    return Text(text, block=block, slot=(block, field), parts=extras)


def string_at(holder: Item, field: str) -> str | None:
    return value if type(value := holder.get(field)) is str else None


def object_at(holder: Item, field: str) -> Item:
    return value if type(value := holder.get(field)) is dict else {}


def bound_block(kind: Binding, block: Item) -> Bound:
    return Bound(kind, block=block, parts=inside(block))


def other(value: Item, is_block: bool = True) -> Other:
    return Other(
        str(value.get("type")), value, block=value if is_block else None, parts=inside(value)
    )


def other_fields(holder: Item, known: Container[object]) -> list[Part]:
    parts: list[Part] = []
    for field, value in holder.items():
        if field not in _STRUCTURE and value and field not in known:
            inner = () if field in _WORDLESS else strings_in(holder, field)
            kind = _BINDINGS.get(field, Binding.FIELD)
            parts.append(Bound(kind, slot=(holder, field), parts=inner))
    return parts


def inside(holder: Item, name: str = "") -> list[Part]:
    """The strings in JSON of any shape, less those that are only structure."""
    parts: list[Part] = []
    _add_inside(parts, holder, name)
    return parts


def strings_in(holder: Any, key: str | int, name: str = "", any_names: bool = False) -> list[Part]:
    """Those at `holder[key]`. `name` is the holder's own field.

    With `any_names` no field is taken for structure, as in a tool's arguments.
    """
    parts: list[Part] = []
    _add_strings(parts, holder, key, name, any_names)
    return parts


def _add_inside(parts: list[Part], holder: Item, name: str) -> None:
    for field, value in holder.items():
        if not value or field in _STRUCTURE:
            continue
        if field in _WORDLESS:
            parts += other_fields(holder, holder.keys() - {field})
        elif type(value) is str:
            parts.append(_string(holder, field, value, name, False))
        else:
            _add_strings(parts, holder, field, name, False)


def _add_strings(
    parts: list[Part], holder: Any, key: str | int, name: str, any_names: bool
) -> None:
    kind = type(value := holder[key])
    if kind is str:
        parts.append(_string(holder, key, value, name, any_names))
    elif kind is dict and not any_names and key != "input":
        _add_inside(parts, value, str(key))
    elif kind is dict or kind is list:
        for inner in value if kind is dict else range(len(value)):
            _add_strings(parts, value, inner, "", any_names or key == "input")


def _string(holder: Any, key: str | int, value: str, name: str, any_names: bool) -> Part:
    slot = (holder, key)
    if key not in _USUAL_NAMES_OF_TEXT and type(key) is str and not any_names:
        is_data = key == "data"
        if _ENCRYPTED.fullmatch(key) or (is_data and holder.get("type") in _ENCRYPTED_TYPES):
            return Binary(value, encrypted=True, slot=slot)
        if key in _BASE64_FIELDS or (is_data and (holder.get("type") or name) in _HOLD_MEDIA):
            return Binary(value, slot=slot)
    if _DATA_URL.match(value) or (key in ("data", "result") and _BASE64.match(value)):
        return Binary(value, slot=slot)
    return Text(value, slot=slot)
