"""Post a window as the JSON that we already hold.

The `openai` client would otherwise walk every item and encode it again, which costs more than all
the rest of a turn. Its own `create` still builds the request, sends it and parses the reply.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from coordinator.grammars.encoding import plain
from coordinator.items.entry import Entry

_BUILDS_REQUESTS = ("post", "request", "_prepare_options", "_build_request")

_encode = msgspec.json.Encoder(enc_hook=plain).encode


class Encoded(list[Any]):
    """Items with their JSON, to go in `extra_body`. A `SplicingClient` reads only the JSON."""

    def __init__(self, entries: Iterable[Entry], items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.json = [msgspec.Raw(entry.body) for entry in entries]


def can_splice(client: Any, resource: Any) -> bool:
    """Not if anything wraps the client's `create`, or reads the body, as Azure's client does."""
    from openai import AsyncOpenAI

    own = (getattr(getattr(client, name, None), "__func__", None) for name in _BUILDS_REQUESTS)
    if list(own) != [getattr(AsyncOpenAI, name) for name in _BUILDS_REQUESTS]:
        return False
    return type(resource).__module__.startswith("openai.") and "create" not in vars(resource)


class SplicingClient:
    """Stands for an `AsyncOpenAI` towards its own resource classes."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    @property
    def responses(self) -> Any:
        return type(self._client.responses)(self)

    async def post(self, path: str, *, body: Any, options: Any, **rest: Any) -> Any:
        from openai import NotGiven, Omit

        extra = options.get("extra_json") or {}
        if not any(isinstance(value, Encoded) for value in extra.values()):
            return await self._client.post(path, body=body, options=options, **rest)
        fields = {
            name: value.json if isinstance(value, Encoded) else value
            for name, value in {**body, **extra}.items()
            if not isinstance(value, NotGiven | Omit)
        }
        options = {name: value for name, value in options.items() if name != "extra_json"}
        return await self._client.post(path, content=_encode(fields), options=options, **rest)
