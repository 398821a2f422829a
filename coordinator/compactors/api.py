"""What the built-in compactors need from a client: raw replies, typed failures and usage."""

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

import attrs

from coordinator.clients import accounts
from coordinator.clients.errors import is_a, is_unreadable
from coordinator.clients.overflow import error_body, overflow_of
from coordinator.dialects.protocol import Dialect
from coordinator.errors import (
    CompactionError,
    ContextOverflow,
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
        if is_a(error, "APIStatusError"):
            raise _classify(error) from error
        if is_a(error, "APIConnectionError"):
            raise CompactionError(f"the service did not answer ({type(error).__name__})") from error
        raise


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


def usage_of(reply: Item, dialect: Dialect, model: str) -> Usage:
    named = reply.get("model")
    return attrs.evolve(
        dialect.read_usage(reply), model=named if named and type(named) is str else model
    )


def account_of(client: Any) -> Hashable:
    """A client that fetches its credentials for each request is an account of its own."""
    return accounts.account_of(client) or id(client)
