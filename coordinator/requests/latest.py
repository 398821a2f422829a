"""The calls that stay whole, with their outputs, wherever the rest of a history is made smaller."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from coordinator.core import spans
from coordinator.core.records import Head
from coordinator.core.spans import Spans
from coordinator.dialects.parts import ToolCall, every
from coordinator.dialects.reading import content_of
from coordinator.items.bodies import encode_json
from coordinator.items.entry import Entry, tokens_of
from coordinator.items.pairing import pair_calls, partners_in, reached_from
from coordinator.policy import Policy

CONTEXT_SHARE = 1 / 3
"""Calls that would take more of the model's context, or of the compactor's, are only summarised.
Otherwise no summary could make room, and the session would be shortened for good."""

# A followed history may be a framework's, whose own tools keep their state in it.
_TO_DO_LISTS = (
    "write_todos",  # LangChain
    # pydantic-ai's harness. Each of these returns the whole plan.
    *("write_plan", "add_task", "update_task_status", "update_task_statuses", "remove_task"),
    *("add_subtask", "set_dependency"),
)
_LOADERS = ("load_capability", "search_tools")
"""pydantic-ai declares a deferred tool only while the request holds the call that loaded it."""


class KeptCall(NamedTuple):
    """Indexes into a window."""

    own: set[int]
    """The call and its output."""
    needed: set[int]
    """With what they cannot be sent without, such as reasoning and the outputs of other calls."""


class KeptIds(NamedTuple):
    """The same for all the calls together, by id."""

    own: Spans = ()
    needed: Spans = ()


NO_CALLS = KeptIds()


class KeptTools(NamedTuple):
    latest: tuple[str, ...] = ()
    each: tuple[str, ...] = ()
    """A call of one of these is superseded only by another with the same arguments."""

    @classmethod
    def of(cls, policy: Policy, head: Head) -> "KeptTools":
        if head.followed is None:
            return cls(policy.keep_latest)
        return cls((*policy.keep_latest, *_TO_DO_LISTS), _LOADERS)

    def calls_in(self, entries: Sequence[Entry]) -> list[KeptCall]:
        """Those that have an output and that no later one supersedes, newest first."""
        calls = list(self._named(entries))
        if not calls:
            return []
        outputs: dict[tuple[int, str], list[int]] = defaultdict(list)
        for index, output, link in pair_calls(entries).answered:
            outputs[index, link].append(output)
        latest: dict[tuple[str, str], set[int]] = {}
        for index, call in reversed(calls):
            if answers := outputs[index, call.link]:
                subject = call.name, call.arguments_text if call.name in self.each else ""
                latest.setdefault(subject, {index, *answers})
        partners = partners_in(entries)
        return [KeptCall(own, reached_from(own, partners)) for own in latest.values()]

    def ids_in(self, entries: Sequence[Entry]) -> KeptIds:
        calls = self.calls_in(entries)
        own = (entries[index].id for call in calls for index in call.own)
        needed = (entries[index].id for call in calls for index in call.needed)
        return KeptIds(spans.of(filter(None, own)), spans.of(filter(None, needed)))

    def _named(self, entries: Sequence[Entry]) -> Iterator[tuple[int, ToolCall]]:
        if not (names := (*self.latest, *self.each)):
            return
        # Searching the JSON first spares us parsing every call.
        mentions = re.compile(b"|".join(re.escape(encode_json(name)) for name in names)).search
        for index, entry in enumerate(entries):
            if entry.opens and mentions(entry.body):
                parts = every(ToolCall, content_of(entry).parts)
                yield from ((index, call) for call in parts if call.name in names)


def carried_calls(window: Sequence[Entry], stop: int, policy: Policy, head: Head) -> set[int]:
    """The indexes to keep when the service's own summary takes the place of `window[:stop]`."""
    room, carry = (policy.context_tokens or math.inf) * CONTEXT_SHARE, set[int]()
    for call in KeptTools.of(policy, head).calls_in(window):
        more = carry | call.needed
        if max(call.needed) < stop and tokens_of(window[index] for index in more) <= room:
            carry = more
    return carry
