"""Take up a run of the Agents SDK that was paused, perhaps by another process."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.records import Head
from coordinator.errors import SessionCleared
from coordinator.grammars.payloads import fingerprint
from coordinator.items.entry import MODEL_MADE, Entry
from coordinator.requests import sdk
from coordinator.runtime.cycle import Cycle
from coordinator.runtime.engine import Engine
from coordinator.runtime.environment import encode
from coordinator.runtime.reading import read_originals

RunItems = Callable[[], list[Any]]
"""Gives the run's question and all that it has made since, from the state that it resumes."""


async def resume(
    engine: Engine, session_id: str, entries: Sequence[Entry], run_items: RunItems
) -> Cycle:
    """`entries` are what the run goes on with.

    An output whose call is stored shows that this is the run's session. But the Runner may have
    held the call back, and the session may have been deleted and made again meanwhile. Then the
    session must hold something else of the run's.
    """
    cycle = await Cycle.start(engine, session_id, m.Resume(entries))
    reading = cycle.cursor.reading
    if sdk.has_orphans(entries) or reading.head.log.dropped or not (items := run_items()):
        return cycle
    wanted = set(map(fingerprint, await encode(items, engine.limits)))
    if not _holds_any(reading.entries, wanted, reading.certain):
        _, originals = await read_originals(engine.store, session_id, lambda head: head.log.ids)
        search = partial(_holds_any, originals, wanted, reading.certain)
        if not await engine.runtime.compute(originals, search):
            raise SessionCleared("the run that this resumes is no longer in the session")
    return cycle


def _holds_any(stored: Sequence[Entry], wanted: set[bytes], on_record: bool) -> bool:
    """If no unfinished run is on record, a question that has its answer is another run's."""
    return any(
        (on_record or entry.kind in MODEL_MADE or not (following and following.kind in MODEL_MADE))
        and fingerprint(entry) in wanted
        for entry, following in zip_longest(stored, stored[1:])
    )


async def last_originals(engine: Engine, session_id: str, count: int) -> list[Entry]:
    """The Runner compares the session's last items before and after a write that may have failed.
    A compaction in between changes the window, but not the transcript."""

    def choose(head: Head) -> spans.Spans:
        return spans.part(head.log.ids, max(spans.count(head.log.ids) - count, 0))

    await engine.registry.flush(session_id)
    _, entries = await read_originals(engine.store, session_id, choose)
    return entries
