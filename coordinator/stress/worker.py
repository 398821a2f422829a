"""A worker process. Its standard input is a socket to the driver, and it ends when that does."""

import logging
import sys
from contextlib import aclosing

import anyio
from anyio.abc import UNIXSocketStream

from coordinator.stress.channel import TO_WORKER, Channel, Request, Response
from coordinator.stress.station import open_station


async def serve() -> None:
    async def answer(request: Request) -> None:
        channel.send(Response(request.number, await station.perform(request.call)))

    channel = Channel(await UNIXSocketStream.from_socket(sys.stdin.fileno()))
    async with aclosing(channel.receive(TO_WORKER)) as messages:
        start = await anext(messages)
        async with (
            open_station(start.plan, channel.send, start.seed) as station,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(channel.transmit)
            async for request in messages:
                tasks.start_soon(answer, request)
            tasks.cancel_scope.cancel()


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the driver counts what the host would warn of
    try:
        anyio.run(serve, backend=sys.argv[1])
    except Exception as error:
        sys.exit(f"a stress worker failed: {error!r}")
