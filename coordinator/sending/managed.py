"""`AgentSession.run`: we see each request after every filter, and can change and resend it."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import attrs
from msgspec.structs import replace

from coordinator.clients.splicing import Encoded
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.log import refuse_if_followed
from coordinator.core.marks import changed_forms
from coordinator.core.spans import HIGHEST
from coordinator.dialects.encoding import encode_like
from coordinator.engine import Engine
from coordinator.errors import SessionCleared
from coordinator.grammars.payloads import fingerprint
from coordinator.grammars.responses.replay import PLACEHOLDER_ID
from coordinator.items.bodies import item_of, items_of
from coordinator.items.entry import NO_ID, RESPONSES, UNSAVED, Entry, Kind, Style
from coordinator.requests import sdk
from coordinator.requests.coverage import judge
from coordinator.requests.cursor import Draft, Reply, Request, Way
from coordinator.runtime.environment import encode
from coordinator.sending.cycle import Cycle
from coordinator.sending.resuming import SavedRun, last_originals, resume

T = TypeVar("T")


class PlainSession(Protocol):
    session_id: str

    async def pop_item(self) -> Any: ...
    async def clear_session(self) -> None: ...


class OnHost(Protocol):
    def __call__(self, call: Callable[[Engine], Awaitable[T]], /) -> Awaitable[T]: ...


@attrs.define
class Call:
    """One request to the model, through however many tries."""

    draft: Draft
    verdict: m.Verdict
    request: Request
    given: dict[int, Any]
    """The Runner's own item for each stored entry of the draft, by the entry's identity."""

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


@attrs.frozen
class _Exchange:
    """A request that was answered, whose items the Runner has yet to write."""

    call: Call
    reply: Reply
    measure: m.Measure


class ManagedRun:
    """The session that the Runner is given, for one run.

    It has no `run_compaction`, which spares the Runner hashing every request.
    """

    def __init__(
        self,
        session: PlainSession,
        settings: Any,
        on_host: OnHost,
        resumes: Callable[[], SavedRun] | None,
    ) -> None:
        self.session_id, self.session_settings = session.session_id, settings
        self.on_host = on_host
        self._session = session
        self._resumes = resumes
        self._cycle: Cycle | None = None
        self._exchange: _Exchange | None = None

    # What the Runner calls

    async def get_items(self, limit: int | None = None) -> list[Any]:
        if self._resumes or self._cycle is not None:  # it is checking what it wrote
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
        cycle = await Cycle.start(engine, self.session_id, m.Begin(limit, keep_checkpoint=False))
        held = (await self._adopt(cycle)).cursor.held
        return await engine.runtime.compute(held, partial(items_of, held))

    async def _read_end(self, limit: int | None, engine: Engine) -> list[Any]:
        end = await last_originals(engine, self.session_id, HIGHEST if limit is None else limit)
        return await engine.runtime.compute(end, partial(items_of, end))

    async def _resume(self, engine: Engine, entries: Sequence[Entry]) -> Cycle:
        return await self._adopt(await resume(engine, self.session_id, entries, self._resumes))

    async def _adopt(self, cycle: Cycle) -> Cycle:
        cursor = cycle.cursor
        refuse_if_followed(cursor.head)
        held = await cycle.engine.runtime.compute(cursor.held, partial(sdk.history, cursor))
        cycle.cursor = replace(cursor, held=held)
        self._cycle = cycle
        return cycle

    async def _write(self, items: list[Any], engine: Engine) -> None:
        entries = sdk.as_sdk_items(await encode(items, engine.limits))
        cycle = self._cycle or await self._resume(engine, entries)
        cursor, exchange = cycle.cursor, self._exchange
        links = sdk.open_links(cursor, entries)
        message: m.Added | m.Answered
        if exchange is None or all(entry.kind in sdk.INPUT for entry in entries):
            message = m.Added(cursor.run, entries, sdk.pause(cursor, links))
        else:
            message, self._exchange = self._answered(cycle, exchange, entries, links), None
        try:
            await cycle.write(message)
        except SessionCleared:
            # The run counts as having ended before the clear, and `prepare` stops any further
            # request. But the Runner would take a resumed write for stored.
            if exchange is None and self._resumes:
                raise

    def _answered(
        self, cycle: Cycle, exchange: _Exchange, entries: list[Entry], links: tuple[str, ...]
    ) -> m.Answered:
        """The Runner may have held back items that the request showed, and writes them only now."""
        call, cursor = exchange.call, cycle.cursor
        held_back = (entry for entry in call.draft.entries if entry.id == NO_ID)
        seen = set(map(fingerprint, (*held_back, *exchange.reply.entries)))
        judged = max((i + 1 for i, e in enumerate(entries) if fingerprint(e) in seen), default=0)
        reply = replace(exchange.reply, entries=entries[:judged])
        message = cursor.answered(call.request, call.verdict, (), reply, entries[judged:])
        unseen = (UNSAVED + i for i, e in enumerate(message.entries) if fingerprint(e) not in seen)
        verdict = replace(
            message.verdict, shown=spans.minus(message.verdict.shown, spans.of(unseen))
        )
        pause = sdk.pause(cursor, links) if sdk.may_go_on(entries, judged, links) else None
        measure = (
            exchange.measure
            if verdict.saw_whole_window
            else replace(exchange.measure, correction=None)
        )
        return replace(message, verdict=verdict, measure=measure, pause=pause)

    # What the model's wrapper calls

    async def prepare(self, input: Sequence[Any], model: str, fixed: int, engine: Engine) -> Call:
        cycle = self._cycle or await self._resume(engine, ())
        await cycle.refresh()
        cycle.aim(model, fixed, RESPONSES)
        held = cycle.cursor.held
        excused = partial(sdk.cleaned_up, held)
        verdict, shown = await engine.runtime.compute(
            held, lambda: judge(held, encode_like(input, held, engine.limits), excused)
        )
        verdict = cycle.cursor.trusted(verdict)
        draft = Draft(Way.SDK, shown, verdict)
        pairs = zip(shown, input, strict=True)
        given = {id(entry): item for entry, item in pairs if entry.key and entry.id == entry.key}
        call = Call(draft, verdict, await cycle.prepare(draft), given)
        head = cycle.cursor.head
        if spans.minus(verdict.hidden, head.marks.withheld) or changed_forms(head, verdict.forms):
            # The request may fail, or call a recall tool, before the run's next write.
            await cycle.judge(call.request, replace(verdict, shown=()))
        return call

    async def refused(self, call: Call, error: Exception, engine: Engine) -> bool:
        """Whether the call now has another request to try."""
        assert self._cycle is not None
        retry = await self._cycle.refused(call.draft, call.request, error)
        call.request = retry or call.request
        return retry is not None

    async def answered(
        self,
        call: Call,
        output: Sequence[Any],
        tokens: int,
        id: str | None,
        stored: bool,
        engine: Engine,
    ) -> None:
        cycle, request = self._cycle, call.request
        assert cycle is not None
        entries = await encode(output, engine.limits)
        omits_ids = any(e.kind is Kind.REASONING and not e.name for e in request.entries)
        reply = Reply(entries, tokens, id if stored else None, Style(omits_ids, not stored))
        cycle.answered(request, reply)
        self._exchange = _Exchange(call, reply, cycle.cursor.measure(request, reply))
        # The next write waits for the tools. Compaction need not, and a recall tool cannot.
        due = request.is_partial or cycle.cursor.policy.past_tokens(request.needed_tokens)
        if due and any(entry.opens for entry in entries):
            await cycle.judge(request, call.verdict)
