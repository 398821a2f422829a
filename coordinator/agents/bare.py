"""`Runner.run(session=...)`: we see reads and writes, and of each request only its digests.

So a bare run can be stopped only when it writes. A request with no write before it can still hold
deleted text: a retry, the first of a resume with nothing to store, or one that a slow filter held
up. A run that would have ended on a tool's output raises too.

We see no refusal either. The model's limit is guessed from runs that die and from very large unseen
items, and an upload becomes a notice for good after two failed runs in a row. After three,
`RunsDying` and a warning point to `AgentSession.run`.
"""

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
from coordinator.agents.usage import usage_of
from coordinator.core import messages as m
from coordinator.core.log import refuse_if_followed
from coordinator.core.records import ResponseRef
from coordinator.core.spans import Spans
from coordinator.dialects.envelopes import fingerprint
from coordinator.dialects.protocol import ModelReply
from coordinator.engine import Engine
from coordinator.errors import CoordinatorError, SessionCleared
from coordinator.items.bodies import item_of, items_of
from coordinator.items.entry import NO_ID, RESPONSES, UNSAVED, Entry, Kind, Style, tokens_of
from coordinator.requests import sdk
from coordinator.requests.coverage import CANNOT_TELL, all_shown, judge_digests
from coordinator.requests.cursor import Cursor
from coordinator.requests.deletions import refuse_to_go_on
from coordinator.requests.request import Draft, Guess, Request, Target, WayIn
from coordinator.requests.sizing import Trial, suspected_ceiling
from coordinator.requests.too_large import suspected_uploads
from coordinator.runtime.environment import encode
from coordinator.sending import grounds
from coordinator.sending.resuming import last_originals, resume
from coordinator.sending.run import ActiveRun

Wrapper = RunContextWrapper[Any]

_PROGRESS = "_coordinator_progress"

_openers: WeakValueDictionary[str, asyncio.Task[Any]] = WeakValueDictionary()
"""The task of each session's latest run, until that run has an answer."""


@attrs.frozen
class Handout:
    setup: m.Setup
    cursor: Cursor
    request: Request
    """What the Runner was handed."""


@attrs.frozen
class Progress:
    """What we know of one run. It lives on the run's context, so a session object holds nothing,
    and it is immutable, since resuming a run copies the context."""

    read: Handout | None = None
    opening: bool = False
    response: ResponseRef | None = None
    leftover: ModelExchange | None = None
    """What the context showed at the read. If it was used before, that is another run's."""
    billed: int | None = None
    """How many of the context's replies are accounted for. None for a run that has been loaded."""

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
            run = await ActiveRun.start(engine, self.session_id, begin)
            refuse_if_followed(run.cursor.head)
            read, leftover = await _fitted(run), exchange.latest_exchange(self.wrapper)
            self._keep(
                Progress(
                    read,
                    opening=True,
                    leftover=leftover,
                    billed=len(self.wrapper.usage.request_usage_entries),
                )
            )
            handed = read.cursor.held
        return await engine.runtime.compute(handed, partial(items_of, handed))

    async def _read_end(self, engine: Engine, state: RunState[Any], count: int) -> list[Entry]:
        end = await last_originals(engine, self.session_id, count)
        unsettled = await encode(unsettled_items(state), engine.limits)
        if list(map(fingerprint, end[-len(unsettled) :])) == list(map(fingerprint, unsettled)):
            # The write has landed, so the Runner will go on to the model without another.
            read = self._progress.read or await self._resumed(engine, ())
            run = ActiveRun(engine, self.session_id, read.setup, read.cursor)
            await run.refresh()
            refuse_to_go_on(run.cursor)
        return end

    async def write(self, engine: Engine, items: Sequence[Any]) -> None:
        entries = sdk.as_sdk_items(await encode(items, engine.limits))
        progress = self._progress
        read = progress.read or await self._resumed(engine, entries)
        run = ActiveRun(engine, self.session_id, read.setup, read.cursor)
        latest = progress.own(exchange.latest_exchange(self.wrapper))
        shown = set(latest.digests) if latest else set()
        for entry, item in zip(entries, items, strict=True):
            entry.digest = _digest_as_shown(item, shown) if shown else None
        entries = sdk.less_made_up(entries, run.cursor)

        message: m.Opened | m.Added | m.Answered
        replies = self.wrapper.usage.request_usage_entries
        for counts in () if progress.billed is None else replies[progress.billed :]:
            run.bill(ModelReply(usage=usage_of(counts)))
        if _is_from_model(entries, shown, progress.opening):
            message = await self._storing(run, read.request, entries, latest, shown)
        else:
            pause = sdk.pause(run.cursor, sdk.open_links(run.cursor, entries))
            message = m.Added(run.cursor.run, entries, pause)
            if progress.opening:
                message = m.Opened(run.cursor.run, entries, pause, alone=self._opens_alone())
        # An error from here is our only way to stop the run's next request.
        is_last = isinstance(message, m.Answered) and message.final
        sent = _sent(run.cursor, message.verdict) if isinstance(message, m.Answered) else ()
        message = replace(message, question=grounds.of_sdk_write(run.cursor, entries, sent))
        try:
            response = (await run.write(message)).response
        except SessionCleared:
            if not is_last:
                raise
            response = None  # the run counts as having ended before the clear
        request = read.request
        if isinstance(message, m.Answered):  # its guess has been learned
            request = replace(request, guess=Guess())
        self._keep(
            Progress(
                Handout(read.setup, run.cursor, request), response=response, billed=len(replies)
            )
        )
        if not is_last:
            refuse_to_go_on(run.cursor)

    async def _resumed(self, engine: Engine, entries: Sequence[Entry]) -> Handout:
        saved = None if self._settling is None else partial(saved_run, self._settling)
        run = await resume(engine, self.session_id, entries, saved)
        run.aim(replace(run.cursor.target, apis=RESPONSES))
        run.hand_out(held := sdk.resumed_history(run.cursor))
        return Handout(run.setup, run.cursor, Request(held, run.cursor.run.revision, 0, 0))

    async def _storing(
        self,
        run: ActiveRun,
        handed: Request,
        entries: list[Entry],
        latest: ModelExchange | None,
        shown: set[str],
    ) -> m.Answered:
        cursor = run.cursor
        judged = max((i + 1 for i, entry in enumerate(entries) if entry.digest in shown), default=0)
        verdict = CANNOT_TELL
        if latest is not None and judged:
            judge = partial(_judge, cursor, entries[:judged], latest.digests, shown)
            verdict = await run.engine.runtime.compute(cursor.held, judge)
        links = sdk.open_links(cursor, entries)
        final = not sdk.may_go_on(entries, judged, links)
        if latest is None and final:
            exchange.warn_once()

        usage = self.wrapper.usage.request_usage_entries
        reply = ModelReply(
            entries=entries[:judged] if judged else entries,
            # A tool may have run an agent since, whose usage is then the last.
            tokens=usage[-1].total_tokens if usage and final else 0,
            style=Style(latest.omits_reasoning_ids) if latest and shown else None,
        )
        request = replace(handed, estimate=tokens_of(cursor.held) + cursor.target.fixed)
        run.learn(request, reply)
        _openers.pop(self.session_id, None)
        message = run.cursor.storing(request, verdict, (), reply, entries[len(reply.entries) :])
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


async def _fitted(run: ActiveRun) -> Handout:
    """We will see neither the request nor a refusal, so this is our one chance to make it fit."""
    cursor = run.cursor
    run.aim(Target("", RESPONSES, cursor.target.fixed))
    tokens = cursor.gauge.tokens(tokens_of(cursor.held) + cursor.target.fixed)
    uploads, may_be_to_blame = suspected_uploads(cursor.reading)
    limit = None if may_be_to_blame else suspected_ceiling(cursor.reading, tokens)
    guess = Guess(Trial(limit) if limit else None, uploads=uploads)
    request = await run.prepare(Draft(WayIn.SDK, cursor.held, has_question=False, guess=guess))
    run.hand_out(sdk.history_before_any_input(request.entries), request)
    return Handout(run.setup, run.cursor, request)


def _sent(cursor: Cursor, verdict: m.Verdict) -> Spans:
    known = all_shown(cursor.held) if verdict.unobserved else verdict
    return grounds.sent_originals(cursor.reading, cursor.newer, known)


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
