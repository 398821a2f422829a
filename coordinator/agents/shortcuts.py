"""Spare the SDK's Responses model from copying, transforming and encoding a window again.

A private copy of the model overrides two private methods, for speed alone. If the SDK stops calling
either, requests stay the same and only cost more.
"""

import logging
from typing import Any

from agents import Model, OpenAIResponsesModel

from coordinator.clients.splicing import Encoded, SplicingClient
from coordinator.clients.wrappers import is_direct, is_unchanged

_sdk_logger = logging.getLogger("openai.agents")


def splicing_copy(model: Model) -> Model | None:
    """A copy that takes an `Encoded` window. None if any code but the SDK's and the client's would
    handle the request, or if the SDK would log it."""
    if (
        type(model) is OpenAIResponsesModel
        and is_unchanged(model, ("agents.models.",))
        and not _sdk_logger.isEnabledFor(logging.DEBUG)
        and is_direct(client := model._get_client(), client.responses)
    ):
        copy = object.__new__(_SplicingModel)
        vars(copy).update(vars(model))
        return copy
    return None


class _SplicingModel(OpenAIResponsesModel):
    def _build_response_create_kwargs(self, *args: Any, **given: Any) -> Any:
        if not isinstance(input := given.get("input"), Encoded):
            return super()._build_response_create_kwargs(*args, **given)
        given["input"] = []
        options = super()._build_response_create_kwargs(*args, **given)
        return options | {"extra_body": {"input": input, **(options.get("extra_body") or {})}}

    def _get_client(self) -> Any:
        return SplicingClient(super()._get_client())
