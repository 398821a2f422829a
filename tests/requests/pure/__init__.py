"""Tests of the passes alone: a window in, a request out. `tools/mutate.py` runs only these."""

import re

from msgspec.structs import replace

from coordinator import Policy
from coordinator.core.messages import Reading, Verdict
from coordinator.core.records import Head, Lowering, Run
from coordinator.dialects.envelopes import entry_of
from coordinator.items.entry import RESPONSES, SHORTENED
from coordinator.requests.cursor import Cursor
from coordinator.requests.request import Draft, Target, WayIn
from tests.support import assistant, call, output, thought, user

PNG = "data:image/png;base64,AAAA"
PICTURE = {"type": "input_image", "image_url": PNG, "detail": "auto"}
ENCRYPTED = {"type": "compaction", "encrypted_content": "opaque"}
READABLE = {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}

PORTABLE, NO_MEDIA, TEXT = (Lowering((*[99] * n, *Lowering().below[n:])) for n in (1, 2, 3))
"""Each covers all of a short window."""


def system(text):
    return {"role": "system", "content": text}


def typed(text):
    """An assistant's message as we write it for the Responses API."""
    return {"type": "message", **assistant(text)}


def text(words):
    return {"type": "text", "text": words}


def chat_calls(*ids):
    function = {"name": "tool", "arguments": "{}"}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def chat_result(id, said="done"):
    return {"role": "tool", "tool_call_id": id, "content": said}


def tool_use(id, **input):
    return {"type": "tool_use", "id": id, "name": "tool", "input": input}


def tool_result(id, said="done"):
    return {"type": "tool_result", "tool_use_id": id, "content": said}


def stored(*items, first=1, time=1.0):
    return [replace(entry_of(item, id), key=id, time=time) for id, item in enumerate(items, first)]


_ITEMS = {
    "q": lambda number, said: user(said),
    "a": lambda number, said: assistant(said),
    "d": lambda number, said: system(said),
    "c": lambda number, said: call(f"id{number}", f'"{said}"'),
    "o": lambda number, said: output(f"id{number}", said),
    "r": lambda number, said: thought(number) | {"encrypted_content": said},
    "s": lambda number, said: user(said),
    "k": lambda number, said: assistant(said),
    "e": lambda number, said: ENCRYPTED | {"encrypted_content": said},
}


def talk(script, first=1):
    """Entries from names such as `q1 c1 o1:500 a1`. Each has 25 tokens, or the number given.

    q question, a answer, d instruction, c call, o its output, r reasoning. A compactor made s, a
    summary in words, k, its acknowledgement, and e, an encrypted one, so their ids are negative.
    """
    entries = []
    for id, word in enumerate(script.split(), first):
        name, _, tokens = word.partition(":")
        make = _ITEMS[name[0]]
        padding = 4 * int(tokens or 25) - 1 - len(entry_of(make(name[1:], name), 0).body)
        id = -id if name[0] in "ske" else id
        entries += stored(make(name[1:], name + "." * padding), first=id, time=float(id))
    return entries


def names(entries):
    """With `~` after a preview, and `[notice]` for the two messages of a notice."""
    found = []
    for entry in entries:
        if b"left out here" in entry.body:
            found.append("[notice]")
        elif name := re.search(rb'"([qadcorske]\d+)', entry.body):
            found.append(name[1].decode() + "~" * bool(entry.traits & SHORTENED))
        elif b"Understood." not in entry.body:
            found.append("?")
    return " ".join(found)


def reading(entries, revision=0, head=None, read=None, **policy):
    """`read` is the first id of the run's own. Unless it is given, the run has stored nothing."""
    read = read or max([0, *(entry.id for entry in entries)]) + 1
    return Reading(head or Head(), Run(1, revision, read, True), entries, Policy(**policy))


def cursor(entries, apis=RESPONSES, lowering=None, **options):
    at = Cursor.at(reading(entries, **options))
    return replace(at, target=Target(apis=apis), lowering=lowering)


def draft(entries, way_in=WayIn.TURN, **fields):
    return Draft(way_in, entries, **{"verdict": Verdict(), **fields})
