"""Read a client's stream as plain JSON, for a client that `wrappers.is_direct` has passed.

A client takes ten times as long to split an event's lines and build its type. We read only events
of the usual form. At anything else, be it an error, the end or a broken connection, the client
takes over and reads the rest, so what that means and what it raises are still its own decisions.
"""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing
from typing import Any

import msgspec

from coordinator.dialects.protocol import is_client_of
from coordinator.items.bodies import Item, decode_item

_EVENT_LINE = re.compile(rb"event: (?!error\n|thread\.)[\w.]+\n")
_PING = b"event: ping\n"


async def plain_events(client: Any, stream: Any) -> AsyncGenerator[Iterable[Item], None]:
    """The events of each read from the connection, which last until the next is asked for.

    The caller closes `stream`.
    """
    parser = _Parser(is_anthropic=is_client_of("anthropic", client))
    failure: Exception | None = None
    async with aclosing(stream.response.aiter_bytes()) as reads:
        try:
            async for read in reads:
                yield (events := parser.feed(read))
                events.clear()  # or they would age while we wait, and cost full garbage collections
                if parser.has_stopped:
                    break
        except Exception as error:
            failure = error
        if parser.unread or failure:
            rest = _Rest(b"".join(parser.unread), failure, reads)
            async with _stream_of(rest, client, stream) as own, aclosing(aiter(own)) as later:
                async for event in later:
                    yield (event,)


class _Parser:
    def __init__(self, is_anthropic: bool) -> None:
        self._is_anthropic = is_anthropic
        """Its client skips pings, and events that have no name."""
        self._usual_head: bytes | None = None
        """That of the last event, which most often is the next one's too."""
        self.unread: list[bytes] = []
        self.has_stopped = False
        """`unread` begins with something that is not of the usual form."""

    def feed(self, read: bytes) -> list[Item]:
        self.unread.append(read)
        if b"\n" not in read and b"\r" not in read:  # a picture takes many reads
            return []
        text = b"".join(self.unread)
        if b"\r" in text:
            if text.count(b"\r", 0, -1) != text.count(b"\r\n"):
                self.has_stopped = True
                return []
            text = text.replace(b"\r\n", b"\n")
        blocks = text.split(b"\n\n")
        events: list[Item] = []
        taken, usual = 0, self._usual_head
        for block in blocks[:-1]:
            head, _, data = block.partition(b"data: ")
            if head == usual or self._is_usual(head):
                try:
                    event, usual = decode_item(data), head
                except (msgspec.DecodeError, UnicodeDecodeError):
                    break
                if event.get("error"):
                    break
                events.append(event)
            elif not self._says_nothing(block):
                break
            taken += 1
        self._usual_head = usual
        self.has_stopped = taken < len(blocks) - 1
        rest = b"\n\n".join(blocks[taken:])
        self.unread = [rest] if rest else []
        return events

    def _says_nothing(self, block: bytes) -> bool:
        if block.startswith(b":"):  # a comment, which keeps the connection alive
            return b"\n" not in block
        return self._is_anthropic and block.startswith(_PING) and block.count(b"\n") == 1

    def _is_usual(self, head: bytes) -> bool:
        """`head` is what comes before an event's data."""
        if not head:
            return not self._is_anthropic
        return bool(_EVENT_LINE.fullmatch(head)) and not (self._is_anthropic and head == _PING)


class _Rest:
    """Not an iterator, which httpx would read only once. A client iterates a second time to drain
    the connection, and otherwise could not use that again."""

    def __init__(
        self, unread: bytes, failure: Exception | None, reads: AsyncIterator[bytes]
    ) -> None:
        self._unread, self._failure, self._reads = unread, failure, reads

    async def __aiter__(self) -> AsyncIterator[bytes]:
        unread, self._unread = self._unread, b""
        if unread:
            yield unread
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        async for read in self._reads:
            yield read


def _stream_of(rest: _Rest, client: Any, stream: Any) -> Any:
    """One of the client's own, which gives plain JSON. The bytes are no longer compressed."""
    first = stream.response
    response = type(first)(
        first.status_code,
        headers=[pair for pair in first.headers.multi_items() if pair[0] != "content-encoding"],
        content=rest,
        request=first.request,
        extensions=first.extensions,
    )
    return type(stream)(cast_to=object, response=response, client=client)
