"""A session as one caller at a time would find it: the specification of each call."""

from typing import Any, NamedTuple

from coordinator.errors import OriginalsDropped, SessionCleared
from coordinator.testing.simulation.history import Fate, Operation, Stored
from coordinator.testing.simulation.names import Name, Names, sendable

READS = frozenset({"get", "open", "transcript", "status"})
WRITES = frozenset({"add", "write", "pop", "clear", "expire", "undo", "drop"})


class Model(NamedTuple):
    stored: Stored = Stored()
    keys: frozenset[Name] = frozenset()
    cleared: int = 0
    """The tick of the latest clear."""
    cleared_by: Operation | None = None
    """So that a clear is always a change, and must have a commit of its own host."""


def after(model: Model, operation: Operation, tick: int) -> Model | None:
    """The session once `operation` is done, or None if its caller was told something else."""
    told = operation.result if operation.error is None else type(operation.error)
    for answer, successor in _outcomes(model, operation, tick):
        if operation.fate is Fate.UNSURE or answer == told:
            return successor
    return None


def _outcomes(model: Model, operation: Operation, tick: int) -> list[tuple[Any, Model]]:
    stored = model.stored
    transcript, floor, checkpoints = stored
    covers = stored.checkpoint.covers

    def storing(**changes: Any) -> Model:
        return model._replace(stored=stored._replace(**changes))

    match operation.verb:
        case "get":
            return [(_last(stored.window, operation.limit), model)]
        case "open":
            handed = stored.checkpoint.names + _last(stored.tail, operation.limit)
            return [(sendable(handed), model)]
        case "transcript":
            return [(transcript[floor:], model)]
        case "status":
            return [((len(transcript), covers, floor), model)]
        case "add":
            key = {operation.names[0]} if operation.keyed else set()
            if key & model.keys:
                return [(None, model)]
            added = storing(transcript=transcript + operation.names)
            return [(None, added._replace(keys=model.keys | key))]
        case "write":
            view = operation.view
            assert view is not None
            # A clear that overlaps the turn's read may come before it or after it.
            may_accept = not (view.had_items and model.cleared > view.last_answer)
            may_refuse = model.cleared > view.began
            accepted = (None, storing(transcript=transcript + operation.names))
            return [accepted] * may_accept + [(SessionCleared, model)] * may_refuse
        case "pop" if not transcript:
            return [(None, model)]
        case "pop" if len(transcript) == floor:
            return [(OriginalsDropped, model)]
        case "pop":
            standing = tuple(c for c in checkpoints if c.covers < len(transcript))
            return [(transcript[-1], storing(transcript=transcript[:-1], checkpoints=standing))]
        case "clear" | "expire":
            return [(None, Model(keys=model.keys, cleared=tick, cleared_by=operation))]
        case "undo" if not checkpoints:
            return [(False, model)]
        case "undo" if covers == floor:
            return [(OriginalsDropped, model)]
        case "undo":
            return [(True, storing(checkpoints=checkpoints[:-1]))]
        case "drop":
            return [(covers - floor, storing(floor=covers, checkpoints=checkpoints[-1:]))]
    raise ValueError(f"{operation.verb} has no specification")


def _last(names: Names, limit: int | None) -> Names:
    return names if limit is None else names[max(0, len(names) - limit) :]
