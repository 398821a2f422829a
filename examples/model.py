"""The model that the examples talk to.

Set OPENAI_API_KEY and OPENAI_MODEL to use a real one. Otherwise a simulated service answers.
"""

import os
import secrets
import sys
from typing import Any

from openai import AsyncOpenAI

from coordinator.testing import SimulatedService, function_call, message, texts


def connect() -> tuple[AsyncOpenAI, str]:
    if model := os.environ.get("OPENAI_MODEL"):
        return AsyncOpenAI(), model
    print("The model is simulated. Set OPENAI_MODEL to use a real one.", file=sys.stderr)
    # Each worker needs a seed of its own, or they would issue the same ids.
    return SimulatedService(secrets.randbits(64), model=pretend).client(), "simulated"


def pretend(request: dict[str, Any]) -> list[dict[str, Any]]:
    """Pass the question's last word to the first tool, if there is one. Otherwise, echo."""
    last = request["input"][-1]
    [said] = texts([last])
    if request.get("tools") and last.get("role") == "user":
        tool = request["tools"][0]
        [parameter, *_] = tool["parameters"]["properties"]
        return [function_call(tool["name"], {parameter: said.split()[-1].strip("?.")})]
    return [message(f"(simulated) {said}")]
