"""Keep our summaries out of the way of turns, on a server whose requests share one context.

llama.cpp ends every request in flight when together they overfill it. So a summary starts only when
it fits beside this host's turns there, and when no other summary is running. A turn that comes
later and does not fit may wait for the summary or go beside it with less history: see
`sending/flight.py`. Failing that, it displaces the summary.
"""

import math
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

import anyio
import attrs

from coordinator.clients.servers import Address
from coordinator.errors import ServerBusy

REPLY_SHARE = 1 / 8
"""Of the context, which is kept free for a reply whose length the caller has not limited."""


class Displaced(Exception):
    """A turn needed the room that the summary had."""


@attrs.frozen
class Demand:
    """What a turn's request may come to hold."""

    input_tokens: int
    reply_tokens: int
    """Zero if it has no limit."""

    def tokens(self, context: int) -> int:
        return self.input_tokens + (self.reply_tokens or int(context * REPLY_SHARE))


@attrs.define
class Guest:
    """One compaction attempt on a shared server."""

    address: Address
    context: int
    tokens: int = 0
    """What its latest request may come to hold."""
    awaited_until: float = math.inf
    """Set by the first turn that waits for it. Later ones wait no longer, until it gets on."""


class SharedContexts:
    def __init__(self) -> None:
        self._turns: dict[Address, dict[Hashable, Demand]] = {}
        self._summaries: dict[Address, tuple[Guest, anyio.CancelScope]] = {}
        self._left: anyio.Event | None = None
        """Set when any request ends. There is one only if somebody has waited since."""

    # For turns

    def enter(self, address: Address, turn: Hashable, demand: Demand) -> None:
        """From now on no summary starts that does not fit beside it."""
        self._turns.setdefault(address, {})[turn] = demand

    def leave(self, address: Address, turn: Hashable) -> None:
        turns = self._turns.get(address, {})
        turns.pop(turn, None)
        if not turns:
            self._turns.pop(address, None)
        self._wake()

    def in_the_way(self, address: Address) -> Guest | None:
        """The running summary, if the turns do not fit beside it."""
        guest, _ = self._summaries.get(address, (None, None))
        return guest if guest and self.excess(guest) > 0 else None

    def excess(self, guest: Guest) -> int:
        """By how much the summary and the turns overfill the context. Alone, it always fits."""
        turns = [each.tokens(guest.context) for each in self._turns.get(guest.address, {}).values()]
        return sum(turns) + guest.tokens - guest.context if turns else 0

    async def wait_for_room(self, address: Address) -> None:
        while self.in_the_way(address):
            await self._any_leaves()

    async def displace(self, address: Address) -> None:
        while self.in_the_way(address):
            self._summaries[address][1].cancel()
            await self._any_leaves()

    # For summaries

    @asynccontextmanager
    async def room_for(self, guest: Guest, tokens: int, seconds: float) -> AsyncIterator[None]:
        """Raises `ServerBusy` if there is none in that time, and `Displaced` if it is taken."""
        guest.tokens = tokens
        with anyio.move_on_after(seconds) as patience:
            while guest.address in self._summaries or self.excess(guest) > 0:
                await self._any_leaves()
        if patience.cancelled_caught:
            raise ServerBusy("other requests fill the server's context")
        with anyio.CancelScope() as scope:
            self._summaries[guest.address] = (guest, scope)
            try:
                yield
            finally:
                del self._summaries[guest.address]
                self._wake()
        if scope.cancelled_caught:
            raise Displaced
        guest.awaited_until = math.inf

    async def _any_leaves(self) -> None:
        self._left = self._left or anyio.Event()
        await self._left.wait()

    def _wake(self) -> None:
        left, self._left = self._left, None
        if left is not None:
            left.set()
