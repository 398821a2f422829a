"""What a store must do. `coordinator.testing.conformance` checks an implementation."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import msgspec

from coordinator.errors import IncompatibleStore

FORMAT_VERSION = 1

PAGE_BYTES = 4 * 2**20
"""Where our stores stop a read early, so that large items cannot add up to a huge page."""

ItemRow = tuple[int, int, bytes]
"""Position, serial and body. The body is a JSON object in UTF-8."""


class Write(msgspec.Struct, gc=False):
    """One session's change, applied wholly if the stored version is `expected`, else not at all."""

    session_id: str
    expected: int
    """Zero for a session that does not exist."""
    version: int
    touched: float
    head: bytes | None
    """None deletes the session, and comes with a `prune` that keeps nothing."""
    items: Sequence[ItemRow] = ()
    """Each replaces any row at its position."""
    checkpoints: Sequence[tuple[int, bytes]] = ()
    """Number and body. Each replaces any row of its number."""
    prune: tuple[int, int, int, int] | None = None
    """Keep only the items at positions in [a, b) and the checkpoints with numbers in [c, d).
    The rows of this write are within those ranges."""


class Read(msgspec.Struct, gc=False):
    session_id: str
    start: int = 0
    stop: int = 0
    """Fetch the items at positions in [start, stop). A store may stop early, after two or more."""
    checkpoint: int = 0
    """Fetch the checkpoint of this number, unless it is zero."""


class Page(msgspec.Struct, gc=False):
    """The answer to a `Read`, all from one snapshot. The defaults describe a missing session."""

    version: int = 0
    touched: float = 0.0
    head: bytes | None = None
    items: Sequence[ItemRow] = ()
    checkpoint: bytes | None = None


class SessionRow(msgspec.Struct, gc=False):
    session_id: str
    version: int
    touched: float
    head: bytes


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

    def commit(self, writes: Sequence[Write]) -> set[str]:
        """Apply the writes durably, at most one per session. Return the ids that conflicted."""

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        """The ids whose stored version is not the given one."""

    def read(self, reads: Sequence[Read]) -> list[Page]: ...

    def sessions(self, after: str, limit: int) -> list[SessionRow]:
        """The first sessions whose ids follow `after`, in code point order."""


def check_format(version: int, where: str) -> None:
    if version != FORMAT_VERSION:
        raise IncompatibleStore(
            f"{where} has format version {version}, which is newer than this release's "
            f"({FORMAT_VERSION}); upgrade compaction-coordinator"
        )


Ranges = list[tuple[str, int, int]]


def doomed_ranges(writes: Sequence[Write]) -> tuple[Ranges, Ranges]:
    """The half-open ranges of item positions, and of checkpoint numbers, that writes delete."""
    items: Ranges = []
    checkpoints: Ranges = []
    for write in writes:
        if write.prune is not None:
            for ranges, (start, stop) in ((items, write.prune[:2]), (checkpoints, write.prune[2:])):
                ranges += [(write.session_id, 0, start), (write.session_id, stop, 2**62)]
    return items, checkpoints
