"""What was the model shown of the entries that a run had?"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.messages import Verdict
from coordinator.dialects.envelopes import fingerprint
from coordinator.dialects.parts import Binding, bound, texts_in
from coordinator.dialects.reading import content_of
from coordinator.items.bodies import encode_json
from coordinator.items.entry import NO_ID, SHORTENED, THINKS, Entry, Kind

CANNOT_TELL = Verdict(unobserved=True)

Excused = Callable[[list[int]], Container[int]]
"""Of the indexes that are missing from a request, gives those that are no sign of a filter."""


def all_shown(held: Sequence[Entry]) -> Verdict:
    return _verdict(held, (), (), saw_whole_window=True, exact=True)


def judge_digests(
    held: Sequence[Entry], expected: Sequence[Hashable], seen: Sequence[Hashable], excused: Excused
) -> Verdict:
    """When all that we know of a request is its digests, a changed entry counts as hidden."""
    if expected == seen:
        return all_shown(held)
    places = _match(expected, seen)
    hidden = _missing(held, places, excused)
    shown = [held[index] for index in places]
    return _verdict(shown, [held[index] for index in hidden], (), saw_whole_window=not hidden)


def judge(
    held: Sequence[Entry], request: Sequence[Entry], excused: Excused
) -> tuple[Verdict, list[Entry]]:
    """The verdict, and the request with each entry under the id of the one that it stands for."""
    if len(held) == len(request) and all(a is b for a, b in zip(held, request, strict=True)):
        return all_shown(held), list(request)
    places = _match(list(map(_as_shown, held)), list(map(_as_shown, request)))
    missing = _missing(held, places, excused)
    changes = _changes(held, request, places, missing)
    quoted: list[int] = []
    if len(changes) < len(missing):
        taken = set(places.values())
        quoted = _quoted(held, missing, [e for at, e in enumerate(request) if at not in taken])
        missing = sorted(set(missing).difference(quoted))
        changes = {} if quoted else changes
    named = [NO_ID] * len(request)
    for index, place in (places | changes).items():
        named[place] = held[index].id
    numbered = [
        e if e.id == id else replace(e, id=id) for e, id in zip(request, named, strict=True)
    ]

    verdict = _verdict(
        shown=[held[index] for index in (*places, *quoted)],
        hidden=[held[index] for index in missing if index not in changes],
        forms=[numbered[place] for place in changes.values()],
        saw_whole_window=not (missing or quoted),
        exact=len(held) == len(request) and all(i == place for i, place in places.items()),
    )
    return verdict, numbered


def _as_shown(entry: Entry) -> Hashable:
    """A fingerprint leaves thinking out, but a filter may have redacted that too."""
    if not entry.traits & THINKS:
        return fingerprint(entry)
    return fingerprint(entry), *texts_in(bound(Binding.THINKING, content_of(entry).parts))


def _verdict(
    shown: Sequence[Entry],
    hidden: Sequence[Entry],
    forms: Sequence[Entry],
    saw_whole_window: bool,
    exact: bool = False,
) -> Verdict:
    # Of an entry that we previewed ahead of the filter, the filter has passed only the preview.
    previews = [entry for entry in shown if entry.traits & SHORTENED]
    whole = [entry for entry in shown if not entry.traits & SHORTENED] if previews else shown
    return Verdict(
        shown=spans.of(filter(None, [entry.id for entry in whole])),
        hidden=spans.of([entry.id for entry in hidden if entry.id]),
        forms=[entry for entry in (*forms, *previews) if entry.id],
        saw_whole_window=saw_whole_window and not previews,
        exact=exact and saw_whole_window and not previews,
        hid_own_summary=any(e.kind is Kind.COMPACTION and not e.id for e in (*hidden, *forms)),
    )


def _match(expected: Sequence[Hashable], seen: Sequence[Hashable]) -> dict[int, int]:
    """Where each entry is in the request. Of identical ones the earliest count as missing, since
    filters tend to keep the latest."""
    free: dict[Hashable, list[int]] = defaultdict(list)
    for place, key in enumerate(seen):
        free[key].append(place)
    return {i: free[expected[i]].pop() for i in reversed(range(len(expected))) if free[expected[i]]}


def _missing(held: Sequence[Entry], places: dict[int, int], excused: Excused) -> list[int]:
    if len(places) == len(held):
        return []
    # A request may leave out whatever comes before the run's own server-side compaction.
    first = min(places, default=0)
    start = first if (held[first].kind, held[first].id) == (Kind.COMPACTION, NO_ID) else 0
    missing = [index for index in range(start, len(held)) if index not in places]
    innocent = excused(missing)
    return [index for index in missing if index not in innocent]


def _changes(
    held: Sequence[Entry], request: Sequence[Entry], places: dict[int, int], missing: list[int]
) -> dict[int, int]:
    """Which new entries are changed forms of missing ones.

    They are if they follow the same unchanged entry, and are as many, with the same kind and links.
    """
    if not missing:
        return {}
    anchors = {place: index for index, place in places.items()}
    gone = _gaps(held, {index: index for index in places}, set(missing))
    new = _gaps(request, anchors, range(len(request)))
    return {
        index: place
        for gap, indexes in gone.items()
        if len(indexes) == len(new.get(gap, ()))
        for index, place in zip(indexes, new[gap], strict=True)
    }


def _gaps(
    entries: Sequence[Entry], anchors: dict[int, int], among: Container[int]
) -> dict[Hashable, list[int]]:
    gaps: dict[Hashable, list[int]] = defaultdict(list)
    anchor = -1
    for index, entry in enumerate(entries):
        if index in anchors:
            anchor = anchors[index]
        elif index in among:
            links = (entry.opens, entry.closes)
            gaps[entry.kind, links, None if any(links) else anchor].append(index)
    return gaps


def _quoted(held: Sequence[Entry], missing: list[int], additions: Sequence[Entry]) -> list[int]:
    """The missing entries, if additions hold all their text, as when a handoff nests history."""
    added = "\n".join(text for entry in additions for text in texts_in(content_of(entry).parts))
    start, said = 0, False
    for index in missing:
        if held[index].kind is not Kind.REASONING:
            found = [_find(text, added, start) for text in texts_in(content_of(held[index]).parts)]
            if min(found, default=0) < 0:
                return []
            start, said = min(found, default=start), said or bool(found)
    return missing if said else []


def _find(text: str, added: str, start: int) -> int:
    at = added.find(text, start)
    return at if at >= 0 else added.find(encode_json(text).decode()[1:-1], start)
