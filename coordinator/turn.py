"""One turn of a conversation: the requests that it makes, and the writes that extend it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from msgspec.structs import replace

from coordinator.clients.accounts import model_of
from coordinator.clients.errors import is_unreadable
from coordinator.clients.overflow import may_be_busy, overflow_of
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.dialects.encoding import as_items, encode_like
from coordinator.dialects.prefixes import stamped
from coordinator.dialects.protocol import dialect_named
from coordinator.engine import Engine
from coordinator.errors import (
    CoordinatorError,
    SessionCleared,
    TurnError,
    TurnTakenOver,
    UnreadableSummary,
)
from coordinator.events import ReasoningDropped
from coordinator.items.bodies import items_of
from coordinator.items.entry import (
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
from coordinator.requests.cursor import Cursor
from coordinator.requests.deletions import refuse_deleted
from coordinator.requests.request import NO_GUESS, Draft, Guess, Request, WayIn
from coordinator.runtime.environment import encode
from coordinator.runtime.keys import hash_key
from coordinator.runtime.turn_queue import Ticket, take_ticket
from coordinator.sending import adapters, grounds
from coordinator.sending.call import ModelCall
from coordinator.sending.native import Api, ClientAdapter, read_reply
from coordinator.sending.run import ActiveRun
from coordinator.sending.turn_lease import TurnLease
from coordinator.stream import Stream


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
        key: str | None = None,
        sends: bool = False,
        model: str | None = None,
        api: Api | None = None,
    ) -> None:
        self._session_id = session_id
        self._engine = engine
        self._given = input
        self._limit = limit
        self._overlap, self._key = overlap, key
        self._model, self._apis = model, ANY_API if api is None else dialect_named(api).bit
        self._sends = sends
        """Once we send the requests ourselves, so that no filter can come after us."""
        self._is_one_call = sends
        """That call follows the turn's read at once, and its write is the turn's last."""
        self._is_whole = True
        """False if its latest reply was cut short."""
        self._entered = False
        self._stream: Stream | None = None
        """The latest that was entered. Its reply may have yet to be stored."""
        self._lease: TurnLease
        self._unsaved: list[Entry] = []
        self._question: spans.Spans = ()
        """The ids of the turn's input, once that is stored."""
        self._asked: Hashable = None
        """Stands for the turn's input, so that a retry of it can be recognised."""
        self._run: ActiveRun | None = None
        self._guess = NO_GUESS
        """For the caller's own request, if its last try was too large."""
        self._next: Request | None = None
        self._handed: Cursor | None = None
        """Where `input` last came from. `record` judges against the window and pins of that."""

    async def __aenter__(self) -> Self:
        return await self._enter(take_ticket())

    async def _enter(self, ticket: Ticket) -> Self:
        engine = self._engine()
        if self._entered:
            raise TurnError("a turn can be entered only once")
        self._entered = True
        self._lease = TurnLease(engine, self._session_id, ticket)
        try:
            self._unsaved = await encode(as_items(self._given), engine.limits)
            key = b""
            if self._key is not None:
                key = await hash_key(self._key, self._unsaved, engine.runtime)
            run = self._run = await self._lease.take(self._limit, self._overlap, key)
            if not self._unsaved:
                self._question = grounds.last_question(run.cursor.held)
            if not self._sends:  # otherwise `_respond` comes next
                run.aim(
                    run.cursor.own_target(self._model, narrowed(ANY_API, self._apis, self._unsaved))
                )
                self._asked = hash(tuple(entry.body for entry in self._unsaved))
                self._guess = Guess(engine.known_limits.postponed(self._session_id, self._asked))
                self._next = await run.prepare(self._draft())
                self._handed = run.cursor
        except BaseException:
            self._run = None
            self._lease.leave()
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if error is None:
                await self._finish()
            elif is_unreadable(error):
                error.add_note(UnreadableSummary.REMEDY)
            elif isinstance(error, Exception) and self._run and not self._sends:
                await self._learn(self._run, error)
        finally:
            if self._run is not None:
                self._run.send_bills()
            self._run = self._next = self._handed = None
            self._lease.leave()

    async def _finish(self) -> None:
        if self._unsaved:
            await self._write(m.Added(self._open().cursor.run, self._unsaved), last=True)
        elif self._run is not None and self._is_whole and not self._is_one_call:
            await self._lease.finish(self._run.cursor.run)

    async def _learn(self, run: ActiveRun, error: Exception) -> None:
        """The caller's own request may have been refused for length. Its retry will be smaller."""
        if (overflow := overflow_of(error)) is None:
            return
        call = ModelCall(run, self._draft(), self._request())
        guess = await call.guess_from(overflow, may_be_busy(error), blames_uploads=False)
        assert guess.trial is not None
        private = replace(guess.trial, stated=False)  # we do not know whose account was refused
        run.engine.known_limits.postpone(self._session_id, self._asked, private)
        if private.folds:
            with suppress(CoordinatorError):
                await run.report(replace(call.request, guess=guess), None, urgent=True)

    @property
    def input(self) -> list[Any]:
        """A fresh copy of the window and this turn's items, valid to send once the calls of the
        turn's last response have their outputs."""
        cursor = self._open().cursor
        refuse_deleted(cursor, self._draft())
        self._handed = cursor
        return items_of(self._request().entries)

    async def add_items(self, items: Iterable[object]) -> None:
        """Store more of this turn's items, such as tool outputs. They join `input`."""
        await self._after_the_stream()
        run = self._open()
        entries = [*self._unsaved, *await encode(items, self._engine().limits)]
        await self._write(m.Added(run.cursor.run, entries))
        if not self._sends:
            with suppress(CoordinatorError):  # the write has happened, and must not seem to fail
                self._next = await run.prepare(self._draft())

    async def record(self, response: object, *, sent: Iterable[object]) -> None:
        """Store a reply from any of the three APIs, with the input that the model was really sent.

        Outputs in `sent` that answer this turn's calls are stored too. Nothing else that it adds
        is, and history that it leaves out is marked as withheld. Raises `SessionCleared` if the
        session was cleared since the turn began, and `HistoryChanged` if its question, or
        anything in `sent`, was deleted.
        """
        engine, run = self._engine(), self._open()
        dialect, reply = read_reply(response)
        handed = self._handed or run.cursor
        if handed.newer is run.cursor.newer and handed.pins == run.cursor.pins:
            request = self._request()
        else:
            request = run.compile_at_once(self._draft(), handed)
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
        # The reply says which model the request was for. A limit learned under no name stays so.
        target = replace(run.cursor.target, apis=dialect.bit)
        may_rename = target.model or not (run.cursor.ceiling or request.guess.trial)
        if may_rename and isinstance(reply.model, str) and reply.model != model_of(target.model):
            target = replace(target, model=reply.model)
        run.aim(target)
        call = ModelCall(run, self._draft(), request)
        await call.keep(reply)
        self._is_whole = True
        await self._store(call, verdict, handed.newer, outputs)
        with suppress(CoordinatorError):  # the write has happened, and must not seem to fail
            await run.catch_up(self._draft())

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
        return await self._respond(
            ClientAdapter.of(client, api, model, options, self._engine().runtime)
        )

    def stream(
        self, /, client: object, *, model: str, api: Api | None = None, **options: Any
    ) -> Stream:
        """The same as `respond`, for `async with`. A reply that is stopped is kept so far."""
        adapter = ClientAdapter.of(client, api, model, options, self._engine().runtime)
        return Stream(self, adapter, is_whole_turn=False)

    async def _respond(self, adapter: ClientAdapter) -> Any:
        call = await self._open_call(adapter)
        response = await adapters.send(call, adapter)
        await self._store_reply(call, whole=True)
        return response

    async def _after_the_stream(self) -> None:
        if self._stream is not None:
            await self._stream._make_way()

    async def _open_call(self, adapter: ClientAdapter, stream: Stream | None = None) -> ModelCall:
        await self._after_the_stream()
        self._stream = None if self._is_one_call else stream
        run = self._open()
        if not self._is_one_call:
            await run.refresh()
            self._lease.refuse_if_released(run.cursor)
        self._sends = True
        run.aim(adapter.target)
        return await ModelCall.open(run, self._draft())

    async def _store_reply(self, call: ModelCall, whole: bool) -> None:
        assert call.draft.verdict is not None
        self._is_whole = whole
        await self._store(call, call.draft.verdict, call.run.cursor.newer)

    async def _store_input(self, whole: bool) -> None:
        self._is_whole = whole
        if self._unsaved:
            await self._write(m.Added(self._open().cursor.run, self._unsaved))

    async def _store(
        self,
        call: ModelCall,
        verdict: m.Verdict,
        newer: m.Reading | None,
        outputs: Sequence[Entry] = (),
    ) -> None:
        """`newer` is the window that the request came from, unless that was the turn's first."""
        request, reply, self._guess = call.request, call.reply, NO_GUESS
        preamble = call.run.cursor.preamble_for(call.draft)
        reply = replace(reply, entries=stamped(reply.entries, request.entries, preamble))
        before = [*self._unsaved, *outputs]
        message = call.run.cursor.storing(request, verdict, before, reply)
        sent = grounds.sent_originals(call.run.cursor.reading, newer, verdict)
        await self._write(replace(message, question=sent), len(message.entries) - len(before))
        for reason, count in reply.dropped_reasoning.items():
            self._engine().listener.emit(ReasoningDropped(self._session_id, count, reason))

    async def _write(self, message: m.Added, reply: int | None = None, last: bool = False) -> None:
        run, lease, input_count = self._open(), self._lease, len(self._unsaved)
        calls = grounds.calls_answered(message.entries, run.cursor.held, run.cursor.run.own)
        question = spans.union(message.question, spans.union(self._question, calls))
        turn = m.TurnWrite(lease.claim, reply, last or self._is_one_call, self._is_whole)
        self._unsaved, self._next = [], None
        try:
            lease.refuse_if_released(run.cursor)
            recorded = await run.write(replace(message, question=question, turn=turn))
        except BaseException as error:
            run.send_bills()
            self._run = None  # we no longer know what the session holds of this turn
            # A closing host's release can overtake the write.
            if isinstance(error, TurnTakenOver | SessionCleared):
                lease.refuse_if_released(run.cursor)
            raise
        lease.note(recorded.head)
        if input_count:
            self._question = spans.of(entry.id for entry in recorded.entries[:input_count])

    def _draft(self) -> Draft:
        entries = [*self._open().cursor.held, *self._unsaved]
        if not self._sends:
            return Draft(WayIn.TURN, entries, guess=self._guess)
        # A read limit may have cut an output off from its call, and then no request shows it.
        shown = entries
        if not self._open().cursor.run.whole:
            unsent = {index for index, _ in pair_calls(entries).orphans}
            shown = [entry for index, entry in enumerate(entries) if index not in unsent]
        return Draft(WayIn.TURN, entries, all_shown(shown), question=self._question)

    def _request(self) -> Request:
        run = self._open()
        self._next = self._next or run.compile_at_once(self._draft(), run.cursor)
        return self._next

    def _open(self) -> ActiveRun:
        if self._run is None:
            raise TurnError("this turn is not open, or one of its writes failed")
        return self._run
