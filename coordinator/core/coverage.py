"""What was the model shown of the history that a run had? Native turns and SDK runs both ask."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence

import msgspec

from coordinator.core import spans
from coordinator.core.records import Coverage, Run
from coordinator.items.entry import UNSAVED, Entry, Kind, tokens_of
from coordinator.items.replay import Style


class Reading(msgspec.Struct, gc=False):
    """What a run was handed, followed by what it has written."""

    run: Run
    entries: list[Entry]
    style: Style
    certain: bool = True
    """False for a resumed run whose read is not on record: it may never have had this history."""
    crowded: bool = False
    """The entries are past `wait_tokens`."""
    leased: bool = False
    """Some worker is compacting the session."""


class Exchange(msgspec.Struct, frozen=True, gc=False):
    """The verdict on one request and its response."""

    coverage: Coverage
    withheld: tuple[int, ...] = ()
    exact: bool = False
    """The model saw all that the run had, in order, and nothing else."""
    estimate: int = 0
    """Our estimate of the tokens that the run had."""


CANNOT_TELL = Exchange(Coverage.UNKNOWN)


def judge(
    reading: Reading,
    had: Sequence[Entry],
    expected: Sequence[Hashable],
    seen: Sequence[Hashable],
    cleaned_up: Callable[[], Container[int]] = tuple,
) -> Exchange:
    """Compare the fingerprints of `had` with those of the exchange's input and output.

    `cleaned_up` gives the indexes that ordinary replay may drop or move, which proves nothing.
    """
    shown = Coverage.FULL if reading.run.whole else Coverage.LIMIT_ONLY
    if expected == seen:
        return Exchange(shown, (), reading.run.whole, tokens_of(had))

    excused = cleaned_up()
    unmatched = Counter(seen)
    matched, missing = [], []
    # Of identical items the earliest count as missing, since filters tend to keep the latest.
    for index in reversed(range(len(had))):
        if index in excused:
            continue
        if unmatched[expected[index]] > 0:
            unmatched[expected[index]] -= 1
            matched.append(expected[index])
        else:
            missing.append(had[index].serial)

    if not missing:
        rest = iter(seen)
        in_order = all(fingerprint in rest for fingerprint in reversed(matched))
        return Exchange(shown if in_order else Coverage.TRANSFORMED, estimate=tokens_of(had))
    if not reading.certain:
        missing = [s for s in missing if s >= UNSAVED or spans.holds(reading.run.own, s)]
    return Exchange(Coverage.TRANSFORMED if missing else Coverage.UNKNOWN, tuple(missing))


def split_compaction(
    before: Sequence[Entry], output: Sequence[Entry]
) -> tuple[list[Entry], tuple[int, Entry] | None]:
    """A run's items to store, and apart from them its last server-side compaction item."""
    entries, compaction = list(before), None
    for entry in output:
        if entry.kind is not Kind.COMPACTION:
            entries.append(entry)
        elif entry.item().get("encrypted_content"):
            compaction = (len(entries), entry)
    return entries, compaction
