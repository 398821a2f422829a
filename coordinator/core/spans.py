"""Sets of ids, as the flat bounds of sorted half-open ranges: (1, 3, 7, 8) is {1, 2, 7}."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from itertools import chain, starmap

Spans = tuple[int, ...]

LOWEST = -(2**62)
HIGHEST = 2**63 - 1


def holds(spans: Spans, id: int) -> bool:
    return bisect_right(spans, id) % 2 == 1


def add(spans: Spans, start: int, stop: int) -> Spans:
    if spans and spans[-1] == start:
        return (*spans[:-1], stop)
    return _paint(spans, start, stop, outside=0)


def _paint(spans: Spans, start: int, stop: int, outside: int) -> Spans:
    if start >= stop:
        return spans
    low, high = bisect_left(spans, start), bisect_right(spans, stop)
    return (
        spans[:low]
        + ((start,) if low % 2 == outside else ())
        + ((stop,) if high % 2 == outside else ())
        + spans[high:]
    )


def within(spans: Spans, start: int = LOWEST, stop: int = HIGHEST) -> Spans:
    return _paint(_paint(spans, LOWEST, start, outside=1), stop, HIGHEST, outside=1)


def ranges(spans: Spans) -> Iterable[tuple[int, int]]:
    return zip(spans[::2], spans[1::2], strict=True)


def members(spans: Spans) -> Iterable[int]:
    return chain.from_iterable(starmap(range, ranges(spans)))


def count(spans: Spans) -> int:
    return sum(spans[1::2]) - sum(spans[::2])


def part(spans: Spans, skip: int, most: int = HIGHEST) -> Spans:
    """The `most` members that follow the first `skip`."""
    bounds: list[int] = []
    for start, stop in ranges(spans):
        if not most:
            break
        taken = min(stop - start - skip, most)
        if taken > 0:
            bounds += (start + skip, start + skip + taken)
            most -= taken
        skip = max(0, skip - (stop - start))
    return tuple(bounds)


def union(spans: Spans, more: Spans) -> Spans:
    if len(more) == 2:
        return add(spans, *more)
    if not (spans and more):
        return spans or more
    return _where(lambda id: holds(spans, id) or holds(more, id), spans + more)


def minus(spans: Spans, fewer: Spans) -> Spans:
    if len(fewer) == 2:
        return _paint(spans, *fewer, outside=1)
    if not (spans and fewer):
        return spans
    return _where(lambda id: holds(spans, id) and not holds(fewer, id), spans + fewer)


def common(spans: Spans, others: Spans) -> Spans:
    return minus(spans, minus(spans, others))


def _where(member: Callable[[int], bool], candidates: Spans) -> Spans:
    bounds: list[int] = []
    for bound in sorted(candidates):
        if member(bound) != len(bounds) % 2:
            bounds.append(bound)
    return tuple(bounds)


def of(ids: Iterable[int]) -> Spans:
    ordered = sorted(set(ids))
    if len(ordered) < 32:
        return in_order(ordered)
    # Most of a window is one range, whose end need not be found by walking.
    count = bisect_right(range(len(ordered)), ordered[0], key=lambda at: ordered[at] - at)
    return (ordered[0], ordered[0] + count, *in_order(ordered[count:]))


def in_order(ids: Iterable[int]) -> tuple[int, ...]:
    """Ranges whose `members` are these ids as they come."""
    bounds: list[int] = []
    for id in ids:
        if bounds and bounds[-1] == id:
            bounds[-1] += 1
        else:
            bounds += (id, id + 1)
    return tuple(bounds)
