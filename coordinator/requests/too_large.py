"""What to try after a request was refused for its size, and what that may teach.

The history is not always the cause. A file can be far larger than our estimate of it, and the
turn's own input can be too large by itself. Neither is a reason to fold or forget earlier turns.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from coordinator.clients.overflow import Overflow
from coordinator.core import spans
from coordinator.core.messages import Reading
from coordinator.core.spans import HIGHEST, LOWEST, Spans
from coordinator.items.entry import MODEL_MADE, Entry, Kind, size_of, tokens_of
from coordinator.policy import REQUEST_SHARE
from coordinator.requests.clipping import media_in
from coordinator.requests.levels import own_input
from coordinator.requests.sizing import SMALLEST_CEILING, Gauge, Trial

FIRST_SHRINK, LATER_SHRINK = 0.8, 0.5
"""What is taken to fit, as a share of a refused request, when the refusal does not say."""
DEATHS_BY_AN_UPLOAD = 2
USUAL_ERROR = 2
"""Our estimate of text is seldom too low by more than this factor."""


class TooLarge(NamedTuple):
    entries: Sequence[Entry]
    estimate: int
    """Ours, with the instructions and tools."""
    gauge: Gauge
    first_own: int
    """The id from which entries are the turn's own."""
    others: Spans
    """But for these, which overlapping turns have stored."""
    stated: Overflow

    def old_uploads(self) -> Spans:
        """The ids of the uploads that may be the cause, other than the turn's input."""
        own = {entry.id for entry in self._input()}
        return spans.of(e.id for e in self._uploads() if e.id > 0 and e.id not in own)

    def trial(self, again: bool) -> tuple[Trial, Gauge]:
        """`again` means that what the last refusal stated did not help, so it is not trusted."""
        own, limit, requested = self._input(), self.stated.limit, self.stated.requested
        has_upload = not {entry.id for entry in own}.isdisjoint(e.id for e in self._uploads())
        history = tokens_of(self.entries) - tokens_of(own)
        if limit and requested and requested > limit and not again:
            gauge = Gauge(self.estimate, requested)
            input_fits = gauge.tokens(self.estimate - history) <= limit * REQUEST_SHARE
            return Trial(limit, stated=True, folds=input_fits and not has_upload), gauge
        guess = int(self.gauge.tokens(self.estimate) * (LATER_SHRINK if again else FIRST_SHRINK))
        tokens = max(min(guess, limit or guess), SMALLEST_CEILING)
        stated, mostly_history = tokens == limit, 2 * history >= self.estimate
        # A guess is made from our estimate, which says nothing of a request with an upload.
        lasts, folds = stated or not has_upload, mostly_history and not has_upload
        return Trial(tokens, stated, lasts, folds), self.gauge

    def _input(self) -> list[Entry]:
        return [self.entries[i] for i in own_input(self.entries, self.first_own, self.others)]

    def _uploads(self) -> list[Entry]:
        expected = USUAL_ERROR * self.gauge.tokens(self.estimate)
        requested = self.stated.requested
        return [] if requested and requested <= expected else uploads(self.entries)


def suspected_uploads(reading: Reading) -> tuple[Spans, bool]:
    """For runs whose errors we never see: the uploads to send as notices, and whether an upload
    may yet explain the runs that have died. One death may have had any cause."""
    marks, deaths = reading.head.marks, reading.head.runs.unanswered
    left_out = spans.of(id for id, form in marks.forms.items() if form.ours)
    if not (reading.policy.shorten and (deaths or left_out)):
        return (), False
    found = spans.of(e.id for e in uploads(reading.entries, spans.union(left_out, marks.unseen)))
    new = spans.minus(found, left_out)
    refused = found if deaths >= DEATHS_BY_AN_UPLOAD else spans.minus(found, new)
    return refused, bool(new) and 0 < deaths <= DEATHS_BY_AN_UPLOAD


def uploads(entries: Sequence[Entry], among: Spans = (LOWEST, HIGHEST)) -> list[Entry]:
    """Those that may be far larger than we estimate. A file can hold any number of tokens. A
    picture cannot, so it counts only if it is most of the request's bytes. Neither counts in a
    question that has its answer, which shows that the service took it."""
    half = size_of(entries) / 2
    unproved = (
        entry
        for entry, following in zip_longest(entries, entries[1:])
        if not (entry.kind is Kind.USER and following and following.kind in MODEL_MADE)
    )
    return [
        entry
        for entry in unproved
        if spans.holds(among, entry.id)
        and (media := media_in(entry))
        and (len(entry.body) > half or media - {"image"})
    ]
