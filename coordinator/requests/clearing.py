"""Send stubs in place of old tool outputs and long arguments, which the model can recall.

Only the request changes. The window keeps the originals, so a summary and the recall tools get
them, and the head keeps one id, so every worker sends the same bytes.

Each move of that id costs the prompt cache from the first new stub on. So it moves rarely and far,
and more readily when the cache has expired anyway.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from coordinator.core import spans
from coordinator.core.cuts import start_of_recent
from coordinator.core.records import Cleared, Head
from coordinator.dialects.protocol import dialect_for
from coordinator.items.entry import LEFT_OUT, Entry, Kind, tokens_of
from coordinator.policy import Policy
from coordinator.requests.request import Target
from coordinator.requests.stubs import STUB_TOKENS, stub

READ_TOOL_OPENING = "Read a history item by its id"
"""Starts the description of our tool. A user's own tool might share its name."""

# As shares of the policy's trigger.
CLEARS_AT = 1 / 2
LEAST_SAVING = 1 / 5
LEAST_FREE_SAVING = 1 / 8
"""When the cache has expired. Even then the next summary has to read the originals in full."""

SHARE_OF_REWRITE = 1 / 2
"""A cached token costs a tenth, so such a saving pays for the rewrite in about twenty requests."""


def can_recall(described: Iterable[object]) -> bool:
    """From a request's tools, in whatever types they come."""
    return any(READ_TOOL_OPENING in str(tool) for tool in described)


def compacts_on_the_server(options: Mapping[str, Any]) -> bool:
    """The service's own summary would then be made of stubs."""
    places = (options, options.get("extra_body") or {}, options.get("extra_args") or {})
    return any(
        "context_management" in str(name) and place[name] for place in places for name in place
    )


def is_wanted(policy: Policy, target: Target) -> bool:
    """By default only where the model can get it all back, which `input_filter` may prevent."""
    if policy.clear is not None:
        return policy.clear
    return target.can_recall and policy.shorten and policy.input_filter is None


def redacted(head: Head) -> spans.Spans:
    """The ids of what a filter has changed. A filter that follows us must get these whole: it would
    not know a name in a stub, or half a passage, for what it takes out."""
    return spans.of(id for id, form in head.marks.forms.items() if not form.ours)


class Clearing:
    """What each entry of a window would be as a stub."""

    def __init__(
        self, window: list[Entry], head: Head, memo: dict[Hashable, Any], kept: spans.Spans
    ) -> None:
        """`kept` has the ids of the calls and outputs that must stay whole."""
        self._window, self._memo = window, memo
        # A stub must lead somewhere, and the recall tools give only what some request has shown.
        marks, unfolded = head.marks, spans.within(head.log.ids, head.checkpoints.cut)
        private = spans.union(marks.withheld, spans.union(marks.unseen, marks.appended))
        self._recallable = spans.minus(unfolded, spans.union(private, kept))

    def next(self, known: int, trigger: int, target: Target) -> tuple[list[Entry], Cleared]:
        """The window with stubs below the id `known`, or below a later one if that pays."""
        window, now = self._below(known)
        if target.is_cached and tokens_of(window) + target.fixed < trigger * CLEARS_AT:
            return window, now
        further, then = self._below(max(known, self._after_old_items(trigger)))
        least = trigger * LEAST_FREE_SAVING
        if target.is_cached:
            # A cache that holds only what was marked has no entry where the new stubs begin.
            start = 0 if dialect_for(target.apis).with_cache_markers else known
            rewritten = tokens_of(entry for entry in further if entry.id >= start)
            least = max(trigger * LEAST_SAVING, rewritten * SHARE_OF_REWRITE)
        return (further, then) if then.saved - now.saved >= least else (window, now)

    def _below(self, stop: int) -> tuple[list[Entry], Cleared]:
        window, saved = list(self._window), 0
        ids = spans.within(self._recallable, stop=stop)
        for index, entry in enumerate(window if ids else ()):
            if _may_shrink(entry) and spans.holds(ids, entry.id):
                window[index] = self._stub(entry)
                saved += entry.tokens - window[index].tokens
        return window, Cleared(stop, saved)

    def _stub(self, entry: Entry) -> Entry:
        shorter: Entry
        source, shorter = self._memo.get(key := ("stub", entry.id, entry.kind), (None, entry))
        if source is None or source.body != entry.body:
            self._memo[key] = (entry, shorter := stub(entry))
        return shorter

    def _after_old_items(self, trigger: int) -> int:
        """An id, or zero if there are none."""
        old = self._window[: start_of_recent(self._window, trigger)]
        return max((e.id for e in old if spans.holds(self._recallable, e.id)), default=-1) + 1


def _may_shrink(entry: Entry) -> bool:
    is_tools = entry.kind in (Kind.CALL, Kind.OUTPUT) and not entry.traits & LEFT_OUT
    return is_tools and entry.tokens > 2 * STUB_TOKENS
