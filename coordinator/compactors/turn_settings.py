"""What a turn's request held besides its window. A summary call repeats it, to read the cache."""

from collections.abc import Callable
from typing import Any

import msgspec

from coordinator.clients.accounts import model_key, names_an_account
from coordinator.dialects.protocol import Dialect, Preamble
from coordinator.items.bodies import Item


class TurnSettings(msgspec.Struct, frozen=True):
    model: str
    """With its account: see `accounts.model_key`."""
    prefix: int
    """See `Target.prefix`."""
    dialect: Dialect
    preamble: Preamble
    options: Callable[[], Item]
    marked: bool
    """We marked its request for the cache."""
    used_cache: bool
    """Its usage showed that the provider has one."""

    def repeated_by(self, client: Any, own: Item) -> Item | None:
        """The options for a compactor that has its `own`. None if it could read no cache."""
        is_same_model = self.model == model_key(client, own["model"], own)
        if not (is_same_model and names_an_account(self.model)):
            return None
        repeated = self.dialect.repeatable(self.options())
        if repeated is None:
            return None
        betas = list(dict.fromkeys([*own.get("betas", ()), *repeated.pop("betas", ())]))
        # The compactor's own instructions or tools win, and then nothing is read from the cache.
        if any(
            own[name] != repeated.get(name) for name in self.dialect.fixed_fields if name in own
        ):
            return None
        return repeated | own | ({"betas": betas} if betas else {})
