"""Which items of a window belong together, and where it can be parted."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from coordinator.items.entry import Entry, Kind

PINNED = frozenset({Kind.INSTRUCTION, Kind.TOOLS, Kind.CONFIGURATION})
"""Kinds that a compactor would lose or reject."""

MODEL_MADE = frozenset({Kind.ASSISTANT, Kind.REASONING, Kind.CALL, Kind.OTHER})

# The service answers these calls itself, in the middle of a response.
_HOSTED_CALLS = ("tool_search_call:", "clock_call:", "program:", "video_")


def pair_calls(entries: Sequence[Entry]) -> dict[int, int]:
    """Map the index of each call to that of its output, and the other way round.

    An output answers the latest call of its id, so ids may be reused, and of two outputs for one
    call the later counts. Unanswered calls and orphan outputs are not in the map.
    """
    mates: dict[int, int] = {}
    calls: dict[str, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        if entry.link is None:
            continue
        candidates = calls[entry.link]
        if entry.kind is Kind.CALL:
            candidates.append(index)
        elif candidates:
            call = candidates[-1]
            if entry.link.endswith(":"):  # calls without an id pair off like brackets
                candidates.pop()
            elif call in mates:
                del mates[mates[call]]
            mates[call] = index
            mates[index] = call
    return mates


def open_calls(entries: Sequence[Entry]) -> list[int]:
    mates = pair_calls(entries)
    return [i for i, entry in enumerate(entries) if entry.kind is Kind.CALL and i not in mates]


def orphan_outputs(entries: Sequence[Entry]) -> list[int]:
    mates = pair_calls(entries)
    return [i for i, entry in enumerate(entries) if entry.kind is Kind.OUTPUT and i not in mates]


def leaders(entries: Sequence[Entry]) -> dict[int, int]:
    """Map the index of each item that follows reasoning in its response to the reasoning's."""
    led: dict[int, int] = {}
    leader = None
    for index, entry in enumerate(entries):
        if entry.kind is Kind.REASONING:
            leader = index
        elif leader is not None:
            if entry.kind in MODEL_MADE or (entry.link or "").startswith(_HOSTED_CALLS):
                led[index] = leader
            else:
                leader = None
    return led


def program_of(entry: Entry) -> str | None:
    """The link of the program that made this call, if one did."""
    if b'"caller_id"' not in entry.body:
        return None
    caller = entry.item().get("caller")
    return f"program:{caller.get('caller_id')}" if isinstance(caller, dict) else None


def seams(entries: Sequence[Entry]) -> list[int]:
    """The inner positions that lie between responses and between whole tool rounds."""
    led = leaders(entries)
    return [
        index
        for index in range(1, len(entries))
        if entries[index].kind is Kind.USER
        or not (
            index in led
            or entries[index].kind is Kind.OUTPUT
            or entries[index - 1].kind in (Kind.CALL, Kind.REASONING)
        )
    ]


def with_partners(entries: Sequence[Entry], chosen: Iterable[int]) -> set[int]:
    """`chosen`, and every item that one of them cannot be sent without."""
    found = set(chosen)
    if not found:
        return found
    partners: dict[int, list[int]] = defaultdict(list)
    bonds = list(pair_calls(entries).items())
    programs: dict[str | None, int] = {}
    for index, entry in enumerate(entries):
        if index and entries[index - 1].kind is Kind.REASONING and entry.kind in MODEL_MADE:
            bonds.append((index - 1, index))
        if entry.kind is Kind.CALL and (entry.link or "").startswith("program:"):
            programs[entry.link] = index
        elif programs and (program := programs.get(program_of(entry))) is not None:
            bonds.append((program, index))
    for one, other in bonds:
        partners[one].append(other)
        partners[other].append(one)
    frontier = list(found)
    while frontier:
        for partner in partners[frontier.pop()]:
            if partner not in found:
                found.add(partner)
                frontier.append(partner)
    return found
