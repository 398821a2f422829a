"""Real clients that call the service directly."""

from typing import TYPE_CHECKING, Any

import anyio
import httpx2
from openai import AsyncOpenAI

from .wire import Handler

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        body = await request.aread()
        # Timeouts are a transport's job: without this, the client's `timeout` would do nothing.
        with anyio.move_on_after(request.extensions.get("timeout", {}).get("read")):
            reply = await self._handler(request.method, request.url.path, request.headers, body)
            if reply is None:
                raise httpx2.RemoteProtocolError("The server disconnected.", request=request)
            return httpx2.Response(reply.status, headers=reply.headers(), content=reply.body)
        raise httpx2.ReadTimeout("The server did not reply in time.", request=request)


def connect(handler: Handler, options: dict[str, Any]) -> AsyncOpenAI:
    return _Client(**_options(handler, "/v1") | options)


def connect_anthropic(handler: Handler, options: dict[str, Any]) -> "AsyncAnthropic":
    from anthropic import AsyncAnthropic  # an extra

    class Client(_KnownPlatform, AsyncAnthropic):
        pass

    return Client(**_options(handler, "") | options)


class _KnownPlatform:
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Or the first request looks this up on a thread, and virtual time jumps meanwhile.
        self._platform: Any = "Unknown"


class _Client(_KnownPlatform, AsyncOpenAI):
    pass


def _options(handler: Handler, root: str) -> dict[str, Any]:
    return {
        "api_key": "simulated",
        "base_url": f"http://service.invalid{root}",
        "max_retries": 0,
        # A proxy named in the environment would take precedence over the transport.
        "http_client": httpx2.AsyncClient(transport=_Transport(handler), trust_env=False),
    }
