"""Adding to the transcript, and reading the session."""

from collections.abc import Sequence

from msgspec.structs import replace

from coordinator.core import messages as m
from coordinator.core import spans, triggers
from coordinator.core.context import Context
from coordinator.core.cuts import marked
from coordinator.core.records import Head
from coordinator.core.state import State
from coordinator.errors import HistoryChanged, InvalidInput, KeyReused
from coordinator.items.entry import ANY_API, Entry, narrowed
from coordinator.outcomes import DEATHS_BEFORE_WARNING, RUNS_KEEP_DYING, Status

KEY_BYTES = 16
"""Half for the key and half for the items."""
NAME_BYTES = KEY_BYTES // 2


def append(state: State, message: m.Append, context: Context) -> None:
    key = message.key
    if (key is not None and is_repeat(state.head.append_keys, key)) or not message.entries:
        return
    refuse_if_followed(state.head)
    stored = store(state, message.entries, context)
    state.amend(
        "marks", appended=spans.add(state.head.marks.appended, stored[0].id, stored[-1].id + 1)
    )
    if key is not None:
        room = context.limits.append_keys * KEY_BYTES
        state.change(append_keys=(state.head.append_keys + key)[-room:])
    triggers.notice_neglect(state, context)


def is_repeat(keys: bytes, key: bytes) -> bool:
    at = keys.find(key[:NAME_BYTES])
    if at < 0:
        return False
    if keys[at : at + KEY_BYTES] != key:
        raise KeyReused("this key was already used in this session, for other items")
    return True


def refuse_if_followed(head: Head) -> None:
    if head.followed is not None:
        raise InvalidInput(
            "this session follows a history that its caller owns, so it takes no appends or "
            "turns; use another session id, or clear it first"
        )


def refuse_if_question_deleted(head: Head, question: spans.Spans) -> None:
    """What a turn would store next answers its question, and may quote it."""
    if any_deleted(head, question):
        raise HistoryChanged(
            "this turn's question was deleted, or another item that it stands on, "
            "so the turn stores no more"
        )


def any_deleted(head: Head, ids: spans.Spans) -> bool:
    """Originals that were dropped live on in a summary, so they do not count."""
    return bool(spans.minus(spans.within(ids, head.log.floor), head.log.ids))


def store(
    state: State, entries: Sequence[Entry], context: Context, apis: int = ANY_API
) -> list[Entry]:
    """Number the entries and add them to the transcript."""
    head, log, now = state.head, state.head.log, context.now
    apis = narrowed(log.apis, apis, entries)
    stored = [
        replace(entry, id=id, key=id, time=now) for id, entry in enumerate(entries, log.next_id)
    ]
    stop = log.next_id + len(stored)
    log = replace(log, ids=spans.add(log.ids, log.next_id, stop), next_id=stop, apis=apis)
    incarnation = head.incarnation or context.new_id()
    state.head = replace(head, incarnation=incarnation, log=log, first_turns=())
    state.added += stored
    if state.loaded:
        state.window.extend(stored)
    return stored


def set_metadata(state: State, message: m.SetMetadata, context: Context) -> None:
    state.change(incarnation=state.head.incarnation or context.new_id(), first_turns=())
    state.metadata = message.encoded


def get_window(state: State, message: m.GetWindow, context: Context) -> m.Window:
    return m.Window(state.window.entries(message.limit), state.window.size)


def get_head(state: State, message: m.GetHead, context: Context) -> Head:
    return state.head


def get_status(state: State, message: m.GetStatus, context: Context) -> Status:
    head, window = state.head, state.window
    compaction, withheld = head.compaction, head.marks.withheld
    error = compaction.failure.error if compaction.failure else None
    lowering = head.size.lowerings.get(head.size.model)
    return Status(
        items=head.log.length,
        window_items=len(window.base) + len(window.tail),
        tokens=state.tokens,
        covers=head.checkpoints.covers,
        checkpoints=head.checkpoints.count,
        dropped=head.log.dropped,
        withheld=len(marked(window.entries(), withheld)) if withheld else 0,
        compacting=compaction.lease_left(context.now) > 0,
        last_skip=compaction.last_skip,
        last_error=RUNS_KEEP_DYING if head.runs.unanswered >= DEATHS_BEFORE_WARNING else error,
        usage=compaction.usage,
        last_write=(context.last_write or context.now) if head.exists else None,
        context_tokens=context.policy(head).context_tokens,
        shortened=head.size.shortened,
        lowered=lowering.outcome() if lowering and lowering.until > context.now else None,
        turn_usage=head.calls.usage,
        cleared_tokens=head.size.cleared.saved,
    )
