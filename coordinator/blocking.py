"""The same host for code without an event loop. It runs on a thread of its own.

Every method passes its arguments to the async one of the same name, and is safe from any thread.
"""

import asyncio
import ctypes
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar
from weakref import WeakSet

from anyio.from_thread import BlockingPortal, start_blocking_portal

from coordinator.engine import Engine
from coordinator.errors import HostClosed, WrongLoop
from coordinator.host import Coordinator, Stats
from coordinator.runtime.turn_queue import take_ticket
from coordinator.session import Session
from coordinator.stores import Store
from coordinator.stream import Reader, Stream
from coordinator.turn import Turn

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")

_UNWINDING_SECONDS = 10

_stacks: WeakSet[ExitStack] = WeakSet()


def _keep_stacks_for_good() -> None:
    """Collecting one, even at exit, would wait for a thread that a forked child does not have."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_stacks)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_stacks_for_good)


class _Facade(Generic[Inner]):
    def __init__(self, inner: Inner, owner: "BlockingCoordinator") -> None:
        self._inner, self._owner = inner, owner


def _blocking(
    method: Callable[Concatenate[Inner, P], Awaitable[T]],
) -> Callable[Concatenate[_Facade[Inner], P], T]:
    @wraps(method)
    def call(self: _Facade[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._owner._call(partial(method, self._inner, *args, **kwargs))

    return call


class BlockingStream(_Facade[Stream]):
    def __iter__(self) -> Iterator[Any]:
        return self._each(self._inner.__aiter__())

    @property
    def text_stream(self) -> Iterator[str]:
        return self._each(self._inner.text_stream)

    @property
    def response(self) -> Any:
        return self._inner.response

    def _each(self, reader: Reader[T]) -> Iterator[T]:
        """A call to the host's thread costs far more than an event, so it is made only to wait."""

        async def wait() -> T | None:
            return await anext(reader, None)

        while (each := reader._take() or self._owner._call(wait)) is not None:
            yield each


class BlockingTurn(_Facade[Turn]):
    add_items = _blocking(Turn.add_items)
    record = _blocking(Turn.record)
    respond = _blocking(Turn.respond)

    @property
    def input(self) -> list[Any]:
        return self._inner.input

    @contextmanager
    def stream(self, /, client: object, **options: Any) -> Iterator[BlockingStream]:
        stream = self._owner._open_portal().call(partial(self._inner.stream, client, **options))
        with self._owner._entered(stream, None):
            yield BlockingStream(stream, self._owner)


class BlockingSession(_Facade[Session]):
    """`respond` and `stream` take an async client. In a `turn`, use any client."""

    add_items = _blocking(Session.add_items)
    get_items = _blocking(Session.get_items)
    pop_item = _blocking(Session.pop_item)
    clear_session = _blocking(Session.clear_session)
    transcript = _blocking(Session.transcript)
    originals = _blocking(Session.originals)
    search = _blocking(Session.search)
    recall = _blocking(Session.recall)
    status = _blocking(Session.status)
    checkpoints = _blocking(Session.checkpoints)
    pin = _blocking(Session.pin)
    unpin = _blocking(Session.unpin)
    pins = _blocking(Session.pins)
    metadata = _blocking(Session.metadata)
    set_metadata = _blocking(Session.set_metadata)
    truncate = _blocking(Session.truncate)
    erase = _blocking(Session.erase)
    delete = _blocking(Session.delete)
    follow = _blocking(Session.follow)
    respond = _blocking(Session.respond)
    compact = _blocking(Session.compact)
    undo_compaction = _blocking(Session.undo_compaction)
    rebuild = _blocking(Session.rebuild)
    drop_originals = _blocking(Session.drop_originals)
    export = _blocking(Session.export)
    restore = _blocking(Session.restore)

    @property
    def session_id(self) -> str:
        return self._inner.session_id

    def fork(self, new_id: str, *, before: int | None = None) -> "BlockingSession":
        self._owner._call(partial(self._inner.fork, new_id, before=before))
        return self._owner.session(new_id)

    @contextmanager
    def turn(self, input: str | Iterable[object] = (), **options: Any) -> Iterator[BlockingTurn]:
        turn = self._inner.turn(input, **options)
        with self._owner._entered(turn, take_ticket()):
            yield BlockingTurn(turn, self._owner)

    @contextmanager
    def stream(
        self, /, client: object, input: str | Iterable[object], **options: Any
    ) -> Iterator[BlockingStream]:
        make = partial(self._inner.stream, client, input, **options)
        stream = self._owner._open_portal().call(make)
        with self._owner._entered(stream, take_ticket()):
            yield BlockingStream(stream, self._owner)


class BlockingCoordinator(_Facade[Coordinator]):
    """Takes the arguments of `Coordinator`. Use `with`, or `open` and `close`."""

    def __init__(self, store: str | os.PathLike[str] | Store, **options: Any) -> None:
        self.host = Coordinator(store, **options)
        super().__init__(self.host, self)
        self._stack = ExitStack()
        self._portal: BlockingPortal | None = None
        self._process = 0

    idle = _blocking(Coordinator.idle)
    sessions = _blocking(Coordinator.sessions)
    expire = _blocking(Coordinator.expire)
    delete = _blocking(Coordinator.delete)

    def open(self) -> Self:
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.callback(portal.call, portal.stop, True)  # cancels turns that wait on a model
            stack.enter_context(portal.wrap_async_context_manager(self.host))
            self._stack, self._portal, self._process = stack.pop_all(), portal, os.getpid()
        _stacks.add(self._stack)
        return self

    def close(self) -> None:
        self._portal = None
        if self._process == os.getpid():  # after a fork, the host is still the parent's
            self._stack.close()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *raised: object) -> None:
        self.close()

    def session(self, session_id: str) -> BlockingSession:
        return BlockingSession(self.host.session(session_id), self)

    def stats(self) -> Stats:
        return self._open_portal().call(self.host.stats)

    def submit(self, call: Callable[[], Awaitable[T]]) -> Future[T]:
        """Start a coroutine function on the host's loop."""
        return self._open_portal().start_task_soon(call)

    def _call(self, call: Callable[[], Awaitable[T]]) -> T:
        ended = threading.Event()

        async def run() -> T:
            try:
                return await call()
            finally:
                ended.set()

        future = self.submit(run)
        try:
            return future.result()
        except CancelledError:
            raise HostClosed("the host closed during the call") from None
        except BaseException:
            # If the caller was interrupted, its call must not go on to take a turn for nobody.
            if future.cancel():
                ended.wait(_UNWINDING_SECONDS)
            raise

    @contextmanager
    def _entered(self, inner: Turn | Stream, ticket: Any) -> Iterator[None]:
        self._call(partial(inner._enter, ticket))
        try:
            yield
        except BaseException as error:
            with suppress(HostClosed):
                self._call(partial(inner.__aexit__, type(error), error, None))
            raise
        self._call(partial(inner.__aexit__, None, None, None))

    def _open_portal(self) -> BlockingPortal:
        if self._portal is None:
            raise HostClosed("the host is not open; use it inside `with BlockingCoordinator(...)`")
        if self._process != os.getpid():
            raise WrongLoop("this host was opened before a fork; open one in each worker instead")
        return self._portal


def on_host(
    host: Coordinator | BlockingCoordinator, call: Callable[[Engine], Awaitable[T]]
) -> Awaitable[T]:
    """For a framework's adapter: make the call on the host's own loop, whichever kind it is."""
    if isinstance(host, Coordinator):
        return call(host._open_engine())
    return asyncio.wrap_future(host.submit(lambda: call(host.host._open_engine())))


def awaitable(function: Callable[P, T]) -> Callable[P, Awaitable[T]]:
    """With `run_at_once`, this lets blocking code share logic that is written as a coroutine."""

    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return call


def run_at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that awaits only blocking functions, and so never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("the coroutine suspended")
