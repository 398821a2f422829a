"""Records as the bytes that a store keeps: a CRC-32, then MessagePack."""

from typing import Any, TypeVar
from zlib import crc32

import msgspec

from coordinator.core.records import CHECKPOINT_KEYS, PIN_KEYS, Checkpoint, Head, Pin
from coordinator.core.state import Row
from coordinator.errors import SessionDamaged
from coordinator.items.entry import Entry

T = TypeVar("T")


class StoredHead(msgspec.Struct, array_like=True, gc=False):
    head: Head
    writers: dict[int, int]
    """The last version that each recent host wrote: how it learns whether a commit landed."""


_encode = msgspec.msgpack.Encoder().encode
_HEAD = msgspec.msgpack.Decoder(StoredHead)
_ENTRY = msgspec.msgpack.Decoder(Entry)
_CHECKPOINT = msgspec.msgpack.Decoder(Checkpoint)
_PIN = msgspec.msgpack.Decoder(Pin)


def encode_head(head: Head, writers: dict[int, int]) -> bytes:
    return _sealed((head, writers))


def decode_head(session_id: str, value: bytes) -> StoredHead:
    return _opened(session_id, value, _HEAD)


def encode_row(row: Row) -> bytes:
    if not isinstance(row, Entry):
        return _sealed(row)
    return _sealed(
        (
            row.id, row.body, row.kind, row.tokens, row.apis, row.opens, row.closes,
            row.name, row.caller, row.traits, row.prefix, row.time, row.key,
        )
    )  # fmt: skip


def decode_row(session_id: str, key: int, value: bytes) -> Row:
    decoder: msgspec.msgpack.Decoder[Any] = (
        _ENTRY if key < CHECKPOINT_KEYS else _CHECKPOINT if key < PIN_KEYS else _PIN
    )
    row: Row = _opened(session_id, value, decoder)
    if row.key != key:
        raise SessionDamaged(session_id)
    return row


def _sealed(record: object) -> bytes:
    packed = _encode(record)
    return crc32(packed).to_bytes(4) + packed


def _opened(session_id: str, value: bytes, decoder: "msgspec.msgpack.Decoder[T]") -> T:
    packed = memoryview(value)[4:]
    if not packed or crc32(packed).to_bytes(4) != value[:4]:
        raise SessionDamaged(session_id)
    return decoder.decode(packed)
