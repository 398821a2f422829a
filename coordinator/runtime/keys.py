"""A caller's key as a head holds it, which is without any text."""

from collections.abc import Sequence
from functools import partial
from hashlib import blake2b

import msgspec

from coordinator.core.log import NAME_BYTES
from coordinator.errors import InvalidInput
from coordinator.items.bodies import item_of
from coordinator.items.entry import Entry
from coordinator.runtime.environment import Runtime


async def hash_key(key: str, entries: Sequence[Entry], runtime: Runtime) -> bytes:
    """The hash of the key, then the hash of the items that came with it."""
    if not isinstance(key, str) or not key:
        raise InvalidInput("a key must be a string that is not empty")
    name = blake2b(key.encode(errors="surrogatepass"), digest_size=NAME_BYTES)
    return name.digest() + await runtime.compute(entries, partial(_hash_items, entries))


def _hash_items(entries: Sequence[Entry]) -> bytes:
    contents = blake2b(digest_size=NAME_BYTES)
    for entry in entries:
        contents.update(msgspec.json.encode(item_of(entry), order="sorted"))
    return contents.digest()
