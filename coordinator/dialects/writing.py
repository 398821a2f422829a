"""What the dialects share in writing parts as items."""

import re
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

import msgspec

from coordinator.dialects.parts import Media, Part, Text, ToolCall
from coordinator.items.bodies import Item, decode_item

ACKNOWLEDGEMENT = "Understood."
"""The assistant's answer to a summary or a notice of ours, which keeps the roles alternating."""

NO_REPLY = "[No reply was given.]"
"""Stands for the assistant's part of a turn that failed."""
UNKNOWN_OUTCOME = "[No result was recorded. The call may have run or not: its outcome is unknown.]"

_DEEPEST_ARGUMENTS = 100
"""JSON inside a string has passed no limit on depth, and items are read by recursion."""
_TAKEN_EVERYWHERE = re.compile(r"[A-Za-z0-9_-]{1,36}")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


def portable_id(call_id: str) -> str:
    """A call and its result get the same one, though they are written apart."""
    if _TAKEN_EVERYWHERE.fullmatch(call_id):
        return call_id
    return f"call_{blake2b(call_id.encode(), digest_size=12).hexdigest()}"


def portable_name(call: ToolCall) -> str:
    return _NOT_IN_A_NAME.sub("_", call.name)[:64] or "tool"


def whole_arguments(text: str) -> Item | None:
    """A call's arguments, or None if they are not a whole JSON object."""
    try:
        return decode_item(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def arguments_object(arguments: Any) -> Item:
    """An object, whatever the model wrote."""
    if isinstance(arguments, str):
        parsed = whole_arguments(arguments or "{}")
        if parsed is not None and not _is_too_deep(parsed):
            return parsed
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _is_too_deep(arguments: Item) -> bool:
    level: list[Any] = [arguments]
    for _ in range(_DEEPEST_ARGUMENTS):
        members = (m for outer in level for m in (outer.values() if type(outer) is dict else outer))
        if not (level := [member for member in members if type(member) in (dict, list)]):
            return False
    return True


def media_notice(media: Media, why: str) -> str:
    return f"[{media.kind} omitted, {why}]"


def write_blocks(
    parts: Sequence[Part],
    text_block: Callable[[str], Item],
    media_block: Callable[[Media, str], Item | None],
) -> list[Item]:
    """The texts and media. `media_block` is given the URL, and gives None if it has no form."""
    blocks = []
    for part in parts:
        if isinstance(part, Text):
            blocks.append(text_block(part.text))
        elif isinstance(part, Media):
            block = (url := part.url) and media_block(part, url)
            blocks.append(block or text_block(media_notice(part, "as it cannot be sent here")))
    return blocks


def simplest(blocks: list[Item]) -> str | list[Item]:
    """One string, if they are all text."""
    if all("text" in block for block in blocks):
        return "\n\n".join(block["text"] for block in blocks)
    return blocks


def split_data_url(url: str) -> tuple[str, str] | None:
    """Its media type and its base64. None for a link."""
    head, found, data = url.partition(";base64,")
    return (head.removeprefix("data:"), data) if found and url.startswith("data:") else None
