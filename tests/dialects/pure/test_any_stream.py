"""What the streams of all three APIs share: the first output, and errors."""

import pickle

import pytest

from coordinator import ErrorInReply
from coordinator.dialects.anthropic.stream import AnthropicAssembler
from coordinator.dialects.chat.stream import ChatAssembler
from coordinator.dialects.protocol import DIALECTS
from coordinator.dialects.responses.stream import ResponsesAssembler
from coordinator.errors import CoordinatorError
from tests.dialects.pure.events import (
    BLANK,
    HOSTED,
    OPEN_MESSAGE,
    OPENING,
    SEARCH,
    THINKING,
    UNSIGNED,
    F,
    added,
    block,
    change,
    chunk,
    done,
    event,
    fed,
    fragment,
    said,
    says,
    start,
)
from tests.support import thought


def read_reply(assembler):
    (dialect,) = [each for each in DIALECTS if each.assembler is type(assembler)]
    return dialect.read_reply(assembler.reply())


QUIET = {
    ResponsesAssembler: [
        event("created", response={"output": []}),
        added(UNSIGNED, 0),
        added(OPEN_MESSAGE, 1),
        added(None, 2),
        done(None, 2),
        says("", 1),
        event("reasoning_text.delta", 0, delta=""),
        {"type": "keepalive"},
        {},
    ],
    ChatAssembler: [
        {"choices": [], "error": None},
        chunk(role="assistant", content="", refusal=None, tool_calls=[], index=0),
        chunk(extra={"n": 1}, reasoning_details=[block("text", text="", format="v1")]),
        {"choices": [{"index": 1, "delta": {"content": "a"}}]},
    ],
    AnthropicAssembler: [
        OPENING,
        {"type": "ping"},
        start(0, block("thinking", thinking="", signature="")),
        change(0, "thinking", thinking=""),
        change(0, "signature", signature=""),
        start(1, BLANK),
        change(1, "text", text=""),
    ],
}
OUTPUT = {
    ResponsesAssembler: [
        says(" ", 1),
        event("refusal.delta", 1, delta="No"),
        event("reasoning_summary_text.delta", 0, delta="Hm"),
        added(SEARCH, 2),
        done(thought(1), 0),
        done(UNSIGNED | {"summary": [{"text": "Hm"}]}, 0),
        done(said("", content=[{"refusal": "No"}]), 1),
    ],
    ChatAssembler: [
        chunk(content=" "),
        chunk(reasoning_content="Hm"),
        chunk(tool_calls=[fragment(**F)]),
    ],
    AnthropicAssembler: [
        change(1, "text", text=" "),
        change(0, "thinking", thinking="Hm"),
        change(0, "signature", signature="s"),
        start(2, HOSTED),
        start(2, THINKING),
    ],
}


@pytest.mark.parametrize(("kind", "first"), [(k, raw) for k in OUTPUT for raw in OUTPUT[k]])
def test_the_first_output_is_noticed(kind, first):
    assembler, text = fed(kind, QUIET[kind])
    assert (text, assembler.has_output, assembler.finished) == ("", False, False)
    assert not read_reply(assembler).items
    for raw in (first, *QUIET[kind]):
        assembler.add(raw)
        assert assembler.has_output is True


ERROR = {"type": "invalid_request_error", "code": "too_long", "message": "Too long."}
FLAT = {"code": "too_long", "message": "Too long."}


@pytest.mark.parametrize(
    ("kind", "raw", "body"),
    [
        *((kind, {"error": ERROR}, ERROR) for kind in QUIET),
        *((kind, {"type": "error", "error": ERROR}, ERROR) for kind in QUIET),
        (ResponsesAssembler, {"type": "error", **FLAT}, FLAT),
        (ResponsesAssembler, event("failed", response={"error": ERROR}), ERROR),
        (ResponsesAssembler, event("failed", response={"error": None, "output": [UNSIGNED]}), {}),
        (ChatAssembler, {"error": "Too long."}, {"message": "Too long."}),
        (ChatAssembler, {"choices": [{"error": ERROR}]}, ERROR),
        (ChatAssembler, chunk("error"), {}),
        (AnthropicAssembler, ERROR, ERROR),
    ],
)
def test_an_error_is_raised(kind, raw, body):
    assembler = kind()
    with pytest.raises(ErrorInReply) as raised:
        assembler.add(raw)
    assert (raised.value.body, str(raised.value)) == (
        body,
        "Too long." if body else "the service reported an error",
    )
    assert (assembler.has_output, assembler.finished) == (False, False)


def test_a_failed_response_tells_that_a_tool_ran():
    assembler = ResponsesAssembler()
    failed = {"status": "failed", "error": ERROR, "output": [SEARCH], "usage": {"total_tokens": 4}}
    assembler.add(event("created", response={"model": "m"}))
    with pytest.raises(ErrorInReply):
        assembler.add(event("failed", response=failed))
    answer = read_reply(assembler)
    assert (assembler.has_output, answer.items, answer.tokens, answer.model) == (True, [], 4, "m")


@pytest.mark.parametrize(
    ("body", "code", "status"),
    [
        (ERROR, "too_long", None),
        ({"type": "overloaded_error"}, "overloaded_error", None),
        ({"code": 400, "status": "INVALID_ARGUMENT"}, 400, 400),
        ({"code": "599"}, "599", 599),
        ({"code": 600, "status": 399}, 600, None),
        ({"status": 429}, None, 429),
        ({"status_code": 503}, None, 503),
    ],
)
def test_a_failure_has_a_code_and_a_status(body, code, status):
    failure = pickle.loads(pickle.dumps(ErrorInReply(body)))
    assert isinstance(failure, CoordinatorError)
    assert (failure.args, failure.code, failure.status_code) == ((body,), code, status)
