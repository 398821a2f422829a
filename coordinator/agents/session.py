"""The Agents SDK's `Session` protocol, over a host."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from agents import RunContextWrapper, SessionSettings, TResponseInputItem
from agents.memory import OpenAIResponsesCompactionArgs
from msgspec.structs import replace

from coordinator.agents import exchange
from coordinator.agents.runs import LimitedRead, Trail, after_write, record_of
from coordinator.blocking import BlockingCoordinator
from coordinator.core import messages as m
from coordinator.core.policy import check_mode
from coordinator.errors import CoordinatorError, SessionCleared
from coordinator.host import Coordinator
from coordinator.items.entry import items_of
from coordinator.items.pairing import orphan_outputs
from coordinator.runtime import encode
from coordinator.session import check_count

T = TypeVar("T")

Wrapper = RunContextWrapper[Any]

_TRAILS = "_coordinator_trails"


class AgentSession:
    """Pass it as `Runner.run(..., session=)`. It holds no state, so make one per request."""

    def __init__(
        self,
        session_id: str,
        host: Coordinator | BlockingCoordinator,
        session_settings: SessionSettings | None = None,
    ) -> None:
        self.session_id = session_id
        self.session_settings = session_settings
        self._blocking = host if isinstance(host, BlockingCoordinator) else None
        self._host = host.host if isinstance(host, BlockingCoordinator) else host
        self._session = self._host.session(session_id)

    async def get_items(
        self, limit: int | None = None, *, wrapper: Wrapper | None = None
    ) -> list[TResponseInputItem]:
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        if wrapper is None:
            return await self._on_host(partial(self._session.get_items, limit))
        return await self._on_host(partial(self._read, limit, wrapper))

    async def add_items(
        self, items: list[TResponseInputItem], *, wrapper: Wrapper | None = None
    ) -> None:
        if wrapper is None or not items:
            return await self._on_host(partial(self._session.add_items, items))
        return await self._on_host(partial(self._write, items, wrapper))

    async def pop_item(self, *, wrapper: Wrapper | None = None) -> Any:
        return await self._on_host(self._session.pop_item)

    async def clear_session(self, *, wrapper: Wrapper | None = None) -> None:
        await self._on_host(self._session.clear_session)

    async def run_compaction(
        self, args: OpenAIResponsesCompactionArgs | None = None, *, wrapper: Wrapper | None = None
    ) -> Any:
        """From the Runner, note the response and return. From you, compact and wait.

        Then it returns `Compacted` or `Skipped`, or raises `CompactionError`.
        """
        args = args or {}
        if wrapper is not None and not args.get("force") and exchange.called_by_runner(wrapper):
            return await self._on_host(partial(self._note_response, args, wrapper))
        mode = args.get("compaction_mode")
        order = m.Order(
            force=bool(args.get("force")),
            mode=mode and check_mode(mode),
            response_id=args.get("response_id"),
            unstored=args.get("store") is False,
        )
        return await self._on_host(
            lambda: self._host._open_engine().jobs.perform(self.session_id, order)
        )

    async def _read(self, limit: int | None, wrapper: Wrapper) -> list[Any]:
        check_count("limit", limit)
        engine = self._host._open_engine()
        leftover = exchange.latest_exchange(wrapper)
        if limit is None:
            reading = await engine.begin(self.session_id, None)
            trail = Trail(reading, opening=True, leftover=leftover)
        else:
            begin = m.Begin(limit, keep_checkpoint=False)
            reading = await engine.registry.ask(self.session_id, begin)
            earlier = self._trail(wrapper).reading
            first_use = earlier is None and not wrapper.usage.requests
            trail = Trail(earlier, LimitedRead(reading, limit, first_use), leftover=leftover)
        self._leave(trail, wrapper)
        return await engine.runtime.compute(reading.entries, lambda: items_of(reading.entries))

    async def _write(self, items: list[TResponseInputItem], wrapper: Wrapper) -> None:
        engine = self._host._open_engine()
        entries = await encode(items, engine.limits)
        trail = self._trail(wrapper).before_write(entries)
        reading = trail.reading or await engine.registry.ask(self.session_id, m.Resume(entries))
        latest = trail.own(exchange.latest_exchange(wrapper))
        requests = wrapper.usage.request_usage_entries
        tokens = requests[-1].total_tokens if requests else 0
        message = await engine.runtime.compute(
            () if latest is None else reading.entries,
            partial(record_of, reading, entries, items, latest, tokens, trail.opening),
        )
        if latest is None and message.exchange is not None and message.settled:
            exchange.warn_once()
        try:
            trail = after_write(reading, await engine.registry.ask(self.session_id, message))
        except SessionCleared:
            # The run counts as having ended before the clear. But a resumed write is checked
            # against the tail, and its outputs would have no calls.
            if orphan_outputs(entries):
                raise
            trail = Trail(reading)
        self._leave(trail, wrapper)

    async def _note_response(self, args: OpenAIResponsesCompactionArgs, wrapper: Wrapper) -> None:
        trail = self._trail(wrapper)
        if trail.reading is None:
            return
        response = trail.response and replace(trail.response, id=args.get("response_id", ""))
        message = m.Responded(trail.reading.run, response, args.get("store") is not False)
        try:
            await self._host._open_engine().registry.tell(self.session_id, message)
        except CoordinatorError:
            return  # the run's items are stored, and an error here would fail it

    def _trail(self, wrapper: Wrapper) -> Trail:
        trail: Trail = vars(wrapper).get(_TRAILS, {}).get(self.session_id, Trail())
        return trail

    def _leave(self, trail: Trail, wrapper: Wrapper) -> None:
        vars(wrapper)[_TRAILS] = {**vars(wrapper).get(_TRAILS, {}), self.session_id: trail}

    def _on_host(self, call: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        if self._blocking is None:
            return call()
        return asyncio.wrap_future(self._blocking.submit(call))


# The Runner inspects these signatures 24 times a run, which would cost more than all our own work.
for _name in ("get_items", "add_items", "pop_item", "clear_session", "run_compaction"):
    _method = getattr(AgentSession, _name)
    _method.__signature__ = inspect.signature(_method)
