"""The sessions to replay, as turns of steps. A step is one request and its recorded reply."""

import json
import lzma
import random
from itertools import groupby
from pathlib import Path

import attrs

from coordinator.testing import function_call, message, texts

TUNING = ("entire-1", "entire-3", "swe-1", "swe-3")
HELD_OUT = ("entire-6", "entire-7", "entire-9", "swe-2")
GROUPS = {
    "all": (*TUNING, *HELD_OUT),
    "tuning": TUNING,
    "held-out": HELD_OUT,
    "coding": ("coding",),
    "generated": ("generated",),
}
SECONDS_FOR_AN_UNTIMED_ITEM = 4


@attrs.frozen
class Call:
    id: str
    name: str
    arguments: str
    output: str


@attrs.frozen
class Step:
    sent_at: float
    replied_at: float
    text: str
    calls: list[Call]


@attrs.frozen
class Turn:
    prompt: str
    steps: list[Step]
    """Only the last has no calls."""


@attrs.frozen
class Recording:
    name: str
    turns: list[Turn]

    @property
    def steps(self):
        return [step for turn in self.turns for step in turn.steps]

    @property
    def tool_names(self):
        return sorted({call.name for step in self.steps for call in step.calls})


def recorded(folder, names):
    for file in ("agents.jsonl.xz", "more/coding.jsonl.xz"):
        with lzma.open(Path(folder) / file) as lines:
            for session in map(json.loads, lines):
                if session["session_id"] in names:
                    yield in_turns(session["session_id"], session["items"], session.get("times"))


def generated():
    """Large reads, whose calls quote a line that an earlier one showed, with one long pause."""
    draw, items, times, shown = random.Random(0), [], [], []
    for step in range(16):
        if step % 4 == 0:
            items.append({"role": "user", "content": f"Go on with part {step // 4}."})
        arguments = {"near": draw.choice(shown) if shown else "main"}
        shown += [f"def handler_{step}_{line}(request):" for line in range(8)]
        output = "".join(f"{line}\n" + "    pass\n" * 500 for line in shown[-8:])
        items.append(function_call("read", arguments, str(step)))
        items.append({"type": "function_call_output", "call_id": str(step), "output": output})
        if step % 4 == 3:
            items.append(message("That part is done."))
        times += [step * 10 + (900 if step >= 12 else 0)] * (len(items) - len(times))
    return in_turns("generated", items, times)


def in_turns(name, items, times=None):
    """Reshape the items so that every framework's own loop can follow them.

    User messages in a row become one prompt. A call that was never answered gets a short output,
    and a turn that was interrupted gets a closing reply.
    """
    times = times or [at * SECONDS_FOR_AN_UNTIMED_ITEM for at in range(len(items))]
    outputs = {item["call_id"]: item["output"] for item in items if _speaker(item) == "tool"}
    turns, prompts, now = [], [], 0

    def close_turn():
        if turns and turns[-1].steps[-1].calls:
            turns[-1].steps.append(Step(now, now, "Stopped.", []))

    for speaker, run in groupby(zip(items, times, strict=True), lambda pair: _speaker(pair[0])):
        said, moments = zip(*run, strict=True)
        if speaker == "user":
            close_turn()
            prompts += texts(said)
        elif speaker == "model":
            if prompts or not turns or not turns[-1].steps[-1].calls:
                turns.append(Turn("\n\n".join(prompts) or "Go on.", []))
                prompts = []
            calls = [
                Call(c["call_id"], c["name"], c["arguments"], outputs.get(c["call_id"]) or "None.")
                for c in said
                if "call_id" in c
            ]
            text = "\n\n".join(texts(item for item in said if "role" in item)).strip()
            turns[-1].steps.append(Step(now, moments[-1], text or ("" if calls else "OK."), calls))
        now = moments[-1]
    close_turn()
    return Recording(name, turns)


def _speaker(item):
    if item.get("type") == "function_call_output":
        return "tool"
    return "user" if item.get("role") == "user" else "model"
