"""Items in each API's shapes, and a way to check a table of them."""

import copy

import msgspec

from coordinator.dialects.envelopes import entry_of
from coordinator.dialects.parts import Part
from coordinator.dialects.protocol import Conditions
from coordinator.items.bodies import items_of
from coordinator.items.entry import Entry

PNG = "data:image/png;base64,AAAA"
PDF = "data:application/pdf;base64,BBBB"
LINK = "https://example.com/a"
MARKER = {"type": "ephemeral"}


def check(function, *rows):
    """Each row is an input and what it should give. A whole table is one test, which is quicker."""
    for given, expected in rows:
        found = comparable(function(copy.deepcopy(given)))
        assert found == comparable(expected), f"for {given!r}"


def comparable(value):
    """Parts are equal only to themselves, so they are spelled out, less where they came from."""
    if isinstance(value, Part):
        fields = msgspec.structs.asdict(value) | {"block": None, "slot": None, "value": None}
        return [type(value).__name__, fields | {"parts": comparable(value.parts)}]
    return [comparable(member) for member in value] if isinstance(value, list | tuple) else value


def entry(item, id=1, traits=0, **fields):
    made = entry_of(item, id)
    return msgspec.structs.replace(made, traits=made.traits | traits, **fields)


def window(items):
    """Numbered from 1, apart from those that are entries already."""
    return [i if isinstance(i, Entry) else entry(i, id) for id, i in enumerate(items, 1)]


def by(*rules, **conditions):
    """A function from the items of a window to those that the rules leave."""

    def apply(items):
        entries = window(items)
        for rule in rules:
            given, before = entries, list(entries)
            entries = rule(given, Conditions(**conditions))
            assert given == before
        return items_of(entries)

    return apply


def unchanged(*items):
    return list(items), list(items)


def block(type, **fields):
    return {"type": type, **fields}


def text(words, **fields):
    return block("text", text=words, **fields)


def message(role, *content, **fields):
    is_plain = len(content) == 1 and not isinstance(content[0], dict)
    return {"role": role, "content": content[0] if is_plain else list(content), **fields}


def user(*content, **fields):
    return message("user", *content, **fields)


def assistant(*content, **fields):
    return message("assistant", *content, **fields)


def system(*content, **fields):
    return message("system", *content, **fields)


# Responses


def call(call_id, arguments="{}", **fields):
    return block("function_call", call_id=call_id, name="f", arguments=arguments) | fields


def output(call_id, said="done", **fields):
    return block("function_call_output", call_id=call_id, output=said) | fields


def reasoning(id="rs_1", **fields):
    return block("reasoning", id=id, summary=[], encrypted_content="e") | fields


# Chat Completions


def tool_call(id, arguments="{}", name="f"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*ids, content=None):
    return assistant(content, tool_calls=[tool_call(id) for id in ids])


def tool(id, said="done", **fields):
    return message("tool", said, tool_call_id=id, **fields)


# Anthropic


def use(id, **fields):
    return block("tool_use", id=id, name="f", input={}) | fields


def result(id, said="done", **fields):
    return block("tool_result", tool_use_id=id, content=said) | fields


def thinking(words="Hm", signature="s"):
    return block("thinking", thinking=words, signature=signature)
