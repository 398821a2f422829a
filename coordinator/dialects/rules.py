"""The rules of validity that several APIs share. They work on envelopes and parts."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

import msgspec
from msgspec.structs import replace

from coordinator.dialects.envelopes import changed, entry_of, if_anything_is_left
from coordinator.dialects.parts import Linked, Text, every
from coordinator.dialects.protocol import Conditions, Rule
from coordinator.dialects.reading import content_of, read
from coordinator.dialects.writing import arguments_object
from coordinator.items.bodies import Item, encode_json, item_of
from coordinator.items.entry import LEFT_OUT, MAY_STAY_OPEN, NO_ID, Entry, Kind
from coordinator.items.pairing import last_question, pair_calls

_WHOLE_ARGUMENTS = 2**30
"""Beside the APIs in `Entry.clean_for`."""
_LONGEST_STEM = 52
"""With a suffix, a call id stays within the 64 characters that services allow."""

_check_json = msgspec.json.Decoder(msgspec.Raw).decode


def for_each_item(api: int, *mends: Callable[[Item], None]) -> Rule:
    """A rule that looks at one item at a time. A mend may change its item, or empty it.

    Mends get the JSON, since a session that wakes would take twice as long to read it all as parts.
    """

    def rule(window: list[Entry], conditions: Conditions) -> list[Entry]:
        if conditions.for_sdk:  # it cleans each item for its own model
            return window
        checked: list[Entry] = []
        for entry in window:
            checked += (entry,) if entry.clean_for & api else _mended(entry, mends, api)
        return checked

    return rule


def arguments_are_json(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """A reply may end inside a call's arguments, and llama.cpp parses those of old calls too."""
    checked: list[Entry] = []
    for entry in window:
        may_be_cut = entry.opens and not entry.clean_for & _WHOLE_ARGUMENTS
        checked += (
            _mended(entry, [_quote_cut_arguments], _WHOLE_ARGUMENTS) if may_be_cut else [entry]
        )
    return checked


def _mended(entry: Entry, mends: Iterable[Callable[[Item], None]], bit: int) -> list[Entry]:
    """An entry that needs no change gets the bit, and is not opened for these mends again."""
    item = item_of(entry)
    for mend in mends:
        mend(item)
    if encode_json(item) == entry.body:
        entry.clean_for |= bit
        return [entry]
    return [changed(entry, item)] if item else []


def _quote_cut_arguments(item: Item) -> None:
    for text in every(Text, read(item).parts):
        try:
            if text.is_json:
                _check_json(text.text)
        except (msgspec.DecodeError, RecursionError):
            text.put(encode_json(arguments_object(text.text)).decode())


def calls_have_results(result_for: Callable[[str], Item | None]) -> Rule:
    """A call may have acted though its output was never stored. Hidden, it would be made again.

    `result_for` gives an item that says so, for a link. None if the API has none for that call.
    """

    def rule(window: list[Entry], conditions: Conditions) -> list[Entry]:
        if not (conditions.for_a_turn and any(entry.opens for entry in window)):
            return window
        results: dict[int, list[Entry]] = defaultdict(list)
        end = -1
        for index, link in sorted(pair_calls(window).unanswered):
            call = window[index]
            if call.traits & (LEFT_OUT | MAY_STAY_OPEN) or conditions.keep_open(call):
                continue
            if (result := result_for(link)) is not None:
                end = end if index <= end else _end_of_round(window, index)
                results[end].append(replace(entry_of(result, NO_ID), time=call.time))
        if not results:
            return window
        return [e for index, entry in enumerate(window) for e in (entry, *results.get(index, ()))]

    return rule


def _end_of_round(window: Sequence[Entry], index: int) -> int:
    """The index of the last call or output of the round that this call is in."""
    for kind in (Kind.CALL, Kind.OUTPUT):
        while index + 1 < len(window) and window[index + 1].kind is kind:
            index += 1
    return index


def results_follow_calls(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """Each result comes right after its call, and neither stands alone."""
    present = [entry for entry in window if not entry.traits & LEFT_OUT]
    pairs = pair_calls(present)
    asked = last_question(present) or 0
    broken: dict[int, list[str]] = defaultdict(list)
    for index, link in pairs.orphans:
        broken[index].append(link)
    for index, link in pairs.unanswered:
        paused = link.startswith("server_") and conditions.is_latest and index >= asked
        if not (paused or conditions.keep_open(present[index])):
            broken[index].append(link)

    place = {out: call for call, out, _ in pairs.answered if present[out].kind is Kind.OUTPUT}
    ordered: list[Entry] = []
    for index in sorted(range(len(present)), key=lambda index: place.get(index, index)):
        entry = present[index]
        ordered += _without_links(entry, broken[index]) if index in broken else (entry,)
    return ordered


def _without_links(entry: Entry, links: list[str]) -> list[Entry]:
    """Of calls that share an id, the first ones were answered."""
    content, spare = content_of(entry), Counter(links)
    gone = []
    for part in reversed(content.parts):
        if isinstance(part, Linked) and spare[part.link]:
            spare[part.link] -= 1
            gone.append(part)
    content.remove(gone)
    return if_anything_is_left(entry, content.item)


def call_ids_are_unique(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """The first pair keeps its id, so that a request starts as the one before it did."""
    links = [link for entry in window for link in entry.opens]
    taken = set(links)
    if len(taken) == len(links):
        return window
    pairs = pair_calls(window)
    used = {link for _, link in pairs.unanswered}  # the caller will answer by that id
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(2))
    ids: dict[int, list[tuple[str, str]]] = defaultdict(list)
    renamed = set()
    for call, output, link in sorted(pairs.answered):
        family, _, call_id = link.partition(":")
        if call_id and link in used:
            stem = call_id[:_LONGEST_STEM]
            while f"{family}:{call_id}" in taken:
                call_id = f"{stem}_{next(numbers[stem])}"
            renamed |= {call, output}
        used.add(link)
        ids[call].append((link, call_id))
        ids[output].append((link, call_id))
    return [_with_ids(e, ids[index]) if index in renamed else e for index, e in enumerate(window)]


def with_call_id(entry: Entry, link: str, call_id: str) -> Entry:
    """The entry with another id on one call or result, if that id can be set."""
    return _with_ids(entry, [(link, call_id)])


def _with_ids(entry: Entry, ids: list[tuple[str, str]]) -> Entry:
    """`ids` has a link and its new id for each call or result to change, in their order."""
    content = content_of(entry)
    waiting: dict[str, deque[str]] = defaultdict(deque)
    for link, call_id in ids:
        waiting[link].append(call_id)
    for part in content.parts:
        if isinstance(part, Linked) and waiting[part.link]:
            if part.slot is None:
                return entry
            part.put(waiting[part.link].popleft())
    return changed(entry, content.item)
