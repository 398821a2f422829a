"""The rules of validity that several APIs share."""

from coordinator.dialects import anthropic, chat, responses, rules
from coordinator.dialects.protocol import Conditions
from coordinator.dialects.writing import UNKNOWN_OUTCOME
from coordinator.items.bodies import item_of
from coordinator.items.entry import (
    CHAT,
    LEFT_OUT,
    NO_ID,
    RESPONSES,
)
from tests.dialects.pure.tables import (
    assistant,
    block,
    by,
    call,
    calling,
    check,
    entry,
    output,
    result,
    text,
    thinking,
    tool,
    tool_call,
    unchanged,
    use,
    user,
    window,
)

Q = user("q")
SEARCH, FOUND = use("s", type="server_tool_use"), result("s", type="web_search_tool_result")


def test_each_item_is_mended_by_itself():
    rule = rules.for_each_item(CHAT, lambda item: item.pop("secret", None))
    check(by(rule), unchanged(Q, call("c")), ([Q | {"secret": 1}, {"secret": 1}, Q], [Q, Q]))
    check(by(rule, for_sdk=True), unchanged(Q | {"secret": 1}, call("c", secret=1)))


def test_arguments_that_were_cut_off_become_json():
    cut, mended = '{"a', '{"arguments":"{\\"a"}'
    check(
        by(rules.arguments_are_json),
        unchanged(
            Q,
            call("c", '{"a": 1}'),
            call("d", "[1]"),
            block("custom_tool_call", call_id="e", input=cut),
        ),
        ([call("c", cut), call("d", "")], [call("c", mended), call("d", "{}")]),
        (
            [assistant(None, tool_calls=[tool_call("c", cut)])],
            [assistant(None, tool_calls=[tool_call("c", mended)])],
        ),
    )
    check(by(rules.arguments_are_json, for_sdk=True), ([call("c", cut)], [call("c", mended)]))


def test_an_item_that_needed_no_change_is_not_read_again_for_that_api():
    seen = []
    entries = window([call("c")])
    assert rules.arguments_are_json(entries, Conditions())[0] is entries[0]
    for api in (CHAT, RESPONSES, CHAT, RESPONSES):
        rule = rules.for_each_item(api, lambda item, api=api: seen.append(api))
        assert rule(entries, Conditions())[0] is entries[0]
    assert seen == [CHAT, RESPONSES]
    entries[0].body = b"never parsed"
    assert rules.arguments_are_json(entries, Conditions()) == entries


def test_a_call_without_a_result_is_not_hidden():
    def lost(id):
        return output(id, UNKNOWN_OUTCOME)

    rule = rules.calls_have_results(responses.rules.unknown_outcome)
    a, b, c = call("a"), call("b"), call("c")
    later, approval = call("l", **{"async": True}), block("mcp_approval_request", id="r")
    check(
        by(rule, for_a_turn=True),
        unchanged(Q, a, output("a")),
        ([a], [a, lost("a")]),
        ([Q, a, b, Q], [Q, a, b, lost("a"), lost("b"), Q]),
        ([a, b, c, output("b"), output("c")], [a, b, c, output("b"), output("c"), lost("a")]),
        ([a, b, output("b"), c, Q], [a, b, output("b"), lost("a"), c, lost("c"), Q]),
        ([later, approval, a], [later, approval, a, lost("a")]),
        ([entry(a, traits=LEFT_OUT)], [a]),
    )
    check(by(rule), unchanged(a))
    check(
        by(rule, for_a_turn=True, keep_open=lambda call: call.id == 1), ([a, b], [a, b, lost("b")])
    )
    added = rule([entry(a, time=5.0)], Conditions(for_a_turn=True))[1]
    assert (added.id, added.time) == (NO_ID, 5.0)


def test_results_follow_their_calls():
    both = calling("a", "b")
    check(
        by(rules.results_follow_calls),
        unchanged(Q, both, tool("b"), tool("a"), Q),
        ([both, tool("a"), Q, tool("b")], [both, tool("a"), tool("b"), Q]),
        ([tool("x"), Q], [Q]),
        unchanged(user("")),
        ([both, tool("b"), Q], [calling("b"), tool("b"), Q]),
        ([calling("a"), Q], [Q]),
        ([calling("a"), tool("a", "old"), tool("a", "new")], [calling("a"), tool("a", "new")]),
        ([entry(calling("a"), traits=LEFT_OUT), tool("a"), Q], [Q]),
        ([user(result("x"), result("y"), text("a"))], [user(text("a"))]),
        ([assistant(thinking(), use("a")), Q], [Q]),
        (
            [assistant(*(use("a", name=name) for name in "fgh")), user(result("a"))],
            [assistant(use("a", name="f")), user(result("a"))],
        ),
    )
    check(
        by(rules.results_follow_calls, keep_open=lambda call: call.id == 1),
        ([both, Q, both], [both, Q]),
    )


def test_a_hosted_call_may_stay_open_only_while_its_turn_is_paused():
    paused = assistant(text("a"), SEARCH)
    check(
        by(rules.results_follow_calls),
        unchanged(Q, paused),
        unchanged(paused),
        unchanged(Q, paused, assistant("b"), assistant(FOUND), Q),
        ([Q, paused, Q], [Q, assistant(text("a")), Q]),
        ([Q, assistant(use("t"))], [Q]),
    )
    check(by(rules.results_follow_calls, is_latest=False), ([Q, paused], [Q, assistant(text("a"))]))


def test_a_repeated_call_id_gets_a_number():
    def rounds(*ids):
        return [item for id in ids for item in (call(id), output(id))]

    def at_once(*ids):
        return [assistant(text("a"), *map(use, ids)), user(*map(result, ids))]

    stem = "a" * 52
    x, y = f"{stem}x", f"{stem}y"
    approval = [
        block("mcp_approval_request", id="r"),
        block("mcp_approval_response", approval_request_id="r"),
    ]
    check(
        by(rules.call_ids_are_unique),
        unchanged(*rounds("a", "b")),
        (rounds("a", "b", "a", "a", "b"), rounds("a", "b", "a_2", "a_3", "b_2")),
        (rounds("a", "a", "a_2"), rounds("a", "a_3", "a_2")),
        (rounds("f:0", "f:0"), rounds("f:0", "f:0_2")),
        (rounds(x, x, y, y), rounds(x, f"{stem}_2", y, f"{stem}_3")),
        ([*rounds("a"), call("a")], [*rounds("a_2"), call("a")]),
        (at_once("a", "b", "a", "a"), at_once("a", "b", "a_2", "a_3")),
        ([*at_once("a"), *at_once("a", "a")], [*at_once("a"), *at_once("a_2", "a_3")]),
        unchanged(*approval, *approval),
        unchanged(*[block("tool_search_call"), block("tool_search_output")] * 2),
    )
    entries = window(rounds("a", "a"))
    assert rules.call_ids_are_unique(entries, Conditions())[0] is entries[0]


def test_one_call_gets_another_id():
    renamed = rules.with_call_id(entry(calling("a", "b", "b")), "tool_call:b", "c")
    assert item_of(renamed) == calling("a", "c", "b")


def test_chat_windows():
    dialect = chat.DIALECT
    check(
        by(*dialect.turn_rules, *dialect.window_rules, for_a_turn=True),
        unchanged(
            user("a", name="Ann", type="note"), calling("a"), tool("a"), calling("a"), tool("a")
        ),
        ([calling("f:0"), Q], [calling("f:0"), tool("f:0", UNKNOWN_OUTCOME), Q]),
        ([assistant("a", tool_calls=[], type="message")], [assistant("a")]),
    )


def test_anthropic_windows():
    dialect = anthropic.DIALECT
    check(
        by(*dialect.turn_rules, *dialect.window_rules, for_a_turn=True),
        (
            [Q, assistant(use("a"), use("b")), user(result("a"), text("c"))],
            [
                Q,
                assistant(use("a"), use("b")),
                user(result("a")),
                user(result("b", UNKNOWN_OUTCOME)),
                user(text("c")),
            ],
        ),
        ([Q, assistant(SEARCH), Q], [Q, Q]),
    )
