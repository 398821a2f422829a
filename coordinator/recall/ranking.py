"""Which items answer a query best: BM25 on the presence of terms, with help from neighbours."""

import heapq
import math
from collections.abc import Mapping, Sequence

import attrs

NEIGHBOURS = {-3: 0.3, -2: 0.45, -1: 0.6, 1: 0.6, 2: 0.45, 3: 0.3}
"""What a term is worth to an item that lacks it, at each distance from one that has it. An answer
seldom repeats the words of its question, nor an output those of its call."""
LENGTH_WEIGHT = 0.15
LONGEST = 4
"""Times the mean length. A fact in a huge output counts for no less than in one of this size."""
CANDIDATES = 1_000
"""How many items are scored, which bounds the cost of common words."""


@attrs.define
class Matches:
    holders: list[list[int]]
    """For each term, the ids of the items that hold it."""
    lengths: dict[int, int] = attrs.Factory(dict)
    """Of every item that was searched."""

    def absorb(self, other: "Matches") -> None:
        for ours, theirs in zip(self.holders, other.holders, strict=True):
            ours += theirs
        self.lengths |= other.lengths


def best(matches: Matches, limit: int) -> list[int]:
    """Only items that hold some term themselves. Of two that score the same, the newer is first."""
    holders, lengths = sorted(filter(None, matches.holders), key=len), matches.lengths
    if not holders:
        return []
    scores = dict.fromkeys(_candidates(holders, max(limit, CANDIDATES)), 0.0)
    near = {id + step for id in scores for step in (0, *NEIGHBOURS)}
    mean = sum(lengths.values()) / len(lengths)
    for ids in holders:
        rarity = math.log(1 + (len(lengths) - len(ids) + 0.5) / (len(ids) + 0.5))
        own = {
            id: rarity / (1 + LENGTH_WEIGHT * min(lengths[id] / mean, LONGEST))
            for id in near.intersection(ids)
        }
        for id, worth in (_lent(own, scores) | own).items():
            if id in scores:
                scores[id] += worth
    return heapq.nlargest(limit, scores, key=lambda id: (scores[id], id))


def _lent(own: Mapping[int, float], candidates: Mapping[int, float]) -> dict[int, float]:
    lacking = candidates.keys() - own.keys()
    lent: dict[int, float] = {}
    for step, share in NEIGHBOURS.items():
        for id in lacking.intersection([id + step for id in own]):
            lent[id] = max(lent.get(id, 0), own[id - step] * share)
    return lent


def _candidates(holders: Sequence[list[int]], most: int) -> set[int]:
    """Every holder of the rarest terms. Of the other terms, the newest that hold most of them."""
    chosen: set[int] = set()
    rare = 0
    while rare < len(holders) and len(chosen) + len(holders[rare]) <= most:
        chosen.update(holders[rare])
        rare += 1
    common = holders[rare:]
    narrowed: set[int] = set()
    for ids in common:
        narrowed = narrowed.intersection(ids) or narrowed or set(ids)
        chosen.update(sorted(narrowed)[-(most // len(common)) :])
    for ids in common:
        if len(chosen) < most:
            chosen.update(sorted(ids)[-most:])
    return chosen
