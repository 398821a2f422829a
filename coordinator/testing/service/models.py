"""The routes by which some servers report a model's context."""

import re
from typing import Literal

import msgspec

from .wire import Json, Reply, error_reply

Reporter = Literal["anthropic", "vllm", "llama.cpp"]

_ROUTE = re.compile(r"(/openai)?(/v1){0,2}/(props|models(/(?P<model>.+))?)")


def is_lookup(method: str, path: str) -> bool:
    return method == "GET" and _ROUTE.fullmatch(path) is not None


def describe(path: str, reporter: Reporter | None, limits: dict[str, int | None]) -> Reply:
    """`limits` has the context of each model that is served."""
    body: Json
    _, one, name = path.partition("/v1/models/")
    if reporter == "anthropic" and one and name in limits:
        body = {"type": "model", "id": name, "display_name": name, "max_input_tokens": limits[name]}
    elif reporter == "llama.cpp" and path == "/props":
        body = {"default_generation_settings": {"n_ctx": limits["m"]}, "total_slots": 4}
    elif reporter in ("vllm", "llama.cpp") and path == "/v1/models":
        cards = [_card(reporter, name, limit) for name, limit in limits.items()]
        body = {"object": "list", "data": cards}
    else:
        return error_reply("responses", 404, "unknown_url", f"No route for GET {path}.")
    return Reply(200, msgspec.json.encode(body))


def _card(reporter: Reporter, name: str, limit: int | None) -> Json:
    card = {"id": name, "object": "model", "created": 0}
    if reporter == "vllm":
        return {**card, "owned_by": "vllm", "max_model_len": limit}
    # What the model was trained for, which is not what the server runs it with.
    return {**card, "owned_by": "llamacpp", "meta": {"n_ctx_train": 131_072}}
