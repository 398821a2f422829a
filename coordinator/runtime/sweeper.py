"""Deletes doomed rows in the background, a step at a time between the host's other store calls."""

import logging
from collections.abc import Awaitable, Callable

import anyio

from coordinator.errors import StoreError, StoreUnavailable
from coordinator.stores.protocol import Store

GATHER_SECONDS = 0.25
"""How long a sweep waits after a deletion, so that many deletions share it."""
IDLE_SECONDS = 5.0
"""How often to look for what a dead worker left, or what was locked the last time."""
LONGEST_REST = 0.05

Step = Callable[[Store], bool]

logger = logging.getLogger("coordinator")


class Sweeper:
    def __init__(self, call: Callable[[Step], Awaitable[bool]]) -> None:
        self._call = call
        self._wanted = anyio.Event()
        self._trouble = ""

    def wake(self) -> None:
        self._wanted.set()

    async def run(self) -> None:
        while True:
            self._wanted = anyio.Event()
            await self._sweep(_try_once)
            with anyio.move_on_after(IDLE_SECONDS):
                await self._wanted.wait()
            await anyio.sleep(GATHER_SECONDS)

    async def finish(self) -> None:
        await self._sweep(lambda store: store.sweep())

    async def _sweep(self, step: Step) -> None:
        try:
            while True:
                began = anyio.current_time()
                if not await self._call(step):
                    break
                # As long as the step took, so that other sessions and workers get their turn.
                await anyio.sleep(min(anyio.current_time() - began, LONGEST_REST))
            self._trouble = ""
        except StoreError as error:
            if str(error) != self._trouble:
                logger.warning("deleted rows may stay in the store until a later sweep: %s", error)
            self._trouble = str(error)


def _try_once(store: Store) -> bool:
    """Trying again at once would hold up the calls behind it, and fail them in the end."""
    try:
        return store.sweep()
    except StoreUnavailable:
        return False
