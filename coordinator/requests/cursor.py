"""One run's place in its session: what it has, what it may send, and what it then reports.

A caller's filter may stand on either side of us:

    turn.input, Runner.run       had -> prepare -> filter -> model      judged afterwards
    AgentSession.run             had -> filter -> prepare -> model      judged beforehand
    respond, follow              had -> prepare -> model                nothing to judge

The cursor is immutable, since a framework that resumes a run may copy it.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Self

import msgspec
from msgspec.structs import replace

from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.marks import changed_forms
from coordinator.core.records import Ceiling, Head, Run
from coordinator.items.entry import (
    HOSTED,
    NO_ID,
    RESPONSES,
    UNSAVED,
    Entry,
    Kind,
    Style,
    tokens_of,
)
from coordinator.items.pairing import open_calls
from coordinator.policy import Policy
from coordinator.requests.reuse import replay_reusing
from coordinator.requests.shortening import Shortened
from coordinator.requests.sizing import Gauge, Trial, gauge_of
from coordinator.requests.swapping import swapped
from coordinator.requests.windows import replay


class Way(Enum):
    TURN = auto()
    SDK = auto()
    FOLLOW = auto()


class Draft(msgspec.Struct, frozen=True, gc=False):
    """What a request is made from: what the run has, or what its filter made of that."""

    way: Way
    entries: Sequence[Entry]
    verdict: m.Verdict | None = None
    """If no filter is still to come."""
    has_request: bool = True
    """False if it is only the history, to which the caller will add the user's message."""


class Request(msgspec.Struct, frozen=True, gc=False):
    entries: list[Entry]
    """Valid to send."""
    revision: int
    """Of the window that it was made from."""
    estimate: int
    """With the instructions and tools."""
    needed_tokens: int
    """The tokens that it had when only compaction could have made it smaller."""
    previewed: int = 0
    omitted: int = 0
    unshortened: int = 0
    forced: bool = False
    """It was shortened in order to fit."""

    @property
    def is_partial(self) -> bool:
        return bool(self.previewed or self.omitted)


class Reply(msgspec.Struct, frozen=True, gc=False):
    """A model's response, on any API."""

    entries: Sequence[Entry]
    """A server-side compaction is among them, after all that it stands for."""
    tokens: int = 0
    """Of the request and the response together."""
    id: str | None = None
    """If the service has stored it."""
    style: Style | None = None


class Cursor(msgspec.Struct, frozen=True, gc=False):
    reading: m.Reading
    run: Run
    held: list[Entry]
    """What it read, then what it has written."""
    head: Head
    """The latest that it has seen."""
    apis: int
    gauge: Gauge
    newer: m.Reading | None = None
    """A later window that it has taken up."""
    summary_ids: spans.Spans = ()
    """What the session calls the run's latest server-side summary."""
    model: str = ""
    """With its account: see `accounts.model_key`."""
    ceiling: Ceiling | None = None
    trial: Trial | None = None
    refused_uploads: spans.Spans = ()
    """The entries that go without their pictures and files."""
    fixed: int = 0
    """Our estimate for the instructions and tools."""

    @classmethod
    def at(cls, reading: m.Reading) -> Self:
        head = reading.head
        return cls(
            reading, reading.run, reading.entries, head, head.log.apis, gauge_of(reading),
            model=head.size.model, fixed=head.size.fixed,
        )  # fmt: skip

    @property
    def policy(self) -> Policy:
        policy, limit = self.reading.policy, self.trial or self.ceiling
        return policy if limit is None else policy.within(limit.tokens)

    @property
    def revision(self) -> int:
        return (self.newer or self.reading).run.revision

    @property
    def was_cleared(self) -> bool:
        return self.run.incarnation not in (0, self.head.incarnation)

    @property
    def holds_deleted(self) -> bool:
        """A resumed run that is not on record has no revision, so that of its reading counts."""
        read_at = self.reading.head.log.revision if self.revision < 0 else self.revision
        return read_at < self.head.log.rewritten

    def taking_up(self, reading: m.Reading) -> Self:
        if self.run.incarnation not in (0, reading.run.incarnation):
            return replace(self, head=reading.head)
        newer = self.newer if reading.run.revision == self.revision else reading
        return replace(self, head=reading.head, newer=newer)

    def after(self, recorded: m.Recorded, summary: tuple[int, Entry] | None = None) -> Self:
        written = list(recorded.entries)
        if summary is not None:  # a framework goes on sending it
            written.insert(summary[0], replace(summary[1], id=NO_ID))
        run, head = replace(recorded.run, revision=self.run.revision), recorded.head
        apis = self.apis & head.log.apis or self.apis
        held, summary_ids = [*self.held, *written], recorded.summary_ids or self.summary_ids
        return replace(self, run=run, head=head, held=held, apis=apis, summary_ids=summary_ids)

    def valid(self, draft: Draft) -> list[Entry]:
        """The draft as it can be sent, whatever its size."""
        before_limit, entries = self.reading.before_limit, draft.entries
        if self.newer is not None:
            entries = swapped(entries, self.held, self.reading, self.newer)
        if not before_limit and self.apis & RESPONSES:
            memo = (self.newer or self.reading).memo
            key = (draft.way, draft.way is Way.SDK and draft.verdict is None, self.head.runs.style)
            keep_open = self._keep_open(draft)
            return replay_reusing(memo, key, entries, partial(self._replay, draft), keep_open)
        if not before_limit:
            return self._replay(draft, entries)
        # Replay must see what the limit cut off, to know which items have lost their reasoning.
        at = next(
            (i for i, entry in enumerate(entries) if entry.id > before_limit[-1].id), len(entries)
        )
        return self._replay(
            draft, [*entries[:at], *before_limit, *entries[at:]], range(at, at + len(before_limit))
        )

    def prepare(self, draft: Draft) -> Request:
        """A request that fits."""
        policy, valid = self.policy, self.valid(draft)
        estimate = tokens_of(valid) + self.fixed
        tokens = self.gauge.tokens(estimate)
        too_large = policy.shorten and tokens > policy.request_tokens
        if not (too_large or policy.preview_tokens or self.refused_uploads):
            return Request(valid, self.revision, estimate, tokens)

        # A newer window may end on another message, which must not be kept whole as the question.
        same_question = _last_asked(valid) == _last_asked(draft.entries)
        shorter = Shortened(valid, draft.has_request and same_question)
        lost_media = shorter.drop_media(self.refused_uploads)
        if policy.preview_tokens:
            shorter.preview_outputs(policy.preview_tokens)
        wanted = needed_tokens = shorter.tokens
        if too_large:
            room = max(self.gauge.estimate_for(policy.request_tokens) - self.fixed, 0)
            shorter.fit_latest(room)
            needed_tokens = shorter.tokens
            shorter.fit(room)
        valid = self._replay(draft, shorter.entries())
        return Request(
            valid,
            self.revision,
            estimate=tokens_of(valid) + self.fixed,
            needed_tokens=self.gauge.tokens(needed_tokens + self.fixed),
            previewed=shorter.previewed,
            omitted=len(shorter.omitted),
            unshortened=estimate,
            forced=lost_media or shorter.tokens < wanted,
        )

    def _replay(
        self, draft: Draft, entries: Sequence[Entry], without: Sequence[int] = ()
    ) -> list[Entry]:
        return replay(
            entries,
            self.apis,
            self.head.runs.style,
            without=without,
            keep_open=self._keep_open(draft),
            for_sdk=draft.way is Way.SDK,
        )

    def _keep_open(self, draft: Draft) -> Callable[[Entry], bool]:
        """Whether an unanswered call is one whose output the caller may still add."""
        waiting: set[int] | None = None

        def keep_open(call: Entry) -> bool:
            nonlocal waiting
            if waiting is None:
                theirs = {Way.TURN: self.own(), Way.SDK: draft.entries, Way.FOLLOW: ()}[draft.way]
                waiting = {theirs[index].id for index in open_calls(theirs)}
            return call.id in waiting

        return keep_open

    def own(self) -> list[Entry]:
        if not self.run.own:
            return []
        first, start = self.run.own[0], len(self.held)
        while start and not 0 < self.held[start - 1].id < first:
            start -= 1
        return [entry for entry in self.held[start:] if spans.holds(self.run.own, entry.id)]

    def trusted(self, verdict: m.Verdict) -> m.Verdict:
        """A resumed run whose read is not on record may never have had what it did not show."""
        if self.reading.head.log.revision > max(self.reading.run.revision, 0):
            # It may hold folded or deleted items, which must not be taken for others' forms.
            doubtful = spans.of(entry.id for entry in changed_forms(self.head, verdict.forms))
            forms = [entry for entry in verdict.forms if not spans.holds(doubtful, entry.id)]
            verdict = replace(verdict, hidden=spans.union(verdict.hidden, doubtful), forms=forms)
        if self.reading.on_record or verdict.saw_whole_window:
            return verdict
        own = spans.add(self.run.own, UNSAVED, spans.HIGHEST)
        hidden = spans.common(verdict.hidden, own)
        unobserved = hidden != verdict.hidden and not (hidden or verdict.forms)
        return replace(verdict, hidden=hidden, unobserved=unobserved)

    def measure(self, request: Request, reply: Reply | None = None) -> m.Measure:
        if reply is None:
            return m.Measure(self.model, self.ceiling, self.fixed, shortened=request.forced)
        estimate = request.estimate + tokens_of(reply.entries)
        whole = self.run.whole and not request.is_partial
        counted = _counted(reply)
        correction = counted - estimate + self.fixed if counted and whole else None
        tokens = counted or self.gauge.tokens(estimate)
        return m.Measure(self.model, self.ceiling, self.fixed, tokens, correction, request.forced)

    def calibrated(self, request: Request, reply: Reply, until: float) -> Self:
        """With what an answer shows: the true size of a request, and that the model takes it.

        A limit that this proves holds `until` then.
        """
        counted, produced = _counted(reply), tokens_of(reply.entries)
        gauge = Gauge(request.estimate + produced, counted) if counted else self.gauge
        ceiling, accepted = self.ceiling, gauge.tokens(request.estimate)
        if self.trial is not None and self.trial.lasts:
            ceiling = Ceiling(self.trial.tokens, until)
        if ceiling is not None and accepted > ceiling.tokens:
            ceiling = replace(ceiling, tokens=accepted)
        return replace(self, gauge=gauge, ceiling=ceiling, trial=None)

    def answered(
        self,
        request: Request,
        verdict: m.Verdict,
        before: Sequence[Entry],
        reply: Reply,
        after: Sequence[Entry] = (),
    ) -> m.Answered:
        """The message that stores the reply, between entries that the verdict covers and entries
        that the model has yet to see."""
        entries, summary = split_summary(before, reply.entries)
        shown = spans.add(verdict.shown, UNSAVED + len(before), UNSAVED + len(entries))
        whole = self.run.whole and not request.is_partial
        hidden_summary = self.summary_ids if verdict.hid_own_summary else ()
        verdict = replace(
            verdict,
            shown=shown,
            hidden=spans.union(verdict.hidden, hidden_summary),
            saw_whole_window=verdict.saw_whole_window and whole,
            exact=verdict.exact and whole and self.newer is None,
        )
        measure = self.measure(request, reply)
        if not verdict.saw_whole_window:
            measure = replace(measure, correction=None)
        # A run that was resumed after a change may hold deleted items, which we no longer know.
        reading = self.reading
        foreign = reading.is_stale and (
            self.head.log.rewritten > max(reading.run.revision, 0)
            or any(entry.id == NO_ID for entry in request.entries)
        )
        run = replace(self.run, revision=-1 if foreign else request.revision)
        entries += after
        return m.Answered(
            run,
            entries,
            verdict=verdict,
            measure=measure,
            apis=self.apis,
            style=reply.style,
            response_id=reply.id,
            summary=summary,
        )


def split_summary(
    before: Sequence[Entry], output: Sequence[Entry]
) -> tuple[list[Entry], tuple[int, Entry] | None]:
    """The entries to store, and apart from them the output's last server-side compaction."""
    stored, summary = list(before), None
    for entry in output:
        if entry.kind is not Kind.COMPACTION:
            stored.append(entry)
        elif b'content":"' in entry.body:  # a failed one has no content
            summary = (len(stored), entry)
    return stored, summary


def _last_asked(entries: Sequence[Entry]) -> int | None:
    return next((e.id for e in reversed(entries) if e.kind is Kind.USER and e.id >= 0), None)


def _counted(reply: Reply) -> int:
    """Usage is a sum over every pass that the service made, so after a hosted tool or a
    compaction it says nothing of the size of one request."""
    several = any(
        e.kind in (Kind.OTHER, Kind.COMPACTION) or e.traits & HOSTED for e in reply.entries
    )
    return 0 if several else reply.tokens
