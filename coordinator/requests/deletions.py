"""Keep a run from sending what was deleted under it.

Where we make the request, the run takes up the window as it is now. It is stopped only if it may
also hold the deleted text somewhere that we cannot take it out of.
"""

from collections import Counter

from coordinator.core import spans
from coordinator.core.log import refuse_if_question_deleted
from coordinator.core.spans import Spans
from coordinator.dialects.envelopes import fingerprint
from coordinator.errors import HistoryChanged, SessionCleared
from coordinator.requests.cursor import Cursor
from coordinator.requests.request import Draft, WayIn
from coordinator.requests.sdk import question
from coordinator.requests.swapping import is_made_up

_CLEARED = "the session was cleared or deleted after this run read it"
_CHANGED = (
    "an item that this run holds was deleted from the session, and the run cannot go on without "
    "sending it again; what it has done so far is stored, so start a new run"
)


def refuse_deleted(cursor: Cursor, draft: Draft) -> None:
    """Before a request that we make from the draft."""
    if draft.way_in is WayIn.FOLLOW:
        return  # its caller owns the history, and decides what is in it
    if cursor.was_cleared:
        raise SessionCleared(_CLEARED)
    asked = question(cursor) if draft.way_in is WayIn.SDK else draft.question
    refuse_if_question_deleted(cursor.head, asked)
    if cursor.holds_deleted:  # the store did not give us the newer window
        raise HistoryChanged(_CHANGED)
    if _unaccounted_for(cursor, draft) and _has_unknown_items(cursor, draft):
        raise HistoryChanged(_CHANGED)


def refuse_to_go_on(cursor: Cursor) -> None:
    """Before a request that we will not see, which holds all that the run has."""
    if cursor.was_cleared:
        raise SessionCleared(_CLEARED)
    if cursor.reading.doubtful or _deleted(cursor):
        raise HistoryChanged(_CHANGED)


def _unaccounted_for(cursor: Cursor, draft: Draft) -> bool:
    """Whether the run had a deleted item that the draft does not show under its id."""
    if draft.way_in is not WayIn.SDK:
        return False  # nothing comes between a turn's entries and its draft
    if not (deleted := _deleted(cursor)) or cursor.reading.is_stale:
        return bool(deleted) or cursor.reading.doubtful
    # An item of another API may have become several, and each of them must be there.
    absent = Counter(e.id for e in cursor.held) - Counter(e.id for e in draft.entries)
    return any(id < 0 or spans.holds(deleted, id) for id in absent)


def _has_unknown_items(cursor: Cursor, draft: Draft) -> bool:
    """Those are where its text may be: a filter or a handoff can put one item into another, and a
    resumed run brings items that we no longer recognise."""
    others = (entry for entry in draft.entries if not is_made_up(entry))
    return not set(map(fingerprint, cursor.held)).issuperset(map(fingerprint, others))


def _deleted(cursor: Cursor) -> Spans:
    """Of all that the run read or wrote, as items or inside a summary."""
    log, run, newer = cursor.head.log, cursor.run, cursor.newer
    if log.rewritten <= max(run.revision, 0):
        return ()
    held_ids = spans.of(entry.id for entry in cursor.held if entry.id)
    if run.whole or cursor.reading.is_stale or spans.within(held_ids, stop=0):
        held_ids = spans.union(held_ids, spans.within(cursor.reading.head.log.ids, stop=run.read))
        if newer is not None:
            folded = spans.within(newer.head.log.ids, stop=newer.head.checkpoints.cut)
            held_ids = spans.union(held_ids, folded)
    dropped = cursor.reading.head.log.floor
    return spans.minus(spans.within(held_ids, max(dropped, 1)), log.ids)
