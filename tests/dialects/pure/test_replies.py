"""Read each API's replies, and make them again from stored items."""

from collections import Counter

import pytest

from coordinator.dialects import anthropic, chat, protocol, responses
from coordinator.dialects.protocol import ModelReply
from coordinator.errors import InvalidInput, TurnError
from coordinator.items.entry import (
    ANTHROPIC,
    ANY_API,
    CHAT,
    Style,
)
from coordinator.usage import Usage
from tests.dialects.pure.tables import (
    assistant,
    block,
    call,
    calling,
    check,
    text,
    tool_call,
    use,
)

SAID = assistant(block("output_text", text="a", annotations=[]), type="message")


def completion(said, reason=None, **usage):
    return {"choices": [{"message": said, "finish_reason": reason}], "usage": usage}


def reply(*blocks, reason=None, **usage):
    return {"content": list(blocks), "stop_reason": reason, "usage": usage}


def test_each_reply_is_known_by_its_shape():
    check(
        lambda value: [
            api.DIALECT.name for api in (responses, chat, anthropic) if api.DIALECT.is_reply(value)
        ],
        ({"output": []}, ["responses"]),
        (completion({}), ["chat"]),
        (reply(), ["anthropic"]),
        ({"choices": [{"delta": {}}], "content": []}, []),
        ({"choices": [], "content": "a", "stop_reason": None}, []),
    )


def test_a_response():
    whole = {"id": "r", "model": "m", "status": "completed", "usage": {"total_tokens": 7}}
    drops = [{"reason": "prefix_mismatch"}] * 2
    check(
        lambda fields: responses.DIALECT.read_reply({"output": [SAID], **fields}),
        (whole, ModelReply([SAID], 7, "r", Style(), "m", "completed")),
        ({"id": "r", "store": False}, ModelReply([SAID], style=Style(unstored=True))),
        (
            {"status": "incomplete", "input_transformations": drops},
            ModelReply(
                [SAID],
                style=Style(),
                stop_reason="incomplete",
                dropped_reasoning=Counter(prefix_mismatch=2),
            ),
        ),
    )
    with pytest.raises(TurnError, match="status is 'queued'"):
        responses.DIALECT.read_reply({"status": "queued", "output": []})


def test_a_completion():
    a = assistant("a")
    parsed = tool_call("c")
    parsed["function"]["parsed_arguments"] = {}
    custom = block("custom", id="c", custom={"name": "sh"}, function=None)
    check(
        chat.DIALECT.read_reply,
        (
            completion(a, "stop", total_tokens=7) | {"model": "m"},
            ModelReply([a], 7, model="m", stop_reason="stop"),
        ),
        (
            completion({"content": "a", "tool_calls": [], "audio": None, "parsed": {}}),
            ModelReply([a]),
        ),
        (completion({"content": ""}), ModelReply([])),
        (completion({"tool_calls": [parsed]}), ModelReply([calling("c")])),
        *(
            (completion(said), ModelReply([assistant(None, **said)]))
            for said in (
                {"tool_calls": [custom]},
                {"audio": {"id": "au"}},
                {"function_call": {"name": "f"}},
            )
        ),
        (
            completion({"refusal": "No"}, "stop"),
            ModelReply([assistant(None, refusal="No")], stop_reason="refusal"),
        ),
    )


def test_whether_a_completion_thought():
    check(
        lambda value: chat.DIALECT.read_reply(value).thought,
        (completion({"reasoning_content": "Hm"}), True),
        (completion({"reasoning": "Hm"}), True),
        (completion({}, completion_tokens_details={"reasoning_tokens": 1}), True),
        (completion({}, prompt_tokens=5, completion_tokens=2, total_tokens=8), True),
        (completion({}, prompt_tokens=5, completion_tokens=2, total_tokens=7), False),
    )


def test_an_anthropic_reply():
    a, full = text("a"), "model_context_window_exceeded"
    old, new = (block("compaction", content=summary) for summary in ("old", "new"))
    counts = {
        "input_tokens": 1,
        "cache_read_input_tokens": 2,
        "cache_creation_input_tokens": 4,
        "output_tokens": 8,
    }
    check(
        anthropic.DIALECT.read_reply,
        (
            reply(a, reason="end_turn", **counts) | {"model": "m"},
            ModelReply(
                [assistant(a)],
                15,
                model="m",
                stop_reason="end_turn",
                usage=Usage(7, 8, cached_tokens=2, cache_write_tokens=4),
            ),
        ),
        (reply(text("a", citations=None, parsed_output={})), ModelReply([assistant(a)])),
        (reply(reason=full), ModelReply([], stop_reason=full, ran_out=True)),
        (reply(old, old, new, a), ModelReply([assistant(new), assistant(a)])),
        (reply(new), ModelReply([assistant(new)])),
        (reply(block("compaction", content=None), a), ModelReply([assistant(a)])),
        (reply(use("t")), ModelReply([assistant(use("t"))])),
        *(
            (reply(block(kind)), ModelReply([assistant(block(kind))], hosted=True))
            for kind in ("server_tool_use", "web_search_tool_result")
        ),
    )


def test_usage():
    def billed(api):
        return lambda usage: api.DIALECT.read_usage({"usage": usage})

    cached = {"cached_tokens": 3}
    check(
        billed(responses),
        (
            {"input_tokens": 5, "output_tokens": 2, "input_tokens_details": cached},
            Usage(5, 2, cached_tokens=3),
        ),
        ({"input_tokens": "5", "input_tokens_details": None}, Usage()),
        ({"input_tokens_details": {"cache_write_tokens": 4}}, Usage(cache_write_tokens=4)),
    )
    check(
        billed(chat),
        (
            {"prompt_tokens": 5, "completion_tokens": 2, "prompt_tokens_details": cached},
            Usage(5, 2, cached_tokens=3),
        ),
        ({"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 9}, Usage(5, 4)),
        ({"completion_tokens": 2, "total_tokens": 9}, Usage(0, 2)),
        ({"prompt_tokens_details": {"cache_write_tokens": 4}}, Usage(cache_write_tokens=4)),
    )
    one = {
        "input_tokens": 5,
        "cache_read_input_tokens": 3,
        "cache_creation_input_tokens": 1,
        "output_tokens": 2,
    }
    check(
        billed(anthropic),
        (one | {"iterations": []}, Usage(9, 2, cached_tokens=3, cache_write_tokens=1)),
        (
            {"input_tokens": 0, "iterations": [one, one]},
            Usage(18, 4, cached_tokens=6, cache_write_tokens=2),
        ),
        (None, Usage()),
    )


def test_a_response_from_stored_items():
    head = {"object": "response", "status": "completed", "model": "m"}
    check(
        lambda items: responses.DIALECT.reply_from(items, "m"),
        ([SAID, call("c")], head | {"output": [SAID, call("c")]}),
        ([assistant("a")], head | {"output": [SAID]}),
    )


def test_a_completion_from_stored_items():
    def made(said, reason):
        choice = {"index": 0, "message": said, "finish_reason": reason}
        return {"object": "chat.completion", "model": "m", "choices": [choice]}

    check(
        lambda items: chat.DIALECT.reply_from(items, "m"),
        ([], made(assistant(None), "stop")),
        (
            [assistant("a", reasoning="Hm"), assistant(text("b"))],
            made(assistant("a\n\nb", reasoning="Hm"), "stop"),
        ),
        (
            [assistant("a"), calling("c"), calling("d")],
            made(calling("c", "d", content="a"), "tool_calls"),
        ),
    )


def test_an_anthropic_reply_from_stored_items():
    def made(*blocks, reason):
        head = {"type": "message", "role": "assistant", "model": "m"}
        return head | reply(*blocks, reason=reason, input_tokens=0, output_tokens=0)

    check(
        lambda items: anthropic.DIALECT.reply_from(items, "m"),
        ([assistant("a")], made(text("a"), reason="end_turn")),
        ([assistant("a"), assistant(use("t"))], made(text("a"), use("t"), reason="tool_use")),
    )


def test_a_response_as_a_stream():
    said = assistant(block("refusal", refusal="No"), *SAID["content"], type="message", id="msg_1")
    whole = {"id": "r", "status": "completed", "output": [call("c"), said]}
    assert list(responses.DIALECT.events_of(whole)) == [
        block("response.created", response={"id": "r", "status": "in_progress", "output": []}),
        block("response.output_item.done", output_index=0, item=call("c")),
        block(
            "response.output_text.delta",
            output_index=1,
            item_id="msg_1",
            content_index=1,
            delta="a",
        ),
        block("response.output_item.done", output_index=1, item=said),
        block("response.completed", response=whole),
    ]


def test_a_completion_as_a_stream():
    calls = [tool_call("c") | {"index": 0}, tool_call("d") | {"index": 1}]
    choice = {"delta": assistant("a", tool_calls=calls), "finish_reason": "tool_calls"}
    whole = completion(calling("c", "d", content="a"), "tool_calls")
    assert list(chat.DIALECT.events_of(whole)) == [
        {"object": "chat.completion.chunk", "choices": [choice], "usage": {}}
    ]
    assert whole == completion(calling("c", "d", content="a"), "tool_calls")


def test_an_anthropic_reply_as_a_stream():
    assert list(
        anthropic.DIALECT.events_of(reply(text("a"), use("t"), reason="tool_use", output_tokens=2))
    ) == [
        block("message_start", message=reply(output_tokens=2)),
        block("content_block_start", index=0, content_block=text("")),
        block("content_block_delta", index=0, delta=block("text_delta", text="a")),
        block("content_block_stop", index=0),
        block("content_block_start", index=1, content_block=use("t")),
        block("content_block_stop", index=1),
        block("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 2}),
        block("message_stop"),
    ]


def test_replies_and_events_are_built_by_the_client_in_its_own_types(monkeypatch):
    """The real clients take seconds to import, so modules that name themselves stand for them."""

    class Module:
        def __init__(self, name):
            self.name = name

        def __getattr__(self, attribute):
            assert attribute.isidentifier()
            return f"{self.name}.{attribute}"

        def construct_type(self, *, value, type_):
            assert (self.name, value) == (f"{type_.split('.')[0]}._models", {"id": "x"})
            return type_

    monkeypatch.setattr(protocol, "import_module", Module)
    monkeypatch.setattr(protocol, "_constructor", protocol._constructor.__wrapped__)  # uncached
    check(
        lambda case: case[0]({"id": "x"}, case[1]),
        ((responses.DIALECT.as_reply, {}), "openai.types.responses.Response"),
        ((responses.DIALECT.as_event, {}), "openai.types.responses.ResponseStreamEvent"),
        ((chat.DIALECT.as_reply, {}), "openai.types.chat.ChatCompletion"),
        ((chat.DIALECT.as_event, {}), "openai.types.chat.ChatCompletionChunk"),
        ((anthropic.DIALECT.as_reply, {"model": "m"}), "anthropic.types.Message"),
        ((anthropic.DIALECT.as_reply, {"betas": []}), "anthropic.types.beta.BetaMessage"),
        ((anthropic.DIALECT.as_event, {}), "anthropic.types.RawMessageStreamEvent"),
    )


def test_finding_a_dialect(monkeypatch):
    monkeypatch.setattr(protocol, "DIALECTS", [])
    protocol.register(responses.DIALECT, chat.DIALECT, anthropic.DIALECT)
    check(
        lambda apis: protocol.dialect_for(apis).name,
        (ANY_API, "responses"),
        (CHAT | ANTHROPIC, "chat"),
        (ANTHROPIC, "anthropic"),
    )
    assert protocol.api_names(CHAT | ANTHROPIC) == "chat or anthropic"
    assert protocol.dialect_named("chat") is chat.DIALECT
    with pytest.raises(InvalidInput, match="must be responses or chat or anthropic, not 'x'"):
        protocol.dialect_named("x")


def test_a_client_is_known_by_the_package_of_any_of_its_classes():
    theirs = type("Client", (), {"__module__": "anthropic._client"})
    lookalike = type("Client", (), {"__module__": "anthropic_tools.client"})
    assert anthropic.DIALECT.serves(type("Mine", (theirs,), {})())
    assert not anthropic.DIALECT.serves(lookalike())


def test_a_reply_carries_its_bill():
    usage = {"input_tokens": 5, "output_tokens": 2}
    assert responses.DIALECT.read_reply({"output": [], "usage": usage}).usage == Usage(5, 2)
    billed = completion(assistant("a"), prompt_tokens=5, completion_tokens=2)
    assert chat.DIALECT.read_reply(billed).usage == Usage(5, 2)
