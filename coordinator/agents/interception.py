"""Stand between the Runner and the model, for the requests of one run.

The SDK has no public seam for this that covers every agent. `RunConfig.model` would change each
agent's default settings, and copies of the agents would not be the ones that hooks and results
name. So we wrap the private function with which the Runner looks up an agent's model. Within one
of our runs it gives a stand-in for that model, and anywhere else the model itself. No object of the
user's is changed.

A stand-in acts only on the request that the run's `on_llm_start` announced. It passes any other
straight on, such as a guardrail's or that of an agent used as a tool.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

from agents import Agent, Model, RunHooks
from agents.lifecycle import RunHooksBase

from coordinator.agents import private
from coordinator.agents.adapter import ModelAdapter
from coordinator.errors import TurnError
from coordinator.sending.managed import ManagedRun

_current: ContextVar["Interception | None"] = ContextVar("interception", default=None)


class Interception(RunHooks[Any]):
    """The hooks of one run. They pass everything on to the user's own."""

    def __init__(
        self, run: ManagedRun, hooks: RunHooks[Any], on_tool: Callable[[Any], None]
    ) -> None:
        self.run, self._hooks, self._on_tool = run, hooks, on_tool
        self._stand_ins: dict[int, Any] = {}
        self._announced: tuple[str | None, list[Any]] | None = None
        """The instructions and input of the request that has yet to be answered."""
        for name in vars(RunHooksBase):
            if name.startswith("on_") and name not in vars(Interception):
                setattr(self, name, getattr(hooks, name))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A run that starts inside this is intercepted, also in the tasks that it goes on in."""
        _wrap_model_lookup()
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

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Any) -> None:
        self._on_tool(context)
        await self._hooks.on_tool_start(context, agent, tool)

    def stand_in_for(self, model: Model) -> Any:
        """The same one each time, since the Runner cleans up once after each model that it used."""
        if id(model) not in self._stand_ins:
            self._stand_ins[id(model)] = _stand_in_class(type(model))(model, self)
        return self._stand_ins[id(model)]

    def expects(self, instructions: str | None, input: Any) -> bool:
        """The Runner sends the very list, or a copy if it holds a hosted tool's approval."""
        announced = self._announced
        return announced is not None and (
            input is announced[1] or (instructions, input) == announced
        )

    def forget_request(self) -> None:
        self._announced = None


@cache
def _wrap_model_lookup() -> None:
    private.wrap("run_loop", "get_model", _model_or_stand_in)


def _model_or_stand_in(look_up: Callable[..., Model], *args: Any, **options: Any) -> Any:
    model, interception = look_up(*args, **options), _current.get()
    if interception is None or issubclass(type(model), _StandIn):
        return model
    return interception.stand_in_for(model)


class _StandIn:
    """Is the model in every respect but its two request methods."""

    def __init__(self, model: Model, interception: Interception) -> None:
        self.__model, self.__interception = model, interception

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
        call = self.__call(args, options)
        return call.get_response() if call else self.__model.get_response(*args, **options)

    def stream_response(self, *args: Any, **options: Any) -> Any:
        call = self.__call(args, options)
        return call.stream_response() if call else self.__model.stream_response(*args, **options)

    def __call(self, args: tuple[Any, ...], options: dict[str, Any]) -> ModelAdapter | None:
        interception = self.__interception
        call = ModelAdapter(
            interception.run, self.__model, args, options, interception.forget_request
        )
        return call if interception.expects(call.instructions, call.input) else None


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
