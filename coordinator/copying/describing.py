"""A session's checkpoints as a user is shown them. Pure."""

from coordinator.core import spans
from coordinator.core.records import Checkpoint
from coordinator.dialects.parts import words_of
from coordinator.dialects.reading import content_of
from coordinator.items.bodies import item_of, items_of
from coordinator.items.entry import Entry, Kind
from coordinator.outcomes import CheckpointInfo
from coordinator.requests.levels import readable_summary
from coordinator.requests.our_messages import is_acknowledgement, summary_in
from coordinator.runtime.reading import Snapshot


def described(snapshot: Snapshot) -> list[CheckpointInfo]:
    return [_described(checkpoint, snapshot) for checkpoint in snapshot.checkpoints()]


def _described(checkpoint: Checkpoint, snapshot: Snapshot) -> CheckpointInfo:
    window = snapshot.entries(checkpoint.window())
    texts = [_text_of(entry) for entry in window if entry.id < 0 and not is_acknowledgement(entry)]
    stored = spans.within(snapshot.head.log.ids, stop=checkpoint.cut)
    return CheckpointInfo(
        covers=checkpoint.covers,
        first_id=stored[0] if stored else None,
        last_id=stored[-1] - 1 if stored else None,
        made_at=checkpoint.made_at,
        tokens_before=checkpoint.tokens_before,
        tokens_after=checkpoint.tokens_after,
        usage=checkpoint.usage,
        encrypted=any(e.kind is Kind.COMPACTION and not readable_summary(e) for e in window),
        text="\n\n".join(filter(None, texts)) or None,
        items=items_of(window),
    )


def _text_of(entry: Entry) -> str:
    if entry.kind is Kind.COMPACTION:
        return readable_summary(entry)
    if (quoted := summary_in(item_of(entry))) is None:
        return words_of(content_of(entry).parts)
    summary, names = quoted
    return f"{summary}\n\nNames that tools touched: {', '.join(names)}" if names else summary
