"""When a session is due for compaction, and what a compactor may see."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Literal, get_args

import attrs

from coordinator.errors import InvalidInput
from coordinator.items.entry import Item
from coordinator.limits import not_negative, positive

Mode = Literal["auto", "input", "previous_response_id"]


def check_mode(mode: Mode) -> Mode:
    if mode not in get_args(Mode):
        raise InvalidInput(f"mode must be one of {', '.join(get_args(Mode))}, not {mode!r}")
    return mode


@attrs.frozen
class CompactionContext:
    """What `Policy.should_compact` decides on: the whole history, whatever the read limit."""

    session_id: str
    tokens: int
    window: list[Item] = attrs.field(repr=False)
    candidates: list[Item] = attrs.field(repr=False)
    """The items past the checkpoint that are not user messages."""


InputFilter = Callable[[list[Item]], Iterable[object] | Awaitable[Iterable[object]]]


@attrs.frozen(kw_only=True)
class Policy:
    trigger_tokens: int | None = attrs.field(default=80_000, validator=positive)
    trigger_items: int | None = attrs.field(default=None, validator=positive)
    """Counts the items past the checkpoint that are not user messages."""
    should_compact: Callable[[CompactionContext], bool | Awaitable[bool]] | None = None
    """Decides in place of the triggers."""
    keep_turns: int = attrs.field(default=1, validator=not_negative)
    """The latest turns, which automatic compaction spares."""
    wait_tokens: float | None = attrs.field(validator=positive)
    """Past this, a new turn waits for a compaction that is queued or running."""
    input_filter: InputFilter | None = None
    """Applied to all that goes to a compactor. With it, transformed runs compact too."""
    auto_rebuild: bool = False
    """Rebuild from the originals when a summary cannot be decrypted."""

    @wait_tokens.default
    def _half_again(self) -> float | None:
        return self.trigger_tokens and self.trigger_tokens * 1.5

    def past_tokens(self, tokens: int) -> bool:
        return self.trigger_tokens is not None and tokens >= self.trigger_tokens

    def past_items(self, candidates: int) -> bool:
        return self.trigger_items is not None and candidates >= self.trigger_items

    def past_wait(self, tokens: int) -> bool:
        return self.wait_tokens is not None and tokens > self.wait_tokens
