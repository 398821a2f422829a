"""Run users' code so that nothing it does can reach another session."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import anyio

from coordinator.errors import CompactionError
from coordinator.limits import Limits
from coordinator.runtime.environment import Runtime

T = TypeVar("T")

HOOK_THREADS = 32


class StrayCancellation(Exception):
    """User code raised `CancelledError` although we had not cancelled it."""


@contextmanager
def contained() -> Iterator[None]:
    """Left alone, a stray `CancelledError` in one task would cancel its whole task group."""
    try:
        yield
    except asyncio.CancelledError as error:
        if anyio.current_effective_deadline() == -math.inf:
            raise
        raise StrayCancellation from error


async def settle(result: T | Awaitable[T]) -> T:
    """The result of a hook that may be a coroutine function."""
    if inspect.isawaitable(result):
        return await result
    return result


class Hooks:
    def __init__(self, runtime: Runtime, limits: Limits) -> None:
        self._runtime = runtime
        self._limits = limits
        # Apart, so that slow compaction hooks cannot hold up what a turn waits for.
        self._threads = {quick: anyio.CapacityLimiter(HOOK_THREADS) for quick in (False, True)}

    async def guarded(self, what: str, call: Callable[[], Awaitable[T]], quick: bool = False) -> T:
        """Await users' code under a deadline. All that goes wrong is a `CompactionError`."""
        seconds = self._limits.store_seconds if quick else self._limits.compaction_seconds
        try:
            with anyio.move_on_after(seconds), contained():
                return await call()
        except CompactionError:
            raise
        except Exception as error:
            # Its message may quote the conversation, so it is only the cause.
            raise CompactionError(f"{what} raised {type(error).__name__}") from error
        raise CompactionError(f"{what} took more than {seconds:g} s")

    async def call(
        self, what: str, hook: Callable[[Any], T | Awaitable[T]], argument: Any, quick: bool = False
    ) -> T:
        """A plain function may block, so it runs on a thread. `quick` if a turn waits for it."""

        async def run() -> T:
            if inspect.iscoroutinefunction(hook):
                return await settle(hook(argument))
            on_thread = self._runtime.run_blocking(partial(hook, argument), self._threads[quick])
            return await settle(await on_thread)

        return await self.guarded(what, run, quick)
