"""The files, URLs and identifiers that tool calls touched. Summarisers are bad at keeping them."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from coordinator.dialects.parts import Other, Part, ToolCall
from coordinator.dialects.reading import read
from coordinator.items.bodies import Item, encode_json

BUDGET_BYTES = 2_000

_LONGEST_NAME = 200
_MOST_FROM_ONE_CALL = 12
_ARGUMENT_FIELDS = ("arguments", "input", "action", "operation")
_NAMING_KEY = re.compile(
    r"(^|_)(path|file|filename|dir|directory|folder|url|uri|id|number|ref|sku|table|branch|repo)s?$"
)
_SCRIPT_KEYS = ("command", "commands", "cmd", "script", "patch", *_ARGUMENT_FIELDS)
_NAME_IN_TEXT = re.compile(
    r"""
    \b[a-z]{2,10}://[^\s"'`<>|)\\]*[\w/]              # a URL
    | (?<![\w.~/\\*@:-]) (?:[A-Z]:)? [\w.~/\\@-]*
      \w\w \. [A-Za-z][A-Za-z0-9]{0,4} (?![\w(/-]|\.\w)  # a file with an extension
    """,
    re.VERBOSE,
)


def latest_names(items: list[Item], earlier: list[str], budget: int) -> list[str]:
    """Latest first, each once, in about `budget` bytes."""
    touched = [
        name
        for item in reversed(items)
        for arguments in reversed(list(_arguments(read(item).parts)))
        for name in islice(_names(arguments, "arguments"), _MOST_FROM_ONE_CALL)
    ]
    kept = []
    for name in dict.fromkeys([*touched, *earlier]):
        if len(name) <= _LONGEST_NAME:
            budget -= len(encode_json(name)) + 1
            if budget < 0:
                break
            kept.append(name)
    return kept


def _arguments(parts: Iterable[Part]) -> Iterator[Any]:
    for part in parts:
        if isinstance(part, ToolCall):
            yield _parsed(part.arguments)
        elif isinstance(part, Other) and part.block is not None:  # perhaps a hosted tool's call
            yield from (_parsed(part.block[f]) for f in _ARGUMENT_FIELDS if f in part.block)


def _parsed(arguments: Any) -> Any:
    try:
        return msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except msgspec.DecodeError:
        return arguments


def _names(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _names(part, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    elif isinstance(value, list):
        for part in value:
            yield from _names(part, key)
    elif _NAMING_KEY.search(key) and type(value) is int:
        yield f"{key}={value}"
    elif isinstance(value, str) and value:
        if _NAMING_KEY.search(key) and "\n" not in value:
            yield value
        elif key in _SCRIPT_KEYS:
            yield from (found[0] for found in _NAME_IN_TEXT.finditer(value))
        elif _NAME_IN_TEXT.fullmatch(value):
            # Other text is not searched: a file's new content names much that was not touched.
            yield value
