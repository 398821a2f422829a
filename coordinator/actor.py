"""The one task that owns a session: take the mail, let `step` decide, commit, answer."""

import copy
import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import attrs
import msgspec

from coordinator.core.context import Context, Effect
from coordinator.core.messages import Message
from coordinator.core.state import State
from coordinator.core.step import step
from coordinator.errors import CoordinatorError, SessionCrashed, StoreError, StoreUnavailable
from coordinator.reply import Reply
from coordinator.runtime import Runtime
from coordinator.stores.group import GroupCommit
from coordinator.stores.protocol import Write

T = TypeVar("T")

MAX_CONFLICTS = 1_000

logger = logging.getLogger("coordinator")


class Letter(msgspec.Struct, Generic[T], eq=False):
    message: Message[T]
    reply: Reply[T]


@attrs.frozen
class Surroundings:
    """What the actors of one host share."""

    context: Context
    store: GroupCommit
    runtime: Runtime
    perform: Callable[[Effect], None]
    on_answered: Callable[["Actor"], None]


class Actor:
    """The store's answer comes back through `set` or `fail`. Those only pass on what was already
    decided, so the task need not wake for them."""

    __slots__ = (
        "_answers",
        "_around",
        "_bell",
        "_conflicts",
        "_effects",
        "_line",
        "_state",
        "_stopped",
        "_write",
        "counted_bytes",
        "mailbox",
        "session_id",
    )

    def __init__(self, session_id: str, around: Surroundings) -> None:
        self.session_id = session_id
        self.mailbox: list[Letter[Any]] = []
        self.counted_bytes = 0
        self._line: OrderedDict[Letter[Any], None] | None = None
        self._around = around
        self._state = State(session_id)
        self._bell = around.runtime.new_bell()
        self._stopped = False
        self._conflicts = 0
        # Decided, and waiting on the store:
        self._answers: Sequence[Any] = ()
        self._effects: Sequence[Effect] = ()
        self._write: Write | None = None

    @property
    def size(self) -> int:
        return self._state.size

    @property
    def tokens(self) -> int:
        return self._state.tokens

    @property
    def waiting(self) -> int:
        return len(self._line or ())

    def post(self, letter: Letter[Any], jump_line: bool = False) -> bool:
        """False if the mailbox is full, and the letter waits in line."""
        if jump_line or len(self.mailbox) < self._around.context.limits.mailbox:
            self.mailbox.append(letter)
            if not self._answers:
                self._bell.ring()
            return True
        self._line = self._line or OrderedDict()
        self._line[letter] = None
        return False

    def withdraw(self, letter: Letter[Any]) -> None:
        """A sender that is still in line may leave. What is in the mailbox will happen."""
        if self._line:
            self._line.pop(letter, None)

    def stop(self) -> list[Letter[Any]]:
        """End the task, and hand back the letters that have no answer."""
        letters = self._empty()
        self._stopped = True
        self._bell.ring()
        return letters

    async def run(self) -> None:
        while not self._stopped:
            if self._answers or not self.mailbox:
                await self._bell.wait()
                continue
            try:
                # Only these letters were sent before the load, so only for them is it fresh.
                count = len(self.mailbox)
                loaded = self._state.missing() is not None
                if loaded:
                    await self._catch_up()
                self._decide(count, loaded)
            except Exception as error:
                self.fail(error)

    async def _catch_up(self) -> None:
        state, previous = self._state, None
        while (read := state.missing()) is not None:
            page = await self._around.store.read(read)
            if (read, page.version) == previous:
                raise StoreError(f"the stored session {self.session_id!r} is damaged")
            previous = (read, page.version)
            state.absorb(read, page)

    def _decide(self, count: int, fresh: bool) -> None:
        state, around = self._state, self._around
        context = around.context
        context.now = around.runtime.now()
        context.effects = []
        answers: list[Any] = []
        for letter in self.mailbox[:count]:
            if answers and state.needs_commit:
                break
            try:
                answers.append(step(state, letter.message, context))
            except CoordinatorError as refusal:
                answers.append(refusal)
        self._answers, self._effects = answers, context.effects or ()
        if state.dirty:
            self._write = state.write(context.now, around.store.writer)
            around.store.write(self._write, self)
        elif fresh:
            self.set(True)
        else:
            around.store.check(self.session_id, state.version, self)

    def set(self, current: bool) -> None:
        """The store says whether the version that we decided on was still its own."""
        answers, effects, write = self._answers, self._effects, self._write
        self._answers, self._effects, self._write = (), (), None
        if self._stopped:
            return
        if not current:
            self._state.rewind()
            self._conflicts += 1
            if self._conflicts == MAX_CONFLICTS:
                self.fail(StoreUnavailable("other workers keep changing this session first"))
            self._bell.ring()
            return
        if write is not None:
            self._state.committed(write)
        for effect in effects:
            self._around.perform(effect)
        for letter, answer in zip(self.mailbox, answers, strict=False):
            if isinstance(answer, CoordinatorError):
                letter.reply.fail(answer)
            else:
                letter.reply.set(answer)
        del self.mailbox[: len(answers)]
        while self._line and len(self.mailbox) < self._around.context.limits.mailbox:
            self.mailbox.append(self._line.popitem(last=False)[0])
        self._conflicts = 0
        self._around.on_answered(self)
        if self.mailbox:
            self._bell.ring()

    def fail(self, error: BaseException) -> None:
        """Tell every sender, and forget the session: the next call reloads it."""
        cause = error.__cause__
        if not isinstance(error, CoordinatorError):
            name = type(error).__name__
            logger.error("the actor of session %r crashed with %s", self.session_id, name)
            cause, error = error, SessionCrashed(f"the session's actor crashed with {name}")
        for letter in self._empty():
            own_copy = copy.copy(error)
            own_copy.__cause__ = cause
            letter.reply.fail(own_copy)
        if not self._stopped:
            self._around.on_answered(self)

    def _empty(self) -> list[Letter[Any]]:
        letters = [*self.mailbox, *(self._line or ())]
        self.mailbox, self._line = [], None
        self._answers, self._effects, self._write = (), (), None
        self._state, self._conflicts = State(self.session_id), 0
        return letters
