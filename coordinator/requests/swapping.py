"""Put a newer window, or a summary's originals, in place of the start of a run's entries."""

from collections.abc import Sequence

from coordinator.core import spans
from coordinator.core.messages import Reading
from coordinator.dialects.envelopes import fingerprint
from coordinator.dialects.writing import UNKNOWN_OUTCOME
from coordinator.items.entry import NO_ID, PINNED, Entry, Kind


def swapped(
    entries: Sequence[Entry],
    held: Sequence[Entry],
    first: Reading,
    newer: Reading,
    is_filtered: bool,
) -> list[Entry]:
    """The entries, with the newer window in place of those that it has folded or deleted.

    With `is_filtered` the entries have been through the run's filter, and that window has not. So
    the filter's choices are kept: what it dropped stays out, and what it changed stays changed.
    Nor does an item come in that some filter has hidden or changed, or that none has judged.
    """
    log, marks, began = newer.head.log, newer.head.marks, first.head
    boundary = max(newer.head.checkpoints.cut, began.checkpoints.cut)
    shown, own_copies = _by_id(entries), _by_id(held)
    private = spans.union(spans.union(marks.withheld, marks.unseen), marks.appended)

    base = []
    for entry in newer.entries:
        id = entry.id
        if id >= boundary:
            continue
        if id in shown:
            bodies = [[each.body for each in by_id.get(id, ())] for by_id in (shown, own_copies)]
            base += [entry] if bodies[0] == bodies[1] else shown[id]
        elif not is_filtered or not (
            id in own_copies or id in marks.forms or spans.holds(private, id)
        ):
            base.append(entry)

    # Where runs overlap, a later turn may have let the run's own request be folded.
    live = _live_request(entries, first.run.read, base)
    last_asked = [e.id for e in base if e.kind is Kind.USER][-1:]
    if live and live.id < boundary and spans.holds(log.ids, live.id) and last_asked != [live.id]:
        base = [*(entry for entry in base if entry.id != live.id), live]

    # Entries that are not the session's keep their places. But a run that was resumed after a
    # compaction may hold old history that we no longer recognise.
    fresh = not first.is_stale
    restored = set() if fresh else set(map(fingerprint, base))
    before: list[Entry] = []
    after: list[Entry] = []
    past_start = False
    for entry in entries:
        if entry.id == NO_ID and is_made_up(entry):
            continue  # it is made again, beside its call, if that is still there
        if entry.id != NO_ID:
            past_start = True
            if entry.id >= boundary and (entry.id >= log.next_id or spans.holds(log.ids, entry.id)):
                after.append(entry)
        elif entry.kind is Kind.COMPACTION:
            if after and log.rewritten <= first.run.revision:
                after.append(entry)
        elif past_start:
            if fingerprint(entry) not in restored:
                after.append(entry)
        elif fresh or entry.kind in PINNED:
            before.append(entry)
    return [*before, *base, *after]


def unfolded(entries: Sequence[Entry], originals: Sequence[Entry], reading: Reading) -> list[Entry]:
    """The entries, with the originals in place of the reading's checkpoint.

    What the checkpoint kept of them has been through the run's filter, so its choices stand.
    """
    cut, withheld = reading.head.checkpoints.cut, reading.head.marks.withheld
    if not any(entry.kind is Kind.COMPACTION and entry.id < 0 for entry in entries):
        return list(entries)  # the filter has dropped the summary, and with it all that it covers
    kept = {entry.id for entry in reading.entries if 0 < entry.id < cut}
    shown = _by_id([e for e in entries if e.id in kept and not spans.holds(withheld, e.id)])
    start = [e for old in originals for e in (shown.pop(old.id, ()) if old.id in kept else (old,))]
    carried = [entry for pieces in shown.values() for entry in pieces]
    first = next(index for index, entry in enumerate(entries) if entry.id != NO_ID)
    return [
        *entries[:first],
        *(entry for entry in carried if entry.kind in PINNED),
        *start,
        *(entry for entry in carried if entry.kind not in PINNED),
        *(entry for entry in entries[first:] if entry.id == NO_ID or entry.id >= cut),
    ]


def is_made_up(entry: Entry) -> bool:
    """Whether it is our result for a call that has none. A framework's copy holds it as an item."""
    return bool(entry.closes) and UNKNOWN_OUTCOME.encode() in entry.body


def _by_id(entries: Sequence[Entry]) -> dict[int, list[Entry]]:
    """An item of another API may have become several."""
    pieces: dict[int, list[Entry]] = {}
    for entry in entries:
        pieces.setdefault(entry.id, []).append(entry)
    return pieces


def _live_request(entries: Sequence[Entry], first_own: int, base: Sequence[Entry]) -> Entry | None:
    """The run's last user message, unless the service's own summary of the run is in `base`."""
    for entry in reversed(entries):
        if (entry.kind, entry.id) == (Kind.COMPACTION, NO_ID) and any(
            e.kind is Kind.COMPACTION and fingerprint(e) == fingerprint(entry) for e in base
        ):
            return None
        if entry.kind is Kind.USER and entry.id >= first_own:
            return entry
    return None
