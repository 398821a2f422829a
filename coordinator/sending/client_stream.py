"""The adapter that streams through the caller's own `openai` or `anthropic` client."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Any

import anyio
import msgspec

from coordinator.clients.sse import plain_events
from coordinator.clients.wrappers import is_own_stream
from coordinator.dialects.encoding import plain
from coordinator.errors import ErrorInReply, InvalidInput
from coordinator.items.bodies import Item
from coordinator.items.entry import Entry
from coordinator.requests.request import Request
from coordinator.sending.adapters import StreamAdapter
from coordinator.sending.native import ClientAdapter


class Piece(msgspec.Struct, gc=False):
    event: Any
    """For `ClientStream.typed`."""
    text: str
    follows_output: bool
    """This event or an earlier one holds output, or ends the reply."""


class ClientStream(StreamAdapter):
    """What it passes on is the pieces of one read from the connection. Once there is output, an
    event joins the reply only as its piece is taken, so the reply is what the caller was given."""

    def __init__(self, adapter: ClientAdapter) -> None:
        if adapter.dialect.assembler is None:
            raise InvalidInput(f"the {adapter.dialect.name} API cannot be streamed")
        self._adapter, self._new_assembler = adapter, adapter.dialect.assembler
        self._assembler = self._new_assembler()
        self._options = adapter.options
        """Those that were sent, which decide the type of an event."""
        self._is_plain = True
        """Its events are plain JSON. Otherwise the client has built their types."""
        self._failure: Exception | None = None

    @property
    def finished(self) -> bool:
        return self._assembler.finished

    def reply(self, with_output: bool) -> Item:
        return (self._assembler if with_output else self._new_assembler()).reply()

    def typed(self, event: Any) -> Any:
        """In the client's own type. It is made from a copy, since the caller may change it."""
        if not self._is_plain:
            return event
        return self._adapter.dialect.as_event(msgspec.to_builtins(event), self._options)

    async def events(self, request: Request) -> AsyncGenerator[Iterable[Piece], None]:
        adapter, client = self._adapter, self._adapter.client
        self._assembler, self._failure = self._new_assembler(), None
        options = adapter.dialect.stream_options | adapter.options | {"stream": True}
        post = await adapter.prepare(request, options)
        upstream = await post.send()
        try:
            self._options = post.options
            self._is_plain = post.is_direct and is_own_stream(client, upstream)
            source = plain_events(client, upstream) if self._is_plain else _one_by_one(upstream)
            async with aclosing(source) as reads:
                async for events in reads:
                    pieces = self._pieces(events)
                    while not self._has_begun() and (piece := next(pieces, None)):
                        yield (piece,)
                    yield pieces
                    if self._failure is not None:
                        raise self._failure
        finally:
            with anyio.CancelScope(shield=True):
                await upstream.close()
        if not self.finished:
            raise ErrorInReply("the stream broke off before the end of the reply")

    def _pieces(self, events: Iterable[Any]) -> Iterator[Piece]:
        """It may run on the caller's thread, so it leaves an error for `events` to raise."""
        assembler, is_plain = self._assembler, self._is_plain
        try:
            for event in events:
                text = assembler.add(event if is_plain else plain(event))
                yield Piece(event, text, assembler.has_output or assembler.finished)
        except Exception as error:
            self._failure = error

    async def replaying(self, items: Sequence[Entry]) -> AsyncGenerator[Iterable[Piece], None]:
        """The events of a reply that was stored earlier."""
        adapter = self._adapter
        for event in adapter.dialect.events_of(adapter.reply_from(items)):
            yield (Piece(event, self._assembler.add(event), True),)

    def _has_begun(self) -> bool:
        return self._assembler.has_output or self._assembler.finished

    def shows_output(self, event: Iterable[Piece]) -> bool:
        return self._failure is None and self._has_begun()

    def failed_with_output(self) -> bool:
        return self._assembler.has_output


async def _one_by_one(upstream: Any) -> AsyncGenerator[Iterable[Any], None]:
    async with aclosing(aiter(upstream)) as events:
        async for event in events:
            yield (event,)
