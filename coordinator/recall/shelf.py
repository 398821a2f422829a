"""The indexes that a host keeps, within `Limits.search_bytes`, and the threads that use them."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

import anyio
import attrs

from coordinator.core import spans
from coordinator.engine import Engine
from coordinator.recall.index import Index
from coordinator.stores.protocol import Write

T = TypeVar("T")

Key = tuple[str, bool]
"""A session, and whether the index is the model's. That one holds no word that was kept from it."""

THREADS = 2


@attrs.define(eq=False)
class Slot:
    key: Key
    index: Index = attrs.Factory(Index)
    lock: anyio.Lock = attrs.Factory(anyio.Lock)
    size: int = 0
    used: float = 0


class Shelf:
    def __init__(self, engine: Engine) -> None:
        self._limits, self._runtime = engine.limits, engine.runtime
        self._threads = anyio.CapacityLimiter(THREADS)  # apart from those that turns wait for
        self._slots: OrderedDict[Key, Slot] = OrderedDict()
        self.bytes = 0

    @staticmethod
    def of(engine: Engine) -> "Shelf":
        if not isinstance(shelf := engine.store.cache, Shelf):
            engine.keep(shelf := Shelf(engine))
        return shelf

    async def run(self, call: Callable[[], T]) -> T:
        return await self._runtime.run_blocking(call, self._threads)

    def take(self, key: Key) -> Slot:
        slot = self._slots[key] = self._slots.get(key) or Slot(key)
        self._slots.move_to_end(key)
        slot.used = anyio.current_time()
        return slot

    def holds(self, slot: Slot) -> bool:
        return self._slots.get(slot.key) is slot

    def weigh(self, slot: Slot) -> None:
        """Its index has grown, so make room."""
        if self.holds(slot):
            self.take(slot.key)
            self.bytes += slot.index.size - slot.size
            slot.size = slot.index.size
            if slot.size > self._limits.search_bytes:
                self.drop(slot.key)
            while self.bytes > self._limits.search_bytes:
                self.drop(next(iter(self._slots)))

    def drop(self, key: Key) -> None:
        if (slot := self._slots.pop(key, None)) is not None:
            self.bytes -= slot.size
            slot.index = Index()

    def before_write(self, write: Write) -> None:
        """Deleted words leave memory at once. No result depends on this."""
        for key in ((write.session_id, False), (write.session_id, True)):
            if (slot := self._slots.get(key)) is not None and _deletes_from(slot.index, write):
                self.drop(key)

    async def sweep(self) -> None:
        """Drop idle indexes, and with them the words that other workers have deleted."""
        try:
            while True:
                await anyio.sleep(self._limits.idle_seconds / 4)
                since = anyio.current_time() - self._limits.idle_seconds
                for key in [key for key, slot in self._slots.items() if slot.used < since]:
                    self.drop(key)
        finally:
            self._slots.clear()


def _deletes_from(index: Index, write: Write) -> bool:
    return (
        write.head is None
        or write.log != index.view.incarnation
        or any(spans.within(index.view.log.ids, start, stop) for start, stop in write.doomed)
    ) and bool(index.view.incarnation)
