"""Every simulated item has a unique name, so a history can be read, and checked, as names.

    u1  user message        a2  assistant message     c3  tool call
    p4  private message     r2  reasoning before a2   o3  the output of c3
    d5  developer message   S6  summary               t7  user message that says only "yes"

    o08   a number that starts with zero makes a long text
    u1'2  a form that a filter gave to u1
    o08~  o08 cut short

Items that share a number cannot be sent without each other. Only on Responses is reasoning an item.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal

Api = Literal["responses", "chat", "anthropic"]
Item = dict[str, Any]
Name = str
Names = tuple[Name, ...]

NOTICE = "n0"
"""Either half of the library's notice that a request leaves items out."""
MODEL_MADE = "acr"

_ROLES = {"u": "user", "p": "user", "a": "assistant", "d": "developer", "S": "user"}
_FUNCTION = {"name": "f", "arguments": "{}"}
_PADDING = " and so on" * 100


def item(name: Name, api: Api = "responses") -> Item:
    # No text holds another, or the library would take it for a quotation.
    text = (name.swapcase() if "'" in name else name) + "." + _PADDING * (name[1] == "0")
    match name[0], api:
        case "r", _:
            return {"type": "reasoning", "id": f"rs_{name}", "encrypted_content": name}
        case "c", "responses":
            return {"type": "function_call", "call_id": group(name), **_FUNCTION}
        case "c", "chat":
            call = {"id": group(name), "type": "function", "function": {**_FUNCTION}}
            return {"role": "assistant", "content": None, "tool_calls": [call]}
        case "c", "anthropic":
            call = {"type": "tool_use", "id": group(name), "name": "f", "input": {}}
            return {"role": "assistant", "content": [call]}
        case "o", "responses":
            return {"type": "function_call_output", "call_id": group(name), "output": text}
        case "o", "chat":
            return {"role": "tool", "tool_call_id": group(name), "content": text}
        case "o", "anthropic":
            result = {"type": "tool_result", "tool_use_id": group(name), "content": text}
            return {"role": "user", "content": [result]}
        case "a", "anthropic":
            return {"role": "assistant", "content": [{"type": "text", "text": text}]}
        case "d", "anthropic":
            return {"role": "system", "content": text}
        case "S", "responses":
            return {"type": "compaction", "encrypted_content": text}
        case "t", _:  # the library compares what items say, and not their ids
            return {"role": "user", "content": "yes", "id": f"msg_{name}"}
        case letter, _:
            return {"role": _ROLES[letter], "content": text}


def items(names: Iterable[Name], api: Api = "responses") -> list[Item]:
    return [item(name, api) for name in names]


def name_of(item: Item) -> Name:
    if isinstance(parts := item.get("tool_calls") or item.get("content"), list):
        return name_of(parts[-1])
    if item.get("type") in ("function_call", "function", "tool_use"):
        return f"c{item.get('call_id') or item['id']}"
    text: str = parts or item.get("text") or item.get("encrypted_content") or item["output"]
    if text == "yes":
        return str(item["id"]).removeprefix("msg_")
    if text.startswith(("[", "Understood")):
        return NOTICE
    name = text.partition(".")[0]
    return (name.swapcase() if "'" in name else name) + "~" * ("[truncated" in text)


def names_of(items: Iterable[Item]) -> Names:
    return tuple(map(name_of, items))


def tokens_of(items: Iterable[Item]) -> int:
    """At four bytes a token, which is a little more than the library's estimate."""
    return sum(len(json.dumps(item)) // 4 + 1 for item in items)


def original(name: Name) -> Name:
    return name.partition("'")[0].removesuffix("~")


def group(name: Name) -> str:
    return original(name)[1:]


def listed(names: Iterable[Name]) -> str:
    return " ".join(sorted(names, key=lambda name: (int(group(name)), name)))


def is_summary(name: Name) -> bool:
    return name[0] == "S"


def is_private(name: Name) -> bool:
    return name[0] == "p"


def sendable(window: Sequence[Name]) -> Names:
    """The window less its unpaired calls and outputs, and reasoning that leads to nothing."""
    present = set(map(original, window))
    kept: list[Name] = []
    leads = False
    for name in reversed(window):
        match name[0]:
            case "c":
                stays = f"o{group(name)}" in present
            case "o":
                stays = f"c{group(name)}" in present
            case "r":
                stays = leads
            case _:
                stays = True
        leads = stays and name[0] in MODEL_MADE
        if stays:
            kept.append(name)
    return tuple(reversed(kept))


def placed(window: Names, api: Api) -> Names:
    """For comparing windows. Chat and Anthropic have rules on where outputs and developer messages
    stand, which the service checks, so here those go to the end."""
    if api == "responses":
        return window
    return tuple(sorted(window, key=lambda name: name if name[0] in "od" else ""))


def debris(transcript: Sequence[Name]) -> set[Name]:
    """What pops have left behind that can never be sent: its call, or what it led to, is gone."""
    present = set(transcript)
    needs = {"o": "c", "r": "ac"}
    return {
        name
        for name in transcript
        if name[0] in needs and not any(k + group(name) in present for k in needs[name[0]])
    }


def erased_with(target: Name, transcript: Sequence[Name]) -> Names:
    """A call and its output go together, as do reasoning and the item after it. Reasoning also
    takes the rest of its response along."""
    takes: dict[Name, list[Name]] = {name: [] for name in transcript}
    reasoning = None
    for before, name in zip((None, *transcript), transcript, strict=False):
        if name[0] == "o" and (call := f"c{group(name)}") in takes:
            takes[call].append(name)
            takes[name].append(call)
        if name[0] not in MODEL_MADE:
            reasoning = None
        elif reasoning is not None:
            takes[reasoning] += [name] * (name[0] != "r" or before == reasoning)
            takes[name] += [reasoning] * (before == reasoning)
        if name[0] == "r":
            reasoning = name
    gone = [target]
    for name in gone:
        gone += [other for other in takes[name] if other not in gone]
    return tuple(name for name in transcript if name in gone)
