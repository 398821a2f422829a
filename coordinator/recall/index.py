"""An FTS5 index in memory. Its calls block, and may come from any thread."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import closing

import apsw
import msgspec

from coordinator.core import spans
from coordinator.core.spans import HIGHEST, LOWEST, Spans
from coordinator.recall.ranking import Matches, best
from coordinator.recall.views import Page, View
from coordinator.recall.words import TOKENIZER, expression_of, indexable

EMPTY_BYTES = 2**17
"""A connection with its schema and statements."""
ITEM_BYTES = 250
"""What we hold for each item outside SQLite."""

_decode_ids = msgspec.json.Decoder(list[int]).decode


class Table:
    """Each call is one step of one statement, so SQLite works without Python's lock."""

    def __init__(self) -> None:
        self._db = apsw.Connection(":memory:")
        self._db.execute(
            "CREATE VIRTUAL TABLE texts USING "
            f"""fts5(text, content='', contentless_delete=1, tokenize="{TOKENIZER}")"""
        )
        self._lengths: dict[int, int] = {}
        self._last = 0
        self._counted: dict[str, tuple[int, int]] = {}
        """For each common term, how many hold it up to an id. Counting is most of its cost."""

    def add(self, texts: Mapping[int, str]) -> None:
        self._db.execute(
            "INSERT INTO texts(rowid, text) SELECT CAST(key AS INTEGER), value FROM json_each(?)",
            [msgspec.json.encode({id: indexable(text) for id, text in texts.items()}).decode()],
        )
        self._lengths.update((id, len(text)) for id, text in texts.items())
        if texts and min(texts) <= self._last:
            self._counted.clear()
        self._last = max([self._last, *texts])

    def remove(self, ids: Spans) -> None:
        held = [(id,) for id in spans.members(ids) if self._lengths.pop(id, None)]
        self._db.executemany("DELETE FROM texts WHERE rowid = ?", held)
        if held:
            self._counted.clear()

    def matches(self, terms: Sequence[str], most: int = HIGHEST) -> Matches:
        """Of a term with more than `most` holders, only those that could rank well: the newest,
        those with a rare term too, and the newest with other common terms too."""
        wanted = [f"({expression_of(term)})" for term in terms]
        counts = [self._count(expression, most) for expression in wanted]
        holders = [set(self._newest(expression, most)) for expression in wanted]
        rare = " OR ".join(w for w, count in zip(wanted, counts, strict=True) if 0 < count <= most)
        together: list[int] = []
        for count, term in sorted((count, term) for term, count in enumerate(counts)):
            if count <= most:
                continue
            if rare:
                holders[term].update(self._newest(f"({rare}) AND {wanted[term]}", HIGHEST))
            joined = [*together, term]
            if ids := self._newest(" AND ".join(wanted[other] for other in joined), most // 4):
                together = joined
                for other in joined:
                    holders[other].update(ids)
        return Matches(holders, counts, self._lengths)

    def _count(self, expression: str, most: int) -> int:
        known, last = self._counted.get(expression, (0, LOWEST))
        newer = "SELECT count(*) FROM texts(?) WHERE rowid > ?"
        count: int = known + self._db.execute(newer, [expression, last]).get
        if count > most:
            self._counted[expression] = (count, self._last)
        return count

    def _newest(self, expression: str, most: int) -> list[int]:
        rows = "SELECT rowid AS id FROM texts(?) ORDER BY rowid DESC LIMIT ?"
        found = self._db.execute(f"SELECT json_group_array(id) FROM ({rows})", [expression, most])
        return _decode_ids(found.get)

    def size(self) -> int:
        pages: int = self._db.pragma("page_count") * self._db.pragma("page_size")
        return EMPTY_BYTES + pages + ITEM_BYTES * len(self._lengths)

    def close(self) -> None:
        self._db.close()


class Index:
    """Some or all of one view of one session."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # a cancelled search leaves its thread running
        self._table: Table | None = None
        self._hashes: dict[int, int] = {}
        self.view = View()
        self.ids: Spans = ()
        """Those that it has dealt with, of which some had no text."""
        self.size = 0

    def update(self, page: Page) -> Spans:
        """Take up the page's view and texts. Returns the ids of that view which are yet to come."""
        view = page.view
        with self._lock:
            # A deleted row's words stay in the table, so a deletion costs the whole of it.
            if self._table is None or not view.continues(self.view, self.ids):
                self._table, self._hashes, self.ids = Table(), {}, ()
            stale = spans.common(self.ids, spans.union(view.changes_from(self.view), page.ids))
            self._table.remove(stale)
            self._table.add(page.texts)
            self._hashes.update((id, hash(text)) for id, text in page.texts.items())
            self.view, self.ids = view, spans.union(spans.minus(self.ids, stale), page.ids)
            self.size = self._table.size()
            return spans.minus(view.ids, self.ids)

    def matches(self, terms: Sequence[str], most: int = HIGHEST) -> tuple[Matches, dict[int, int]]:
        """With the hash of each text, by which to tell later whether a hit is still the same."""
        with self._lock:
            assert self._table is not None
            return self._table.matches(terms, most), self._hashes


def best_passage(text: str, terms: Sequence[str], length: int) -> int:
    """Where to start `length` characters, so that the best match is in their middle half."""
    if len(text) <= length:
        return 0
    quarter, starts = length // 4, [0]
    while (start := starts[-1] + quarter) + quarter < len(text):
        starts.append(text.find(" ", start, start + quarter // 4) + 1 or start)
    with closing(Table()) as table:
        # The keys are negative so that the earliest passage wins a tie.
        table.add({-start: text[start : start + 2 * quarter] for start in reversed(starts)})
        [key] = best(table.matches(terms), 1) or [0]
    return max(0, -key - quarter)
