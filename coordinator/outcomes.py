"""What callers are told."""

from enum import StrEnum
from typing import Any, Literal

import attrs

from coordinator.usage import NO_USAGE, Usage

DEATHS_BEFORE_WARNING = 3
RUNS_KEEP_DYING = (
    "its runs keep ending without a response. If the model refuses them as too long, call "
    "AgentSession.run in place of Runner.run: it sees each request, and makes it fit"
)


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
    UNSETTLED = "unsettled"
    NO_RUN_RESULT = "no_run_result"
    NO_GROWTH = "no_growth"
    BACKING_OFF = "backing_off"
    IN_PROGRESS = "in_progress"
    QUEUE_FULL = "queue_full"
    SERVER_BUSY = "server_busy"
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
        "no request has been made since the oldest unfolded items were added, so a filter may yet "
        "hide them; take a turn, or call compact(mode='input')"
    ),
    Reason.TRANSFORMED: (
        "a callback, filter or handoff hid from the model all that could be folded; "
        "set Policy.input_filter to say what a compactor may see"
    ),
    Reason.UNSETTLED: (
        "the start of the followed history keeps changing, so a summary would be thrown away; "
        "keep what varies from call to call out of the history, or at its end"
    ),
    Reason.UNKNOWN_COVERAGE: (
        "the run did not show what the model was sent; "
        "use AgentSession.run, set Policy.input_filter, or give the compactor mode='input'"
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
    Reason.SERVER_BUSY: "other requests fill the context that the compactor's server shares",
    Reason.IN_PROGRESS: "another worker is compacting this session",
    Reason.QUEUE_FULL: "Limits.queued_compactions sessions are waiting already",
    Reason.STALE: "a deletion, an undo, a filter's mark or a newer attempt voided the result",
    Reason.HOST_CLOSED: (
        "the host closed before the attempt finished; keep one host open for the life of the "
        "process, or raise Limits.shutdown_seconds"
    ),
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
    """A row of `Coordinator.sessions`. Most fields are those of `Status`."""

    session_id: str
    items: int
    covers: int
    checkpoints: int
    usage: Usage
    last_write: float
    last_item: float | None = None
    """When an item was last added. None if that is not known."""
    metadata: dict[str, Any] = attrs.field(factory=dict, repr=False)
    damaged: bool = False
    """Its record cannot be read, so the counts are zero. It can be cleared or deleted."""
    turn_usage: Usage = NO_USAGE


@attrs.frozen
class Original:
    """An item of the transcript."""

    id: int
    """Names it for good."""
    position: int
    """From zero. It falls when an earlier item is erased."""
    time: float | None
    """When it was stored, in seconds since the epoch. None if that was never recorded."""
    item: dict[str, Any] = attrs.field(repr=False)


@attrs.frozen
class CheckpointInfo:
    """A summary, which stands for the start of the transcript."""

    covers: int
    """How many items that is, counting originals that were dropped."""
    first_id: int | None
    last_id: int | None
    """Of the originals that it covers. Both are None if all of those were dropped."""
    made_at: float
    """In seconds since the epoch."""
    tokens_before: int
    tokens_after: int
    usage: Usage
    encrypted: bool
    """Only its provider can read the summary itself."""
    text: str | None = attrs.field(repr=False)
    """The summary, and the words and names kept beside it. None if nothing of it can be read."""
    items: list[dict[str, Any]] = attrs.field(repr=False)
    """All that the window holds in place of what it covers, with the items that stay whole."""


LevelName = Literal["exact", "portable", "no_media", "text"]


@attrs.frozen
class Lowered:
    level: LevelName
    items: int
    """How many items of the history it covered when it was learned."""
    refusal: str
    """The service's message, with "…" for each word that the conversation holds too."""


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
    context_tokens: int | None
    """The model's limit, as given or as learned from a refusal."""
    shortened: bool
    """The latest request did not fit, and a shorter copy was sent."""
    lowered: Lowered | None = None
    """How the latest model is sent the history, if it refused that as it is stored."""
    turn_usage: Usage = NO_USAGE
    """Of every reply to a turn that we saw."""
    cleared_tokens: int = 0
    """What stubs saved in the latest request. `tokens` is without them."""
