"""Stand between the Runner and the model, for the requests of one run.

The SDK has no public seam for this that covers every agent. `RunConfig.model` would change each
agent's default settings, and copies of the agents would not be the ones that hooks and results
name. So we wrap the private function with which the Runner looks up an agent's model. Within one
of our runs it gives a stand-in for that model, and anywhere else the model itself. No object of the
user's is changed.

A stand-in acts on the request that the run's `on_llm_start` announced, and on those of agents that
the run uses as tools. It passes any other straight on, since a guardrail must see all of its input.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any

import anyio
from agents import Agent, Handoff, Model, ModelResponse, RunConfig, RunHooks
from agents.lifecycle import RunHooksBase

from coordinator.agents import private
from coordinator.agents.adapter import ModelAdapter, by_name
from coordinator.errors import CoordinatorError, TurnError
from coordinator.sending.managed import ManagedRun
from coordinator.sending.nested import NestedRuns

_current: ContextVar["Interception | None"] = ContextVar("interception", default=None)


class Interception(RunHooks[Any]):
    """The hooks of one run. They pass everything on to the user's own."""

    def __init__(
        self, run: ManagedRun, hooks: RunHooks[Any], on_tool: Callable[[Any], None]
    ) -> None:
        self.run, self._hooks, self._on_tool = run, hooks, on_tool
        self._stand_ins: dict[tuple[int, bool], Any] = {}
        self._tool_agents: dict[int, Agent[Any]] = {}
        self._nested = NestedRuns(run)
        self._filters_all_handoffs = False
        self._filtered_handoffs: set[str] = set()
        self._may_be_filtered = False
        """The latest reply also hands off, and a filter will decide what of it is stored."""
        self._announced: tuple[str | None, list[Any]] | None = None
        """The instructions and input of the request that has yet to be answered."""
        for name in vars(RunHooksBase):
            if name.startswith("on_") and name not in vars(Interception):
                setattr(self, name, getattr(hooks, name))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A run that starts inside this is intercepted, also in the tasks that it goes on in."""
        _wrap_the_runner()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    async def on_llm_start(
        self, context: Any, agent: Agent[Any], system_prompt: str | None, input_items: list[Any]
    ) -> None:
        if not self._stand_ins:
            raise TurnError(
                "this version of openai-agents does not let us see its requests; "
                "use Runner.run(..., session=...) or upgrade compaction-coordinator"
            )
        self._announced = (system_prompt, input_items)
        await self._hooks.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        called = (getattr(item, "name", None) for item in response.output)
        self._may_be_filtered = not self._filtered_handoffs.isdisjoint(called)
        await self._hooks.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Any) -> None:
        self._on_tool(context)
        self._note_agent_behind(tool)
        await self._hooks.on_tool_start(context, agent, tool)
        if not self._may_be_filtered:
            self.run.note_tool_start(getattr(context, "tool_call_id", None))

    async def on_cancelled(self) -> None:
        """A deletion wins, and no error of ours may take the place of the cancellation."""
        with anyio.CancelScope(shield=True), suppress(CoordinatorError):
            await self.run.keep_started_calls()

    async def on_ended(self) -> None:
        with anyio.CancelScope(shield=True), suppress(CoordinatorError):
            await self.run.store_bills()

    def _note_agent_behind(self, part: Any) -> None:
        """Our hooks hear nothing of a nested run, so its tools and handoffs are followed now."""
        if isinstance(part, Handoff):
            part = part._agent_ref and part._agent_ref()
        agent = getattr(part, "_agent_instance", part)
        if isinstance(agent, Agent) and id(agent) not in self._tool_agents:
            self._tool_agents[id(agent)] = agent
            for each in (*agent.tools, *agent.handoffs):
                self._note_agent_behind(each)

    def stand_in_for(self, model: Model, agent: Agent[Any], config: RunConfig) -> Any:
        """The same one each time, since the Runner cleans up once after each model that it used."""
        self._filters_all_handoffs |= config.handoff_input_filter is not None
        key = id(model), id(agent) in self._tool_agents
        if key not in self._stand_ins:
            adapter_for = partial(self._adapter_for, model, key[1])
            self._stand_ins[key] = _stand_in_class(type(model))(model, adapter_for)
        return self._stand_ins[key]

    def _adapter_for(
        self, model: Model, is_tool: bool, args: tuple[Any, ...], options: dict[str, Any]
    ) -> ModelAdapter | None:
        named = by_name(args, options)
        adapter = partial(ModelAdapter, self.run.on_host, model, args, options)
        if self._expects(named["system_instructions"], named["input"]):
            self._filtered_handoffs = {
                handoff.tool_name
                for handoff in named["handoffs"]
                if handoff.input_filter or self._filters_all_handoffs
            }
            return adapter(self.run.open_call, self._forget_request)
        # With either of these, the service has the history and the input is only its end.
        is_whole = not (named.get("previous_response_id") or named.get("conversation_id"))
        return adapter(self._nested.open_call) if is_tool and is_whole else None

    def _expects(self, instructions: str | None, input: Any) -> bool:
        """The Runner sends the very list, or a copy if it holds a hosted tool's approval."""
        announced = self._announced
        return announced is not None and (
            input is announced[1] or (instructions, input) == announced
        )

    def _forget_request(self) -> None:
        self._announced = None


@cache
def _wrap_the_runner() -> None:
    private.wrap("run_loop", "get_model", _model_or_stand_in)
    private.wrap("run_loop", "start_streaming", _noting_cancellation)


async def _noting_cancellation(stream: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A streamed run goes on in a task of its own, which `stream_events` waits for."""
    interception, result = _current.get(), options.get("streamed_result")
    if interception is None or options.get("session") is not interception.run:
        return await stream(*args, **options)
    try:
        return await stream(*args, **options)
    except asyncio.CancelledError:
        if getattr(result, "_cancel_mode", None) == "immediate":  # not by a guardrail
            await interception.on_cancelled()
        raise
    finally:
        await interception.on_ended()


def _model_or_stand_in(
    look_up: Callable[..., Model], agent: Agent[Any], run_config: RunConfig
) -> Any:
    model, interception = look_up(agent, run_config), _current.get()
    if interception is None or issubclass(type(model), _StandIn):
        return model
    return interception.stand_in_for(model, agent, run_config)


class _StandIn:
    """Is the model in every respect but its two request methods."""

    def __init__(self, model: Model, adapter_for: Callable[..., ModelAdapter | None]) -> None:
        self.__model, self.__adapter_for = model, adapter_for

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """For the Runner's `isinstance` checks."""
        return self.__model.__class__

    def _reports_dispatch(self, *, stream: bool) -> bool:
        """The Runner would wait for a report from the stand-in, which the model cannot make."""
        return False

    def get_response(self, *args: Any, **options: Any) -> Any:
        call = self.__adapter_for(args, options)
        return call.get_response() if call else self.__model.get_response(*args, **options)

    def stream_response(self, *args: Any, **options: Any) -> Any:
        call = self.__adapter_for(args, options)
        return call.stream_response() if call else self.__model.stream_response(*args, **options)


@lru_cache(maxsize=64)
def _stand_in_class(own: type[Any]) -> type[_StandIn]:
    """The Runner looks for some checks of a model's settings on its class, not on the model."""
    checks = {
        name: member
        for kind in reversed(own.__mro__)
        for name, member in vars(kind).items()
        if isinstance(member, staticmethod)
        and not name.startswith("__")
        and not hasattr(_StandIn, name)
    }
    return type(own.__name__, (_StandIn,), checks)
