"""How large a request is, and how large it may be."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from coordinator.core import spans
from coordinator.core.messages import Reading
from coordinator.items.bodies import BYTES_PER_TOKEN
from coordinator.items.entry import tokens_of
from coordinator.outcomes import DEATHS_BEFORE_WARNING

SMALLEST_CEILING = 64
SUSPECT_TOKENS, LARGE_TOKENS = 2_000, 16_000


def estimate_of(values: Iterable[object]) -> int:
    """The tokens of instructions and tool declarations, in whatever types they come."""
    return sum([len(str(value)) for value in values if value]) // BYTES_PER_TOKEN


def reply_limit(options: Mapping[str, Any]) -> int:
    """The tokens that a request's options, or a framework's settings, allow the reply."""
    limits = map(options.get, ("max_tokens", "max_output_tokens", "max_completion_tokens"))
    return next((limit for limit in limits if isinstance(limit, int)), 0)


class Gauge(msgspec.Struct, frozen=True, gc=False):
    """One size as we estimated it and as the service counted it, to correct other estimates by."""

    estimate: int = 1
    counted: int = 1

    def tokens(self, estimate: int) -> int:
        if estimate <= self.estimate:
            return estimate * self.counted // self.estimate
        return self.counted + int((estimate - self.estimate) * self._growth)

    def estimate_for(self, tokens: float) -> int:
        if tokens <= self.counted:
            return int(tokens * self.estimate / self.counted)
        return self.estimate + int((tokens - self.counted) / self._growth)

    @property
    def _growth(self) -> float:
        """A high count may come from one file that is attached by id, so growth is only doubled."""
        return min(max(self.counted / self.estimate, 1), 2)


def gauge_of(reading: Reading) -> Gauge:
    size = reading.head.size
    if size.correction == size.fixed or not reading.run.whole:
        return Gauge()
    window = tokens_of(reading.entries) - size.cleared.saved
    return Gauge(max(window + size.fixed, 1), max(window + size.correction, 1))


class Trial(msgspec.Struct, frozen=True, gc=False):
    """A limit that has yet to be proved. It binds only the request in hand, and is kept once that
    has been answered."""

    tokens: int
    stated: bool = False
    """The service said so. Otherwise it is our guess."""
    lasts: bool = True
    """False if even an answer would say nothing of the next request."""
    folds: bool = True
    """The history is the likely cause, so it may be compacted before there is any proof."""


def suspected_ceiling(reading: Reading, tokens: int) -> int | None:
    """For runs whose requests and errors we never see: a size that may get past what kills them."""
    head, policy = reading.head, reading.policy
    deaths, largest = head.runs.unanswered, head.size.largest
    unjudged = spans.union(head.marks.unseen, head.marks.appended)
    news = [e.tokens for e in reading.entries if spans.holds(unjudged, e.id)] if unjudged else []
    if policy.context_tokens is None:
        giants = [n for n in news if n > max(largest, SUSPECT_TOKENS if deaths else LARGE_TOKENS)]
        if giants and deaths < 2:
            return min(tokens - sum(giants) + min(giants), policy.trigger_tokens or tokens)
        if policy.past_wait(sum(news)):
            return (policy.trigger_tokens or tokens) >> 2 * deaths or SMALLEST_CEILING
    if deaths and tokens > 2 * max(largest, SUSPECT_TOKENS):
        return max(tokens >> 2 * deaths, largest, SUSPECT_TOKENS // 2)
    if deaths >= DEATHS_BEFORE_WARNING:  # the largest may have been another model's
        halvings = (deaths - DEATHS_BEFORE_WARNING) % 8
        return max(min(largest, tokens) >> halvings, SUSPECT_TOKENS // 2)
    return None
