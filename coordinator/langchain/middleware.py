"""Send the session's window in place of the graph's messages, which stay as they are."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

import attrs
from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.config import get_config

from coordinator.blocking import BlockingCoordinator, awaitable, on_host, run_at_once
from coordinator.dialects.protocol import ModelReply
from coordinator.engine import Engine
from coordinator.errors import InvalidInput
from coordinator.frameworks import nesting
from coordinator.frameworks.history import FrameworkHistory, check_host
from coordinator.frameworks.recall import recall
from coordinator.host import Coordinator
from coordinator.langchain.messages import LangChain
from coordinator.langchain.models import HISTORY_STAMP, history_for, outline, read_reply
from coordinator.langchain.shown import OutputWatch
from coordinator.langchain.wrapped import OnEngine, WrappedModel
from coordinator.recall.tools import TOOLS, Tool
from coordinator.requests.request import Request
from coordinator.sending import adapters

T = TypeVar("T")

Handler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]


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

    def wrap(self, model: Runnable[Any, Any]) -> WrappedModel:
        """The chat model, for a node of a plain `StateGraph`. Call it with the whole history."""
        on_async_host = partial(on_host, self._host)
        return WrappedModel(model, self._session_id, on_async_host, awaitable(self._blocking))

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
            shared, run = self._place(runtime.state["messages"], get_config())
            # After an interrupt, the run may go on in a process that knows nothing of its siblings.
            names = [shared] if run is None else [nesting.own_name(shared, run), shared]
            session_ids = names if digest else [_claimed(shared, run)]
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
        system = request.system_message
        return history_for(
            request.model,
            request.model_settings,
            self._session_id(request.state["messages"], get_config()),
            request.messages,
            [system.content if system else "", *map(outline, request.tools)],
        )

    def _session_id(self, messages: Sequence[BaseMessage], config: RunnableConfig) -> str:
        return _claimed(*self._place(messages, config))

    def _place(
        self, messages: Sequence[BaseMessage], run_config: RunnableConfig
    ) -> tuple[str, nesting.NestedRun | None]:
        """The name that its session has from turn to turn, and the run if it is inside another."""
        config = run_config.get("configurable", {})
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
        opening = LangChain().opening(messages)
        run = nesting.NestedRun(config.get("checkpoint_map", {}).get("", ""), "|".join(outer))
        return nesting.shared_name("/".join([session_id, *nodes]), opening), run


def _claimed(shared: str, run: nesting.NestedRun | None) -> str:
    return shared if run is None else nesting.claim(shared, run)


@attrs.frozen
class _HandlerAdapter(adapters.Adapter):
    _request: ModelRequest[Any]
    _handler: Handler
    _history: FrameworkHistory[BaseMessage]
    _watch: OutputWatch = attrs.Factory(OutputWatch)

    async def send(self, request: Request) -> ModelResponse[Any]:
        messages: list[Any] = self._history.window()
        with self._watch.watching():
            return await self._handler(self._request.override(messages=messages))

    def may_have_acted(self, error: Exception) -> bool:
        return self._watch.saw_output

    def read(self, response: ModelResponse[Any]) -> ModelReply:
        reply = next((each for each in response.result if isinstance(each, AIMessage)), None)
        return read_reply(self._history, reply)
