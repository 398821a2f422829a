"""Put a streamed reply together from its events. Each API has its own assembler."""

from abc import ABC, abstractmethod

import msgspec

from coordinator.errors import CoordinatorError
from coordinator.items.bodies import Item, decode_item


class Assembler(ABC):
    """Reads the events of one stream, in order."""

    has_output: bool = False
    """An event carried text, thinking, a call or a hosted tool. Opening events, pings and empty
    deltas do not count."""

    finished: bool = False
    """The service ended the reply properly. Usage may still follow."""

    @abstractmethod
    def add(self, event: Item) -> str:
        """Take an event as plain JSON, leave it unchanged, and return the reply text that it adds.

        Raises `StreamFailure` if the event reports an error.
        """

    @abstractmethod
    def reply(self) -> Item:
        """The reply so far, in the shape that the API gives when it does not stream.

        Until the stream is finished, it holds only what is safe to store and send again. It may
        share values with the events, so copy it before changing it.
        """


class StreamFailure(CoordinatorError):
    """The service reported an error inside a stream that began well."""

    def __init__(self, body: Item | str) -> None:
        super().__init__(body)
        self.body: Item = body if isinstance(body, dict) else {"message": body}
        # Anthropic's errors have a type and no code.
        self.code: str | int | None = self.body.get("code") or self.body.get("type")
        self.status_code = _http_status(self.body)

    def __str__(self) -> str:
        return str(self.body.get("message") or "the stream failed")


def _http_status(error: Item) -> int | None:
    """Gateways give it as a number or as digits, in fields where others put their own codes."""
    for name in ("status_code", "status", "code"):
        digits = str(error.get(name))
        if digits.isdecimal() and 400 <= int(digits) < 600:
            return int(digits)
    return None


def whole_arguments(text: str) -> Item | None:
    """A call's arguments, or None if they are not a whole JSON object."""
    try:
        return decode_item(text)
    except msgspec.DecodeError:
        return None
