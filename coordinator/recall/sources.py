"""Read items for the application, which gets them all, or for the model, which does not."""

from collections.abc import Iterable, Sequence
from functools import partial

import attrs

from coordinator.core import spans
from coordinator.core.records import Head
from coordinator.core.spans import Spans
from coordinator.dialects.encoding import encode_items
from coordinator.engine import Engine
from coordinator.items.bodies import items_of
from coordinator.items.entry import Entry, Kind
from coordinator.policy import InputFilter
from coordinator.recall.shelf import Shelf
from coordinator.recall.texts import text_of, without_recall
from coordinator.recall.views import Page, View
from coordinator.requests.coverage import judge
from coordinator.runtime.reading import Snapshot, read_rows

MARGIN = 8
"""Items on each side of those wanted, since a filter may judge an item by its neighbours."""
REACH = 256
"""How far before an output we look for its call."""


@attrs.frozen
class Source:
    engine: Engine
    session_id: str
    for_model: bool = False
    input_filter: InputFilter | None = None

    @property
    def shelf(self) -> Shelf:
        return Shelf.of(self.engine)

    def view(self, head: Head) -> View:
        if self.for_model:
            return View.of_model(head, self.input_filter)
        return View.of_application(head)

    async def read(self, wanted: Spans = ()) -> Page:
        """As of the stored head. Raises `CompactionError` if the filter fails."""
        margin = MARGIN if self.for_model else 0
        near = _widened(wanted, margin, margin)

        def nearby(known: Snapshot) -> Spans:
            return spans.common(near, known.head.log.ids)

        def with_calls(known: Snapshot) -> Spans:
            ids = nearby(known)
            orphans = _orphans(known.entries(spans.members(ids))) if self.for_model else ()
            behind = _widened(spans.common(orphans, wanted), REACH, 0)
            return spans.union(ids, spans.common(behind, known.head.log.ids))

        def forms(known: Snapshot) -> Spans:
            ids, keys = with_calls(known), self.view(known.head).forms
            return spans.of(key for id, key in keys.items() if spans.holds(ids, id))

        stored = await read_rows(self.engine.store, self.session_id, nearby, with_calls, forms)
        view = self.view(stored.head)
        keys = (view.forms.get(id, id) for id in spans.members(with_calls(stored)))
        entries, ids = stored.entries(keys), spans.common(wanted, view.ids)
        if not ids:
            return Page(view)
        if self.for_model:
            entries = await self.shelf.run(partial(_allowed, entries, view))
        if self.input_filter is not None:
            entries = await self._filtered(entries, self.input_filter)
        return await self.shelf.run(partial(_page, view, ids, entries, stored))

    async def _filtered(self, entries: list[Entry], input_filter: InputFilter) -> list[Entry]:
        """What the filter leaves of each. What it makes that stands for no one item has no id."""
        what, engine, run = "Policy.input_filter", self.engine, self.shelf.run
        # A filter may know a secret output only by its call.
        orphans = _orphans(entries)
        given = [entry for entry in entries if not spans.holds(orphans, entry.id)]
        output = await engine.hooks.call(what, input_filter, await run(partial(items_of, given)))
        _, numbered = await engine.hooks.guarded(
            what,
            lambda: run(lambda: judge(given, encode_items(output, engine.limits), lambda _: ())),
        )
        return numbered


def _allowed(entries: Sequence[Entry], view: View) -> list[Entry]:
    return [entry for entry in without_recall(entries) if spans.holds(view.ids, entry.id)]


def _page(view: View, ids: Spans, entries: Sequence[Entry], stored: Snapshot) -> Page:
    chosen = {entry.id: entry for entry in entries if spans.holds(ids, entry.id)}
    texts = {id: text for id in sorted(chosen) if (text := text_of(chosen[id]))}
    times = {original.id: original.time for original in stored.entries(texts)}
    return Page(view, ids, chosen, texts, times)


def _widened(ids: Spans, before: int, after: int) -> Spans:
    wide: Spans = ()
    for start, stop in spans.ranges(ids):
        wide = spans.add(wide, start - before, stop + after)
    return wide


def _orphans(entries: Iterable[Entry]) -> Spans:
    """The outputs whose calls are not among the entries."""
    opened: set[str] = set()
    orphans = []
    for entry in entries:
        opened.update(entry.opens)
        if entry.kind is Kind.OUTPUT and not opened.issuperset(entry.closes):
            orphans.append(entry.id)
    return spans.of(orphans)
