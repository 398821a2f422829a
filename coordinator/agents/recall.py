"""The recall tools as the Agents SDK's."""

import copy
from functools import partial
from typing import Any

from agents import FunctionTool
from agents.tool_context import ToolContext

from coordinator.agents.binding import session_of
from coordinator.errors import InvalidInput
from coordinator.recall.tools import TOOLS, answer


def recall_tools() -> list[FunctionTool]:
    """`search_history` and `read_history`. Make them once: each call finds its run's session."""
    return [
        FunctionTool(
            name=tool.name,
            description=tool.description,
            params_json_schema=copy.deepcopy(tool.parameters),
            on_invoke_tool=partial(_invoke, tool.name),
            strict_json_schema=False,
        )
        for tool in TOOLS
    ]


async def _invoke(name: str, context: ToolContext[Any], arguments: str) -> str:
    # The SDK reads the annotation. For any other it passes a copy, which names no session.
    if (session := session_of(context)) is None:
        raise InvalidInput(
            f"{name} cannot tell which session this run belongs to; run the agent with an "
            "AgentSession, and give each session's runs a RunContextWrapper of their own"
        )
    return await session._on_host(
        lambda engine: answer(engine, session.session_id, name, arguments)
    )
