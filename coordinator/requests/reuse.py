"""Make only the new turns of a window valid, where the older ones were for an earlier request."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from coordinator.dialects.protocol import Conditions, Rule
from coordinator.items.entry import Entry, Kind
from coordinator.items.pairing import last_question, open_calls


class _Turns(NamedTuple):
    """Whole turns, and what the rule made of them."""

    entries: list[Entry]
    valid: list[Entry]
    names: set[str | None]
    """Their ids and links, with those that the rule made up."""
    open_calls: list[tuple[Entry, bool]]
    """Each with whether it was kept open."""

    def still_begin(self, window: list[Entry], last: int, conditions: Conditions) -> bool:
        """`last` is the index of the window's last question."""
        count = len(self.entries)
        return (
            count <= last
            and window[count].kind is Kind.USER
            and window[:count] == self.entries
            and all(conditions.keep_open(call) == kept for call, kept in self.open_calls)
        )


def reusing_old_turns(
    memo: dict[Hashable, Any],
    key: Hashable,
    rule: Rule,
    window: list[Entry],
    conditions: Conditions,
) -> list[Entry]:
    """The same as `rule(window, conditions)`, if turns that share no id and no link do not affect
    each other under the rule. `key` stands for all else that the result depends on."""
    if not (last := last_question(window)):
        return rule(window, conditions)
    old: _Turns | None = memo.get(key)
    if old is None or not old.still_begin(window, last, conditions):
        old = memo[key] = _finished(window[:last], rule, conditions)
    elif len(old.entries) < last:
        new = _finished(window[len(old.entries) : last], rule, conditions)
        old = memo[key] = (
            _joined(old, new)
            if old.names.isdisjoint(new.names)
            else _finished(window[:last], rule, conditions)
        )
    if old.names.isdisjoint(_names(live := window[last:])):
        valid = rule(live, conditions)
        if old.names.isdisjoint(_names(valid)):
            return old.valid + valid
    return rule(window, conditions)


def _finished(entries: list[Entry], rule: Rule, conditions: Conditions) -> _Turns:
    valid = rule(entries, replace(conditions, is_latest=False))
    calls = [(entries[at], conditions.keep_open(entries[at])) for at in open_calls(entries)]
    return _Turns(entries, valid, _names(entries) | _names(valid), calls)


def _joined(old: _Turns, new: _Turns) -> _Turns:
    return _Turns(
        old.entries + new.entries,
        old.valid + new.valid,
        old.names | new.names,
        old.open_calls + new.open_calls,
    )


def _names(entries: Sequence[Entry]) -> set[str | None]:
    return {name for e in entries for name in (e.name, e.caller, *e.opens, *e.closes)} - {None}
