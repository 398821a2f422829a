"""From parts to the items of each API."""

import json
import re

from coordinator.dialects import anthropic, chat, responses
from coordinator.dialects.parts import Binary, Media, Text, ToolCall, ToolResult
from coordinator.dialects.writing import (
    arguments_object,
    portable_id,
    portable_name,
    split_data_url,
)
from tests.dialects.pure.tables import (
    LINK,
    PDF,
    PNG,
    assistant,
    block,
    call,
    check,
    output,
    result,
    text,
    tool,
    tool_call,
    use,
    user,
)


def media(kind, url, name=None):
    return Media(kind, name=name, parts=[Binary(url) if url.startswith("data:") else Text(url)])


def notice(kind):
    return f"[{kind} omitted, as it cannot be sent here]"


def written(api, role):
    return lambda parts: api.DIALECT.write(role, parts)


A, B = Text("a"), Text("b")
CALL = ToolCall("any:c", "f", '{"x": 1}')
PICTURE, SOUND = media("image", PNG), media("audio", "data:audio/mpeg;base64,CCCC")


def returned(*parts, failed=False):
    return ToolResult("any:c", failed, parts=parts)


def test_responses():
    picture = block("input_image", image_url=PNG, detail="auto")
    check(
        written(responses, "user"),
        ([], []),
        ([A, B], [user("a\n\nb")]),
        ([A, PICTURE], [user(block("input_text", text="a"), picture)]),
        (
            [media("file", PDF, "a.pdf")],
            [user(block("input_file", file_data=PDF, filename="a.pdf"))],
        ),
        ([media("file", PDF)], [user(block("input_file", file_data=PDF, filename="file.pdf"))]),
        ([media("file", LINK)], [user(block("input_file", file_url=LINK))]),
        ([SOUND], [user(notice("audio"))]),
        ([media("image", "file-1")], [user(notice("image"))]),
        ([A, returned(B)], [output("c", "b"), user("a")]),
        ([returned(PICTURE)], [output("c", [picture])]),
    )
    check(
        written(responses, "assistant"),
        ([A, CALL], [assistant("a", type="message"), call("c", '{"x":1}')]),
    )


def test_chat():
    picture = block("image_url", image_url={"url": PNG})
    label = text("[Data that the tool call c returned:]")
    check(
        written(chat, "user"),
        ([], []),
        ([A, B], [user("a\n\nb")]),
        ([A, PICTURE], [user(text("a"), picture)]),
        (
            [media("file", PDF, "a.pdf")],
            [user(block("file", file={"file_data": PDF, "filename": "a.pdf"}))],
        ),
        (
            [media("file", PDF)],
            [user(block("file", file={"file_data": PDF, "filename": "file.pdf"}))],
        ),
        ([media("file", LINK)], [user(notice("file"))]),
        ([SOUND], [user(block("input_audio", input_audio={"data": "CCCC", "format": "mp3"}))]),
        ([media("audio", "data:audio/ogg;base64,CCCC")], [user(notice("audio"))]),
        ([returned(B)], [tool("c", "b")]),
        (
            [returned(B, PICTURE), returned(PICTURE), A],
            [tool("c", "b"), tool("c", ""), user(label, picture, label, picture, text("a"))],
        ),
    )
    calls = [tool_call("c", '{"x":1}')]
    check(
        written(chat, "assistant"),
        ([A, CALL], [assistant("a", tool_calls=calls)]),
        ([CALL], [assistant(None, tool_calls=calls)]),
    )


def test_anthropic():
    picture = block("image", source=block("base64", media_type="image/png", data="AAAA"))
    document = block("document", source=block("base64", media_type="application/pdf", data="BBBB"))
    check(
        written(anthropic, "user"),
        ([], []),
        ([A, B], [user("a\n\nb")]),
        ([A, PICTURE], [user(text("a"), picture)]),
        ([media("file", PNG), media("file", PDF)], [user(picture, document)]),
        ([media("image", LINK)], [user(block("image", source=block("url", url=LINK)))]),
        ([media("file", LINK)], [user(block("document", source=block("url", url=LINK)))]),
        ([media("image", "data:image/bmp;base64,AAAA")], [user(notice("image"))]),
        ([media("audio", LINK)], [user(notice("audio"))]),
        ([A, returned(B)], [user(result("c", "b"), text("a"))]),
        ([returned(PICTURE, failed=True)], [user(result("c", [picture], is_error=True))]),
        # The service refuses an error that has no content.
        ([returned(failed=True)], [user(result("c", ""))]),
    )
    check(
        written(anthropic, "assistant"),
        ([A, CALL], [assistant(text("a"), use("c", input={"x": 1}))]),
    )


def test_the_text_block_of_each_role():
    check(
        lambda role: responses.DIALECT.text_block(role, "a"),
        ("user", block("input_text", text="a")),
        ("assistant", block("output_text", text="a", annotations=[])),
    )


def test_an_id_that_some_api_would_refuse_is_replaced():
    def written_id(id):
        return portable_id(id)

    check(written_id, ("call_A-1", "call_A-1"), ("a" * 36, "a" * 36))
    replaced = {written_id(id) for id in ("", "functions.f:0", "functions.f:1", "a" * 37)}
    assert len(replaced) == 4
    assert all(re.fullmatch("call_[0-9a-f]{24}", id) for id in replaced)


def test_names():
    check(
        lambda name: portable_name(ToolCall("any:c", name, "")),
        ("get-time_2", "get-time_2"),
        ("files.read é", "files_read__"),
        ("a" * 65, "a" * 64),
        ("", "tool"),
    )


def test_arguments_become_an_object():
    def nested(depth):
        return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    check(
        arguments_object,
        ('{"a": {"b": "c"}}', {"a": {"b": "c"}}),
        ({"a": 1}, {"a": 1}),
        ("", {}),
        (nested(100), json.loads(nested(100))),
        *(
            (odd, {"arguments": odd})
            for odd in ('{"a', "[1]", "ls", [1], nested(101), nested(9999))
        ),
    )


def test_data_urls():
    check(
        split_data_url,
        (PNG, ("image/png", "AAAA")),
        (f"{LINK};base64,AAAA", None),
        ("data:text/plain,a", None),
    )
