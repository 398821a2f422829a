"""Sets of serials, as the flat bounds of sorted half-open ranges: (1, 3, 7, 8) is {1, 2, 7}."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable

Spans = tuple[int, ...]

LOWEST = -(2**62)


def holds(spans: Spans, serial: int) -> bool:
    return bisect_right(spans, serial) % 2 == 1


def add(spans: Spans, start: int, stop: int) -> Spans:
    if spans and spans[-1] == start:
        return (*spans[:-1], stop)
    return _paint(spans, start, stop, outside=0)


def remove(spans: Spans, start: int, stop: int) -> Spans:
    return _paint(spans, start, stop, outside=1)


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


def ranges(spans: Spans) -> Iterable[tuple[int, int]]:
    return zip(spans[::2], spans[1::2], strict=True)


def union(spans: Spans, more: Spans) -> Spans:
    if len(more) == 2:
        return add(spans, *more)
    return _where(lambda serial: holds(spans, serial) or holds(more, serial), spans + more)


def minus(spans: Spans, fewer: Spans) -> Spans:
    if len(fewer) == 2:
        return remove(spans, *fewer)
    return _where(lambda serial: holds(spans, serial) and not holds(fewer, serial), spans + fewer)


def _where(member: Callable[[int], bool], candidates: Spans) -> Spans:
    bounds: list[int] = []
    for bound in sorted(candidates):
        if member(bound) != len(bounds) % 2:
            bounds.append(bound)
    return tuple(bounds)


def of(serials: Iterable[int]) -> Spans:
    bounds: list[int] = []
    for serial in sorted(set(serials)):
        if bounds and bounds[-1] == serial:
            bounds[-1] += 1
        else:
            bounds += (serial, serial + 1)
    return tuple(bounds)
