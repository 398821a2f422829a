"""The Agents SDK's `Session` protocol, over a host.

Filters see Chat and Anthropic items as Responses items. What a callback, an input filter or a
handoff filter hides is withheld, also across a resume. The last 8 unfinished runs resume with their
record of what was shown. An older one confirms nothing unless it shows the whole window. When the
model's limit is known, a streamed Chat or LiteLLM request asks for usage, unless the caller set
`include_usage` or the server refuses it.

What `AgentSession.run` does when something is deleted under it:

- The session: it stores no more. It returns its answer if it needs no further request, and
  otherwise raises `SessionCleared`, as does resuming it.
- Its question, or an item of a request that the model is answering: it stores no more, and raises
  `HistoryChanged`.
- Another item: it goes on without it. If a filter or a handoff may have copied the text into
  another item, it raises `HistoryChanged`, and all that it did is stored.
- Another item, while it is paused: it stores its approved call's output, and raises
  `HistoryChanged` if it still holds the item. A run that is not on record, as in a fork, stops in
  any edited session if it holds items that the session lacks.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from agents import (
    Agent,
    RunHooks,
    Runner,
    RunResult,
    RunResultStreaming,
    RunState,
    SessionSettings,
    TResponseInputItem,
)
from agents.lifecycle import RunHooksBase
from agents.memory import OpenAIResponsesCompactionArgs

from coordinator.agents import binding, exchange
from coordinator.agents.bare import BareRun, Wrapper
from coordinator.agents.interception import Interception
from coordinator.agents.saved_runs import saved_run, watch_settling
from coordinator.arguments import check_count
from coordinator.blocking import BlockingCoordinator, on_host
from coordinator.core import messages as m
from coordinator.engine import Engine
from coordinator.errors import CoordinatorError, InvalidInput
from coordinator.host import Coordinator
from coordinator.outcomes import CheckpointInfo
from coordinator.policy import check_mode
from coordinator.sending.managed import ManagedRun

T = TypeVar("T")

Input = str | list[TResponseInputItem] | RunState[Any]


class AgentSession:
    """One conversation. It holds no state, so make one wherever you need it."""

    def __init__(
        self,
        session_id: str,
        host: Coordinator | BlockingCoordinator,
        session_settings: SessionSettings | None = None,
    ) -> None:
        self.session_id = session_id
        self.session_settings = session_settings
        self._host = host
        inner = host.host if isinstance(host, BlockingCoordinator) else host
        self._session = inner.session(session_id)
        watch_settling()

    async def run(self, starting_agent: Agent[Any], input: Input, **options: Any) -> RunResult:
        """`Runner.run` on this session, with every request made to fit.

        Cancelling it stores the calls whose tools had started, so that the model learns of them.
        """
        with self._managed(input, options) as options:
            try:
                return await Runner.run(starting_agent, input, **options)
            except asyncio.CancelledError:
                await options["hooks"].on_cancelled()
                raise
            finally:
                await options["hooks"].on_ended()

    def run_sync(self, starting_agent: Agent[Any], input: Input, **options: Any) -> RunResult:
        """The same for `Runner.run_sync`. It needs a `BlockingCoordinator`."""
        with self._managed(input, options) as options:
            try:
                return Runner.run_sync(starting_agent, input, **options)
            finally:
                host, run = self._host, options["session"].active
                if isinstance(host, BlockingCoordinator) and run is not None:
                    with suppress(CoordinatorError):
                        host._call(run.store_bills)

    def run_streamed(
        self, starting_agent: Agent[Any], input: Input, context: Any = None, **options: Any
    ) -> RunResultStreaming:
        """The same for `Runner.run_streamed`."""
        with self._managed(input, options) as options:
            return Runner.run_streamed(starting_agent, input, context, **options)

    @contextmanager
    def _managed(self, input: Input, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The options with which to start the run inside this."""
        if options.get("session") not in (None, self):
            raise InvalidInput("AgentSession.run uses its own session, so pass no other")
        hooks = options.get("hooks") or RunHooks()
        if not isinstance(hooks, RunHooksBase):
            raise TypeError(f"hooks must be RunHooks, not {type(hooks).__name__}")
        resumes = partial(saved_run, input) if isinstance(input, RunState) else None
        items: list[Any] = input if isinstance(input, list) else []
        answered = [item.get("call_id", "") for item in items if isinstance(item, dict)]
        run = ManagedRun(self._session, self.session_settings, self._on_host, resumes, answered)
        interception = Interception(run, hooks, partial(binding.bind_tool_call, self))
        with interception.applied():
            yield options | {"session": run, "hooks": interception}

    # As on `Session`.

    async def pin(self, name: str, text: str) -> None:
        """The bare Runner is handed the pins once, when its run begins."""
        await self._on_host(lambda _: self._session.pin(name, text))

    async def unpin(self, name: str) -> bool:
        return await self._on_host(lambda _: self._session.unpin(name))

    async def pins(self) -> dict[str, str]:
        return await self._on_host(lambda _: self._session.pins())

    async def checkpoints(self) -> list[CheckpointInfo]:
        return await self._on_host(lambda _: self._session.checkpoints())

    # The SDK's `Session` protocol, for `Runner.run(..., session=)` and for your own calls.

    async def get_items(
        self, limit: int | None = None, *, wrapper: Wrapper | None = None
    ) -> list[TResponseInputItem]:
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        if wrapper is None:
            return await self._on_host(lambda _: self._session.get_items(limit))
        check_count("limit", limit)
        binding.bind_bare_run(self, wrapper)
        return await self._on_host(partial(BareRun(self.session_id, wrapper).read, limit=limit))

    async def add_items(
        self, items: list[TResponseInputItem], *, wrapper: Wrapper | None = None
    ) -> None:
        if wrapper is None or not items:
            return await self._on_host(lambda _: self._session.add_items(items))
        binding.bind_bare_run(self, wrapper)
        return await self._on_host(partial(BareRun(self.session_id, wrapper).write, items=items))

    async def pop_item(self, *, wrapper: Wrapper | None = None) -> Any:
        return await self._on_host(lambda _: self._session.pop_item())

    async def clear_session(self, *, wrapper: Wrapper | None = None) -> None:
        await self._on_host(lambda _: self._session.clear_session())

    async def run_compaction(
        self, args: OpenAIResponsesCompactionArgs | None = None, *, wrapper: Wrapper | None = None
    ) -> Any:
        """From the Runner, note the response and return. From you, compact and wait.

        Then it returns `Compacted` or `Skipped`, or raises `CompactionError`.
        """
        args = args or {}
        if wrapper is not None and not args.get("force") and exchange.called_by_runner(wrapper):
            run = BareRun(self.session_id, wrapper)
            return await self._on_host(partial(run.note_response, args=args))
        mode = args.get("compaction_mode")
        order = m.Order(
            force=bool(args.get("force")),
            mode=mode and check_mode(mode),
            response_id=args.get("response_id"),
            unstored=args.get("store") is False,
        )
        return await self._on_host(lambda engine: engine.jobs.perform(self.session_id, order))

    def _on_host(self, call: Callable[[Engine], Awaitable[T]]) -> Awaitable[T]:
        return on_host(self._host, call)


# The Runner inspects these signatures 24 times a run, which would cost more than all our own work.
for _name in ("get_items", "add_items", "pop_item", "clear_session", "run_compaction"):
    _method = getattr(AgentSession, _name)
    _method.__signature__ = inspect.signature(_method)
for _name in ("get_items", "add_items", "pop_item", "clear_session"):
    _method = getattr(ManagedRun, _name)
    _method.__signature__ = inspect.signature(_method)
