"""What the driver asks of a host, and what comes back. All of it can cross a socket."""

from enum import StrEnum
from typing import Protocol

import msgspec

from coordinator.items.bodies import Item


class Message(msgspec.Struct, tag=True):
    pass


class TakeTurn(Message):
    session_id: str
    exchanges: list[tuple[Item, Item]]
    """What the model is given and what it answers: a question first, then tool outputs."""
    through_client: bool


class Append(Message):
    session_id: str
    items: list[Item]
    key: str


class Read(Message):
    session_id: str


class Pop(Message):
    session_id: str


class Clear(Message):
    session_id: str


class Compact(Message):
    session_id: str


class Inspect(Message):
    """Fetch the transcript and the window, for an audit."""

    session_id: str


class Expire(Message):
    pass


class Measure(Message):
    pass


class Settle(Message):
    """Wait for the compactions."""


Work = TakeTurn | Append | Read | Pop | Clear | Compact
Call = Work | Inspect | Expire | Measure | Settle


class Outcome(StrEnum):
    ACKNOWLEDGED = "acknowledged"
    CLEARED = "cleared"
    """A turn was refused because its session was cleared meanwhile."""
    EDITED = "edited"
    """A turn ended early because its question, or an item of its request, was popped meanwhile."""
    UNKNOWN = "unknown"
    """The worker died."""
    DAMAGED = "damaged"
    """Right only for the session that the run damaged."""
    ERROR = "error"
    """Nothing in a run should cause this."""


class Gauges(msgspec.Struct):
    """Of one process. Memory and descriptors are zero where there is no /proc."""

    memory_bytes: int
    tasks: int
    descriptors: int
    live_sessions: int
    mailbox_messages: int
    waiting_senders: int


class Answer(msgspec.Struct, omit_defaults=True):
    outcome: Outcome = Outcome.ACKNOWLEDGED
    seconds: float = 0.0
    error: str = ""
    popped: Item | None = None
    transcript: list[Item] = []
    window: list[Item] = []
    gauges: Gauges | None = None


class Happened(Message):
    event: str


class Paying(Message):
    """A summary is being bought. It starts at the item with this mark."""

    mark: str
    after: str | None
    """The id of the summary that it continues. A turn that a cut divides keeps its question, so
    two summaries in a row may rightly start at the same mark."""


class SummaryRefused(Message):
    error: str


Notice = Happened | Paying | SummaryRefused
"""Sent as it happens, since a killed worker makes no final report."""


class Performer(Protocol):
    async def perform(self, call: Call) -> Answer: ...
