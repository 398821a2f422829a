"""Find out a model's context in the background, once for each account and model.

A look-up asks Anthropic's Models API, vLLM's `/v1/models` or llama.cpp's `/props`, with no retry
and no redirect, and the first request goes without it. No server is asked if `create` is mocked, if
we cannot see the client's key, if the request brings its own credentials, or if a framework runs on
another thread than the host.
"""

import logging
from functools import partial

import anyio

from coordinator.clients import servers
from coordinator.clients.accounts import model_key, model_of, names_an_account
from coordinator.clients.servers import ModelContext
from coordinator.clients.wrappers import untraced
from coordinator.requests.known_limits import MOST_MODELS, KnownLimits
from coordinator.runtime.environment import Runtime
from coordinator.runtime.hooks import contained
from coordinator.runtime.registry import Spawn

LOOKUP_SECONDS = 10

logger = logging.getLogger("coordinator")


class Lookups:
    def __init__(self, known: KnownLimits, runtime: Runtime, spawn: Spawn) -> None:
        self._known, self._runtime, self._spawn = known, runtime, spawn
        self._running: dict[str, anyio.Event] = {}
        self._thread = anyio.CapacityLimiter(1)

    def start(self, client: object, key: str) -> None:
        """Unless the answer is known or on its way. `key` is from `accounts.model_key`."""
        if key in self._running or not self._known.needs_lookup(key, self._runtime.now()):
            return
        # A look-up has only the client's own credentials, and not those that a request adds.
        is_ours = names_an_account(key) and key == model_key(client, model_of(key), {})
        if is_ours and servers.address_of(client) and len(self._running) < MOST_MODELS:
            self._running[key] = anyio.Event()
            self._spawn(self._look_up(client, key))

    async def context_of(self, client: object, model: str) -> ModelContext | None:
        """For a compaction, which can wait for the answer."""
        self.start(client, key := model_key(client, model, {}))
        if key in self._running:
            await self._running[key].wait()
        return self._known.looked_up(key)

    async def idle(self) -> None:
        while self._running:
            await next(iter(self._running.values())).wait()

    async def _look_up(self, client: object, key: str) -> None:
        model, found = model_of(key), None
        try:
            with anyio.move_on_after(LOOKUP_SECONDS), contained(), untraced():
                if servers.is_openai(client):
                    from_table = partial(servers.from_openai_table, model)
                    found = await self._runtime.run_blocking(from_table, self._thread)
                elif not servers.is_mocked(client):
                    found = await servers.from_server(client, model)
        except Exception as error:
            logger.debug("could not look up the limit of %r (%s)", model, type(error).__name__)
        finally:
            self._known.note_lookup(key, found, self._runtime.now())
            self._running.pop(key).set()
