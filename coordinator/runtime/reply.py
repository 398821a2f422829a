"""Each backend's own tasks, and two ways for one to wait: for an answer, or for more work.

Every call passes through both, so they park the task with the backend's own primitive: an
`anyio.Event` costs several times as much, mostly in objects for the garbage collector to trace.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import anyio
from anyio.abc import TaskGroup

T = TypeVar("T")


class Reply(Protocol[T]):
    def set(self, value: T, /) -> None:
        """Does nothing if the waiter was cancelled."""

    def fail(self, error: BaseException, /) -> None: ...

    def wait(self) -> Awaitable[T]: ...


class Bell(Protocol):
    def ring(self) -> None:
        """Does nothing unless the task is waiting."""

    def wait(self) -> Awaitable[None]: ...


NewReply = Callable[[], Reply[Any]]


class Loop:
    """The running event loop, whichever backend's it is."""

    def __init__(self) -> None:
        self.new_reply: NewReply
        self.new_bell: Callable[[], Bell]
        self.call_from_thread: Callable[..., object]
        self.is_running: Callable[[], bool]
        self.new_light_group: Callable[[], asyncio.TaskGroup | TaskGroup]
        """For many tasks that end by themselves. On asyncio, anyio adds 2.5 KB to each."""
        trio: Any = sys.modules.get("trio")
        if trio is not None and trio.lowlevel.in_trio_task():
            self.new_reply = partial(_TrioReply, trio.lowlevel)
            self.new_bell = partial(_TrioBell, trio.lowlevel)
            self.call_from_thread = trio.lowlevel.current_trio_token().run_sync_soon
            self.is_running = trio.lowlevel.in_trio_run
            self.new_light_group = anyio.create_task_group
        else:
            loop = asyncio.get_running_loop()
            self.new_reply = partial(_AsyncioReply, loop)
            self.new_bell = partial(_AsyncioBell, loop)
            self.call_from_thread = loop.call_soon_threadsafe
            self.is_running = loop.is_running
            self.new_light_group = asyncio.TaskGroup


class _AsyncioReply:
    __slots__ = ("_future",)

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._future: asyncio.Future[Any] = asyncio.Future(loop=loop)

    def set(self, value: Any, /) -> None:
        if not self._future.done():
            self._future.set_result(value)

    def fail(self, error: BaseException, /) -> None:
        if not self._future.done():
            self._future.set_exception(error)
            self._future.exception()  # or asyncio logs it when nobody waits

    def wait(self) -> Awaitable[Any]:
        return self._future


class _AsyncioBell:
    __slots__ = ("_future", "_loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._future: asyncio.Future[None] | None = None

    def ring(self) -> None:
        if self._future is not None and not self._future.done():
            self._future.set_result(None)

    def wait(self) -> Awaitable[None]:
        self._future = asyncio.Future(loop=self._loop)
        return self._future


class _TrioBell:
    __slots__ = ("_parked", "_trio")

    def __init__(self, lowlevel: Any) -> None:
        self._trio = lowlevel
        self._parked: object = None

    def ring(self) -> None:
        if self._parked is not None:
            self._trio.reschedule(self._parked)
            self._parked = None

    def wait(self) -> Awaitable[Any]:
        self._parked = self._trio.current_task()
        parking: Awaitable[Any] = self._trio.wait_task_rescheduled(self._abort)
        return parking

    def _abort(self, _: object) -> Any:
        self._parked = None
        return self._trio.Abort.SUCCEEDED


class _TrioReply(_TrioBell):
    __slots__ = ("_answer",)

    def __init__(self, lowlevel: Any) -> None:
        super().__init__(lowlevel)
        self._answer: tuple[Any, BaseException | None] | None = None

    def set(self, value: Any, error: BaseException | None = None, /) -> None:
        if self._answer is None:
            self._answer = (value, error)
            self.ring()

    def fail(self, error: BaseException, /) -> None:
        self.set(None, error)

    async def wait(self) -> Any:
        if self._answer is None:
            await super().wait()
        assert self._answer is not None
        value, error = self._answer
        if error is not None:
            raise error
        return value
