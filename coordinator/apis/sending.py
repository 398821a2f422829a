"""Send a window through the caller's client."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Literal

import attrs

from coordinator.clients.accounts import model_key
from coordinator.clients.splicing import Encoded, shortcut
from coordinator.clients.wrappers import is_direct
from coordinator.compactors.anthropic import ON_DEMAND_BETA, THRESHOLD_BETA
from coordinator.compactors.api import check_client, is_anthropic
from coordinator.errors import InvalidInput
from coordinator.items.bodies import BYTES_PER_TOKEN, Item, items_of
from coordinator.items.entry import APIS, Entry, Kind

Api = Literal["responses", "chat", "anthropic"]

_OURS = ("input", "messages", "stream", "background", "previous_response_id", "conversation")
_BETA_OPTIONS = {"betas", "context_management", "mcp_servers"}


@attrs.frozen
class Target:
    """Where a request goes, and all that it holds besides the window."""

    client: Any
    api: Api
    model: str
    options: Item

    @classmethod
    def of(cls, client: object, api: Api | None, model: str, options: Item) -> "Target":
        check_client(client, options, _OURS)
        allowed: tuple[Api, ...] = ("anthropic",) if is_anthropic(client) else ("responses", "chat")
        if api is not None and api not in allowed:
            raise InvalidInput(f"api must be {' or '.join(allowed)} for this client, not {api!r}")
        return cls(client, api or allowed[0], model, options)

    @property
    def model_key(self) -> str:
        return model_key(self.client, self.model, self.options)

    @property
    def apis(self) -> int:
        return APIS[self.api]

    @property
    def fixed(self) -> int:
        return fixed_tokens(
            *(self.options.get(name) for name in ("instructions", "system", "tools"))
        )

    def request(self, window: Sequence[Entry]) -> Callable[[], Awaitable[Any]]:
        """The call that sends the window. Making it may parse every item, but does no I/O."""
        client, options = self.client, self.options
        if self.api == "anthropic":
            options = options | _betas(window, options)
            resource = (client.beta if options.keys() & _BETA_OPTIONS else client).messages
        else:
            resource = client.responses if self.api == "responses" else client.chat.completions
        direct = is_direct(client, resource)
        items = Encoded(window) if direct and self.api != "anthropic" else items_of(window)
        field = "input" if self.api == "responses" else "messages"
        arguments = options | {"model": self.model, field: items}
        if direct:
            resource, arguments = shortcut(client, resource, arguments)
        return partial(resource.create, **arguments)


def _betas(window: Sequence[Entry], options: Item) -> Item:
    """Anthropic takes a compaction block back only under the beta that made it."""
    needed = [
        ON_DEMAND_BETA if b'"signature":"' in entry.body else THRESHOLD_BETA
        for entry in window
        if entry.kind is Kind.COMPACTION
    ]
    return {"betas": list(dict.fromkeys([*options.get("betas", ()), *needed]))} if needed else {}


def fixed_tokens(*parts: object) -> int:
    """An estimate for instructions and tool declarations, in whatever types they come."""
    return sum(len(str(part)) for part in parts if part) // BYTES_PER_TOKEN
