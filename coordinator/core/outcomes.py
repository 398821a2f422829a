"""What callers are told."""

from enum import StrEnum

import attrs

from coordinator.usage import Usage


class Reason(StrEnum):
    """Why a compaction did not happen."""

    NO_COMPACTOR = "no_compactor"
    BELOW_TRIGGER = "below_trigger"
    DECLINED = "declined"
    NOTHING_TO_FOLD = "nothing_to_fold"
    PENDING_CALL = "pending_call"
    UNCONFIRMED = "unconfirmed"
    TRANSFORMED = "transformed"
    UNKNOWN_COVERAGE = "unknown_coverage"
    WITHHELD = "withheld"
    NO_RUN_RESULT = "no_run_result"
    NO_GROWTH = "no_growth"
    BACKING_OFF = "backing_off"
    IN_PROGRESS = "in_progress"
    QUEUE_FULL = "queue_full"
    STALE = "stale"
    HOST_CLOSED = "host_closed"

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Reason.NO_COMPACTOR: "the host has no compactor; pass compactor= to Coordinator",
    Reason.BELOW_TRIGGER: "the window is below the policy's triggers",
    Reason.DECLINED: "Policy.should_compact said no",
    Reason.NOTHING_TO_FOLD: "all of the window is folded already, spared by keep_turns, or carried",
    Reason.PENDING_CALL: "the only turn that could be folded is waiting on a call or an approval",
    Reason.UNCONFIRMED: (
        "no run has yet shown the oldest unfolded items to the model; an unfiltered turn would. "
        "If they are too large for one, call compact(mode='input') or set Policy.input_filter"
    ),
    Reason.TRANSFORMED: (
        "a callback, filter or handoff changed the history that the model was shown; "
        "set Policy.input_filter to say what a compactor may see"
    ),
    Reason.UNKNOWN_COVERAGE: (
        "the run did not show what the model was sent; "
        "set Policy.input_filter, or give the compactor mode='input'"
    ),
    Reason.WITHHELD: (
        "items that filters kept from the model fill the window; have Policy.input_filter drop or "
        "redact them, or call compact(include_withheld=True)"
    ),
    Reason.NO_RUN_RESULT: (
        "no run result has arrived; use turn(), respond() or AgentSession, "
        "or call compact(force=False, wait=False) after each turn"
    ),
    Reason.NO_GROWTH: "too little has been added since the last attempt to pay for another",
    Reason.BACKING_OFF: "the last attempt failed, and the next one is not due yet",
    Reason.IN_PROGRESS: "another worker is compacting this session",
    Reason.QUEUE_FULL: "Limits.queued_compactions sessions are waiting already",
    Reason.STALE: "a clear, pop, undo, withheld mark or newer attempt voided the result",
    Reason.HOST_CLOSED: "the host closed before the attempt finished",
}


@attrs.frozen
class Compacted:
    covers: int
    """How many items of the transcript the checkpoint stands for."""
    tokens_before: int
    tokens_after: int
    usage: Usage


@attrs.frozen
class Skipped:
    reason: Reason

    def __str__(self) -> str:
        return f"skipped ({self.reason}): {self.reason.explanation}"


@attrs.frozen
class Queued:
    """From `compact(wait=False)`: the attempt goes on in the background."""


@attrs.frozen
class SessionInfo:
    """A row of `Coordinator.sessions`. The fields are those of `Status`."""

    session_id: str
    items: int
    covers: int
    checkpoints: int
    usage: Usage
    last_write: float


@attrs.frozen
class Status:
    items: int
    """In the transcript, counting originals that were dropped."""
    window_items: int
    tokens: int
    """Of the window: the last response's usage where that describes it, plus an estimate."""
    covers: int
    checkpoints: int
    dropped: int
    withheld: int
    """Items of the window that are never sent to the compactor."""
    compacting: bool
    last_skip: Reason | None
    last_error: str | None
    usage: Usage
    """Of every billed compactor call, applied or not."""
    last_write: float | None
    """In seconds since the epoch."""
