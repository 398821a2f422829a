"""The host's sources of time, chance and threads. The simulator replaces them."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from coordinator.dialects.encoding import encode_each
from coordinator.items.entry import Entry, size_of
from coordinator.limits import Limits
from coordinator.runtime.reply import Loop
from coordinator.runtime.store_thread import StoreThread

T = TypeVar("T")

INLINE_ITEMS = 1_000
INLINE_BYTES = 2**20


class Runtime:
    """Made when the host opens, on its event loop."""

    def __init__(self) -> None:
        self.loop = Loop()
        self.new_reply, self.new_bell = self.loop.new_reply, self.loop.new_bell
        self.store_thread = StoreThread(self.loop)
        self._workers = anyio.CapacityLimiter(2)  # the default one belongs to the application

    def now(self) -> float:
        """Seconds since the epoch, for leases, backoff and expiry. Safety never rests on it."""
        return time.time()

    def draw(self, bits: int) -> int:
        # Not the global generator: users seed that, and forked workers would share its state.
        return secrets.randbits(bits)

    async def run_blocking(self, call: Callable[[], T], limiter: anyio.CapacityLimiter) -> T:
        """Run `call` off the loop. Cancelling abandons it."""
        return await anyio.to_thread.run_sync(call, limiter=limiter, abandon_on_cancel=True)

    async def run_in_store_thread(self, call: Callable[[], T], busy: bool = False) -> T:
        return await self.store_thread.run(call, busy)

    def close(self, last: Callable[[], None] = lambda: None) -> None:
        self.store_thread.close(last)

    async def compute(self, entries: Sequence[Entry], call: Callable[[], T]) -> T:
        """Do pure work on `entries`, in a thread if they are enough to hold up the loop."""
        return await self.compute_on(len(entries), call, size_of(entries))

    async def compute_on(self, count: int, call: Callable[[], T], size: int = 0) -> T:
        if count <= INLINE_ITEMS and size <= INLINE_BYTES:
            return call()
        return await self.run_blocking(call, self._workers)


async def encode(items: Iterable[object], limits: Limits, first: int = 0) -> list[Entry]:
    """Encode a caller's items, letting other tasks run now and then if they are many or large."""
    entries, work = [], 0
    for entry in encode_each(items, limits, first):
        entries.append(entry)
        work += len(entry.body) + INLINE_BYTES // INLINE_ITEMS
        if work > INLINE_BYTES:
            work = 0
            await anyio.lowlevel.checkpoint()
    return entries
