"""One method of a user's client, as the built-in compactors call it."""

from operator import attrgetter
from typing import Any

import msgspec

from coordinator.clients.splicing import Encoded, shortcut
from coordinator.clients.wrappers import has_patched_methods, is_direct
from coordinator.compactors.api import as_compaction_errors
from coordinator.dialects.encoding import plain
from coordinator.errors import CompactionError
from coordinator.items.bodies import Item, decode_item

_CLIENT_ARGUMENTS = ("betas", "extra_headers", "extra_query", "extra_body", "timeout")


class Endpoint:
    def __init__(self, client: Any, path: str, parameters: type, *, retries: bool = False) -> None:
        """`path` leads from the client to the method, and `parameters` is the client's `TypedDict`
        for the request. The host retries by itself, with a pause that all sessions share."""
        resource, _, self._method = path.rpartition(".")
        self._resource_of = attrgetter(resource)
        self._own = client
        self._copy = client if retries else client.with_options(max_retries=0)
        self._parameters = {*parameters.__annotations__, *_CLIENT_ARGUMENTS}
        # Reaching a resource imports much of its package, which is better done now than mid-turn.
        self._resource_of(self._copy)

    async def call(self, options: Item) -> Item:
        """The reply's JSON. Raises `CompactionError`."""
        client = self._client()
        resource = self._resource_of(client)
        # As part of the body, an option works even if the installed client does not know it yet.
        arguments = {name: value for name, value in options.items() if name in self._parameters}
        if unknown := {name: value for name, value in options.items() if name not in arguments}:
            arguments["extra_body"] = {**(options.get("extra_body") or {}), **unknown}

        with as_compaction_errors():
            if is_direct(client, resource):
                resource, arguments = shortcut(client, resource, arguments)
                raw = await getattr(resource.with_raw_response, self._method)(**arguments)
                reply = _decoded(raw.http_response.content)
            else:
                if isinstance(window := arguments.get("input"), Encoded):
                    arguments["input"] = window.decoded()
                reply = plain(await getattr(resource, self._method)(**arguments))
        if not isinstance(reply, dict):
            raise CompactionError("the service's reply is not a JSON object")
        return reply

    def _client(self) -> Any:
        """A copy lacks whatever was wrapped around the user's own objects. Then those are used,
        though they retry."""
        own = (self._own, self._resource_of(self._own))
        copied = (self._copy, self._resource_of(self._copy))
        pairs = zip(own, copied, strict=True)
        same = all(
            type(one) is type(other) and not has_patched_methods(one) for one, other in pairs
        )
        return self._copy if same else self._own


def _decoded(content: bytes) -> Item | None:
    try:
        return decode_item(content)
    except msgspec.DecodeError:
        return None
