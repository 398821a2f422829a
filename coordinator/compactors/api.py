"""What both built-in compactors need from the `openai` client: raw replies and typed failures."""

import re
from collections.abc import Awaitable, Iterable
from email.utils import parsedate_to_datetime
from time import time
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from coordinator.errors import (
    CompactionError,
    ContextOverflow,
    InvalidInput,
    ResponseNotFound,
    UnreadableSummary,
)
from coordinator.items.entry import Item, decode_item
from coordinator.usage import Usage

if TYPE_CHECKING:
    from openai import APIStatusError

DEFAULT_PAUSE = 1.0

_OVERFLOW_CODES = ("context_length_exceeded", "array_above_max_length", "string_above_max_length")
# vLLM and llama.cpp say so only in prose.
_OVERFLOW_PROSE = re.compile(
    r"context[ _](length|size|window)|maximum model length|(prompt|input) is too long",
    re.IGNORECASE,
)
_PASSING_STATUSES = (408, 409, 429)


class RawReply(Protocol):
    @property
    def content(self) -> bytes: ...


async def raw_json(call: Awaitable[RawReply]) -> Item:
    """The typed reply would misread retained user messages and add nulls, so we take the JSON."""
    import openai  # slow to import, and whoever has a client has done so already

    try:
        reply = await call
    except openai.APIStatusError as error:
        raise _classify(error) from error
    except openai.APIConnectionError as error:
        raise CompactionError(f"the service did not answer ({type(error).__name__})") from error
    try:
        return decode_item(reply.content)
    except msgspec.DecodeError:
        raise CompactionError("the service's reply is not a JSON object") from None


def is_overflow(error: "APIStatusError") -> bool:
    return (
        error.status_code == 413
        or error.code in _OVERFLOW_CODES
        or (error.status_code == 400 and _OVERFLOW_PROSE.search(error.message) is not None)
    )


def is_unreadable(error: BaseException | None) -> bool:
    return getattr(error, "code", None) == "invalid_encrypted_content"


def _classify(error: "APIStatusError") -> CompactionError:
    # The service's own message may quote the conversation.
    status, code = error.status_code, error.code
    named = f" ({code})" if code and re.fullmatch(r"[\w.]{1,64}", str(code)) else ""
    said = f"the service answered {status}{named}"
    if is_overflow(error):
        return ContextOverflow(said)
    if is_unreadable(error):
        return UnreadableSummary(f"{said}: {UnreadableSummary.REMEDY}", permanent=True)
    if code == "previous_response_not_found" or error.param == "previous_response_id":
        return ResponseNotFound(said)
    if "insufficient_quota" in (code, error.type):
        return CompactionError(said, permanent=True)  # a 429 that no wait will cure
    if status < 500 and status not in _PASSING_STATUSES:
        return CompactionError(said, permanent=True)
    pause = _retry_after(error.response.headers)
    if pause is None and status == 429:
        pause = DEFAULT_PAUSE
    return CompactionError(said, retry_after=pause)


def _retry_after(headers: Any) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d*)?", headers.get(name, "")):
            return float(headers[name]) * unit
    try:
        return float(parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time())
    except ValueError:
        return None


def usage_of(reply: Item, input_field: str, output_field: str) -> Usage:
    usage = reply.get("usage")
    counts = [usage.get(f) if isinstance(usage, dict) else 0 for f in (input_field, output_field)]
    return Usage(*(count if isinstance(count, int) else 0 for count in counts))


def with_body(options: Item, body: Item) -> Item:
    """Items go in `extra_body`: as a typed argument, the client spends 30 us on each of them."""
    return {**options, "extra_body": {**(options.get("extra_body") or {}), **body}}


def check_client(client: object, options: Item, ours: Iterable[str]) -> None:
    import openai

    if isinstance(client, openai.OpenAI):
        raise InvalidInput("pass an AsyncOpenAI client; the blocking one would stall every session")
    for name in ours:
        if options.get(name):
            raise InvalidInput(f"the option {name!r} cannot be used here")
