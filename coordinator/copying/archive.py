"""A whole session as JSON, to move it between stores."""

from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import Annotated, Any
from zlib import crc32

import msgspec
from msgspec.structs import replace

from coordinator.arguments import check_pin, encode_metadata
from coordinator.copying.importing import ChainBuilder, settled_apis
from coordinator.core import spans
from coordinator.core.messages import Restore
from coordinator.core.pins import check_limits
from coordinator.core.records import (
    FORM_KEYS,
    PIN_KEYS,
    Calls,
    Compaction,
    Followed,
    Form,
    Head,
    Log,
    Marks,
    Pin,
    Pins,
    Runs,
)
from coordinator.core.state import Row
from coordinator.dialects.encoding import encode_items
from coordinator.errors import InvalidInput
from coordinator.items.bodies import Item, item_of, items_of
from coordinator.items.entry import ANY_API, Entry, Style
from coordinator.limits import Limits
from coordinator.requests.pinning import tokens_for
from coordinator.runtime.reading import Snapshot
from coordinator.usage import NO_USAGE, Usage

Serial = Annotated[int, msgspec.Meta(gt=-(2**53), lt=2**53)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
Time = Annotated[float, msgspec.Meta(ge=0, lt=2**53)]


class ArchivedCheckpoint(msgspec.Struct, frozen=True):
    covers: Count
    items: list[Item]
    serials: list[Serial]
    made_at: float
    tokens_before: Count
    tokens_after: Count
    usage: Usage


class ArchivedForm(msgspec.Struct, frozen=True, omit_defaults=True):
    """An item as the model was shown it."""

    serial: Serial
    item: Item
    ours: bool = False


class ArchivedPin(msgspec.Struct, frozen=True):
    name: str
    text: str
    place: Serial
    """It stands after the items below this serial."""


class ArchivedState(msgspec.Struct, frozen=True, omit_defaults=True):
    """A serial is an item's id. Sets of them are the flat bounds of half-open ranges."""

    serials: tuple[Serial, ...]
    """Of the archive's items, in order."""
    dropped: Count = 0
    checkpoints: tuple[ArchivedCheckpoint, ...] = ()
    withheld: tuple[Serial, ...] = ()
    pending: tuple[Serial, ...] = ()
    appended: tuple[Serial, ...] = msgspec.field(default=(), name="loose")
    omit_reasoning_ids: bool = False
    unstored: bool = False
    usage: Usage = NO_USAGE
    times: tuple[Time | None, ...] = ()
    forms: tuple[ArchivedForm, ...] = ()
    followed: bool = False
    pins: tuple[ArchivedPin, ...] = ()
    turn_usage: Usage = NO_USAGE


class Archive(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of an export. Without `state`, it is a plain transcript."""

    session_id: str
    items: list[Any]
    state: ArchivedState | None = None
    metadata: dict[str, Any] = {}


def pack(snapshot: Snapshot) -> ArchivedState:
    head, marks = snapshot.head, snapshot.head.marks
    originals = snapshot.entries(spans.members(head.log.ids))
    checkpoints = []
    for checkpoint in snapshot.checkpoints():
        base = snapshot.entries(checkpoint.window())
        figures = (checkpoint.tokens_before, checkpoint.tokens_after, checkpoint.usage)
        ids = [entry.id for entry in base]
        checkpoints.append(
            ArchivedCheckpoint(checkpoint.covers, items_of(base), ids, checkpoint.made_at, *figures)
        )
    forms = snapshot.entries(form.key for form in marks.forms.values())
    return ArchivedState(
        serials=head.log.ids,
        dropped=head.log.dropped,
        checkpoints=tuple(checkpoints),
        withheld=marks.withheld,
        pending=marks.unseen,
        appended=marks.appended,
        omit_reasoning_ids=head.runs.style.omit_reasoning_ids,
        unstored=head.runs.style.unstored,
        usage=head.compaction.usage,
        times=tuple(e.time for e in originals) if any(e.time for e in originals) else (),
        forms=tuple(ArchivedForm(e.id, item_of(e), marks.forms[e.id].ours) for e in forms),
        followed=head.followed is not None,
        turn_usage=head.calls.usage,
        pins=tuple(ArchivedPin(pin.name, pin.text, pin.place) for pin in snapshot.pins()),
    )


def unpack(archive: Archive, limits: Limits) -> Restore:
    entries = encode_items(archive.items, limits)
    everything = spans.add((), 1, len(entries) + 1)
    state = archive.state or ArchivedState(serials=everything, appended=everything)
    _check(state, len(entries))
    placed = zip(entries, spans.members(state.serials), state.times or repeat(None), strict=False)
    originals = [replace(entry, id=id, key=id, time=time) for entry, id, time in placed]
    used = [0, *state.serials, *state.withheld, *state.pending, *state.appended]
    used += (serial + (serial > 0) for saved in state.checkpoints for serial in saved.serials)
    next_id = max(*used, state.dropped + 1)
    floor = (state.serials[0] if state.serials else next_id) if state.dropped else 0
    log = Log(state.serials, next_id, floor=floor, dropped=state.dropped)

    rows: list[Row] = [*originals]
    chain, apis = ChainBuilder(log, min(used)), settled_apis(ANY_API, originals)
    for saved in state.checkpoints:
        base = _numbered(encode_items(saved.items, limits), saved.serials)
        figures = (saved.made_at, saved.tokens_before, saved.tokens_after, saved.usage)
        rows += chain.add(saved.covers, base, *figures)
        apis = settled_apis(apis, base)
    forms = {}
    for key, form in enumerate(state.forms, FORM_KEYS):
        [entry] = encode_items([form.item], limits)
        rows.append(replace(entry, id=form.serial, key=key))
        forms[form.serial] = Form(key, crc32(entry.body), form.ours)
    pins = _pins(state.pins, next_id, limits)
    rows += pins
    head = Head(
        log=replace(log, apis=apis),
        checkpoints=chain.checkpoints,
        marks=Marks(
            state.appended, state.pending, 0, state.withheld, forms, FORM_KEYS + len(state.forms)
        ),
        runs=Runs(Style(state.omit_reasoning_ids, state.unstored)),
        compaction=Compaction(usage=state.usage),
        calls=Calls(usage=state.turn_usage),
        followed=Followed() if state.followed else None,
        pins=Pins(spans.of(pin.key for pin in pins), PIN_KEYS + len(pins)),
    )
    return Restore(head, rows, encode_metadata(archive.metadata, limits))


def _pins(saved: Sequence[ArchivedPin], next_id: int, limits: Limits) -> list[Pin]:
    pins = []
    for key, pin in enumerate(saved, PIN_KEYS):
        check_pin(pin.name, pin.text)
        # The ids of deleted items at the end are used again, and the pin came before those.
        place = min(pin.place, next_id)
        pins.append(Pin(key, pin.name, pin.text, tokens_for(pin.name, pin.text), place))
    if len({pin.name for pin in pins}) < len(pins):
        raise InvalidInput("state.pins must give each name only once")
    check_limits(pins, limits)
    return pins


def _numbered(entries: Sequence[Entry], serials: Sequence[int]) -> list[Entry]:
    return [replace(entry, id=serial) for entry, serial in zip(entries, serials, strict=True)]


def _check(state: ArchivedState, count: int) -> None:
    for name in ("serials", "withheld", "pending", "appended"):
        bounds = getattr(state, name)
        if len(bounds) % 2 or not _rises(bounds):
            raise InvalidInput(f"state.{name} must hold rising pairs of bounds")
    if state.times and len(state.times) != count:
        raise InvalidInput("state.times must give each item a time")
    if spans.count(state.serials) != count or not _rises([0, *state.serials]):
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
