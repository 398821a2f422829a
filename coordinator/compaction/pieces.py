"""Plan the pieces in which a compactor can take a prefix. Pure.

Each piece builds on the last, and a refused one is halved. Each is stored as it arrives, and one
undo takes back all of them. An item that is too large alone is clamped in the copy that is sent.
OpenAI retains user messages in every summary; once they leave less than an eighth of their own size
free, the attempt ends with `RetainedOverflow` and pays for no more.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from coordinator.errors import CompactionError, ContextOverflow, RetainedOverflow
from coordinator.items.entry import Entry, Kind
from coordinator.items.pairing import seams

LEAST_ROOM = 1 / 8
"""With less room than this share of what is retained, each call would pay mostly for old text."""
LEAST_CLAMP_TOKENS = 32


class Pieces:
    """The piece in hand is `entries[start:stop]`. It goes out with what is retained so far."""

    def __init__(self, entries: Sequence[Entry], capacity: float) -> None:
        self._totals = [0, *accumulate(entry.tokens for entry in entries)]
        self._seams = [*seams(entries), len(entries)]
        self._turns = [s for s in self._seams if s == len(entries) or entries[s].kind is Kind.USER]
        self._capacity = capacity
        self._retained = 0
        self._learned = math.inf
        self._in_doubt = False
        self.start = self.stop = 0
        self.clamp = math.inf
        """The tokens to cut the piece down to, if it cannot be parted and is still too large."""

    @property
    def is_last(self) -> bool:
        return self.stop == len(self._totals) - 1

    def choose(self, retained: int) -> None:
        """Whole turns if one fits, else whole rounds, else the least that cannot be parted."""
        self._retained = retained
        # Halving may have gone too far, so the least piece that is worth a call gets its try.
        room = min(max(self._learned, retained * LEAST_ROOM), self._capacity - retained)
        if room < min(retained * LEAST_ROOM, self._totals[-1] - self._totals[self.start]):
            raise self._no_room()
        reach = bisect_right(self._totals, self._totals[self.start] + room) - 1
        fitting = (ends[: bisect_right(ends, reach)][-1:] for ends in (self._turns, self._seams))
        self.stop = next((end for ends in fitting for end in ends if end > self.start), self._least)

    def admits(self, tokens: int) -> bool:
        """Whether the piece can go now that it has this many, with what a filter or a carried
        call added to it. If not, choose again."""
        room = self._capacity - self._retained
        if tokens > room and self._halve():
            return False
        if tokens > room:
            self.clamp = min(self.clamp, room)
        return True

    def refused(self, tokens: int, maybe_busy: bool) -> None:
        self._in_doubt |= maybe_busy
        if not self._halve():
            self.clamp = min(self.clamp, tokens) // 2
            if self.clamp < max(self._retained * LEAST_ROOM, LEAST_CLAMP_TOKENS):
                raise self._no_room()

    def displaced(self) -> None:
        """A smaller piece leaves turns more room, and is done sooner."""
        self._halve()

    def advance(self) -> None:
        self.start, self.clamp = self.stop, math.inf

    @property
    def _least(self) -> int:
        return self._seams[min(bisect_right(self._seams, self.start), len(self._seams) - 1)]

    def _halve(self) -> bool:
        tokens = self._totals[self.stop] - self._totals[self.start]
        if self.stop <= self._least or tokens <= self._retained * LEAST_ROOM:
            return False
        self._learned = tokens // 2
        return True

    def _no_room(self) -> CompactionError:
        if self._in_doubt:
            return CompactionError("the server has no room for even a small piece just now")
        if not self._retained:
            return ContextOverflow("the compactor refuses even one clamped item", permanent=True)
        return RetainedOverflow(
            f"the messages that earlier summaries retained (about {self._retained:,} tokens) fill "
            "the compactor's context; use a model with a larger one, rebuild with a compactor that "
            "retains less, or start a new session",
            permanent=True,
        )
