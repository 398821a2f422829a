"""Distance on loopback: a proxy, in a process of its own, that holds back all that clients send."""

import asyncio
import multiprocessing
import selectors
import socket
from contextlib import contextmanager, suppress


@contextmanager
def delaying_proxy(port, seconds):
    """Gives a port that leads to `port`, with `seconds` added to each round trip."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = listener, port, seconds
        process = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def _run(listener, port, seconds):
    # epoll rounds its timeouts up to whole milliseconds, and select does not.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())

    async def pipe(reader, writer, delay):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(ConnectionError):
            while data := await reader.read(2**20):
                loop.call_later(delay, writer.write, data)
        loop.call_later(delay, writer.close)

    async def connect(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pipe(from_client, to_server, seconds), pipe(from_server, to_client, 0))

    loop.run_until_complete(asyncio.start_server(connect, sock=listener))
    loop.run_forever()
