"""Compaction through `POST /responses/compact`.

A response's id is sent only if that response holds exactly what is folded, which needs
`keep_turns=0` or a manual call. Only the last four ids are kept, and a deletion, a checkpoint or a
failed attempt forgets them. Without a usable one, mode "previous_response_id" acts as "auto". In
that mode the caller answers for what the response holds, so a read limit shortens the summary. An
id that we never saw is trusted only in a session with no run results and no deletions.

A history with computer calls needs the computer tool among the options. The id that a compact
request returns cannot be chained.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from coordinator.clients.errors import check_client
from coordinator.clients.splicing import Encoded
from coordinator.compactors.api import account_of, usage_of
from coordinator.compactors.built_in import BuiltInCompactor, TakesEntries
from coordinator.compactors.endpoint import Endpoint
from coordinator.compactors.protocol import Summary
from coordinator.compactors.turn_settings import TurnSettings
from coordinator.dialects import anthropic, responses
from coordinator.dialects.encoding import as_items, encode_items
from coordinator.dialects.protocol import Conditions
from coordinator.dialects.responses.trimming import is_compaction
from coordinator.errors import CompactionError, InvalidInput
from coordinator.items.bodies import Item, items_of
from coordinator.items.entry import RESPONSES, Entry
from coordinator.items.pairing import carried
from coordinator.limits import Limits
from coordinator.policy import Mode, check_mode
from coordinator.requests.windows import assemble, valid
from coordinator.usage import Usage

if TYPE_CHECKING:
    from openai import AsyncOpenAI


@attrs.frozen
class CompactedContext:
    items: list[Item] = attrs.field(repr=False)
    """The next window, valid to send. Replay all of it, in order."""
    usage: Usage
    compaction_response_id: str | None
    """For your records only: the service does not accept it as a `previous_response_id`."""


class OpenAICompactor(BuiltInCompactor):
    """`options` go into every compact request: `instructions`, `tools` and the rest.

    On Azure, `model` is the deployment's name. Histories past `max_input_tokens`, or that the
    service refuses as too long, are folded in pieces.
    """

    apis = frozenset({"responses"})

    def __init__(
        self,
        client: "AsyncOpenAI",
        model: str,
        *,
        mode: Mode = "auto",
        max_input_tokens: int | None = None,
        **options: Any,
    ) -> None:
        check_client(client, options, ours=("input", "previous_response_id", "stream", "store"))
        if anthropic.DIALECT.serves(client):
            raise InvalidInput("OpenAICompactor needs an AsyncOpenAI client")
        self._endpoint = _endpoint(client, retries=False)
        self._client = client
        self._options = {"model": model, **options}
        self.account = account_of(client)
        self.mode = check_mode(mode)
        self.max_input_tokens = max_input_tokens

    async def compact(self, items: list[Item]) -> Summary:
        return await self._summary(self._options, {"input": items})

    def _entry_taker(self) -> TakesEntries:
        return partial(self._compact_entries, self._options)

    def _cache_reader(self, settings: TurnSettings, tokens: int) -> TakesEntries | None:
        if settings.dialect is not responses.DIALECT or tokens > (self.max_input_tokens or tokens):
            return None
        options = settings.repeated_by(self._client, self._options)
        return None if options is None else partial(self._compact_entries, options)

    async def _compact_entries(self, options: Item, window: Sequence[Entry]) -> Summary:
        return await self._summary(options, {"input": Encoded(window)})

    async def compact_response(self, response_id: str) -> Summary:
        return await self._summary(self._options, {"previous_response_id": response_id})

    async def _summary(self, options: Item, source: Item) -> Summary:
        reply = await _post(self._endpoint, options, source)
        return Summary(reply.items, reply.usage)


async def compact_context(
    client: "AsyncOpenAI",
    model: str,
    items: str | Iterable[object] | None = None,
    *,
    previous_response_id: str | None = None,
    **options: Any,
) -> CompactedContext:
    """Compact a window, or a stored response, with one request and no session.

    Instructions, tool declarations, configuration and unanswered calls among `items` are
    carried into the result. Raises `CompactionError`.
    """
    if (items is None) == (previous_response_id is None):
        raise InvalidInput("give either items or previous_response_id")
    check_client(client, options, ours=("input",))
    limits = Limits()
    prefix = [] if items is None else encode_items(as_items(items), limits)
    carry = carried(prefix, ())
    sent = valid(prefix, Conditions(), carry)
    if items is not None and not sent:
        raise InvalidInput("the items hold nothing to compact")
    source: Item = (
        {"input": items_of(sent)} if sent else {"previous_response_id": previous_response_id}
    )
    reply = await _post(_endpoint(client, retries=True), {"model": model, **options}, source)
    window = assemble(prefix, carry, encode_items(reply.items, limits), RESPONSES, sent)
    return attrs.evolve(reply, items=items_of(window))


def _endpoint(client: "AsyncOpenAI", retries: bool) -> Endpoint:
    from openai.types.responses import ResponseCompactParams

    return Endpoint(client, "responses.compact", ResponseCompactParams, retries=retries)


async def _post(endpoint: Endpoint, options: Item, source: Item) -> CompactedContext:
    reply = await endpoint.call(options | source)
    usage = usage_of(reply, responses.DIALECT, options["model"])
    if reply.get("error") or reply.get("status") not in (None, "completed"):  # from a gateway
        raise CompactionError("the service did not finish the compaction", usage=usage)
    output = reply.get("output")
    if not isinstance(output, list) or not any(
        is_compaction(item) and item.get("encrypted_content") for item in output
    ):
        raise CompactionError("the service's reply holds no compaction item", usage=usage)
    return CompactedContext(output, usage, reply.get("id"))
