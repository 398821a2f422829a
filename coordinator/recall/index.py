"""An FTS5 index in memory. Its calls block, and may come from any thread."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import closing

import apsw
import msgspec

from coordinator.core import spans
from coordinator.core.spans import Spans
from coordinator.recall.ranking import Matches, best
from coordinator.recall.views import Page, View
from coordinator.recall.words import TOKENIZER, indexable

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

    def add(self, texts: Mapping[int, str]) -> None:
        self._db.execute(
            "INSERT INTO texts(rowid, text) SELECT CAST(key AS INTEGER), value FROM json_each(?)",
            [msgspec.json.encode({id: indexable(text) for id, text in texts.items()}).decode()],
        )
        self._lengths.update((id, len(text)) for id, text in texts.items())

    def remove(self, ids: Spans) -> None:
        held = [(id,) for id in spans.members(ids) if self._lengths.pop(id, None)]
        self._db.executemany("DELETE FROM texts WHERE rowid = ?", held)

    def matches(self, terms: Sequence[str]) -> Matches:
        find = "SELECT json_group_array(rowid) FROM texts(?)"
        holders = [_decode_ids(self._db.execute(find, [f'"{term}"']).get) for term in terms]
        return Matches(holders, self._lengths)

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

    def matches(self, terms: Sequence[str]) -> tuple[Matches, dict[int, int]]:
        """With the hash of each text, by which to tell later whether a hit is still the same."""
        with self._lock:
            assert self._table is not None
            return self._table.matches(terms), self._hashes


def best_passage(text: str, terms: Sequence[str], length: int) -> int | None:
    """Where the `length` characters start that match best. None if the text has no term."""
    starts = [0]
    while starts[-1] + length < len(text):
        middle = starts[-1] + length // 2
        starts.append(text.find(" ", middle, middle + length // 8) + 1 or middle)
    # The keys are negative so that the earliest passage wins a tie.
    with closing(Table()) as table:
        table.add({-start: text[start : start + length] for start in reversed(starts)})
        return next((-id for id in best(table.matches(terms), 1)), None)
