"""The JSON inside an entry, apart from what it means on any API."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from coordinator.items.entry import Entry

Item = dict[str, Any]

BYTES_PER_TOKEN = 4

decode_item = msgspec.json.Decoder(Item).decode
_decode_body: Callable[[bytes], Item] = msgspec.json.Decoder().decode
"""A body is always an object, and checking that again would take a tenth longer."""
encode_json = msgspec.json.Encoder().encode


def item_of(entry: Entry) -> Item:
    return _decode_body(entry.body)


def items_of(entries: Iterable[Entry]) -> list[Item]:
    return [_decode_body(entry.body) for entry in entries]
