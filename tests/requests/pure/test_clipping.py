"""Shorter copies of one item."""

import json

import pytest

from coordinator.dialects.envelopes import entry_of
from coordinator.items.bodies import item_of
from coordinator.items.entry import NO_ID, SHORTENED, UNSAVED, tokens_of
from coordinator.requests.clipping import clamp, clip, fair_share, media_in, preview, without_media
from tests.requests.pure import ENCRYPTED, PICTURE, PNG, talk, text, tool_result, tool_use
from tests.support import assistant, call, output, user

LONG = "a" * 1_000 + "z" * 1_000
ENDS = f"{'a' * 100}\n[truncated: 1,800 characters omitted, why]\n{'z' * 100}"
SCREENSHOT = {
    "type": "computer_call_output",
    "call_id": "c",
    "output": {"type": "computer_screenshot", "image_url": PNG + "A" * 2_000},
}


def clipped(item, size=0, **options):
    return item_of(clip(entry_of(item, 1), size, "why", **options))


@pytest.mark.parametrize(
    ("sizes", "room", "share"),
    [([100, 100], 101, 50), ([500, 10, 300], 210, 100), ([10, 20], 100, 20), ([], 100, 0)],
)
def test_what_the_small_ones_leave_is_shared_by_the_large(sizes, room, share):
    assert fair_share(sizes, room) == share


def test_a_text_keeps_its_start_and_its_end_and_says_what_is_missing():
    assert clipped(output("c", LONG)) == output("c", ENDS)
    assert clipped(output("c", "a" * 200)) == output("c", "a" * 200)


def test_with_no_room_for_a_notice_only_the_start_stays():
    assert clipped(user(LONG), 0, shortest=5) == user("aaaaa[cut]")
    assert clipped(user(LONG), 0, shortest=0) == user("[cut]")


@pytest.mark.parametrize("said", [LONG * 5, "é\n" * 5_000, "12,34," * 2_000], ids=len)
@pytest.mark.parametrize("tokens", [300, 900])
def test_a_preview_takes_most_of_its_room_and_no_more(said, tokens):
    assert tokens / 2 < preview(entry_of(output("c", said), 1), tokens).tokens <= tokens + 1


def test_an_item_that_is_just_small_enough_is_not_cut():
    entry = entry_of(user(LONG), 1)
    assert clip(entry, len(entry.body), "why").body == entry.body


@pytest.mark.parametrize(
    ("id", "where"), [(1, "; the whole is history item 1"), (NO_ID, ""), (UNSAVED, "")]
)
def test_a_preview_names_the_stored_item(id, where):
    shorter = preview(entry_of(output("c", LONG), id), 0)
    assert item_of(shorter) == output("c", ENDS.replace("why", f"to save room{where}"))
    assert (shorter.id, shorter.traits, shorter.key) == (id, SHORTENED, 0)


@pytest.mark.parametrize("said", ["short", "a" * 210])
def test_a_preview_that_would_save_nothing_is_not_made(said):
    entry = entry_of(output("c", said), 1)
    assert preview(entry, 0) is entry


def test_arguments_stay_json():
    assert json.loads(clipped(call("c", LONG))["arguments"]) == {"truncated": ENDS}


def test_each_run_of_blocks_becomes_one_text():
    image = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    result = tool_result("c", [text("one"), image, text("two")])
    assert clipped(user([text("three"), text("four"), result, text("five"), image])) == user(
        [
            text("three\nfour"),
            tool_result("c", [text("one\n[image omitted, why]\ntwo")]),
            text("five\n[image omitted, why]"),
        ]
    )


def test_a_joined_text_has_its_roles_type_and_no_field_of_the_old_blocks():
    said = {"type": "output_text", "text": "Hello", "annotations": []}
    assert clipped(assistant([said | {"logprobs": [1]}])) == assistant([said])


def test_without_its_media_an_item_keeps_all_of_its_text():
    entry = entry_of(user([{"type": "input_text", "text": LONG}, PICTURE]), 7)
    gone = "[image omitted, to save room; the whole is history item 7]"
    assert item_of(without_media(entry)) == user(
        [{"type": "input_text", "text": f"{LONG}\n{gone}"}]
    )
    assert (media_in(entry), media_in(without_media(entry))) == ({"image"}, set())


def test_a_picture_that_its_item_needs_stays():
    assert (clipped(SCREENSHOT), media_in(entry_of(SCREENSHOT, 1))) == (SCREENSHOT, set())


@pytest.mark.parametrize(("picture", "left"), [("A" * 201, None), ("A" * 200, "A" * 200)], ids=str)
def test_a_generated_picture_goes_whole_or_not_at_all(picture, left):
    made = {"type": "image_generation_call", "id": "ig_1"}
    assert clipped(made | {"result": picture}) == made | {"result": left}


@pytest.mark.parametrize(
    "item",
    [
        assistant([{"type": "thinking", "thinking": LONG, "signature": "s"}]),
        assistant([{"type": "compaction", "content": LONG}]),
        assistant("Hi") | {"thinking_blocks": [{"thinking": LONG, "signature": "s"}] * 9},
        ENCRYPTED | {"encrypted_content": LONG},
    ],
)
def test_what_is_signed_goes_back_unchanged(item):
    assert clipped(item) == item


def test_thinking_that_is_not_signed_is_cut():
    item = assistant("Hi") | {"reasoning_content": LONG}
    assert clipped(item) == item | {"reasoning_content": ENDS}


@pytest.mark.parametrize(
    "holding",
    [
        lambda rows: assistant([tool_use("c", table=[{"rows": rows}])]),
        lambda rows: {"type": "file_search_call", "id": "fs_1", "results": rows},
        lambda rows: assistant([text("Hi"), tool_use("c")]) | {"extra": rows},
    ],
)
def test_long_lists_are_cut(holding):
    assert clipped(holding(["row"] * 2_000)) == holding(["row"] * 8)
    assert clipped(holding(["row"] * 2_000), 2_000) == holding(["row"] * 20)


def test_a_compactor_gets_the_small_items_whole_and_least_of_a_large_question():
    entries = talk("a1:100 q2:5000 a2:5000")
    small, question, answer = clamp(entries, 2_100)
    assert small is entries[0]
    assert 150 < question.tokens <= 251 and 600 < answer.tokens <= 1_001
    assert "omitted, too large to compact]" in item_of(answer)["content"]


def test_what_fits_a_compactor_is_not_touched():
    entries = talk("q1:100 a1:100")
    assert clamp(entries, 200) == entries


def test_numbers_are_clamped_by_their_tokens():
    numbers = entry_of(output("c", "12,34," * 500), 1)
    assert len(numbers.body) < 4 * 1_000 < 4 * numbers.tokens
    assert tokens_of(clamp([numbers], 1_000)) <= 1_001
