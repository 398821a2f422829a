"""Take up a run of the Agents SDK that was paused, perhaps by another process."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.records import Head
from coordinator.dialects.envelopes import fingerprint
from coordinator.engine import Engine
from coordinator.errors import SessionCleared
from coordinator.items.entry import MODEL_MADE, Entry
from coordinator.requests import sdk
from coordinator.requests.pinning import without_copies
from coordinator.requests.swapping import is_made_up
from coordinator.runtime.environment import encode
from coordinator.runtime.reading import read_everything, read_originals
from coordinator.sending.run import ActiveRun


class SavedRun(NamedTuple):
    """What a resumed run brings with it."""

    input: list[Any]
    """The history that it read, and then its question."""
    made: list[Any]
    unsettled: list[Any]
    """Those of its items that may not be stored yet."""
    handed_off: bool
    """So a handoff's filter may have changed its input, and dropped some of what it made."""


async def resume(
    engine: Engine,
    session_id: str,
    entries: Sequence[Entry],
    load_saved: Callable[[], SavedRun] | None,
) -> ActiveRun:
    """`entries` are what the run goes on with."""
    run = await ActiveRun.start(engine, session_id, m.Resume(entries))
    reading = run.cursor.reading
    if load_saved is None:
        return run
    # An output whose call is stored shows that this is the run's session. But the Runner may have
    # held the call back, and the session may have been deleted and made again meanwhile.
    if not (sdk.has_orphans(entries) or await _belongs(run, load_saved())):
        raise SessionCleared("the run that this resumes is no longer in the session")
    if reading.doubtful and await _is_intact(run, load_saved(), entries):
        run.vouch()
    return run


async def recognise_folded(run: ActiveRun, load_saved: Callable[[], SavedRun]) -> None:
    """The Runner's copy still has the items that were folded under the run. We must know them by
    their ids, or we could not send the summary in their place."""
    engine, reading = run.engine, run.cursor.reading
    if not (reading.is_stale and reading.on_record):
        return
    saved, head = load_saved(), reading.head
    read = spans.within(head.log.ids, stop=reading.run.read)
    read = spans.part(read, max(spans.count(read) - len(saved.input), 0))
    folded = spans.within(spans.union(read, reading.run.own), stop=head.checkpoints.cut)
    wanted = spans.minus(folded, spans.of(entry.id for entry in reading.entries))
    _, originals = await read_originals(
        engine.store, run.session_id, lambda now: spans.common(wanted, now.log.ids)
    )
    copies = [*await encode(saved.input, engine.limits), *await encode(saved.made, engine.limits)]
    run.hand_out(
        await engine.runtime.compute(
            copies, partial(_with_copied, reading.entries, originals, copies)
        )
    )


def _with_copied(held: list[Entry], originals: list[Entry], copies: list[Entry]) -> list[Entry]:
    """`held`, and an original for each other copy. Of identical originals the latest count."""
    spare = Counter(map(fingerprint, copies)) - Counter(map(fingerprint, held))
    found = []
    for entry in reversed(originals):
        spare[fingerprint(entry)] -= 1
        found += [entry] * (spare[fingerprint(entry)] >= 0)
    return sorted([*held, *found], key=lambda entry: entry.id)


async def _belongs(run: ActiveRun, saved: SavedRun) -> bool:
    """Whether the session holds the run's question, or something that the run has made."""
    engine, reading = run.engine, run.cursor.reading
    wanted = await _fingerprints(engine, [*saved.input[-1:], *saved.made])
    cannot_tell = reading.head.log.dropped or (saved.handed_off and reading.head.runs.pauses)
    if cannot_tell or not wanted or _holds_any(reading.entries, wanted, reading.on_record):
        return True
    _, originals = await read_originals(engine.store, run.session_id, lambda head: head.log.ids)
    search = partial(_holds_any, originals, wanted, reading.on_record)
    return await engine.runtime.compute(originals, search)


async def _is_intact(run: ActiveRun, saved: SavedRun, entries: Sequence[Entry]) -> bool:
    """Whether the session still has all that the run holds."""
    engine = run.engine
    held = await _fingerprints(engine, [*saved.input, *saved.made])
    held -= await _fingerprints(engine, saved.unsettled)
    rows = (await read_everything(engine.store, run.session_id)).rows.values()
    known = [*entries, *(row for row in rows if isinstance(row, Entry))]
    return await engine.runtime.compute(known, lambda: held.issubset(map(fingerprint, known)))


async def _fingerprints(engine: Engine, items: list[Any]) -> set[bytes]:
    entries = without_copies(await encode(items, engine.limits))
    return await engine.runtime.compute(
        entries, lambda: {fingerprint(entry) for entry in entries if not is_made_up(entry)}
    )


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
