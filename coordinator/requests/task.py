"""The task that a model is working on, when later messages of the user's have come amid its work.

A steer, or a screenshot that a tool had to send as the user's, follows a tool's result. Had the
model finished, its answer would stand between the two.
"""

from collections.abc import Sequence

from coordinator.items.entry import Entry, Kind, tokens_of
from coordinator.items.pairing import first_of_input
from coordinator.requests.clipping import media_in

_STEER_TOKENS = 1_000
"""For all of them. Some programs send a reminder as the user's after every round."""


def index_of(entry: Entry, entries: Sequence[Entry]) -> int:
    return next(index for index, each in enumerate(entries) if each is entry)


def task_to_carry(prefix: Sequence[Entry], live: Entry | None, room: int) -> list[int]:
    """What a checkpoint keeps besides `live`. A cut after a result leaves work unfinished."""
    if live is not None:
        return task_behind(prefix, first_of_input(prefix, index_of(live, prefix)), room)
    return task_behind(prefix, len(prefix), room) if prefix[-1].kind is Kind.OUTPUT else []


def input_ending_at(entries: Sequence[Entry], question: int) -> list[int]:
    stored_together = range(first_of_input(entries, question), question + 1)
    return [index for index in stored_together if entries[index].kind is Kind.USER]


def task_behind(entries: Sequence[Entry], at: int, room: int) -> list[int]:
    """The indexes of the task and its steers, if the entry at `at` came while work went on.

    The task has the first claim on `room` tokens, then the latest steers. Screenshots have none.
    """
    asked = _asked_during_the_work(entries, at)
    if not asked:
        return []
    first, *later = asked
    kept = [first]
    for index in later:  # the messages of one input were stored together
        if (entries[index].id, entries[index].time) == (
            entries[kept[-1]].id + 1,
            entries[first].time,
        ):
            kept.append(index)
    if (room := room - tokens_of(entries[index] for index in kept)) < 0:
        return []
    room = min(room, _STEER_TOKENS)
    for index in reversed(asked[len(kept) :]):
        if not media_in(entries[index]):
            if (room := room - entries[index].tokens) < 0:
                break
            kept.append(index)
    return sorted(kept)


def _asked_during_the_work(entries: Sequence[Entry], at: int) -> list[int]:
    """The user's messages before `at`, back to the one that set the model to work."""
    summarised = max((i for i in range(at) if _is_summary(entries[i])), default=-1)
    asked: list[int] = []
    while True:
        start, neighbours = at, list[int]()
        while start - 1 > summarised and entries[start - 1].kind in (Kind.USER, Kind.INSTRUCTION):
            start -= 1
            neighbours += [start] * _was_asked(entries[start])
        if start > 0 and entries[start - 1].kind is Kind.OUTPUT:
            earlier = next((i for i in reversed(range(start)) if _was_asked(entries[i])), None)
            asked += [*neighbours, *([] if earlier is None else [earlier])]
            if earlier is None or earlier < summarised:
                break
            at = earlier
            continue
        # A checkpoint carries a task and its steers side by side, without the work between them.
        ids = [entry.id for entry in entries[start : at + 1] if entry.id > 0]
        was_carried = summarised >= 0 and ids and ids[-1] - ids[0] >= len(ids)
        together = input_ending_at(entries, at)[:-1] if asked else []
        asked += neighbours if was_carried else together
        break
    return sorted(asked)


def _is_summary(entry: Entry) -> bool:
    return entry.id < 0 or entry.kind is Kind.COMPACTION


def _was_asked(entry: Entry) -> bool:
    return entry.kind is Kind.USER and entry.id > 0
