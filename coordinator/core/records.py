"""The stored head of a session, and its checkpoints: see docs/contributing/format.md.

All of them are immutable, so a change is a new head, and the actor cannot overlook it.
"""

from typing import Self, get_args

import msgspec

from coordinator.core import spans
from coordinator.core.spans import LOWEST, Spans
from coordinator.items.entry import ANY_API, Style
from coordinator.outcomes import LevelName, Lowered, Reason
from coordinator.usage import NO_USAGE, Usage

# Rows are written once, under keys that are never reused. An original's key is its id, what a
# compactor made counts down from -1, and the other rows count up from these.
FORM_KEYS = 2**59
CHECKPOINT_KEYS = 2**60
PIN_KEYS = 2**61


class Record(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    pass


class Log(Record, frozen=True):
    """The transcript."""

    ids: Spans = ()
    next_id: int = 1
    apis: int = ANY_API
    revision: int = 0
    """Counts every change to the window other than an append."""
    rewritten: int = 0
    """The revision of the latest deletion."""
    floor: int = 0
    """The originals below this id were dropped."""
    dropped: int = 0
    cleared: bool = False

    @property
    def length(self) -> int:
        return self.dropped + spans.count(self.ids)

    def position(self, id: int) -> int:
        return self.dropped + spans.count(spans.within(self.ids, stop=id))


class Checkpoint(Record, frozen=True):
    key: int
    cut: int
    """It stands for the originals below this id."""
    covers: int
    """How many those are."""
    shown: tuple[int, ...]
    """The keys of its window, as ranges in the window's order."""
    made: tuple[int, int]
    """The range of keys that it added. Whatever else it shows, it shares with older rows."""
    made_at: float
    tokens_before: int
    tokens_after: int
    usage: Usage

    def window(self) -> list[int]:
        return list(spans.members(self.shown))


class Checkpoints(Record, frozen=True):
    keys: Spans = ()
    """The last is the current one."""
    cut: int = 0
    covers: int = 0
    next_key: int = CHECKPOINT_KEYS
    last_made: int = 0
    dropped: int = 0
    """How many went with dropped originals."""

    @property
    def count(self) -> int:
        return self.dropped + spans.count(self.keys)

    def ending_at(self, last: Checkpoint | None) -> Self:
        key, cut, covers = (last.key, last.cut, last.covers) if last else (0, 0, 0)
        keys = spans.within(self.keys, stop=key + 1)
        return msgspec.structs.replace(self, keys=keys, cut=cut, covers=covers)


class Pin(Record, frozen=True):
    """A row that holds one text of one pin."""

    key: int
    name: str
    text: str
    tokens: int
    place: int
    """A request has it after the items below this id."""


class Pins(Record, frozen=True):
    keys: Spans = ()
    next_key: int = PIN_KEYS

    @property
    def were_ever_set(self) -> bool:
        return self.next_key > PIN_KEYS


class Form(Record, frozen=True):
    """A row that holds an item as the model was shown it."""

    key: int
    checksum: int
    ours: bool = False
    """It is our own preview, which no filter changed."""


class Marks(Record, frozen=True):
    """What the model was shown. `marks.py` has the rules."""

    appended: Spans = ()
    """Added outside any run, and no request has been made since."""
    unseen: Spans = ()
    """Added by a run, and no request has shown them."""
    horizon: int = 0
    """Some request came after every item below this id."""
    withheld: Spans = ()
    forms: dict[int, Form] = {}
    next_form: int = FORM_KEYS
    frontier: int = 0
    """A filter that hides one more old item with each turn would void every attempt. So once a
    mark has voided one, automatic cuts stay behind the newest mark, which is this id."""
    unobserved: bool = False
    """We could not tell what the latest request held."""


class Run(Record, frozen=True):
    """Where a run read the session, and what it has written since."""

    incarnation: int
    revision: int
    read: int
    """The run read after every id below this one was stored."""
    whole: bool
    """No read limit cut the window."""
    own: Spans = ()


class Pause(Record, frozen=True):
    """An unfinished run, kept so that any process can judge it if it resumes."""

    links: tuple[str, ...]
    """The stored calls that it waits on. The Runner may also hold a call back until it resumes."""
    run: Run
    held: Spans


class ResponseRef(Record, frozen=True):
    """A response that the service stores, and the part of the window that it holds."""

    id: str
    holds: Spans
    exact: bool
    """The model saw those items, in order, and nothing else."""


class Runs(Record, frozen=True):
    style: Style = Style()
    responses: tuple[ResponseRef, ...] = ()
    pauses: tuple[Pause, ...] = ()
    deferred: bool = False
    """The latest result came from a run that might have gone on, so the policy was not asked."""
    unanswered: int = 0
    """Runs in a row that stored their input and no response."""


class Ceiling(Record, frozen=True):
    """The most tokens that a model takes, going by its refusals."""

    tokens: int
    until: float
    """Then it is forgotten, in case it has risen."""


class Lowering(Record, frozen=True):
    """The plainer form in which one model takes a session's history. See `requests/levels.py`."""

    below: tuple[int, ...] = (LOWEST,) * 3
    """For each level under `exact`, the id below which items are at least that plain."""
    unreadable: int = 0
    """The id of a summary that the model cannot read, and that its originals stand in for."""
    items: int = 0
    refusal: str = ""
    """The service's message, without any word of the conversation."""
    until: float = 0
    """Then the exact history is tried afresh."""

    def outcome(self) -> Lowered:
        level = sum(stop > LOWEST for stop in self.below)
        return Lowered(get_args(LevelName)[level], self.items, self.refusal)


class Cleared(Record, frozen=True):
    """The old tool outputs that are sent as stubs. See `requests/clearing.py`."""

    below: int = 0
    """An id."""
    saved: int = 0
    """Our estimate of the tokens that this takes off the window."""


class Size(Record, frozen=True):
    correction: int = 0
    """What the last response's usage counted, less our estimate of the window."""
    fixed: int = 0
    """Our estimate for instructions and tools: the correction until usage gives a better one."""
    unremoved: int = 0
    """The part of the correction that the last compaction did not remove."""
    largest: int = 0
    """The largest request that was answered."""
    model: str = ""
    """Of the latest request."""
    ceilings: dict[str, Ceiling] = {}
    shortened: bool = False
    """The latest request had to be."""
    lowerings: dict[str, Lowering] = {}
    cleared: Cleared = Cleared()

    @property
    def is_partial(self) -> bool:
        """Whether the latest request held less than the window."""
        return self.shortened or bool(self.cleared.saved)


class Calls(Record, frozen=True):
    """What the turns' model calls were billed, and what they left in the provider's cache."""

    usage: Usage = NO_USAGE
    prefix: int = 0
    """A checksum of the latest one's account, model, instructions and tools."""
    at: float = 0
    unread_writes: int = 0
    """Writes to the cache since it was last read."""
    refuser: str = ""
    """The model that refused our cache marker."""
    refused_until: float = 0


class Idle(Record, frozen=True, tag=0):
    pass


class Timed(Record, frozen=True):
    since: float
    seconds: float

    def left(self, now: float) -> float:
        # A start far in the future comes from a wrong clock, and must not block us for that long.
        return max(0.0, self.seconds - abs(now - self.since))

    def is_due(self, now: float) -> bool:
        """Whether enough of a lease has passed to be worth a commit that renews it."""
        return self.left(now) < self.seconds * 5 / 6


class BackingOff(Timed, frozen=True, tag=1):
    """The last attempt failed. The pause may be over."""

    failures: int
    error: str
    refused_tokens: int = 0
    """The size of the tail if the error was permanent."""
    interruptions: int = 0
    """How many of the failures were a host closing."""


class Compacting(Timed, frozen=True, tag=2):
    """The lease of the one attempt whose result may apply."""

    attempt: int
    cut: int
    before: Idle | BackingOff


class Compaction(Record, frozen=True):
    phase: Idle | Compacting | BackingOff = Idle()
    usage: Usage = NO_USAGE
    asked: bool = False
    """The policy has been asked at some time."""
    last_skip: Reason | None = None
    stalls: int = 0
    """Skips in a row while past the trigger."""

    @property
    def failure(self) -> BackingOff | None:
        phase = self.phase.before if isinstance(self.phase, Compacting) else self.phase
        return phase if isinstance(phase, BackingOff) else None

    def lease_left(self, now: float) -> float:
        return self.phase.left(now) if isinstance(self.phase, Compacting) else 0.0


class Followed(Record, frozen=True):
    """The session mirrors a history that its caller owns."""

    digest: bytes = b""
    """Of that history. Empty if the transcript was changed in some other way."""
    losses: int = 0
    """How many edits have thrown away a summary, or an attempt at one."""
    edited: int = 0
    """The id from which the latest edit changed history."""
    calm: int = 0
    """Calls that have added to the history since then."""


class Claim(Record, frozen=True):
    """What a turn asks of its session. `turns.py` has the rules."""

    holder: int
    """Random. A host's turns that wait in line share one, since it runs only one at a time."""
    exclusive: bool
    key: bytes = b""
    """The hash of the caller's key, then the hash of the turn's input."""

    @property
    def needs_lease(self) -> bool:
        return self.exclusive or bool(self.key)


class Lease(Timed, frozen=True):
    claim: Claim


class KeyedTurn(Record, frozen=True):
    """A turn that had a key, and has stored something."""

    key: bytes
    items: Spans = ()
    reply: Spans | None = None
    """The model's reply, if the turn's latest write ended with one."""
    finished: bool = False


class Head(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Rewritten by every commit, so it holds no text and no list of items."""

    incarnation: int = 0
    """Random, and new after every clear. Zero while the store has no head for the session."""
    log: Log = Log()
    checkpoints: Checkpoints = Checkpoints()
    marks: Marks = Marks()
    runs: Runs = Runs()
    size: Size = Size()
    compaction: Compaction = Compaction()
    followed: Followed | None = None
    append_keys: bytes = b""
    staged: Spans = ()
    """Keys taken by a write that came in parts and is unfinished. The next write deletes them."""
    leases: tuple[Lease, ...] = ()
    first_turns: tuple[int, ...] = ()
    """Who holds a turn, until something is stored. If all of them let go, the head is deleted."""
    keyed_turns: tuple[KeyedTurn, ...] = ()
    pins: Pins = Pins()
    calls: Calls = Calls()

    @property
    def exists(self) -> bool:
        """Whether users can see the session."""
        return bool(self.incarnation) and not self.first_turns

    @property
    def end(self) -> int:
        """A reader has seen every item below this id, and none that is only staged."""
        staged = spans.within(self.staged, 1, FORM_KEYS)
        return staged[0] if staged else self.log.next_id


NO_HEAD = Head()
