"""Which sessions have an actor: started on first use, stopped when idle or when room is needed."""

from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from coordinator.core.context import Context, Effect
from coordinator.core.messages import GetHead, Message, Setup
from coordinator.core.records import Head
from coordinator.errors import CoordinatorError, HostClosed
from coordinator.runtime.actor import Actor, Letter, Shared
from coordinator.runtime.environment import Runtime
from coordinator.runtime.group_commit import GroupCommit

T = TypeVar("T")

Spawn = Callable[[Coroutine[Any, Any, None]], object]
"""Starts a task at once, in the host's context rather than the caller's."""


class Registry:
    def __init__(
        self,
        context: Context,
        store: GroupCommit,
        runtime: Runtime,
        perform: Callable[[Effect], None],
        spawn: Spawn,
    ) -> None:
        self._new_reply = runtime.new_reply
        self._shared = Shared(context, context.setup, store, runtime, perform, self._on_answered)
        self._limits = context.limits
        self._spawn = spawn
        self._actors: dict[str, Actor] = {}
        self._unstarted: deque[Actor] = deque()
        self._idle: OrderedDict[str, int] = OrderedDict()  # with the sweep that each began in
        self._sweeps = 0
        self._drained = runtime.new_bell()
        self._closed = False
        self.bytes = 0
        self.host_id = context.new_id()

    @property
    def live(self) -> int:
        return len(self._actors) - len(self._unstarted)

    def backlog(self) -> tuple[int, int]:
        """Messages in mailboxes, and senders waiting in line."""
        actors = self._actors.values()
        return sum(len(actor.mailbox) for actor in actors), sum(actor.waiting for actor in actors)

    def is_full(self, session_id: str) -> bool:
        actor = self._actors.get(session_id)
        return actor is not None and len(actor.mailbox) >= self._limits.mailbox

    def tokens(self, session_id: str) -> int:
        """A hint: it may be out of date, and is zero for a session that sleeps."""
        actor = self._actors.get(session_id)
        return 0 if actor is None else actor.tokens

    def last_head(self, session_id: str) -> Head | None:
        """A hint too."""
        actor = self._actors.get(session_id)
        return None if actor is None else actor.head

    def ask(
        self,
        session_id: str,
        message: Message[T],
        setup: Setup | None = None,
        *,
        jump_line: bool = False,
    ) -> Awaitable[T]:
        """The message is sent at once, not when the answer is awaited."""
        letter = Letter(message, self._new_reply(), setup)
        if self._post(session_id, letter, jump_line):
            return letter.reply.wait()
        return self._wait_in_line(session_id, letter)

    def _post(self, session_id: str, letter: Letter[Any], jump_line: bool = False) -> bool:
        if self._closed:
            raise HostClosed("the host is closed")
        if (actor := self._actors.get(session_id)) is not None:
            self._idle.pop(session_id, None)
            return actor.post(letter, jump_line)
        self._enrol(session_id).post(letter)
        self._make_room()
        return True

    async def _wait_in_line(self, session_id: str, letter: Letter[T]) -> T:
        try:
            return await letter.reply.wait()
        except BaseException:
            if (actor := self._actors.get(session_id)) is not None:
                actor.withdraw(letter)
            raise

    async def tell(self, session_id: str, message: Message[Any], setup: Setup) -> None:
        """Send without waiting for the answer, unless the mailbox is full."""
        if session_id not in self._actors or self.is_full(session_id):
            await self.ask(session_id, message, setup)
        else:
            self._post(session_id, Letter(message, self._new_reply(), setup))

    def send(self, session_id: str, message: Message[Any]) -> None:
        """Send at once, even to a full mailbox, and never learn the answer."""
        self._post(session_id, Letter(message, self._new_reply()), jump_line=True)

    async def flush_all(self) -> None:
        """Wait for all that was already sent, however much follows it."""
        busy = [session_id for session_id in self._actors if session_id not in self._idle]
        letters = [Letter(GetHead(), self._new_reply()) for _ in busy]
        for session_id, letter in zip(busy, letters, strict=True):
            self._post(session_id, letter)
        for letter in letters:
            with suppress(CoordinatorError):  # the senders of the real messages get it too
                await letter.reply.wait()

    async def flush(self, session_id: str) -> None:
        """Wait for what was already sent to the session, without waking it if it sleeps."""
        if session_id in self._actors and session_id not in self._idle:
            await self.ask(session_id, GetHead())

    async def sweep(self) -> None:
        """Stop the actors that have been idle for between one and 1.25 times the limit."""
        while True:
            await anyio.sleep(self._limits.idle_seconds / 4)
            self._sweeps += 1
            while self._idle and next(iter(self._idle.values())) < self._sweeps - 4:
                self._stop(self._idle.popitem(last=False)[0])

    async def drain(self) -> None:
        while len(self._idle) < len(self._actors):
            await self._drained.wait()

    def close(self) -> None:
        self._closed = True
        self._idle.clear()
        self._unstarted.clear()
        for session_id in list(self._actors):
            for letter in self._stop(session_id):
                letter.reply.fail(HostClosed("the host closed before it could answer"))

    def _enrol(self, session_id: str) -> Actor:
        actor = self._actors[session_id] = Actor(session_id, self._shared)
        self._unstarted.append(actor)
        return actor

    def _stop(self, session_id: str) -> list[Letter[Any]]:
        actor = self._actors.pop(session_id)
        self.bytes -= actor.counted_bytes
        return actor.stop()

    def _on_answered(self, actor: Actor) -> None:
        size = actor.size
        self.bytes += size - actor.counted_bytes
        actor.counted_bytes = size
        if not actor.mailbox:
            self._idle[actor.session_id] = self._sweeps
        elif self._unstarted:
            # Every actor is busy, so this one goes to the back rather than starve the others.
            letters = self._stop(actor.session_id)
            successor = self._enrol(actor.session_id)
            for letter in letters:
                successor.post(letter)
        if self._unstarted or self.bytes > self._limits.live_bytes:
            self._make_room()
        if len(self._idle) == len(self._actors):
            self._drained.ring()

    def _make_room(self) -> None:
        limits = self._limits
        while self._idle and (
            len(self._actors) > limits.live_sessions or self.bytes > limits.live_bytes
        ):
            self._stop(self._idle.popitem(last=False)[0])
        while self._unstarted and self.live < limits.live_sessions:
            self._spawn(self._unstarted.popleft().run())
