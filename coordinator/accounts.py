"""Whose a client is. Rate limits, and what we learn of a model, belong to one account."""

import hashlib
import re
from typing import Any

_CREDENTIAL_HEADER = re.compile(r"auth|key|tenant", re.IGNORECASE)
_KNOWN = "@"


def account_of(client: Any) -> str | None:
    """Equal for clients with the same address and credentials. None if it shows us no key."""
    key = getattr(client, "api_key", None) or getattr(client, "auth_token", None)
    if not (key and isinstance(key, str)):
        return None
    # A gateway may take its tenant's key from a header, and ignore the client's own.
    headers = getattr(client, "_custom_headers", None) or {}
    parts = [
        *(str(getattr(client, name, None)) for name in ("base_url", "organization", "project")),
        *sorted(f"{name}: {headers[name]}" for name in headers if _CREDENTIAL_HEADER.search(name)),
    ]
    return hashlib.sha256("\n".join([key, *parts]).encode()).hexdigest()[:32]


def model_key(client: Any, model: str) -> str:
    """Names one account's model. If we cannot tell the account, it is only the model's name."""
    account = account_of(client)
    return model if account is None else f"{_KNOWN}{account} {model}"


def names_an_account(key: str) -> bool:
    return bool(re.match(f"{_KNOWN}[0-9a-f]{{32}} ", key))


def model_of(key: str) -> str:
    return key.partition(" ")[2] if names_an_account(key) else key
