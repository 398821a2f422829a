"""A copy of a session that shares nothing with it. Pure."""

from msgspec.structs import replace

from coordinator.core import rewrite, spans
from coordinator.core.messages import Restore
from coordinator.core.records import Calls, Compaction, Runs
from coordinator.core.state import State
from coordinator.runtime.reading import Snapshot


def forked(snapshot: Snapshot, before: int | None) -> Restore:
    """It keeps the pins and every id, mark and checkpoint that still holds, but no usage."""
    head = snapshot.head
    state = State("")
    runs = Runs(head.runs.style)
    state.start_over(replace(head, compaction=Compaction(), calls=Calls(), runs=runs, staged=()))
    state.shelf = snapshot.rows
    if before is not None:
        rewrite.remove_from(state, before)
    rows = [row for key, row in sorted(snapshot.rows.items()) if not spans.holds(state.doomed, key)]
    return Restore(state.head, rows, snapshot.metadata)
