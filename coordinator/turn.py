"""One turn of a conversation: the requests that it makes, and the writes that extend it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, Self

from msgspec.structs import replace

from coordinator.apis.replies import Answer, read_reply, wants_more_room
from coordinator.apis.sending import Api, Target
from coordinator.compactors.api import is_unreadable
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.log import refuse_if_followed, refuse_if_question_deleted
from coordinator.dialects.encoding import as_items, encode_like
from coordinator.engine import Engine
from coordinator.errors import ContextOverflow, CoordinatorError, TurnError, UnreadableSummary
from coordinator.events import ReasoningDropped
from coordinator.grammars.anthropic import prefix_of
from coordinator.items.bodies import items_of
from coordinator.items.entry import (
    ANTHROPIC,
    ANY_API,
    NO_ID,
    UNSAVED,
    Entry,
    Kind,
    narrowed,
    tokens_of,
)
from coordinator.items.pairing import pair_calls
from coordinator.requests.coverage import all_shown, judge
from coordinator.requests.cursor import Draft, Reply, Request, Way
from coordinator.requests.deletions import refuse_deleted
from coordinator.runtime.environment import encode
from coordinator.runtime.turn_queue import Ticket, take_ticket
from coordinator.sending.cycle import Cycle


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
        target: Target | None = None,
    ) -> None:
        self._session_id = session_id
        self._engine = engine
        self._given = input
        self._limit = limit
        self._overlap = overlap
        self._target = target
        """Once we send the requests ourselves, so that no filter can come after us."""
        self._leave: Callable[[], None] | None = None
        self._unsaved: list[Entry] = []
        self._question: spans.Spans = ()
        """The ids of the turn's input, once that is stored."""
        self._asked: Hashable = None
        """Stands for the turn's input, so that a retry of it can be recognised."""
        self._cycle: Cycle | None = None
        self._next: Request | None = None
        self._handed: m.Reading | None = None
        """The newer window that `input` last came from, which is what `record` judges against."""

    async def __aenter__(self) -> Self:
        return await self._enter(take_ticket())

    async def _enter(self, ticket: Ticket) -> Self:
        engine = self._engine()
        if self._leave is not None:
            raise TurnError("a turn can be entered only once")
        self._leave = partial(engine.turns.leave, self._session_id, ticket)
        try:
            self._unsaved = await encode(as_items(self._given), engine.limits)
            if not self._overlap:
                await engine.turns.enter(self._session_id, ticket)
            cycle = self._cycle = await Cycle.start(engine, self._session_id, m.Begin(self._limit))
            refuse_if_followed(cycle.cursor.head)
            if self._target is None:  # otherwise `_respond` comes next
                self._aim()
                self._asked = hash(tuple(entry.body for entry in self._unsaved))
                cycle.suspect(engine.known_limits.postponed(self._session_id, self._asked))
                self._next = await cycle.prepare(self._draft())
                self._handed = cycle.cursor.newer
        except BaseException:
            self._cycle = None
            self._leave()
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        assert self._leave is not None
        try:
            if error is None and self._unsaved:
                await self._write(m.Added(self._open().cursor.run, self._unsaved))
            elif is_unreadable(error) and error is not None:
                error.add_note(UnreadableSummary.REMEDY)
            elif isinstance(error, Exception) and self._cycle and not self._target:
                await self._learn(self._cycle, error)
        finally:
            self._cycle = self._next = self._handed = None
            self._leave()

    async def _learn(self, cycle: Cycle, error: Exception) -> None:
        """The caller's own request may have been refused for length. Its retry will be smaller."""
        request = self._request()
        if (refusal := cycle.refusal(request, error)) is None:
            return
        trial = await cycle.try_limit(refusal, error)
        private = replace(trial, stated=False)  # we do not know whose account was refused
        cycle.engine.known_limits.postpone(self._session_id, self._asked, private)
        if trial.folds:
            with suppress(CoordinatorError):
                await cycle.judge(request, None, urgent=True)

    @property
    def input(self) -> list[Any]:
        """A fresh copy of the window and this turn's items, valid to send once the calls of the
        turn's last response have their outputs."""
        cursor = self._open().cursor
        refuse_deleted(cursor, self._draft())
        self._handed = cursor.newer
        return items_of(self._request().entries)

    async def add_items(self, items: Iterable[object]) -> None:
        """Store more of this turn's items, such as tool outputs. They join `input`."""
        cycle = self._open()
        entries = [*self._unsaved, *await encode(items, self._engine().limits)]
        await self._write(m.Added(cycle.cursor.run, entries))
        if self._target is None:
            with suppress(CoordinatorError):  # the write has happened, and must not seem to fail
                self._next = await cycle.prepare(self._draft())

    async def record(self, response: object, *, sent: Iterable[object]) -> None:
        """Store a reply from any of the three APIs, with the input that the model was really sent.

        Outputs in `sent` that answer this turn's calls are stored too. Nothing else that it adds
        is, and history that it leaves out is marked as withheld. Raises `SessionCleared` if the
        session was cleared since the turn began, and `HistoryChanged` if its question was deleted.
        """
        engine, cycle, answer = self._engine(), self._open(), read_reply(response)
        if self._handed is cycle.cursor.newer:
            request = self._request()
        else:
            request = replace(cycle.cursor, newer=self._handed).prepare(self._draft())
        held = request.entries
        verdict, shown = await engine.runtime.compute(
            held,
            lambda: judge(held, encode_like(as_items(sent), held, engine.limits), lambda _: ()),
        )
        if outputs := await self._outputs_among(shown, held):
            first = UNSAVED + len(self._unsaved)
            verdict = replace(verdict, shown=spans.add(verdict.shown, first, first + len(outputs)))
            estimate = request.estimate + tokens_of(outputs)
            request = replace(request, entries=[*held, *outputs], estimate=estimate)
        if cycle.cursor.model or not (cycle.cursor.ceiling or cycle.cursor.trial):
            cycle.name_model(answer.model)
        await self._store(request, verdict, outputs, answer)
        with suppress(CoordinatorError):  # the write has happened, and must not seem to fail
            await cycle.catch_up(self._draft())

    async def _outputs_among(self, sent: Sequence[Entry], held: Sequence[Entry]) -> list[Entry]:
        """Those that answer the turn's calls, unless the caller has stored them by another way."""
        outputs = [entry for entry in sent if entry.id == NO_ID and entry.kind is Kind.OUTPUT]
        if not outputs:
            return []
        window = (await self._open().ask(m.GetWindow())).entries
        ours, stored = ({link for _, link in pair_calls(e).unanswered} for e in (held, window))
        waiting = ours & stored
        return [output for output in outputs if waiting.intersection(output.closes)]

    async def respond(
        self, /, client: object, *, model: str, api: Api | None = None, **options: Any
    ) -> Any:
        """Send `input` and record the reply. If it is too long, make it fit and try again."""
        target, cycle = Target.of(client, api, model, options), self._open()
        await cycle.refresh()
        if not cycle.cursor.was_cleared:  # `prepare` reports that
            refuse_if_question_deleted(cycle.cursor.head, self._question)
        cycle.suspect(None)  # it was for a request of the caller's own, to a model of its choice
        return await self._respond(target)

    async def _respond(self, target: Target) -> Any:
        cycle, compute = self._open(), self._engine().runtime.compute
        self._target = target
        self._aim()
        draft = self._draft()
        request = await cycle.prepare(draft)
        while True:
            send = await compute(request.entries, partial(target.request, request.entries))
            try:
                response = await send()
            except Exception as error:
                if retry := await cycle.refused(draft, request, error):
                    request = retry
                    continue
                if is_unreadable(error):
                    raise UnreadableSummary(UnreadableSummary.REMEDY, permanent=True) from error
                raise
            if not wants_more_room(response):
                break
            if not (retry := await cycle.refused(draft, request, ContextOverflow("cut short"))):
                break
            request = retry
        assert draft.verdict is not None
        await self._store(request, draft.verdict, (), read_reply(response))
        return response

    async def _store(
        self, request: Request, verdict: m.Verdict, outputs: Sequence[Entry], answer: Answer
    ) -> None:
        engine, cycle = self._engine(), self._open()
        entries = await encode(answer.items, engine.limits)
        if answer.apis == ANTHROPIC:
            entries = [replace(entry, prefix=prefix_of(request.entries)) for entry in entries]
        reply = Reply(entries, answer.tokens, answer.id, answer.style)
        cycle.aim(cycle.cursor.model, cycle.cursor.fixed, answer.apis)
        cycle.answered(request, reply)
        await self._write(
            cycle.cursor.answered(request, verdict, [*self._unsaved, *outputs], reply)
        )
        for reason, count in answer.dropped_reasoning.items():
            engine.listener.emit(ReasoningDropped(self._session_id, count, reason))

    async def _write(self, message: m.Added | m.Answered) -> None:
        cycle, input_count = self._open(), len(self._unsaved)
        self._unsaved, self._next = [], None
        try:
            recorded = await cycle.write(replace(message, question=self._question))
        except BaseException:
            self._cycle = None  # we no longer know what the session holds of this turn
            raise
        if input_count:
            self._question = spans.of(entry.id for entry in recorded.entries[:input_count])

    def _aim(self) -> None:
        cycle, target = self._open(), self._target
        apis = narrowed(target.apis if target else ANY_API, ANY_API, self._unsaved)
        if target is None:
            cycle.aim(cycle.cursor.model, cycle.cursor.fixed, apis)
        else:
            cycle.aim(target.model_key, target.fixed, apis)

    def _draft(self) -> Draft:
        entries = [*self._open().cursor.held, *self._unsaved]
        if self._target is None:
            return Draft(Way.TURN, entries)
        # A read limit may have cut an output off from its call, and then no request shows it.
        whole = self._open().cursor.run.whole
        unsent = () if whole else {index for index, _ in pair_calls(entries).orphans}
        shown = [entry for index, entry in enumerate(entries) if index not in unsent]
        return Draft(Way.TURN, entries, all_shown(shown))

    def _request(self) -> Request:
        self._next = self._next or self._open().cursor.prepare(self._draft())
        return self._next

    def _open(self) -> Cycle:
        if self._cycle is None:
            raise TurnError("this turn is not open, or one of its writes failed")
        return self._cycle
