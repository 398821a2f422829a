"""What the grammars share in making calls and their outputs valid."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence

from coordinator.items.entry import Entry, Kind
from coordinator.items.pairing import pair_calls

_LONGEST_STEM = 52
"""With a suffix, a call id stays within the 64 characters that services allow."""

Strip = Callable[[Entry, list[str]], Entry | None]
"""The message without the calls or results of these links. None if nothing is left to say."""


def repeated_ids(entries: Sequence[Entry]) -> Iterator[tuple[int, int, str, str]]:
    """Each pair whose link an earlier pair has, with a new call id for it.

    The first pair keeps its id, so that a request starts as the one before it did.
    """
    links = [link for entry in entries for link in entry.opens]
    taken = set(links)
    if len(taken) == len(links):
        return
    pairs = pair_calls(entries)
    uses = Counter(link for _, link in pairs.unanswered)  # the caller will answer by that id
    for call, output, link in sorted(pairs.answered):
        uses[link] += 1
        family, _, call_id = link.partition(":")
        if call_id and uses[link] > 1:
            while f"{family}:{(unique := f'{call_id[:_LONGEST_STEM]}_{uses[link]}')}" in taken:
                uses[link] += 1
            yield call, output, link, unique


def paired_in_place(
    entries: Sequence[Entry],
    without: Container[int],
    keep_open: Callable[[Entry], bool],
    strip: Strip,
) -> list[Entry]:
    """Messages with each result right after its call, and with neither one standing alone."""
    present = [entry for index, entry in enumerate(entries) if index not in without]
    pairs = pair_calls(present)
    last_turn = max((i for i, entry in enumerate(present) if entry.kind is Kind.USER), default=-1)
    broken: dict[int, list[str]] = defaultdict(list)
    for index, link in pairs.orphans:
        broken[index].append(link)
    for index, link in pairs.unanswered:
        paused = link.startswith("server_") and index > last_turn
        if not (paused or keep_open(present[index])):
            broken[index].append(link)

    place = {
        output: call for call, output, _ in pairs.answered if present[output].kind is Kind.OUTPUT
    }
    order = sorted(range(len(present)), key=lambda index: place.get(index, index))
    stripped = (strip(present[i], broken[i]) if i in broken else present[i] for i in order)
    return [entry for entry in stripped if entry is not None]
