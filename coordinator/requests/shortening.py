"""The last resort, which needs no model: a shorter copy of a request.

Large outputs give way to previews, and then the oldest turns to a notice. The instructions and
the turn's own input always stay, and so does the task that it steers, if there is room. The summary
and the latest round go last, and the notice names any call of the live turn that goes.
The calls of `Policy.keep_latest` outlast even the summary.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from coordinator.core import spans
from coordinator.core.cuts import marked
from coordinator.dialects.parts import ToolCall, every
from coordinator.dialects.reading import content_of
from coordinator.items.bodies import encode_json
from coordinator.items.entry import MODEL_MADE, SHORTENED, UNSAVED, Entry, Kind, tokens_of
from coordinator.items.pairing import last_question, pinned, seams
from coordinator.requests.clipping import fair_share, preview, without_media
from coordinator.requests.latest import NO_CALLS, KeptIds
from coordinator.requests.our_messages import notice
from coordinator.requests.task import task_behind

PREVIEW_TOKENS = 500
NOTICE_TOKENS = 120
STEPS = 4
"""Room is made a quarter of the context at a time, so the next few requests start the same way."""


class _Units(NamedTuple):
    """The indexes that are left out together, in the order in which they go."""

    old: list[Sequence[int]]
    """Whole turns, and then the rounds of the turn before the live one."""
    last_exchange: list[Sequence[int]]
    """That turn's question and answer, which the live question most likely refers to."""
    live_rounds: list[Sequence[int]]
    summaries: list[Sequence[int]]
    latest_round: range


def _preview_size(room: int) -> int:
    return min(PREVIEW_TOKENS, room // 8)


def _is_summary(entry: Entry) -> bool:
    """A run holds its own server-side summary without an id."""
    return entry.id < 0 or entry.kind is Kind.COMPACTION


def _units(entries: Sequence[Entry], live: int) -> _Units:
    def starts_unit(at: int) -> bool:
        if entries[at].kind is Kind.USER:
            return True
        if _is_summary(entries[at]):
            return not _is_summary(entries[at - 1])
        return at > live or _is_summary(entries[at - 1])

    bounds = seams(entries)
    starts = sorted({0, live + 1, *filter(starts_unit, bounds)})
    units = _Units([], [], [], [], range(starts[-1], len(entries)))
    for start, stop in pairwise(starts):
        turns = units.old if start < live else units.live_rounds
        (units.summaries if _is_summary(entries[start]) else turns).append(range(start, stop))
    if units.old:
        turn, exchange = units.old.pop(), list[int]()
        for start, stop in pairwise(sorted({turn[0], turn[-1] + 1, *set(turn) & set(bounds)})):
            if any(entry.closes for entry in entries[start:stop]):
                units.old.append(range(start, stop))
            else:
                exchange += range(start, stop)
        units.last_exchange.append(exchange)
    return units


class Shortened:
    """A request on its way to fitting."""

    def __init__(
        self, entries: Sequence[Entry], input: Sequence[int], latest: KeptIds = NO_CALLS
    ) -> None:
        """`input` has the indexes of what the user gave for this turn."""
        self._entries = list(entries)
        self._originals = entries
        self.tokens = tokens_of(entries)
        self.omitted: set[int] = set()
        asked = input[0] if input else last_question(entries)
        # A summary may stand for the question. All the rounds are then the live turn's.
        self._live = -1 if asked is None else asked
        self._kept = {*pinned(entries), *input}
        self._units = _units(entries, self._live)
        self._latest = latest
        self._whole = set(marked(entries, latest.own))
        """Not previewed, as long as anything else will do."""
        self._spared = set(marked(entries, latest.needed))
        """Not left out, likewise."""

    @property
    def previewed(self) -> int:
        return sum(
            bool(entry.traits & SHORTENED) and index not in self.omitted
            for index, entry in enumerate(self._entries)
        )

    def drop_media(self, ids: spans.Spans) -> bool:
        """False if it holds none of those entries."""
        chosen = [index for index, entry in enumerate(self._entries) if spans.holds(ids, entry.id)]
        for index in chosen:
            self._put(index, without_media(self._entries[index]))
        self._originals = list(self._entries)
        return bool(chosen)

    def preview_outputs(self, larger_than: int | None) -> None:
        for index, entry in enumerate(self._entries):
            is_output = entry.kind is Kind.OUTPUT and index not in self._whole
            if larger_than and is_output and entry.tokens > larger_than:
                self._put(index, preview(entry, min(larger_than, PREVIEW_TOKENS)))

    def fit_latest(self, room: int) -> None:
        """Preview what would not fit even if all the history were folded."""
        if tokens_of(self._entries[i] for i in self._kept | self._whole) + NOTICE_TOKENS > room:
            self._whole, self._spared = set(), set()  # they cannot stay, whatever else goes
        latest = self._units.latest_round
        needed = (self._entries[index] for index in self._kept.union(latest, self._whole))
        spare = self.tokens - tokens_of(needed) - NOTICE_TOKENS
        self._preview(latest, _preview_size(room), room + spare)

    def fit(self, room: int) -> None:
        if self.tokens <= room:
            return
        self._keep_the_task(room)
        step, units = max(room // STEPS, 1), self._units
        goal = self.tokens - -(-(self.tokens - room) // step) * step
        size, older = _preview_size(room), range(units.latest_round.start)
        self._preview(self._outputs(older), size, goal)
        self._preview((i for i in older if self._entries[i].tokens > step), size, goal)
        if self.tokens <= room:
            return
        self.tokens += NOTICE_TOKENS
        self._omit(units.old, goal)
        self._omit(units.last_exchange, room)
        self._preview(self._outputs(i for unit in units.live_rounds for i in unit), 0, goal)
        if self.tokens > room:
            self._omit(units.live_rounds, goal)
        self._omit(reversed(units.summaries), room)
        self._give_up_latest_calls(room)
        self._share(units.latest_round, room)
        self._omit([units.latest_round], room)

    def _keep_the_task(self, room: int) -> None:
        """It may take half of what the input and the instructions leave."""
        left = room - NOTICE_TOKENS - tokens_of(self._entries[index] for index in self._kept)
        self._kept.update(task_behind(self._entries, self._live, left // 2))

    def _give_up_latest_calls(self, room: int) -> None:
        units, spared = self._units, self._spared
        self._whole, self._spared = set(), set()
        self._preview(spared, _preview_size(room), room)
        older = (*units.old, *units.last_exchange, *units.live_rounds)
        self._omit((unit for unit in older if not spared.isdisjoint(unit)), room)

    def _outputs(self, indexes: Iterable[int]) -> list[int]:
        return [index for index in indexes if self._entries[index].kind is Kind.OUTPUT]

    def _preview(self, indexes: Iterable[int], size: int, room: int) -> None:
        """The largest first, and of equal ones the oldest."""
        for index in sorted(indexes, key=lambda index: -self._entries[index].tokens):
            entry = self._entries[index]
            if self.tokens <= room or entry.tokens <= size:
                return
            if not (index in self._kept or index in self._whole or _is_summary(entry)):
                self._put(index, preview(self._originals[index], size))

    def _share(self, indexes: Sequence[int], room: int) -> None:
        """Every call stays, and their results share what room there is."""
        outputs = self._outputs(indexes)
        self._preview(set(indexes).difference(outputs), 0, room)
        sizes = [self._entries[index].tokens for index in outputs]
        share = fair_share(sizes, sum(sizes) - (self.tokens - room))
        for index in outputs:
            if self._entries[index].tokens > share:
                self._put(index, preview(self._originals[index], share - 1, shortest=0))

    def _put(self, index: int, entry: Entry) -> None:
        self.tokens += entry.tokens - self._entries[index].tokens
        self._entries[index] = entry

    def _omit(self, units: Iterable[Sequence[int]], room: int) -> None:
        for unit in units:
            if self.tokens > room:
                gone = set(unit) - self._kept - self._spared - self.omitted
                self.omitted |= gone
                self.tokens -= tokens_of(self._entries[index] for index in gone)

    def entries(self) -> list[Entry]:
        kept = [e for index, e in enumerate(self._entries) if index not in self.omitted]
        if not self.omitted:
            return kept
        # The notice is a turn of its own, so it goes before the next question or spared call.
        first = min(self.omitted)
        after = (i for i in range(first, self._live) if i not in self.omitted)
        place = first if self._live < 0 else self._live
        at = next((i for i in after if self._opens_a_round(i)), place)
        at -= sum(index < at for index in self.omitted)
        return [*kept[:at], *notice(self._notice()), *kept[at:]]

    def _opens_a_round(self, index: int) -> bool:
        entry = self._entries[index]
        is_spared = entry.kind in MODEL_MADE and spans.holds(self._latest.needed, entry.id)
        return entry.kind is Kind.USER or (is_spared and index - 1 in self.omitted)

    def _notice(self) -> str:
        ids = [id for index in self.omitted if 0 < (id := self._entries[index].id) < UNSAVED]
        where = f" They are stored as history items {min(ids)} to {max(ids)}." if ids else ""
        live = (self._entries[index] for index in sorted(self.omitted) if index > self._live)
        calls = Counter(c.name[:64] for e in live for c in every(ToolCall, content_of(e).parts))
        listed = encode_json(dict(calls)).decode()
        made = f" Calls already made for the next message: {listed}." if calls else ""
        return (
            f"[{len(self.omitted):,} earlier items of this conversation are left out here, to fit "
            f"the context.{where}{made} This is a notice, not a request.]"
        )
