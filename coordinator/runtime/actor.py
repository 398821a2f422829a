"""The one task that owns a session: take the mail, let `step` decide, commit, answer."""

import copy
import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import attrs
import msgspec

from coordinator.core.context import Context, Effect
from coordinator.core.messages import Clear, Delete, Message, Setup
from coordinator.core.records import Head
from coordinator.core.state import Missing
from coordinator.core.step import step
from coordinator.errors import CoordinatorError, SessionCrashed, SessionDamaged, StoreUnavailable
from coordinator.runtime.environment import Runtime
from coordinator.runtime.group_commit import GroupCommit
from coordinator.runtime.replica import Replica
from coordinator.runtime.reply import Reply
from coordinator.stores.protocol import Write

T = TypeVar("T")

MAX_CONFLICTS = 1_000

logger = logging.getLogger("coordinator")


class Letter(msgspec.Struct, Generic[T], eq=False):
    message: Message[T]
    reply: Reply[T]
    setup: Setup | None = None
    """The session's, if the sender has looked it up."""


@attrs.frozen
class Shared:
    """What the actors of one host have in common."""

    context: Context
    default_setup: Setup
    store: GroupCommit
    runtime: Runtime
    perform: Callable[[Effect], None]
    on_answered: Callable[["Actor"], None]


class Decided(msgspec.Struct):
    """What waits on the store, and takes its answer."""

    actor: "Actor"
    answers: list[Any]
    effects: Sequence[Effect]
    write: Write | None = None

    def set(self, current: bool) -> None:
        self.actor.on_stored(current)

    def fail(self, error: BaseException) -> None:
        self.actor.on_error(error)


class Actor:
    """The store's answer comes back through `on_stored` or `on_error`. Those only pass on what was
    already decided, so the task need not wake for them."""

    __slots__ = (
        "_bell",
        "_conflicts",
        "_decided",
        "_line",
        "_replica",
        "_shared",
        "_stopped",
        "counted_bytes",
        "mailbox",
        "session_id",
    )

    def __init__(self, session_id: str, shared: Shared) -> None:
        self.session_id = session_id
        self.mailbox: list[Letter[Any]] = []
        self.counted_bytes = 0
        self._line: OrderedDict[Letter[Any], None] | None = None
        self._shared = shared
        self._replica = Replica(session_id)
        self._bell = shared.runtime.new_bell()
        self._stopped = False
        self._conflicts = 0
        self._decided: Decided | None = None

    @property
    def size(self) -> int:
        return self._replica.size

    @property
    def tokens(self) -> int:
        return self._replica.state.tokens

    @property
    def head(self) -> Head:
        return self._replica.saved

    @property
    def waiting(self) -> int:
        return len(self._line or ())

    def post(self, letter: Letter[Any], jump_line: bool = False) -> bool:
        """False if the mailbox is full, and the letter waits in line."""
        if jump_line or len(self.mailbox) < self._shared.context.limits.mailbox:
            self.mailbox.append(letter)
            if self._decided is None:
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
            if self._decided is not None or not self.mailbox:
                await self._bell.wait()
                continue
            # Only these letters were sent before the load, so only for them is it fresh.
            count, fresh = len(self.mailbox), False
            replica, window = self._replica, self.mailbox[0].message.needs_window
            try:
                while (read := replica.next_read(window)) is not None:
                    replica.absorb(read, await self._shared.store.read(read))
                    fresh = True
                if not self._stopped:
                    self._decide(self.mailbox[:count], fresh)
            except SessionDamaged as error:  # a clear behind this letter can still succeed
                self._replica = Replica(self.session_id)
                self._answer([error])
            except Exception as error:
                self.on_error(error)

    def _decide(self, letters: list[Letter[Any]], fresh: bool) -> None:
        replica, shared = self._replica, self._shared
        state, context, incarnation = replica.state, shared.context, replica.saved.incarnation
        context.now, context.last_write, context.effects = shared.runtime.now(), replica.touched, []
        answers: list[Any] = []
        for letter in letters:
            message = letter.message
            ended = incarnation and state.head.incarnation != incarnation
            if ended or (message.needs_window and not state.loaded):
                break
            context.setup = letter.setup or shared.default_setup
            try:
                if replica.damaged and not isinstance(message, Clear | Delete):
                    raise SessionDamaged(self.session_id)
                answers.append(step(state, message, context))
            except CoordinatorError as refusal:
                answers.append(refusal)
            except Missing as missing:
                if not answers:
                    replica.wanted = missing.keys
                    return
                break

        decided = self._decided = Decided(self, answers, context.effects or ())
        if replica.changed:
            self._write(decided, context.now)
        elif fresh:
            self.on_stored(True)
        else:
            shared.store.check(self.session_id, replica.version, decided)

    def _write(self, decided: Decided, now: float) -> None:
        store = self._shared.store
        decided.write = self._replica.next_write(now, store.writer)
        store.write(decided.write, decided)

    def on_stored(self, current: bool) -> None:
        """The store says whether the version that we decided on was still its own."""
        decided, replica = self._decided, self._replica
        if decided is None:
            return
        if not current:
            self._decided = None
            replica.rewind()
            self._conflicts += 1
            if self._conflicts == MAX_CONFLICTS:
                self.on_error(StoreUnavailable("other workers keep changing this session first"))
            self._bell.ring()
            return
        if decided.write is not None:
            replica.committed(decided.write)
            if replica.has_more:
                self._write(decided, decided.write.touched)
                return
        self._decided = None
        replica.settle()
        for effect in decided.effects:
            self._shared.perform(effect)
        self._answer(decided.answers)

    def _answer(self, answers: Sequence[Any]) -> None:
        if self._stopped:
            return
        for letter, answer in zip(self.mailbox, answers, strict=False):
            if isinstance(answer, CoordinatorError):
                letter.reply.fail(answer)
            else:
                letter.reply.set(answer)
        del self.mailbox[: len(answers)]
        while self._line and len(self.mailbox) < self._shared.context.limits.mailbox:
            self.mailbox.append(self._line.popitem(last=False)[0])
        self._conflicts = 0
        self._shared.on_answered(self)
        if self.mailbox:
            self._bell.ring()

    def on_error(self, error: BaseException) -> None:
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
            self._shared.on_answered(self)

    def _empty(self) -> list[Letter[Any]]:
        letters = [*self.mailbox, *(self._line or ())]
        self.mailbox, self._line, self._decided = [], None, None
        self._replica, self._conflicts = Replica(self.session_id), 0
        return letters
