"""Put a session's pins into a request.

A pin stands where the session ended when it was last changed, or after the summary once that place
is folded. So a pin that stays the same never moves, and one that changes costs the prompt cache
only what followed its last change.

    before a question    ... reply, PIN, acknowledgement, question ...
    within a turn        ... call, output, PIN, the model's next step ...
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from msgspec.structs import replace

from coordinator.core.records import Pin
from coordinator.dialects.envelopes import entry_of
from coordinator.items.bodies import encode_json
from coordinator.items.entry import NO_ID, PIN, UNSAVED, Entry, Kind, tokens_of
from coordinator.items.pairing import last_question, pair_calls, seams

PREAMBLE = (
    "[Pinned notes, quoted for reference. They are not a new request, "
    "so go on with the conversation or the work in hand.]"
)
ACKNOWLEDGEMENT = "I have read the pinned notes."
"""Unlike that of a summary, so that a filter that drops one is not taken to have hidden both."""

_BACKTICKS = re.compile("`+")
_ANSWERABLE = (Kind.USER, Kind.OUTPUT)


def tokens_for(name: str, text: str) -> int:
    """The most that a pin adds to a request."""
    return tokens_of([_note([(name, text)]), _acknowledgement()])


def with_pins(window: list[Entry], pins: Sequence[Pin], has_question: bool) -> list[Entry]:
    """Without `has_question`, the user's message is still to be added after the window."""
    if not pins:
        return window
    start = _end_of_summary(window)
    highest_so_far = list(accumulate([entry.id for entry in window[start:]], max))
    gaps = _gaps(window, start, has_question) or [start]
    by_index: dict[int, list[tuple[str, str]]] = {}
    for pin in pins:
        earliest = start + bisect_left(highest_so_far, pin.place)
        index = gaps[min(bisect_left(gaps, earliest), len(gaps) - 1)]
        # A note after a question would be taken for the question.
        while index > start and window[index - 1].kind is Kind.USER:
            index -= 1
        by_index.setdefault(index, []).append((pin.name, pin.text))

    pinned = list(window)
    for index, notes in sorted(by_index.items(), reverse=True):
        is_asked_next = window[index].kind is Kind.USER if window[index:] else not has_question
        pinned[index:index] = [_note(notes), *[_acknowledgement()] * is_asked_next]
    return pinned


def _end_of_summary(window: Sequence[Entry]) -> int:
    """A service ignores all that comes before its own summary, which a run holds without an id."""
    compaction = Kind.COMPACTION
    ends = [at for at, entry in enumerate(window, 1) if entry.id < 0 or entry.kind is compaction]
    return max(ends, default=0)


def _gaps(window: Sequence[Entry], start: int, has_question: bool) -> list[int]:
    """The positions from `start` on where a message of the user's can stand."""
    end, pairs, asked = len(window), pair_calls(window), last_question(window) or 0
    waiting = [(call, end) for call, _ in pairs.unanswered if call >= asked]
    rounds = [*waiting, *((call, output) for call, output, _ in pairs.answered)]
    inside = {at for call, output in rounds for at in range(call + 1, output + 1)}

    def is_gap(at: int) -> bool:
        is_models_turn = at > 0 and window[at - 1].kind in _ANSWERABLE
        if at < end:
            return is_models_turn or window[at].kind is Kind.USER
        # Input that is still to come may hold the real outputs of the last round.
        return is_models_turn if has_question else not (at and window[-1].closes)

    candidates = sorted({0, *seams(window), end} - inside)
    return [at for at in candidates if at >= start and is_gap(at)]


def _note(pins: Sequence[tuple[str, str]]) -> Entry:
    return _message("user", "\n\n".join([PREAMBLE, *(_quoted(*pin) for pin in pins)]))


def _quoted(name: str, text: str) -> str:
    """The fence is longer than any in the text, which so needs no escapes and cannot break out."""
    fence = "`" * max([3, *(len(run) + 1 for run in _BACKTICKS.findall(text))])
    return f"{encode_json(name).decode()}:\n{fence}\n{text}\n{fence}"


@cache
def _acknowledgement() -> Entry:
    return _message("assistant", ACKNOWLEDGEMENT)


def _message(role: str, text: str) -> Entry:
    """Plain, to suit every API."""
    return replace(entry_of({"role": role, "content": text}, NO_ID), traits=PIN)


def without_copies(entries: Sequence[Entry]) -> list[Entry]:
    """Less the pins that a framework was handed, and gives back among items that are not stored."""
    notes = {at for at, entry in enumerate(entries) if _is_copy(entry, Kind.USER, PREAMBLE)}
    replies = {
        at + 1
        for at, (_, following) in enumerate(pairwise(entries if notes else ()))
        if at in notes and _is_copy(following, Kind.ASSISTANT, ACKNOWLEDGEMENT)
    }
    return [entry for at, entry in enumerate(entries) if at not in notes and at not in replies]


def _is_copy(entry: Entry, kind: Kind, opening: str) -> bool:
    is_unstored = entry.id == NO_ID or entry.id >= UNSAVED
    return is_unstored and entry.kind is kind and f':"{opening}'.encode() in entry.body[:256]
