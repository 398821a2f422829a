"""The last resort, which needs no model: a shorter copy of a request.

Large outputs give way to previews, and then the oldest turns to a notice. The instructions and
the live request always stay, and the summary and the latest round go last.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from coordinator.core import spans
from coordinator.dialects.envelopes import entry_of
from coordinator.dialects.writing import ACKNOWLEDGEMENT
from coordinator.items.entry import NO_ID, PINNED, SHORTENED, UNSAVED, Entry, Kind, tokens_of
from coordinator.items.pairing import last_question, seams
from coordinator.requests.clipping import preview, without_media

PREVIEW_TOKENS = 500
NOTICE_TOKENS = 100
STEPS = 4
"""Room is made a quarter of the context at a time, so the next few requests start the same way."""


class Shortened:
    """A request on its way to fitting."""

    def __init__(self, entries: Sequence[Entry], has_question: bool) -> None:
        self._entries = list(entries)
        self.tokens = tokens_of(entries)
        self.omitted: set[int] = set()
        users = [at] if (at := last_question(entries)) is not None else []
        self._live = users[-1] if users else len(entries)
        self._kept = {i for i, e in enumerate(entries) if e.kind in PINNED}
        self._kept.update(users[-1:] * has_question)
        bounds = [0, *seams(entries), len(entries)]
        self._latest = range(max(bounds[-2], self._live + 1 if users else 0), len(entries))
        # Whole turns before the live one, and whole rounds within it.
        starts = [
            at for at in bounds[:-1] if at > self._live or not at or entries[at].kind is Kind.USER
        ]
        units = (range(*pair) for pair in pairwise([*starts, self._latest.start]))
        self._units = sorted(units, key=self._holds_summary)

    def _holds_summary(self, unit: range) -> bool:
        return any(self._entries[index].id < 0 for index in unit)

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
            self._entries[index] = without_media(self._entries[index])
        self.tokens = tokens_of(self._entries)
        return bool(chosen)

    def preview_outputs(self, larger_than: int) -> None:
        for index, entry in enumerate(self._entries):
            if entry.kind is Kind.OUTPUT and entry.tokens > larger_than:
                self._preview([index], min(larger_than, PREVIEW_TOKENS), room=0)

    def fit_latest(self, room: int) -> None:
        """Preview what would not fit even if all the history were folded."""
        needed = (self._entries[index] for index in self._kept.union(self._latest))
        spare = self.tokens - tokens_of(needed) - NOTICE_TOKENS
        self._preview(self._latest, min(PREVIEW_TOKENS, room // 8), room + spare)

    def fit(self, room: int) -> None:
        if self.tokens <= room:
            return
        step = max(room // STEPS, 1)
        goal = self.tokens - -(-(self.tokens - room) // step) * step
        size = min(PREVIEW_TOKENS, room // 8)
        older = [index for unit in self._units for index in unit]
        outputs = [index for index in older if self._entries[index].kind is Kind.OUTPUT]
        self._preview(outputs, size, goal)
        self._preview((i for i in older if self._entries[i].tokens > step), size, goal)
        if self.tokens <= room:
            return
        self.tokens += NOTICE_TOKENS
        for unit in self._units:
            self._omit(unit, room if self._holds_summary(unit) else goal)
        self._preview(self._latest, 0, room)
        self._omit(self._latest, room)

    def _preview(self, indexes: Iterable[int], size: int, room: int) -> None:
        """The largest first, and of equal ones the oldest."""
        for index in sorted(indexes, key=lambda index: -self._entries[index].tokens):
            entry = self._entries[index]
            if self.tokens <= room or entry.tokens <= size:
                return
            if index not in self._kept and entry.id >= 0:
                self._entries[index] = preview(entry, size)
                self.tokens += self._entries[index].tokens - entry.tokens

    def _omit(self, unit: range, room: int) -> None:
        if self.tokens > room:
            gone = set(unit) - self._kept
            self.omitted |= gone
            self.tokens -= tokens_of(self._entries[index] for index in gone)

    def entries(self) -> list[Entry]:
        kept = [e for index, e in enumerate(self._entries) if index not in self.omitted]
        if not self.omitted:
            return kept
        # The notice is a turn of its own, for models that want the roles to alternate.
        after = (i for i in range(min(self.omitted), self._live) if i not in self.omitted)
        at = next((i for i in after if self._entries[i].kind is Kind.USER), self._live)
        at -= sum(index < at for index in self.omitted)
        return [*kept[:at], *self._notice(), *kept[at:]]

    def _notice(self) -> list[Entry]:
        ids = [id for index in self.omitted if 0 < (id := self._entries[index].id) < UNSAVED]
        where = f" They are stored as history items {min(ids)} to {max(ids)}." if ids else ""
        text = (
            f"[{len(self.omitted):,} earlier items of this conversation are left out here, to fit "
            f"the context.{where} This is a notice, not a request.]"
        )
        said = (
            {"role": "user", "content": text},
            {"role": "assistant", "content": ACKNOWLEDGEMENT},
        )
        notice = [entry_of(item, NO_ID) for item in said]
        for entry in notice:
            entry.traits |= SHORTENED
        return notice
