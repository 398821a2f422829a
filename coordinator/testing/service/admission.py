"""Turning a request's body into the window that the model reads, or refusing it."""

from collections.abc import Collection
from typing import Any

import attrs
import msgspec

from . import chat_rules, messages_rules
from .caching import CacheUse, has_markers
from .gateway import check_gateway
from .ids import Ids, Recent
from .items import text_of
from .pairing import OUTPUT_OF_CALL, check_unique_calls
from .quirks import Quirks, check_quirks, too_long
from .rules import check_compactable, check_items, check_order
from .summaries import check_encrypted_content, since_last_summary
from .tokens import text_tokens, window_tokens
from .wire import Api, Endpoint, Json, Rejection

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
    "stream_options": Json,
}
_ANTHROPIC_TYPES = _PARAMETER_TYPES | {"context_management": Json, "compaction": Json}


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
    limit: int | None
    inline_records: bool
    cache: CacheUse = attrs.Factory(CacheUse)


def parse(raw: bytes) -> Json:
    try:
        return msgspec.json.decode(raw, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Rejection(400, "invalid_json", f"The body is not a JSON object: {error}") from None


def admit(
    api: Api,
    endpoint: Endpoint,
    raw: bytes,
    body: Json,
    *,
    account: str,
    ids: Ids,
    stored: Recent[StoredResponse],
    context_tokens: int | None,
    betas: Collection[str],
    quirks: Quirks,
    inline_records: bool,
) -> Request:
    _check_parameters(api, endpoint, body)
    previous = None
    if api == "chat":
        window = body["messages"]
        chat_rules.check_conversation(window, quirks)
        if quirks.claude_gateway:
            check_gateway(body, account)
    elif api == "anthropic":
        messages_rules.check_request(body, betas, account)
        window = since_last_summary(body["messages"])
    else:
        previous = _find_previous(body, stored)
        sent = _input_of(body)
        check_items(sent, body.get("store") is not False, ids, quirks.complete_items)
        window = sent if previous is None else previous.window() + sent
        check_order(window, ids)
        if quirks.unique_call_ids:
            calls = (item for item in window if item.get("type") in OUTPUT_OF_CALL)
            check_unique_calls(call["call_id"] for call in calls if call.get("call_id"))
        if endpoint == "compact":
            check_compactable(window, body.get("tools") or [])
        for item in window:
            if item.get("type") in ("compaction", "reasoning"):
                check_encrypted_content(item, account)
    check_quirks(api, window, quirks)
    if quirks.refuses_cache_control and has_markers(body, window):
        said = "cache_control: Extra inputs are not permitted"
        raise Rejection(400, "unknown_parameter", said, param="cache_control")

    instructions = {"role": "system", "content": body.get("instructions") or body.get("system")}
    tokens = round(
        (window_tokens(window) + text_tokens(text_of(instructions))) * quirks.token_scale
    )
    if context_tokens is not None and tokens > context_tokens:
        raise too_long(api, tokens, context_tokens, quirks)
    return Request(raw, body, account, previous, window, tokens, context_tokens, inline_records)


def _check_parameters(api: Api, endpoint: Endpoint, body: Json) -> None:
    types = _ANTHROPIC_TYPES if api == "anthropic" else _PARAMETER_TYPES
    for name, expected in types.items():
        if body.get(name) is not None:
            try:
                msgspec.convert(body[name], expected)
            except msgspec.ValidationError as error:
                raise Rejection(400, "invalid_type", f"Invalid '{name}': {error}") from None

    content = ("input", "previous_response_id") if api == "responses" else ("messages",)
    for alternatives in (("model",), content):
        if not any(body.get(name) for name in alternatives):
            names = " or ".join(map(repr, alternatives))
            raise Rejection(400, "missing_required_parameter", f"{names} is required.")

    if (api, endpoint) == ("responses", "compact"):
        for name in ("stream", "store"):
            if name in body:
                raise Rejection(400, "unknown_parameter", f"Unknown parameter '{name}'.")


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
