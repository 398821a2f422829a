"""All that can be said to a session. `Message[T]` is answered with a `T`."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec

from coordinator.core.coverage import Exchange, Reading
from coordinator.core.outcomes import Compacted, Reason, Skipped, Status
from coordinator.core.policy import Mode
from coordinator.core.records import Checkpoint, Head, Pause, ResponseRef, Run
from coordinator.core.spans import Spans
from coordinator.items.entry import Entry
from coordinator.items.replay import Style
from coordinator.usage import NO_USAGE, Usage

T = TypeVar("T")


class Message(msgspec.Struct, Generic[T], frozen=True, gc=False):
    pass


# From users


class Append(Message[None], frozen=True):
    entries: Sequence[Entry]
    key: bytes | None = None
    """The hash of the caller's key, then the hash of the items."""


class Window(msgspec.Struct, frozen=True, gc=False):
    entries: list[Entry]
    most_bytes: int
    """Their size is no more than this, which spares the reader a pass over them."""


class GetWindow(Message[Window], frozen=True):
    limit: int | None = None


class Pop(Message[Entry | None], frozen=True):
    pass


class Clear(Message[None], frozen=True):
    pass


class Undo(Message[bool], frozen=True):
    pass


class DropOriginals(Message[int], frozen=True):
    pass


class GetStatus(Message[Status], frozen=True):
    pass


class Restore(Message[bool], frozen=True):
    """Fill a session from an export. Answers False, and changes nothing, unless it is empty."""

    head: Head
    entries: Sequence[Entry]
    checkpoints: Sequence[Checkpoint]


# From runs


class Begin(Message[Reading], frozen=True):
    limit: int | None = None
    keep_checkpoint: bool = True
    """The limit applies only to what follows the checkpoint."""
    hurry: bool = False
    """Ask the policy if the run would be past `wait_tokens`."""


class Resume(Message[Reading], frozen=True):
    """Find out what a run had, when it writes `entries` without having read."""

    entries: Sequence[Entry]


class Recorded(msgspec.Struct, frozen=True, gc=False):
    run: Run
    entries: Sequence[Entry]
    """As stored, with their serials."""
    response: ResponseRef | None
    """What the exchange's response holds, if it could be compacted by id. The id is blank."""
    shape: int
    """The session's, which is no longer the run's if the window has changed under it."""
    checkpointed: bool = False
    """The run's own server-side compaction was applied."""


class Record(Message[Recorded], frozen=True):
    """A run's write. With an exchange, it is a run result."""

    run: Run
    entries: Sequence[Entry]
    exchange: Exchange | None = None
    judged: int = 0
    """How many of the entries were part of the exchange. The model has yet to see the rest."""
    settled: bool = True
    """False if the run may go on to hide some of the history that it has just shown."""
    opening: bool = False
    """The first write of a run."""
    tokens: int = 0
    """The response's total usage."""
    style: Style | None = None
    response_id: str | None = None
    compaction: tuple[int, Entry] | None = None
    """A server-side compaction item, and how many of the entries came before it."""
    pause: Pause | None = None


class Responded(Message[None], frozen=True):
    """The id of a recorded response, which the Agents SDK tells us after the write."""

    run: Run
    response: ResponseRef | None
    stored: bool


# From compaction tasks


class Order(msgspec.Struct, frozen=True, gc=False):
    """A request for an attempt."""

    force: bool = False
    automatic: bool = False
    """From a run result, so it takes confirmed items only."""
    mode: Mode | None = None
    include_withheld: bool = False
    rebuild: bool = False
    response_id: str | None = None
    unstored: bool = False


AUTOMATIC = Order(automatic=True)


class Suggest(Message[None], frozen=True):
    """Queue an order that nobody waits for, if the policy might want it."""

    order: Order


class Busy(msgspec.Struct, frozen=True, gc=False):
    """Another attempt holds the lease, for this long unless it renews."""

    seconds: float


class Prospect(msgspec.Struct, frozen=True, gc=False):
    tokens: int
    checkpoint: int
    base: Sequence[Entry] = ()
    tail: Sequence[Entry] = ()
    """The window is here only if a decision hook will look at it."""


class Consider(Message[Prospect | Skipped | Busy], frozen=True):
    """Is the order worth a place in the queue?"""

    order: Order


class Assignment(msgspec.Struct, frozen=True, gc=False):
    attempt: int
    base: Sequence[Entry]
    start: int
    entries: Sequence[Entry]
    """The prefix to fold: the transcript from position `start`."""
    withheld: Spans
    unconfirmed: Spans
    style: Style
    response: ResponseRef | None
    by_response_only: bool


class Claim(Message[Assignment | Skipped | Busy], frozen=True):
    """Take the lease and fix the cut."""

    order: Order
    checkpoint: int
    """The one that was current when the order was considered."""


class Renew(Message[bool], frozen=True):
    """Extend the lease. Answers False if the attempt is void."""

    attempt: int


class Applied(msgspec.Struct, frozen=True, gc=False):
    base: Sequence[Entry]
    outcome: Compacted


class Folded(Message[Applied | None], frozen=True):
    """A piece's result. Answers None if the attempt is void."""

    attempt: int
    base: Sequence[Entry]
    covers: int
    saved: int
    """The tokens that earlier pieces took out of the window."""
    billed: Usage
    """Not yet reported."""
    total: Usage
    last: bool
    replaces: bool
    """An earlier piece made the current checkpoint, so that one undo takes back both."""
    rebuilt: bool


class GiveUp(Message[float | None], frozen=True):
    """End an attempt without a result. Answers with the time until a retry, if one is due."""

    attempt: int | None
    why: Reason | str
    """A string describes an error."""
    billed: Usage = NO_USAGE
    total: Usage = NO_USAGE
    permanent: bool = False
