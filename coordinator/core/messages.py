"""All that can be said to a session. `Message[T]` is answered with a `T`."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from coordinator.core import records
from coordinator.core.records import (
    Ceiling,
    Cleared,
    Form,
    Head,
    Lowering,
    Pause,
    Pin,
    ResponseRef,
    Run,
)
from coordinator.core.spans import Spans
from coordinator.core.state import Row
from coordinator.items.entry import ANY_API, Entry, Style
from coordinator.outcomes import Compacted, Reason, Skipped, Status
from coordinator.policy import Mode, Policy
from coordinator.usage import NO_USAGE, Usage

T = TypeVar("T")


class Value(msgspec.Struct, frozen=True, gc=False):
    pass


class Message(Value, Generic[T], frozen=True):
    needs_window: ClassVar[bool] = True


class HeadMessage(Message[T], frozen=True):
    """Decided without loading the window, however large or damaged that is."""

    needs_window: ClassVar[bool] = False


# From users


class Append(Message[None], frozen=True):
    entries: Sequence[Entry]
    key: bytes | None = None
    """The hash of the caller's key, then the hash of the items."""


class Window(Value, frozen=True):
    entries: list[Entry]
    most_bytes: int
    """Their size is no more than this, which spares the reader a pass over them."""


class GetWindow(Message[Window], frozen=True):
    limit: int | None = None


class GetHead(HeadMessage[Head], frozen=True):
    pass


class GetStatus(Message[Status], frozen=True):
    pass


class SetMetadata(HeadMessage[None], frozen=True):
    encoded: bytes


class SetPin(Message[None], frozen=True):
    name: str
    text: str
    tokens: int


class Unpin(Message[bool], frozen=True):
    name: str


class GetPins(Message[Sequence[Pin]], frozen=True):
    pass


class Pop(HeadMessage[Entry | None], frozen=True):
    pass


class Truncate(HeadMessage[int], frozen=True):
    id: int


class Erase(HeadMessage[list[tuple[int, Entry]]], frozen=True):
    """Answers with what was removed, and the positions that it had."""

    id: int


class Clear(HeadMessage[None], frozen=True):
    pass


class Delete(HeadMessage[bool], frozen=True):
    pass


class Undo(HeadMessage[bool], frozen=True):
    pass


class DropOriginals(Message[int], frozen=True):
    pass


class Restore(HeadMessage[bool], frozen=True):
    """Fill a session from a copy of one. Answers False, and changes nothing, unless it is empty."""

    head: Head
    rows: Sequence[Row]
    metadata: bytes


class Follow(Message["Reading | None"], frozen=True):
    """Bring the transcript in line with a caller's history, and read it.

    Answers None if the transcript has changed since the two were compared.
    """

    known: Head
    """The head that the history was compared with."""
    kept: int
    """How many items the two have in common."""
    entries: Sequence[Entry]
    digest: bytes
    apis: int


# From runs


class Reading(Value, frozen=True):
    """What a run is handed."""

    head: Head
    run: Run
    entries: list[Entry]
    policy: Policy
    before_limit: Sequence[Entry] = ()
    """The start of a response that the read limit cut into."""
    on_record: bool = True
    """False for a resumed run whose read is not on record: it may never have had this history."""
    doubtful: bool = False
    """It resumes a run whose own copy of the history may hold an item that has been deleted."""
    memo: dict[Hashable, Any] = {}
    """Work that the runs of one window share."""
    pins: Sequence[Pin] = ()

    @property
    def is_stale(self) -> bool:
        """It resumes a run whose own history may be another window than this one."""
        return self.run.revision != self.head.log.revision


class Begin(Message[Reading], frozen=True):
    limit: int | None = None
    keep_checkpoint: bool = True
    """The limit applies only to what follows the checkpoint."""


class BeginTurn(Begin, frozen=True, kw_only=True):
    """Claim the session and read it. Raises `SessionBusy` while another turn is in the way."""

    claim: records.Claim


class RenewTurn(HeadMessage[None], frozen=True):
    claim: records.Claim


class EndTurn(HeadMessage[None], frozen=True):
    """Release whatever the claim holds, which may be nothing."""

    claim: records.Claim
    finished: Run | None = None
    """The turn's run, unless it failed or was cut short."""


class TurnWrite(Value, frozen=True):
    """What a write means for the turn that makes it."""

    claim: records.Claim
    reply: int | None = None
    """How many of its entries, at the end, are a model's reply."""
    last: bool = False
    """It releases the claim."""
    whole: bool = True
    """False if the reply was cut short."""


class Resume(Message[Reading], frozen=True):
    """Find out what a run had, when it goes on with `entries` without having read."""

    entries: Sequence[Entry]


class Verdict(Value, frozen=True):
    """What one request showed of the entries that its run had. Some have none of these fates."""

    shown: Spans = ()
    hidden: Spans = ()
    forms: Sequence[Entry] = ()
    """Entries that were shown changed, as they were shown."""
    saw_whole_window: bool = False
    """The model saw all of the window, unchanged."""
    exact: bool = False
    """It also saw nothing else, and in order."""
    unobserved: bool = False
    """We could not see the request."""
    hid_own_summary: bool = False
    """It lacked or changed the run's own server-side summary, which the run holds without an id."""


class Measure(Value, frozen=True):
    """What a run knows of a request's size, and of its model."""

    model: str = ""
    ceiling: Ceiling | None = None
    fixed: int = 0
    tokens: int = 0
    correction: int | None = None
    """If the response's usage describes the window."""
    shortened: bool = False
    lowering: Lowering | None = None
    cleared: Cleared = Cleared()


class Recorded(Value, frozen=True):
    head: Head
    run: Run
    entries: Sequence[Entry]
    """As stored, with their ids."""
    response: ResponseRef | None = None
    """What the response holds, if it could be compacted by id."""
    summary_ids: Spans = ()
    """Of the run's own server-side compaction, if it was applied."""
    pins: Sequence[Pin] = ()

    @property
    def checkpointed(self) -> bool:
        return bool(self.summary_ids)


class Added(Message[Recorded], frozen=True):
    """A run stores items. By itself, this says that the model has yet to see them."""

    run: Run
    entries: Sequence[Entry]
    pause: Pause | None = None
    apis: int = ANY_API
    question: Spans = ()
    """The ids that the write stands on, such as those of a turn's stored input. It is refused if
    any of them has been deleted."""
    turn: TurnWrite | None = None


class Opened(Added, frozen=True, kw_only=True):
    """They are its input, ahead of a request that we will not see."""

    alone: bool
    """No other run is known to be waiting for its model, so those without an answer have died."""


class Answered(Added, frozen=True, kw_only=True):
    """A run result: a response, with the verdict on its request."""

    verdict: Verdict
    measure: Measure = Measure()
    style: Style | None = None
    response_id: str | None = None
    summary: tuple[int, Entry] | None = None
    """A server-side compaction, and how many of the entries came before it."""
    final: bool = True
    """False if the run may go on to hide some of the history that it has just shown."""


class Judged(Message[None], frozen=True):
    """What cannot wait for a run's next write: a verdict, a model's limit, or the need for room."""

    run: Run
    verdict: Verdict | None
    measure: Measure
    urgent: bool
    """The request does not fit."""
    context_tokens: int | None = None
    """A limit that has yet to be proved, and so is not stored."""


class Called(HeadMessage[None], frozen=True):
    """A reply to a turn was billed, whether or not it is then stored."""

    run: Run
    usage: Usage
    model: str = ""
    prefix: int | None = None
    """None if the request was not made from the session's window."""
    refused_marker: bool = False
    settings: object = None
    """Its instructions and tools, for a summary call to repeat. They are never stored."""


class Responded(HeadMessage[None], frozen=True):
    """The id of a recorded response, which the Agents SDK tells us after the write."""

    run: Run
    response: ResponseRef | None
    stored: bool


# From compaction tasks


class Setup(Value, frozen=True):
    """A session's policy, and what decisions need to know of its compactor."""

    policy: Policy
    mode: Mode | None
    """None without a compactor."""
    by_response: bool = False
    """The compactor can take a response id."""


class Order(Value, frozen=True):
    """A request for an attempt."""

    force: bool = False
    automatic: bool = False
    """No caller vouches for it, so it takes only what a request could have hidden."""
    urgent: bool = False
    """A request does not fit, whatever the triggers say."""
    context_tokens: int | None = None
    """The limit that the request was made for, if the session does not have it on record."""
    mode: Mode | None = None
    include_withheld: bool = False
    rebuild: bool = False
    response_id: str | None = None
    unstored: bool = False

    @property
    def optional(self) -> bool:
        """It is for the policy to decide."""
        return not (self.force or self.urgent)


AUTOMATIC = Order(automatic=True)
URGENT = Order(automatic=True, urgent=True)
REBUILD = Order(force=True, rebuild=True)
AUTOMATIC_REBUILD = Order(force=True, automatic=True, rebuild=True)


class Suggest(Message[None], frozen=True):
    """Queue an order that nobody waits for, if the policy might want it."""

    order: Order


class Busy(Value, frozen=True):
    """Another attempt holds the lease, for this long unless it renews."""

    seconds: float


class Prospect(Value, frozen=True):
    tokens: int
    checkpoints: Spans
    base: Sequence[Entry] = ()
    tail: Sequence[Entry] = ()
    """The window is here only if a decision hook will look at it."""


class Consider(Message[Prospect | Skipped | Busy], frozen=True):
    """Is the order worth a place in the queue?"""

    order: Order


class Plan(Value, frozen=True):
    stop: int
    """How many entries of the tail to fold."""
    held_back: Spans = ()
    """Never shown, and so not to be sent."""
    response: ResponseRef | None = None
    by_response_only: bool = False


class Assignment(Value, frozen=True):
    attempt: int
    head: Head
    plan: Plan
    base: Sequence[Entry]
    entries: Sequence[Entry]
    """The part of the tail to fold."""
    spared: Sequence[Entry]
    """The rest of the tail."""
    forms: dict[int, Form]
    turn_settings: object = None
    """From the latest `Called`, if that came from this worker."""
    pins: Sequence[Pin] = ()
    """No compactor gets them. They tell where the turns' requests differ from the window."""

    @property
    def following(self) -> Entry | None:
        return self.spared[0] if self.spared else None


class Claim(Message[Assignment | Skipped | Busy], frozen=True):
    """Take the lease and fix the cut."""

    order: Order
    checkpoints: Spans
    """As they were when the order was considered."""


class Renew(HeadMessage[bool], frozen=True):
    """Extend the lease. Answers False if the attempt is void."""

    attempt: int


class Applied(Value, frozen=True):
    base: Sequence[Entry]
    outcome: Compacted


class Folded(Message[Applied | None], frozen=True):
    """A piece's result. Answers None if the attempt is void."""

    attempt: int
    base: Sequence[Entry]
    cut: int
    earlier: Compacted | None = None
    """What this attempt's earlier pieces came to. This one replaces their checkpoint."""
    billed: Usage = NO_USAGE
    """Not yet reported."""
    total: Usage = NO_USAGE
    last: bool = True
    rebuilt: bool = False


class Abandoned(Message[None], frozen=True):
    """An attempt, or an order that never became one, ends with nothing to apply."""

    attempt: int | None
    reason: Reason
    billed: Usage = NO_USAGE
    total: Usage = NO_USAGE


class Failed(Message[float | None], frozen=True):
    """The same for an error. Answers with the time until a retry, if one is due."""

    attempt: int | None
    error: str
    billed: Usage = NO_USAGE
    total: Usage = NO_USAGE
    permanent: bool = False
