"""Helpers for windows that are managed without a session."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def is_compaction(item: object) -> bool:
    """Whether a dict or an `openai` model is a compaction item."""
    kind = item.get("type") if isinstance(item, Mapping) else getattr(item, "type", None)
    return kind == "compaction"


def has_compaction(items: Iterable[object]) -> bool:
    return any(is_compaction(item) for item in items)


def trim(items: Iterable[T]) -> list[T]:
    """The items from the last compaction item on, or all of them if there is none.

    This is for server-side compaction (`context_management`). Do not use it on the window from
    `compact_context`, which must be replayed whole.
    """
    window = list(items)
    last = max((index for index, item in enumerate(window) if is_compaction(item)), default=0)
    return window[last:]
