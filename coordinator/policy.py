"""When a session is due for compaction, and what a compactor may see."""

import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal, get_args

import attrs
from attrs.validators import optional

from coordinator.errors import InvalidInput
from coordinator.limits import not_negative, positive
from coordinator.outcomes import LevelName

Item = dict[str, Any]
Mode = Literal["auto", "input", "previous_response_id"]

TRIGGER_SHARE = 0.5
REQUEST_SHARE = 0.9
"""Of the model's context. A large output may come between the two, and then the reply."""
REPLY_SHARE = 0.4
"""The most that is set aside for a reply. More would put a full request below the trigger."""
USUAL_TRIGGER = 80_000
USUAL_KEPT_TOKENS = 6_000
"""Every request after a summary pays for them, so they stop growing with the context."""


def check_mode(mode: Mode) -> Mode:
    if mode not in get_args(Mode):
        raise InvalidInput(f"mode must be one of {', '.join(get_args(Mode))}, not {mode!r}")
    return mode


def _check_level(_: object, field: "attrs.Attribute[Any]", level: str) -> None:
    if level not in get_args(LevelName):
        names = ", ".join(get_args(LevelName))
        raise InvalidInput(f"{field.name} must be one of {names}, not {level!r}")


def _tool_names(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        listed = tuple(names)
        if all(isinstance(name, str) and name for name in listed):
            return listed
    raise InvalidInput(f"keep_latest must be a tuple of tools' names, not {names!r}")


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
    context_tokens: int | None = attrs.field(default=None, validator=positive)
    """The model's limit, if you know it. Otherwise it is learned from a refusal."""
    trigger_tokens: int | None = attrs.field(validator=positive)
    trigger_items: int | None = attrs.field(default=None, validator=positive)
    """Counts the items past the checkpoint that are not user messages."""
    should_compact: Callable[[CompactionContext], bool | Awaitable[bool]] | None = None
    """Decides in place of the triggers."""
    kept_tokens: int | None = attrs.field(default=None, validator=optional(not_negative))
    """The most of the user's own words, and of the names that tools touched, to keep beside a
    summary. By default a third of the trigger, up to 6,000. Never more than half of it."""
    keep_turns: int = attrs.field(default=1, validator=not_negative)
    """The latest turns, which automatic compaction spares."""
    keep_latest: tuple[str, ...] = attrs.field(default=(), converter=_tool_names)
    """Tools whose latest call stays whole, with its output. A framework's own are kept anyway."""
    wait_tokens: float | None = attrs.field(validator=positive)
    """Past this, a new turn waits for a compaction that is queued or running."""
    input_filter: InputFilter | None = None
    """Applied to all that goes to a compactor or comes from a recall tool."""
    auto_rebuild: bool = True
    """When a summary cannot be decrypted, use the originals behind it, and fold them again."""
    lowest_level: LevelName = attrs.field(default="text", validator=_check_level)
    """How plain the history may be made for a service that refuses it. "exact" allows nothing."""
    shorten: bool = True
    """When compaction cannot make a request fit in time, send a shorter copy."""
    preview_tokens: int | None = attrs.field(default=None, validator=positive)
    """Send a preview of every tool output that is larger than this, even if it would fit."""
    clear: bool | None = None
    """Send stubs for old tool outputs. By default, only in requests with the recall tools."""
    cache_prompts: bool = True
    """Mark our requests for the prompt cache, where the provider caches only what is marked."""

    @trigger_tokens.default
    def _by_context(self) -> int:
        return (
            int(self.context_tokens * TRIGGER_SHARE) + 1 if self.context_tokens else USUAL_TRIGGER
        )

    @wait_tokens.default
    def _half_again(self) -> float | None:
        if self.context_tokens:
            return self.request_tokens
        return self.trigger_tokens and self.trigger_tokens * 1.5

    def within(self, context_tokens: int) -> "Policy":
        """The policy for a model that takes no more than this."""
        if self.context_tokens is not None and self.context_tokens < context_tokens:
            return self
        trigger = int(context_tokens * TRIGGER_SHARE) + 1
        trigger = min(trigger, self.trigger_tokens or trigger)
        return attrs.evolve(self, context_tokens=context_tokens, trigger_tokens=trigger)

    @property
    def request_tokens(self) -> float:
        """The most that one request may hold."""
        return self.context_tokens * REQUEST_SHARE if self.context_tokens else math.inf

    @property
    def room_to_keep(self) -> int:
        """In tokens. A checkpoint that came near the trigger would be folded again at once."""
        if self.kept_tokens is None:
            return min(self._trigger_or_usual // 3, USUAL_KEPT_TOKENS)
        return min(self._trigger_or_usual // 2, self.kept_tokens)

    @property
    def room_for_a_task(self) -> int:
        return self._trigger_or_usual // 4

    @property
    def _trigger_or_usual(self) -> int:
        return self.trigger_tokens or self._by_context()

    def past_tokens(self, tokens: int) -> bool:
        return self.trigger_tokens is not None and tokens >= self.trigger_tokens

    def past_items(self, candidates: int) -> bool:
        return self.trigger_items is not None and candidates >= self.trigger_items

    def past_wait(self, tokens: int) -> bool:
        return self.wait_tokens is not None and tokens > self.wait_tokens
