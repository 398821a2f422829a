"""The figures of a run. None of them grows with its length."""

import math
from collections import Counter

import msgspec

from coordinator.stress.calls import Gauges
from coordinator.stress.ledger import Finding, Violation

EXAMPLES = 10
EXAMPLE_CHARACTERS = 240

_BUCKET_RATIO = 1.02


class Latency(msgspec.Struct):
    calls: int
    p50_ms: float
    p95_ms: float
    p99_ms: float


class Histogram:
    def __init__(self) -> None:
        self._buckets: Counter[int] = Counter()

    def add(self, seconds: float) -> None:
        self._buckets[round(math.log(max(seconds, 1e-6), _BUCKET_RATIO))] += 1

    def summary(self) -> Latency:
        return Latency(self._buckets.total(), *map(self._milliseconds, (0.5, 0.95, 0.99)))

    def _milliseconds(self, quantile: float) -> float:
        left = quantile * self._buckets.total()
        for bucket, count in sorted(self._buckets.items()):
            left -= count
            if left <= 0:
                return round(1_000 * _BUCKET_RATIO**bucket, 2)
        return 0.0


class Sample(msgspec.Struct):
    turns: int
    seconds: float
    gauges: Gauges
    """Summed over the workers."""


class Report(msgspec.Struct, kw_only=True):
    model: str = "simulated"
    session_prefix: str
    seconds: float = 0.0
    turns: int = 0
    """Acknowledged ones."""
    latency: dict[str, Latency] = {}
    compactions_applied: int = 0
    compactions_discarded: int = 0
    compactions_failed: int = 0
    kills: int = 0
    pauses: int = 0
    unknown_outcomes: int = 0
    huge_items: int = 0
    expiries: int = 0
    damaged_refusals: int = 0
    items_audited: int = 0
    summaries_audited: int = 0
    summaries_paid_twice: int = 0
    violations: dict[Violation, int] = msgspec.field(
        default_factory=lambda: dict.fromkeys(Violation, 0)
    )
    examples: list[str] = []
    samples: list[Sample] = []

    @property
    def passed(self) -> bool:
        return not any(self.violations.values())

    def note(self, where: str, finding: Finding) -> None:
        self.violations[finding.violation] += 1
        if len(self.examples) < EXAMPLES:
            example = f"{finding.violation}: {where}: {finding.detail}"
            self.examples.append(example[:EXAMPLE_CHARACTERS])
