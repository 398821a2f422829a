"""What `on_event` is told. No event holds conversation text."""

from typing import Self

import attrs

from coordinator.outcomes import Compacted, LevelName, Reason
from coordinator.usage import Usage


@attrs.frozen
class Event:
    session_id: str


@attrs.frozen
class ModelCalled(Event):
    """A reply was billed. `Status` has the totals, since an event can be dropped."""

    model: str | None
    """None if we could not see which."""
    usage: Usage
    for_summary: bool = False


@attrs.frozen
class CompactionStarted(Event):
    attempt: int
    tokens: int


@attrs.frozen
class CompactionApplied(Event):
    attempt: int | None
    """None for a server-side compaction."""
    covers: int
    tokens_before: int
    tokens_after: int
    usage: Usage

    @classmethod
    def of(cls, session_id: str, attempt: int | None, outcome: Compacted) -> Self:
        return cls(session_id, attempt, *attrs.astuple(outcome, recurse=False))


@attrs.frozen
class CompactionSkipped(Event):
    reason: Reason


@attrs.frozen
class CompactionDiscarded(Event):
    """An attempt ended with no result to apply, most often because it was voided."""

    attempt: int | None
    usage: Usage
    reason: Reason = Reason.STALE


@attrs.frozen
class CompactionFailed(Event):
    attempt: int | None
    """None if the decision hook failed, before any attempt."""
    error: str
    usage: Usage


@attrs.frozen
class CompactionStalled(Event):
    """A session past its trigger keeps being skipped. Sent once, and logged as a warning."""

    reason: Reason


@attrs.frozen
class TurnWaited(Event):
    seconds: float
    timed_out: bool


@attrs.frozen
class RequestShortened(Event):
    """Compaction could not make a request fit in time, so a shorter copy was sent."""

    previewed: int
    omitted: int
    tokens_before: int
    tokens_after: int


@attrs.frozen
class OutputsCleared(Event):
    """From this request on, more old tool outputs and arguments are sent as stubs."""

    tokens_saved: int
    """By all the window's stubs, in each request."""


@attrs.frozen
class HistoryLowered(Event):
    """A model refused the history, and took it in a plainer form. The fields are `Lowered`'s."""

    level: LevelName
    items: int
    refusal: str


@attrs.frozen
class RunsDying(Event):
    """Runs whose requests we cannot see keep ending without a response. Sent once."""

    runs: int


@attrs.frozen
class ReasoningDropped(Event):
    """The service left replayed reasoning items out of a response's input."""

    count: int
    reason: str
