"""Our cache markers, and the options that a summary call repeats to read the cache."""

import pytest
from msgspec.structs import replace

from coordinator.dialects import anthropic, chat, responses
from coordinator.dialects.anthropic.caching import with_markers
from coordinator.dialects.envelopes import entry_of
from coordinator.items.bodies import items_of
from coordinator.items.entry import NO_ID, PIN
from tests.support import assistant, user

MARKER = {"cache_control": {"type": "ephemeral"}}
TEXT = {"type": "text", "text": "Hi"}
CALL = {"type": "tool_use", "id": "a", "name": "tool", "input": {"cache_control": {"a": 1}}}
ITEMS = {
    "q": user("Hi"),
    "a": assistant("Hi"),
    "d": {"role": "system", "content": "Hi"},
    "c": assistant([CALL]),
    "o": user([{"type": "tool_result", "tool_use_id": "a", "content": "Hi"}]),
    "P": user("Pinned"),
    "k": assistant("Read"),
}


def window_of(letters):
    """A question, an answer, an instruction, a call, its output, a pin and its acknowledgement."""
    return [
        replace(entry_of(ITEMS[letter], NO_ID), traits=PIN)
        if letter in "Pk"
        else entry_of(ITEMS[letter], id)
        for id, letter in enumerate(letters, 1)
    ]


@pytest.mark.parametrize(
    "expected",
    [
        "q*",
        "a q* d",
        "q a q* a q q*",
        pytest.param("q c o o q* a q*", id="one input"),
        pytest.param("q a q* a q q c o c o* c o*", id="and where the last turn ended"),
        pytest.param("P k q a q* a q*", id="a pin that comes first"),
        pytest.param("d P k q* a q*", id="or after the instructions"),
        pytest.param("q a* P k q a q* a q*", id="before the newest pin"),
        pytest.param("P k q a* q q c o a* P k q* a q*", id="and before the question before that"),
        pytest.param("a* P* k q*", id="if there is one"),
    ],
)
def test_this_request_and_the_one_before_it_end_in_a_marker(expected):
    letters = expected.replace("*", "").split()
    marked = with_markers(window_of(letters))
    stars = ["*" * (b'"ephemeral"' in entry.body) for entry in marked]
    assert " ".join(map(str.__add__, letters, stars)) == expected


def test_a_marker_goes_on_the_last_block_of_a_copy():
    window = [entry_of(item, 1) for item in (user("Hi"), assistant("Ok"), user([TEXT, TEXT]))]
    marked = [user([TEXT | MARKER]), assistant("Ok"), user([TEXT, TEXT | MARKER])]
    assert items_of(with_markers(window)) == marked
    assert "cache_control" not in str(items_of(window))


def test_a_callers_own_marker_is_the_only_one():
    window = [entry_of(user([TEXT | MARKER]), 1), *window_of("aq")]
    assert with_markers(window) == window


FUNCTION = {"type": "function"}
SHARED = {"tool_choice": "auto", "metadata": {"user": "ada"}, "extra_headers": {"key": "secret"}}


@pytest.mark.parametrize(
    ("api", "tools", "fields"),
    [
        (
            anthropic,
            [{"name": "read"}, {"type": "bash_20250124"}],
            "system tool_choice thinking cache_control betas",
        ),
        (chat, [FUNCTION, {"type": "custom"}], "tool_choice reasoning_effort prompt_cache_key"),
        (responses, [FUNCTION], "instructions reasoning prompt_cache_key prompt_cache_retention"),
        (
            responses,
            [
                {"type": t}
                for t in ("function", "custom", "namespace", "apply_patch", "local_shell")
            ],
            "",
        ),
    ],
)
def test_a_summary_call_repeats_only_what_the_cache_depends_on(api, tools, fields):
    repeated = dict.fromkeys(fields.split(), "auto") | {"tools": tools}
    assert api.DIALECT.repeatable(SHARED | repeated) == repeated
    assert api.DIALECT.repeatable({"tools": None}) == {}


@pytest.mark.parametrize(
    ("api", "options"),
    [
        *((api, {"tools": [FUNCTION, {"type": "mcp"}]}) for api in (chat, responses)),
        *((api, {"tools": [object()]}) for api in (anthropic, chat, responses)),
        (anthropic, {"tools": [{"name": "read"}, {"type": "web_search_20250305"}]}),
        (anthropic, {"mcp_servers": [{"authorization_token": "secret"}]}),
        (responses, {"prompt": {"id": "stored"}}),
    ],
)
def test_nothing_is_repeated_beside_a_tool_that_the_service_may_run(api, options):
    assert api.DIALECT.repeatable(options) is None


@pytest.mark.parametrize("choice", ["required", {"type": "any"}, {"type": "tool", "name": "read"}])
def test_a_summary_call_is_not_forced_to_call_a_tool(choice):
    assert anthropic.DIALECT.repeatable({"system": "Hi", "tool_choice": choice}) == {"system": "Hi"}
