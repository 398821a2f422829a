"""Which items answer a query best: BM25 on the presence of terms, with help from neighbours."""

import heapq
import math
from collections.abc import Iterator, Sequence

import attrs

SHARES = {0: 1.0, 1: 0.8, 2: 0.6, -1: 0.5, 3: 0.4, -2: 0.4, -3: 0.3}
"""What a term is worth to an item at each distance after one that holds it, largest first. An
answer seldom repeats the words of its question, nor an output those of its call."""
LENGTH_WEIGHT = 0.05
LONGEST = 4
"""Times the mean length. A fact in a huge output counts for no less than in one of this size."""
CANDIDATES = 1_000
"""About how many items are scored, which bounds the cost of common words."""


@attrs.define
class Matches:
    holders: list[set[int]]
    """For each term, the ids of items that hold it. Those of a common term may be a selection."""
    counts: list[int]
    """For each term, how many hold it."""
    lengths: dict[int, int]
    """Of every item that was searched."""

    def absorb(self, other: "Matches") -> None:
        for term, ids in enumerate(other.holders):
            self.holders[term] |= ids
            self.counts[term] += other.counts[term]
        self.lengths |= other.lengths


def best(matches: Matches, limit: int) -> list[int]:
    """Only items that hold some term themselves. Of two that score the same, the newer is first."""
    found = [term for term in zip(matches.counts, matches.holders, strict=True) if term[0]]
    if not found:
        return []
    found.sort(key=lambda term: term[0])
    lengths = matches.lengths
    mean = sum(lengths.values()) / len(lengths)
    candidates = _candidates([ids for _, ids in found], max(limit, CANDIDATES))
    scores = dict.fromkeys(candidates, 0.0)
    for count, ids in found:
        rarity = math.log(1 + (len(lengths) - count + 0.5) / (count + 0.5))
        for id, share, holder in _credits(candidates, ids):
            length = min(lengths[holder] / mean, LONGEST)
            scores[id] += share * rarity / (1 + LENGTH_WEIGHT * length)
    return heapq.nlargest(limit, scores, key=lambda id: (scores[id], id))


def _credits(candidates: set[int], holders: set[int]) -> Iterator[tuple[int, float, int]]:
    """Each candidate that is near a holder, its best share, and the holder that gives it that."""
    for id in candidates:
        for distance, share in SHARES.items():
            if id - distance in holders:
                yield id, share, id - distance
                break


def _candidates(holders: Sequence[set[int]], most: int) -> set[int]:
    """Every holder of the rarest terms. Of the other terms, the newest that hold most of them."""
    chosen: set[int] = set()
    rare = 0
    while rare < len(holders) and len(wider := chosen | holders[rare]) <= most:
        chosen, rare = wider, rare + 1
    common = holders[rare:]
    narrowed: set[int] = set()
    for ids in common:
        narrowed = narrowed & ids or narrowed or ids
        chosen.update(sorted(narrowed)[-(most // len(common)) :])
    for ids in common:
        if (room := most - len(chosen)) > 0:
            chosen.update(sorted(ids - chosen)[-room:])
    return chosen
