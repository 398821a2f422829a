"""One run's place in its session: what it has, what it may send, and what it then reports.

A caller's filter may stand on either side of us:

    turn.input, Runner.run       held -> prepare -> filter -> model      judged afterwards
    AgentSession.run             held -> filter -> prepare -> model      judged beforehand
    respond, follow              held -> prepare -> model                nothing to judge

The cursor is immutable, since a framework that resumes a run may copy it.
"""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Self

import msgspec
from msgspec.structs import replace

from coordinator.clients.accounts import model_of, names_an_account
from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.marks import changed_forms
from coordinator.core.records import Ceiling, Head, Lowering, Pin, Run
from coordinator.dialects.protocol import ModelReply, Preamble, dialect_for
from coordinator.items.entry import HOSTED, NO_ID, THINKS, UNSAVED, Entry, Kind, narrowed, tokens_of
from coordinator.policy import REPLY_SHARE, Policy
from coordinator.requests.levels import readable_summary
from coordinator.requests.request import NO_GUESS, Draft, Guess, Request, Target
from coordinator.requests.sizing import Gauge, gauge_of


class Cursor(msgspec.Struct, frozen=True):
    reading: m.Reading
    run: Run
    held: list[Entry]
    """What it read, then what it has written."""
    head: Head
    """The latest that it has seen."""
    target: Target
    gauge: Gauge
    newer: m.Reading | None = None
    """A later window that it has taken up."""
    summary_ids: spans.Spans = ()
    """What the session calls the run's latest server-side summary."""
    ceiling: Ceiling | None = None
    lowering: Lowering | None = None
    refused_uploads: spans.Spans = ()
    """The entries that go without their pictures and files."""
    pins: Sequence[Pin] = ()
    """As of `head`. Unlike a newer window, they are taken up at once."""
    cleared: int = 0
    """The id below which its latest answered request had stubs."""

    @classmethod
    def at(cls, reading: m.Reading) -> Self:
        head = reading.head
        target = Target(head.size.model, head.log.apis, head.size.fixed)
        return cls(
            reading,
            reading.run,
            reading.entries,
            head,
            target,
            gauge_of(reading),
            pins=reading.pins,
        )

    def own_target(self, name: str | None, apis: int) -> Target:
        """For a request that the caller sends, to an account that we do not see.

        Unless it names a model, that is taken to be the one that it last sent its own request to.
        """
        size = self.head.size
        if name is None:
            name = "" if names_an_account(size.model) else size.model
        known = (model for model in reversed(size.ceilings) if model_of(model) == name)
        return Target(next(known, name), apis, size.fixed)

    def policy(self, guess: Guess = NO_GUESS) -> Policy:
        policy, limit = self.reading.policy, guess.trial or self.ceiling
        return policy if limit is None else policy.within(limit.tokens)

    def request_tokens(self, guess: Guess = NO_GUESS) -> float:
        """The most that a request may hold, and leave its reply the room that was asked for."""
        policy = self.policy(guess)
        context = policy.context_tokens or math.inf
        reply = min(self.target.reply_tokens, context * REPLY_SHARE)
        return min(policy.request_tokens, context - reply)

    def lowering_for(self, draft: Draft) -> Lowering | None:
        """None if a filter may follow us, since we could not judge a message that we joined."""
        return None if draft.verdict is None else draft.guess.lowering or self.lowering

    def preamble_for(self, draft: Draft) -> Preamble:
        preamble, lowering = self.target.preamble, self.lowering_for(draft)
        is_lowered = lowering is not None and lowering.outcome().level != "exact"
        return replace(preamble, is_lowered=True) if is_lowered else preamble

    def encrypted_summary(self) -> int:
        """The id of the window's summary, if only its provider can read it. Otherwise zero."""
        summary = self._own_summary()
        return summary.id if summary and not readable_summary(summary) else 0

    def unreadable_summary(self, draft: Draft) -> Entry | None:
        summary, lowering = self._own_summary(), self.lowering_for(draft)
        if summary is None or summary.apis & dialect_for(self.target.apis_on_the_wire).bit:
            return summary if summary and lowering and lowering.unreadable == summary.id else None
        return None if readable_summary(summary) else summary

    def _own_summary(self) -> Entry | None:
        """The one that a provider made, as opposed to a summary in plain messages."""
        reading = self.newer or self.reading
        cut = reading.head.checkpoints.cut
        base = takewhile(lambda entry: entry.id < cut, reading.entries)
        return next((entry for entry in base if entry.kind is Kind.COMPACTION), None)

    @property
    def revision(self) -> int:
        return (self.newer or self.reading).run.revision

    @property
    def cleared_below(self) -> int:
        return max(self.cleared, self.head.size.cleared.below)

    @property
    def first_own(self) -> int:
        """The id from which items are this run's. A newer window may hold later ones of others."""
        return self.run.own[0] if self.run.own else (self.newer or self.reading).run.read

    @property
    def written_by_others(self) -> spans.Spans:
        """The ids that overlapping turns have stored among this run's own, or after them."""
        ids = (self.newer or self.reading).head.log.ids
        return spans.minus(spans.within(ids, self.first_own), self.run.own)

    @property
    def would_lose_reasoning(self) -> bool:
        """By taking up the session's summary. If that covers part of this run, the run is a long
        one, and waiting would only lose it more."""
        has_reasoned = any(e.kind is Kind.REASONING or e.traits & THINKS for e in self.own())
        return has_reasoned and self.head.checkpoints.cut <= self.first_own

    @property
    def was_cleared(self) -> bool:
        return self.run.incarnation not in (0, self.head.incarnation)

    @property
    def holds_deleted(self) -> bool:
        """A resumed run that is not on record has no revision, so that of its reading counts."""
        read_at = self.reading.head.log.revision if self.revision < 0 else self.revision
        return read_at < self.head.log.rewritten

    def taking_up(self, reading: m.Reading) -> Self:
        informed = replace(self, head=reading.head, pins=reading.pins)
        if self.run.incarnation not in (0, reading.run.incarnation):
            return informed
        ours, now = self.reading.head, reading.head
        if ours.followed is not None and (
            now.log.rewritten != ours.log.rewritten or now.checkpoints.cut > ours.log.next_id
        ):  # another call has followed another history, whose summaries are not ours
            return informed
        newer = self.newer if reading.run.revision == self.revision else reading
        return replace(informed, newer=newer)

    def after(self, recorded: m.Recorded, summary: tuple[int, Entry] | None = None) -> Self:
        written = list(recorded.entries)
        if summary is not None:  # a framework goes on sending it
            written.insert(summary[0], replace(summary[1], id=NO_ID))
        run, head = replace(recorded.run, revision=self.run.revision), recorded.head
        target = replace(self.target, apis=narrowed(head.log.apis, self.target.apis))
        held, summary_ids = [*self.held, *written], recorded.summary_ids or self.summary_ids
        return replace(
            self,
            run=run,
            head=head,
            held=held,
            target=target,
            summary_ids=summary_ids,
            pins=recorded.pins,
        )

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

    def with_twins(self, verdict: m.Verdict) -> m.Verdict:
        """An item that is stored twice is sent once, so what a filter does to it holds for both."""
        if not (verdict.hidden or verdict.forms):
            return verdict
        judged = spans.union(verdict.hidden, spans.of(form.id for form in verdict.forms))
        named = [entry for entry in (*self.reading.entries, *self.held) if entry.name and entry.id]
        bodies = {entry.body for entry in named if spans.holds(judged, entry.id)}
        twins = spans.of(entry.id for entry in named if entry.body in bodies)
        unsent = spans.minus(twins, judged)
        hidden, shown = spans.union(verdict.hidden, unsent), spans.minus(verdict.shown, unsent)
        return replace(verdict, hidden=hidden, shown=shown)

    def measure(self, request: Request, reply: ModelReply | None = None) -> m.Measure:
        fixed = self.target.fixed
        known = m.Measure(
            self.target.model,
            self.ceiling,
            fixed,
            shortened=request.shortened,
            lowering=self.lowering,
        )
        if reply is None:
            return known
        estimate = request.estimate + tokens_of(reply.entries)
        whole = self.run.whole and not request.is_partial
        counted = _counted(reply)
        correction = counted - estimate + fixed if counted and whole else None
        tokens = counted or self.gauge.tokens(estimate)
        return replace(known, tokens=tokens, correction=correction, cleared=request.cleared)

    def learning(self, request: Request, reply: ModelReply, until: float) -> Self:
        """With what a reply shows: the true size of its request, and that the guess for it held.

        A limit or a level that this proves holds `until` then.
        """
        guess, counted = request.guess, _counted(reply)
        gauge = guess.gauge or self.gauge
        if counted:
            gauge = Gauge(request.estimate + tokens_of(reply.entries), counted)
        ceiling, accepted = self.ceiling, gauge.tokens(request.estimate)
        if guess.trial is not None and guess.trial.lasts:
            ceiling = Ceiling(guess.trial.tokens, until)
        if ceiling is not None and accepted > ceiling.tokens:
            ceiling = replace(ceiling, tokens=accepted)
        uploads = spans.union(self.refused_uploads, guess.uploads)
        lowering = replace(guess.lowering, until=until) if guess.lowering else self.lowering
        return replace(
            self,
            gauge=gauge,
            ceiling=ceiling,
            lowering=lowering,
            refused_uploads=uploads,
            cleared=request.cleared.below,
        )

    def storing(
        self,
        request: Request,
        verdict: m.Verdict,
        before: Sequence[Entry],
        reply: ModelReply,
        after: Sequence[Entry] = (),
    ) -> m.Answered:
        """The message that stores the reply, between entries that the verdict covers and entries
        that the model has yet to see."""
        verdict = self.with_twins(verdict)
        entries, summary = split_summary(before, reply.entries)
        shown = spans.add(verdict.shown, UNSAVED + len(before), UNSAVED + len(entries))
        whole = self.run.whole and not request.is_partial
        measure = self.measure(request, reply)
        if not (verdict.saw_whole_window and self.lowering is None):
            measure = replace(measure, correction=None)
        # A summary that the service made of a lowered or cleared history would lack what was cut.
        is_as_stored = whole and self.lowering is None and not request.cleared.saved
        hidden_summary = self.summary_ids if verdict.hid_own_summary else ()
        verdict = replace(
            verdict,
            shown=shown,
            hidden=spans.union(verdict.hidden, hidden_summary),
            saw_whole_window=verdict.saw_whole_window and is_as_stored,
            exact=verdict.exact and is_as_stored and self.newer is None,
        )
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
            apis=self.target.apis,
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


def _counted(reply: ModelReply) -> int:
    """Usage is a sum over every pass that the service made, so after a hosted tool or a
    compaction it says nothing of the size of one request."""
    several = any(
        e.kind in (Kind.OTHER, Kind.COMPACTION) or e.traits & HOSTED for e in reply.entries
    )
    return 0 if several or reply.hosted else reply.tokens
