"""Spare a client from walking every item of a window against its types, and encoding it again.

That costs more than all the rest of a turn. The client's own method still builds the request, sends
it and parses the reply. But code around that method would not find the window where it belongs, so
all of this is only for a client that `wrappers.is_direct` has passed.
"""

from collections.abc import Iterable
from typing import Any

from coordinator.items.bodies import Item, decode_item, encode_json
from coordinator.items.entry import Entry

_LEFT_OUT = ("NotGiven", "Omit")
"""Each client has its own classes of these names."""


class Encoded(list[Any]):
    """A window with the JSON that we already hold. A `SplicingClient` reads only the JSON."""

    def __init__(self, entries: Iterable[Entry], items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.bodies = [entry.body for entry in entries]

    def decoded(self) -> list[Item]:
        return [decode_item(body) for body in self.bodies]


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
    """Stands for an `AsyncOpenAI` or `AsyncAnthropic` towards its own resource classes."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    @property
    def responses(self) -> Any:
        return type(self._client.responses)(self)

    async def post(self, path: str, *, body: Any, options: Any, **rest: Any) -> Any:
        extra = options.get("extra_json") or {}
        field = next((name for name, value in extra.items() if isinstance(value, Encoded)), None)
        if field is None:
            return await self._client.post(path, body=body, options=options, **rest)
        others = {
            name: value
            for name, value in {**body, **extra}.items()
            if name != field and type(value).__name__ not in _LEFT_OUT
        }
        try:
            content = _spliced(encode_json(others), field, extra[field].bodies)
        except TypeError:  # an option such as a model or a file, which the client knows how to send
            options = options | {"extra_json": extra | {field: extra[field].decoded()}}
            return await self._client.post(path, body=body, options=options, **rest)
        options = {name: value for name, value in options.items() if name != "extra_json"}
        return await self._client.post(path, content=content, options=options, **rest)


def _spliced(others: bytes, field: str, bodies: list[bytes]) -> bytes:
    """The window is large, so it is copied only once."""
    pieces = list(bodies) or [b""]
    pieces[0] = b'%b%b"%b":[%b' % (others[:-1], b"," * (others != b"{}"), field.encode(), pieces[0])
    pieces[-1] += b"]}"
    return b",".join(pieces)
