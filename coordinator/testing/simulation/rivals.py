"""Judge the native turns of one session against each other, and against its deletions.

It goes by what callers saw and what the rows held, and never looks at a lease.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations

from coordinator.errors import AlreadyAnswered, HistoryChanged, TurnIncomplete, TurnTakenOver
from coordinator.testing.simulation.history import (
    NEVER,
    Commit,
    Fate,
    Finding,
    History,
    Operation,
    TurnRecord,
    Violation,
)
from coordinator.testing.simulation.names import Name, is_private, listed, names_of
from coordinator.testing.simulation.scenario import Scenario


class Rivals:
    def __init__(
        self, history: History, scenario: Scenario, session: str, commits: Sequence[Commit]
    ) -> None:
        self._history, self._scenario, self._session = history, scenario, session
        self._commits = commits
        self._turns = [turn for turn in history.turns if turn.session == session]
        self._calls = [call for call in history.operations if call.session == session]
        self._places: dict[Name, tuple[int, int]] = {}
        """The tick at which each item was stored, and its index in that transcript."""
        for commit in commits:
            if commit.after.transcript != commit.before.transcript:
                for index, name in enumerate(commit.after.transcript):
                    self._places.setdefault(name, (commit.tick, index))
        self._stored = {turn: self._stored_by(turn) for turn in self._turns}

    def _stored_by(self, turn: TurnRecord) -> list[Name]:
        """Turns with one key share their question, so it does not say which of them wrote."""
        names = (name for call in turn.calls if call.verb == "write" for name in call.names)
        return [n for n in names if n in self._places and not (turn.keyed and n == turn.question)]

    def check(self) -> Iterator[Violation]:
        for turn in self._turns:
            findings = [*self._check_ended_by_deletion(turn)]
            if turn.keyed:
                findings += self._check_stored_once(turn)
            for call in turn.calls:
                findings += [*self._check_text(call), *self._check_refusal(turn, call)]
            yield from (Violation(*each, self._session, turn.ended) for each in findings)
        for first, second in permutations(self._turns, 2):
            findings = []
            if first.queued and second.queued:
                findings += self._check_in_line(first, second)
            if first.shares_key(second):
                findings += self._check_asked_once(first, second)
            for finding in findings:
                yield Violation(*finding, self._session, max(first.ended, second.ended))
        if any(commit.claim_only for commit in self._commits) and not self._places:
            if not self._commits[-1].claim_only:
                self._history.counts["failed first turn left nothing"] += 1
            elif self._session in self._history.settled:
                yield Violation("14 first turn", "a failed turn left its claim", self._session)

    def _check_in_line(self, first: TurnRecord, second: TurnRecord) -> Iterator[Finding]:
        ours, theirs, places = self._stored[first], self._stored[second], self._places
        counts = self._history.counts
        if first.read < second.read < NEVER and first.host != second.host:
            counts["turn queued behind another host's"] += second.began < first.ended
            cut_off = first.calls[-1].fate is Fate.UNSURE and first.crashed
            counts["turn after a crashed holder"] += cut_off
        if not (ours and theirs) or places[ours[0]] > places[theirs[0]]:
            return
        if places[ours[-1]] > places[theirs[0]]:
            yield "14 one at a time", f"the writes of {first} and {second} are interleaved"
        elif places[ours[-1]][0] > second.read:
            yield "14 one at a time", f"{second} read before {first} had stored {ours[-1]}"
        elif second.seen and second.limit is None and self._scenario.context_tokens is None:
            then = self._history.states(self._session, second.asked, second.asked)[-1]
            # Calls and reasoning may be left out to make a request valid.
            owed = {name for name in ours if name[0] in "upa" and name in then.transcript}
            if self._scenario.input_filter:
                owed = {name for name in owed if not is_private(name)}
            # What a filter hid stays out where a summary gives way to its originals.
            if any(call.mixed for call in self._calls):
                owed -= {name for call in self._calls for name in call.hides}
            stayed = self._history.states(self._session, second.began, second.ended)[-1].transcript
            if missed := owed.intersection(stayed) - self._history.originals(second.seen):
                yield "14 one at a time", f"{second} did not see {listed(missed)}"

    def _check_ended_by_deletion(self, turn: TurnRecord) -> Iterator[Finding]:
        """The model of a session cannot say this, since a first turn's session does not exist."""
        for call in self._calls:
            if call.verb in ("clear", "delete") and call.fate is Fate.ANSWERED:
                if not turn.read < call.began < turn.ended:
                    continue
                before = self._history.states(self._session, call.began, call.began)[-1]
                self._history.counts["first turn met a delete"] += not before.exists
                if late := [n for n in self._stored[turn] if self._places[n][0] > call.ended]:
                    yield "8 deleted", f"{turn} stored {listed(late)} after `{call}` had ended it"

    def _check_text(self, call: Operation) -> Iterator[Finding]:
        if (
            call.text
            and (stored := self._history.texts.get(call.names[-1], call.text)) != call.text
        ):
            yield "streams", f"`{call}` gave {call.text[-20:]!r}, and stored {stored[-20:]!r}"

    def _check_refusal(self, turn: TurnRecord, call: Operation) -> Iterator[Finding]:
        if isinstance(call.error, HistoryChanged):
            self._history.counts["reply refused after a deletion"] += bool(call.grounds)
        elif isinstance(call.error, TurnTakenOver):
            if not turn.may_lapse:
                yield "14 takeover", f"{turn} was taken over, though its host was never silent"
            elif not any(self._may_have_ousted(other, turn, call) for other in self._turns):
                yield "14 takeover", f"{turn} was refused, though no other turn had taken over"
        elif isinstance(call.error, TurnIncomplete):
            yield from self._check_incomplete(turn, call)
        elif isinstance(call.error, AlreadyAnswered):
            yield from self._check_repeat(turn, call, names_of(call.error.reply or ()))
        elif call.verb == "repeat":
            self._history.counts["reply given again for its key"] += 1
            yield from self._check_repeat(turn, call, call.result)

    def _may_have_ousted(self, other: TurnRecord, turn: TurnRecord, refused: Operation) -> bool:
        return (
            turn.excludes(other)
            and (other.ended > turn.began or other.calls[0].fate is Fate.UNSURE)
            and any(
                commit.host == other.host
                and max(turn.began, other.began) < commit.tick < refused.ended
                for commit in self._commits
            )
        )

    # Keys

    def _check_stored_once(self, turn: TurnRecord) -> Iterator[Finding]:
        question = turn.question
        stores = sum(
            max(
                commit.after.transcript.count(question) - commit.before.transcript.count(question),
                0,
            )
            for commit in self._commits
        )
        if stores > 1:
            yield "14 keys", f"the question {question} was stored {stores} times under one key"

    def _check_asked_once(self, first: TurnRecord, second: TurnRecord) -> Iterator[Finding]:
        if self._stored[first] and self._stored[second]:
            yield "14 keys", f"{first} and {second} both stored a reply under one key"
        if not first.asked < second.asked < NEVER:
            return
        self._history.counts["key asked again after a failure"] += 1
        stored_at = self._places.get(first.question, (NEVER, 0))[0]
        # A holder that has lost its lease may not know yet.
        if stored_at < (second.began if second.may_lapse else second.read):
            yield "14 keys", f"{second} called the model, though its key had been used"
        elif second.asked < first.ended and not (
            first.may_lapse
            or second.may_lapse
            or self._history.may_have_emptied(
                self._session, min(first.began, second.began), second.asked
            )
        ):
            yield "14 keys", f"{second} called the model while {first} still held the key"

    def _check_repeat(
        self, turn: TurnRecord, call: Operation, reply: Sequence[Name]
    ) -> Iterator[Finding]:
        states = self._history.states(self._session, call.began, call.ended)
        if not any({turn.question, *reply} <= set(state.transcript) for state in states):
            yield (
                "8 deleted",
                f"{turn} was given {listed(reply)} again, but that turn is not stored",
            )
        lasts = [
            write
            for other in self._turns
            if other.shares_key(turn)
            for write in [c for c in other.calls if c.verb == "write"][-1:]
        ]
        if reply and not any(
            not write.cut and tuple(reply) == tuple(n for n in write.names if n != turn.question)
            for write in lasts
        ):
            yield "14 keys", f"{turn} was given {listed(reply)}, not the whole reply to its key"

    def _check_incomplete(self, turn: TurnRecord, call: Operation) -> Iterator[Finding]:
        writers = [
            other
            for other in self._turns
            if other.shares_key(turn)
            and any(
                write.verb == "write" and write.began < call.ended and write.fate is not Fate.FAILED
                for write in other.calls
            )
        ]
        now = self._history.states(self._session, call.ended, call.ended)[-1]
        if not writers:
            yield "14 keys", f"{turn} was refused, though nothing was written under its key"
        for other in writers:
            names = {name for write in other.calls for name in write.names}
            whole = other.finished and self._stored[other] and names <= set(now.transcript)
            if whole and (other.ended < call.began or not (other.may_lapse or other.disturbed)):
                yield "14 keys", f"{turn} was refused, though {other} had answered its key"
