"""What a client's own server, or a table for OpenAI's, says of a model's context."""

from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from coordinator.clients.errors import is_a
from coordinator.clients.wrappers import is_replaced
from coordinator.dialects.protocol import is_client_of

Address = tuple[str, int | None]

_OPENAI, _ANTHROPIC = "api.openai.com", "api.anthropic.com"
_SENDING_RESOURCES = {
    "openai": ("responses", "chat.completions"),
    "anthropic": ("messages", "beta.messages"),
}


class ModelContext(NamedTuple):
    tokens: int
    shared: bool = False
    """The requests in flight must fit it together. If they do not, the server ends them all."""


def address_of(client: Any) -> Address | None:
    """None unless it is an async client of OpenAI's or Anthropic's package."""
    if not (is_a(client, "AsyncAPIClient") and _package_of(client)):
        return None
    url = client.base_url
    return url.host.replace("localhost", "127.0.0.1"), url.port


def is_openai(client: object) -> bool:
    return address_of(client) == (_OPENAI, None)


def tables_apply_to(client: object) -> bool:
    """Whether a figure that goes by a model's name can be trusted. These two packages' clients
    reach any compatible server, where a name proves nothing, and Anthropic's own can be asked."""
    return address_of(client) is None or is_openai(client)


def from_openai_table(model: str) -> ModelContext | None:
    """OpenAI's API states no limits. This blocks, since the import is large."""
    from genai_prices.data import providers

    found = next(each for each in providers if each.id == "openai").find_model(model.lower())
    return _context(found and found.context_window)


def is_mocked(client: object) -> bool:
    """Then its user expects no traffic from it."""
    resources = (_in_use(client, path) for path in _SENDING_RESOURCES[_package_of(client)])
    return any(is_replaced(getattr(each, "create", None)) for each in resources if each is not None)


def _in_use(client: object, path: str) -> object:
    """A client keeps each resource that was asked for. Asking for another would import it."""
    for name in path.split("."):
        client = getattr(client, "__dict__", {}).get(name)
    return client


async def from_server(client: Any, model: str) -> ModelContext | None:
    """Anthropic's API describes one model. vLLM and llama.cpp list theirs, on either client."""
    root = ""
    if is_client_of("anthropic", client):
        root = "/v1"
        card = await _get(client, f"/v1/models/{quote(model, safe='')}")
        if card or client.base_url.host == _ANTHROPIC:
            return _context(card.get("max_input_tokens"))
    cards = (await _get(client, f"{root}/models")).get("data", ())
    if not any(card.get("owned_by") == "llamacpp" for card in cards):
        return _context(next((c.get("max_model_len") for c in cards if c["id"] == model), None))
    path = client.base_url.path.rstrip("/").removesuffix("/v1")
    props = await _get(client, str(client.base_url.copy_with(path=f"{path}/props")), model=model)
    # It does not say whether its slots share one context, as they do by default.
    shared = props.get("total_slots", 1) > 1
    return _context(props["default_generation_settings"]["n_ctx"], shared)


async def _get(client: Any, url: str, **query: str) -> dict[str, Any]:
    """Empty if the server refuses."""
    options = {"max_retries": 0, "follow_redirects": False, "params": query}
    try:
        return msgspec.json.decode(await client.get(url, cast_to=bytes, options=options), type=dict)
    except Exception as error:
        if is_a(error, "APIStatusError"):
            return {}
        raise


def _context(tokens: object, shared: bool = False) -> ModelContext | None:
    return ModelContext(tokens, shared) if type(tokens) is int and tokens > 0 else None


def _package_of(client: object) -> str:
    return next((name for name in _SENDING_RESOURCES if is_client_of(name, client)), "")
