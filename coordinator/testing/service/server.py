"""The service over real HTTP, for other processes and for clients that a test cannot replace."""

import contextlib
import functools
from collections.abc import AsyncIterator

import anyio
import h11
from anyio.abc import SocketAttribute, SocketStream

from .wire import Handler, Reply

_CLIENT_GONE = (anyio.EndOfStream, anyio.BrokenResourceError, ConnectionError)


@contextlib.asynccontextmanager
async def serve(handler: Handler) -> AsyncIterator[str]:
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(listener.serve, functools.partial(_converse, handler))
                yield f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}/v1"
                tasks.cancel_scope.cancel()
            return
        except BaseExceptionGroup as group:
            if len(group.exceptions) > 1:
                raise
            failure = group.exceptions[0]
        # A failed assertion in the caller's block should come out as itself.
        raise failure


async def _converse(handler: Handler, stream: SocketStream) -> None:
    connection = h11.Connection(h11.SERVER)
    async with stream:
        with contextlib.suppress(h11.RemoteProtocolError, *_CLIENT_GONE):
            while True:
                request = await _receive(connection, stream)
                reply = None
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(_cancel_on_hangup, connection, stream, tasks.cancel_scope)
                    reply = await handler(*request)
                    tasks.cancel_scope.cancel()
                if reply is None:
                    return
                await stream.send(_encode(connection, reply, with_body=request[0] != "HEAD"))
                if connection.our_state is not h11.DONE:
                    return
                connection.start_next_cycle()


async def _receive(
    connection: h11.Connection, stream: SocketStream
) -> tuple[str, str, dict[str, str], bytes]:
    method = path = ""
    headers = {}
    body = bytearray()
    while True:
        event = connection.next_event()
        if isinstance(event, h11.Request):
            method, path = event.method.decode(), event.target.decode().partition("?")[0]
            headers = {name.decode(): value.decode("latin-1") for name, value in event.headers}
        elif isinstance(event, h11.Data):
            body += event.data
        elif isinstance(event, h11.EndOfMessage):
            return method, path, headers, bytes(body)
        else:
            connection.receive_data(await stream.receive())


async def _cancel_on_hangup(
    connection: h11.Connection, stream: SocketStream, scope: anyio.CancelScope
) -> None:
    """Stop a request whose client has left, or it would count as in flight for ever."""
    with contextlib.suppress(*_CLIENT_GONE):
        while True:
            connection.receive_data(await stream.receive())
    scope.cancel()


def _encode(connection: h11.Connection, reply: Reply, with_body: bool) -> bytes:
    events = (
        h11.Response(status_code=reply.status, headers=reply.headers()),
        h11.Data(reply.body if with_body else b""),
        h11.EndOfMessage(),
    )
    return b"".join(connection.send(event) or b"" for event in events)
