"""The JSON inside an entry: reading it, comparing it, and telling its text from its media."""

import re
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import repeat
from typing import Any

import msgspec

from coordinator.items.bodies import BYTES_PER_TOKEN, Item, item_of
from coordinator.items.entry import THINKS, Entry

MEDIA_TOKENS = 1_000
"""An inline image or file costs the model far less than its base64 suggests."""
SEALED_SHARE = 1 / 4
"""Encrypted content costs between a fifteenth and two fifths of what text of its size would."""

ACKNOWLEDGEMENT = "Understood."
"""The assistant's answer to a summary or a notice of ours, which keeps the roles alternating."""

OUTPUT_ONLY = ("created_by", "parsed_arguments", "provider_data")
THINKING_BLOCKS = ("thinking", "redacted_thinking")
SEALED_FIELDS = frozenset({"encrypted_content", "signature", "encrypted_index"})
NOT_TEXT = SEALED_FIELDS | {
    *("type", "role", "status", "phase", "fingerprint", "detail", "media_type", "logprobs"),
    *("id", "call_id", "tool_call_id", "tool_use_id", "approval_request_id", "caller_id"),
    *("cache_control", "extra_content", *OUTPUT_ONLY),
}

_MEDIA_BYTES = MEDIA_TOKENS * BYTES_PER_TOKEN
_BARE_MEDIA_FIELDS = ("result", "data", "file_data")
_DATA_URL = re.compile(r"data:[\w.+/-]{1,100};base64,")
_BASE64 = re.compile(r"[\w+/=-]{1000}", re.ASCII)

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def is_media(field: str, value: str) -> bool:
    return bool(_DATA_URL.match(value) or (field in _BARE_MEDIA_FIELDS and _BASE64.match(value)))


def estimate_tokens(item: Item, body: bytes) -> int:
    size = len(body)
    return (size - _free_bytes(item.items()) if size > 1_000 else size) // BYTES_PER_TOKEN + 1


def _free_bytes(fields: Iterable[tuple[str, Any]]) -> int:
    """Those of encrypted content and media that cost no tokens."""
    free = 0
    for field, value in fields:
        if type(value) is str:
            if field in SEALED_FIELDS:
                free += int(len(value) * (1 - SEALED_SHARE))
            elif len(value) > _MEDIA_BYTES and is_media(field, value):
                free += len(value) - _MEDIA_BYTES
        elif type(value) is dict:
            free += _free_bytes(value.items())
        elif value and type(value) is list:
            free += _free_bytes(zip(repeat(field), value))
    return free


def texts_in(item: Item) -> list[str]:
    """Every string that says something, in order: no ids, media or encrypted content."""
    strings = _strings("", item, skip=NOT_TEXT)
    return [value for field, value in strings if value and not is_media(field, value)]


def _strings(field: str, value: Any, skip: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, list):
        for member in value:
            yield from _strings(field, member, skip)
    elif isinstance(value, dict):
        for key, member in value.items():
            if key not in skip:
                # A tool's arguments may have any names.
                yield from _strings(key, member, () if key == "input" else skip)


def fingerprint(entry: Entry) -> bytes:
    """What an item says, apart from ids, status, thinking, caching and the form of its text."""
    if entry.fingerprint is None:
        said = _said(item_of(entry))
        if said.get("type") == "message":
            del said["type"]
        if isinstance(parts := said.get("content"), list):
            thinking = THINKING_BLOCKS if entry.traits & THINKS else ()
            parts = [_said(p) if isinstance(p, dict) else {"": p} for p in parts]
            said["content"] = [part for part in parts if part.get("type") not in thinking]
        match said.get("content"):
            case [{"type": "input_text" | "output_text" | "text", "text": text}]:
                said["content"] = text
        entry.fingerprint = blake2b(_encode_sorted(said), digest_size=16).digest()
    return entry.fingerprint


def _said(item: Item) -> Item:
    return {
        key: value
        for key, value in item.items()
        if value not in (None, [])
        and key not in ("id", "status", "cache_control", *OUTPUT_ONLY)
        and not key.startswith("_agents_")
    }
