"""The session for the OpenAI Agents SDK. Only this package imports `agents`."""

from importlib.util import find_spec

from coordinator.errors import MissingExtra

if find_spec("agents") is None:
    raise MissingExtra("agents")

from coordinator.agents.recall import recall_tools
from coordinator.agents.session import AgentSession

__all__ = ["AgentSession", "recall_tools"]
