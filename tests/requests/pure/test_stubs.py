"""What a stub keeps, and what it says of the rest."""

import json

import pytest

from coordinator.items.bodies import item_of
from coordinator.items.entry import SHORTENED
from coordinator.requests.stubs import RECALL_HEADING, stub
from tests.requests.pure import PICTURE, stored, text, tool_result, tool_use
from tests.support import assistant, call, output, user

WHY = "to save room; the whole is history item 7"
LONG = "a" * 100 + " word" * 400 + "z" * 100
CUT = f"{'a' * 100}\n[truncated: 2,000 characters omitted, {WHY}]\n{'z' * 100}"


def stubbed(item):
    return item_of(stub(*stored(item, first=7)))


def test_a_stub_has_the_start_the_end_and_the_id_to_recall():
    shorter = stub(*stored(output("a", LONG), first=7))
    assert (item_of(shorter), shorter.id, shorter.traits) == (output("a", CUT), 7, SHORTENED)


def test_it_lists_the_names_that_only_the_missing_part_has():
    middle = f"{' word' * 200} first_name last_name src/app.py read_rows{' word' * 200}"
    said = stubbed(output("a", f"first_name {middle} last_name"))["output"]
    assert f"{WHY}; it names read_rows src/app.py]" in said


def test_arguments_keep_every_field_and_their_short_values():
    given = {"type": LONG, "short": "s" * 400, "count": 3, "edits": [{"signature": LONG}]}
    left = given | {"type": CUT, "edits": [{"signature": CUT}]}
    assert json.loads(stubbed(call("a", json.dumps(given)))["arguments"]) == left
    assert stubbed(assistant([tool_use("a", **given)])) == assistant([tool_use("a", **left)])


def test_many_small_blocks_are_cut_as_one_text():
    (result,) = stubbed(user([tool_result("a", [text("word " * 20)] * 30)]))["content"]
    assert len(result["content"]) == 1 and WHY in result["content"][0]["text"]


def test_a_block_that_we_do_not_take_apart_keeps_its_shape():
    found = {"type": "search_result", "source": "s", "title": "t", "content": [text(LONG)]}
    left = found | {"content": [text(CUT)]}
    assert stubbed(user([tool_result("a", [found])])) == user([tool_result("a", [left])])


def test_a_document_of_text_can_be_recalled_so_it_goes():
    document = {"type": "document", "source": {"type": "text", "data": LONG}}
    left = user([tool_result("a", [text(f"[file omitted, {WHY}]")])])
    assert stubbed(user([tool_result("a", [document])])) == left


def test_words_thinking_and_hosted_tools_beside_a_call_stay():
    thinking = {"type": "thinking", "thinking": LONG, "signature": "s"}
    others = [thinking, text(LONG), tool_use("h", query=LONG) | {"type": "server_tool_use"}]
    assert stubbed(assistant([*others, tool_use("a", body=LONG)])) == assistant(
        [*others, tool_use("a", body=CUT)]
    )


@pytest.mark.parametrize(
    "said",
    [
        pytest.param("word " * 85, id="little to save"),
        pytest.param([{"type": "input_text", "text": LONG}, PICTURE], id="a picture"),
        pytest.param(f"{RECALL_HEADING}\n{LONG}", id="recalled"),
    ],
)
def test_what_is_not_worth_it_or_could_not_be_recalled_stays_whole(said):
    (entry,) = stored(output("a", said))
    assert stub(entry) is entry
