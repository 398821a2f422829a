"""The judge of the property tests can fail: each of its rules refuses a request."""

import inspect
import re

import pytest

from tests.support import assistant, call, output, thought, user, validity
from tests.support.conversations import APIS, MARKER, TRAITS, writer
from tests.support.validity import FIELD, id_after, problems, reasoning_id, signature

Q, A = user("q"), assistant("a")
SYSTEM = {"role": "system", "content": "rules"}


def text(words="t", **more):
    return {"type": "text", "text": words, **more}


def said(id):
    part = {"type": "output_text", "text": "a", "annotations": []}
    return {"type": "message", "id": id, **assistant([part])}


def calling(*ids, arguments="{}"):
    function = {"name": "tool", "arguments": arguments}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    return {**assistant(None), "tool_calls": calls}


def tool(id, content="done"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def use(id, type="tool_use"):
    return {"type": type, "id": id, "name": "web_search", "input": {}}


def result(id, *content, type="tool_result"):
    return {"type": type, "tool_use_id": id, "content": list(content)}


def thinking_after(messages):
    block = {"type": "thinking", "thinking": "hm", "signature": signature(messages)}
    return [*messages, assistant([block, text()]), Q]


LEADER = thought("") | {"id": reasoning_id(1)}
LED = [said(id_after(1, "msg", position)) for position in (0, 1)]
RETAINED = said("msg_1") | user([{"type": "input_text", "text": "t"}])
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
DOCUMENT = {"type": "document", "source": {"type": "file", "file_id": "f"}}
CITING = text(
    citations=[
        {"type": "page_location", "cited_text": "t", "document_title": None, "document_index": 0}
        | {"start_page_number": 1, "end_page_number": 2}
    ]
)
SIGNED = assistant([{"type": "compaction", "content": "so far", "signature": "s"}])
SEARCH, FOUND = use("s", "server_tool_use"), result("s", type="web_search_tool_result")
THRICE = thinking_after(thinking_after(thinking_after([Q])))
MARKED = text(**MARKER)

# A rule, a request that breaks only that, and a like one that is valid.
CASES = {
    "responses": [
        ("empty request", [], [Q]),
        ("shape", [user([text()])], [user([{"type": "input_text", "text": "t"}])]),
        ("shape", [Q, calling("c")], [Q, A]),
        ("shape", [RETAINED | {"created_by": "me"}], [RETAINED]),
        ("shape", [Q | {"name": "Ada"}], [Q]),
        ("shape", [call("c", {}), output("c")], [call("c"), output("c")]),
        ("shape", [Q | {"role": "tool"}], [SYSTEM]),
        ("shape", [{"type": "reasoning", "id": "rs_1"}, A], [thought(1), A]),
        ("repeated item id", [said("msg_1"), said("msg_1")], [said("msg_1"), said("msg_2")]),
        ("wrong id prefix", [said("toolu_1")], [said("msg_1")]),
        ("input part from the assistant", [assistant([{"type": "input_text", "text": "t"}])], [A]),
        ("arguments are not JSON", [call("c", '{"a'), output("c")], [call("c"), output("c")]),
        ("bad call id", [call(""), output("")], [call("c"), output("c")]),
        ("bad call id", [call("c" * 65), output("c" * 65)], [call("c" * 64), output("c" * 64)]),
        ("result without a call", [Q, output("c")], [call("c"), Q, output("c")]),
        ("call without a result", [call("c"), Q], [call("c") | {"async": True}, Q]),
        ("repeated call id", [call("c"), output("c")] * 2, [call("c"), output("c")]),
        ("item without its reasoning", LED, [LEADER, *LED]),
        ("reasoning without what followed it", [LEADER, LED[1]], [LEADER, LED[0]]),
        ("reasoning without what followed it", [thought(1), Q], [thought(1), A]),
        ("reasoning without what followed it", [Q, thought(1)], [Q]),
        (
            "reasoning that is not stored",
            [thought(1) | {"encrypted_content": None}, A],
            [thought(1), A],
        ),
    ],
    "chat": [
        ("shape", [call("c")], [Q | {"unknown": "kept"}]),
        ("shape", [calling("c"), tool("c", [PICTURE])], [calling("c"), tool("c"), user([PICTURE])]),
        ("result without a call", [Q, tool("c")], [calling("c"), tool("c")] * 2),
        ("call without a result", [calling("c"), Q], [calling("c"), tool("c"), Q]),
        ("call without a result", [calling("c", "c"), tool("c")], [calling("c"), tool("c")]),
        ("empty list", [A | {"tool_calls": []}], [A]),
        ("empty list", [user([])], [user([text()])]),
        ("empty message", [assistant(None)], [assistant(None) | {"refusal": "No."}]),
        ("bad call id", [calling("c" * 41), tool("c" * 41)], [calling("c" * 40), tool("c" * 40)]),
        ("arguments are not JSON", [calling("c", arguments="{"), tool("c")], [Q]),
        ("too many cache markers", [user([MARKED])] * 5, [user([MARKED])] * 4),
    ],
    "anthropic": [
        ("shape", [user([PICTURE])], [user([DOCUMENT])]),
        ("shape", [Q, A | {"id": "msg_1"}], [Q, A]),
        ("shape", [Q, SYSTEM | {"role": "developer"}], [Q, SYSTEM]),
        ("empty message", [Q, assistant([]), Q], [Q, A, Q]),
        ("misplaced system message", [SYSTEM, A], [Q, SYSTEM, SYSTEM, A]),
        ("misplaced system message", [Q, A, SYSTEM], [Q, A, Q, SYSTEM]),
        ("misplaced system message", [Q, SYSTEM, Q], [Q, Q, SYSTEM]),
        (
            "result after other content",
            [assistant([use("c")]), Q, user([result("c")])],
            [assistant([use("c")]), user([result("c")]), Q],
        ),
        ("result without a call", [user([result("c")])], [Q]),
        ("result without a call", [Q, assistant([FOUND])], [Q, assistant([SEARCH, FOUND])]),
        ("call without a result", [Q, assistant([use("c")]), Q], [Q]),
        ("call without a result", [Q, assistant([use("c")])], [Q, assistant([SEARCH])]),
        ("repeated call id", [assistant([use("c")]), user([result("c")])] * 2, [Q]),
        ("bad call id", [assistant([use("f.g:0")]), user([result("f.g:0")])], [Q]),
        ("block in the wrong role", [Q, assistant([DOCUMENT])], [user([DOCUMENT])]),
        ("blank text", [user(" \n")], [Q]),
        ("blank text", [assistant([use("c")]), user([result("c", text(""))])], [Q]),
        (
            "citation without its document",
            [Q, assistant([CITING])],
            [user([DOCUMENT]), assistant([CITING])],
        ),
        ("misplaced compaction", [Q, SIGNED, Q], [SIGNED, Q]),
        ("thinking after a changed history", [user("edited"), *THRICE[1:]], THRICE),
        (
            "gap in the thinking",
            [*THRICE[:3], assistant([text()]), *THRICE[4:]],
            [Q, assistant([text()]), *THRICE[2:]],
        ),
        (
            "too many cache markers",
            [assistant([use("c")]), user([result("c", MARKED), *[MARKED] * 4])],
            [user([MARKED] * 4)],
        ),
    ],
}


def broken_rules(api, items, **more):
    found = problems(api, {FIELD[api]: items, "store": False, **more})
    return {problem.partition(":")[0] for problem in found}


@pytest.mark.parametrize(
    ("api", "rule", "bad", "good"), [(api, *case) for api in APIS for case in CASES[api]]
)
def test_a_rule_tells_a_bad_request_from_a_good_one(api, rule, bad, good):
    assert broken_rules(api, bad) == {rule}
    assert broken_rules(api, good) == set()


@pytest.mark.parametrize("elsewhere", [MARKER, {"system": [MARKED]}, {"tools": [MARKER]}])
def test_markers_outside_the_messages_count(elsewhere):
    found = broken_rules("anthropic", [user([MARKED] * 4)], **elsewhere)
    assert found == {"too many cache markers"}


def test_every_rule_has_a_case():
    rules = re.findall(
        r'(?:yield (?:from \()?|_repeated\()f?"([\w ]+)', inspect.getsource(validity)
    )
    covered = {rule for cases in CASES.values() for rule, _, _ in cases}
    assert {*rules, "shape", "empty request"} == covered


@pytest.mark.parametrize("api", APIS)
def test_drawn_conversations_are_valid_but_for_the_flaws_put_into_them(api):
    sound = TRAITS - {"orphans", "unanswered calls", "repeated call ids", "repeated items"}
    sound -= {"cache markers", "cache markers in results", "blank text", "cut arguments"}
    for seed in range(10):
        assert broken_rules(api, writer(api, seed, sound).history(4)) == set()
    flawed = broken_rules(api, writer(api, 0).history(40))
    assert {"call without a result", "result without a call"} <= flawed
