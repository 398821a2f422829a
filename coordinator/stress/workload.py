"""The calls of one round on one session. Every item carries a mark that no other has."""

import random
from collections.abc import Iterator

from coordinator.items.bodies import Item
from coordinator.stress.calls import Append, Compact, Pop, Read, TakeTurn, Work
from coordinator.stress.plan import Plan
from coordinator.testing import function_call, message

_WEIGHTS = {"turn": 56, "tool turn": 10, "append": 16, "read": 15, "compact": 3}
_WEIGHTS_WITH_POPS = _WEIGHTS | {"pop": 12}


def round_of(mark: str) -> str:
    return mark.rpartition("/")[0]


def calls_of_round(
    plan: Plan, session_id: str, name: str, chance: random.Random, *, pops: bool
) -> Iterator[Work]:
    weights = _WEIGHTS_WITH_POPS if pops else _WEIGHTS
    kinds = chance.choices(list(weights), list(weights.values()), k=plan.calls_per_round)
    for number, kind in enumerate(kinds):
        mark = f"{name}/{number}"
        match kind:
            case "turn" | "tool turn":
                exchanges = _exchanges(mark, with_tool=kind == "tool turn")
                yield TakeTurn(session_id, exchanges, chance.random() < plan.client_share)
            case "append":
                yield Append(session_id, note(mark), key=mark)
            case "read":
                yield Read(session_id)
            case "compact":
                yield Compact(session_id)
            case "pop":
                yield Pop(session_id)


def note(mark: str) -> list[Item]:
    return [_said("user", f"{mark} note"), _said("assistant", f"{mark} noted")]


def _exchanges(mark: str, *, with_tool: bool) -> list[tuple[Item, Item]]:
    # With their ids chosen here, items are known in full even if their turn is never answered.
    tag = mark.replace("/", "_")
    question = _said("user", f"{mark} question")
    answer = message(f"{mark} answer") | {"id": f"msg_{tag}"}
    if not with_tool:
        return [(question, answer)]
    call = function_call("look_up", {"mark": mark}, f"call_{tag}") | {"id": f"fc_{tag}"}
    output = {"type": "function_call_output", "call_id": f"call_{tag}", "output": f"{mark} found"}
    return [(question, call), (output, answer)]


def _said(role: str, text: str) -> Item:
    return {"role": role, "content": text}
