"""Make only the new turns of a window valid, where the older ones were for an earlier request."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from coordinator.dialects.protocol import Conditions, Rule
from coordinator.items.entry import Entry, Kind
from coordinator.items.pairing import last_question, open_calls


class _Done(NamedTuple):
    entries: Sequence[Entry] = ()
    valid: Sequence[Entry] = ()
    names: frozenset[str | None] = frozenset()
    open_calls: tuple[tuple[Entry, bool], ...] = ()
    """Each with whether it was kept open."""


def reusing_old_turns(
    memo: dict[Hashable, Any],
    key: Hashable,
    rule: Rule,
    window: list[Entry],
    conditions: Conditions,
) -> list[Entry]:
    """The same as `rule(window, conditions)`, if turns that share no id and no link do not affect
    each other under the rule. `key` stands for all else that the result depends on."""
    last, keep_open = last_question(window) or 0, conditions.keep_open
    done: _Done = memo.get(key) or _Done()
    count = len(done.entries)
    if count and (
        count > last
        or window[count].kind is not Kind.USER
        or window[:count] != done.entries
        or any(keep_open(call) != kept for call, kept in done.open_calls)
    ):
        done, count = _Done(), 0
    finished, current = window[count:last], window[last:]
    names = _names(finished)
    if not done.names.isdisjoint(names):
        done, finished, names = _Done(), window[:last], _names(window[:last])
    if finished:
        calls = ((finished[call], keep_open(finished[call])) for call in open_calls(finished))
        valid = [*done.valid, *rule(finished, replace(conditions, is_latest=False))]
        done = memo[key] = _Done(
            window[:last], valid, done.names | names, (*done.open_calls, *calls)
        )
    if done.names.isdisjoint(_names(current)):
        return [*done.valid, *rule(current, conditions)]
    return rule(window, conditions)


def _names(entries: Sequence[Entry]) -> set[str | None]:
    return {name for e in entries for name in (e.name, e.caller, *e.opens, *e.closes)} - {None}
