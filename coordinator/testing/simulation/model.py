"""A session as one caller at a time would find it: the specification of each call."""

from collections.abc import Iterator
from operator import eq
from typing import Any, NamedTuple

from coordinator.errors import (
    HistoryChanged,
    InvalidInput,
    OriginalsDropped,
    SessionCleared,
    TurnTakenOver,
)
from coordinator.testing.simulation.history import Fate, History, Operation, Stored, TurnRecord
from coordinator.testing.simulation.names import (
    Name,
    Names,
    comparable,
    erased_with,
    sendable,
    slot_of,
)

READS = frozenset({"get", "open", "read", "transcript", "status", "pins"})
DELETES = frozenset({"pop", "truncate", "erase", "clear", "delete", "expire", "drop"})
WRITES = DELETES | {"add", "write", "follow", "undo", "fork", "pin", "unpin"}


class Model(NamedTuple):
    stored: Stored = Stored()
    keys: frozenset[Name] = frozenset()
    cleared: int = 0
    """The tick at which it last started anew."""
    cleared_by: Operation | None = None
    """So that a clear is always a change, and must have a commit of its own host."""

    def storing(self, **changes: Any) -> "Model":
        return self._replace(stored=self.stored._replace(exists=True, **changes))


Outcome = tuple[Any, Model]
"""An answer, and the session afterwards."""


def after(model: Model, operation: Operation, tick: int, history: History) -> list[Model]:
    """What the session may be once `operation` is done, given what its caller was told."""
    told = operation.result if operation.error is None else type(operation.error)
    return [
        successor
        for answer, successor in _outcomes(model, operation, tick, history)
        if operation.fate is Fate.UNSURE or operation.silent or answer == told
    ]


def _outcomes(model: Model, operation: Operation, tick: int, history: History) -> list[Outcome]:
    stored = model.stored
    transcript, floor, checkpoints, exists, pins = stored
    covers = stored.checkpoint.covers

    match operation.verb:
        case "get":
            return [(_last(stored.window, operation.limit), model)]
        case "read":
            # A reader's stub cannot be told from a clamped copy that a checkpoint retains.
            whole = [name.removesuffix("~") for name in _last(stored.window, operation.limit)]
            return [(sendable(whole), model)]
        case "open":
            handed = stored.checkpoint.names + _last(stored.tail, operation.limit)
            return [(comparable(sendable(handed, open_calls=True), operation.mixed), model)]
        case "transcript":
            return [(transcript[floor:], model)]
        case "status":
            return [((len(transcript), covers, floor), model)]
        case "pins":
            return [(pins, model)]
        case "pin" | "unpin":
            others = tuple(pin for pin in pins if slot_of(pin) != slot_of(operation.pin))
            if operation.verb == "pin":
                refused: list[Outcome] = [(InvalidInput, model)] * operation.may_not_fit
                return [(None, model.storing(pins=(*others, operation.pin))), *refused]
            return [(others != pins, model._replace(stored=stored._replace(pins=others)))]
        case "add":
            key = {operation.names[0]} if operation.keyed else set()
            if key & model.keys:
                return [(None, model)]
            added = model.storing(transcript=transcript + operation.names)
            return [(None, added._replace(keys=model.keys | key))]
        case "write":
            return list(_write(model, operation, history))
        case "follow":
            return [(None, followed) for followed in _follow(model, operation, tick)]
        case "pop" if not transcript:
            return [(None, model)]
        case "pop" if len(transcript) == floor:
            return [(OriginalsDropped, model)]
        case "pop":
            return [(transcript[-1], model._replace(stored=_without(stored, transcript[-1:])))]
        case "truncate" | "erase":
            return [
                (found, model) if isinstance(found, type) else _remove(model, operation.verb, found)
                for found in _find(stored, operation.id, history)
            ]
        case "fork":
            anew = Model(Stored(), model.keys, tick, operation)
            return [(InvalidInput, model)] * bool(transcript or pins) + [
                (copy, model) if isinstance(copy, type) else (None, anew._replace(stored=copy))
                for copy in _copies(operation, history)
                if isinstance(copy, type) or not (transcript or pins)
            ]
        case "clear" | "expire" if not exists:
            return [(None, model)]
        case "clear":
            return [(None, Model(Stored(exists=True), model.keys, tick, operation))]
        case "delete" if not exists:
            # A host that was in doubt about its own commit may take another's deletion for it.
            return [(False, model), (True, model)]
        case "delete" | "expire":
            return [(True, Model(cleared=tick, cleared_by=operation))]
        case "undo" if not checkpoints:
            return [(False, model)]
        case "undo" if covers == floor:
            return [(OriginalsDropped, model)]
        case "undo":
            return [(True, model.storing(checkpoints=checkpoints[:-1]))]
        case "drop" if not checkpoints:
            return [(0, model)]
        case "drop":
            return [(covers - floor, model.storing(floor=covers, checkpoints=checkpoints[-1:]))]
    raise ValueError(f"{operation.verb} has no specification")


def _write(model: Model, operation: Operation, history: History) -> Iterator[Outcome]:
    view, stored = operation.view, model.stored
    assert view is not None
    grounds = history.originals(operation.grounds).difference(operation.names)
    lost = not grounds.union(filter(None, [view.question])).issubset(stored.transcript)
    # Once originals are dropped, a deleted item cannot be told from a dropped one. A resumed run
    # may not find its question.
    may_go_on = not lost or stored.floor > 0 or view.resumes is not None
    # A clear that overlaps the turn's read may come before it or after it.
    cleared = view.had_items and model.cleared > view.last_answer
    if may_go_on and (not cleared or _read_during_fork(model, view.last_answer, history)):
        yield None, model.storing(transcript=stored.transcript + operation.names)
    if model.cleared > view.began:
        yield SessionCleared, model
    if lost or not set(view.earlier).issubset(stored.transcript):
        yield HistoryChanged, model
    is_refused = operation.error or operation.silent
    if is_refused and not _may_stand_on(operation, history).issubset(stored.transcript):
        yield HistoryChanged, model
    if (turn := operation.turn) and is_refused:
        if _may_have_lost_claim(operation, turn, history):
            yield SessionCleared, model
        if turn.may_lapse:
            yield TurnTakenOver, model
    if view.resumes is not None and view.resumes not in stored.window:
        yield from ((SessionCleared, model), (InvalidInput, model))


def _read_during_fork(model: Model, read: int, history: History) -> bool:
    """A fork that goes in parts starts the session anew with the first of them."""
    fork = model.cleared_by
    return (
        fork is not None
        and fork.verb == "fork"
        and any(
            commit.partial and commit.session == fork.session and fork.began < commit.tick < read
            for commit in history.commits
        )
    )


def _may_have_lost_claim(write: Operation, turn: TurnRecord, history: History) -> bool:
    """A first turn's session goes unseen: by a delete, or with a turn that took over and failed."""
    session = turn.session
    if all(s.exists for s in history.states(session, turn.began, min(turn.read, write.ended))):
        return False
    return history.may_have_emptied(session, turn.began, write.ended) or (
        turn.may_lapse and any(turn.excludes(t) and t.began < write.ended for t in history.turns)
    )


def _may_stand_on(write: Operation, history: History) -> set[Name]:
    """What the run read, wrote or sent, of which a request may have left some out."""
    assert write.view is not None
    names, began = history.originals(write.shows or ()), write.view.began
    if turn := write.turn:
        began = turn.began
        names.update(name for call in turn.calls for name in call.names)
        # A turn that needs room reads again.
        read = write.ended if write.unfiltered else min(turn.read, write.ended)
        for state in history.states(turn.session, began, read):
            names.update(state.transcript)
    elif not write.grounds:
        return set()
    for state in history.states(write.session, began, write.ended):
        names.update(state.covered)
    return {name for name in names.difference(write.names) if name in history.ids}


def _follow(model: Model, operation: Operation, tick: int) -> Iterator[Model]:
    stored, names = model.stored, operation.names
    kept = [*map(eq, stored.transcript, names), False].index(False)
    if kept >= stored.floor:
        checkpoints = tuple(each for each in stored.checkpoints if each.covers <= kept)
        yield model.storing(transcript=names, checkpoints=checkpoints)
    if stored.floor:  # it cannot compare the history with originals that were dropped
        yield Model(Stored(names, exists=True, pins=stored.pins), model.keys, tick, operation)


def _find(stored: Stored, id: int | None, history: History) -> Iterator[Name | type[Exception]]:
    """The item with this id, or the error for it."""
    ids = history.ids
    for index, name in enumerate(stored.transcript):
        if ids.get(name) == id:
            yield name if index >= stored.floor else OriginalsDropped
            return
    # We never learn the id of an item that is deleted in the commit that would have stored it.
    yield from (name for name in stored.transcript[stored.floor :] if name not in ids)
    yield from [InvalidInput] + [OriginalsDropped] * bool(stored.floor)


def _remove(model: Model, verb: str, target: Name) -> Outcome:
    transcript, floor = model.stored.transcript, model.stored.floor
    gone = transcript[transcript.index(target) :]
    if verb == "erase":
        gone = erased_with(target, transcript[floor:])
    answer = gone if verb == "erase" else len(gone)
    return answer, model._replace(stored=_without(model.stored, gone))


def _without(stored: Stored, gone: Names) -> Stored:
    first = stored.transcript.index(gone[0])
    return stored._replace(
        transcript=tuple(name for name in stored.transcript if name not in gone),
        checkpoints=tuple(each for each in stored.checkpoints if each.covers <= first),
    )


def _copies(fork: Operation, history: History) -> Iterator[Stored | type[Exception]]:
    """A fork copies its source as that was at some moment of the call."""
    for source in history.states(fork.source, fork.began, fork.ended):
        if not source.exists:
            yield InvalidInput
        elif fork.id is None:
            yield source
        else:
            for found in _find(source, fork.id, history):
                if isinstance(found, type):
                    yield found
                else:
                    yield _without(source, source.transcript[source.transcript.index(found) :])


def _last(names: Names, limit: int | None) -> Names:
    return names if limit is None else names[max(0, len(names) - limit) :]
