"""The Agents SDK's counts of tokens, which have the Responses API's names."""

from typing import Any

from coordinator.usage import Usage


def usage_of(counts: Any) -> Usage:
    """A stream may report none."""
    details = getattr(counts, "input_tokens_details", None)
    return Usage(
        _count(counts, "input_tokens"),
        _count(counts, "output_tokens"),
        cached_tokens=_count(details, "cached_tokens"),
        cache_write_tokens=_count(details, "cache_write_tokens"),
    )


def _count(holder: object, name: str) -> int:
    count = getattr(holder, name, None)
    return count if isinstance(count, int) else 0
