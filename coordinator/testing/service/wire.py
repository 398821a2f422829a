"""What passes between the service and its two transports."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

import attrs
import msgspec

Json = dict[str, Any]
Api = Literal["responses", "chat", "anthropic"]
Endpoint = Literal["create", "compact", "chat", "models"]
"""What a request is for, on any API: a reply, the provider's own compaction, a summary, or
facts about a model."""


@attrs.frozen
class Reply:
    status: int
    body: bytes
    content_type: str = "application/json"
    retry_after: float | None = None

    def headers(self) -> list[tuple[str, str]]:
        headers = [("content-type", self.content_type), ("content-length", str(len(self.body)))]
        if self.retry_after is not None:
            headers.append(("retry-after", f"{self.retry_after:g}"))
        return headers


# Takes the method, path, headers and body. No reply means that the connection is dropped.
Handler = Callable[[str, str, Mapping[str, str], bytes], Awaitable[Reply | None]]


_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
}


def error_reply(
    api: Api,
    status: int,
    code: str,
    message: str,
    retry_after: float | None = None,
    param: str | None = None,
) -> Reply:
    body: Json
    if api == "anthropic":
        kind = _ANTHROPIC_ERRORS.get(status, "invalid_request_error")
        body = {"type": "error", "error": {"type": kind, "message": message}}
    else:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
    return Reply(status, msgspec.json.encode(body), retry_after=retry_after)


class Rejection(Exception):
    """A request broke one of the service's rules.

    With the status 200, the error is all that the reply or its stream holds. With `after_output`,
    a stream shows some text first.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        after_output: bool = False,
    ) -> None:
        super().__init__(status, code, message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.after_output = after_output

    def __str__(self) -> str:
        return f"{self.status} {self.code}: {self.message}"

    def reply(self, api: Api) -> Reply:
        if self.code == "request_too_large":
            # A proxy in front of the real service refuses these, and it does not speak JSON.
            return Reply(413, b"<html><h1>413 Request Entity Too Large</h1></html>", "text/html")
        return error_reply(api, self.status, self.code, self.message, param=self.param)
