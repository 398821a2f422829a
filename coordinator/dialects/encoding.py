"""From what callers hand us to entries, refusing whatever JSON would not give back."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from coordinator.dialects.envelopes import entry_of
from coordinator.errors import InvalidInput, InvalidItem
from coordinator.items.bodies import Item, encode_json
from coordinator.items.entry import UNSAVED, Entry, Kind
from coordinator.limits import Limits

_MAX_INTEGER_BITS = 4_096
_NUMBERS = (bool, int, float)


class _Refused(Exception):
    pass


def encode_items(items: Iterable[object], limits: Limits) -> list[Entry]:
    return list(encode_each(items, limits))


def check_list(items: object) -> None:
    if type(items) is not list and (
        isinstance(items, str | bytes | Mapping)
        or hasattr(items, "model_dump")
        or not isinstance(items, Iterable)
    ):
        raise InvalidInput(f"expected a list of items, not {type(items).__name__}")


def encode_each(items: Iterable[object], limits: Limits, first: int = 0) -> Iterator[Entry]:
    """The entries are numbered from `UNSAVED + first`."""
    check_list(items)
    total = 0
    for index, item in enumerate(items, first):
        entry = encode_item(item, index, limits)
        total += len(entry.body)
        check_call(index, index - first + 1, total, limits)
        yield entry


def check_call(index: int, count: int, size: int, limits: Limits) -> None:
    """Refuse the item at `index` if it has brought its call to too many items or bytes."""
    if size > limits.call_bytes:
        raise InvalidItem(index, f"the call is past Limits.call_bytes ({limits.call_bytes:,})")
    if count > limits.call_items:
        raise InvalidItem(index, f"the call is past Limits.call_items ({limits.call_items:,})")


def as_items(input: str | Iterable[object]) -> Iterable[object]:
    """A string means one user message."""
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


def plain(model: Any) -> Any:
    """A client's model as the JSON that it was parsed from. Other values pass through."""
    if not hasattr(model, "model_dump"):
        return model
    return model.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False)


def encode_like(items: Iterable[object], known: Sequence[Entry], limits: Limits) -> list[Entry]:
    """Items that most likely came from `known`, whose entries then stand for them."""
    check_list(items)
    entries: list[Entry] = []
    by_body: dict[bytes, Entry] = {}
    count = size = 0
    for index, item in enumerate(items):
        try:
            body = encode_json(item)
        except (TypeError, ValueError, RecursionError):  # not plain JSON
            body = b""
        if index < len(known) and body == known[index].body:
            entries.append(known[index])
            continue
        by_body = by_body or {entry.body: entry for entry in known}
        entries.append(by_body.get(body) or encode_item(item, index, limits))
        count, size = count + 1, size + len(entries[-1].body)
        check_call(index, count, size, limits)
    return entries


def encode_item(value: object, index: int, limits: Limits) -> Entry:
    item, body = encode_object(value, index, limits)
    entry = entry_of(item, UNSAVED + index, body)
    if entry.kind is Kind.OTHER and (cause := _foreign(item, value)):
        raise InvalidItem(index, cause)
    return entry


def encode_object(value: Any, index: int, limits: Limits) -> tuple[Item, bytes]:
    item = value if _is_plain(value, limits) else _plain_copy(value, index, limits)
    try:
        body = encode_json(item)
    except UnicodeEncodeError:
        item = _without_lone_surrogates(item)
        body = encode_json(item)
    if len(body) > limits.item_bytes:
        raise InvalidItem(index, _TOO_LARGE)
    return item, body


def _plain_copy(value: object, index: int, limits: Limits) -> Item:
    room = [limits.item_bytes]
    try:
        item = _copy(value, limits.item_depth, room)
    except _Refused as refusal:
        raise InvalidItem(index, str(refusal)) from None
    if room[0] < 0:
        raise InvalidItem(index, _TOO_LARGE)
    if type(item) is not dict:
        raise InvalidItem(index, f"expected a JSON object, not {type(value).__name__}")
    return item


def _foreign(item: Item, value: object) -> str | None:
    """These would be stored, but never understood well enough to compact."""
    match item:
        case {"__enc__": _}:
            return _ENCRYPTED
        case _ if hasattr(value, "lc_id"):
            return _LANGCHAIN
        case {"lc": int(), "kwargs": _} | {"type": "human" | "ai" | "system" | "tool"} if (
            item.keys() & {"kwargs", "data", "additional_kwargs"}
        ):
            return _LANGCHAIN
        case {"kind": "request" | "response", "parts": list()}:
            return _PYDANTIC_AI
    return None


_ENCRYPTED = (
    "it is encrypted, so it could be neither paired nor summarised; give AgentSession to the "
    "Runner itself, not inside EncryptedSession, and encrypt the database's disk instead"
)
_FRAMEWORK = "it is a {} message; give your agent coordinator.{} instead"
_LANGCHAIN = _FRAMEWORK.format("LangChain", "langchain.CompactionMiddleware")
_PYDANTIC_AI = _FRAMEWORK.format("pydantic-ai", "pydantic_ai.BackgroundCompaction")
_TOO_LARGE = "it is larger than Limits.item_bytes"


def _is_plain(item: Any, limits: Limits) -> bool:
    """Most items need no copy. `_copy` converts the rest, or says what is wrong with them."""
    if type(item) is not dict:
        return False
    level: list[Any] = [item]
    room = limits.item_bytes
    for _ in range(limits.item_depth):
        deeper = []
        for container in level:
            room -= len(container)
            if type(container) is dict:
                try:
                    room -= len("".join(container))
                except TypeError:
                    return False
                container = container.values()
            for value in container:
                kind = type(value)
                if kind is str:
                    room -= len(value)
                elif kind is dict or kind is list:
                    deeper.append(value)
                elif not (value is None or (kind in _NUMBERS and -1e99 < value < 1e99)):
                    return False
            if room < 0:
                return False
        if not (level := deeper):
            return True
    return False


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
            room[0] -= len(key)
            if type(member) is str:
                room[0] -= len(member)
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
