"""From an item to its entry."""

import json

from coordinator.dialects import reading
from coordinator.dialects.envelopes import changed, entry_of, fingerprint, if_anything_is_left
from coordinator.items.bodies import item_of, items_of
from coordinator.items.entry import (
    ANTHROPIC,
    ANY_API,
    CHAT,
    DECLARES,
    HOSTED,
    MAY_STAY_OPEN,
    RESPONSES,
    SHORTENED,
    THINKS,
    Kind,
)
from tests.dialects.pure.tables import (
    MARKER,
    assistant,
    block,
    call,
    calling,
    check,
    entry,
    message,
    output,
    reasoning,
    result,
    system,
    text,
    thinking,
    tool,
    tool_call,
    use,
    user,
)

SEARCH, FOUND = use("s", type="server_tool_use"), result("s", type="web_search_tool_result")


def fields(*names):
    reading._reader_of.cache_clear()
    return lambda item: [getattr(entry_of(item, 1), name) for name in names]


def test_kinds_and_apis():
    said = block("output_text", text="a")
    check(
        fields("kind", "apis"),
        (user("a"), (Kind.USER, ANY_API)),
        (assistant("a", type="message"), (Kind.ASSISTANT, ANY_API)),
        (system("a"), (Kind.INSTRUCTION, ANY_API)),
        (message("developer", "a"), (Kind.INSTRUCTION, ANY_API)),
        (message("narrator", "a"), (Kind.OTHER, ANY_API)),
        ({}, (Kind.OTHER, ANY_API)),
        (block("new"), (Kind.OTHER, ANY_API)),
        (user(block("new")), (Kind.USER, ANY_API)),
        (user(text("a")), (Kind.USER, CHAT | ANTHROPIC)),
        (user(text("a"), said), (Kind.USER, ANY_API)),
        (assistant(block("refusal", refusal="No")), (Kind.ASSISTANT, RESPONSES | CHAT)),
        # Responses
        (assistant(said), (Kind.ASSISTANT, RESPONSES)),
        (assistant("a", type="message", id="msg_1"), (Kind.ASSISTANT, RESPONSES)),
        (assistant("a", id="1"), (Kind.ASSISTANT, ANY_API)),
        (assistant(text("a"), type="message", id="1"), (Kind.ASSISTANT, CHAT | ANTHROPIC)),
        (call("c"), (Kind.CALL, RESPONSES)),
        (output("c"), (Kind.OUTPUT, RESPONSES)),
        (block("new", call_id="c"), (Kind.OTHER, ANY_API)),
        (block("function_call_output"), (Kind.OTHER, ANY_API)),
        (reasoning(), (Kind.REASONING, RESPONSES)),
        (block("compaction"), (Kind.COMPACTION, RESPONSES)),
        (block("additional_tools"), (Kind.TOOLS, RESPONSES)),
        (block("configuration_update"), (Kind.CONFIGURATION, RESPONSES)),
        (block("web_search_call", id="ws_1"), (Kind.OTHER, RESPONSES)),
        (block("mcp_list_tools"), (Kind.OTHER, RESPONSES)),
        (block("item_reference"), (Kind.OTHER, RESPONSES)),
        # Chat Completions
        (user("a", name="Ann"), (Kind.USER, CHAT)),
        (user(text("a"), block("image_url")), (Kind.USER, CHAT)),
        (calling("c"), (Kind.CALL, CHAT)),
        (tool("c"), (Kind.OUTPUT, CHAT)),
        ({"tool_calls": [tool_call("c")]}, (Kind.OTHER, ANY_API)),
        # Anthropic
        (assistant("a", type="message", id="1", stop_reason=None), (Kind.ASSISTANT, ANY_API)),
        (assistant(use("t")), (Kind.CALL, ANTHROPIC)),
        (user(result("t"), text("a")), (Kind.OUTPUT, ANTHROPIC)),
        (assistant(text("a", citations=None)), (Kind.ASSISTANT, ANTHROPIC)),
        (assistant(block("compaction")), (Kind.COMPACTION, ANTHROPIC)),
        (assistant(block("compaction"), text("a")), (Kind.ASSISTANT, ANTHROPIC)),
        (system("a", clear_at="next_user_message"), (Kind.INSTRUCTION, ANTHROPIC)),
    )


def test_traits():
    check(
        fields("traits", "apis"),
        (call("c"), (0, RESPONSES)),
        (call("c", **{"async": True}), (MAY_STAY_OPEN, RESPONSES)),
        (call("c", **{"async": False}), (0, RESPONSES)),
        (output("c", **{"async": True}), (0, RESPONSES)),
        (block("tool_search_call", execution="server"), (MAY_STAY_OPEN | HOSTED, RESPONSES)),
        (block("tool_search_call", execution="client"), (HOSTED, RESPONSES)),
        (block("program_output"), (HOSTED, RESPONSES)),
        (assistant("a", reasoning_content="Hm"), (0, CHAT)),
        (assistant("a", thinking_blocks=[thinking()]), (THINKS, CHAT)),
        (assistant(thinking()), (THINKS, ANTHROPIC)),
        (assistant(block("redacted_thinking")), (THINKS, ANTHROPIC)),
        (assistant(thinking(signature="")), (0, CHAT | ANTHROPIC)),
        (assistant(text("a", signature="s")), (0, CHAT | ANTHROPIC)),
        (assistant(thinking(), SEARCH, FOUND), (THINKS | HOSTED, ANTHROPIC)),
        (system("a", output_config={}), (DECLARES, ANTHROPIC)),
        (system(block("tool_addition")), (DECLARES, ANTHROPIC)),
        (system(text("a")), (0, CHAT | ANTHROPIC)),
        (system("a", clear_at="next_user_message"), (0, ANTHROPIC)),
    )


def test_links():
    check(
        fields("kind", "opens", "closes"),
        (user("a"), (Kind.USER, (), ())),
        (call("c"), (Kind.CALL, ["function_call:c"], ())),
        (output("c"), (Kind.OUTPUT, (), ["function_call:c"])),
        (calling("a", "a", content="Hi"), (Kind.CALL, ["tool_call:a", "tool_call:a"], ())),
        (user(result("a"), result("b")), (Kind.OUTPUT, (), ["tool_use:a", "tool_use:b"])),
        (assistant(SEARCH, FOUND, text("a")), (Kind.ASSISTANT, (), ())),
        (assistant(use("t"), SEARCH, FOUND), (Kind.CALL, ["tool_use:t"], ())),
        (assistant(FOUND, text("a")), (Kind.ASSISTANT, (), ["server_tool_use:s"])),
    )


def test_names_and_callers():
    check(
        fields("name", "caller"),
        (call("c", id="fc_1"), ("fc_1", None)),
        (call("c", id=7, caller="p"), (None, None)),
        (call("c", caller=block("direct")), (None, None)),
        (call("c", caller=block("program", caller_id="p")), (None, "program:p")),
    )


def test_an_entry_holds_its_item():
    made = entry_of(user("é"), 7)
    assert (made.id, made.body) == (7, '{"role":"user","content":"é"}'.encode())
    assert entry_of(user("a"), 7, b"at hand").body == b"at hand"


def test_tokens():
    def tokens(case):
        """Of an item that is padded to this many bytes."""
        fields, size = case
        room = size - len(json.dumps(fields | {"pad": ""}, separators=(",", ":")))
        count = entry_of(fields | {"pad": "." * room}, 1).tokens
        assert type(count) is int
        return count

    picture = {"file_data": "A" * 8000}
    check(
        tokens,
        (({}, 103), 26),
        (({}, 2000), 501),
        # Small items are not looked into.
        (({"n": "1" * 800}, 1000), 251),
        # Past a quarter of an item, each digit counts as three characters.
        (({"n": "1" * 800}, 1001), 651),
        (({"n": "0123456789" * 50}, 2000), 501),
        (({"n": "0123456789" * 50}, 1999), 750),
        (({"n": "X" * 1000}, 2000), 501),
        # Encrypted content counts a quarter, and each piece of media a thousand tokens at most.
        (({"encrypted_content": "e" * 1600}, 2000), 201),
        (({"a": picture, "b": picture}, 16_400), 2101),
        (({"file_data": "A" * 1000}, 2000), 501),
    )


def test_another_version_keeps_its_place_and_marks_but_has_no_row():
    old = entry(assistant(thinking(), text("a")), 5, SHORTENED, prefix=9, time=2.0, key=5)
    new = changed(old, assistant(use("t")))
    assert (new.id, new.prefix, new.time, new.key, new.traits) == (5, 9, 2.0, 0, SHORTENED)
    assert (item_of(new), new.opens) == (assistant(use("t")), ("tool_use:t",))
    assert changed(old, assistant(thinking())).traits == SHORTENED | THINKS


def test_an_item_with_nothing_to_say_goes():
    check(
        lambda item: items_of(if_anything_is_left(entry(user("a")), item)),
        ({}, []),
        (assistant(thinking(), text(" ")), []),
        (assistant("a"), [assistant("a")]),
        (assistant(use("t")), [assistant(use("t"))]),
    )


def test_fingerprints_tell_apart_only_what_is_said():
    alike = [
        [
            assistant("a"),
            {"content": "a", "role": "assistant", "refusal": None, "tool_calls": []},
            assistant("a", type="message", id="1", status="completed", created_by="x"),
            assistant("a", _agents_mark=1, cache_control={}),
            assistant("a", thinking_blocks=[thinking()]),
            assistant(block("output_text", text="a", annotations=[])),
            assistant(block("input_text", text="a")),
            assistant(thinking(), text("a", cache_control=MARKER)),
        ],
        [user("a")],
        [assistant("b")],
        [assistant("a", type="note")],
        [assistant(block("refusal", text="a"))],
        [assistant(text("a"), text("b")), assistant(text("a", citations=None), text("b"))],
        [assistant(text("a"), text("c"))],
        [assistant(["a", "b"])],
        [assistant(["a", "c"])],
        [user(result("t", [text("a")])), user(result("t", [text("a", cache_control=MARKER)]))],
        # Reasoning that is not signed is never taken out, so it counts.
        [assistant("a", reasoning="x"), assistant("a", reasoning="x", cache_control=MARKER)],
    ]
    prints = [{fingerprint(entry(item)) for item in group} for group in alike]
    assert [len(found) for found in prints] == [1] * len(alike)
    assert len(set().union(*prints)) == len(alike)
    assert len(fingerprint(entry({}))) == 16
