"""One turn of a conversation: a fixed view of the window, and the writes that extend it."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from coordinator.compaction.jobs import REBUILD
from coordinator.compactors.api import check_client, is_overflow, is_unreadable, with_body
from coordinator.core import messages as m
from coordinator.core.coverage import Reading, judge, split_compaction
from coordinator.core.events import ReasoningDropped
from coordinator.core.view import View
from coordinator.engine import Engine
from coordinator.errors import (
    CompactionError,
    CoordinatorError,
    InvalidInput,
    TurnError,
    UnreadableSummary,
)
from coordinator.items.encoding import as_items, plain
from coordinator.items.entry import Entry, items_of, tokens_of
from coordinator.items.pairing import open_calls
from coordinator.items.replay import Style
from coordinator.runtime import encode
from coordinator.turn_queue import take_ticket

if TYPE_CHECKING:
    from openai import AsyncOpenAI
    from openai.types.responses import Response


class Turn:
    """The turn's own input is stored with its first write, so a turn that fails before any
    response leaves no trace, and can simply be tried again."""

    def __init__(
        self,
        session_id: str,
        engine: Callable[[], Engine],
        input: str | Iterable[object],
        limit: int | None,
        overlap: bool,
    ) -> None:
        self._session_id = session_id
        self._engine = engine
        self._given = input
        self._limit = limit
        self._overlap = overlap
        self._ticket = take_ticket()
        self._leave: Callable[[], None] | None = None
        self._unsaved: list[Entry] = []
        self._view: View | None = None
        self._smaller: View | None = None
        """Taken up at the next look at `input`, so that `record` judges against what was seen."""

    async def __aenter__(self) -> Self:
        engine = self._engine()
        if self._leave is not None:
            raise TurnError("a turn can be entered only once")
        self._leave = partial(engine.turns.leave, self._session_id, self._ticket)
        try:
            self._unsaved = await encode(as_items(self._given), engine.limits)
            if not self._overlap:
                await engine.turns.enter(self._session_id, self._ticket)
            self._view = await self._viewed(await engine.begin(self._session_id, self._limit))
        except BaseException:
            self._leave()
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        assert self._leave is not None
        try:
            if error is None and self._unsaved:
                await self._write(m.Record(self._open().reading.run, self._unsaved))
            elif error is not None and is_unreadable(error):
                error.add_note(UnreadableSummary.REMEDY)
        finally:
            self._view = self._smaller = None
            self._leave()

    @property
    def input(self) -> list[Any]:
        """A fresh copy of the window and this turn's items, valid to send once the calls of the
        turn's last response have their outputs."""
        return items_of(self._current().sendable())

    async def add_items(self, items: Iterable[object]) -> None:
        """Store more of this turn's items, such as tool outputs. They join `input`."""
        entries = [*self._unsaved, *await encode(items, self._engine().limits)]
        await self._write(m.Record(self._open().reading.run, entries))

    async def record(self, response: object, *, sent: Iterable[object]) -> None:
        """Store a response, with the input that the model was really sent.

        Outputs in `sent` that answer this turn's calls are stored too. Nothing else that it adds
        is, and history that it leaves out is marked as withheld. Raises `SessionCleared` if the
        session was cleared since the turn began.
        """
        engine, view = self._engine(), self._open()
        reply = plain(response)
        if not isinstance(reply, dict) or not isinstance(reply.get("output"), list):
            raise InvalidInput("record takes a response; for a stream, that of its last event")
        if reply.get("status") not in (None, "completed", "incomplete"):
            raise TurnError(f"a response whose status is {reply['status']!r} cannot be recorded")
        output = await encode(reply["output"], engine.limits)
        exchange, answers = await engine.runtime.compute(
            view.reading.entries, partial(view.judge, as_items(sent), engine.limits)
        )
        if answers:  # the caller may have stored them already, through the session
            window = (await engine.registry.ask(self._session_id, m.GetWindow())).entries
            unanswered = {window[call].link for call in open_calls(window)}
            answers = [answer for answer in answers if answer.link in unanswered]
        entries, compaction = split_compaction([*self._unsaved, *answers], output)
        stored = reply.get("store") is not False
        message = m.Record(
            view.reading.run,
            entries,
            replace(exchange, estimate=exchange.estimate + tokens_of([*answers, *output])),
            judged=len(entries),
            tokens=(reply.get("usage") or {}).get("total_tokens") or 0,
            style=Style(unstored=not stored),
            response_id=reply.get("id") if stored else None,
            compaction=compaction,
        )
        await self._write(message)
        drops = Counter(
            str(drop.get("reason")) for drop in reply.get("input_transformations") or ()
        )
        for reason, count in drops.items():
            engine.listener.emit(ReasoningDropped(self._session_id, count, reason))

    async def respond(self, /, client: "AsyncOpenAI", *, model: str, **options: Any) -> "Response":
        """Send `input` and record the response. If it is too long, compact and try once more."""
        from openai import APIStatusError

        ours = ("input", "stream", "background", "previous_response_id", "conversation")
        check_client(client, options, ours)
        engine = self._engine()
        for may_retry in (True, False):
            sendable = self._current().sendable()
            sent = await engine.runtime.compute(sendable, partial(items_of, sendable))
            try:
                response: Response = await client.responses.create(
                    model=model, **with_body(options, {"input": sent})
                )
                break
            except APIStatusError as error:
                if may_retry and await self._repair(is_overflow(error), is_unreadable(error)):
                    continue
                if is_unreadable(error):
                    raise UnreadableSummary(UnreadableSummary.REMEDY, permanent=True) from error
                raise
        await self.record(response, sent=sent)
        return response

    async def _repair(self, too_long: bool, unreadable: bool) -> bool:
        """Whether there is now another window to try."""
        engine = self._engine()
        if not (too_long or (unreadable and engine.policy.auto_rebuild)):
            return False
        # The service refused our input, but it was sent whole. Unless that confirms it, the very
        # item that is too large could never be folded.
        view = self._open()
        sent_whole = judge(view.reading, (), (), ())
        confirmation = m.Record(
            view.reading.run, (), replace(sent_whole, exact=False), settled=False
        )
        await engine.registry.ask(self._session_id, confirmation)
        with suppress(CompactionError):  # the service's own refusal says more to the caller
            await engine.jobs.perform(
                self._session_id, REBUILD if unreadable else m.Order(force=True)
            )
        await self._look_again()
        return self._smaller is not None

    async def _write(self, message: m.Record) -> None:
        engine, view = self._engine(), self._open()
        self._unsaved = []
        try:
            recorded = await engine.registry.ask(self._session_id, message)
        except BaseException:
            self._view = None  # we no longer know what the session holds of this turn
            raise
        view.extend(recorded, message.style)
        outdated, self._smaller = self._smaller, None  # it lacks this write
        # A changed prefix makes newer models drop their reasoning, so a turn keeps its window
        # unless that is about to overflow.
        if (
            recorded.checkpointed
            or outdated is not None
            or (
                recorded.shape != view.reading.run.shape
                and engine.policy.past_wait(max(message.tokens, tokens_of(view.reading.entries)))
            )
        ):
            with suppress(CoordinatorError):  # the write has happened, and must not seem to fail
                await self._look_again()

    async def _look_again(self) -> None:
        run = self._open().reading.run
        reading = await self._engine().registry.ask(self._session_id, m.Begin(self._limit))
        if reading.run.life == run.life and reading.run.shape != run.shape:
            reading.run = replace(reading.run, own=self._open().waiting_on())
            self._smaller = await self._viewed(reading)

    async def _viewed(self, reading: Reading) -> View:
        view = View(reading, self._unsaved)
        await self._engine().runtime.compute(reading.entries, view.sendable)
        return view

    def _current(self) -> View:
        view = self._open()
        if self._smaller is not None:
            view = self._view = self._smaller
            self._smaller = None
        return view

    def _open(self) -> View:
        if self._view is None:
            raise TurnError("this turn is not open, or one of its writes failed")
        return self._view
