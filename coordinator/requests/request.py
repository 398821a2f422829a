"""What goes into compiling a request, and what comes out."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from zlib import crc32

import msgspec

from coordinator.core.messages import Verdict
from coordinator.core.records import Cleared, Lowering
from coordinator.core.spans import Spans
from coordinator.dialects.protocol import Preamble
from coordinator.items.bodies import Item
from coordinator.items.entry import ANY_API, CHAT, Entry
from coordinator.requests.sizing import Gauge, Trial


class Target(msgspec.Struct, frozen=True):
    """What a request is for, and what it holds besides the window.

    The user's client may refer back to it. So neither this, nor whatever holds it, may be hidden
    from the garbage collector with `gc=False`.
    """

    model: str = ""
    """With its account: see `accounts.model_key`."""
    apis: int = ANY_API
    fixed: int = 0
    """Our estimate for the instructions and tools."""
    reply_tokens: int = 0
    """The room that the caller asks for the reply."""
    preamble: Preamble = Preamble()
    becomes_chat: bool = False
    """A framework will turn the items into chat messages."""
    client: object = None
    """The one that sends it, if we can see that. Its server may know the model's limit."""
    context_tokens: int | None = None
    """The model's limit, if a framework knows it."""
    options: Callable[[], Item] | None = None
    """Gives the request's options, if the window goes out as we compile it."""
    can_recall: bool = False
    """The model has our recall tools."""
    may_mark: bool = False
    """We build the request, its provider caches only what is marked, and no option marks it."""

    # What the session's earlier calls say of the prompt cache. The run fills these in.
    is_cached: bool = False
    marks_cache: bool = False

    @property
    def prefix(self) -> int:
        """A checksum of what comes before the window. If it changes, none of the cache is read."""
        return crc32(f"{self.model} {self.preamble.checksum} {self.fixed}".encode(errors="replace"))

    @property
    def apis_on_the_wire(self) -> int:
        return CHAT if self.becomes_chat else self.apis


class WayIn(Enum):
    TURN = auto()
    SDK = auto()
    FOLLOW = auto()


class Guess(msgspec.Struct, frozen=True, gc=False):
    """What a refusal suggests. It binds only the request in hand, until that is answered."""

    trial: Trial | None = None
    gauge: Gauge | None = None
    uploads: Spans = ()
    """The entries that go without their pictures and files."""
    lowering: Lowering | None = None
    unmarked: bool = False
    """The request goes without our cache marker."""


NO_GUESS = Guess()


class Draft(msgspec.Struct, frozen=True, gc=False):
    """What a request is made from: what the run has, or what its filter made of that."""

    way_in: WayIn
    entries: Sequence[Entry]
    verdict: Verdict | None = None
    """What the model is shown of the run's entries. None if a filter may still follow us."""
    has_question: bool = True
    """False if it is only the history, to which the caller will add the user's message."""
    question: Spans = ()
    """The ids of a turn's stored input. If that is deleted, there is nothing left to ask."""
    guess: Guess = NO_GUESS
    originals: Sequence[Entry] | None = None
    """Those behind the window's summary, if the model cannot read that."""


class Request(msgspec.Struct, frozen=True, gc=False):
    entries: list[Entry]
    """Valid to send."""
    revision: int
    """Of the window that it was made from."""
    estimate: int
    """With the instructions and tools."""
    needed_tokens: int
    """Its size before any history was left out. Only compaction can make this smaller."""
    guess: Guess = NO_GUESS
    previewed: int = 0
    omitted: int = 0
    unshortened: int = 0
    """The estimate before it was shortened."""
    shortened: bool = False
    """In order to fit, and not only because the policy asks for previews."""
    cleared: Cleared = Cleared()

    @property
    def is_partial(self) -> bool:
        return bool(self.previewed or self.omitted)
