"""One context for all the requests in flight, as llama.cpp has by default."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio


class SharedContext:
    def __init__(self) -> None:
        self._tokens: dict[anyio.CancelScope, int] = {}

    @contextmanager
    def occupy(self, tokens: int, capacity: int | None) -> Iterator[None]:
        """A request that overfills the context ends the block of every request, its own too."""
        with anyio.CancelScope() as scope:
            self._tokens[scope] = tokens
            if capacity is not None and sum(self._tokens.values()) > capacity:
                while self._tokens:
                    self._tokens.popitem()[0].cancel()
            try:
                yield
            finally:
                self._tokens.pop(scope, None)
