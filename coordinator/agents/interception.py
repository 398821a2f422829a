"""Stand between the Runner and the model, for the requests of one run.

The SDK has no seam for this that covers every agent. `RunConfig.model` would change each agent's
default settings, and copies of the agents would not be the ones that hooks and results name. So
while a run lasts, each model object that it uses is given a subclass that overrides the two request
methods. They act only on the very list that the run's `on_llm_start` announced, and pass any other
request straight through, such as a guardrail's or that of an agent used as a tool.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import cache, partial
from typing import Any

from agents import Agent, Model, ModelProvider, MultiProvider, OpenAIResponsesModel, RunHooks
from agents.lifecycle import RunHooksBase

from coordinator.agents.shortcuts import SHORTCUTS
from coordinator.apis.sending import fixed_tokens
from coordinator.runtime.managed import Call, ManagedRun

_OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")
_FAILURE_EVENTS = ("response.failed", "response.error", "error")

_announced: dict[int, ManagedRun] = {}
"""By the identity of the request's list, which `Interception` keeps alive."""
_users: dict[int, int] = {}
"""How many runs hold each model, by its identity."""
_lock = threading.Lock()
_endings: set[asyncio.Future[None]] = set()
"""The loop itself keeps only a weak reference to a task."""


class Interception(RunHooks[Any], ModelProvider):
    """The hooks and the provider of one run. Each passes everything on to the user's own."""

    def __init__(
        self,
        run: ManagedRun,
        hooks: RunHooks[Any],
        provider: ModelProvider | None,
        model: str | Model | None,
        on_tool: Callable[[Any], None],
    ) -> None:
        self._run, self._hooks, self._model = run, hooks, model
        self._provider, self._owns_provider = provider or MultiProvider(), provider is None
        self._on_tool = on_tool
        self._held: dict[int, Model] | None = {}
        self._input: list[Any] = []
        for name in vars(RunHooksBase):
            if name.startswith("on_") and name not in vars(Interception):
                setattr(self, name, getattr(hooks, name))

    async def on_llm_start(
        self, context: Any, agent: Agent[Any], system_prompt: str | None, input_items: list[Any]
    ) -> None:
        if isinstance(model := self._model or agent.model, Model):
            self._hold(model)
        _announced.pop(id(self._input), None)
        self._input, _announced[id(input_items)] = input_items, self._run
        await self._hooks.on_llm_start(context, agent, system_prompt, input_items)

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Any) -> None:
        self._on_tool(context)
        await self._hooks.on_tool_start(context, agent, tool)

    def get_model(self, model_name: str | None) -> Model:
        self._hold(model := self._provider.get_model(model_name))
        return model

    def _hold(self, model: Model) -> None:
        if self._held is None or id(model) in self._held:
            return
        self._held[id(model)] = model
        with _lock:
            _users[id(model)] = _users.get(id(model), 0) + 1
            model.__class__ = _intercepting(_own_class(model))

    def end_soon(self) -> None:
        self._release()
        ending = asyncio.ensure_future(self.end())
        _endings.add(ending)
        ending.add_done_callback(_endings.discard)

    async def end(self) -> None:
        self._release()
        if self._owns_provider:  # as the Runner closes one that it made
            await self._provider.aclose()

    def _release(self) -> None:
        _announced.pop(id(self._input), None)
        held, self._held = self._held or {}, None
        with _lock:
            for key, model in held.items():
                _users[key] -= 1
                if not _users[key]:
                    del _users[key]
                    model.__class__ = _own_class(model)


def _own_class(model: Model) -> type[Model]:
    own: type[Model] = vars(type(model)).get("_intercepts", type(model))
    return own


@cache
def _intercepting(own: Any) -> Any:
    async def get_response(
        self: Any, system_instructions: Any, input: Any, *a: Any, **k: Any
    ) -> Any:
        send = partial(own.get_response, self)
        if (run := _announced.get(id(input))) is None:
            return await send(system_instructions, input, *a, **k)
        return await _Exchange(run, self, send, system_instructions, input, a, k).respond()

    def stream_response(self: Any, system_instructions: Any, input: Any, *a: Any, **k: Any) -> Any:
        send = partial(own.stream_response, self)
        if (run := _announced.get(id(input))) is None:
            return send(system_instructions, input, *a, **k)
        return _Exchange(run, self, send, system_instructions, input, a, k).stream()

    members: dict[str, Any] = {"get_response": get_response, "stream_response": stream_response}
    if own is OpenAIResponsesModel:
        members |= SHORTCUTS
    return type(own.__name__, (own,), {**members, "_intercepts": own, "__module__": own.__module__})


class _Exchange:
    def __init__(
        self,
        run: ManagedRun,
        model: Model,
        send: Callable[..., Any],
        instructions: str | None,
        input: list[Any],
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        self._run, self._model, self._input, self._instructions = run, model, input, instructions
        named = dict(zip(("model_settings", "tools"), args, strict=False)) | options
        self._settings, self._tools = named["model_settings"], named["tools"]
        # The model is called as the Runner called it, since its parameters may have other names.
        self._send: Callable[[list[Any]], Any] = lambda items: (
            send(instructions, items, *args, **options)
            if args
            else send(system_instructions=instructions, input=items, **options)
        )

    async def respond(self) -> Any:
        call = await self._prepare()
        while True:
            try:
                response = await self._send(call.input())
            except Exception as error:
                if await self._run.on_host(partial(self._run.refused, call, error)):
                    continue
                raise
            await self._answered(call, response.output, response.usage, response.response_id)
            return response

    async def stream(self) -> AsyncIterator[Any]:
        """A refusal may come after the first few events, so those wait until it is ruled out."""
        call = await self._prepare()
        while True:
            waiting: list[Any] | None = []
            try:
                async with aclosing(self._send(call.input())) as events:
                    async for event in events:
                        if waiting is not None and event.type in _OPENING_EVENTS + _FAILURE_EVENTS:
                            waiting.append(event)
                            continue
                        if event.type in ("response.completed", "response.incomplete"):
                            done = event.response
                            await self._answered(call, done.output, done.usage, done.id)
                        ready, waiting = [*(waiting or ()), event], None
                        for each in ready:
                            yield each
            except Exception as error:
                if waiting is not None and await self._run.on_host(
                    partial(self._run.refused, call, error)
                ):
                    continue
                for each in waiting or ():
                    yield each
                raise
            for each in waiting or ():
                yield each
            return

    async def _prepare(self) -> Call:
        name = getattr(self._model, "model", None)
        name = name if isinstance(name, str) else type(self._model).__name__
        described = (getattr(t, field, None) for t in self._tools for field in _TOOL_FIELDS)
        fixed = fixed_tokens(self._instructions, *described)
        return await self._run.on_host(partial(self._run.prepare, self._input, name, fixed))

    async def _answered(self, call: Call, output: Any, usage: Any, id: str | None) -> None:
        tokens, stored = usage.total_tokens if usage else 0, self._settings.store is not False
        id = id if id and id.startswith("resp_") else None  # only the Responses API keeps them
        await self._run.on_host(partial(self._run.answered, call, output or (), tokens, id, stored))


_TOOL_FIELDS = ("name", "description", "params_json_schema")
