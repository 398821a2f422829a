"""What compactor calls were billed."""

import attrs


@attrs.frozen
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    calls: int = 1
    cached_tokens: int = 0
    """The part of `input_tokens` that was read from the provider's cache."""
    model: str | None = None
    """Of the latest call that named one."""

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
        )


NO_USAGE = Usage(calls=0)
