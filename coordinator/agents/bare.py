"""`Runner.run(session=...)`: we see reads and writes, and of each request only its digests."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import attrs
from agents import RunContextWrapper, RunState
from agents.memory import OpenAIResponsesCompactionArgs
from msgspec.structs import replace

from coordinator.agents import exchange
from coordinator.agents.exchange import ModelExchange, digest
from coordinator.agents.saved_runs import saved_run, settling_run, unsettled_items
from coordinator.core import messages as m
from coordinator.core.log import refuse_if_followed
from coordinator.core.records import ResponseRef
from coordinator.engine import Engine
from coordinator.errors import CoordinatorError, SessionCleared
from coordinator.grammars.payloads import fingerprint
from coordinator.items.bodies import item_of, items_of
from coordinator.items.entry import NO_ID, RESPONSES, UNSAVED, Entry, Kind, Style, tokens_of
from coordinator.requests import sdk
from coordinator.requests.coverage import CANNOT_TELL, judge_digests
from coordinator.requests.cursor import Cursor, Draft, Reply, Request, Way
from coordinator.requests.deletions import refuse_to_go_on
from coordinator.requests.refusals import suspected_uploads
from coordinator.requests.sizing import Trial, suspected_ceiling
from coordinator.runtime.environment import encode
from coordinator.sending.cycle import Cycle
from coordinator.sending.resuming import last_originals, resume

Wrapper = RunContextWrapper[Any]

_PROGRESS = "_coordinator_progress"

_openers: WeakValueDictionary[str, asyncio.Task[Any]] = WeakValueDictionary()
"""The task of each session's latest run, until that run has an answer."""


@attrs.frozen
class Read:
    setup: m.Setup
    cursor: Cursor
    request: Request
    """What the Runner was handed."""


@attrs.frozen
class Progress:
    """What we know of one run. It lives on the run's context, so a session object holds nothing,
    and it is immutable, since resuming a run copies the context."""

    read: Read | None = None
    opening: bool = False
    response: ResponseRef | None = None
    leftover: ModelExchange | None = None
    """What the context showed at the read. If it was used before, that is another run's."""

    def own(self, latest: ModelExchange | None) -> ModelExchange | None:
        if self.opening and latest and self.leftover and latest.digests is self.leftover.digests:
            return ModelExchange()
        return latest


@attrs.frozen
class BareRun:
    """One call of the Runner's. Make it in the Runner's task, and await it on the host's loop."""

    session_id: str
    wrapper: Wrapper
    _task: asyncio.Task[Any] | None = attrs.Factory(asyncio.current_task)
    _settling: RunState[Any] | None = attrs.Factory(settling_run)

    async def read(self, engine: Engine, limit: int | None) -> list[Any]:
        if self._settling is not None and limit is not None:
            handed = await self._read_end(engine, self._settling, limit)
        else:
            begin = m.Begin(limit, keep_checkpoint=False)
            cycle = await Cycle.start(engine, self.session_id, begin)
            refuse_if_followed(cycle.cursor.head)
            read, leftover = await _fitted(cycle), exchange.latest_exchange(self.wrapper)
            self._keep(Progress(read, opening=True, leftover=leftover))
            handed = read.cursor.held
        return await engine.runtime.compute(handed, partial(items_of, handed))

    async def _read_end(self, engine: Engine, state: RunState[Any], count: int) -> list[Entry]:
        end = await last_originals(engine, self.session_id, count)
        unsettled = await encode(unsettled_items(state), engine.limits)
        if list(map(fingerprint, end[-len(unsettled) :])) == list(map(fingerprint, unsettled)):
            # The write has landed, so the Runner will go on to the model without another.
            read = self._progress.read or await self._resumed(engine, ())
            cycle = Cycle(engine, self.session_id, read.setup, read.cursor)
            await cycle.refresh()
            refuse_to_go_on(cycle.cursor)
        return end

    async def write(self, engine: Engine, items: Sequence[Any]) -> None:
        entries = sdk.as_sdk_items(await encode(items, engine.limits))
        progress = self._progress
        read = progress.read or await self._resumed(engine, entries)
        cycle = Cycle(engine, self.session_id, read.setup, read.cursor)
        latest = progress.own(exchange.latest_exchange(self.wrapper))
        shown = set(latest.digests) if latest else set()
        for entry, item in zip(entries, items, strict=True):
            entry.digest = _digest_as_shown(item, shown) if shown else None

        message: m.Opened | m.Added | m.Answered
        if _is_from_model(entries, shown, progress.opening):
            message = await self._answered(cycle, read.request, entries, latest, shown)
        else:
            pause = sdk.pause(cycle.cursor, sdk.open_links(cycle.cursor, entries))
            message = m.Added(cycle.cursor.run, entries, pause)
            if progress.opening:
                message = m.Opened(cycle.cursor.run, entries, pause, alone=self._opens_alone())
        # An error from here is our only way to stop the run's next request.
        is_last = isinstance(message, m.Answered) and message.final
        try:
            response = (await cycle.write(message)).response
        except SessionCleared:
            if not is_last:
                raise
            response = None  # the run counts as having ended before the clear
        self._keep(Progress(attrs.evolve(read, cursor=cycle.cursor), response=response))
        if not is_last:
            refuse_to_go_on(cycle.cursor)

    async def _resumed(self, engine: Engine, entries: Sequence[Entry]) -> Read:
        saved = None if self._settling is None else partial(saved_run, self._settling)
        cycle = await resume(engine, self.session_id, entries, saved)
        held = sdk.history(cycle.cursor)
        cursor = replace(cycle.cursor, held=held)
        return Read(cycle.setup, cursor, Request(held, cursor.run.revision, 0, 0))

    async def _answered(
        self,
        cycle: Cycle,
        handed: Request,
        entries: list[Entry],
        latest: ModelExchange | None,
        shown: set[str],
    ) -> m.Answered:
        cursor = cycle.cursor
        judged = max((i + 1 for i, entry in enumerate(entries) if entry.digest in shown), default=0)
        verdict = CANNOT_TELL
        if latest is not None and judged:
            judge = partial(_judge, cursor, entries[:judged], latest.digests, shown)
            verdict = await cycle.engine.runtime.compute(cursor.held, judge)
        links = sdk.open_links(cursor, entries)
        final = not sdk.may_go_on(entries, judged, links)
        if latest is None and final:
            exchange.warn_once()

        usage = self.wrapper.usage.request_usage_entries
        reply = Reply(
            entries[:judged] if judged else entries,
            usage[-1].total_tokens if usage and final else 0,  # a tool may have run an agent since
            style=Style(latest.omits_reasoning_ids) if latest and shown else None,
        )
        request = replace(handed, estimate=tokens_of(cursor.held) + cursor.fixed)
        cycle.answered(request, reply)
        _openers.pop(self.session_id, None)
        message = cycle.cursor.answered(request, verdict, (), reply, entries[len(reply.entries) :])
        return replace(message, final=final, pause=None if final else sdk.pause(cursor, links))

    def _opens_alone(self) -> bool:
        other = _openers.get(self.session_id)
        if self._task is not None:
            _openers[self.session_id] = self._task
        return other is None or other is self._task or other.done()

    async def note_response(self, engine: Engine, args: OpenAIResponsesCompactionArgs) -> None:
        progress = self._progress
        if progress.read is None:
            return
        response = progress.response and replace(progress.response, id=args.get("response_id", ""))
        message = m.Responded(progress.read.cursor.run, response, args.get("store") is not False)
        try:
            await engine.registry.tell(self.session_id, message, progress.read.setup)
        except CoordinatorError:
            return  # the run's items are stored, and an error here would fail it

    @property
    def _progress(self) -> Progress:
        progress: Progress = vars(self.wrapper).get(_PROGRESS, {}).get(self.session_id, Progress())
        return progress

    def _keep(self, progress: Progress) -> None:
        kept = vars(self.wrapper)
        kept[_PROGRESS] = {**kept.get(_PROGRESS, {}), self.session_id: progress}


async def _fitted(cycle: Cycle) -> Read:
    """We will see neither the request nor a refusal, so this is our one chance to make it fit."""
    cursor = cycle.cursor
    cycle.aim("", cursor.fixed, RESPONSES)
    tokens = cursor.gauge.tokens(tokens_of(cursor.held) + cursor.fixed)
    refused, may_be_to_blame = suspected_uploads(cursor.reading)
    cycle.cursor = replace(cycle.cursor, refused_uploads=refused)
    if not may_be_to_blame and (limit := suspected_ceiling(cursor.reading, tokens)):
        cycle.suspect(Trial(limit))
    request = await cycle.prepare(Draft(Way.SDK, cursor.held, has_request=False))
    cursor = cycle.cursor
    run = (cursor.newer or cursor.reading).run
    # What the Runner is handed is all that the run has, as under a read limit.
    run = replace(cursor.run, revision=run.revision, whole=run.whole and not request.is_partial)
    held = sdk.with_spare_call_ids(request.entries)
    return Read(cycle.setup, replace(cursor, run=run, held=held), request)


def _is_from_model(entries: Sequence[Entry], shown: set[str], opening: bool) -> bool:
    return any(entry.digest in shown and entry.kind not in sdk.INPUT for entry in entries) or (
        not opening and any(entry.kind in (Kind.ASSISTANT, Kind.CALL) for entry in entries)
    )


def _judge(
    cursor: Cursor, written: Sequence[Entry], digests: tuple[str, ...], shown: set[str]
) -> m.Verdict:
    ids = iter(range(UNSAVED, UNSAVED + len(written)))
    numbered = [replace(e, id=NO_ID if e.kind is Kind.COMPACTION else next(ids)) for e in written]
    held = [*cursor.held, *numbered]
    for entry in held:
        if entry.digest not in shown:
            entry.digest = _digest_as_shown(item_of(entry), shown)
    expected = tuple([entry.digest for entry in held])
    return cursor.trusted(judge_digests(held, expected, digests, partial(sdk.cleaned_up, held)))


def _digest_as_shown(item: Any, shown: set[str]) -> str | None:
    """The Runner may omit an item's id when it replays it, or its status when it stores it."""
    found = digest(item)
    if found in shown or not isinstance(item, dict):
        return found
    forms = [{key: value for key, value in item.items() if key != "id"}] if "id" in item else []
    if item.get("type") == "shell_call_output":
        forms += [{**item, "status": status} for status in ("completed", "incomplete")]
    return next((other for other in map(digest, forms) if other in shown), found)
