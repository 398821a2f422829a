"""`AgentSession.run`: we see each request after every filter, and can change and resend it."""

import re
from collections import deque
from collections.abc import Awaitable, Callable, Container, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from coordinator.clients.splicing import Encoded
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.log import refuse_if_followed, refuse_if_question_deleted
from coordinator.core.marks import changed_forms
from coordinator.core.spans import HIGHEST
from coordinator.dialects.encoding import encode_like
from coordinator.dialects.envelopes import fingerprint
from coordinator.dialects.protocol import ModelReply
from coordinator.dialects.responses.rules import PLACEHOLDER_ID, without_id
from coordinator.engine import Engine
from coordinator.errors import SessionCleared
from coordinator.items.bodies import item_of, items_of
from coordinator.items.entry import NO_ID, RESPONSES, UNSAVED, Entry, Kind, Style
from coordinator.requests import sdk
from coordinator.requests.coverage import judge
from coordinator.requests.cursor import Cursor
from coordinator.requests.known_limits import MOST_MODELS
from coordinator.requests.request import Draft, Target, WayIn
from coordinator.runtime.environment import encode
from coordinator.sending import grounds
from coordinator.sending.call import ModelCall
from coordinator.sending.resuming import SavedRun, last_originals, recognise_folded, resume
from coordinator.sending.run import ActiveRun

T = TypeVar("T")

_refusing_stream_options: deque[str] = deque(maxlen=MOST_MODELS)
"""The models, each with its account, whose servers do not know that option."""


class PlainSession(Protocol):
    session_id: str

    async def pop_item(self) -> Any: ...
    async def clear_session(self) -> None: ...


class OnEngine(Protocol):
    def __call__(self, call: Callable[[Engine], Awaitable[T]], /) -> Awaitable[T]: ...


class SdkCall(ModelCall):
    given: dict[int, Any]
    """The Runner's own item for each stored entry of the draft, by the entry's identity."""
    wants_usage = False
    """The stream would report none, unless we add `stream_options` to the user's settings."""

    @property
    def asks_for_usage(self) -> bool:
        return self.wants_usage and self.run.cursor.target.model not in _refusing_stream_options

    async def refused(self, error: BaseException) -> bool:
        if self.asks_for_usage and re.search("stream_options|include_usage", str(error)):
            _refusing_stream_options.append(self.run.cursor.target.model)
            return self._go_on_with(self.request)
        return await super().refused(error)

    def input(self) -> list[Any]:
        return [self.given.get(id(entry)) or item_of(entry) for entry in self.request.entries]

    def encoded(self) -> list[Any]:
        """With its JSON, unless the SDK's model has something to change or look for in it."""
        entries, items = self.request.entries, self.input()
        if any(e.name == PLACEHOLDER_ID or e.kind is Kind.CONFIGURATION for e in entries):
            return items
        if any("provider_data" in item for item in items):
            return items
        return Encoded(entries, items)


class ManagedCall(SdkCall):
    verdict: m.Verdict
    measure: m.Measure | None = None
    """Once the model has replied."""
    sent: spans.Spans = ()
    """The originals that its reply may quote."""

    async def keep(self, reply: ModelReply) -> None:
        run, request = self.run, self.request
        omits_ids = any(e.kind is Kind.REASONING and not e.name for e in request.entries)
        style = replace(reply.style or Style(), omit_reasoning_ids=omits_ids)
        await super().keep(replace(reply, style=style))
        self.sent = grounds.sent_originals(run.cursor.reading, run.cursor.newer, self.verdict)
        await self._refuse_if_made_from_deleted()
        self.measure = run.cursor.measure(request, self.reply)
        # The next write waits for the tools. Compaction need not, and a recall tool cannot.
        due = request.is_partial or run.cursor.policy().past_tokens(request.needed_tokens)
        if due and any(entry.opens for entry in self.reply.entries):
            await run.report(request, self.verdict)

    async def _refuse_if_made_from_deleted(self) -> None:
        """The reply may be written along with calls that have acted, and then it is too late."""
        run = self.run
        # Not by `run.ask`, which would give the bill a commit of its own.
        head = await run.engine.registry.ask(run.session_id, m.GetHead())
        if head.incarnation == run.cursor.run.incarnation:
            refuse_if_question_deleted(head, self.sent)

    def storing(self, entries: list[Entry], links: tuple[str, ...]) -> m.Answered:
        """The Runner may have held back items that the request showed, and writes them only now."""
        cursor = self.run.cursor
        held_back = (entry for entry in self.draft.entries if entry.id == NO_ID)
        seen = set(map(fingerprint, (*held_back, *self.reply.entries)))
        judged = max((i + 1 for i, e in enumerate(entries) if fingerprint(e) in seen), default=0)
        reply = replace(self.reply, entries=entries[:judged])
        message = cursor.storing(self.request, self.verdict, (), reply, entries[judged:])
        unseen = (UNSAVED + i for i, e in enumerate(message.entries) if fingerprint(e) not in seen)
        shown = spans.minus(message.verdict.shown, spans.of(unseen))
        pause = sdk.pause(cursor, links) if sdk.may_go_on(entries, judged, links) else None
        measure = self.measure or message.measure
        if message.measure.correction is None:
            measure = replace(measure, correction=None)
        verdict = replace(message.verdict, shown=shown)
        return replace(message, verdict=verdict, measure=measure, pause=pause)


class ManagedRun:
    """The session that the Runner is given, for one run.

    It has no `run_compaction`, which spares the Runner hashing every request.
    """

    def __init__(
        self,
        session: PlainSession,
        settings: Any,
        on_host: OnEngine,
        resumes: Callable[[], SavedRun] | None,
        answered: Container[str] = (),
    ) -> None:
        """`answered` has the ids of the calls whose outputs the run's input brings."""
        self.session_id, self.session_settings = session.session_id, settings
        self.on_host = on_host
        self._session = session
        self._resumes, self._answered = resumes, answered
        self.active: ActiveRun | None = None
        self._calls: list[ManagedCall] = []
        """The latest, and before it one whose reply the Runner has yet to write."""
        self._acting: list[Entry] = []
        """The latest reply's calls whose tools have started, until the Runner writes them."""

    # What the Runner calls

    async def get_items(self, limit: int | None = None) -> list[Any]:
        if self._resumes or self.active is not None:  # it is checking what it wrote
            return await self.on_host(partial(self._read_end, limit))
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        return await self.on_host(partial(self._read, limit))

    async def add_items(self, items: list[Any]) -> None:
        if items:
            await self.on_host(partial(self._write, items))

    async def pop_item(self) -> Any:
        return await self.on_host(lambda _: self._session.pop_item())

    async def clear_session(self) -> None:
        await self.on_host(lambda _: self._session.clear_session())

    async def _read(self, limit: int | None, engine: Engine) -> list[Any]:
        begin = m.Begin(limit, keep_checkpoint=False)
        run = await ActiveRun.start(engine, self.session_id, begin)
        held = (await self._adopt(run, partial(sdk.history, answered=self._answered))).cursor.held
        return await engine.runtime.compute(held, partial(items_of, held))

    async def _read_end(self, limit: int | None, engine: Engine) -> list[Any]:
        end = await last_originals(engine, self.session_id, HIGHEST if limit is None else limit)
        return await engine.runtime.compute(end, partial(items_of, end))

    async def started(self, engine: Engine, entries: Sequence[Entry] = ()) -> ActiveRun:
        """A run that has not read is a resumed one, which goes on with `entries`."""
        if self.active is not None:
            return self.active
        run = await resume(engine, self.session_id, entries, self._resumes)
        if self._resumes is not None:
            await recognise_folded(run, self._resumes)
        return await self._adopt(run, sdk.resumed_history)

    async def _adopt(self, run: ActiveRun, history: Callable[[Cursor], list[Entry]]) -> ActiveRun:
        refuse_if_followed(run.cursor.head)
        run.aim(replace(run.cursor.target, apis=RESPONSES))
        cursor = run.cursor
        run.hand_out(await run.engine.runtime.compute(cursor.held, partial(history, cursor)))
        self.active = run
        return run

    async def _write(self, items: list[Any], engine: Engine) -> None:
        entries = sdk.as_sdk_items(await encode(items, engine.limits))
        run = await self.started(engine, entries)
        cursor, unwritten = run.cursor, self._last_answered()
        entries = sdk.less_made_up(entries, cursor)
        written = {link for entry in entries for link in entry.opens}
        self._acting = [call for call in self._acting if written.isdisjoint(call.opens)]
        links = sdk.open_links(cursor, entries)
        message: m.Added | m.Answered
        if unwritten is None or all(entry.kind in sdk.INPUT for entry in entries):
            message, sent = m.Added(cursor.run, entries, sdk.pause(cursor, links)), spans.of(())
        else:
            message, sent, self._calls = unwritten.storing(entries, links), unwritten.sent, []
        try:
            await run.write(replace(message, question=grounds.of_sdk_write(cursor, entries, sent)))
        except SessionCleared:
            # The run counts as having ended before the clear, and any further request is refused.
            # But the Runner would take a resumed write for stored.
            if unwritten is None and self._resumes:
                raise

    def _last_answered(self) -> ManagedCall | None:
        return next((call for call in reversed(self._calls) if call.measure is not None), None)

    # The Runner writes a call only together with its output, so a cancelled run would lose it.
    # Writing it sooner would cost a commit, and come before guardrails and handoff filters.

    def note_tool_start(self, call_id: str | None) -> None:
        """The Runner names the call only to a function tool's or a custom tool's hooks."""
        if (last := self._last_answered()) is not None:
            self._acting = [
                entry
                for entry in last.reply.entries
                if entry in self._acting or sdk.may_be_call(entry, call_id)
            ]

    async def keep_started_calls(self) -> None:
        calls, self._acting = self._acting, []
        if (run := self.active) is not None and calls:
            # The service refuses a call that has its id but not its reasoning.
            entries = sdk.as_sdk_items(
                [c if c.name in (None, PLACEHOLDER_ID) else without_id(c) for c in calls]
            )
            pause, question = sdk.pause(run.cursor, ()), sdk.question(run.cursor)
            message = m.Added(run.cursor.run, entries, pause, question=question)
            await self.on_host(lambda _: run.write(message))

    async def store_bills(self) -> None:
        """A run that fails or pauses may end without writing its last reply."""
        if (run := self.active) is not None:
            await self.on_host(lambda _: run.store_bills())

    # What the model's adapter calls

    async def open_call(self, input: Sequence[Any], target: Target, engine: Engine) -> ManagedCall:
        run, self._acting = await self.started(engine), []
        await run.refresh()
        run.aim(target)
        held = run.cursor.held
        excused = partial(sdk.cleaned_up, held)
        verdict, shown = await engine.runtime.compute(
            held, lambda: judge(held, encode_like(input, held, engine.limits), excused)
        )
        verdict = run.cursor.trusted(verdict)
        call = await ManagedCall.open(run, Draft(WayIn.SDK, shown, verdict))
        pairs = zip(shown, input, strict=True)
        call.verdict = verdict
        call.given = {
            id(entry): item for entry, item in pairs if entry.key and entry.id == entry.key
        }
        self._calls = [*filter(None, [self._last_answered()]), call]
        head = run.cursor.head
        if spans.minus(verdict.hidden, head.marks.withheld) or changed_forms(head, verdict.forms):
            # The request may fail, or call a recall tool, before the run's next write.
            await run.report(call.request, replace(verdict, shown=()))
        return call
