"""One request of an `AgentSession.run`, through however many tries it takes to fit."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from agents import FunctionTool, Model, ModelBehaviorError

from coordinator.agents.shortcuts import splicing_copy
from coordinator.apis.sending import fixed_tokens
from coordinator.clients.accounts import model_key
from coordinator.sending.managed import Call, ManagedRun

_PARAMETERS = ("system_instructions", "input", "model_settings", "tools")
_TOOL_FIELDS = ("name", "description", "params_json_schema")
_OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")
_FAILURE_EVENTS = ("response.failed", "response.error", "error")


class ModelCall:
    def __init__(
        self,
        run: ManagedRun,
        model: Model,
        args: tuple[Any, ...],
        options: dict[str, Any],
        on_answer: Callable[[], None],
    ) -> None:
        """`args` and `options` are what the Runner called the model with."""
        self._run, self._model, self._on_answer = run, model, on_answer
        self._args, self._options = args, options
        named = dict(zip(_PARAMETERS, args, strict=False)) | options
        self.instructions, self.input, self._settings, self._tools = map(
            named.__getitem__, _PARAMETERS
        )

    async def respond(self) -> Any:
        call = await self._prepare()
        while True:
            try:
                response = await self._send("get_response", call)
            except Exception as error:
                if not self._may_have_acted(error) and await self._refused(call, error):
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
                async with aclosing(self._send("stream_response", call)) as events:
                    async for event in events:
                        if waiting is not None and _shows_nothing(event):
                            waiting.append(event)
                            continue
                        if event.type in ("response.completed", "response.incomplete"):
                            done = event.response
                            await self._answered(call, done.output, done.usage, done.id)
                        ready, waiting = [*(waiting or ()), event], None
                        for each in ready:
                            yield each
            except Exception as error:
                if waiting is not None and await self._refused(call, error):
                    continue
                for each in waiting or ():
                    yield each
                raise
            for each in waiting or ():
                yield each
            return

    def _may_have_acted(self, error: Exception) -> bool:
        """Of a response that began and then failed, the SDK keeps only the error. So we cannot
        tell whether a hosted tool ran in it, unless the agent has none."""
        hosted = not all(isinstance(tool, FunctionTool) for tool in self._tools)
        return hosted and isinstance(error, ModelBehaviorError)

    def _send(self, method: str, call: Call) -> Any:
        """Call the model as the Runner did, since its parameters may have other names."""
        splicing = splicing_copy(self._model)
        input = call.encoded() if splicing else call.input()
        send = getattr(splicing or self._model, method)
        if "input" in self._options:
            return send(*self._args, **self._options | {"input": input})
        return send(self._args[0], input, *self._args[2:], **self._options)

    async def _prepare(self) -> Call:
        model = self._model
        name = getattr(model, "model", None)
        name = name if isinstance(name, str) else type(model).__name__
        key = model_key(getattr(model, "_client", model), name, vars(self._settings))
        described = (getattr(t, field, None) for t in self._tools for field in _TOOL_FIELDS)
        fixed = fixed_tokens(self.instructions, *described)
        return await self._run.on_host(partial(self._run.prepare, self.input, key, fixed))

    async def _refused(self, call: Call, error: Exception) -> bool:
        return await self._run.on_host(partial(self._run.refused, call, error))

    async def _answered(self, call: Call, output: Any, usage: Any, id: str | None) -> None:
        self._on_answer()
        tokens, stored = usage.total_tokens if usage else 0, self._settings.store is not False
        id = id if id and id.startswith("resp_") else None  # only the Responses API keeps them
        await self._run.on_host(partial(self._run.answered, call, output or (), tokens, id, stored))


def _shows_nothing(event: Any) -> bool:
    """A failure that comes with output is no refusal: a hosted tool may have run."""
    return event.type in _OPENING_EVENTS + _FAILURE_EVENTS and not getattr(
        getattr(event, "response", None), "output", None
    )
