"""All that callers, the service and the disk saw in one run. The checker knows nothing else.

Moments are ticks of one counter, so no two things happen at once.
"""

from collections import Counter
from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

import attrs

from coordinator.testing.simulation.names import NOTICE, Name, Names, is_summary, original

NEVER = 2**62

Finding = tuple[str, str]
"""A guarantee, and how it was broken."""


class Checkpoint(NamedTuple):
    covers: int
    names: Names


class Stored(NamedTuple):
    """A session's rows. The transcript still names the originals before `floor`, which are gone."""

    transcript: Names = ()
    floor: int = 0
    checkpoints: tuple[Checkpoint, ...] = ()
    exists: bool = False
    pins: Names = ()

    @property
    def checkpoint(self) -> Checkpoint:
        return self.checkpoints[-1] if self.checkpoints else Checkpoint(0, ())

    @property
    def covered(self) -> Names:
        return self.transcript[: self.checkpoint.covers]

    @property
    def tail(self) -> Names:
        return self.transcript[self.checkpoint.covers :]

    @property
    def window(self) -> Names:
        return self.checkpoint.names + self.tail

    def __str__(self) -> str:
        covers, names = self.checkpoint
        checkpoint = [f"[{' '.join(names)} covers {covers}]"] * bool(covers)
        return " ".join([*checkpoint, *self.tail, *(f"+{pin}" for pin in self.pins)])


@attrs.frozen
class Commit:
    host: str
    session: str
    sent: int
    tick: int
    before: Stored
    after: Stored
    response_ids: tuple[str, ...]
    """Those that the session's head names afterwards."""
    other_rows: Names
    """What the store then holds besides the transcript: summaries, copies and changed forms."""
    partial: bool
    """It is a part of a larger write, and not the last."""
    copied: bool
    """It fills the session from another."""
    claim_only: bool = False
    """It leaves a head for a first turn, in a session that does not exist yet."""

    @property
    def folds(self) -> bool:
        """It stores a checkpoint that was not there before."""
        is_new = self.after.checkpoint not in self.before.checkpoints
        return bool(self.after.checkpoints) and is_new and not self.copied

    def __str__(self) -> str:
        if self.claim_only:
            return "commit: claimed by a first turn"
        return f"commit: {str(self.after) or ('empty' if self.after.exists else 'deleted')}"


class Fate(Enum):
    ANSWERED = "answered"
    """With a result, or a refusal that the session's state must justify."""
    FAILED = "failed"
    """With an error which says that nothing happened."""
    UNSURE = "unsure"
    """Cancelled, cut off by a crash, or told that it may have happened."""


@attrs.frozen
class TurnView:
    """What a turn knew when it wrote."""

    began: int
    last_answer: int
    had_items: bool
    resumes: Name | None = None
    """The call that a resumed run answers with its first write."""
    question: Name | None = None
    """Once it is stored."""
    earlier: Names = ()
    """What a resumed run has written. It may know only where its input began."""


@attrs.define(eq=False)
class TurnRecord:
    """A native turn, from its caller's side."""

    host: str
    session: str
    question: Name
    queued: bool
    keyed: bool
    """Its key is the name of its question."""
    limit: int | None
    began: int
    read: int = NEVER
    """By this tick it had read the session."""
    asked: int = NEVER
    """The tick of its first request."""
    seen: Names = ()
    """What that request held."""
    ended: int = NEVER
    calls: list["Operation"] = attrs.Factory(list)
    finished: bool = False
    """It ended without an error, and no reply was cut short."""
    disturbed: bool = False
    """Its host was paused or stopped, or had trouble with the store."""
    crashed: bool = False
    may_lapse: bool = False
    """It was disturbed and outlasted a lease, or its host stopped, or some clock is wrong."""

    def shares_key(self, other: "TurnRecord") -> bool:
        return self.keyed and other is not self and other.question == self.question

    def excludes(self, other: "TurnRecord") -> bool:
        in_line = self.queued and other.queued and other.session == self.session
        return (in_line and other is not self) or self.shares_key(other)

    def __str__(self) -> str:
        return f"the turn of {self.question} on {self.host}"


@attrs.define(eq=False)
class Operation:
    host: str
    session: str
    verb: str
    names: Names = ()
    """What it writes."""
    pin: Name = ""
    """The one that it sets, or one that has the slot which it empties."""
    may_not_fit: bool = False
    """The model's context is so small that its pin may be refused."""
    mixed: bool = False
    """Its session may hold the items of several APIs."""
    limit: int | None = None
    keyed: bool = False
    turn: TurnRecord | None = None
    opens: bool = False
    """It begins its turn."""
    grounds: Names = ()
    """What its reply was made from, or the call that it answers."""
    text: str = ""
    """What its stream gave to the caller."""
    cut: bool = False
    """Its stream stopped before the last event."""
    silent: bool = False
    """Its caller is not told if the write is refused."""
    view: TurnView | None = None
    id: int | None = None
    """Of the item that it erases, or truncates or forks at."""
    source: str = ""
    """The session that it forks."""
    shows: Names | None = None
    """If it makes or records a request: what passed the filter, and the model's own reply."""
    hides: Names = ()
    changes: Names = ()
    """The forms that the filter made."""
    paused_run: int | None = None
    """If its run was resumed, the tick at which that first began."""
    unfiltered: bool = False
    """The library sends the request itself, and may shorten it first."""
    refusals: int = 0
    began: int = 0
    ended: int = NEVER
    fate: Fate = Fate.UNSURE
    result: Any = None
    window: Names | None = None
    """What `follow` gave back."""
    error: BaseException | None = None
    waited: float = 0.0
    """Seconds that it spent waiting for anything but the store."""

    def __str__(self) -> str:
        words = [self.verb, *self.names, *self.pin.split()]
        words += [f"limit={self.limit}"] * (self.limit is not None) + ["keyed"] * self.keyed
        if self.turn and self.opens:
            words += ["queued"] * self.turn.queued + ["keyed"] * self.turn.keyed
        words += ["cut"] * self.cut
        words += [f"of {self.source}"] * bool(self.source) + [f"id={self.id}"] * bool(self.id)
        words += ["hiding", *self.hides] * bool(self.hides)
        return " ".join(words + ["showing", *self.changes] * bool(self.changes))

    @property
    def ending(self) -> str:
        if self.error is not None:
            return type(self.error).__name__
        if self.fate is Fate.UNSURE:
            return "no answer"
        if isinstance(result := self.window or self.result, tuple):
            return " ".join(map(str, result)) or "empty"
        return "ok" if self.result is None else str(self.result)


@attrs.define
class Call:
    """A request for a summary, to the compactor or within a response."""

    host: str
    session: str
    summary: Name
    given: Names
    tick: int
    informed: int
    """The host could know of every commit before this tick. Later ones race with the request."""
    server_side: bool = False
    succeeded: bool = False

    def __str__(self) -> str:
        return f"{self.summary} asked of {' '.join(self.given)}"


@attrs.frozen
class Request:
    """What the library made ready for the model."""

    session: str
    names: Names
    tick: int
    question: Name | None
    """The run's own input, unless its filter has touched that."""
    informed: int
    """The run knew of every commit before this tick."""
    pins: Names = ()
    shared: Name | None = None
    """Its question, if it has yet to store that, and a turn with the same key may have done so."""


@attrs.frozen
class Violation:
    guarantee: str
    what: str
    session: str = ""
    tick: int = NEVER

    def __str__(self) -> str:
        return f"{self.guarantee}: {self.what}"


class Line(NamedTuple):
    tick: int
    host: str
    session: str
    words: tuple[object, ...]


@attrs.define
class History:
    operations: list[Operation] = attrs.Factory(list)
    commits: list[Commit] = attrs.Factory(list)
    calls: dict[Name, Call] = attrs.Factory(dict)
    requests: list[Request] = attrs.Factory(list)
    turns: list[TurnRecord] = attrs.Factory(list)
    settled: set[str] = attrs.Factory(set)
    """The new chats whose host had no trouble until it had let go of their turn."""
    texts: dict[Name, str] = attrs.Factory(dict)
    """Of each assistant message, as it first reached the disk."""
    ids: dict[Name, int] = attrs.Factory(dict)
    """Of each item that reached the disk."""
    responses: dict[str, Names] = attrs.Factory(dict)
    """What the service holds under each response id."""
    pinned_responses: set[str] = attrs.Factory(set)
    """The ids of those whose request had pins."""
    alarms: list[Violation] = attrs.Factory(list)
    """What could be judged on the spot."""
    counts: Counter[str] = attrs.Factory(Counter)
    lines: list[Line] = attrs.Factory(list)
    sessions: dict[str, str] = attrs.Factory(dict)
    """The session for which each group of items was made."""

    @property
    def now(self) -> int:
        return len(self.lines)

    def log(self, host: str, session: str, *words: object) -> int:
        """Add a line to the trace, and return its tick."""
        self.lines.append(Line(self.now + 1, host, session, words))
        return self.now

    def fault(self, host: str, fault: str) -> None:
        self.counts[fault] += 1
        self.log(host, "", "!", fault)

    def alarm(self, guarantee: str, what: str, session: str = "") -> None:
        self.alarms.append(Violation(guarantee, what, session, self.now))

    def new_group(self, session: str, long: bool = False) -> str:
        number = "0" * long + str(len(self.sessions) + 1)
        self.sessions[number] = session
        return number

    def states(self, session: str, start: int, stop: int) -> list[Stored]:
        """All that the session's rows were between two ticks."""
        states = [Stored()]
        for commit in self.commits:
            if commit.session == session and commit.tick < stop:
                states = [commit.after] if commit.tick < start else [*states, commit.after]
        return states

    def may_have_emptied(self, session: str, start: int, stop: int) -> bool:
        """Whether a call that ends every turn of the session may have landed between two ticks."""
        return any(
            call.verb in ("clear", "delete", "expire", "fork")
            and call.session == session
            and call.began < stop
            and call.fate is not Fate.FAILED
            and (call.ended > start or call.fate is Fate.UNSURE)
            for call in self.operations
        )

    def originals(self, window: Iterable[Name]) -> set[Name]:
        """The items of a window, with each summary opened up into what went into it."""
        found: set[Name] = set()
        for name in map(original, window):
            found |= self.originals(self.calls[name].given) if is_summary(name) else {name}
        return {name for name in found if name != NOTICE and name[0] != "x"}

    def trace(self, session: str = "", until: int = NEVER) -> list[str]:
        return [
            f"{line.tick:>4} {line.host:<4} {line.session:<2} {' '.join(map(str, line.words))}"
            for line in self.lines[:until]
            if not session or line.session in (session, "")
        ]
