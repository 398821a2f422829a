"""How much a compactor takes at once."""

import math
from typing import NamedTuple

from coordinator.clients.servers import address_of
from coordinator.compaction.lookups import Lookups
from coordinator.compaction.sharing import Guest
from coordinator.compactors.protocol import Compactor
from coordinator.compactors.summary import SummaryCompactor


class Capacity(NamedTuple):
    tokens: float = math.inf
    guest: Guest | None = None
    """If requests to the compactor's server share its context."""


async def capacity_of(compactor: Compactor, lookups: Lookups) -> Capacity:
    """A `SummaryCompactor`'s server may say that it takes less than was declared."""
    declared = getattr(compactor, "max_input_tokens", None) or math.inf
    if not isinstance(compactor, SummaryCompactor) or compactor._server is None:
        return Capacity(declared)
    client, model = compactor._server
    if (context := await lookups.context_of(client, model)) is None:
        return Capacity(declared)
    address = address_of(client) if context.shared else None
    guest = Guest(address, context.tokens) if address else None
    return Capacity(min(declared, compactor._capacity_in(context.tokens)), guest)
