"""The rules for parts that are valid only after what came before them, or only so many times.

Thinking is bound to the whole request that it answered, and a citation counts that request's
documents. So a reply carries a checksum of its request, which later windows are held against.
"""

from collections.abc import Sequence
from zlib import crc32

from msgspec.structs import replace

from coordinator.dialects.envelopes import changed, fingerprint, if_anything_is_left
from coordinator.dialects.parts import Binding, Bound, bound
from coordinator.dialects.protocol import Conditions, Preamble
from coordinator.dialects.reading import content_of
from coordinator.items.entry import SHORTENED, THINKS, Entry, Kind

MOST_CACHE_MARKERS = 4

_START = 1
"""A checksum starts here, since zero means that an entry's prefix is not known."""
_BITS = 32
"""Those of `Entry.prefix` that are for the messages. Higher ones are for the preamble."""
_CITATIONS, _CACHE_MARKER = b'"citations":[{', b'"cache_control"'
_RARE_FIELDS = (_CITATIONS, _CACHE_MARKER)


def preamble_of(options: object) -> Preamble:
    """From a request's instructions and tools."""
    text = str(options)
    return Preamble(
        crc32(text.encode(errors="replace")) or _START, text.count("'cache_control': {")
    )


def stamped(
    reply: Sequence[Entry], request: Sequence[Entry], preamble: Preamble
) -> Sequence[Entry]:
    if not any(entry.traits & THINKS or _cites(entry) for entry in reply):
        return reply
    checksum = _START + preamble.is_lowered
    # What follows the service's own summary in a reply is bound to that alone.
    for entry in [e for e in reply if e.kind is Kind.COMPACTION] or request:
        checksum = crc32(fingerprint(entry), checksum)
    return [replace(entry, prefix=preamble.checksum << _BITS | checksum) for entry in reply]


def citations_have_their_sources(window: list[Entry], conditions: Conditions) -> list[Entry]:
    if not _mentioning(_CITATIONS, window):
        return window
    checksum, next_id, is_whole = _START + conditions.preamble.is_lowered, 1, True
    checked: list[Entry] = []
    for entry in window:
        is_whole = is_whole and entry.id == next_id and not entry.traits & SHORTENED
        stands = entry.prefix % 2**_BITS == checksum if entry.prefix else is_whole
        for kept in _without(Binding.CITATION, entry) if not stands and _cites(entry) else (entry,):
            checksum = crc32(fingerprint(kept), checksum)
            checked.append(kept)
        next_id = entry.id + 1
    return checked


def _cites(entry: Entry) -> bool:
    return _CITATIONS in entry.body


def may_be_marked(window: list[Entry]) -> list[int]:
    """The indexes of the entries that may have a cache marker."""
    return _mentioning(_CACHE_MARKER, window)


def _mentioning(field: bytes, window: list[Entry]) -> list[int]:
    """Each body is searched in vain only once, since a window may hold megabytes."""
    bit, found = 1 << _RARE_FIELDS.index(field), []
    for index in [index for index, entry in enumerate(window) if not entry.lacks & bit]:
        if field in window[index].body:
            found.append(index)
        else:
            window[index].lacks |= bit
    return found


def thinking_has_its_prefix(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """The oldest thinking may go, but there can be no gap in it."""
    if not any(entry.traits & THINKS for entry in window):
        return window
    checksum, stale, altered = _START + conditions.preamble.is_lowered, 0, conditions.has_gap
    preamble = conditions.preamble.checksum
    for index, entry in enumerate(window):
        if entry.traits & THINKS:
            its_preamble, its_checksum = divmod(entry.prefix, 2**_BITS)
            moved = its_checksum != checksum if entry.prefix else altered
            if moved or (preamble and its_preamble not in (0, preamble)):
                stale = index + 1
        checksum = crc32(fingerprint(entry), checksum)
        altered = altered or entry.id <= 0 or bool(entry.traits & SHORTENED)
    older: list[Entry] = []
    for entry in window[:stale]:
        older += _without(Binding.THINKING, entry) if entry.traits & THINKS else (entry,)
    return [*older, *window[stale:]]


def _without(kind: Binding, entry: Entry) -> list[Entry]:
    content = content_of(entry)
    content.remove(bound(kind, content.parts))
    return if_anything_is_left(entry, content.item)


def few_cache_markers(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """A marker on each turn's message adds up, so only the newest stay.

    One that lasts an hour cannot follow one that lasts five minutes.
    """
    room, lasting_follows = MOST_CACHE_MARKERS - conditions.preamble.cache_markers, False
    marked = may_be_marked(window)
    window = list(window)
    for index in reversed(marked):
        content, spare = content_of(window[index]), []
        for marker in reversed(bound(Binding.CACHE_MARKER, content.parts)):
            if room <= 0 or (lasting_follows and not _lasts(marker)):
                spare.append(marker)
            else:
                room, lasting_follows = room - 1, _lasts(marker)
        if spare:
            content.remove(spare)
            window[index] = changed(window[index], content.item)
    return window


def _lasts(marker: Bound) -> bool:
    return marker.slot is not None and "1h" in str(marker.slot[0][marker.slot[1]])
