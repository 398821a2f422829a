"""What a model would read in a request: its tokens, and whether a step's facts are in it."""

import re
from functools import lru_cache

import msgspec

CHARACTERS_PER_TOKEN = 3.6
TOKENS_PER_BLOCK = 34
SHORTEST_LINE = 20

_WORD = re.compile(r"\w+")
_JOINED_WORDS = re.compile(r"\w+(?:[./-]\w+)+")
_CODE_LIKE = re.compile(r"[A-Za-z0-9][_./][A-Za-z]|[a-z][A-Z]")
_TEXT_FIELDS = ("text", "content", "output", "encrypted_content")


def tokens_of(block):
    """Of a tool's definition, an item, or a message with one block."""
    return round(_characters(block) / CHARACTERS_PER_TOKEN) + TOKENS_PER_BLOCK


def _characters(value):
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list):
        return sum(map(_characters, value))
    if "arguments" in value:
        return _read_arguments(value["arguments"])[0]
    if "input" in value:
        return len(msgspec.json.encode(value["input"]))
    if schema := value.get("parameters") or value.get("input_schema"):
        return len(msgspec.json.encode(schema)) + len(value.get("description") or "")
    return sum([_characters(value[field]) for field in _TEXT_FIELDS if value.get(field)])


def text_of(value):
    """All the text, with the values of calls' arguments free of JSON's escapes."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(map(text_of, value))
    if "arguments" in value:
        return _read_arguments(value["arguments"])[1]
    if "input" in value:
        return _values(value["input"])
    return "\n".join([text_of(value[field]) for field in _TEXT_FIELDS if value.get(field)])


@lru_cache(maxsize=4096)
def _read_arguments(arguments):
    """Their size is taken without spaces, since each framework writes them again its own way."""
    parsed = msgspec.json.decode(arguments)
    return len(msgspec.json.encode(parsed)), _values(parsed)


def _values(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return "\n".join(map(_values, value))
    return value if isinstance(value, str) else ""


def holds(text, fact):
    """Whether the fact is in the text, and not merely as a piece of a longer word."""
    end = len(text)
    while (at := text.rfind(fact, 0, end)) >= 0:
        end = at + len(fact)
        edges = (text[max(at - 1, 0) : at + 1], text[end - 1 : end + 1])
        if not any(len(edge) == 2 and _WORD.fullmatch(edge) for edge in edges):
            return True
        end -= 1
    return False


def needs_of(recording):
    """For each step, the code-like names and whole lines of its calls that the history held."""
    needs, history = [], ""
    for turn in recording.turns:
        history += f"\n{turn.prompt}"
        for step in turn.steps:
            used = "\n".join(_read_arguments(call.arguments)[1] for call in step.calls)
            words = {*_WORD.findall(used), *_JOINED_WORDS.findall(used)}
            facts = {word for word in words if _CODE_LIKE.search(word)}
            lines = map(str.strip, used.splitlines())
            facts.update(line for line in lines if len(line) >= SHORTEST_LINE)
            needs.append([fact for fact in facts if holds(history, fact)])
            history += "\n".join(["", step.text, used, *(call.output for call in step.calls)])
    return needs
