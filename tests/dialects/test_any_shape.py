"""Any JSON object may be stored as an item. None may raise, lose text or take quadratic time."""

import gc
import random
import time

import pytest

from coordinator.dialects.envelopes import fingerprint
from coordinator.dialects.parts import texts_in
from coordinator.dialects.protocol import Conditions
from coordinator.dialects.reading import read
from coordinator.dialects.responses.pinned import merged_configuration
from coordinator.errors import UnreadableSummary
from coordinator.items.entry import (
    ANTHROPIC,
    CHAT,
    RESPONSES,
    Kind,
)
from coordinator.requests.windows import valid
from tests.dialects.pure.tables import (
    MARKER,
    PDF,
    PNG,
    assistant,
    block,
    call,
    calling,
    output,
    reasoning,
    result,
    system,
    text,
    thinking,
    tool,
    use,
    user,
    window,
)

APIS = (RESPONSES, CHAT, ANTHROPIC)
CHANGES = {"add": [{"definition": {"name": "f"}}], "remove": [{"name": "g"}]}
SOUND_ITEMS = [
    system("s"),
    user(block("input_text", text="a"), block("input_file", file_data=PDF, filename="f")),
    reasoning(provider_data={}),
    assistant(block("output_text", text="a", annotations=[]), type="message", id="m"),
    call("c", id="m", caller={"caller_id": "p"}),
    output("c", [block("input_image", image_url=PNG)]),
    block("computer_call", call_id="c", id="m", action={"type": "click"}),
    block("image_generation_call", id="m", result="AAAA"),
    block("compaction_trigger", note="compaction_trigger"),
    block("configuration_update", tools=CHANGES),
    user(block("file", file={"file_data": PDF}), block("input_audio", input_audio={"data": "A"})),
    calling("c", "c") | {"refusal": "No", "thinking_blocks": [thinking()]},
    tool("c"),
    assistant(thinking(), text("a", citations=[{}]), use("c"), use("c")),
    user(text("a", cache_control=MARKER), result("c", [text("a")], is_error=True)),
    user(block("image", source=block("base64", media_type="image/png", data="AAAA"))),
    assistant(use("s", type="server_tool_use"), result("s", type="web_search_tool_result")),
    assistant(block("compaction", content="So far")),
]
ODD_VALUES = [None, True, 0, 1.5, "", " ", "a:b", [], {}, [[]], [None], ["x"], [{}], {"type": []}]
WORDS = ["type", "role", "content", "id", "user", "tool", "message", "tool_calls", "tool_result"]


def damaged(value, chance):
    if chance.random() < 0.1:
        return chance.choice(chance.choice([ODD_VALUES, ODD_VALUES, WORDS, SOUND_ITEMS]))
    if isinstance(value, list):
        return [damaged(member, chance) for member in value]
    if isinstance(value, dict):
        keys = [chance.choice(WORDS) if chance.random() < 0.05 else key for key in value]
        return {
            key: damaged(inner, chance) for key, inner in zip(keys, value.values(), strict=True)
        }
    return value


def sent(items, api, **conditions):
    return valid(window(items), Conditions(api, for_a_turn=True, **conditions))


def test_damaged_items_stop_no_window():
    for seed in range(300):
        chance = random.Random(seed)
        drawn = [damaged(item, chance) for item in chance.choices(SOUND_ITEMS, k=8)]
        items = [user("first"), *(item for item in drawn if isinstance(item, dict)), user("last")]
        entries = window(items)
        assert all(each.tokens > 0 and fingerprint(each) for each in entries)
        merged_configuration(entries * 2)
        for api in APIS:
            try:
                bodies = b"".join(each.body for each in sent(items, api, for_sdk=seed % 5 == 0))
            except UnreadableSummary:
                assert any(each.kind is Kind.COMPACTION for each in entries)
            else:
                assert b"first" in bodies and b"last" in bodies, seed


def nested(wrap, depth):
    value = "deep down"
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "items",
    [
        [user(block("new", a=nested(lambda inner: {"a": inner}, 125)))],
        [user(nested(lambda inner: [inner], 127))],
        [assistant(use("t", input=nested(lambda inner: {"id": inner}, 125))), user(result("t"))],
        [call("c", '{"a":' * 600 + '"deep down"' + "}" * 600), output("c")],
        [assistant(None, function_call={"name": "f", "arguments": "deep down"})],
        [assistant(None, audio={"id": "au", "transcript": "deep down"})],
    ],
)
def test_text_in_odd_places_is_found_and_carried_to_every_api(items):
    assert "deep down" in "".join(texts_in(read(items[0]).parts))
    for api in APIS:
        assert b"deep down" in b"".join(each.body for each in sent(items, api))


def many_tools(count):
    tools = [{"name": str(n)} for n in range(count)]
    return [block("configuration_update", tools={change: tools}) for change in ("add", "remove")]


@pytest.mark.parametrize(
    ("api", "items"),
    [
        (ANTHROPIC, lambda n: [assistant(*[use("t")] * n), user(*[result("t")] * n)]),
        (ANTHROPIC, lambda n: [system("s"), *[user("q"), assistant("a")] * n]),
        (RESPONSES, lambda n: [call(str(id)) for id in range(n)]),
        (RESPONSES, many_tools),
    ],
)
def test_time_grows_with_size_and_no_faster(api, items):
    def seconds(count):
        given, start = items(count), time.process_time()
        merged_configuration(sent(given, api))
        return time.process_time() - start

    gc.disable()  # a collection takes as long as the whole test run's heap is large
    try:
        assert any(seconds(4000) < 40 * seconds(250) for _ in range(3))
    finally:
        gc.enable()
