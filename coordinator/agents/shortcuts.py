"""Spare the SDK's Responses model from copying, transforming and encoding a window again.

These override two private methods, for speed alone. If the SDK stops calling either, requests stay
the same and only cost more.
"""

from collections.abc import Callable
from typing import Any

from agents import OpenAIResponsesModel

from coordinator.splicing import Encoded, SplicingClient, can_splice

_own: Any = OpenAIResponsesModel


def _build_response_create_kwargs(self: Any, *args: Any, **given: Any) -> Any:
    if not isinstance(input := given.get("input"), Encoded):
        return _own._build_response_create_kwargs(self, *args, **given)
    options = _own._build_response_create_kwargs(self, *args, **given | {"input": []})
    return options | {"extra_body": {"input": input, **(options.get("extra_body") or {})}}


def _get_client(self: Any) -> Any:
    client = _own._get_client(self)
    return SplicingClient(client) if can_splice(client, client.responses) else client


SHORTCUTS: dict[str, Callable[..., Any]] = {
    method.__name__: method for method in (_build_response_create_kwargs, _get_client)
}
