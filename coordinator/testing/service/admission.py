"""Turning a request's body into the window that the model reads, or refusing it."""

from typing import Any

import attrs
import msgspec

from .ids import Ids, Recent
from .rules import check_compactable, check_items, check_order
from .summaries import check_encrypted_content
from .tokens import text_tokens, window_tokens
from .wire import Endpoint, Json, Rejection

_PARAMETER_TYPES: dict[str, Any] = {
    "model": str,
    "instructions": str,
    "previous_response_id": str,
    "store": bool,
    "stream": bool,
    "include": list[str],
    "tools": list[Json],
    "messages": list[Json],
    "context_management": list[Json],
}


@attrs.frozen
class StoredResponse:
    """One link of a chain. As bytes it shares the request log's memory and costs the GC nothing."""

    previous: "StoredResponse | None" = attrs.field(repr=False)
    request: bytes
    output: bytes

    def window(self) -> list[Json]:
        newest_first = []
        link: StoredResponse | None = self
        while link is not None:
            newest_first.append(msgspec.json.decode(link.output))
            newest_first.append(_input_of(msgspec.json.decode(link.request)))
            link = link.previous
        return [item for items in reversed(newest_first) for item in items]


@attrs.frozen
class Request:
    """A request that broke no rule."""

    raw: bytes
    body: Json
    account: str
    previous: StoredResponse | None
    window: list[Json]
    tokens: int


def parse(raw: bytes) -> Json:
    try:
        return msgspec.json.decode(raw, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Rejection(400, "invalid_json", f"The body is not a JSON object: {error}") from None


def admit(
    endpoint: Endpoint,
    raw: bytes,
    body: Json,
    *,
    account: str,
    ids: Ids,
    stored: Recent[StoredResponse],
    context_tokens: int | None,
) -> Request:
    _check_parameters(endpoint, body)
    previous = None
    if endpoint == "chat":
        window = body["messages"]
    else:
        previous = _find_previous(body, stored)
        sent = _input_of(body)
        check_items(sent, body.get("store") is not False, ids)
        window = sent if previous is None else previous.window() + sent
        check_order(window, ids)
        if endpoint == "compact":
            check_compactable(window, body.get("tools") or [])
        for item in window:
            if item.get("type") in ("compaction", "reasoning"):
                check_encrypted_content(item, account)

    tokens = window_tokens(window) + text_tokens(body.get("instructions") or "")
    if context_tokens is not None and tokens > context_tokens:
        message = f"The input of {tokens} tokens exceeds the context window of {context_tokens}."
        raise Rejection(400, "context_length_exceeded", message)
    return Request(raw, body, account, previous, window, tokens)


def _check_parameters(endpoint: Endpoint, body: Json) -> None:
    for name, expected in _PARAMETER_TYPES.items():
        if body.get(name) is not None:
            try:
                msgspec.convert(body[name], expected)
            except msgspec.ValidationError as error:
                raise Rejection(400, "invalid_type", f"Invalid '{name}': {error}") from None

    content = ("messages",) if endpoint == "chat" else ("input", "previous_response_id")
    for alternatives in (("model",), content):
        if not any(body.get(name) for name in alternatives):
            names = " or ".join(map(repr, alternatives))
            raise Rejection(400, "missing_required_parameter", f"{names} is required.")

    if endpoint == "compact":
        for name in ("stream", "store"):
            if name in body:
                raise Rejection(400, "unknown_parameter", f"Unknown parameter '{name}'.")
    elif endpoint == "chat" and body.get("stream"):
        raise Rejection(400, "unsupported_value", "The simulated chat endpoint does not stream.")


def _find_previous(body: Json, stored: Recent[StoredResponse]) -> StoredResponse | None:
    response_id = body.get("previous_response_id")
    if response_id is None:
        return None
    if (previous := stored.get(response_id)) is None:
        message = f"Previous response with id '{response_id}' not found."
        raise Rejection(400, "previous_response_not_found", message)
    return previous


def _input_of(body: Json) -> list[Json]:
    sent = body.get("input") or []
    if isinstance(sent, str):
        return [{"role": "user", "content": sent}]
    if not isinstance(sent, list):
        raise Rejection(400, "invalid_type", "'input' must be a string or a list of items.")
    return sent
