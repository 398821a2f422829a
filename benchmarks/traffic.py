"""The items that the workloads use: recorded ones, or generated ones of their shapes and sizes."""

import itertools
import json
import math
import os
import random
from functools import cache
from pathlib import Path

from coordinator.testing import Rejection, check_window, function_call, message

FOLDER = os.environ.get("COORDINATOR_RECORDINGS")
BYTES_PER_TOKEN = 4

_WORDS = [
    "the",
    "a",
    "of",
    "to",
    "and",
    "file",
    "test",
    "import",
    "return",
    "error",
    '"name":',
    "value;",
    "def",
    "self.",
    "→",
    "if",
    "{}\n",
]


def _recorded(name):
    lines = (Path(FOLDER) / name).read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["items"] for line in lines]


@cache
def conversations():
    """Seventy short conversations with reasoning and tools, 6 KB each on average."""
    if FOLDER:
        return _recorded("conversations.jsonl")
    make = _Maker()
    return [
        [
            make.question(50, 1_500),
            *(make.reasoning() + make.call(70, 80, 40, 700) if n % 2 else []),
            *(make.reasoning() if n % 3 == 0 else []),
            make.answer(150, 400),
        ]
        for n in range(70)
    ]


@cache
def coding():
    """One coding session of about 1,100 items and 175,000 tokens."""
    if FOLDER:
        return _recorded("coding.jsonl")[0]
    make, items = _Maker(), []
    for turn in range(88):
        items.append(make.question(75, 150))
        for step in range((1, 2, 3, 4, 12)[turn % 5]):
            items += [make.answer(100, 210)] * (step % 3 == 1) + make.call(90, 450, 100, 700)
        items.append(make.answer(100, 210))
    return items


def window(tokens):
    """The start of the coding session, up to an answer, less the calls that it never answered."""
    answered = {item.get("call_id") for item in coding() if "output" in item}
    items, size = [], 0
    for item in coding():
        if item.get("type") != "function_call" or item["call_id"] in answered:
            items.append(item)
            size += len(json.dumps(item)) / BYTES_PER_TOKEN
        if size >= tokens and item.get("role") == "assistant":
            return items
    raise ValueError(f"the coding session has only {size:.0f} tokens")


def turns(count):
    """Whole turns of the conversations, from a question to its answer. No two share an id."""
    repeated = itertools.islice(itertools.cycle(_whole_turns()), count)
    return [_renamed(turn, n) for n, turn in enumerate(repeated)]


def history(count):
    """Whole turns, until they make at least this many items."""
    items, source = [], enumerate(itertools.cycle(_whole_turns()))
    while len(items) < count:
        n, turn = next(source)
        items += _renamed(turn, n)
    return items


def chat_history(count):
    """The same in Chat Completions messages."""
    make = _Maker()
    samples = _recorded("chat.jsonl") if FOLDER else [make.chat() for _ in range(50)]
    return _joined(samples, count)


def anthropic_history(count):
    """The same in Anthropic messages. These are always generated."""
    make = _Maker()
    return _joined((make.anthropic() for _ in range(count)), count)


def _joined(samples, count):
    items = []
    for item in itertools.chain.from_iterable(itertools.cycle(samples)):
        if item["role"] != "system":
            items.append(item)
        if len(items) >= count and item["role"] == "assistant" and _is_text(item):
            return items
    raise ValueError("there are no samples")


def _is_text(item):
    return isinstance(item["content"], str) and not item.get("tool_calls")


def split_turns(items):
    starts = [at for at, item in enumerate(items) if item.get("role") == "user"]
    return [items[start:stop] for start, stop in itertools.pairwise([*starts, len(items)])]


@cache
def _whole_turns():
    return [turn for items in conversations() for turn in split_turns(items) if _is_whole(turn)]


def _is_whole(turn):
    if turn[-1].get("role") != "assistant" or any(i.get("role") == "developer" for i in turn):
        return False
    try:
        check_window(turn)
    except Rejection:
        return False
    return True


def _renamed(turn, n):
    copy = json.loads(json.dumps(turn))
    for item, key in itertools.product(copy, ("id", "call_id")):
        if item.get(key):
            item[key] = f"{item[key][:56]}{n:x}"
    if isinstance(copy[0]["content"], str):
        copy[0]["content"] += f" ({n})"
    return copy


class _Maker:
    """Sizes are log-normal, with about the medians and means of the recordings."""

    def __init__(self):
        self._dice = random.Random(0)

    def _text(self, median, mean):
        spread = math.sqrt(2 * math.log(mean / median))
        size = min(self._dice.lognormvariate(math.log(median), spread), 45_000)
        return " ".join(self._dice.choices(_WORDS, k=int(size / 5) + 1))

    def _id(self, prefix):
        return f"{prefix}_{self._dice.randbytes(24).hex()}"

    def question(self, *size):
        return {"role": "user", "content": self._text(*size)}

    def answer(self, *size):
        return {"id": self._id("msg"), **message(self._text(*size))}

    def reasoning(self):
        secret = self._dice.randbytes(self._dice.randrange(500, 2_800)).hex()
        return [
            {"id": self._id("rs"), "type": "reasoning", "summary": [], "encrypted_content": secret}
        ]

    def call(self, *sizes):
        call_id, name = self._id("call")[:29], self._dice.choice(["bash", "edit", "read"])
        call = function_call(name, {"input": self._text(*sizes[:2])}, call_id)
        output = {"type": "function_call_output", "call_id": call_id}
        return [{"id": self._id("fc"), **call}, output | {"output": self._text(*sizes[2:])}]

    def chat(self):
        call, output = self.call(70, 110, 600, 800)
        function = {"name": call["name"], "arguments": call["arguments"]}
        calls = [{"id": call["call_id"], "type": "function", "function": function}]
        return [
            self.question(90, 110),
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": call["call_id"], "content": output["output"]},
            {"role": "assistant", "content": self._text(250, 320)},
        ]

    def anthropic(self):
        call, output = self.call(70, 110, 600, 800)
        use = {"type": "tool_use", "id": call["call_id"], "name": call["name"]}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": output["output"]}
        return [
            self.question(90, 110),
            {"role": "assistant", "content": [use | {"input": json.loads(call["arguments"])}]},
            {"role": "user", "content": [result]},
            {"role": "assistant", "content": self._text(250, 320)},
        ]
