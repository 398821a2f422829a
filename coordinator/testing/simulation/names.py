"""Every simulated item has a unique name, so a history can be read, and checked, as names.

    u1  user message        a2  assistant message     c3  tool call
    p4  private message     r2  reasoning before a2   o3  the output of c3
    d5  developer message   S6  summary               t7  user message that says only "yes"
    k8  the text of a pin. Its note goes by the name of a notice, and `pins_in` looks inside

    o08   a number that starts with zero makes a long text
    u1'2  a form that a filter gave to u1
    o08~  o08 cut short
    n0'u1,o08  the message beside a summary that keeps words of u1 and a file's name from o08
    x3    the result that the library makes up for c3, whose output was never stored

Items that share a number cannot be sent without each other. Only on Responses is reasoning an item.
"""

import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal

import msgspec

Api = Literal["responses", "chat", "anthropic"]
Item = dict[str, Any]
Name = str
Names = tuple[Name, ...]

NOTICE = "n0"
"""Either half of the library's notice that a request leaves items out."""
MODEL_MADE = "acr"
SLOTS = ("even", "odd")
"""The names that texts are pinned under. They are few, so that pins often replace each other."""
PARTS = {
    "reasoning": ('"reasoning"', '"reasoning_content"', '"thinking"'),
    "extra field": ('"trace"',),
    "picture": ('"input_image"', '"image_url"', '"image"'),
    "call": ('"function_call', '"tool_calls"', '"tool_call_id"', '"tool_use"', '"tool_result"'),
}
"""What a service may refuse in a history, and the signs of each in an item's JSON."""

_ROLES = {"u": "user", "p": "user", "a": "assistant", "d": "developer", "S": "user", "n": "user"}
_URL = "https://example.com/cat.png"
_PICTURES: dict[Api, Item] = {
    "responses": {"type": "input_image", "image_url": _URL, "detail": "low"},
    "chat": {"type": "image_url", "image_url": {"url": _URL}},
    "anthropic": {"type": "image", "source": {"type": "url", "url": _URL}},
}
_NAME = re.compile(r"([upadrcoS]\d+|[UPAOs]\d+'\d)\.")
_PIN = re.compile(r"\\n(k\d+)\.")
_KEPT = re.compile(r'Excerpts from the earlier part.*?(?=\\n\\n|(?<!\\)")')
_QUOTED = re.compile(r"\b([upadrcoS]\d+|[UPAOs]\d+'\d)[._]")
_TWIN = re.compile(r'"msg_(t\d+)"')
_CALL_ID = re.compile(r'_id":"(\d+)"')
_PADDING = " and so on" * 100


def item(name: Name, api: Api = "responses") -> Item:
    # No text holds another, or the library would take it for a quotation.
    text = (name.swapcase() if "'" in name else name) + "." + _PADDING * (name[1] == "0")
    if name.startswith("o0") and "'" not in name:
        text += f" in src/{name}_file.py"
    function = {"name": "f", "arguments": f'{{"q":"{name}."}}'}
    match name[0], api:
        case "r", _:
            return {"type": "reasoning", "id": f"rs_{name}", "encrypted_content": f"{name}."}
        case "c", "responses":
            return {"type": "function_call", "call_id": group(name), **function}
        case "c", "chat":
            call = {"id": group(name), "type": "function", "function": function}
            return {"role": "assistant", "content": None, "tool_calls": [call]}
        case "c", "anthropic":
            call = {"type": "tool_use", "id": group(name), "name": "f", "input": {"q": f"{name}."}}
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


def with_part(message: Item, part: str, api: Api) -> Item:
    """A user message with a picture, or with a field that its API does not define."""
    text = {"type": "input_text" if api == "responses" else "text", "text": message["content"]}
    if part == "picture":
        return message | {"content": [text, _PICTURES[api]]}
    extra = {"trace": "on"}
    return message | ({"content": [text | extra]} if api == "anthropic" else extra)


def parts_of(item: Item) -> set[str]:
    """Which of `PARTS` it holds. Quoted JSON has its quotation marks escaped, so it holds none."""
    encoded = _encoded(item)
    return {part for part, signs in PARTS.items() if any(sign in encoded for sign in signs)}


def names_in(item: Item) -> Names:
    """More than one if the library has merged messages."""
    return _names_in(_encoded(item))


@lru_cache(maxsize=4096)
def _names_in(encoded: str) -> Names:
    if twin := _TWIN.search(encoded):
        return (twin[1],)
    kept = [",".join(map(_as_named, _QUOTED.findall(text))) for text in _KEPT.findall(encoded)]
    _, *pieces = _NAME.split(_KEPT.sub("", encoded))
    names = [f"{NOTICE}'{quotes}" for quotes in kept] + [
        _as_named(name) + "~" * ("[truncated" in text)
        for name, text in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    if "outcome is unknown" in encoded and (call := _CALL_ID.search(encoded)):
        names.insert(0, f"x{call[1]}")
    return tuple(names) or (NOTICE,)


def _as_named(text: str) -> Name:
    return text.swapcase() if "'" in text else text


def quoted_in(names: Iterable[Name]) -> set[Name]:
    """The items that the messages beside summaries keep something of."""
    lists = (name.partition("'")[2] for name in names if is_notice(name))
    return {quoted for each in lists for quoted in each.split(",") if quoted}


def is_notice(name: Name) -> bool:
    return name[0] == "n"


def pins_in(items: Iterable[Item]) -> Names:
    return tuple(name for item in items for name in _PIN.findall(_encoded(item)))


def slot_of(pin: Name) -> str:
    return SLOTS[int(group(pin)) % len(SLOTS)]


def _encoded(item: Item) -> str:
    return msgspec.json.encode(item).decode()


def text_of(message: Item) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def name_of(item: Item) -> Name:
    return names_in(item)[0]


def names_of(items: Iterable[Item]) -> Names:
    return tuple(name for item in items for name in names_in(item))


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


def sendable(window: Sequence[Name], open_calls: bool = False) -> Names:
    """The window less its unpaired calls and outputs, and reasoning that leads to nothing."""
    present = set(map(original, window))
    kept: list[Name] = []
    leads = False
    for name in reversed(window):
        match name[0]:
            case "c":
                stays = open_calls or f"o{group(name)}" in present
            case "o":
                stays = f"c{group(name)}" in present
            case "r":
                stays = leads
            case "x":
                continue
            case _:
                stays = True
        leads = stays and name[0] in MODEL_MADE
        if stays:
            kept.append(name)
    return tuple(reversed(kept))


def comparable(window: Names, mixed: bool) -> Names:
    """Each API has its rules on where outputs and developer messages stand, and the service checks
    those, so here they go to the end. In a `mixed` session, reasoning may be another API's."""
    kept = (name for name in window if name[0] not in ("nxr" if mixed else "nx"))
    return tuple(sorted(kept, key=lambda name: name if name[0] in "od" else ""))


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
