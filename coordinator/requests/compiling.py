"""Compile a request: a pure function of what a run has, its target and what is known of that.

The same inputs give the same bytes, so the prompt cache holds. An entry that no pass changes goes
out as the JSON that we hold.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.dialects.protocol import Conditions, dialect_for
from coordinator.items.entry import CHAT, LEFT_OUT, Entry, Kind, tokens_of
from coordinator.items.pairing import last_question, open_calls, turn_input
from coordinator.requests import levels, windows
from coordinator.requests.cursor import Cursor
from coordinator.requests.our_messages import no_reply
from coordinator.requests.request import Draft, Request, WayIn
from coordinator.requests.reuse import reusing_old_turns
from coordinator.requests.shortening import Shortened
from coordinator.requests.swapping import swapped, unfolded

Window = list[Entry]


def compile_request(cursor: Cursor, draft: Draft) -> Request:
    """A request that is valid, and fits."""
    compiler = _Compiler(cursor, draft)
    return compiler.fitted(compiler.valid_turns())


def sendable(cursor: Cursor, draft: Draft) -> Window:
    """The draft as it can be sent, whatever its size."""
    compiler = _Compiler(cursor, draft)
    return compiler.finished(compiler.valid_turns())


class _Compiler:
    def __init__(self, cursor: Cursor, draft: Draft) -> None:
        self._cursor, self._draft = cursor, draft
        self._dialect = dialect_for(cursor.target.apis)
        self._lowering = cursor.lowering_for(draft)
        self._memo = (cursor.newer or cursor.reading).memo

    # The passes, in order. `fitted` comes between the two lists, if the request is too large.

    def valid_turns(self) -> Window:
        return _through(
            list(self._draft.entries),
            self._with_the_newer_window,
            self._with_originals_for_an_unreadable_summary,
            self._with_what_the_read_limit_cut,
            self._in_the_targets_api_and_level,
            self._by_the_dialects_turn_rules,
        )

    def finished(self, window: Window) -> Window:
        return _through(
            window,
            self._with_plain_text_joined,
            self._with_a_reply_between_questions,
            self._by_the_dialects_window_rules,
        )

    def _with_the_newer_window(self, window: Window) -> Window:
        cursor = self._cursor
        return (
            swapped(window, cursor.held, cursor.reading, cursor.newer) if cursor.newer else window
        )

    def _with_originals_for_an_unreadable_summary(self, window: Window) -> Window:
        cursor, originals = self._cursor, self._draft.originals
        if originals is None:
            return window
        return unfolded(window, originals, cursor.newer or cursor.reading)

    def _with_what_the_read_limit_cut(self, window: Window) -> Window:
        """It is not sent. The rules must see it, to know which items lost their reasoning."""
        if not (cut := self._cursor.reading.before_limit):
            return window
        at = next((i for i, entry in enumerate(window) if entry.id > cut[-1].id), len(window))
        return [*window[:at], *(replace(e, traits=e.traits | LEFT_OUT) for e in cut), *window[at:]]

    def _in_the_targets_api_and_level(self, window: Window) -> Window:
        live = min(self._input(window), default=len(window)) if self._lowering else 0
        return levels.for_api(window, self._dialect, self._lowering, live, self._memo)

    def _by_the_dialects_turn_rules(self, window: Window) -> Window:
        rules, conditions = partial(windows.apply, self._dialect.turn_rules), self._conditions
        if conditions.has_gap:
            return rules(window, conditions)
        draft = self._draft
        key = (draft.way_in, draft.verdict is None, conditions.apis, conditions.style)
        return reusing_old_turns(self._memo, key, rules, window, conditions)

    def _with_plain_text_joined(self, window: Window) -> Window:
        return levels.in_alternating_turns(window, self._dialect) if self._lowering else window

    def _with_a_reply_between_questions(self, window: Window) -> Window:
        """Chat templates want the roles to alternate, and a turn that failed leaves no reply."""
        target = self._cursor.target
        is_chat = target.apis == CHAT or target.becomes_chat
        is_plain = self._lowering is not None and self._lowering.outcome().level == "text"
        if not (is_chat or is_plain):
            return window
        bridged = window[:1]
        for before, entry in pairwise(window):
            if entry.kind is Kind.USER and before.kind in (Kind.USER, Kind.OUTPUT):
                is_new_turn = is_chat and before.time not in (None, entry.time)
                bridged += [no_reply()] * bool(is_new_turn or is_plain)
            bridged.append(entry)
        return bridged if len(bridged) == len(window) else levels.for_api(bridged, self._dialect)

    def _by_the_dialects_window_rules(self, window: Window) -> Window:
        return windows.apply(self._dialect.window_rules, window, self._conditions)

    def fitted(self, window: Window) -> Request:
        cursor, guess = self._cursor, self._draft.guess
        policy, gauge, fixed = (
            cursor.policy(guess),
            guess.gauge or cursor.gauge,
            cursor.target.fixed,
        )
        uploads = spans.union(cursor.refused_uploads, guess.uploads)
        whole = self.finished(window)
        estimate = tokens_of(whole) + fixed
        tokens, most = gauge.tokens(estimate), cursor.request_tokens(guess)
        too_large = policy.shorten and tokens > most
        if not (too_large or policy.preview_tokens or uploads):
            return Request(whole, cursor.revision, estimate, tokens, guess)

        room = max(gauge.estimate_for(most) - fixed, 0) if too_large else tokens_of(window)
        shorter = Shortened(window, self._input_to_keep(window, room))
        lost_media = shorter.drop_media(uploads)
        if policy.preview_tokens:
            shorter.preview_outputs(policy.preview_tokens)
        wanted = needed = shorter.tokens
        if too_large:
            shorter.fit_latest(room)
            needed = shorter.tokens
            shorter.fit(room)
        window = levels.for_api(shorter.entries(), self._dialect)
        window = self.finished(windows.apply(self._dialect.turn_rules, window, self._conditions))
        return Request(
            window,
            cursor.revision,
            estimate=tokens_of(window) + fixed,
            needed_tokens=gauge.tokens(min(needed + fixed, estimate)),
            guess=guess,
            previewed=shorter.previewed,
            omitted=len(shorter.omitted),
            unshortened=estimate,
            shortened=lost_media or shorter.tokens < wanted,
        )

    def _input(self, window: Sequence[Entry]) -> list[int]:
        return turn_input(window, self._cursor.run.read) if self._draft.has_question else []

    def _input_to_keep(self, window: Window, room: int) -> list[int]:
        input, asked = self._input(window), last_question(self._draft.entries)
        if not input or asked is None or window[input[-1]].id != self._draft.entries[asked].id:
            return []  # a newer window ends on another run's question
        # Where we only infer what belongs to the input, an upload that was refused may be among it.
        is_inferred = window[input[0]].id < self._cursor.run.read
        return input[-1:] if is_inferred and tokens_of(window[i] for i in input) > room else input

    @cached_property
    def _conditions(self) -> Conditions:
        cursor, draft = self._cursor, self._draft
        return Conditions(
            cursor.target.apis,
            cursor.head.runs.style,
            _keep_open(cursor, draft),
            for_sdk=draft.way_in is WayIn.SDK,
            has_gap=bool(cursor.reading.before_limit),
            is_latest=draft.has_question,
            for_a_turn=True,
            preamble=cursor.target.preamble,
        )


def _through(window: Window, *passes: Callable[[Window], Window]) -> Window:
    for each in passes:
        window = each(window)
    return window


def _keep_open(cursor: Cursor, draft: Draft) -> Callable[[Entry], bool]:
    """Whether an unanswered call is one whose output the caller may still add."""
    waiting: set[int] | None = None

    def keep_open(call: Entry) -> bool:
        nonlocal waiting
        if waiting is None:
            own: Sequence[Entry] = cursor.own() if draft.way_in is WayIn.TURN else ()
            if draft.way_in is WayIn.SDK and draft.has_question:
                own = draft.entries
            waiting = {own[index].id for index in open_calls(own)}
        return call.id in waiting

    return keep_open
