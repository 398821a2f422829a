"""The phase of a session's compaction: `Idle`, `Compacting` or `BackingOff`."""

from coordinator.core.records import Compacting
from coordinator.core.state import State


def current(state: State, attempt: int | None) -> Compacting | None:
    """The attempt's lease, unless it is void."""
    phase = state.head.compaction.phase
    return phase if isinstance(phase, Compacting) and phase.attempt == attempt else None


def void(state: State, changed: int | None = None) -> bool:
    """Void the attempt in flight; if only the item `changed` has, then only if it folds that."""
    phase = state.head.compaction.phase
    if not isinstance(phase, Compacting) or (changed is not None and changed >= phase.cut):
        return False
    state.amend("compaction", phase=phase.before)
    return True
