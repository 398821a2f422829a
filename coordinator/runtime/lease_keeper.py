"""Renew the leases of a host's turns, from one task, and release them when the host closes."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

import anyio

from coordinator.errors import HostClosed


class Held(Protocol):
    def renew(self) -> None: ...
    def release(self) -> None: ...


class LeaseKeeper:
    def __init__(self) -> None:
        self.held: dict[Held, None] = {}
        self.closed = False
        self._running = False

    def keep(
        self, lease: Held, seconds: float, spawn: Callable[[Coroutine[Any, Any, None]], None]
    ) -> None:
        """Until it is taken out of `held`. A short turn thus costs no task or timer of its own."""
        self.held[lease] = None
        if not self._running:
            self._running = True
            spawn(self._run(seconds / 4))

    async def _run(self, pause: float) -> None:
        while self._running:
            await anyio.sleep(pause)
            for lease in self.held:
                lease.renew()
            self._running = bool(self.held)

    def refuse_if_closed(self) -> None:
        if self.closed:
            raise HostClosed("the host closed during this turn")

    def close(self) -> None:
        self.closed = True
        for lease in list(self.held):
            lease.release()
