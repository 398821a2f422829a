"""The adapter for the caller's own `openai` or `anthropic` client."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import attrs

from coordinator.clients.accounts import model_key
from coordinator.clients.errors import check_client
from coordinator.clients.splicing import Encoded, shortcut
from coordinator.clients.wrappers import is_direct
from coordinator.dialects.encoding import plain
from coordinator.dialects.prefixes import preamble_of
from coordinator.dialects.protocol import DIALECTS, Dialect, ModelReply
from coordinator.errors import ErrorInReply, InvalidInput
from coordinator.items.bodies import Item, items_of
from coordinator.items.entry import Entry
from coordinator.requests.clearing import can_recall, compacts_on_the_server
from coordinator.requests.levels import for_api
from coordinator.requests.request import Request, Target
from coordinator.requests.sizing import estimate_of, reply_limit
from coordinator.runtime.environment import Runtime
from coordinator.sending.adapters import Adapter

Api = Literal["responses", "chat", "anthropic"]

_OURS = ("input", "messages", "stream", "background", "previous_response_id", "conversation")


class Post(NamedTuple):
    resource: Any
    options: Item
    """The caller's, with any that the dialect adds."""
    arguments: Item
    is_direct: bool
    """Only the client's own code will see the request and its reply."""

    def send(self) -> Any:
        return self.resource.create(**self.arguments)


@attrs.frozen
class ClientAdapter(Adapter):
    client: Any
    dialect: Dialect
    model: str
    options: Item
    runtime: Runtime

    @classmethod
    def of(
        cls, client: object, api: Api | None, model: str, options: Item, runtime: Runtime
    ) -> Self:
        check_client(client, options, _OURS)
        spoken = {dialect.name: dialect for dialect in DIALECTS if dialect.serves(client)}
        if api is not None and api not in spoken:
            raise InvalidInput(f"api must be {' or '.join(spoken)} for this client, not {api!r}")
        return cls(
            client, spoken[api] if api else next(iter(spoken.values())), model, options, runtime
        )

    @property
    def target(self) -> Target:
        options = self.options
        beside = [
            {field: options[field]} for field in self.dialect.fixed_fields if field in options
        ]
        described = str(beside)
        preamble = preamble_of(described)
        is_marked = preamble.cache_markers or "cache_control" in str(options.get("extra_body"))
        return Target(
            model_key(self.client, self.model, options),
            self.dialect.bit,
            estimate_of(map(options.get, self.dialect.fixed_fields)),
            reply_limit(options),
            preamble,
            client=self.client,
            options=partial(with_extra_body, options),
            can_recall=can_recall([described]) and not compacts_on_the_server(options),
            may_mark=self.dialect.with_cache_markers is not None and not is_marked,
        )

    async def send(self, request: Request) -> Any:
        return await (await self.prepare(request, self.options)).send()

    async def prepare(self, request: Request, options: Item) -> Post:
        client, dialect, window = self.client, self.dialect, request.entries
        resource, options = dialect.resource(client, options, window)
        direct = is_direct(client, resource)
        if direct and dialect.splices:
            items: list[Any] = Encoded(window)
        else:
            items = await self.runtime.compute(window, partial(items_of, window))
        arguments = options | {"model": self.model, dialect.window_field: items}
        if direct:
            resource, arguments = shortcut(client, resource, arguments)
        return Post(resource, options, arguments, direct)

    def read(self, response: Any) -> ModelReply:
        return read_reply(response, self.dialect)[1]

    def may_have_acted(self, error: Exception) -> bool:
        return isinstance(error, ErrorInReply) and error.has_output

    def typed(self, reply: Item) -> Any:
        """In the client's own type."""
        return self.dialect.as_reply(reply, self.options)

    def reply_from(self, items: Sequence[Entry]) -> Item:
        """A reply that was stored earlier, perhaps from another API. It has no id and no usage."""
        return self.dialect.reply_from(items_of(for_api(list(items), self.dialect)), self.model)

    def replay(self, items: Sequence[Entry]) -> Any:
        return self.typed(self.reply_from(items))


def with_extra_body(options: Item) -> Item:
    return {**options, **(options.get("extra_body") or {})}


def read_reply(response: object, *expected: Dialect) -> tuple[Dialect, ModelReply]:
    """Its shape says which API it came from."""
    reply = plain(response)
    if isinstance(reply, dict) and reply.get("error"):
        raise ErrorInReply(reply["error"], has_output=bool(reply.get("output")))
    for dialect in (*expected, *DIALECTS) if isinstance(reply, dict) else ():
        if dialect.is_reply(reply):
            return dialect, dialect.read_reply(reply)
    raise InvalidInput(
        "record takes a response, a chat completion or an Anthropic message; "
        "for a stream, the final one"
    )
