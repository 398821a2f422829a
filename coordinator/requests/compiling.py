"""Compile a request: a pure function of what a run has, its target and what is known of that.

The same inputs give the same bytes, so the prompt cache holds. An entry that no pass changes goes
out as the JSON that we hold.
"""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.dialects.protocol import Conditions, dialect_for
from coordinator.items.entry import LEFT_OUT, Entry, tokens_of
from coordinator.items.pairing import last_question, open_calls
from coordinator.requests import windows
from coordinator.requests.cursor import Cursor
from coordinator.requests.portable import for_api
from coordinator.requests.request import Draft, Request, WayIn
from coordinator.requests.reuse import reusing_old_turns
from coordinator.requests.shortening import Shortened
from coordinator.requests.swapping import swapped


def compile_request(cursor: Cursor, draft: Draft) -> Request:
    """A request that is valid, and fits."""
    return _fitted(sendable(cursor, draft), cursor, draft)


def sendable(cursor: Cursor, draft: Draft) -> list[Entry]:
    """The draft as it can be sent, whatever its size."""
    window = list(draft.entries)
    for compile_pass in (_with_newer_window, _with_what_the_limit_cut, _for_the_api, _valid):
        window = compile_pass(window, cursor, draft)
    return window


def _with_newer_window(window: list[Entry], cursor: Cursor, draft: Draft) -> list[Entry]:
    if cursor.newer is None:
        return window
    return swapped(window, cursor.held, cursor.reading, cursor.newer)


def _with_what_the_limit_cut(window: list[Entry], cursor: Cursor, draft: Draft) -> list[Entry]:
    """It is marked as left out. The rules must see it, to know which items lost their reasoning."""
    if not (cut := cursor.reading.before_limit):
        return window
    at = next((i for i, entry in enumerate(window) if entry.id > cut[-1].id), len(window))
    return [*window[:at], *(replace(e, traits=e.traits | LEFT_OUT) for e in cut), *window[at:]]


def _for_the_api(window: list[Entry], cursor: Cursor, draft: Draft) -> list[Entry]:
    return for_api(window, dialect_for(cursor.target.apis))


def _valid(window: list[Entry], cursor: Cursor, draft: Draft) -> list[Entry]:
    """The dialect's own list of rules."""
    conditions = _conditions(cursor, draft)
    dialect = dialect_for(conditions.apis)
    turn_rules = partial(windows.apply, dialect.turn_rules)
    if cursor.reading.before_limit:
        conditions = replace(conditions, has_gap=True)
        window = turn_rules(window, conditions)
    else:
        is_handed_out = draft.way_in is WayIn.SDK and draft.verdict is None
        key = (draft.way_in, is_handed_out, conditions.apis, conditions.style)
        memo = (cursor.newer or cursor.reading).memo
        window = reusing_old_turns(memo, key, turn_rules, window, conditions)
    return windows.apply(dialect.window_rules, window, conditions)


def _fitted(window: list[Entry], cursor: Cursor, draft: Draft) -> Request:
    guess, fixed = draft.guess, cursor.target.fixed
    policy, gauge = cursor.policy(guess), guess.gauge or cursor.gauge
    uploads = spans.union(cursor.refused_uploads, guess.uploads)
    estimate = tokens_of(window) + fixed
    tokens = gauge.tokens(estimate)
    too_large = policy.shorten and tokens > policy.request_tokens
    if not (too_large or policy.preview_tokens or uploads):
        return Request(window, cursor.revision, estimate, tokens, guess)

    # A newer window may end on another message, which must not be kept whole as the question.
    same_question = _question_id(window) == _question_id(draft.entries)
    shorter = Shortened(window, draft.has_question and same_question)
    lost_media = shorter.drop_media(uploads)
    if policy.preview_tokens:
        shorter.preview_outputs(policy.preview_tokens)
    wanted = needed = shorter.tokens
    if too_large:
        room = max(gauge.estimate_for(policy.request_tokens) - fixed, 0)
        shorter.fit_latest(room)
        needed = shorter.tokens
        shorter.fit(room)
    window = windows.valid(shorter.entries(), _conditions(cursor, draft))
    return Request(
        window,
        cursor.revision,
        estimate=tokens_of(window) + fixed,
        needed_tokens=gauge.tokens(needed + fixed),
        guess=guess,
        previewed=shorter.previewed,
        omitted=len(shorter.omitted),
        unshortened=estimate,
        shortened=lost_media or shorter.tokens < wanted,
    )


def _conditions(cursor: Cursor, draft: Draft) -> Conditions:
    for_sdk = draft.way_in is WayIn.SDK
    return Conditions(
        cursor.target.apis, cursor.head.runs.style, _keep_open(cursor, draft), for_sdk
    )


def _keep_open(cursor: Cursor, draft: Draft) -> Callable[[Entry], bool]:
    """Whether an unanswered call is one whose output the caller may still add."""
    waiting: set[int] | None = None

    def keep_open(call: Entry) -> bool:
        nonlocal waiting
        if waiting is None:
            own = {WayIn.TURN: cursor.own(), WayIn.SDK: draft.entries}.get(draft.way_in, ())
            waiting = {own[index].id for index in open_calls(own)}
        return call.id in waiting

    return keep_open


def _question_id(entries: Sequence[Entry]) -> int | None:
    at = last_question(entries)
    return None if at is None else entries[at].id
