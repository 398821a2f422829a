"""Split a prefix into pieces that a compactor can take, and assemble the window after each."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import msgspec

from coordinator.items.entry import Entry, Kind
from coordinator.items.pairing import PINNED, leaders, seams
from coordinator.items.pinned import distinct, merged_configuration
from coordinator.items.replay import fingerprint, replay, scrub

MADE = 0
"""The serial of an item from a compactor, until the session numbers it."""


class Pieces:
    """The places where a piece of `entries` may end."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._totals = [0, *accumulate(entry.tokens for entry in entries)]
        self._seams = [*seams(entries), len(entries)]
        self._turns = [s for s in self._seams if s == len(entries) or entries[s].kind is Kind.USER]

    def tokens(self, start: int, stop: int) -> int:
        return self._totals[stop] - self._totals[start]

    def shortest(self, start: int) -> int:
        return self._seams[min(bisect_right(self._seams, start), len(self._seams) - 1)]

    def longest(self, start: int, room: float) -> int:
        """Whole turns if one fits, else whole rounds, else the least that cannot be parted."""
        reach = bisect_right(self._totals, self._totals[start] + room) - 1
        for ends in (self._turns, self._seams):
            fitting = bisect_right(ends, reach)
            if fitting and ends[fitting - 1] > start:
                return ends[fitting - 1]
        return self.shortest(start)


def assemble(
    prefix: Sequence[Entry], carry: set[int], sent: Sequence[Entry], summary: Sequence[Entry]
) -> list[Entry]:
    """The window that stands for `prefix`: the whole summary amid what was carried."""
    kept = [prefix[index] for index in sorted(carry)]
    others = replay(
        prefix,
        without={i for i, entry in enumerate(prefix) if i not in carry or entry.kind in PINNED},
        keep_open=lambda call: True,
    )
    return [
        *map(scrub, distinct(kept, Kind.INSTRUCTION)),
        *_adopt(summary, sent, kept),
        *map(scrub, distinct(kept, Kind.TOOLS)),
        *others,
        *map(scrub, merged_configuration(kept)),
    ]


def _adopt(summary: Sequence[Entry], sent: Sequence[Entry], kept: Sequence[Entry]) -> list[Entry]:
    """Make a compactor's reply valid to send, less its copies of what we carry ourselves."""
    pinned = {fingerprint(entry.item()) for entry in kept if entry.kind in PINNED}
    window = replay(summary)
    led = leaders(window)
    # A retained message may have had reasoning that was not retained, so its id must go.
    adopted = [
        scrub(entry, drop_id=entry.kind in (Kind.ASSISTANT, Kind.CALL) and index not in led)
        for index, entry in enumerate(window)
        if entry.kind not in PINNED or fingerprint(entry.item()) not in pinned
    ]
    return recognise(adopted, sent)


def recognise(copies: Sequence[Entry], originals: Sequence[Entry]) -> list[Entry]:
    """Give each copy its original's serial, so that a withheld mark on either holds for both."""
    serials: dict[bytes, list[int]] = defaultdict(list)
    for entry in reversed(originals):
        serials[fingerprint(entry.item())].append(entry.serial)
    matches = (serials[fingerprint(entry.item())] for entry in copies)
    return [
        msgspec.structs.replace(entry, serial=same.pop() if same else MADE)
        for entry, same in zip(copies, matches, strict=True)
    ]
