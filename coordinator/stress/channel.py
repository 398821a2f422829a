"""Messages between the driver and a worker, as lines of JSON on a socket pair."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import anyio
import msgspec
from anyio.abc import ByteStream

from coordinator.stress.calls import Answer, Call, Message, Notice
from coordinator.stress.plan import Plan


class Start(Message):
    plan: Plan
    seed: int


class Request(Message):
    number: int
    call: Call


class Response(Message):
    number: int
    answer: Answer


TO_WORKER = msgspec.json.Decoder(Start | Request)
FROM_WORKER = msgspec.json.Decoder(Response | Notice)

_HUNG_UP = (anyio.EndOfStream, anyio.BrokenResourceError)


class Channel:
    """The outbox needs no bound: each caller has one call in flight."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._outbox = bytearray()
        self._filled = anyio.Event()

    def send(self, message: Message) -> None:
        self._outbox += msgspec.json.encode(message) + b"\n"
        self._filled.set()

    async def transmit(self) -> None:
        with suppress(*_HUNG_UP):
            while True:
                await self._filled.wait()
                lines, self._outbox, self._filled = self._outbox, bytearray(), anyio.Event()
                await self._stream.send(bytes(lines))

    async def receive(self, decoder: msgspec.json.Decoder[Any]) -> AsyncGenerator[Any, None]:
        """Until the other side hangs up, which may be in the middle of a line."""
        rest = b""
        with suppress(*_HUNG_UP):
            while True:
                *lines, rest = (rest + await self._stream.receive()).split(b"\n")
                for line in lines:
                    yield decoder.decode(line)
