"""Send the session's window in place of the graph's messages, which stay as they are."""

from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

import attrs
from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.config import get_config

from coordinator.blocking import BlockingCoordinator, awaitable, on_host, run_at_once
from coordinator.clients.accounts import model_key
from coordinator.dialects.protocol import ModelReply
from coordinator.engine import Engine
from coordinator.errors import InvalidInput
from coordinator.frameworks import nesting
from coordinator.frameworks.history import STAMP, FrameworkHistory, check_host
from coordinator.frameworks.items import estimate
from coordinator.frameworks.recall import recall
from coordinator.host import Coordinator
from coordinator.langchain.messages import LangChain, with_results_apart
from coordinator.recall.tools import TOOLS, Tool
from coordinator.requests.request import Request, Target
from coordinator.requests.sizing import reply_limit
from coordinator.sending import adapters

T = TypeVar("T")

Handler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
OnEngine = Callable[[Callable[[Engine], Awaitable[Any]]], Awaitable[Any]]

HISTORY_STAMP = "coordinator_history"
"""The key, in the metadata of a reply that calls a recall tool, of the digest of its history."""


class CompactionMiddleware(AgentMiddleware[Any, Any]):
    """Put it last in the list, so that it sees only what the other middleware lets through.

    The session's id is `prefix` and then the thread's id. `recall` gives the model tools to
    search and read what was folded.
    """

    def __init__(
        self, host: Coordinator | BlockingCoordinator, *, prefix: str = "", recall: bool = False
    ) -> None:
        check_host(host)
        self._host, self._prefix = host, prefix
        self.tools = [self._recall_tool(tool) for tool in TOOLS] if recall else []

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        return await self._call(request, handler, partial(on_host, self._host))

    def wrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], ModelResponse[Any]],
    ) -> ModelResponse[Any]:
        return run_at_once(self._call(request, awaitable(handler), awaitable(self._blocking)))

    async def _call(
        self, request: ModelRequest[Any], handler: Handler, on_host: OnEngine
    ) -> ModelResponse[Any]:
        history = self._history(request)
        await on_host(history.open)
        adapter = _HandlerAdapter(request, handler, history)
        response: ModelResponse[Any] = await adapters.send(
            history.call, adapter, lambda call: on_host(lambda engine: call())
        )
        return response

    def _recall_tool(self, tool: Tool) -> BaseTool:
        def asking(runtime: ToolRuntime[Any, Any], arguments: Mapping[str, object]) -> Any:
            replies = (m for m in reversed(runtime.state["messages"]) if isinstance(m, AIMessage))
            digest = next((reply.response_metadata.get(HISTORY_STAMP) for reply in replies), None)
            shared, run = self._place(runtime.state)
            # After an interrupt, the run may go on in a process that knows nothing of its siblings.
            names = [shared] if run is None else [nesting.own_name(shared, run), shared]
            session_ids = names if digest else [self._session_id(runtime.state)]
            return partial(recall, session_ids, digest, tool.name, arguments)

        def run(runtime: ToolRuntime[Any, Any], **arguments: object) -> Any:
            return self._blocking(asking(runtime, arguments))

        async def arun(runtime: ToolRuntime[Any, Any], **arguments: object) -> Any:
            return await on_host(self._host, asking(runtime, arguments))

        schema = deepcopy(tool.parameters)
        return StructuredTool.from_function(
            run, arun, tool.name, tool.description, args_schema=schema
        )

    def _blocking(self, call: Callable[[Engine], Awaitable[T]]) -> T:
        if not isinstance(self._host, BlockingCoordinator):
            raise InvalidInput(
                "invoke() and stream() need a BlockingCoordinator; "
                "with a Coordinator, use ainvoke() or astream()"
            )
        return self._host._call(partial(on_host, self._host.host, call))

    def _history(self, request: ModelRequest[Any]) -> FrameworkHistory[BaseMessage]:
        model, system = request.model, request.system_message
        options = {**(getattr(model, "model_kwargs", None) or {}), **request.model_settings}
        client = getattr(model, "root_async_client", None) or getattr(model, "_async_client", None)
        name = getattr(model, "model_name", None) or getattr(model, "model", None)
        key = model_key(client, name, options) if isinstance(name, str) else ""
        fixed = estimate([system.content if system else "", *map(_outline, request.tools)])
        return FrameworkHistory(
            LangChain(chains=bool(getattr(model, "use_previous_response_id", False))),
            self._session_id(request.state),
            with_results_apart(request.messages),
            Target(key, fixed=fixed, reply_tokens=reply_limit(vars(model) | options)),
        )

    def _session_id(self, state: Mapping[str, Any]) -> str:
        shared, run = self._place(state)
        return shared if run is None else nesting.claim(shared, run)

    def _place(self, state: Mapping[str, Any]) -> tuple[str, nesting.NestedRun | None]:
        """The name that its session has from turn to turn, and the run if it is inside another."""
        config = get_config().get("configurable", {})
        if config.get("thread_id") in (None, ""):
            raise InvalidInput(
                "CompactionMiddleware needs a thread id to name the session: "
                "pass config={'configurable': {'thread_id': ...}}"
            )
        session_id = f"{self._prefix}{config['thread_id']}"
        # A subgraph shares its parent's thread. Its namespace is `node:task|node:task`, and the
        # tasks' ids are new for each turn.
        *outer, _ = config.get("checkpoint_ns", "").split("|")
        if not outer:
            return session_id, None
        nodes = [step.partition(":")[0] for step in outer]
        opening = LangChain().opening(state["messages"])
        run = nesting.NestedRun(config.get("checkpoint_map", {}).get("", ""), "|".join(outer))
        return nesting.shared_name("/".join([session_id, *nodes]), opening), run


@attrs.frozen
class _HandlerAdapter(adapters.Adapter):
    _request: ModelRequest[Any]
    _handler: Handler
    _history: FrameworkHistory[BaseMessage]

    async def send(self, request: Request) -> ModelResponse[Any]:
        messages: list[Any] = self._history.window()
        return await self._handler(self._request.override(messages=messages))

    def read(self, response: ModelResponse[Any]) -> ModelReply:
        """It also stamps the reply, for the requests that will hold it."""
        reply = next((each for each in response.result if isinstance(each, AIMessage)), None)
        if reply is None:
            return ModelReply()
        history, metadata, usage = self._history, reply.response_metadata, reply.usage_metadata
        if stamp := history.stamp_for(reply):
            metadata[STAMP] = stamp
        if any(asked["name"] == tool.name for asked in reply.tool_calls for tool in TOOLS):
            metadata[HISTORY_STAMP] = history.call.digest
        return history.read(
            reply, usage["input_tokens"] if usage else 0, metadata.get("stop_reason")
        )


def _outline(tool: BaseTool | dict[str, Any]) -> object:
    """About as long as its definition, which would take milliseconds to build."""
    if isinstance(tool, dict):
        return str(tool)
    schema = getattr(tool.args_schema, "model_fields", tool.args_schema)
    return f"{tool.name} {tool.description} {schema}"
