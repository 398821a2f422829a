"""A session as a sequence of turns and checkpoints."""

from collections import Counter
from itertools import pairwise, repeat

import msgspec

from coordinator import Archive, Original, Usage
from coordinator.cli.items import extras, is_result, label, said
from coordinator.core import spans
from coordinator.core.spans import Spans


class TurnEntry(msgspec.Struct, tag="turn"):
    """A user message and what followed it. A checkpoint inside a turn splits it in two."""

    start: int
    """Positions in the transcript, from zero. `stop` is exclusive."""
    stop: int
    ids: list[int]
    time: float | None
    """Of its first item."""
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
    rows = zip(spans.members(state.serials), state.times or repeat(None), items, strict=False)
    originals = [
        Original(id, position, time, item)
        for position, (id, time, item) in enumerate(rows, state.dropped)
    ]
    cuts = {0, len(items)}
    cuts.update(at for at, item in enumerate(items) if label(item) == "user")
    cuts.update(saved.covers - state.dropped for saved in state.checkpoints)
    turns = [_turn(originals[start:stop], state.withheld) for start, stop in pairwise(sorted(cuts))]
    checkpoints = [
        CheckpointEntry(c.covers, c.made_at, c.tokens_before, c.tokens_after, c.usage)
        for c in state.checkpoints
    ]
    entries: list[TurnEntry | CheckpointEntry] = [*checkpoints, *turns]
    return sorted(entries, key=lambda e: e.start if isinstance(e, TurnEntry) else e.covers)


def _turn(originals: list[Original], withheld: Spans) -> TurnEntry:
    words = {"user": "", "assistant": ""}
    others: Counter[str] = Counter()
    for original in originals:
        kind = label(original.item)
        if kind in words:
            words[kind] = said(original.item) or words[kind]
        elif not is_result(original.item):
            others[kind] += 1
        others.update(extras(original.item))
    ids, first = [original.id for original in originals], originals[0]
    hidden = sum(spans.holds(withheld, id) for id in ids)
    stop = first.position + len(ids)
    return TurnEntry(
        first.position,
        stop,
        ids,
        first.time,
        words["user"],
        words["assistant"],
        dict(others),
        hidden,
    )
