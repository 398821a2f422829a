"""What model calls were billed, in one shape on every API."""

import attrs


@attrs.frozen
class Usage:
    input_tokens: int = 0
    """With those that were read from the provider's cache, or written to it."""
    output_tokens: int = 0
    calls: int = 1
    cached_tokens: int = 0
    """The part of `input_tokens` that was read from the provider's cache."""
    model: str | None = None
    """Of the latest call that named one."""
    cache_write_tokens: int = 0
    """The part of `input_tokens` that was written to the cache, if the provider bills for that."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.calls + other.calls,
            self.cached_tokens + other.cached_tokens,
            other.model or self.model,
            self.cache_write_tokens + other.cache_write_tokens,
        )


NO_USAGE = Usage(calls=0)
