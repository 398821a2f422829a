"""Spare a client from walking every item of a window against its types, and encoding it again.

That costs more than all the rest of a turn. The client's own method still builds the request, sends
it and parses the reply. But code around that method would not find the window where it belongs, so
all of this is only for a client that `wrappers.is_direct` has passed.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from coordinator.dialects.encoding import plain
from coordinator.items.bodies import Item, decode_item
from coordinator.items.entry import Entry

_encode = msgspec.json.Encoder(enc_hook=plain).encode


class Encoded(list[Any]):
    """A window with the JSON that we already hold. A `SplicingClient` reads only the JSON."""

    def __init__(self, entries: Iterable[Entry], items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.json = [msgspec.Raw(entry.body) for entry in entries]

    def decoded(self) -> list[Item]:
        return [decode_item(body) for body in self.json]


def shortcut(client: Any, resource: Any, arguments: Item) -> tuple[Any, Item]:
    """The resource to call and its arguments, with the window where the client does not walk it."""
    for field in ("input", "messages"):
        if isinstance(window := arguments.get(field), list):
            if isinstance(window, Encoded):
                resource = type(resource)(SplicingClient(client))
            body = {**(arguments.get("extra_body") or {}), field: window}
            return resource, arguments | {field: [], "extra_body": body}
    return resource, arguments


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
