"""How long to wait before asking again."""

from collections.abc import Iterator

LONGEST_PAUSE = 0.5


def doubling(pause: float) -> Iterator[float]:
    while True:
        yield pause
        pause = min(pause * 2, LONGEST_PAUSE)
