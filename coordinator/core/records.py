"""What is stored for a session besides its items. This is the stored format: see docs/format.md."""

from enum import StrEnum

import msgspec

from coordinator.core.outcomes import Reason
from coordinator.core.spans import Spans
from coordinator.items.entry import Entry, stored_entry
from coordinator.items.replay import PLAIN, Style
from coordinator.usage import NO_USAGE, Usage


class Coverage(StrEnum):
    FULL = "full"
    LIMIT_ONLY = "limit_only"
    TRANSFORMED = "transformed"
    UNKNOWN = "unknown"
    """Treated as transformed, but it proves nothing about the history that the run had."""

    @property
    def confirms(self) -> bool:
        return self in (Coverage.FULL, Coverage.LIMIT_ONLY)


class Value(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class CheckpointRef(Value, frozen=True):
    number: int = 0
    """Its place in the session's chain of checkpoints, from 1. Zero means none."""
    serial: int = 0
    covers: int = 0


NO_CHECKPOINT = CheckpointRef()


class Checkpoint(Value, frozen=True):
    ref: CheckpointRef
    parent: CheckpointRef
    """Always covers fewer items, so one pop voids at most one checkpoint."""
    made_at: float
    tokens_before: int
    tokens_after: int
    usage: Usage
    items: list[tuple[int, bytes]]

    def entries(self) -> list[Entry]:
        return [stored_entry(serial, body) for serial, body in self.items]


class Attempt(Value, frozen=True):
    """The one attempt whose result may apply. Whatever voids an attempt deletes this record."""

    id: int
    stop: int
    """The serial that ends the prefix being folded, exclusive."""
    renewed: float
    seconds: float

    def lease_left(self, now: float) -> float:
        # A renewal far in the future comes from a wrong clock, and must not block us for that long.
        return max(0.0, self.seconds - abs(now - self.renewed))


class Run(Value, frozen=True):
    """Where a run read the session, and what it has written since."""

    life: int
    shape: int
    read: int
    """The run read after every serial below this one was stored."""
    whole: bool
    """No read limit cut the window."""
    own: Spans = ()


class Pause(Value, frozen=True):
    """An unfinished run, kept so that any process can judge it if it resumes."""

    links: tuple[str, ...]
    """The stored calls that it waits on. The Runner may also hold a call back until it resumes."""
    run: Run
    had: Spans


class ResponseRef(Value, frozen=True):
    """A response that the service stores, and the part of the window that it holds."""

    id: str
    holds: Spans
    exact: bool
    """The model saw those items, in order, and nothing else."""


class Failure(Value, frozen=True):
    count: int
    at: float
    backoff: float
    refused_tokens: int
    """The size of the tail if the error was permanent, else zero."""
    error: str

    def backoff_left(self, now: float) -> float:
        return max(0.0, self.backoff - abs(now - self.at))


class Head(msgspec.Struct, omit_defaults=True, gc=False):
    """Rewritten by every commit, so it stays small whatever the length of the transcript."""

    life: int = 0
    """Random, and new after every clear. Zero while the session has never been written."""
    cleared: bool = False
    shape: int = 0
    """Counts every change to the window other than an append."""
    length: int = 0
    next_serial: int = 1
    last_made: int = 0
    """The latest serial given to an item that a compactor made. These count down."""
    floor: int = 0
    """The originals before this position were dropped."""
    first_checkpoint: int = 0
    """The checkpoints before this number were dropped with them."""
    checkpoint: CheckpointRef = NO_CHECKPOINT
    writers: dict[int, int] = {}
    """The last version that each recent host wrote: how it learns whether a commit landed."""
    keys: bytes = b""

    loose: Spans = ()
    """Unconfirmed items that were added outside any run."""
    pending: Spans = ()
    """Unconfirmed items of runs."""
    withheld: Spans = ()
    frontier: int = 0
    """The newest mark, once marks have voided an attempt. A filter that hides ever more of the
    history would void every one, so automatic cuts then stay behind it."""
    coverage: Coverage | None = None
    """Of the latest run result."""
    undecided: bool = False
    """That result came from a run that might have gone on, so the policy was not asked."""
    style: Style = PLAIN
    responses: tuple[ResponseRef, ...] = ()
    pauses: tuple[Pause, ...] = ()
    bias: int = 0
    """What the last response's usage counted, less our estimate of the same items."""
    overhead: int = 0
    """The part of the bias that the last compaction did not remove."""

    asked: bool = False
    """Some order has been considered."""
    attempt: Attempt | None = None
    failure: Failure | None = None
    last_skip: Reason | None = None
    stalls: int = 0
    """Skips in a row while past the trigger."""
    usage: Usage = NO_USAGE


encode_record = msgspec.msgpack.Encoder().encode
decode_head = msgspec.msgpack.Decoder(Head).decode
decode_checkpoint = msgspec.msgpack.Decoder(Checkpoint).decode
