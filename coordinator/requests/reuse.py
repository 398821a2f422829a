"""Make only the new turns of a window valid, where the older ones were for an earlier request.

In the Responses grammar, turns that share no id and no link do not affect each other.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from coordinator.items.entry import Entry, Kind
from coordinator.items.pairing import open_calls

Replay = Callable[[Sequence[Entry]], list[Entry]]


class _Done(NamedTuple):
    entries: Sequence[Entry] = ()
    valid: Sequence[Entry] = ()
    names: frozenset[str | None] = frozenset()
    open_calls: tuple[tuple[Entry, bool], ...] = ()
    """Each with whether it was kept."""


def replay_reusing(
    memo: dict[Hashable, Any],
    key: Hashable,
    entries: Sequence[Entry],
    replay: Replay,
    keep_open: Callable[[Entry], bool],
) -> list[Entry]:
    """The same as `replay(entries)`. `key` stands for all else that the result depends on."""
    last = next((i for i in reversed(range(len(entries))) if entries[i].kind is Kind.USER), 0)
    done: _Done = memo.get(key) or _Done()
    count = len(done.entries)
    if count and (
        count > last
        or entries[count].kind is not Kind.USER
        or entries[:count] != done.entries
        or any(keep_open(call) != kept for call, kept in done.open_calls)
    ):
        done, count = _Done(), 0
    finished, current = entries[count:last], entries[last:]
    names = _names(finished)
    if not done.names.isdisjoint(names):
        done, finished, names = _Done(), entries[:last], _names(entries[:last])
    if finished:
        calls = ((finished[call], keep_open(finished[call])) for call in open_calls(finished))
        valid = [*done.valid, *replay(finished)]
        done = memo[key] = _Done(
            entries[:last], valid, done.names | names, (*done.open_calls, *calls)
        )
    if done.names.isdisjoint(_names(current)):
        return [*done.valid, *replay(current)]
    return replay(entries)


def _names(entries: Sequence[Entry]) -> set[str | None]:
    return {name for e in entries for name in (e.name, e.caller, *e.opens, *e.closes)} - {None}
