"""The running parts of an open host, and the order in which they start and stop."""

import contextvars
import threading
from collections.abc import Coroutine
from typing import Any

import anyio
from anyio.abc import TaskGroup

from coordinator.compaction.folding import Workshop
from coordinator.compaction.jobs import FIRST_POLL, Jobs
from coordinator.compaction.scheduler import Scheduler
from coordinator.compactors.protocol import Compactor, ResponseCompactor
from coordinator.core.context import Context, Due, Effect
from coordinator.core.coverage import Reading
from coordinator.core.events import TurnWaited
from coordinator.core.messages import Begin
from coordinator.core.policy import Policy
from coordinator.errors import WrongLoop
from coordinator.limits import Limits
from coordinator.listener import Listener, OnEvent
from coordinator.pauses import doubling
from coordinator.registry import Registry
from coordinator.runtime import Runtime
from coordinator.stores.group import GroupCommit
from coordinator.stores.protocol import Store
from coordinator.turn_queue import TurnQueue


class Engine:
    def __init__(
        self,
        store: Store,
        compactor: Compactor | None,
        policy: Policy,
        limits: Limits,
        on_event: OnEvent | None,
        runtime: Runtime,
    ) -> None:
        self.policy, self.limits, self.runtime = policy, limits, runtime
        self._thread = threading.get_ident()
        self._variables = contextvars.copy_context()
        self._tasks = anyio.create_task_group()
        self._compactions = anyio.create_task_group()
        self._stopping = anyio.Event()
        self._grace = 0.0
        self.started = anyio.Event()

        mode: Any = None if compactor is None else getattr(compactor, "mode", "auto")
        by_response = isinstance(compactor, ResponseCompactor)
        context = Context(policy, limits, mode, by_response, runtime.draw)
        self.store = GroupCommit(store, runtime, limits.store_seconds)
        self.listener = Listener(on_event, runtime, limits.events)
        self.registry = Registry(
            context, self.store, runtime, self._perform, lambda run: self._spawn(self._tasks, run)
        )
        self.scheduler = Scheduler(limits.compactions, runtime.new_reply)
        shop = Workshop(
            compactor, policy, limits, self.registry, self.store, self.scheduler, runtime
        )
        self.jobs = Jobs(shop, self.listener, lambda run: self._spawn(self._compactions, run))
        self.turns = TurnQueue(runtime.new_reply)

    def _spawn(self, group: TaskGroup, run: Coroutine[Any, Any, None]) -> None:
        group.create_task(run, context=self._variables)

    def _perform(self, effect: Effect) -> None:
        if isinstance(effect, Due):
            self.jobs.submit(effect.session_id, effect.order, effect.tokens)
        else:
            self.listener.emit(effect)

    def check_loop(self) -> None:
        if threading.get_ident() != self._thread or not self.runtime.loop.is_running():
            raise WrongLoop(
                "this host runs on another thread or event loop; for Runner.run_sync and other "
                "blocking code, use coordinator.blocking.BlockingCoordinator"
            )

    async def run(self) -> None:
        """Serve until `stop`. Shielded, so that a cancelled host still answers every caller."""
        with anyio.CancelScope(shield=True):
            async with self._tasks:
                try:
                    for service in (self.store.run, self.registry.sweep, self.listener.run):
                        self._tasks.start_soon(service)
                    await self._run_compactions()
                    await self.registry.drain()
                    await self.listener.flush()
                finally:
                    self.registry.close()
                    self._tasks.cancel_scope.cancel()

    async def _run_compactions(self) -> None:
        async with self._compactions:
            try:
                self.started.set()
                await self._stopping.wait()
                with anyio.move_on_after(self._grace):
                    await self.registry.drain()
                    await self.jobs.idle()
            finally:
                self.turns.close()
                self.jobs.close()
                self._compactions.cancel_scope.cancel()

    def stop(self, grace: float) -> None:
        self._grace = grace
        self.turns.close()
        self._stopping.set()

    async def begin(self, session_id: str, limit: int | None) -> Reading:
        """Read for a new turn, which waits for compaction only if it is past `wait_tokens`."""
        reading = await self.registry.ask(session_id, Begin(limit, hurry=True))
        if not reading.crowded or not (reading.leased or session_id in self.jobs):
            return reading
        began, polls = anyio.current_time(), doubling(FIRST_POLL)
        with anyio.move_on_after(self.limits.wait_seconds) as patience:
            while reading.crowded and (reading.leased or session_id in self.jobs):
                if not await self.jobs.hurry(session_id):
                    await anyio.sleep(next(polls))  # another worker has it
                reading = await self.registry.ask(session_id, Begin(limit))
        self.listener.emit(
            TurnWaited(session_id, anyio.current_time() - began, patience.cancelled_caught)
        )
        if patience.cancelled_caught:
            return await self.registry.ask(session_id, Begin(limit))
        return reading
