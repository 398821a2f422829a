"""Send one request of an `AgentSession.run` through the agent's model, and read its reply."""

import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from agents import (
    FunctionTool,
    Model,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
)
from agents.models.chatcmpl_converter import Converter
from agents.models.openai_responses import Converter as ResponsesConverter

from coordinator.agents.failures import ErrorInResponse, error_behind
from coordinator.agents.shortcuts import splicing_copy
from coordinator.agents.usage import usage_of
from coordinator.clients.accounts import model_key
from coordinator.dialects.encoding import plain
from coordinator.dialects.protocol import ModelReply
from coordinator.engine import Engine
from coordinator.items.bodies import Item, items_of
from coordinator.items.entry import RESPONSES, Style
from coordinator.requests.clearing import can_recall, compacts_on_the_server
from coordinator.requests.request import Request, Target
from coordinator.requests.sizing import estimate_of, reply_limit
from coordinator.sending import adapters
from coordinator.sending.managed import OnEngine, SdkCall

OpenCall = Callable[[Sequence[Any], Target, Engine], Awaitable[SdkCall]]

_PARAMETERS = (
    "system_instructions",
    "input",
    "model_settings",
    "tools",
    "output_schema",
    "handoffs",
)
_TOOL_FIELDS = ("name", "description", "params_json_schema")
_OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")
_FAILURE_EVENTS = ("response.failed", "response.error", "error")


class ModelAdapter(adapters.Adapter, adapters.StreamAdapter):
    _call: SdkCall

    def __init__(
        self,
        on_host: OnEngine,
        model: Model,
        args: tuple[Any, ...],
        options: dict[str, Any],
        open_call: OpenCall,
        on_reply: Callable[[], None] = lambda: None,
    ) -> None:
        """`args` and `options` are what the Runner called the model with."""
        self._on_engine, self._model = on_host, model
        self._args, self._options = args, options
        self._open_call, self._on_reply = open_call, on_reply
        named = by_name(args, options)
        self._instructions, self._input = named["system_instructions"], named["input"]
        self._settings, self._tools = named["model_settings"], named["tools"]

    async def get_response(self) -> Any:
        return await adapters.send(await self._open(), self, self._on_host)

    async def stream_response(self) -> AsyncIterator[Any]:
        call = await self._open()
        call.wants_usage = self._wants_usage()
        async with aclosing(adapters.stream(call, self, self._on_host)) as events:
            async for event in events:
                yield event

    def _wants_usage(self) -> bool:
        """A chat stream reports usage only on request. Without it, dense text outgrows a limit."""
        cursor, settings = self._call.run.cursor, self._settings
        extras = {**(settings.extra_args or {}), **(settings.extra_body or {})}
        is_chosen = settings.include_usage is not None or "stream_options" in extras
        return cursor.target.becomes_chat and bool(cursor.policy().context_tokens) and not is_chosen

    async def _open(self) -> SdkCall:
        model = self._model
        name = getattr(model, "model", None)
        name = name if isinstance(name, str) else type(model).__name__
        key = model_key(getattr(model, "_client", model), name, vars(self._settings))
        described = [getattr(t, field, None) for t in self._tools for field in _TOOL_FIELDS]
        fixed, room = (
            estimate_of([self._instructions, *described]),
            reply_limit(vars(self._settings)),
        )
        becomes_chat = (
            isinstance(model, OpenAIChatCompletionsModel) or "litellm" in type(model).__module__
        )
        target = Target(
            key,
            RESPONSES,
            fixed,
            room,
            becomes_chat=becomes_chat,
            client=getattr(model, "_client", None),
            options=self._options_to_repeat(),
            can_recall=can_recall(text for text in described if isinstance(text, str))
            and not compacts_on_the_server(vars(self._settings)),
        )
        self._call = await self._on_engine(partial(self._open_call, self._input, target))
        if becomes_chat:
            self._call.as_sent = partial(_as_chat, name)
        return self._call

    def _options_to_repeat(self) -> Callable[[], Item] | None:
        """The function holds no history, since the session keeps it after the run."""
        named = by_name(self._args, self._options)
        is_plain = all(isinstance(tool, FunctionTool) for tool in self._tools)
        if not (isinstance(self._model, OpenAIResponsesModel) and is_plain) or named.get("prompt"):
            return None
        return partial(
            _as_options, self._instructions, self._tools, named["handoffs"], self._settings
        )

    def _on_host(self, call: Callable[[], Any]) -> Any:
        return self._on_engine(lambda engine: call())

    async def send(self, request: Request) -> Any:
        try:
            return await self._call_model("get_response")
        except Exception as error:
            if (reported := error_behind(error)) is None:
                raise
            raise reported from None

    def events(self, request: Request) -> AsyncGenerator[Any, None]:
        events: AsyncGenerator[Any, None] = self._call_model("stream_response")
        return events

    def _call_model(self, method: str) -> Any:
        """As the Runner did, since its parameters may have other names."""
        splicing = splicing_copy(self._model)
        input = self._call.encoded() if splicing else self._call.input()
        send = getattr(splicing or self._model, method)
        changed: dict[str, Any] = {"input": input}
        if self._call.asks_for_usage:
            changed["model_settings"] = dataclasses.replace(self._settings, include_usage=True)
        args = [changed.pop(name, arg) for name, arg in zip(_PARAMETERS, self._args, strict=False)]
        return send(*args, *self._args[len(args) :], **self._options | changed)

    def read(self, response: Any) -> ModelReply:
        return self._reply(response.output, response.usage, response.response_id)

    def reply_in(self, event: Any) -> ModelReply | None:
        if event.type not in ("response.completed", "response.incomplete"):
            return None
        return self._reply(event.response.output, event.response.usage, event.response.id)

    def _reply(self, output: Any, usage: Any, id: str | None) -> ModelReply:
        self._on_reply()
        stored = self._settings.store is not False
        is_kept = stored and id and id.startswith("resp_")  # only the Responses API keeps them
        tokens = usage.total_tokens if usage else 0
        id, style = id if is_kept else None, Style(unstored=not stored)
        return ModelReply(output or (), tokens, id, style, usage=usage_of(usage))

    def shows_output(self, event: Any) -> bool:
        """A failure that comes with output is no refusal: a hosted tool may have run."""
        output = getattr(getattr(event, "response", None), "output", None)
        return bool(output) or event.type not in _OPENING_EVENTS + _FAILURE_EVENTS

    def may_have_acted(self, error: Exception) -> bool:
        """Of a response that began and then failed, the SDK keeps only the error. So we cannot
        tell whether a hosted tool ran in it, unless the agent has none."""
        hosted = not all(isinstance(tool, FunctionTool) for tool in self._tools)
        return (
            hosted and isinstance(error, ModelBehaviorError) and type(error) is not ErrorInResponse
        )


def by_name(args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which the Runner called a model."""
    return dict(zip(_PARAMETERS, args, strict=False)) | options


def _as_options(instructions: str | None, tools: Any, handoffs: Any, settings: Any) -> Item:
    return {
        "instructions": instructions,
        "tools": ResponsesConverter.convert_tools(tools, handoffs).tools,
        "store": settings.store is not False,
        "reasoning": plain(settings.reasoning),
        "prompt_cache_retention": settings.prompt_cache_retention,
        **(settings.extra_args or {}),
        **(settings.extra_body or {}),
    }


def _as_chat(model: str, request: Request) -> object:
    items: list[Any] = items_of(request.entries)
    return Converter.items_to_messages(items, model)
