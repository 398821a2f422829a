"""The running parts of an open host, and the order in which they start and stop."""

import asyncio
import contextvars
import threading
from collections.abc import Coroutine
from typing import Any, Protocol

import anyio
import attrs
from anyio.abc import TaskGroup

from coordinator.compaction.jobs import Jobs
from coordinator.compaction.lookups import Lookups
from coordinator.compaction.scheduler import Scheduler
from coordinator.compaction.services import Services
from coordinator.compaction.sharing import SharedContexts
from coordinator.compaction.tenants import Tenants
from coordinator.core.context import Context, Due, Effect
from coordinator.core.records import Head
from coordinator.errors import WrongLoop
from coordinator.limits import Limits
from coordinator.policy import Policy
from coordinator.requests.known_limits import KnownLimits
from coordinator.requests.latest import carried_calls
from coordinator.requests.windows import assemble
from coordinator.runtime.environment import Runtime
from coordinator.runtime.group_commit import GroupCommit
from coordinator.runtime.hooks import Hooks
from coordinator.runtime.lanes import Waiter
from coordinator.runtime.listener import Listener, OnEvent
from coordinator.runtime.parsing import Readers
from coordinator.runtime.registry import Registry
from coordinator.runtime.replica import landed
from coordinator.runtime.turn_queue import TurnQueue
from coordinator.stores.protocol import Store, Write


class Cache(Protocol):
    """Holds something made from stored rows, as the search indexes do."""

    def before_write(self, write: Write) -> None: ...

    async def sweep(self) -> None: ...


class WatchedCommit(GroupCommit):
    cache: Cache | None = None

    def write(self, write: Write, waiter: Waiter[bool]) -> None:
        if self.cache is not None:
            self.cache.before_write(write)
        super().write(write, waiter)


@attrs.define
class InformedContext(Context):
    """A look-up may end after the turn that began it, and should count without another turn."""

    known_limits: KnownLimits = attrs.field(kw_only=True)

    def policy(self, head: Head) -> Policy:
        policy = super().policy(head)
        if policy.context_tokens is not None:
            return policy
        ceiling = self.known_limits.ceiling(head.size.model, policy, self.now)
        return policy if ceiling is None else policy.within(ceiling.tokens)


class Engine:
    def __init__(
        self,
        store: Store,
        tenants: Tenants,
        limits: Limits,
        on_event: OnEvent | None,
        runtime: Runtime,
    ) -> None:
        self.tenants, self.limits, self.runtime = tenants, limits, runtime
        self._thread = threading.get_ident()
        self._variables = contextvars.copy_context()
        self._tasks = anyio.create_task_group()
        self._actors = runtime.loop.new_light_group()
        self._compactions = anyio.create_task_group()
        self._stopping = anyio.Event()
        self._graceful = False
        self.started = anyio.Event()

        self.known_limits = KnownLimits(limits.relearn_seconds)
        self.lookups = Lookups(self.known_limits, runtime, self.spawn)
        self.shared_contexts = SharedContexts()
        self.hooks = Hooks(runtime, limits)
        context = InformedContext(
            tenants.default,
            limits,
            runtime.draw,
            assemble,
            latest_calls=carried_calls,
            known_limits=self.known_limits,
        )
        self.store = WatchedCommit(store, runtime, limits.store_seconds, landed)
        self.listener = Listener(on_event, runtime, limits.events)
        self.registry = Registry(
            context, self.store, runtime, self._perform, lambda run: self._spawn(self._actors, run)
        )
        self.readers = Readers(self.registry)
        self.scheduler = Scheduler(limits.compactions, tenants.many, runtime.new_reply)
        self.services = services = Services(
            tenants,
            limits,
            self.registry,
            self.store,
            self.scheduler,
            runtime,
            self.hooks,
            self.lookups,
            self.shared_contexts,
            self.listener.emit,
        )
        self.jobs = Jobs(services, self.listener, lambda run: self._spawn(self._compactions, run))
        self.turns = TurnQueue(runtime.new_reply, limits.wait_seconds)

    def keep(self, cache: Cache) -> None:
        self.store.cache = cache
        self.spawn(cache.sweep())

    def spawn(self, run: Coroutine[Any, Any, None]) -> None:
        """Start a task that is cancelled when the host closes. It must not raise."""
        self._spawn(self._tasks, run)

    async def idle(self) -> None:
        await self.lookups.idle()
        await self.registry.flush_all()
        await self.jobs.idle()
        await self.listener.flush()

    def _spawn(self, group: asyncio.TaskGroup | TaskGroup, run: Coroutine[Any, Any, None]) -> None:
        group.create_task(run, context=self._variables.copy())

    def _perform(self, effect: Effect) -> None:
        if isinstance(effect, Due):
            self.jobs.submit(effect.session_id, effect.order, effect.tokens)
        else:
            self.listener.emit(effect)

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def check_loop(self) -> None:
        if not self.is_own_thread() or not self.runtime.loop.is_running():
            raise WrongLoop(
                "this host runs on another thread or event loop; for Runner.run_sync and other "
                "blocking code, use coordinator.blocking.BlockingCoordinator"
            )

    async def run(self) -> None:
        """Serve until `stop`. Shielded, so that a cancelled host still answers every caller."""
        with anyio.CancelScope(shield=True):
            async with self._actors, self._tasks:
                try:
                    for service in (self.store.run, self.registry.sweep, self.listener.run):
                        self._tasks.start_soon(service)
                    await self._run_compactions()
                    await self.registry.drain()
                    await self.listener.flush()
                    if self._graceful:
                        await self.store.finish_sweeping()
                finally:
                    self.registry.close()
                    self._tasks.cancel_scope.cancel()

    async def _run_compactions(self) -> None:
        async with self._compactions:
            try:
                self.started.set()
                await self._stopping.wait()
                if self._graceful:
                    with anyio.move_on_after(self.limits.shutdown_seconds):
                        await self.registry.drain()
                        await self.jobs.idle()
                    await self.jobs.finish_interrupted()
            finally:
                self.turns.close()
                self.jobs.close()
                self._compactions.cancel_scope.cancel()

    def stop(self, graceful: bool) -> None:
        self._graceful = graceful
        self.turns.close()
        self._stopping.set()
