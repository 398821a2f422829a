"""The rules of validity that several APIs share. They work on envelopes and parts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from zlib import crc32

from coordinator.dialects.envelopes import changed, fingerprint, if_anything_is_left
from coordinator.dialects.parts import Binding, Content, Linked, bound
from coordinator.dialects.protocol import Conditions, Rule
from coordinator.dialects.reading import content_of
from coordinator.items.bodies import encode_json
from coordinator.items.entry import LEFT_OUT, SHORTENED, THINKS, Entry, Kind
from coordinator.items.pairing import last_question, pair_calls

MOST_CACHE_MARKERS = 4

_LONGEST_STEM = 52
"""With a suffix, a call id stays within the 64 characters that services allow."""
_NO_PREFIX = 1
"""A checksum starts here, since zero means that an entry's prefix is not known."""


def for_each_item(api: int, mend: Callable[[Content], None]) -> Rule:
    """A rule that looks at one item at a time. It remembers the entries that needed no change."""

    def mended(entry: Entry) -> list[Entry]:
        mend(content := content_of(entry))
        if encode_json(content.item) == entry.body:
            entry.clean_for |= api
            return [entry]
        return [changed(entry, content.item)] if content.item else []

    def rule(window: list[Entry], conditions: Conditions) -> list[Entry]:
        if conditions.for_sdk:
            return window
        return [
            e for entry in window for e in ((entry,) if entry.clean_for & api else mended(entry))
        ]

    return rule


def results_follow_calls(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """Each result comes right after its call, and neither stands alone."""
    present = [entry for entry in window if not entry.traits & LEFT_OUT]
    pairs = pair_calls(present)
    asked = last_question(present) or 0
    broken: dict[int, list[str]] = defaultdict(list)
    for index, link in pairs.orphans:
        broken[index].append(link)
    for index, link in pairs.unanswered:
        paused = link.startswith("server_") and conditions.is_latest and index >= asked
        if not (paused or conditions.keep_open(present[index])):
            broken[index].append(link)

    place = {out: call for call, out, _ in pairs.answered if present[out].kind is Kind.OUTPUT}
    ordered: list[Entry] = []
    for index in sorted(range(len(present)), key=lambda index: place.get(index, index)):
        entry = present[index]
        ordered += _without_links(entry, broken[index]) if index in broken else (entry,)
    return ordered


def _without_links(entry: Entry, links: list[str]) -> list[Entry]:
    """Of calls that share an id, the first ones were answered."""
    content, spare = content_of(entry), Counter(links)
    linked = (part for part in reversed(content.parts) if isinstance(part, Linked))
    gone = []
    for part in linked:
        spare[part.link] -= 1
        gone += [part] * (spare[part.link] >= 0)
    content.remove(gone)
    return if_anything_is_left(entry, content.item)


def call_ids_are_unique(window: list[Entry], conditions: Conditions) -> list[Entry]:
    renamed = list(window)
    for call, output, link, unique, after in _repeated_ids(window):
        result = with_call_id(renamed[output], link, unique, output in after)
        if result is not renamed[output]:
            renamed[output] = result
            renamed[call] = with_call_id(renamed[call], link, unique, call in after)
    return renamed


def _repeated_ids(window: Sequence[Entry]) -> Iterator[tuple[int, int, str, str, tuple[int, ...]]]:
    """Each pair whose link an earlier pair has, a new id for it, and where that earlier pair is.

    The first pair keeps its id, so that a request starts as the one before it did.
    """
    links = [link for entry in window for link in entry.opens]
    taken = set(links)
    if len(taken) == len(links):
        return
    pairs = pair_calls(window)
    uses = Counter(link for _, link in pairs.unanswered)  # the caller will answer by that id
    first: dict[str, tuple[int, ...]] = {}
    for call, output, link in sorted(pairs.answered):
        uses[link] += 1
        family, _, call_id = link.partition(":")
        if uses[link] == 1:
            first[link] = (call, output)
        elif call_id:
            while f"{family}:{(unique := f'{call_id[:_LONGEST_STEM]}_{uses[link]}')}" in taken:
                uses[link] += 1
            yield call, output, link, unique, first.get(link, ())


def with_call_id(entry: Entry, link: str, call_id: str, skip: int = 0) -> Entry:
    """The entry with another id on one call or result. Unchanged if that id cannot be set."""
    content = content_of(entry)
    part = [p for p in content.parts if isinstance(p, Linked) and p.link == link][skip]
    if part.slot is None:
        return entry
    part.put(call_id)
    return changed(entry, content.item)


def prefix_of(entries: Sequence[Entry]) -> int:
    """The checksum that the reply to these entries carries."""
    checksum = _NO_PREFIX
    for entry in entries:
        checksum = crc32(fingerprint(entry), checksum)
    return checksum


def thinking_has_its_prefix(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """Thinking is bound to all that came before it. The oldest may go, but there can be no gap."""
    if not any(entry.traits & THINKS for entry in window):
        return window
    checksum, stale, altered = _NO_PREFIX, 0, conditions.has_gap
    for index, entry in enumerate(window):
        if entry.traits & THINKS and (entry.prefix != checksum if entry.prefix else altered):
            stale = index + 1
        checksum = crc32(fingerprint(entry), checksum)
        altered = altered or entry.id <= 0 or bool(entry.traits & SHORTENED)
    older: list[Entry] = []
    for entry in window[:stale]:
        older += without(Binding.THINKING, entry) if entry.traits & THINKS else (entry,)
    return [*older, *window[stale:]]


def without(kind: Binding, entry: Entry) -> list[Entry]:
    content = content_of(entry)
    content.remove(bound(kind, content.parts))
    return if_anything_is_left(entry, content.item)


def few_cache_markers(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """A marker on each turn's message adds up, so only the newest stay."""
    room = MOST_CACHE_MARKERS - 2  # the caller's `system` and `tools` may have one each
    marked = [index for index, entry in enumerate(window) if b'"cache_control"' in entry.body]
    window = list(window)
    for index in reversed(marked):
        content = content_of(window[index])
        markers = bound(Binding.CACHE_MARKER, content.parts)
        if len(markers) > room:
            content.remove(markers[: len(markers) - room])
            window[index] = changed(window[index], content.item)
        room = max(room - len(markers), 0)
    return window
