"""The files, URLs and identifiers that tools touched, ranked by use and recency.

Each call or result that holds a name adds to its score, and scores fade with every later call.
What the model chose to write counts for more than what it was merely shown.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import msgspec

from coordinator.dialects.parts import Other, Part, ToolCall, ToolResult, texts_in
from coordinator.items.bodies import encode_json
from coordinator.kept import secrets
from coordinator.kept.sentences import UNSPACED

Scores = dict[str, float]

TARGET, _FILE, _IDENTIFIER = 64.0, 3.0, 2.0
"""A target is what a call acts on: the value of a field such as `path`, or a file in a command."""
_IN_A_RESULT = 1 / 3
_HALF_LIFE_CALLS = 100
_LEAST_SCORE = 0.001
_MANY_NAMES = 40
"""A listing of more than this says less about each one."""

_LONGEST_NAME = 200
_LONGEST_IDENTIFIER = 64
_SCANNED_CHARACTERS = 60_000
_DEEPEST = 20

_ARGUMENT_FIELDS = ("arguments", "input", "action", "operation")
_SCRIPT_KEYS = ("command", "commands", "cmd", "script", "patch", *_ARGUMENT_FIELDS)
_NAMING_KEY = re.compile(
    r"(^|_)(path|file|filename|dir|directory|folder|url|uri|id|number|ref|sku|table|branch|repo)s?$"
)
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_CANDIDATE = re.compile(
    r"""\b[a-z]{2,10}://[^\s"'`<>|)\\\u3001-\u3011\uff01-\uff20]+|(?:\b[A-Z]:\\)?[\w.~/\\@-]{4,}"""
)
_EXTENSION_IN_PROSE = re.compile(rf"\.[A-Za-z][A-Za-z0-9]{{0,4}}(?=[{UNSPACED}])")
"""No space follows a file's name in these scripts."""
_ESCAPE = re.compile(r"\\[nt](?![a-z])")
_FILE_NAME = re.compile(
    r".*[/\\].*\w\.[A-Za-z][A-Za-z0-9]{0,4}"
    # Without a folder, only the extension tells `main.go` from `self.name`.
    r"|[\w.-]*\w\.(?:py|go|rs|rb|[cm]?[jt]sx?|c|h|cpp|java|kt|cs|php|swift|sh|sql|md|rst|txt|jsonl?"
    r"|ya?ml|toml|ini|cfg|xml|html|css|csv|tsv|pdf|docx|xlsx|pptx|png|jpe?g|svg|zip|gz|ipynb)"
)
_TICKET = re.compile(r"[A-Z]{1,8}-\d{2,}")
_WORD = re.compile(r"\w{5,}", re.ASCII)
_CODE_LIKE = re.compile(r"[a-z][A-Z]|[A-Za-z0-9]_[A-Za-z0-9]|[A-Z]{2}[a-z]{2}|[A-Z]{2}\d")


def scores_after(earlier: Mapping[str, float], items: Iterable[Sequence[Part]]) -> Scores:
    """`items` has the parts of each item since the `earlier` scores, newest first."""
    scores: Scores = {}
    fading = 1.0
    for part in chain.from_iterable(map(reversed, items)):
        if isinstance(part, ToolResult):
            found = _weights([_parsed(text) for text in texts_in(part.parts)], is_result=True)
        elif arguments := _arguments(part):
            found = _weights(arguments, is_result=False)
            fading *= 0.5 ** (1 / _HALF_LIFE_CALLS)
        else:
            continue
        share = fading * min(_MANY_NAMES / max(len(found), 1), 1) ** 0.5
        for name, weight in found.items():
            scores[name] = scores.get(name, 0) + weight * share
    for name, score in earlier.items():
        scores[name] = scores.get(name, 0) + score * fading
    return scores


def choose(scores: Scores, shown: Scores, room: int) -> Scores:
    """The best that fit in `room` bytes, less those that the window's own calls and results show.

    Those are scored when they are folded in their turn. But a target would lose its standing if
    all that is left of it were a mention, so then it stays.
    """
    chosen: Scores = {}
    for name in sorted(scores, key=lambda name: -scores[name] / len(name) ** 0.5):
        if name in shown and not shown[name] < TARGET / 4 <= scores[name]:
            continue
        if (room := room - len(encode_json(name)) - 1) < 0:
            break
        chosen[name] = max(scores[name], _LEAST_SCORE)
    return chosen


def commonest(text: str, shown: str, share: float) -> list[str]:
    """Those of one text that `shown` lacks, in this share of its length."""
    text = secrets.without_labelled_secrets(text[:_SCANNED_CHARACTERS])
    uses = Counter(_WORD.findall(text))
    found = [name for name in dict(_in_text(text)) if name not in shown]
    found.sort(key=lambda name: -uses.get(name, 1) / len(name) ** 0.5)
    sizes = list(accumulate(len(name) + 1 for name in found))
    return found[: bisect_right(sizes, len(text) * share)]


def _arguments(part: Part) -> list[Any]:
    if isinstance(part, ToolCall):
        return [_parsed(part.arguments)]
    if isinstance(part, Other) and part.block is not None:  # perhaps a hosted tool's call
        return [_parsed(part.block[field]) for field in _ARGUMENT_FIELDS if field in part.block]
    return []


def _parsed(value: Any) -> Any:
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    try:
        return msgspec.json.decode(value)
    except (msgspec.DecodeError, RecursionError):
        return value


def _weights(values: list[Any], is_result: bool) -> Scores:
    found: Scores = {}
    room = _SCANNED_CHARACTERS
    for key, value in _fields(values, "" if is_result else "arguments", _DEEPEST):
        for name, weight in _in_field(key, value[:room], is_result):
            found[name] = max(found.get(name, 0), weight * _IN_A_RESULT if is_result else weight)
        if (room := room - len(value) - 1) <= 0:
            break
    return found


def _fields(value: Any, key: str, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and depth:
        for name, member in value.items():
            if not secrets.SECRET_KEY.search(inner := _HUMP.sub("_", name[-40:]).lower()):
                yield from _fields(member, inner, depth - 1)
    elif isinstance(value, list) and depth:
        for member in value:
            yield from _fields(member, key, depth - 1)
    elif isinstance(value, str):
        yield key, value
    elif type(value) is int and _NAMING_KEY.search(key):
        yield key, f"{key}={value}"


def _in_field(key: str, value: str, is_result: bool) -> Iterator[tuple[str, float]]:
    is_whole_name = 0 < len(value) <= _LONGEST_NAME and "\n" not in value and "://" not in value
    # A result may come from anyone, and with spaces it could put a sentence on the list.
    if is_whole_name and _NAMING_KEY.search(key) and not (is_result and len(value.split()) != 1):
        if not (is_result and secrets.looks_like_a_key(value)):
            yield value, _FILE if is_result else TARGET
        return
    # A file's new content names much that was not touched.
    acts = not is_result and (key in _SCRIPT_KEYS or not any(map(str.isspace, value[:200])))
    for name, weight in _in_text(secrets.without_labelled_secrets(value)):
        yield name, TARGET if acts and weight == _FILE else weight


def _in_text(text: str) -> Iterator[tuple[str, float]]:
    text = _EXTENSION_IN_PROSE.sub(r"\g<0> ", _ESCAPE.sub(" ", text))
    for candidate in dict.fromkeys(_CANDIDATE.findall(text)):
        name = candidate.rstrip(".,;:-").removeprefix("./")
        if name.isalpha() and (name.islower() or name.istitle()):
            continue  # a plain word, as most are
        if "://" in name:
            name = secrets.without_credentials(name)
        if len(name) > _LONGEST_NAME or secrets.looks_like_a_key(name):
            continue
        if "://" in name or ("." in name and _FILE_NAME.fullmatch(name)):
            yield name, _FILE
        elif _TICKET.fullmatch(name):
            yield name, _IDENTIFIER
        else:
            for word in _WORD.findall(name):
                if len(word) <= _LONGEST_IDENTIFIER and _CODE_LIKE.search(word):
                    yield word, _IDENTIFIER
