"""An `openai` client that calls the service directly."""

from typing import Any

import anyio
import httpx2
from openai import AsyncOpenAI

from .wire import Handler


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        body = await request.aread()
        # Timeouts are a transport's job: without this, the client's `timeout` would do nothing.
        with anyio.move_on_after(request.extensions.get("timeout", {}).get("read")):
            reply = await self._handler(request.method, request.url.path, body)
            if reply is None:
                raise httpx2.RemoteProtocolError("The server disconnected.", request=request)
            return httpx2.Response(reply.status, headers=reply.headers(), content=reply.body)
        raise httpx2.ReadTimeout("The server did not reply in time.", request=request)


class _Client(AsyncOpenAI):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Or the first request looks this up on a thread, and virtual time jumps meanwhile.
        self._platform = "Unknown"


def connect(handler: Handler, options: dict[str, Any]) -> AsyncOpenAI:
    defaults = {"api_key": "simulated", "base_url": "http://service.invalid/v1", "max_retries": 0}
    # A proxy named in the environment would take precedence over the transport.
    http_client = httpx2.AsyncClient(transport=_Transport(handler), trust_env=False)
    return _Client(http_client=http_client, **{**defaults, **options})
