"""Which API a request speaks, what it is for, and how its reply travels."""

import re
from collections.abc import Collection

import msgspec

from . import chat_replies, messages_replies, streaming
from .asking import asked_in_context
from .chat_rules import asks_for_summary
from .wire import Api, Endpoint, Json, Rejection, Reply

_PATHS: dict[str, Api] = {
    "/responses": "responses",
    "/responses/compact": "responses",
    "/chat/completions": "chat",
    "/messages": "anthropic",
    # Anthropic's client adds its own /v1 to the base URL that `serve` gives.
    "/v1/messages": "anthropic",
}
_ROUTES = {root + path: api for path, api in _PATHS.items() for root in ("/v1", "/openai/v1")}
_OPENING_EVENTS = {"responses": 2, "chat": 0, "anthropic": 0}
_TEXT_DELTA = re.compile(rb'text[._]delta|"delta":\{"content"')


def route(path: str) -> Api | None:
    return _ROUTES.get(path)


def endpoint_of(api: Api, path: str, body: Json, summary_models: Collection[str]) -> Endpoint:
    if path.endswith("/compact") or (api == "anthropic" and body.get("compaction") is not None):
        return "compact"
    if api != "responses" and (str(body.get("model")) in summary_models or asks_for_summary(body)):
        return "chat"
    if asked_in_context(body.get("input" if api == "responses" else "messages")):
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


def failed_stream(api: Api, begun: Reply, rejection: Rejection) -> Reply:
    """The stream's opening, or all up to its first text, and then the error as an event."""
    events = begun.body.split(b"\n\n")
    if rejection.after_output:
        shown = 1 + next(at for at, event in enumerate(events) if _TEXT_DELTA.search(event))
    else:
        shown = _OPENING_EVENTS[api]
    error = msgspec.json.decode(rejection.reply(api).body)
    if api == "chat":
        last = b"data: %b" % msgspec.json.encode(error)
    else:
        last = b"event: error\ndata: %b" % msgspec.json.encode({"type": "error", **error})
    return Reply(200, b"\n\n".join([*events[:shown], last, b""]), "text/event-stream")
