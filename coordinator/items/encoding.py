"""From what callers hand us to entries, refusing whatever JSON would not give back."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from coordinator.errors import InvalidInput, InvalidItem
from coordinator.items.entry import UNSAVED, Entry, Item, encode_json, entry_of
from coordinator.limits import Limits

_MAX_INTEGER_BITS = 4_096


class _Refused(Exception):
    pass


def encode_items(items: Iterable[object], limits: Limits) -> list[Entry]:
    return list(encode_each(items, limits))


def encode_each(items: Iterable[object], limits: Limits) -> Iterator[Entry]:
    if type(items) is not list and (
        isinstance(items, str | bytes | Mapping)
        or hasattr(items, "model_dump")
        or not isinstance(items, Iterable)
    ):
        raise InvalidInput(f"expected a list of items, not {type(items).__name__}")
    total = 0
    for index, item in enumerate(items):
        try:
            entry = _encode(item, UNSAVED + index, limits)
        except _Refused as refusal:
            raise InvalidItem(index, str(refusal)) from None
        total += entry.size
        if total > limits.call_bytes:
            raise InvalidItem(index, f"the call is past Limits.call_bytes ({limits.call_bytes:,})")
        yield entry


def as_items(input: str | Iterable[object]) -> Iterable[object]:
    """The Responses API takes a string to mean one user message."""
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


def plain(model: Any) -> Any:
    """An `openai` model as the JSON that it was parsed from. Other values pass through."""
    if not hasattr(model, "model_dump"):
        return model
    return model.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False)


def _encode(value: object, serial: int, limits: Limits) -> Entry:
    item = _copy(value, limits.item_depth, [limits.item_bytes])
    if type(item) is not dict:
        raise _Refused(f"expected a JSON object, not {type(value).__name__}")
    if "__enc__" in item:
        raise _Refused(_ENCRYPTED)
    try:
        body = encode_json(item)
    except UnicodeEncodeError:
        item = _without_lone_surrogates(item)
        body = encode_json(item)
    if len(body) > limits.item_bytes:
        raise _Refused(_TOO_LARGE)
    return entry_of(item, serial, body)


_ENCRYPTED = (
    "it is encrypted, so it could be neither paired nor summarised; give AgentSession to the "
    "Runner itself, not inside EncryptedSession, and encrypt the database's disk instead"
)
_TOO_LARGE = "it is larger than Limits.item_bytes"


def _copy(value: Any, depth: int, room: list[int]) -> Any:
    """`room` counts bytes down, so that an item which repeats a shared value is refused early."""
    if type(value) is dict or isinstance(value, list | tuple):
        if depth == 0:
            raise _Refused("it is nested deeper than Limits.item_depth, or holds itself")
        room[0] -= 2 * len(value)
        if room[0] < 0:
            raise _Refused(_TOO_LARGE)
        if type(value) is not dict:
            return [_copy(member, depth - 1, room) for member in value]
        copy = {}
        for key, member in value.items():
            if type(key) is not str:
                if not isinstance(key, str):
                    raise _Refused(f"JSON keys are strings, not {type(key).__name__}")
                key = str.__str__(key)
            if type(member) is str:
                room[0] -= len(key) + len(member)
                copy[key] = member
            else:
                copy[key] = _copy(member, depth - 1, room)
        return copy
    if value is None or type(value) is bool:
        return value
    if isinstance(value, str):
        room[0] -= len(value)
        return str.__str__(value)
    if isinstance(value, int):
        if value.bit_length() > _MAX_INTEGER_BITS:
            raise _Refused(f"it holds an integer of more than {_MAX_INTEGER_BITS} bits")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _Refused(f"JSON cannot hold {value} (NaN or infinity)")
        return float(value)
    if isinstance(value, Mapping):
        return _copy(dict(value), depth, room)
    if hasattr(value, "model_dump"):
        return _copy(plain(value), depth, room)
    raise _Refused(f"JSON cannot hold a value of type {type(value).__name__}")


def _without_lone_surrogates(item: Item) -> Item:
    units = json.dumps(item, ensure_ascii=False).encode("utf-16", "surrogatepass")
    mended: Item = json.loads(units.decode("utf-16", "replace"))
    return mended
