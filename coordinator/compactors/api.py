"""What the built-in compactors need from a client: raw replies, typed failures and usage."""

import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

from coordinator.clients import accounts
from coordinator.clients.overflow import error_body, overflow_of
from coordinator.errors import (
    CompactionError,
    ContextOverflow,
    InvalidInput,
    ResponseNotFound,
    UnreadableSummary,
)
from coordinator.items.bodies import Item
from coordinator.usage import Usage

DEFAULT_PAUSE = 1.0

_PASSING_STATUSES = (408, 409, 429)


@contextmanager
def as_compaction_errors() -> Iterator[None]:
    """Say of a client's error how the attempt should go on."""
    try:
        yield
    except Exception as error:
        if _is_a(error, "APIStatusError"):
            raise _classify(error) from error
        if _is_a(error, "APIConnectionError"):
            raise CompactionError(f"the service did not answer ({type(error).__name__})") from error
        raise


def _is_a(value: object, name: str) -> bool:
    """By name, since `openai` and `anthropic` share theirs and either is slow to import."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def is_anthropic(client: object) -> bool:
    return any(kind.__module__.startswith("anthropic.") for kind in type(client).__mro__)


def is_unreadable(error: BaseException | None) -> bool:
    return getattr(error, "code", None) == "invalid_encrypted_content"


def _classify(error: Any) -> CompactionError:
    # The service's own message may quote the conversation.
    body = error_body(error)
    status, code = error.status_code, body.get("code")
    label = code or body.get("type")
    named = f" ({label})" if label and re.fullmatch(r"[\w.]{1,64}", str(label)) else ""
    said = f"the service answered {status}{named}"
    if overflow_of(error):
        return ContextOverflow(said)
    if is_unreadable(error):
        return UnreadableSummary(f"{said}: {UnreadableSummary.REMEDY}", permanent=True)
    if code == "previous_response_not_found" or body.get("param") == "previous_response_id":
        return ResponseNotFound(said)
    if "insufficient_quota" in (code, body.get("type")):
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


def count_at(value: object, *path: str) -> int:
    """A count in a reply, or 0: compatible servers leave out or null any part of their usage."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int) else 0


def openai_usage(reply: Item, model: str, read: str, written: str) -> Usage:
    return Usage(
        count_at(reply, "usage", read),
        count_at(reply, "usage", written),
        cached_tokens=count_at(reply, "usage", f"{read}_details", "cached_tokens"),
        model=_model_of(reply, model),
    )


def anthropic_usage(reply: Item, model: str) -> Usage:
    """A compaction is billed in `iterations` alone, and `input_tokens` leaves the cache out."""
    match reply:
        case {"usage": {"iterations": [_, *_] as parts}}:
            pass
        case _:
            parts = [reply.get("usage")]

    def total(field: str) -> int:
        return sum(count_at(part, field) for part in parts)

    cached = total("cache_read_input_tokens")
    return Usage(
        total("input_tokens") + total("cache_creation_input_tokens") + cached,
        total("output_tokens"),
        cached_tokens=cached,
        model=_model_of(reply, model),
    )


def _model_of(reply: Item, asked: str) -> str:
    model = reply.get("model")
    return model if model and isinstance(model, str) else asked


def account_of(client: Any) -> Hashable:
    """A client that fetches its credentials for each request is an account of its own."""
    return accounts.account_of(client) or id(client)


def check_client(client: object, options: Item, ours: Iterable[str]) -> None:
    if _is_a(client, "SyncAPIClient"):
        wanted = "AsyncAnthropic" if is_anthropic(client) else "AsyncOpenAI"
        raise InvalidInput(f"pass an {wanted} client; the blocking one would stall every session")
    for name in ours:
        if options.get(name):
            raise InvalidInput(f"the option {name!r} cannot be used here")
