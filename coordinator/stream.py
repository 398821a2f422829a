"""A reply that is read as it arrives. However it ends, what the caller was given is stored."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Generic, Protocol, Self, TypeVar

import anyio
from msgspec.structs import replace

from coordinator.errors import AlreadyAnswered, CoordinatorError, TurnError
from coordinator.items.entry import Entry
from coordinator.runtime.turn_queue import Ticket, take_ticket
from coordinator.sending import adapters
from coordinator.sending.call import ModelCall
from coordinator.sending.client_stream import ClientStream, Piece
from coordinator.sending.native import ClientAdapter
from coordinator.sending.turn_lease import stored_reply

T = TypeVar("T")


class StreamingTurn(Protocol):
    """What a stream needs of its turn."""

    async def _enter(self, ticket: Ticket) -> object: ...
    async def __aexit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...
    async def _open_call(self, adapter: ClientAdapter, stream: "Stream") -> ModelCall: ...
    async def _store_reply(self, call: ModelCall, whole: bool) -> None: ...
    async def _store_input(self, whole: bool) -> None: ...


class Stream:
    """For `async with`. Iterating gives the client's own events, and `text_stream` only the text.

    The request is sent when the first of either is asked for.
    """

    def __init__(self, turn: StreamingTurn, adapter: ClientAdapter, is_whole_turn: bool) -> None:
        self._turn, self._adapter, self._is_whole_turn = turn, adapter, is_whole_turn
        self._source = ClientStream(adapter)
        self._reads: AsyncGenerator[Iterable[Piece], None] | None = None
        self._arrived: Iterator[Piece] = iter(())
        """What is left of the latest read."""
        self._call: ModelCall | None = None
        """Until its reply is stored, or it has failed with nothing to store."""
        self._is_sent = self._has_given_output = False
        self._repeated: Sequence[Entry] | None = None
        """The reply that an earlier turn with the same key stored."""

    async def __aenter__(self) -> Self:
        return await self._enter(take_ticket() if self._is_whole_turn else None)

    async def _enter(self, ticket: Ticket | None) -> Self:
        if self._reads is not None:
            raise TurnError("a stream can be entered only once")
        if ticket is not None:
            try:
                await self._turn._enter(ticket)
            except AlreadyAnswered as answered:
                self._repeated = stored_reply(answered)
                self._reads = self._source.replaying(self._repeated)
                return self
        try:
            self._call = await self._turn._open_call(self._adapter, self)
        except BaseException as error:
            await self._leave(error)
            raise
        self._reads = adapters.stream(self._call, self._source)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        assert self._reads is not None
        self._arrived = iter(())
        try:
            with anyio.CancelScope(shield=True):
                try:
                    await self._reads.aclose()
                finally:
                    await self._store()
        except CoordinatorError:
            if error is None:  # otherwise the caller's own error, or its cancellation, matters more
                raise
        finally:
            await self._leave(error)

    async def _leave(self, error: BaseException | None) -> None:
        if self._is_whole_turn and self._repeated is None:
            # The stream has stored all that is to be stored.
            error = error or GeneratorExit()
            await self._turn.__aexit__(type(error), error, None)

    def __aiter__(self) -> "Reader[Any]":
        return Reader(self._take_event, self._read_on)

    @property
    def text_stream(self) -> "Reader[str]":
        return Reader(self._take_text, self._read_on)

    @property
    def response(self) -> Any:
        """The client's own reply, with usage. If it was stopped, as much of it as was stored."""
        if self._reads is None or self._call is not None:
            raise TurnError("the reply is not there yet: read the stream to its end, or leave it")
        if self._repeated is not None:
            return self._adapter.replay(self._repeated)
        return self._adapter.typed(self._source.reply(self._has_given_output))

    def _take_event(self) -> Any:
        for piece in self._arrived:
            self._has_given_output = piece.follows_output
            return self._source.typed(piece.event)
        return None

    def _take_text(self) -> str | None:
        for piece in self._arrived:
            self._has_given_output = piece.follows_output
            if piece.text:
                return piece.text
        return None

    async def _read_on(self) -> None:
        if self._reads is None:
            raise TurnError("use the stream inside `async with`")
        try:
            if (unsent := self._call) is not None and not self._is_sent:
                self._is_sent = True
                await unsent.leave_out_deleted()
            self._arrived = iter(await anext(self._reads))
        except StopAsyncIteration:
            with anyio.CancelScope(shield=True):
                await self._store()
            raise
        except Exception:
            if not self._has_given_output:  # a turn that fails before any output leaves no trace
                self._call = None
                await self._reads.aclose()
            raise

    async def _make_way(self) -> None:
        """The turn is about to write or send more, which must come after this reply."""
        if self._call is not None and not (self._has_given_output and self._source.finished):
            raise TurnError("read the stream to its end, or leave it, before the turn goes on")
        await self._store()

    async def _store(self) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        if not self._has_given_output:
            await self._turn._store_input(whole=False)
            return
        reply = self._adapter.read(self._source.reply(with_output=True))
        await call.keep(reply if self._source.finished else replace(reply, tokens=0, id=None))
        await self._turn._store_reply(call, self._source.finished)


class Reader(Generic[T]):
    """Unlike a generator, it needs no closing when its reader breaks off."""

    def __init__(
        self, take: Callable[[], T | None], read_on: Callable[[], Awaitable[None]]
    ) -> None:
        self._take = take
        """Gives the next that has already arrived, if any. It needs no event loop."""
        self._read_on = read_on

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while (each := self._take()) is None:
            await self._read_on()
        return each
