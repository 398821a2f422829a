"""The async and the blocking host behind one interface, so that one list of calls serves both."""

from contextlib import asynccontextmanager

from coordinator import Coordinator
from coordinator.blocking import BlockingCoordinator

INTERFACES = ("async", "blocking")


async def opened(stack, interface, db, **options):
    if interface == "async":
        return await stack.enter_async_context(Coordinator(db, **options))
    return Awaitable(stack.enter_context(BlockingCoordinator(db, **options)))


async def read_stream(unopened, choose):
    """To the end of what `choose` takes from the stream."""
    if hasattr(unopened, "__aenter__"):
        async with unopened as stream:
            return [each async for each in choose(stream)]
    with unopened as stream:
        return list(choose(stream))


class Awaitable:
    """A blocking host or session, made to look async."""

    def __init__(self, inner):
        self.inner = inner

    def session(self, session_id):
        return Awaitable(self.inner.session(session_id))

    def stream(self, *arguments, **options):
        return self.inner.stream(*arguments, **options)

    @asynccontextmanager
    async def turn(self, question):
        with self.inner.turn(question) as turn:
            yield Awaitable(turn)

    def __getattr__(self, name):
        if not callable(found := getattr(self.inner, name)):
            return found

        async def call(*arguments, **options):
            return found(*arguments, **options)

        return call
