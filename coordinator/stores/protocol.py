"""What a store must do. `coordinator.testing.conformance` checks an implementation.

A session is a head, which each commit replaces, and a log of rows, which are only ever inserted
and deleted. Heads, rows and metadata are arbitrary bytes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Protocol, runtime_checkable

import msgspec

from coordinator.errors import IncompatibleStore

FORMAT_VERSION = 3

PAGE_BYTES = 16 * 2**20
"""Where our stores stop a call to `read`, so that large rows cannot add up to a huge answer."""

ENDED_SECONDS = 86_400
"""For how long a store remembers a log that it has swept, which is far longer than we retry."""

Row = tuple[int, bytes]
"""Key and value. A key is a signed 63-bit number, and is never reused within a log."""


class Write(msgspec.Struct, gc=False):
    """One session's change, applied wholly if the stored version is `expected`, else not at all."""

    session_id: str
    expected: int
    """Zero for a session that does not exist."""
    version: int
    touched: float
    log: int
    """A random 62-bit number that names the session's rows. If it is not the stored one, every row
    of the stored one is doomed, and that log has ended."""
    head: bytes | None
    """None deletes the session with its metadata, and dooms every row of its stored log."""
    rows: Sequence[Row] = ()
    doomed: Sequence[tuple[int, int]] = ()
    """Half-open ranges of keys in `log`, which nobody will read or write again. They may be huge,
    sparse, empty or repeated. The commit records them, and `sweep` deletes their rows."""
    active: float | None = None
    """The time of the latest item. None keeps the stored one, which starts at zero."""
    metadata: bytes | None = None
    """At most 16 KiB, and erased as rows are. None keeps what is stored, and b"" removes it."""
    durable: bool = True
    """False if it need not outlive the workers. A store may then skip the flush to disk, but only
    if whatever could lose the write would also end every worker that had seen its version."""


class Read(msgspec.Struct, gc=False):
    session_id: str
    ranges: Sequence[tuple[int, int]] = ()
    """Ascending half-open ranges of keys in the session's log, with at most 500 keys in all."""
    metadata: bool = False


class Page(msgspec.Struct, gc=False):
    """The answer to a `Read`, all from one snapshot. The defaults describe a missing session."""

    version: int = 0
    touched: float = 0.0
    log: int = 0
    head: bytes | None = None
    rows: Sequence[Row] = ()
    """Ascending by key. A store may stop early, but not before the first row that exists."""
    metadata: bytes = b""


class Listing(msgspec.Struct, gc=False):
    """Sessions whose ids start with `prefix`, in code point order of id, from after `after`.

    With `recent_first` the order is `active` descending and then id, from after the session whose
    `active` is `before` and whose id is `after`.
    """

    prefix: str = ""
    after: str = ""
    limit: int = 500
    recent_first: bool = False
    before: float = math.inf


class SessionRow(msgspec.Struct, gc=False):
    session_id: str
    version: int
    touched: float
    active: float
    head: bytes
    metadata: bytes


class Refusal(Enum):
    CONFLICT = auto()
    """The stored version is not the expected one. A store whose commit can arrive after its call
    has failed must go on refusing a first write that it once refused, for `ENDED_SECONDS`."""
    REPEATED = auto()
    """It would make a session on a log that has ended, so an earlier try of it landed. This comes
    before `CONFLICT`, and holds until `ENDED_SECONDS` after the log was swept."""
    LOCKED = auto()
    """Another transaction holds the session. The write may be tried again."""


@runtime_checkable
class Store(Protocol):
    """Blocking calls, made one at a time from a worker thread that may differ between calls.

    Raise `StoreUnavailable` for what may pass, such as a lock or a lost connection: the call is
    then repeated. Raise `StoreError` only when the call changed nothing.
    """

    def open(self) -> None:
        """Create or check the schema. Several processes may do so at once."""

    def close(self) -> None: ...

    def interrupt(self) -> None:
        """Make a call that hangs raise soon. Called from another thread; must not block."""

    def commit(self, writes: Sequence[Write]) -> dict[str, Refusal]:
        """Apply the writes durably, at most one per session. Return those that were refused."""

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        """The ids whose stored version is not the given one."""

    def read(self, reads: Sequence[Read]) -> list[Page]:
        """A page for each read. To bound its answer, a store may stop after any page but must
        give the first; it is asked for the others again."""

    def sessions(self, listing: Listing) -> list[SessionRow]: ...

    def sweep(self) -> bool:
        """Delete some doomed rows, for about 50 ms at most. Several workers may do so at once.

        True if more remain, not counting those that another transaction holds.
        """


@runtime_checkable
class Remote(Protocol):
    """A store whose driver gives up the GIL many times in sending one request. A busy event loop
    stands aside until it calls `on_sent`, so that the server then works while the loop does."""

    on_sent: Callable[[], None]


def size_of(write: Write) -> int:
    size = len(write.head or b"") + len(write.metadata or b"")
    for _, value in write.rows:
        size += len(value)
    return size


def doomed_ranges(write: Write) -> list[tuple[int, int]]:
    """Those that are not empty, cut to what a database's integers hold."""
    cut = ((max(start, -(2**63)), min(stop, 2**63 - 1)) for start, stop in write.doomed)
    return [(start, stop) for start, stop in cut if start < stop]


def check_format(version: int, where: str) -> None:
    if version < FORMAT_VERSION:
        raise IncompatibleStore(
            f"{where} has format version {version}, which this release cannot read"
        )
    if version > FORMAT_VERSION:
        raise IncompatibleStore(
            f"{where} has format version {version}, which is newer than this release's "
            f"({FORMAT_VERSION}); upgrade compaction-coordinator"
        )
