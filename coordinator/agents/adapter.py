"""Send one request of an `AgentSession.run` through the agent's model, and read its reply."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from agents import FunctionTool, Model, ModelBehaviorError, OpenAIChatCompletionsModel
from agents.models.chatcmpl_converter import Converter

from coordinator.agents.shortcuts import splicing_copy
from coordinator.clients.accounts import model_key
from coordinator.dialects.protocol import ModelReply
from coordinator.items.bodies import items_of
from coordinator.items.entry import RESPONSES, Style
from coordinator.requests.request import Request, Target
from coordinator.requests.sizing import estimate_of, reply_limit
from coordinator.sending import adapters
from coordinator.sending.managed import ManagedCall, ManagedRun

_PARAMETERS = ("system_instructions", "input", "model_settings", "tools")
_TOOL_FIELDS = ("name", "description", "params_json_schema")
_OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")
_FAILURE_EVENTS = ("response.failed", "response.error", "error")


class ModelAdapter(adapters.Adapter, adapters.StreamAdapter):
    _call: ManagedCall

    def __init__(
        self,
        run: ManagedRun,
        model: Model,
        args: tuple[Any, ...],
        options: dict[str, Any],
        on_reply: Callable[[], None],
    ) -> None:
        """`args` and `options` are what the Runner called the model with."""
        self._run, self._model, self._on_reply = run, model, on_reply
        self._args, self._options = args, options
        named = dict(zip(_PARAMETERS, args, strict=False)) | options
        self.instructions, self.input, self._settings, self._tools = map(
            named.__getitem__, _PARAMETERS
        )

    async def get_response(self) -> Any:
        return await adapters.send(await self._open(), self, self._on_host)

    async def stream_response(self) -> AsyncIterator[Any]:
        async with aclosing(adapters.stream(await self._open(), self, self._on_host)) as events:
            async for event in events:
                yield event

    async def _open(self) -> ManagedCall:
        model = self._model
        name = getattr(model, "model", None)
        name = name if isinstance(name, str) else type(model).__name__
        key = model_key(getattr(model, "_client", model), name, vars(self._settings))
        described = (getattr(t, field, None) for t in self._tools for field in _TOOL_FIELDS)
        fixed, room = (
            estimate_of([self.instructions, *described]),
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
        )
        self._call = await self._run.on_host(partial(self._run.open_call, self.input, target))
        if becomes_chat:
            self._call.as_sent = partial(_as_chat, name)
        return self._call

    def _on_host(self, call: Callable[[], Any]) -> Any:
        return self._run.on_host(lambda engine: call())

    async def send(self, request: Request) -> Any:
        return await self._call_model("get_response")

    def events(self, request: Request) -> AsyncGenerator[Any, None]:
        events: AsyncGenerator[Any, None] = self._call_model("stream_response")
        return events

    def _call_model(self, method: str) -> Any:
        """As the Runner did, since its parameters may have other names."""
        splicing = splicing_copy(self._model)
        input = self._call.encoded() if splicing else self._call.input()
        send = getattr(splicing or self._model, method)
        if "input" in self._options:
            return send(*self._args, **self._options | {"input": input})
        return send(self._args[0], input, *self._args[2:], **self._options)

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
        return ModelReply(output or (), tokens, id if is_kept else None, Style(unstored=not stored))

    def shows_output(self, event: Any) -> bool:
        """A failure that comes with output is no refusal: a hosted tool may have run."""
        output = getattr(getattr(event, "response", None), "output", None)
        return bool(output) or event.type not in _OPENING_EVENTS + _FAILURE_EVENTS

    def may_have_acted(self, error: Exception) -> bool:
        """Of a response that began and then failed, the SDK keeps only the error. So we cannot
        tell whether a hosted tool ran in it, unless the agent has none."""
        hosted = not all(isinstance(tool, FunctionTool) for tool in self._tools)
        return hosted and isinstance(error, ModelBehaviorError)


def _as_chat(model: str, request: Request) -> object:
    items: list[Any] = items_of(request.entries)
    return Converter.items_to_messages(items, model)
