"""A session as a sequence of turns and checkpoints."""

from collections import Counter
from itertools import chain, pairwise

import msgspec

from coordinator import Archive, Usage
from coordinator.core import spans
from coordinator.grammars.payloads import Item

EXCERPT_CHARACTERS = 200


class TurnEntry(msgspec.Struct, tag="turn"):
    """A user message and what followed it. A checkpoint inside a turn splits it in two."""

    start: int
    """Positions in the transcript, from zero. `stop` is exclusive."""
    stop: int
    user: str
    assistant: str
    others: dict[str, int]
    """Tools by name, and other items by type."""
    withheld: int


class CheckpointEntry(msgspec.Struct, tag="checkpoint"):
    covers: int
    made_at: float
    tokens_before: int
    tokens_after: int
    usage: Usage


def timeline(archive: Archive) -> list[TurnEntry | CheckpointEntry]:
    state, items = archive.state, archive.items
    assert state is not None
    serials = chain.from_iterable(range(*bounds) for bounds in spans.ranges(state.serials))
    withheld = [spans.holds(state.withheld, serial) for serial in serials]
    cuts = {0, len(items)}
    cuts.update(at for at, item in enumerate(items) if item.get("role") == "user")
    cuts.update(saved.covers - state.dropped for saved in state.checkpoints)
    turns = [
        _turn(state.dropped + start, items[start:stop], sum(withheld[start:stop]))
        for start, stop in pairwise(sorted(cuts))
    ]
    checkpoints = [
        CheckpointEntry(c.covers, c.made_at, c.tokens_before, c.tokens_after, c.usage)
        for c in state.checkpoints
    ]
    entries: list[TurnEntry | CheckpointEntry] = [*checkpoints, *turns]
    return sorted(entries, key=lambda e: e.start if isinstance(e, TurnEntry) else e.covers)


def _turn(start: int, items: list[Item], withheld: int) -> TurnEntry:
    said = {"user": "", "assistant": ""}
    others: Counter[str] = Counter()
    for item in items:
        kind = str(item.get("role") or item.get("name") or item.get("type") or "item")
        if kind in said:
            said[kind] = " ".join(_text(item.get("content"))[:EXCERPT_CHARACTERS].split())
        elif not kind.endswith("_output"):
            others[kind] += 1
    stop = start + len(items)
    return TurnEntry(start, stop, said["user"], said["assistant"], dict(others), withheld)


def _text(content: object) -> str:
    match content:
        case str(text) | {"text": str(text)}:
            return text
        case {"type": str(kind)}:
            return f"<{kind}>"
        case list(parts):
            return " ".join(map(_text, parts))
    return ""
