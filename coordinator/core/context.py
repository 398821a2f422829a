"""What a decision may know of the world, and what it may ask of it."""

from collections.abc import Callable, Sequence
from typing import Protocol

import attrs

from coordinator.core.messages import Order, Setup
from coordinator.core.records import Head
from coordinator.events import Event
from coordinator.items.entry import Entry
from coordinator.limits import Limits
from coordinator.policy import Policy


@attrs.frozen
class Due:
    """Effect: queue an order."""

    session_id: str
    order: Order
    tokens: int


Effect = Due | Event


class Assemble(Protocol):
    def __call__(
        self,
        prefix: Sequence[Entry],
        carry: set[int],
        summary: Sequence[Entry],
        apis: int,
        sent: Sequence[Entry],
        *,
        kept_tokens: int,
    ) -> list[Entry]:
        """The window that stands for a prefix, with words and names that are kept of `sent`."""


LatestCalls = Callable[[Sequence[Entry], int, Policy, Head], set[int]]
"""Of so many entries of a window, the indexes that `Policy.keep_latest` carries past a cut."""


@attrs.define
class Context:
    setup: Setup
    """Of the session that the message is for."""
    limits: Limits
    draw: Callable[[int], int]
    """Gives this many random bits."""
    assemble: Assemble
    now: float = 0.0
    last_write: float = 0.0
    latest_calls: LatestCalls = lambda *_: set()
    effects: list[Effect] = attrs.Factory(list)
    """To be started once the decisions that asked for them are committed."""

    def new_id(self) -> int:
        return self.draw(62) + 1

    def policy(self, head: Head) -> Policy:
        return within_ceiling(self.setup.policy, head, self.now)


def within_ceiling(policy: Policy, head: Head, now: float) -> Policy:
    """The session's policy, brought within what its model is known to take."""
    ceiling = head.size.ceilings.get(head.size.model)
    return policy if ceiling is None or ceiling.until < now else policy.within(ceiling.tokens)
