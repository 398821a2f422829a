"""Where the tail may be cut."""

from collections.abc import Sequence

from coordinator.core import spans
from coordinator.items.entry import MAY_STAY_OPEN, Entry, Kind, tokens_of
from coordinator.items.pairing import first_of_input, open_calls, seams
from coordinator.outcomes import Reason
from coordinator.policy import Policy

LONG_TURN_ITEMS = 40
"""A low item trigger alone does not make an ordinary tool turn too large to spare."""

RECENT_SHARE = 1 / 4
"""Of the trigger."""
MOST_RECENT_TOKENS = 10_000
"""What a model works from does not grow with its context, and each request pays for it."""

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


def start_of_recent(entries: Sequence[Entry], trigger: int) -> int:
    """The index that begins the latest rounds, which the model most likely still works from.

    The last is among them, whatever its size.
    """
    start, room = len(entries), min(trigger * RECENT_SHARE, MOST_RECENT_TOKENS)
    ends = [seam for seam in seams(entries) if entries[seam - 1].kind in _ROUND_ENDS]
    for end in reversed([0, *ends]):
        room -= tokens_of(entries[end:start])
        if room < 0 and start < len(entries):
            break
        start = end
    return start


def _too_large(turn: Sequence[Entry], policy: Policy) -> bool:
    """A turn of half the trigger would bring the window straight back to it."""
    is_long = len(turn) >= LONG_TURN_ITEMS and policy.past_items(len(turn))
    return is_long or policy.past_tokens(2 * tokens_of(turn))


def _turn_start(tail: Sequence[Entry], index: int) -> int:
    while index > 0 and tail[index].kind is not Kind.USER:
        index -= 1
    return first_of_input(tail, max(index, 0))


def marked(entries: Sequence[Entry], marks: spans.Spans) -> list[int]:
    return [i for i, entry in enumerate(entries) if spans.holds(marks, entry.id)] if marks else []
