"""The JSON inside an entry, apart from what it means on any API."""

from collections.abc import Iterable
from typing import Any

import msgspec

from coordinator.items.entry import Entry

Item = dict[str, Any]

BYTES_PER_TOKEN = 4

decode_item = msgspec.json.Decoder(Item).decode
encode_json = msgspec.json.Encoder().encode


def item_of(entry: Entry) -> Item:
    return decode_item(entry.body)


def items_of(entries: Iterable[Entry]) -> list[Item]:
    return [decode_item(entry.body) for entry in entries]
