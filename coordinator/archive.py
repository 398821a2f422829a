"""A whole session as JSON, to move it between stores."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.messages import Restore
from coordinator.core.records import NO_CHECKPOINT, Checkpoint, CheckpointRef, Head
from coordinator.errors import InvalidInput
from coordinator.items.encoding import encode_items
from coordinator.items.entry import Entry, Item, decode_item
from coordinator.items.replay import Style
from coordinator.limits import Limits
from coordinator.usage import NO_USAGE, Usage

Serial = Annotated[int, msgspec.Meta(gt=-(2**53), lt=2**53)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class ArchivedCheckpoint(msgspec.Struct, frozen=True):
    covers: Count
    items: list[Item]
    serials: list[Serial]
    made_at: float
    tokens_before: Count
    tokens_after: Count
    usage: Usage


class ArchivedState(msgspec.Struct, frozen=True, omit_defaults=True):
    """A serial names an item. Sets of them are the flat bounds of half-open ranges."""

    serials: tuple[Serial, ...]
    """Of the archive's items, in order."""
    dropped: Count = 0
    checkpoints: tuple[ArchivedCheckpoint, ...] = ()
    withheld: tuple[Serial, ...] = ()
    pending: tuple[Serial, ...] = ()
    loose: tuple[Serial, ...] = ()
    omit_reasoning_ids: bool = False
    unstored: bool = False
    usage: Usage = NO_USAGE


class Archive(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of an export. Without `state`, it is a plain transcript."""

    session_id: str
    items: list[Any]
    state: ArchivedState | None = None


def pack(
    session_id: str, head: Head, rows: Sequence[tuple[int, Item]], chain: Sequence[Checkpoint]
) -> Archive:
    checkpoints = tuple(
        ArchivedCheckpoint(
            covers=checkpoint.ref.covers,
            items=[decode_item(body) for _, body in checkpoint.items],
            serials=[serial for serial, _ in checkpoint.items],
            made_at=checkpoint.made_at,
            tokens_before=checkpoint.tokens_before,
            tokens_after=checkpoint.tokens_after,
            usage=checkpoint.usage,
        )
        for checkpoint in chain
    )
    state = ArchivedState(
        serials=spans.of(serial for serial, _ in rows),
        dropped=head.floor,
        checkpoints=checkpoints,
        withheld=head.withheld,
        pending=head.pending,
        loose=head.loose,
        omit_reasoning_ids=head.style.omit_reasoning_ids,
        unstored=head.style.unstored,
        usage=head.usage,
    )
    return Archive(session_id, [item for _, item in rows], state)


def unpack(archive: Archive, limits: Limits) -> Restore:
    entries = encode_items(archive.items, limits)
    everything = spans.add((), 1, len(entries) + 1)
    state = archive.state or ArchivedState(serials=everything, loose=everything)
    _check(state, len(entries))
    serials = [s for start, stop in spans.ranges(state.serials) for s in range(start, stop)]
    used = [0, *serials, *state.withheld, *state.pending, *state.loose]

    chain: list[Checkpoint] = []
    ref = NO_CHECKPOINT
    for number, saved in enumerate(state.checkpoints, 1):
        base = _numbered(encode_items(saved.items, limits), saved.serials)
        parent, ref = ref, CheckpointRef(number, number, saved.covers)
        figures = (saved.made_at, saved.tokens_before, saved.tokens_after, saved.usage)
        chain.append(Checkpoint(ref, parent, *figures, [(e.serial, e.body) for e in base]))
        used += saved.serials
    head = Head(
        length=state.dropped + len(entries),
        next_serial=max(used) + 1,
        last_made=min(used),
        floor=state.dropped,
        first_checkpoint=1 if state.dropped else 0,
        checkpoint=ref,
        withheld=state.withheld,
        pending=state.pending,
        loose=state.loose,
        style=Style(state.omit_reasoning_ids, state.unstored),
        usage=state.usage,
    )
    return Restore(head, _numbered(entries, serials), chain)


def _numbered(entries: Sequence[Entry], serials: Sequence[int]) -> list[Entry]:
    return [replace(entry, serial=serial) for entry, serial in zip(entries, serials, strict=True)]


def _check(state: ArchivedState, count: int) -> None:
    for name in ("serials", "withheld", "pending", "loose"):
        bounds = getattr(state, name)
        if len(bounds) % 2 or not _rises(bounds):
            raise InvalidInput(f"state.{name} must hold rising pairs of bounds")
    numbered = sum(stop - start for start, stop in spans.ranges(state.serials))
    if numbered != count or not _rises([0, *state.serials]):
        raise InvalidInput("state.serials must give each item a positive serial")
    covers = [checkpoint.covers for checkpoint in state.checkpoints]
    if not _rises([0, *covers, state.dropped + count + 1]):
        raise InvalidInput(
            "each checkpoint must cover more items than the last, and no more than exist"
        )
    if state.dropped and covers[:1] != [state.dropped]:
        raise InvalidInput("the first checkpoint must cover exactly the dropped items")
    if any(len(saved.items) != len(saved.serials) for saved in state.checkpoints):
        raise InvalidInput("a checkpoint must have one serial for each item")


def _rises(numbers: Sequence[int]) -> bool:
    return all(low < high for low, high in pairwise(numbers))
