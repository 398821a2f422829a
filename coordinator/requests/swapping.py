"""Take up a newer window in the middle of a run."""

from collections.abc import Sequence

from coordinator.core import spans
from coordinator.core.messages import Reading
from coordinator.dialects.envelopes import fingerprint
from coordinator.items.entry import NO_ID, PINNED, Entry, Kind


def swapped(
    entries: Sequence[Entry], held: Sequence[Entry], first: Reading, newer: Reading
) -> list[Entry]:
    """The entries, with the newer window in place of those that it has folded or deleted.

    That window has not been through the run's filter, so the filter's choices are kept: what
    it dropped stays out, and what it changed stays changed.
    """
    log, marks, began = newer.head.log, newer.head.marks, first.head
    boundary = max(newer.head.checkpoints.cut, began.checkpoints.cut)
    shown = {entry.id: entry for entry in entries}
    own_copies = {entry.id: entry for entry in held}
    private = spans.union(spans.union(marks.withheld, marks.unseen), marks.appended)

    base = []
    for entry in newer.entries:
        id = entry.id
        if id >= boundary:
            continue
        if id in shown:
            base.append(
                entry if id in own_copies and shown[id].body == own_copies[id].body else shown[id]
            )
        elif id not in own_copies and id not in marks.forms and not spans.holds(private, id):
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
