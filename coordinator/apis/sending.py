"""Send a window through the caller's client."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs

from coordinator.compactors.anthropic import ON_DEMAND_BETA, THRESHOLD_BETA
from coordinator.compactors.api import check_client, is_anthropic, with_body
from coordinator.core.entry import APIS, Entry, Kind
from coordinator.errors import InvalidInput
from coordinator.grammars.payloads import BYTES_PER_TOKEN, Item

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

    async def send(self, window: Sequence[Entry], items: list[Item]) -> Any:
        client, model, options = self.client, self.model, self.options
        if self.api == "responses":
            return await client.responses.create(
                model=model, **with_body(options, {"input": items})
            )
        if self.api == "chat":
            create = client.chat.completions.create
        else:
            needed = [
                ON_DEMAND_BETA if b'"signature":"' in entry.body else THRESHOLD_BETA
                for entry in window
                if entry.kind is Kind.COMPACTION
            ]
            if needed:
                betas = dict.fromkeys([*options.get("betas", ()), *needed])
                options = options | {"betas": list(betas)}
            create = (client.beta if options.keys() & _BETA_OPTIONS else client).messages.create
        return await create(model=model, messages=[], **with_body(options, {"messages": items}))


def fixed_tokens(*parts: object) -> int:
    """An estimate for instructions and tool declarations, in whatever types they come."""
    return sum(len(str(part)) for part in parts if part) // BYTES_PER_TOKEN
