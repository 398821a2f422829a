"""Run users' code so that nothing it does can reach another session."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import anyio

T = TypeVar("T")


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
