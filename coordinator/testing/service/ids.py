"""Ids that say where they came from.

A reasoning id records whether its response was stored and a digest of the history before it.
The items that it led to repeat that id inside their own. So any process can judge a replayed
window, and the service need not remember what it issued.
"""

import hashlib
import re
import zlib
from collections import OrderedDict
from typing import Generic, TypeVar

from .items import kind_of, text_of
from .wire import Json

_REASONING_ID = re.compile(r"rs_sim(?P<storage>[su])[0-9a-f]{20}(?P<prefix>[0-9a-f]{8})")
_FOLLOWER_ID = re.compile(r"[a-z]+_(sim[su][0-9a-f]{28})_\d+")

V = TypeVar("V")


class Recent(Generic[V]):
    """A map that forgets its oldest entries."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[str, V] = OrderedDict()

    def put(self, key: str, value: V) -> None:
        self._entries[key] = value
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)

    def get(self, key: str) -> V | None:
        return self._entries.get(key)

    def clear(self) -> None:
        self._entries.clear()


class Ids:
    def __init__(self, seed: int = 0, history: int = 0) -> None:
        self._tag = hashlib.blake2b(repr(seed).encode(), digest_size=6).hexdigest()
        self._issued = 0
        # Ids chosen by a script say nothing, so the same facts are kept for them here.
        self._scripted_leaders: Recent[str] = Recent(history)
        self._scripted_unstored: Recent[bool] = Recent(history)

    def unique(self) -> str:
        self._issued += 1
        return f"{self._tag}{self._issued:08x}"

    def new(self, prefix: str) -> str:
        return f"{prefix}_{self.unique()}"

    def name_reasoning(self, item: Json, stored: bool, prefix_digest: int) -> None:
        if item.get("id"):
            self._scripted_unstored.put(item["id"], not stored)
        else:
            item["id"] = f"rs_sim{'s' if stored else 'u'}{self.unique()}{prefix_digest:08x}"

    def name_follower(self, item: Json, prefix: str, leader: str, position: int) -> None:
        """Name a message or call that the reasoning item `leader` led to."""
        if not item.get("id") and _REASONING_ID.fullmatch(leader):
            item["id"] = f"{prefix}_{leader.removeprefix('rs_')}_{position}"
        else:
            item["id"] = item.get("id") or self.new(prefix)
            self._scripted_leaders.put(item["id"], leader)

    def leader_of(self, item_id: str) -> str | None:
        """The id of the reasoning item that must be replayed with this one, if any."""
        match = _FOLLOWER_ID.fullmatch(item_id)
        return f"rs_{match[1]}" if match else self._scripted_leaders.get(item_id)

    def is_unstored(self, reasoning_id: str) -> bool:
        if match := _REASONING_ID.fullmatch(reasoning_id):
            return match["storage"] == "u"
        return bool(self._scripted_unstored.get(reasoning_id))


def extend_digest(digest: int, item: Json) -> int:
    """Add an item to a digest of history. Ids and spelling of the content do not count."""
    kind = kind_of(item)
    if kind == "reasoning":
        return digest
    text = item.get("id") if kind == "compaction" else text_of(item)
    return zlib.crc32(f"{kind}:{text}\n".encode(), digest)


def reasoning_with_changed_prefix(window: list[Json]) -> list[str]:
    if not any(item.get("type") == "reasoning" for item in window):
        return []
    changed = []
    digest = 0
    for item in window:
        match = _REASONING_ID.fullmatch(item.get("id") or "")
        if match and int(match["prefix"], 16) != digest:
            changed.append(item["id"])
        digest = extend_digest(digest, item)
    return changed
