"""What a decision may know of the world, and what it may ask of it."""

from collections.abc import Callable

import attrs

from coordinator.core.events import Event
from coordinator.core.messages import Order
from coordinator.core.policy import Mode, Policy
from coordinator.core.state import State
from coordinator.limits import Limits


@attrs.frozen
class Due:
    """Effect: queue an order."""

    session_id: str
    order: Order
    tokens: int


Effect = Due | Event


@attrs.define
class Context:
    policy: Policy
    limits: Limits
    mode: Mode | None
    """The compactor's. None without a compactor."""
    by_response: bool
    """The compactor can take a response id."""
    draw: Callable[[int], int]
    """Gives this many random bits."""
    now: float = 0.0
    effects: list[Effect] = attrs.Factory(list)
    """To be started once the decisions that asked for them are committed."""

    def new_id(self) -> int:
        return self.draw(62) + 1

    def edit(self, state: State) -> None:
        """Call before any change that must be stored."""
        state.dirty = True
        if not state.head.life:
            state.head.life = self.new_id()
