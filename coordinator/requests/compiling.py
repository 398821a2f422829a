"""Compile a request: a pure function of what a run has, its target and what is known of that.

The same inputs give the same bytes, so the prompt cache holds. An entry that no pass changes goes
out as the JSON that we hold.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import Cleared
from coordinator.dialects.protocol import LEAST_CACHED_TOKENS, Conditions, dialect_for
from coordinator.items.entry import CHAT, LEFT_OUT, MODEL_MADE, NO_ID, PIN, Entry, Kind, tokens_of
from coordinator.items.pairing import last_question, open_calls
from coordinator.requests import clearing, levels, pinning, windows
from coordinator.requests.cursor import Cursor
from coordinator.requests.latest import KeptIds, KeptTools
from coordinator.requests.our_messages import is_acknowledgement, no_reply
from coordinator.requests.request import Draft, Request, WayIn
from coordinator.requests.reuse import reusing_old_turns
from coordinator.requests.shortening import Shortened
from coordinator.requests.swapping import swapped, unfolded

Window = list[Entry]


def compile_request(cursor: Cursor, draft: Draft) -> Request:
    """A request that is valid, and fits."""
    compiler = _Compiler(cursor, draft)
    return replace(compiler.fitted(compiler.valid_turns()), cleared=compiler.cleared)


def sendable(cursor: Cursor, draft: Draft) -> Window:
    """The draft as it can be sent, whatever its size. It has no pins: each request adds those."""
    compiler = _Compiler(replace(cursor, pins=()), draft)
    return compiler.finished(compiler.valid_turns())


class _Compiler:
    def __init__(self, cursor: Cursor, draft: Draft) -> None:
        self._cursor, self._draft = cursor, draft
        self._dialect = dialect_for(cursor.target.apis)
        self._lowering = cursor.lowering_for(draft)
        self._conditions = _conditions(cursor, draft)
        self._reading = cursor.newer or cursor.reading
        self.cleared = Cleared(cursor.cleared_below)

    @cached_property
    def _kept_calls(self) -> KeptIds:
        """From the draft, since at the lowest level a call is only text."""
        cursor = self._cursor
        return KeptTools.of(cursor.reading.policy, cursor.head).ids_in(self._draft.entries)

    # The passes, in order. `fitted` comes between the two lists, if the request is too large.

    def valid_turns(self) -> Window:
        return _through(
            list(self._draft.entries),
            self._without_pins_from_an_earlier_read,
            self._with_the_newer_window,
            self._with_originals_for_an_unreadable_summary,
            self._with_what_the_read_limit_cut,
            self._with_stubs_for_old_outputs,
            self._in_the_targets_api_and_level,
            self._by_the_dialects_turn_rules,
        )

    def finished(self, window: Window) -> Window:
        return _through(
            window,
            self._with_the_pins,
            self._with_plain_text_joined,
            self._with_a_reply_between_questions,
            self._by_the_dialects_window_rules,
            self._with_cache_markers,
        )

    def _without_pins_from_an_earlier_read(self, window: Window) -> Window:
        """A run that began on the bare Runner has them in its own copy of the history."""
        was_handed = self._draft.way_in is WayIn.SDK and self._cursor.head.pins.were_ever_set
        return pinning.without_copies(window) if was_handed else window

    def _with_the_newer_window(self, window: Window) -> Window:
        cursor, is_filtered = self._cursor, self._draft.way_in is WayIn.SDK
        if cursor.newer is None:
            return window
        return swapped(window, cursor.held, cursor.reading, cursor.newer, is_filtered)

    def _with_originals_for_an_unreadable_summary(self, window: Window) -> Window:
        originals = self._draft.originals
        return window if originals is None else unfolded(window, originals, self._reading)

    def _with_what_the_read_limit_cut(self, window: Window) -> Window:
        """It is not sent. The rules must see it, to know which items lost their reasoning."""
        if not (cut := self._cursor.reading.before_limit):
            return window
        at = next((i for i, entry in enumerate(window) if entry.id > cut[-1].id), len(window))
        return [*window[:at], *(replace(e, traits=e.traits | LEFT_OUT) for e in cut), *window[at:]]

    def _with_stubs_for_old_outputs(self, window: Window) -> Window:
        cursor = self._cursor
        policy, target = cursor.policy(), cursor.target
        if not (policy.trigger_tokens and clearing.is_wanted(policy, target)):
            return window
        whole = self._kept_calls.own
        if self._draft.verdict is None:
            whole = spans.union(whole, clearing.redacted(cursor.head))
        stubs = clearing.Clearing(window, cursor.head, self._reading.memo, whole)
        trigger = cursor.gauge.estimate_for(policy.trigger_tokens)
        window, self.cleared = stubs.next(self.cleared.below, trigger, target)
        return window

    def _in_the_targets_api_and_level(self, window: Window) -> Window:
        cursor, wanted = self._cursor, list[levels.Level]()
        if lowering := self._lowering:
            wanted = levels.levels_in(window, lowering, cursor.first_own, cursor.written_by_others)
        return levels.for_api(window, self._dialect, wanted, self._reading.memo)

    def _by_the_dialects_turn_rules(self, window: Window) -> Window:
        rules, conditions = partial(windows.apply, self._dialect.turn_rules), self._conditions
        if conditions.has_gap:
            return rules(window, conditions)
        # A run compiles one window before its filter and another after it, so each has a memo.
        draft = self._draft
        key = (draft.way_in, draft.verdict is None, conditions.apis, conditions.style)
        return reusing_old_turns(self._reading.memo, key, rules, window, conditions)

    def _with_the_pins(self, window: Window) -> Window:
        """It comes after levels and shortening, so neither can touch them."""
        return pinning.with_pins(window, self._cursor.pins, self._draft.has_question)

    def _with_plain_text_joined(self, window: Window) -> Window:
        return levels.in_alternating_turns(window, self._dialect) if self._lowering else window

    def _with_a_reply_between_questions(self, window: Window) -> Window:
        """Chat templates want the roles to alternate, and a turn that failed leaves no reply."""
        target = self._cursor.target
        is_chat = target.apis_on_the_wire == CHAT
        is_plain = self._lowering is not None and self._lowering.outcome().level == "text"
        if not (is_chat or is_plain):
            return window
        user, answerable = Kind.USER, (Kind.USER, Kind.OUTPUT)
        answers = MODEL_MADE if is_plain else (Kind.CALL, Kind.REASONING)
        bridged = window[:1]
        for before, entry in pairwise(window):
            meet = entry.kind is user and before.kind in answerable
            if meet and (is_plain or not _are_one_input(before, entry)):
                bridged += no_reply(self._dialect)
            # A call that outlasts a summary or a notice answers it, so ours would be one too many.
            if before.id <= NO_ID and entry.kind in answers and is_acknowledgement(before):
                bridged.pop()
            bridged.append(entry)
        return bridged

    def _by_the_dialects_window_rules(self, window: Window) -> Window:
        return windows.apply(self._dialect.window_rules, window, self._conditions)

    def _with_cache_markers(self, window: Window) -> Window:
        target, mark = self._cursor.target, self._dialect.with_cache_markers
        if mark is None or not target.marks_cache or self._draft.guess.unmarked:
            return window
        return mark(window) if tokens_of(window) + target.fixed >= LEAST_CACHED_TOKENS else window

    def fitted(self, window: Window) -> Request:
        cursor, guess = self._cursor, self._draft.guess
        policy, fixed = cursor.policy(guess), cursor.target.fixed
        gauge = guess.gauge or cursor.gauge
        uploads = spans.union(cursor.refused_uploads, guess.uploads)
        whole = self.finished(window)
        estimate = tokens_of(whole) + fixed
        tokens, most = gauge.tokens(estimate), cursor.request_tokens(guess)
        too_large = policy.shorten and tokens > most
        if not (too_large or policy.preview_tokens or uploads):
            return Request(whole, cursor.revision, estimate, tokens, guess)

        room = goal = gauge.estimate_for(most) - fixed if too_large else sys.maxsize
        goal -= tokens_of(entry for entry in whole if entry.traits & PIN)
        input = self._input_to_keep(window, goal)
        while True:
            shorter = Shortened(window, input, self._kept_calls)
            lost_media = shorter.drop_media(uploads)
            shorter.preview_outputs(policy.preview_tokens)
            wanted = shorter.tokens
            shorter.fit_latest(goal)
            saved = tokens_of(window) - shorter.tokens
            shorter.fit(goal)
            lost = (window[at] for at in shorter.omitted)
            needs_question = not input and any(e.kind is Kind.COMPACTION for e in lost)
            if needs_question and (asked := self._with_the_question(window)):
                window, input = asked
                continue
            entries = self._valid_again(shorter.entries())
            if (size := tokens_of(entries)) <= room or shorter.tokens > goal:
                break
            # The notice, or the messages that later passes add, took more than was left for them.
            goal = shorter.tokens * room // size
        return Request(
            entries,
            cursor.revision,
            estimate=size + fixed,
            needed_tokens=gauge.tokens(estimate - saved),
            guess=guess,
            previewed=shorter.previewed,
            omitted=len(shorter.omitted),
            unshortened=estimate,
            shortened=lost_media or bool(shorter.omitted) or shorter.tokens < wanted,
        )

    def _valid_again(self, window: Window) -> Window:
        window = levels.for_api(window, self._dialect)
        return self.finished(windows.apply(self._dialect.turn_rules, window, self._conditions))

    def _with_the_question(self, window: Window) -> tuple[Window, list[int]] | None:
        """The window with the turn's question back in it, and the index of that, if the service's
        own summary has stood for the question."""
        entries, own = self._draft.entries, self._cursor.run.own
        asked = last_question(entries) if self._draft.has_question else None
        summaries = [at for at, entry in enumerate(window) if entry.kind is Kind.COMPACTION]
        if asked is None or not summaries or not spans.holds(own, entries[asked].id):
            return None
        at = summaries[-1] + 1
        return [*window[:at], entries[asked], *window[at:]], [at]

    def _input_to_keep(self, window: Window, room: int) -> list[int]:
        """The turn's question need not be the window's last message of the user's. That may be
        another run's, in a newer window, or may only carry a picture that a tool returned."""
        draft, first_own = self._draft, self._cursor.first_own
        if not draft.has_question or (asked := last_question(draft.entries)) is None:
            return []
        id = draft.entries[asked].id
        places = [index for index, e in enumerate(window) if e.id == id and e.kind is Kind.USER]
        if not places:
            return []
        input = levels.own_input(
            window[: places[-1] + 1], first_own, self._cursor.written_by_others
        )
        # Where we only infer what belongs to the input, an upload that was refused may be among it.
        is_inferred = any(window[index].id < first_own for index in input)
        return input[-1:] if is_inferred and tokens_of(window[i] for i in input) > room else input


def _are_one_input(before: Entry, message: Entry) -> bool:
    """Those were stored at one time, or are not yet stored, and nothing between them has gone."""
    skips_a_reply = before.kind is Kind.OUTPUT and 0 < before.id < message.id - 1
    return before.time in (None, message.time) and not (skips_a_reply or message.traits & PIN)


def _through(window: Window, *passes: Callable[[Window], Window]) -> Window:
    for each in passes:
        window = each(window)
    return window


def _conditions(cursor: Cursor, draft: Draft) -> Conditions:
    @cache
    def waiting() -> set[int]:
        """The ids of the calls whose outputs the caller may still add."""
        own: Sequence[Entry] = cursor.own() if draft.way_in is WayIn.TURN else ()
        if draft.way_in is WayIn.SDK and draft.has_question:
            own = draft.entries
        return {own[index].id for index in open_calls(own)}

    return Conditions(
        cursor.target.apis,
        cursor.head.runs.style,
        keep_open=lambda call: call.id in waiting(),
        for_sdk=draft.way_in is WayIn.SDK,
        has_gap=bool(cursor.reading.before_limit),
        is_latest=draft.has_question,
        for_a_turn=True,
        preamble=cursor.preamble_for(draft),
    )
