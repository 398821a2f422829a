"""Carry the latest call of some tools past a cut. Pure.

The compactor is sent such a call like any other. The window then keeps it too, as it was sent: in
the form that the model was shown, and through `Policy.input_filter`.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from coordinator.compaction.selection import Selection
from coordinator.core import spans
from coordinator.core.messages import Assignment
from coordinator.items.entry import NO_ID, SHORTENED, Entry, Kind, tokens_of
from coordinator.requests.clipping import preview
from coordinator.requests.latest import CONTEXT_SHARE, KeptCall, KeptTools
from coordinator.requests.shortening import PREVIEW_TOKENS


def with_latest_calls(
    chosen: Selection, tools: KeptTools, assignment: Assignment, context_tokens: float
) -> tuple[Sequence[Entry], set[int]]:
    """The prefix with those calls as they were sent, and all the indexes to carry."""
    sent, room = chosen.sent, context_tokens * CONTEXT_SHARE
    window = [*sent, *_shown_after(chosen.prefix, assignment)] if any(tools) else []
    calls = [call for call in tools.calls_in(window) if max(call.needed) < len(sent)]
    if not calls:
        return chosen.prefix, chosen.carry
    sent, own = _with_ids(chosen), {index for call in calls for index in call.own}
    kept: dict[int, Entry] = {}
    for call in calls:
        more = kept | _versions(call, sent, own)
        if tokens_of(more.values()) <= room and all(sent[index].id for index in call.own):
            kept = more

    by_id: dict[int, list[Entry]] = defaultdict(list)
    for index in sorted(kept):  # an item of another API may have become several
        by_id[kept[index].id].append(kept[index])
    prefix: list[Entry] = []
    carry: set[int] = set()
    for index, entry in enumerate(chosen.prefix):
        versions = by_id.get(entry.id, ()) if entry.id != NO_ID else ()
        if versions or index in chosen.carry:
            carry.update(range(len(prefix), len(prefix) + max(len(versions), 1)))
        prefix += [entry if v.body == entry.body else replace(v, key=0) for v in versions] or [
            entry
        ]
    return prefix, carry


def without_latest_calls(entries: list[Entry], tools: KeptTools) -> list[Entry]:
    kept = {index for call in tools.calls_in(entries) for index in call.needed}
    return [entry for index, entry in enumerate(entries) if index not in kept]


def _shown_after(prefix: Sequence[Entry], assignment: Assignment) -> list[Entry]:
    """What follows the cut, where a newer call may be."""
    head, cut = assignment.head, max((entry.id for entry in prefix), default=0) + 1
    shown = spans.minus(spans.within(head.log.ids, cut), head.marks.withheld)
    tail = (*assignment.entries, *assignment.spared)
    return [entry for entry in tail if spans.holds(shown, entry.id)]


def _versions(call: KeptCall, sent: Sequence[Entry], own: set[int]) -> dict[int, Entry]:
    """The output of another call in the same message must stay too, but the summary has it."""
    versions = {index: sent[index] for index in call.needed}
    for index, entry in versions.items():
        if index not in own and entry.kind is Kind.OUTPUT and entry.tokens > PREVIEW_TOKENS:
            shorter = preview(entry, PREVIEW_TOKENS)
            versions[index] = replace(shorter, traits=shorter.traits & ~SHORTENED)
    return versions


def _with_ids(chosen: Selection) -> list[Entry]:
    """A call or output that `input_filter` changed has lost its id, but is known by its links."""
    known = {entry.id for entry in chosen.sent}
    ids: dict[object, list[int]] = defaultdict(list)
    for index, entry in enumerate(chosen.prefix):
        if (entry.opens or entry.closes) and index not in chosen.carry and entry.id not in known:
            ids[entry.opens, entry.closes].append(entry.id)
    named = []
    for entry in reversed(chosen.sent):
        same = ids[entry.opens, entry.closes] if entry.id == NO_ID else None
        named.append(replace(entry, id=same.pop()) if same else entry)
    return named[::-1]
