"""Any history, any cut and any piece size give requests and windows that the service accepts."""

import itertools
import random

import pytest

from coordinator import OpenAICompactor, RetainedOverflow
from coordinator.testing import Rejection, SimulatedService, check_window, folded_texts, texts
from tests.support import user

pytestmark = pytest.mark.anyio

FAMILIES = ["function_call", "custom_tool_call", "shell_call", "local_shell_call"]
FAMILIES += ["apply_patch_call", "computer_call", "video_read_call"]


class Historian:
    """Writes conversations in which calls are parallel, late or never answered."""

    def __init__(self, dice):
        self.dice, self.numbers, self.late = dice, itertools.count(), []

    def text(self):
        return f"t{next(self.numbers)}" + "." * self.dice.choice([0, 0, 40, 400])

    def pair(self):
        name = f"id{next(self.numbers)}"
        family = self.dice.choice([*FAMILIES, "program", "search", "approval"])
        if family == "approval":
            answer = {"type": "mcp_approval_response", "approval_request_id": name, "approve": True}
            return {"type": "mcp_approval_request", "id": name}, answer
        asks, answers = {
            "program": ("program", "program_output"),
            "search": ("tool_search_call", "tool_search_output"),
        }.get(family, (family, f"{family}_output"))
        call = {"type": asks, "id": f"a_{name}", "call_id": name, "created_by": "model"}
        if family == "function_call" and self.dice.random() < 0.3:
            call["async"] = True
        answer_id = name if family == "local_shell_call" else f"b_{name}"
        return call, {"type": answers, "id": answer_id, "call_id": name, "output": self.text()}

    def response(self):
        dice, items = self.dice, []
        for _ in range(dice.choice([0, 1, 1, 2])):
            items.append({"type": "reasoning", "id": f"rs_{next(self.numbers)}", "summary": []})
        extra = dice.choice(
            ["web_search_call", "from_the_future", "anonymous", "clock", None, None]
        )
        if extra == "anonymous":
            items += [{"type": "tool_search_call"}, {"type": "tool_search_output", "tools": []}]
        elif extra == "clock":
            name = f"id{next(self.numbers)}"
            types = ("clock_call", "clock_call_output")
            items += [{"type": t, "id": f"{t}_{name}", "call_id": name} for t in types]
        elif extra:
            items.append({"type": extra, "id": f"x_{next(self.numbers)}"})
        pairs = [self.pair() for _ in range(dice.choice([0, 0, 1, 3]))]
        if not pairs or dice.random() < 0.3:
            items.append({"role": "assistant", "content": self.text(), "phase": "commentary"})
        items += [call for call, _ in pairs]
        for _, answer in pairs:
            (items if dice.random() < 0.8 else self.late).append(answer)
        return items

    def turn(self):
        dice = self.dice
        items = dice.sample(
            [
                {"role": dice.choice(["system", "developer"]), "content": self.text()},
                {"type": "additional_tools", "role": "developer", "tools": []},
                {"type": "configuration_update", "reasoning": {"effort": "low"}},
            ],
            dice.choice([0, 0, 0, 1, 2]),
        )
        items.append(user(self.text()))
        for _ in range(dice.randint(0, 3)):
            items += self.response()
        if self.late and dice.random() < 0.5:
            items.append(self.late.pop(0))
        return items


@pytest.mark.parametrize("seed", range(60))
async def test_every_request_and_window_is_valid(open_host, seed):
    dice = random.Random(seed)
    historian = Historian(dice)
    history = [item for _ in range(8) for item in historian.turn()]
    size = dice.choice([None, 900, 1_500, 3_000])
    service = SimulatedService(seed, retain=dice.choice(["none", "none", "user", "messages"]))
    compactor = OpenAICompactor(
        service.client(), "m", max_input_tokens=size, tools=[{"type": "computer"}]
    )
    cuts = sorted(dice.sample(range(1, len(history)), 5))
    async with open_host(":memory:", compactor=compactor, trigger_tokens=200) as host:
        session = host.session("s")
        for start, stop in itertools.pairwise([0, *cuts, len(history)]):
            await session.add_items(history[start:stop])
            try:
                await session.compact(force=dice.random() < 0.7)
            except RetainedOverflow:
                assert service.retain != "none"
            async with session.turn(limit=dice.choice([None, None, 1, 5])) as turn:
                check_window(turn.input)
            if is_valid(history[:stop]):
                check_window(without_output_only_fields(await session.get_items()))
        window = await session.get_items()
    assert service.rejections == []
    kept = {text.partition(".")[0] for text in [*texts(window), *folded_texts(window)]}
    # A long system message amid the history may fold, and simulated summaries record none.
    lasting = [
        item
        for item in history
        if item.get("role") not in ("system", "developer") or len(item.get("content", "")) < 400
    ]
    assert {text.partition(".")[0] for text in texts(lasting)} <= kept


def without_output_only_fields(items):
    return [{key: value for key, value in item.items() if key != "created_by"} for item in items]


def is_valid(items):
    try:
        check_window(without_output_only_fields(items))
    except Rejection:
        return False
    return True
