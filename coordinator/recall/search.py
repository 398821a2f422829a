"""One search: bring the index up to the stored head, rank, and read the hits afresh.

The first 2,000 characters and 64 terms of a query count, and a path or an error code also counts as
a phrase. If the words are common, about 1,000 items are scored. Writes do no indexing. A session
that alone passes `Limits.search_bytes` keeps no index, so each search reads all of it.

For the tools, `Policy.input_filter` runs before indexing and again on the results, so the model
cannot find an item by a word that it removes. It gets about 500 items at a time, each output with
its call. What it adds or merges is left out, and if it fails the model is told that the history
cannot be read.
"""

from collections.abc import Sequence
from functools import partial

from coordinator.core import spans
from coordinator.recall.index import Index
from coordinator.recall.ranking import CANDIDATES, Matches, best
from coordinator.recall.sources import Source
from coordinator.recall.views import Page
from coordinator.runtime.replica import PAGE_ROWS


async def search(source: Source, terms: Sequence[str], limit: int) -> tuple[list[int], Page]:
    """The ids of the hits, best first, and a page that holds them."""
    for _ in range(2):
        hashes = await _rank(source, terms, limit)
        page = await source.read(spans.of(hashes))
        same = [id for id in hashes if hash(page.texts.get(id)) == hashes[id]]
        if len(same) == len(hashes):
            break
        # The session changed under us, or the filter no longer does what it did.
        source.shelf.drop((source.session_id, source.for_model))
    return same, page


async def _rank(source: Source, terms: Sequence[str], limit: int) -> dict[int, int]:
    """The hash of each hit's text, best first."""
    shelf = source.shelf
    slot = shelf.take((source.session_id, source.for_model))
    await source.engine.registry.flush(source.session_id)
    earlier = Matches([set() for _ in terms], [0] * len(terms), {})
    hashes: dict[int, int] = {}

    def collect(index: Index) -> None:
        matches, more = index.matches(terms)
        earlier.absorb(matches)
        hashes.update(more)

    def finish(index: Index) -> dict[int, int]:
        if earlier.lengths:
            collect(index)
            return {id: hashes[id] for id in best(earlier, limit)}
        matches, known = index.matches(terms, max(limit, 2 * CANDIDATES))
        return {id: known[id] for id in best(matches, limit)}

    async with slot.lock:
        page, index = await source.read(), slot.index
        lacking = await shelf.run(partial(index.update, page))
        shelf.weigh(slot)
        while lacking:
            wanted = spans.part(lacking, 0, PAGE_ROWS)
            page = await source.read(wanted)
            if not page.view.continues(index.view, index.ids) and shelf.holds(slot):
                shelf.drop(slot.key)  # starting again at each deletion might never end
            if not shelf.holds(slot):
                # Keep only what matches, and go on a page at a time.
                await shelf.run(partial(collect, index))
                index = Index()
            await shelf.run(partial(index.update, page))
            shelf.weigh(slot)
            lacking = spans.minus(lacking, wanted)
        return await shelf.run(partial(finish, index))
