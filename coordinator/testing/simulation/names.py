"""Every simulated item has a unique name, so a history can be read, and checked, as names.

    u1  user message        a2  assistant message     c3  tool call
    p4  private message     r2  reasoning before a2   o3  the output of c3
    d5  developer message   S6  summary

Items that share a number cannot be sent without each other.
"""

from collections.abc import Iterable, Sequence
from typing import Any

Item = dict[str, Any]
Name = str
Names = tuple[Name, ...]

_ROLES = {"u": "user", "p": "user", "a": "assistant", "d": "developer"}


def item(name: Name) -> Item:
    match name[0]:
        case "r":
            return {"type": "reasoning", "id": f"rs_{name}", "encrypted_content": name}
        case "c":
            return {"type": "function_call", "call_id": group(name), "arguments": name}
        case "o":
            return {"type": "function_call_output", "call_id": group(name), "output": name}
        case "S":
            return {"type": "compaction", "encrypted_content": name}
        case letter:
            return {"role": _ROLES[letter], "content": name}


def items(names: Iterable[Name]) -> list[Item]:
    return [item(name) for name in names]


def name_of(item: Item) -> Name:
    name: Name = (
        item.get("content")
        or item.get("encrypted_content")
        or item.get("arguments")
        or item["output"]
    )
    return name


def names_of(items: Iterable[Item]) -> Names:
    return tuple(map(name_of, items))


def group(name: Name) -> str:
    return name[1:]


def is_summary(name: Name) -> bool:
    return name[0] == "S"


def is_private(name: Name) -> bool:
    return name[0] == "p"


def sendable(window: Sequence[Name]) -> Names:
    """The window less its unpaired calls and outputs, and reasoning that leads to nothing."""
    kept: list[Name] = []
    leads = False
    for name in reversed(window):
        match name[0]:
            case "c":
                stays = f"o{group(name)}" in window
            case "o":
                stays = f"c{group(name)}" in window
            case "r":
                stays = leads
            case _:
                stays = True
        leads = stays and name[0] in "acr"
        if stays:
            kept.append(name)
    return tuple(reversed(kept))


def debris(transcript: Sequence[Name]) -> set[Name]:
    """What pops have left behind that can never be sent: its call, or what it led to, is gone."""
    present = set(transcript)
    needs = {"o": "c", "r": "ac"}
    return {
        name
        for name in transcript
        if name[0] in needs and not any(k + group(name) in present for k in needs[name[0]])
    }
