"""Where the tail may be cut, and what is carried past the cut instead of being folded."""

from collections.abc import Iterable, Sequence

from coordinator.core import spans
from coordinator.core.entry import MAY_STAY_OPEN, PINNED, Entry, Kind, tokens_of
from coordinator.core.pairing import open_calls, seams, with_partners
from coordinator.outcomes import Reason
from coordinator.policy import Policy

LONG_TURN_ITEMS = 40
"""A low item trigger alone does not make an ordinary tool turn too large to spare."""

_ROUND_ENDS = (Kind.OUTPUT, Kind.ASSISTANT)


def choose_cut(
    tail: Sequence[Entry], barrier: int, keep_turns: int, policy: Policy, urgent: bool = False
) -> int | Reason:
    """How many entries to fold: never past `barrier`, and at a turn boundary if that will do."""
    if not tail:
        return Reason.NOTHING_TO_FOLD
    last = _turn_start(tail, len(tail) - 1)
    turn = tail[last:]
    waiting = turn[-1].kind is Kind.REASONING or any(
        not turn[call].traits & MAY_STAY_OPEN for call in open_calls(turn)
    )

    stop = len(tail)
    for _ in range(min(max(keep_turns, waiting), len(tail))):
        stop = _turn_start(tail, stop - 1)
    why_not = Reason.PENDING_CALL if waiting and not last else Reason.NOTHING_TO_FOLD
    if barrier < stop:
        stop, why_not = _turn_start(tail, barrier), Reason.UNCONFIRMED

    if stop < len(tail) and (urgent or _too_large(turn, policy)):
        rounds = [last + seam for seam in seams(turn) if turn[seam - 1].kind in _ROUND_ENDS]
        stop = max(
            (end for end in (last, *rounds) if stop < end <= barrier and rounds), default=stop
        )
    return stop or why_not


def _too_large(turn: Sequence[Entry], policy: Policy) -> bool:
    """A turn of half the trigger would bring the window straight back to it."""
    is_long = len(turn) >= LONG_TURN_ITEMS and policy.past_items(len(turn))
    return is_long or policy.past_tokens(2 * tokens_of(turn))


def _turn_start(tail: Sequence[Entry], index: int) -> int:
    while index > 0 and tail[index].kind is not Kind.USER:
        index -= 1
    return max(index, 0)


def carried(prefix: Sequence[Entry], held_back: Iterable[int]) -> set[int]:
    """The indexes that stay in the window: pinned items, unanswered calls and `held_back`.

    A call whose output lies past the cut is unanswered here, so no cut parts a pair.
    """
    pinned = {i for i, entry in enumerate(prefix) if entry.kind in PINNED and entry.id > 0}
    return pinned | with_partners(prefix, [*held_back, *open_calls(prefix)])


def live_request(prefix: Sequence[Entry], following: Entry | None) -> Entry | None:
    """The user's message, if the cut after `prefix` falls inside the turn that it began."""
    inside = (
        prefix[-1].kind is Kind.OUTPUT if following is None else following.kind is not Kind.USER
    )
    asked = (entry for entry in reversed(prefix) if entry.kind is Kind.USER and entry.id > 0)
    return next(asked, None) if inside else None


def marked(entries: Sequence[Entry], marks: spans.Spans) -> list[int]:
    return [i for i, entry in enumerate(entries) if spans.holds(marks, entry.id)] if marks else []
