"""Send a window through the caller's client."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Literal

import attrs

from coordinator.compactors.anthropic import ON_DEMAND_BETA, THRESHOLD_BETA
from coordinator.compactors.api import check_client, is_anthropic, with_body
from coordinator.errors import InvalidInput
from coordinator.grammars.payloads import BYTES_PER_TOKEN, Item, items_of
from coordinator.items.entry import APIS, Entry, Kind
from coordinator.splicing import Encoded, SplicingClient, can_splice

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
    def grammars(self) -> int:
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
        items: list[Any]
        if self.api != "anthropic" and can_splice(client, resource):
            resource, items = type(resource)(SplicingClient(client)), Encoded(window)
        else:
            items = items_of(window)
        if self.api == "responses":
            return partial(
                resource.create, model=self.model, **with_body(options, {"input": items})
            )
        options = with_body(options, {"messages": items})
        return partial(resource.create, model=self.model, messages=[], **options)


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
