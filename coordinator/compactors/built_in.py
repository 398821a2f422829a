"""The shorter ways that our own compactors offer the host."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from types import MethodType
from typing import Any

from coordinator.compactors.protocol import Summary
from coordinator.compactors.turn_settings import TurnSettings
from coordinator.items.bodies import Item
from coordinator.items.entry import Entry

TakesEntries = Callable[[Sequence[Entry]], Awaitable[Summary]]


_OWN_METHODS: list[object] = []


class BuiltInCompactor(ABC):
    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(f"{__package__}."):
            _OWN_METHODS.append(cls.compact)

    @abstractmethod
    async def compact(self, items: list[Item]) -> Summary: ...

    def _entry_taker(self) -> TakesEntries | None:
        """Its `compact` for a window that is still JSON, if it has one."""
        return None

    @abstractmethod
    def _cache_reader(self, settings: TurnSettings, tokens: int) -> TakesEntries | None:
        """Its `compact` for a window of this size that a turn has just sent, unless it could not
        read that from the provider's cache."""


def built_in(compactor: Any) -> BuiltInCompactor | None:
    """None if any code of a user's would look at the items."""
    method = compactor.compact
    if type(method) is not MethodType or not isinstance(method.__self__, BuiltInCompactor):
        return None
    return method.__self__ if method.__func__ in _OWN_METHODS else None
