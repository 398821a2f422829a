"""Send the session's window in place of the run's messages, which stay as they are."""

import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy, deepcopy
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any, Self

from pydantic_ai import (
    FunctionToolset,
    ModelResponse,
    RetryModelRequest,
    RunContext,
    Tool,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    WrapModelRequestHandler,
    WrapOutputProcessHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.durable_exec import conversation_id_from_run_id
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from coordinator.blocking import BlockingCoordinator, on_host
from coordinator.clients.accounts import model_key
from coordinator.clients.servers import tables_apply_to
from coordinator.errors import InvalidInput
from coordinator.frameworks import nesting
from coordinator.frameworks.history import STAMP, FrameworkHistory, check_host
from coordinator.frameworks.items import estimate
from coordinator.frameworks.recall import recall
from coordinator.host import Coordinator
from coordinator.pydantic_ai.messages import Piece, PydanticAI, messages_of, pieces_of
from coordinator.recall.tools import TOOLS
from coordinator.requests.clearing import compacts_on_the_server
from coordinator.requests.request import Target
from coordinator.requests.sizing import reply_limit
from coordinator.sending.flight import Flight
from coordinator.usage import Usage

_CONVERTER = PydanticAI()

_callers: ContextVar[Mapping[str | None, str]] = ContextVar("callers", default=MappingProxyType({}))
"""The conversations whose tools or output functions this code runs in, and their runs' steps."""


@dataclass
class BackgroundCompaction(AbstractCapability[Any]):
    """The session's id is `prefix` and then the conversation's id. `recall` gives the model tools
    to search and read what was folded."""

    host: Coordinator | BlockingCoordinator
    _: KW_ONLY
    prefix: str = ""
    recall: bool = False

    # Each run has its own copy of these.
    _nested: nesting.NestedRun | None = field(default=None, init=False, repr=False)
    _step: str = field(default="", init=False, repr=False)
    _history: FrameworkHistory[Piece] | None = field(default=None, init=False, repr=False)
    _flight: Flight | None = field(default=None, init=False, repr=False)
    _retrying: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        check_host(self.host)

    @classmethod
    def get_serialization_name(cls) -> None:
        """A spec cannot hold a host."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_default_conversation_id(self, run_id: str) -> str:
        """One that we can tell from an id that the caller gave."""
        return conversation_id_from_run_id(run_id)

    def get_toolset(self) -> FunctionToolset[Any] | None:
        if not self.recall:
            return None
        return FunctionToolset(
            [
                Tool.from_schema(
                    self._recall_function(tool.name),
                    tool.name,
                    tool.description,
                    deepcopy(tool.parameters),
                    takes_ctx=True,
                )
                for tool in TOOLS
            ]
        )

    def _recall_function(self, name: str) -> Callable[..., Awaitable[str]]:
        async def function(ctx: RunContext[Any], /, **arguments: object) -> str:
            digest = None if self._history is None else self._history.call.digest
            ask = partial(recall, [self._session_id(ctx)], digest, name, arguments)
            return await on_host(self.host, ask)

        return function

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own = copy(self)
        step = _callers.get().get(ctx.conversation_id)
        own._nested = None if step is None else nesting.NestedRun(step, ctx.run_id or "")
        own._step = _now()
        return own

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        try:
            return await handler(request_context)
        finally:
            self._end_flight()  # a request that is cancelled reaches no other hook

    def _end_flight(self) -> None:
        if self._flight is not None:
            self._flight.end()

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._end_flight()
        client = getattr(request_context.model, "client", None)
        settings = request_context.model_settings or {}
        history, model = (
            self._history,
            model_key(client, request_context.model.model_name, settings),
        )
        self._step = _now()
        retrying, self._retrying = self._retrying, False
        if history is None or not retrying or history.model != model:
            pieces, fixed = pieces_of(request_context.messages), _fixed(request_context)
            target = Target(
                model,
                fixed=fixed,
                reply_tokens=reply_limit(settings),
                client=client,
                context_tokens=_context_tokens(request_context.model),
                can_recall=self.recall and not compacts_on_the_server(settings),
            )
            history = FrameworkHistory(_CONVERTER, self._session_id(ctx), pieces, target)
            await on_host(self.host, history.open)
            self._history = history
        flight = self._flight = Flight(history.call)
        await on_host(self.host, lambda _: flight.begin())
        return replace(request_context, messages=messages_of(history.window()))

    # pydantic-ai has its own loop of tries, so these two hooks take the place of `adapters.send`.

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        self._end_flight()
        history = self._history
        if history is not None and await on_host(self.host, lambda _: history.call.refused(error)):
            self._retrying = True
            raise RetryModelRequest from error
        self._history = None  # another capability may make up an answer, which measures nothing
        if history is None:
            raise error
        history.call.give_up(error)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        self._end_flight()
        history, piece = self._history, (response, None)
        if history is None:
            return response
        # A streamed reply has been shown, so it stands, whatever stopped it.
        details = {} if request_context.streaming else response.provider_details or {}
        counts = response.usage
        usage = Usage(
            counts.input_tokens,
            counts.output_tokens,
            cached_tokens=counts.cache_read_tokens,
            cache_write_tokens=counts.cache_write_tokens,
        )
        reply = history.read(piece, usage, details.get("finish_reason"))
        if not await on_host(self.host, lambda _: history.call.accept(reply)):
            self._retrying = True
            raise RetryModelRequest
        if stamp := history.stamp_for(piece):
            # On a part, since `run_stream` records its own copy of the response, with these parts.
            thought = next(part for part in response.parts if part.part_kind == "thinking")
            thought.provider_details = {**(thought.provider_details or {}), STAMP: stamp}
        return response

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, args: Any, handler: WrapToolExecuteHandler, **_: Any
    ) -> Any:
        with self._as_caller(ctx):
            return await handler(args)

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output: Any, handler: WrapOutputProcessHandler, **_: Any
    ) -> Any:
        with self._as_caller(ctx):
            return await handler(output)

    @contextmanager
    def _as_caller(self, ctx: RunContext[Any]) -> Iterator[None]:
        token = _callers.set({ctx.conversation_id: self._step, **_callers.get()})
        try:
            yield
        finally:
            _callers.reset(token)

    def _session_id(self, ctx: RunContext[Any]) -> str:
        if not ctx.conversation_id or _is_anonymous(ctx):
            raise InvalidInput(
                "BackgroundCompaction needs a conversation id to name the session, and this "
                "message history carries none: pass conversation_id=... to the run"
            )
        session_id = self.prefix + ctx.conversation_id
        if self._nested is None:
            return session_id
        shared = nesting.shared_name(session_id, _CONVERTER.opening(pieces_of(ctx.messages)))
        return nesting.claim(shared, self._nested)


def _now() -> str:
    """As text that sorts by time."""
    return f"{time.monotonic_ns():020}"


def _is_anonymous(ctx: RunContext[Any]) -> bool:
    """A history without an id gets a new one for each run, and would be summarised each time."""
    if ctx.conversation_id != conversation_id_from_run_id(ctx.run_id or ""):
        return False
    earlier = [m for m in ctx.messages if m.kind == "response" and m.run_id != ctx.run_id]
    return bool(earlier) and not any(message.conversation_id for message in earlier)


def _context_tokens(model: Model) -> int | None:
    """Its figure is the user's own, or else that of a table, for the model's name."""
    if isinstance(model, WrapperModel):
        return _context_tokens(model.wrapped)
    if isinstance(model, FallbackModel):
        return min(filter(None, map(_context_tokens, model.models)), default=None)
    given = getattr(model, "_profile", None)
    is_own = isinstance(given, Mapping) and given.get("context_window")
    is_trusted = is_own or tables_apply_to(getattr(model, "client", None))
    return model.context_window if is_trusted else None


def _fixed(request: ModelRequestContext) -> int:
    parameters = request.model_request_parameters
    tools = [*parameters.function_tools, *parameters.output_tools]
    return estimate(
        [
            *(part.content for part in parameters.instruction_parts or ()),
            *(f"{t.name} {t.description} {t.parameters_json_schema}" for t in tools),
        ]
    )
