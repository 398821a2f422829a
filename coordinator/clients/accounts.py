"""Whose a client is. Rate limits, and what we learn of a model, belong to one account."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

_CREDENTIAL = re.compile(r"auth|key|tenant|token", re.IGNORECASE)
_KNOWN = "@"


def account_of(client: Any, *per_request: Mapping[str, object] | None) -> str | None:
    """Equal for clients with the same address and credentials. None if it shows us no key.

    A gateway may ignore that key, and take its tenant's from a header or the query. So those count
    too: the client's, its HTTP client's, and any that a request adds.
    """
    key = getattr(client, "api_key", None) or getattr(client, "auth_token", None)
    if not (key and isinstance(key, str)):
        return None
    extras = (
        getattr(client, "_custom_headers", None),
        getattr(client, "_custom_query", None),
        getattr(getattr(client, "_client", None), "headers", None),
        *per_request,
    )
    named = (pair for extra in extras if isinstance(extra, Mapping) for pair in extra.items())
    # On Anthropic's client, `organization` is a part of the API and not a name.
    owners = (getattr(client, name, None) for name in ("organization", "project"))
    parts = [
        str(getattr(client, "base_url", None)),
        *(owner if isinstance(owner, str) else "None" for owner in owners),
        *sorted(f"{name}: {value}" for name, value in named if _CREDENTIAL.search(name)),
    ]
    return hashlib.sha256("\n".join([key, *parts]).encode()).hexdigest()[:32]


def model_key(client: Any, model: str, options: Mapping[str, Any]) -> str:
    """Names one account's model. If we cannot tell the account, it is only the model's name."""
    account = account_of(client, options.get("extra_headers"), options.get("extra_query"))
    return model if account is None else f"{_KNOWN}{account} {model}"


def names_an_account(key: str) -> bool:
    return bool(re.match(f"{_KNOWN}[0-9a-f]{{32}} ", key))


def model_of(key: str) -> str:
    return key.partition(" ")[2] if names_an_account(key) else key
