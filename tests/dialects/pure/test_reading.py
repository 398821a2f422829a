"""From an item of each API to its parts."""

import pytest

from coordinator.dialects import reading
from coordinator.dialects.parts import (
    Binary,
    Binding,
    Bound,
    Linked,
    Media,
    Other,
    Text,
    ToolCall,
    ToolResult,
    bound,
    every,
    texts_in,
    words_of,
)
from coordinator.dialects.reading import read
from tests.dialects.pure.tables import (
    LINK,
    MARKER,
    PDF,
    PNG,
    assistant,
    block,
    call,
    calling,
    check,
    output,
    reasoning,
    result,
    text,
    thinking,
    tool,
    tool_call,
    use,
    user,
)

CACHED = Bound(Binding.CACHE_MARKER)
PDF_TYPE = "application/pdf"


@pytest.fixture(autouse=True)
def no_remembered_readers():
    reading._reader_of.cache_clear()


def parts_of(item):
    """Also checks that each part knows where its value is, since rules change it there."""
    parts = read(item).parts
    for kind, field in ((Text, "text"), (Binary, "data"), (Linked, "id")):
        for part in every(kind, parts):
            if part.slot is None:
                assert "mcp_approval" in part.link
            else:
                holder, key = part.slot
                value = holder[key] if kind is not Linked else holder.get(key) or ""
                assert value == getattr(part, field)
    return parts


def part_of_block(value):
    item = user(value)
    (part,) = parts_of(item)
    assert part.block is value
    return part


def part_of_item(item):
    (part,) = parts_of(item)
    assert part.block is item
    return part


def field(*parts, kind=Binding.FIELD):
    return Bound(kind, parts=[Text(part) if type(part) is str else part for part in parts])


def secret(data):
    return Binary(data, encrypted=True)


def test_messages():
    check(
        parts_of,
        (user("Hi"), [Text("Hi")]),
        (user(None), []),
        (user(7), []),
        (user(["a", text("b"), ["c"], None]), [Text("a"), Text("b"), Text("c")]),
        ({"role": "user", "content": block("x", note="a")}, [Other("x", parts=[Text("a")])]),
        (user("Hi", note="a"), [Text("Hi"), field("a")]),
        ({"role": "user", "text": "a"}, [field("a")]),
        (user("Hi", id="m", type="message", status="completed", note=""), [Text("Hi")]),
        (assistant("Hi", model="m", stop_reason="end_turn", usage={"n": 1}), [Text("Hi")]),
        ({"role": 7, "content": "a"}, [Other("None", parts=[Text("a")])]),
    )


def test_labels():
    check(
        lambda item: read(item).label,
        (user("a"), "user"),
        (tool("c"), "tool"),
        (call("c"), "function_call"),
        (reasoning(), "reasoning"),
        (block("web_search_call"), "web_search_call"),
        (block("message"), "message"),
        ({}, "item"),
    )


def test_text_blocks():
    cited = [block("url_citation", title="a")]
    check(
        part_of_block,
        (text("a"), Text("a")),
        (block("input_text", text="a"), Text("a")),
        (block("refusal", refusal="No"), Text("No")),
        (text(["a"]), Other("text", parts=[Text("a")])),
        (text("a", cache_control={"ttl": "1h"}), Text("a", parts=[CACHED])),
        (text("a", citations=cited), Text("a", parts=[field("a", kind=Binding.CITATION)])),
        (
            block("output_text", text="b", annotations=cited, logprobs=[{"token": "b"}]),
            Text("b", parts=[field("a", kind=Binding.CITATION), field()]),
        ),
    )


def test_media_blocks():
    def document(**source):
        return block("document", source=source)

    check(
        part_of_block,
        (
            block("input_image", image_url=PNG, detail="low"),
            Media("image", PDF_TYPE, parts=[Binary(PNG)]),
        ),
        (
            block("input_file", file_data="BBBB", filename="a.pdf"),
            Media("file", PDF_TYPE, "a.pdf", parts=[Binary("BBBB"), Text("a.pdf")]),
        ),
        (block("input_file", filename=7), Media("file", PDF_TYPE)),
        (block("image_url", image_url={"url": LINK}), Media("image", PDF_TYPE, parts=[Text(LINK)])),
        (block("image_url", image_url=PNG), Media("image", PDF_TYPE, parts=[Binary(PNG)])),
        (
            block("file", file={"file_data": PDF, "filename": "a.pdf"}),
            Media("file", PDF_TYPE, "a.pdf", parts=[Binary(PDF), Text("a.pdf")]),
        ),
        (
            block("input_audio", input_audio={"data": "CCCC", "format": "wav"}),
            Media("audio", "audio/wav", parts=[Binary("CCCC")]),
        ),
        (
            block("image", source=block("base64", media_type="image/png", data="AAAA")),
            Media("image", "image/png", parts=[Binary("AAAA")]),
        ),
        (
            document(type="text", media_type="text/plain", data="a") | {"title": "T"},
            Media("file", "text/plain", "T", is_text=True, parts=[Text("a"), Text("T")]),
        ),
        (
            document(type="content", content=[text("a")]),
            Media("file", is_text=True, parts=[Text("a")]),
        ),
        (
            document(type="url", url=LINK) | {"cache_control": MARKER, "context": "a"},
            Media("file", parts=[Text(LINK), CACHED, Text("a")]),
        ),
    )


def test_the_url_of_media():
    check(
        lambda value: part_of_block(value).url,
        (block("input_image", image_url=PNG), PNG),
        (block("input_file", file_data="BBBB"), PDF),
        (block("input_file", filename="a.pdf", file_url=LINK), LINK),
        (block("input_file", file_id="file-1"), None),
        (block("document", context=f"{LINK} says", source=block("file", file_id="f")), None),
        (block("document", source=block("text", data=LINK)), None),
    )


def test_blocks_that_are_bound_to_a_provider():
    check(
        part_of_block,
        (thinking(), field("Hm", secret("s"), kind=Binding.THINKING)),
        (block("redacted_thinking", data="x"), field(secret("x"), kind=Binding.THINKING)),
        (
            block("compaction", content="So far", encrypted_content="e"),
            field("So far", secret("e"), kind=Binding.SUMMARY),
        ),
    )


def test_strings_in_json_that_we_do_not_know():
    long = "A" * 1000
    check(
        lambda fields: part_of_block(block("new", **fields)).parts,
        ({"a": {"b": ["x", {"c": "y"}], "n": 1}, "id": "i", "e": ""}, [Text("x"), Text("y")]),
        ({"thoughtSignature": "a", "encrypted_index": "b"}, [secret("a"), secret("b")]),
        ({"a": block("reasoning.encrypted", data="x", note="y")}, [secret("x"), Text("y")]),
        ({"b64_json": "x", "data": "y"}, [Binary("x"), Text("y")]),
        ({"inline_data": {"data": "x", "note": "y"}}, [Binary("x"), Text("y")]),
        ({"a": block("image", data="x")}, [Binary("x")]),
        ({"data": long, "result": long, "a": long}, [Binary(long), Binary(long), Text(long)]),
        ({"a": [PNG]}, [Binary(PNG)]),
        ({"logprobs": [{"token": "x"}], "cache_control": MARKER}, [field(), CACHED]),
        # A tool's arguments may have any names.
        (
            {"input": {"id": "x", "a": [{"type": "y", "signature": "z", "base64": "w"}]}},
            [Text("x"), Text("y"), Text("z"), Text("w")],
        ),
    )


def test_anthropic_calls_and_results():
    found = [block("web_search_result", title="T", encrypted_content="e")]
    check(
        part_of_block,
        (
            use("t", input={"status": "a"}, cache_control=MARKER),
            ToolCall("tool_use:t", "f", {"status": "a"}, parts=[Text("a"), CACHED]),
        ),
        (block("tool_use", id="t", name="f"), ToolCall("tool_use:t", "f", {})),
        (use("s", type="server_tool_use"), ToolCall("server_tool_use:s", "f", {}, hosted=True)),
        (use("s", type="mcp_tool_use"), ToolCall("server_tool_use:s", "f", {}, hosted=True)),
        (result("t", cache_control=MARKER), ToolResult("tool_use:t", parts=[Text("done"), CACHED])),
        (
            result("t", [text("a")], is_error=True),
            ToolResult("tool_use:t", failed=True, parts=[Text("a"), field()]),
        ),
        (
            result("s", found, type="web_search_tool_result"),
            ToolResult(
                "server_tool_use:s",
                hosted=True,
                parts=[Other("web_search_result", parts=[Text("T"), secret("e")])],
            ),
        ),
    )


def test_chat_calls():
    def call_in(value):
        (part,) = parts_of(assistant(None, tool_calls=[value]))
        assert part.block is value
        return part

    signed = {"extra_content": {"google": {"thought_signature": "s"}}}
    plain = ToolCall("tool_call:c", "f", "{}", parts=[Text("{}", is_json=True)])
    check(
        call_in,
        (tool_call("c"), plain),
        (tool_call("c") | {"custom": None}, plain),
        (
            tool_call(None, "") | signed,
            ToolCall("tool_call:", "f", "", parts=[Text("", is_json=True), field(secret("s"))]),
        ),
        (tool_call("c", {"id": "a"}), ToolCall("tool_call:c", "f", {"id": "a"}, parts=[Text("a")])),
        (tool_call("c", None, None), ToolCall("tool_call:c", "", "")),
        (
            block("custom", id="c", custom={"name": "sh", "input": "ls"}),
            ToolCall("tool_call:c", "sh", "ls", parts=[Text("ls")]),
        ),
        ({"id": "c", "function": "f()"}, ToolCall("tool_call:c", "", "", parts=[field("f()")])),
    )


def test_chat_results():
    check(
        part_of_item,
        (tool("c"), ToolResult("tool_call:c", parts=[Text("done")])),
        (tool("c", status="success"), ToolResult("tool_call:c", parts=[Text("done")])),
        (tool("c", status="error"), ToolResult("tool_call:c", failed=True, parts=[Text("done")])),
    )


def test_chat_messages():
    called = ToolCall("tool_call:c", "f", "{}", parts=[Text("{}", is_json=True)])
    check(
        parts_of,
        (calling("c", "c", content="a"), [Text("a"), called, called]),
        (assistant(None, refusal="No"), [Text("No")]),
        (calling("c") | {"refusal": "No"}, [Text("No"), called]),
        (assistant("a", refusal=None, tool_calls=[]), [Text("a")]),
        (assistant(None, refusal=[text("No")]), [Other("refusal", parts=[Text("No")])]),
        (assistant("a", reasoning_content="Hm"), [Text("a"), field("Hm", kind=Binding.THINKING)]),
        (assistant(None, tool_calls=["f()"]), [Other("tool_calls", parts=[Text("f()")])]),
        (assistant(None, tool_calls="f()"), [Other("tool_calls", parts=[Text("f()")])]),
        (
            assistant(None, function_call={"name": "f", "arguments": "{}"}),
            [Other("function_call", parts=[Text("f"), Text("{}")])],
        ),
        (
            assistant(None, audio={"id": "au", "data": "CCCC", "transcript": "Hi"}),
            [Other("audio", parts=[Binary("CCCC"), Text("Hi")])],
        ),
    )


def test_responses_calls():
    click = block("click", button="left")
    arguments = [Text("{}", is_json=True)]
    check(
        part_of_item,
        (
            call("c", namespace="n"),
            ToolCall("function_call:c", "f", "{}", parts=[*arguments, field("n")]),
        ),
        (
            block("custom_tool_call", call_id="c", name="sh", input="ls"),
            ToolCall("custom_tool_call:c", "sh", "ls", parts=[Text("ls")]),
        ),
        (
            block("computer_call", call_id="c", action=None, actions=[click]),
            ToolCall("computer_call:c", "computer", [click], parts=[Text("left")]),
        ),
        (block("tool_search_call"), ToolCall("tool_search_call:", "tool_search", {}, hosted=True)),
        (
            block("program", call_id="p", code="f()"),
            ToolCall("program:p", "program", "f()", hosted=True, parts=[Text("f()")]),
        ),
        (
            block("mcp_approval_request", id="r", name="f", arguments="{}"),
            ToolCall("mcp_approval_request:r", "f", "{}", hosted=True, parts=arguments),
        ),
    )


def test_responses_outputs():
    done, screen = [Text("done")], block("computer_screenshot", image_url=PNG)
    check(
        part_of_item,
        (output("c"), ToolResult("function_call:c", parts=done)),
        (
            output("c", [block("input_text", text="done")]),
            ToolResult("function_call:c", parts=done),
        ),
        (
            output("c", block("x", a="done")),
            ToolResult("function_call:c", parts=[Other("x", parts=done)]),
        ),
        (
            output("c", type="apply_patch_call_output", status="failed"),
            ToolResult("apply_patch_call:c", failed=True, parts=done),
        ),
        (
            output("c", screen, type="computer_call_output"),
            ToolResult("computer_call:c", parts=[Media("image", parts=[Binary(PNG)])]),
        ),
        (block("local_shell_call_output", id="c"), ToolResult("local_shell_call:c")),
        (block("local_shell_call_output", id="x", call_id="c"), ToolResult("local_shell_call:c")),
        (
            block("program_output", call_id="p", result="done"),
            ToolResult("program:p", hosted=True, parts=[field("done")]),
        ),
        (
            block("mcp_approval_response", approval_request_id="r"),
            ToolResult("mcp_approval_request:r", hosted=True),
        ),
    )


def test_other_responses_items():
    drawn = block("image_generation_call", result="AAAA", revised_prompt="A cat")
    check(
        part_of_item,
        (
            reasoning(summary=[block("summary_text", text="Hm")]),
            field("Hm", secret("e"), kind=Binding.THINKING),
        ),
        (block("compaction", encrypted_content="e"), field(secret("e"), kind=Binding.SUMMARY)),
        (
            block("web_search_call", action={"query": "q"}),
            Other("web_search_call", parts=[Text("q")]),
        ),
        (block("new_call", result="a"), Other("new_call", parts=[Text("a")])),
        (drawn, Other(drawn["type"], parts=[Text("A cat"), Binary("AAAA", optional=True)])),
        (drawn | {"result": None}, Other(drawn["type"], parts=[Text("A cat")])),
    )


def test_removing_parts_leaves_the_rest_as_it_was():
    def without(kind):
        def remove(item):
            content = read(item)
            content.remove(every(kind, content.parts))
            return content.item

        return remove

    check(
        without(Bound),
        (assistant(thinking(), text("a", citations=[{}]), note="b"), assistant(text("a"))),
        (user(result("t", [text("a", cache_control=MARKER)])), user(result("t", [text("a")]))),
        (reasoning(), {}),
    )
    check(
        without(Text),
        (user(result("t", [text("a"), block("x")])), user(result("t", [block("x")]))),
        (user("a"), {"role": "user"}),
        (user(["a"]), user(["a"])),
    )
    # Neither of these is a block in a list, and their items need them.
    screen = output("c", block("computer_screenshot"))
    check(without(Media), (screen, screen))
    assert read(output("c", block("x"))).parts[0].parts[0].block is None


def test_words():
    parts = read(
        assistant(thinking(), text("a"), text(""), use("t", input={"q": "b"}), text("c"))
    ).parts
    assert texts_in(parts) == ["Hm", "a", "b", "c"]
    assert words_of(parts) == "a\n\nc"
    assert bound(Binding.THINKING, parts) == parts[:1]
    assert bound(Binding.SUMMARY, parts) == []
    assert parts[3].arguments_text == '{"q":"b"}'


def test_an_unknown_item_can_be_quoted_whole_with_its_numbers():
    item = {"type": "weather_call", "degrees": 21}
    assert read(item).parts[0].value == item
