"""The two loops that drive a model call. A way in supplies only how to send, and how to read.

They run where the caller does, which may be another thread than the host's.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from coordinator.dialects.protocol import ModelReply
from coordinator.requests.request import Request
from coordinator.sending.call import ModelCall
from coordinator.sending.flight import Flight

OnHost = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""Runs a coroutine function on the host's loop."""


def here(call: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
    return call()


class Adapter(ABC):
    @abstractmethod
    async def send(self, request: Request) -> Any:
        """The response, in the type that the way in's caller expects."""

    @abstractmethod
    def read(self, response: Any) -> ModelReply: ...

    def may_have_acted(self, error: Exception) -> bool:
        """Whether output was shown or a hosted tool may have run, and either would happen again."""
        return False


class StreamAdapter(ABC):
    @abstractmethod
    def events(self, request: Request) -> AsyncGenerator[Any, None]: ...

    @abstractmethod
    def shows_output(self, event: Any) -> bool:
        """False for one that only opens the response, or refuses it."""

    def reply_in(self, event: Any) -> ModelReply | None:
        """The whole reply, if the call must keep that before the event is passed on."""
        return None

    def failed_with_output(self) -> bool:
        """Whether the error came with output, in which a hosted tool may have run."""
        return False


async def send(call: ModelCall, adapter: Adapter, on_host: OnHost = here) -> Any:
    while True:
        try:
            with Flight(call) as flight:
                await on_host(flight.begin)
                response = await adapter.send(call.request)
            reply = adapter.read(response)
        except Exception as error:
            if adapter.may_have_acted(error) or not await on_host(partial(call.refused, error)):
                call.give_up(error)
        else:
            if await on_host(partial(call.accept, reply)):
                return response


async def stream(
    call: ModelCall, adapter: StreamAdapter, on_host: OnHost = here
) -> AsyncGenerator[Any, None]:
    """A refusal may come after the first few events, so those wait until there is output."""
    while True:
        waiting: list[Any] | None = []
        try:
            with Flight(call) as flight:
                await on_host(flight.begin)
                async with aclosing(adapter.events(call.request)) as events:
                    async for event in events:
                        if waiting is not None and not adapter.shows_output(event):
                            waiting.append(event)
                            continue
                        if (reply := adapter.reply_in(event)) is not None:
                            flight.end()
                            await on_host(partial(call.keep, reply))
                        if waiting is not None:
                            earlier, waiting = waiting, None
                            for each in earlier:
                                yield each
                        yield event
        except Exception as error:
            may_repeat = waiting is not None and not adapter.failed_with_output()
            if may_repeat and await on_host(partial(call.refused, error)):
                continue
            for each in waiting or ():
                yield each
            if waiting is None:
                raise
            call.give_up(error)
        for each in waiting or ():
            yield each
        return
