"""What passes between the service and its two transports."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

import attrs
import msgspec

Json = dict[str, Any]
Endpoint = Literal["create", "compact", "chat"]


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


# Takes the method, path and body. No reply means that the connection is dropped.
Handler = Callable[[str, str, bytes], Awaitable[Reply | None]]


def error_reply(status: int, code: str, message: str, retry_after: float | None = None) -> Reply:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {"message": message, "type": kind, "param": None, "code": code}
    return Reply(status, msgspec.json.encode({"error": error}), retry_after=retry_after)


class Rejection(Exception):
    """A request broke one of the service's rules."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.status = status
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.status} {self.code}: {self.message}"

    def reply(self) -> Reply:
        if self.status == 413:
            # A proxy in front of the real service refuses these, and it does not speak JSON.
            return Reply(413, b"<html><h1>413 Request Entity Too Large</h1></html>", "text/html")
        return error_reply(self.status, self.code, self.message)
