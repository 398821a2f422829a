"""Where the SQLite store keeps conversation text, so that deleting it really erases it.

`secure_delete` is not enough: deleting a row makes SQLite move its neighbours between pages, and
the copies that they leave behind outlive their own deletion. So text lives in slots: rows that are
never deleted or resized, and therefore never move. A freed slot is zeroed in place, and waits for
another text that fits.

A value is cut into parts of a page or less, so that erasing a huge one can go in steps and leaves
slots that others can use. A slot's name says what it holds, and always has 20 bytes:

    log (8)             key + 2**63 (8)   part (4)      part of a row
    2**62 + head (8)    2**63 (8)         part (4)      part of the metadata of that head's number
    0xff (1)            the slot's size (19)            nothing

No slot points to another, so one that is lost or damaged harms only its own value.
"""

import struct
from collections.abc import Iterable, Iterator
from functools import cache

PART_BYTES = 4_000
METADATA_LOGS = 2**62
USED_OFFSET = 256
"""Added to the `used` column, so that SQLite always stores it in two bytes."""

_NAME = struct.Struct(">QQI")

FREE = f"""
    UPDATE log_slots SET name = unhex(printf('ff%038x', length(body))), used = {USED_OFFSET},
        body = zeroblob(length(body))"""

# Takes the smallest free slot that fits, or else a new one at the end.
FILL = f"""
    CREATE TEMP VIEW new_parts (name, size, body) AS SELECT 0, 0, 0;
    CREATE TEMP TRIGGER fill INSTEAD OF INSERT ON new_parts BEGIN
        INSERT INTO log_slots VALUES (
            (SELECT slot FROM log_slots WHERE name >= unhex(printf('ff%038x', new.size))
                ORDER BY name LIMIT 1),
            new.name,
            length(new.body) + {USED_OFFSET},
            CAST(new.body || zeroblob(new.size - length(new.body)) AS BLOB))
        ON CONFLICT (slot) DO UPDATE SET name = excluded.name, used = excluded.used,
            body = CAST(new.body || zeroblob(length(body) - length(new.body)) AS BLOB);
    END"""


def name(log: str, key: str, part: str = "0") -> str:
    """SQL for a slot's name, from SQL for its fields."""
    # SQLite has no unsigned numbers. This adds 2**63 modulo 2**64.
    offset_key = f"iif({key} < 0, {key} & ~(1 << 63), {key} | (1 << 63))"
    return f"unhex(printf('%016x%016x%08x', {log}, {offset_key}, {part}))"


def within(log: str, start: str, stop: str) -> str:
    """SQL that is true of the slots in a half-open range of keys."""
    return f"name >= {name(log, start)} AND name < {name(log, stop)}"


def of_metadata(head: str) -> str:
    """SQL that is true of the slots that hold the metadata of the head with this number."""
    return within(f"{METADATA_LOGS} + {head}", "0", "1")


def keys_of(names: bytes) -> Iterator[int | None]:
    """The key in each of a run of names, or None for metadata."""
    for log, key, _ in _NAME.iter_unpack(names):
        yield key - 2**63 if log < METADATA_LOGS else None


def parts_of(length: int) -> Iterable[tuple[int, int, int, int]]:
    """The number, offset, length and slot size of each part of a value. An empty one has one."""
    if length <= PART_BYTES:
        return ((0, 0, length, _slot_size(length)),)
    whole, rest = divmod(length, PART_BYTES)
    parts = [(part, part * PART_BYTES, PART_BYTES, PART_BYTES) for part in range(whole)]
    return [*parts, (whole, length - rest, rest, _slot_size(rest))] if rest else parts


@cache
def _slot_size(used: int) -> int:
    step = 1 << max(5, used.bit_length() - 4)  # eight sizes to each doubling
    return min(PART_BYTES, -(-(used or 1) // step) * step)


def holding(log: int, key: int, value: bytes) -> Iterator[tuple[bytes, int, bytes]]:
    """The name, `used` and body of each new slot for a row."""
    for part, offset, used, size in parts_of(len(value)):
        body = value[offset : offset + used].ljust(size, b"\0")
        yield _NAME.pack(log, key + 2**63, part), used + USED_OFFSET, body
