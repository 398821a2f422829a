"""Which API a request speaks, what it is for, and how its reply travels."""

from collections.abc import Collection

import msgspec

from . import chat_replies, messages_replies, streaming
from .chat_rules import asks_for_summary
from .wire import Api, Endpoint, Json, Reply

_PATHS: dict[str, Api] = {
    "/responses": "responses",
    "/responses/compact": "responses",
    "/chat/completions": "chat",
    "/messages": "anthropic",
    # Anthropic's client adds its own /v1 to the base URL that `serve` gives.
    "/v1/messages": "anthropic",
}
_ROUTES = {root + path: api for path, api in _PATHS.items() for root in ("/v1", "/openai/v1")}


def route(path: str) -> Api | None:
    return _ROUTES.get(path)


def endpoint_of(api: Api, path: str, body: Json, summary_models: Collection[str]) -> Endpoint:
    if path.endswith("/compact") or (api == "anthropic" and body.get("compaction") is not None):
        return "compact"
    if api != "responses" and (str(body.get("model")) in summary_models or asks_for_summary(body)):
        return "chat"
    return "create"


def encode(api: Api, reply: Json, body: Json) -> Reply:
    if not body.get("stream"):
        return Reply(200, msgspec.json.encode(reply))
    if api == "chat":
        events = chat_replies.event_stream(reply, body)
    elif api == "anthropic":
        events = messages_replies.event_stream(reply)
    else:
        events = streaming.event_stream(reply)
    return Reply(200, events, "text/event-stream")
