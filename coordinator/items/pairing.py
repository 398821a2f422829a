"""Which entries of a window belong together, and where it can be parted."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from coordinator.items.entry import (
    DECLARES,
    HOSTED,
    MODEL_MADE,
    NO_ID,
    PIN,
    PINNED,
    SHORTENED,
    Entry,
    Kind,
)

SHORT_RULE_TOKENS = 100
STANDING_RULES_TOKENS = 500


class Pairs(NamedTuple):
    """Indexes into a window, each with the link in question."""

    answered: list[tuple[int, int, str]]
    """A call and its output."""
    unanswered: list[tuple[int, str]]
    orphans: list[tuple[int, str]]
    """Outputs without a call."""


def pair_calls(entries: Sequence[Entry]) -> Pairs:
    """An output answers the latest response that made a call with its link, so ids may be reused.

    Calls of one response that share a link are answered in order. Of two outputs for one call,
    the later counts.
    """
    answered, unanswered, orphans = pairs = Pairs([], [], [])
    waiting: dict[str, tuple[int, list[int]]] = {}
    last_answer: dict[str, int] = {}
    response = 0
    for index, entry in enumerate(entries):
        for link in entry.closes:
            if link in waiting:
                calls = waiting[link][1]
                last_answer[link] = len(answered)
                answered.append((calls.pop(0), index, link))
                if not calls:
                    del waiting[link]
            elif link in last_answer and not link.endswith(":"):
                call, superseded, _ = answered[last_answer[link]]
                answered[last_answer[link]] = (call, index, link)
                orphans.append((superseded, link))
            else:
                orphans.append((index, link))
        for link in entry.opens:
            made_in, calls = waiting.get(link) or (response, [])
            if made_in != response:
                unanswered += [(call, link) for call in calls]
                calls.clear()
            calls.append(index)
            waiting[link] = (response, calls)
        if entry.kind not in MODEL_MADE:
            response += 1
    unanswered += [(call, link) for link, (_, calls) in waiting.items() for call in calls]
    return pairs


def open_calls(entries: Sequence[Entry]) -> list[int]:
    return sorted({call for call, _ in pair_calls(entries).unanswered})


def last_question(entries: Sequence[Entry]) -> int | None:
    """The index of the last message that the user wrote, and so no summary, notice or pin."""
    for index in reversed(range(len(entries))):
        entry = entries[index]
        is_ours = entry.id < 0 or (entry.id == NO_ID and entry.traits & (SHORTENED | PIN))
        if entry.kind is Kind.USER and not is_ours:
            return index
    return None


def first_of_input(entries: Sequence[Entry], question: int) -> int:
    """Where the input that ends with this question begins. Its messages were stored together."""
    first = question
    for index in reversed(range(question)):
        entry = entries[index]
        is_input = entry.kind in (Kind.USER, Kind.INSTRUCTION) and entry.id > 0
        if not (is_input and entry.time == entries[question].time):
            break
        first = index if entry.kind is Kind.USER else first
    return first


def turn_input(entries: Sequence[Entry], first_own: int) -> list[int]:
    """The indexes of the user's messages in the live turn, whose own ids start at `first_own`."""
    if (last := last_question(entries)) is None:
        return []
    first = last if entries[last].id >= first_own else first_of_input(entries, last)
    return [
        index
        for index, entry in enumerate(entries[: last + 1])
        if entry.kind is Kind.USER and (index >= first or entry.id >= first_own)
    ]


def leaders(entries: Sequence[Entry]) -> dict[int, int]:
    """Map the index of each entry that follows reasoning in its response to the reasoning's."""
    led: dict[int, int] = {}
    leader = None
    for index, entry in enumerate(entries):
        if entry.kind is Kind.REASONING:
            leader = index
        elif leader is not None:
            if entry.kind in MODEL_MADE or entry.traits & HOSTED:
                led[index] = leader
            else:
                leader = None
    return led


def seams(entries: Sequence[Entry]) -> list[int]:
    """The inner positions that lie between responses and between whole tool rounds."""
    led = leaders(entries)
    return [
        index
        for index in range(1, len(entries))
        if entries[index].kind is Kind.USER
        or not (
            index in led
            or entries[index].closes
            or entries[index - 1].kind in (Kind.CALL, Kind.REASONING)
        )
    ]


Partners = dict[int, list[int]]
"""For each entry's index, those that it is bound to directly."""


def with_partners(
    entries: Sequence[Entry], chosen: Iterable[int], *, whole_responses: bool = False
) -> set[int]:
    """`chosen`, and every entry that one of them cannot be sent without.

    With `whole_responses`, reasoning also takes along all that it led to.
    """
    found = set(chosen)
    return reached_from(found, partners_in(entries, whole_responses)) if found else found


def partners_in(entries: Sequence[Entry], whole_responses: bool = False) -> Partners:
    bonds = [(call, output) for call, output, _ in pair_calls(entries).answered]
    callers: dict[str, int] = {}
    for index, entry in enumerate(entries):
        if index and entries[index - 1].kind is Kind.REASONING and entry.kind in MODEL_MADE:
            bonds.append((index - 1, index))
        if entry.caller in callers:
            bonds.append((callers[entry.caller], index))
        for link in entry.opens:
            callers[link] = index
    partners: Partners = defaultdict(list)
    for one, other in bonds:
        partners[one].append(other)
        partners[other].append(one)
    if whole_responses:
        for follower, reasoning in leaders(entries).items():
            partners[reasoning].append(follower)
    return partners


def reached_from(chosen: Iterable[int], partners: Partners) -> set[int]:
    found = set(chosen)
    frontier = list(found)
    while frontier:
        for partner in partners.get(frontier.pop(), ()):
            if partner not in found:
                found.add(partner)
                frontier.append(partner)
    return found


def carried(prefix: Sequence[Entry], held_back: Iterable[int]) -> set[int]:
    """The indexes that stay in the window: pinned items, unanswered calls and `held_back`.

    A call whose output lies past the cut is unanswered here, so no cut parts a pair.
    """
    lasting = {index for index in pinned(prefix) if prefix[index].id > 0}
    return lasting | with_partners(prefix, [*held_back, *open_calls(prefix)])


def pinned(entries: Sequence[Entry]) -> set[int]:
    """The indexes of the items that are neither folded nor left out.

    Some programs add a system message of retrieved context with each turn, and those cannot all
    stay. The opening ones do, and the newest, and short standing rules.
    """
    found = {index for index, entry in enumerate(entries) if entry.kind in PINNED}
    instructions = [
        index
        for index in sorted(found)
        if entries[index].kind is Kind.INSTRUCTION and not entries[index].traits & DECLARES
    ]
    runs: list[list[int]] = []
    for index in instructions:
        follows = runs and entries[index].id - entries[runs[-1][-1]].id in (0, 1)
        if not follows:
            runs.append([])
        runs[-1].append(index)
    if runs and not any(entry.kind in MODEL_MADE for entry in entries[: runs[0][0]]):
        del runs[0]
    room = STANDING_RULES_TOKENS
    for index in reversed([index for run in runs[:-1] for index in run]):
        tokens = entries[index].tokens
        if tokens <= min(room, SHORT_RULE_TOKENS):
            room -= tokens
        elif entries[index].id != NO_ID:  # what a filter adds is not ours to leave out
            found.remove(index)
    return found
