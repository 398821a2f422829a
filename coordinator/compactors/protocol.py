"""What a compactor must do. Cuts, pieces, leases and scheduling are not its concern.

A compactor's reply is kept whole and in order, less what the service would refuse to take back. The
message of a `CompactionError` is logged and stored, so it must hold no conversation text. The list
that a compactor is given also has `times`, with the time at which each item was stored.
"""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import attrs

from coordinator.items.bodies import Item
from coordinator.usage import Usage


@attrs.frozen
class Summary:
    items: Sequence[Any] = attrs.field(repr=False)
    """The window that replaces the input, whole and in order."""
    usage: Usage = attrs.Factory(Usage)


class Compactor(Protocol):
    """It may also have any of these attributes:

    - `max_input_tokens`, to be sent smaller pieces without first refusing large ones.
    - `mode`, the default for its sessions.
    - `account`, any hashable value. Compactors with equal ones share a rate limit.
    - `apis`, the frozenset of "responses", "chat" and "anthropic" whose sessions it can serve.
    """

    async def compact(self, items: list[Item]) -> Summary:
        """Fold a valid window, which starts with the previous summary if there is one.

        The items are in the session's grammar: Responses items, Chat or Anthropic messages.

        Raise `ContextOverflow` to be sent less, or `CompactionError` to describe a failure.
        """


@runtime_checkable
class ResponseCompactor(Compactor, Protocol):
    async def compact_response(self, response_id: str) -> Summary:
        """Fold what a stored response holds, or raise `ResponseNotFound`."""
