"""The rules of the Responses API, and the items that outlive a compaction there."""

import re
from types import SimpleNamespace

from coordinator.dialects.responses import rules
from coordinator.dialects.responses.pinned import distinct, merged_configuration
from coordinator.dialects.responses.trimming import has_compaction, trim
from coordinator.dialects.writing import ACKNOWLEDGEMENT, UNKNOWN_OUTCOME
from coordinator.items.bodies import item_of, items_of
from coordinator.items.entry import (
    LEFT_OUT,
    NO_ID,
    RESPONSES,
    Kind,
    Style,
)
from tests.dialects.pure.tables import (
    LINK,
    PNG,
    assistant,
    block,
    by,
    call,
    check,
    entry,
    output,
    reasoning,
    system,
    unchanged,
    user,
    window,
)

Q, R = user("q"), reasoning()
BARE = assistant("a", type="message")
SAID = BARE | {"id": "msg_1"}
UNSIGNED = reasoning("rs_2", encrypted_content="")
NAMELESS = block("reasoning", summary=[], encrypted_content="e")
TRIGGER = block("compaction_trigger")


def partners(**conditions):
    return by(rules.items_have_their_partners, **conditions)


def left_out(item):
    return entry(item, traits=LEFT_OUT)


def test_a_call_and_its_output_need_each_other():
    program, inner = block("program", call_id="p"), call("a", caller={"caller_id": "p"})
    check(
        partners(),
        unchanged(Q, call("a"), call("b"), output("b"), output("a")),
        ([output("x"), Q, call("f:0")], [Q]),
        ([left_out(call("a")), output("a"), Q], [Q]),
        ([left_out(Q), call("a"), call("b"), output("b")], [call("b"), output("b")]),
        unchanged(call("a", **{"async": True}), Q),
        unchanged(block("new_call", call_id="a")),
        # A program stays open while its own calls are being answered.
        unchanged(program, inner, output("a")),
        ([program, inner], []),
    )
    check(partners(keep_open=lambda call: call.id == 1), ([call("a"), call("b")], [call("a")]))


def test_reasoning_and_the_item_after_it_need_each_other():
    check(
        partners(),
        unchanged(Q, R, UNSIGNED, SAID),
        ([Q, R], [Q]),
        ([R, UNSIGNED, Q], [Q]),
        ([R, left_out(SAID), BARE], [BARE]),
        ([R, call("a"), SAID], [BARE]),
        ([left_out(R), SAID], [BARE]),
        ([NAMELESS, SAID], [NAMELESS, BARE]),
        ([R, TRIGGER, TRIGGER, BARE], [R, BARE]),
        ([Q, R, TRIGGER, SAID], [Q, R, SAID]),
        ([BARE, R, TRIGGER, Q], [BARE, Q]),
    )
    omits = Style(omit_reasoning_ids=True)
    check(partners(style=omits), ([R, SAID], [NAMELESS, BARE]), unchanged(Q, SAID))
    check(partners(style=omits, for_sdk=True), unchanged(R, SAID))
    check(partners(for_sdk=True), ([left_out(R), SAID], [BARE]))


def test_reasoning_that_the_service_cannot_read_goes():
    foreign = reasoning(provider_data={"model": "other"})
    check(partners(style=Style(unstored=True)), ([UNSIGNED, SAID], [BARE]), unchanged(R, SAID))
    check(partners(), ([foreign, SAID], [BARE]), unchanged(reasoning(provider_data={}), SAID))
    check(partners(for_sdk=True), unchanged(foreign, SAID))


def test_a_request_for_compaction_is_sent_only_at_the_end_of_its_own_turn():
    check(partners(for_a_turn=True), unchanged(Q, Q, TRIGGER), ([TRIGGER, Q], [Q]))
    check(partners(for_a_turn=True, is_latest=False), ([Q, TRIGGER], [Q]))
    check(partners(), ([Q, TRIGGER], [Q]), unchanged(block(None, note="compaction_trigger")))


def test_no_id_is_sent_twice():
    other, faked = {"content": "b"}, BARE | {"id": "__fake_id__"}
    check(
        partners(),
        ([SAID, Q, SAID, Q], [SAID, Q, Q]),
        ([SAID, SAID | other], [SAID, BARE | other]),
        ([faked, faked], [BARE, BARE]),
    )
    check(partners(for_sdk=True), unchanged(faked, faked))


def test_an_item_without_its_id():
    stays = [block("mcp_approval_request", id="r"), block("item_reference", id="r"), {"id": "r"}]
    check(
        lambda item: item_of(rules.without_id(entry(item))),
        (assistant("a", id="1"), assistant("a")),
        (call("c", id="fc_1"), call("c")),
        (block(["odd"], id="1"), block(["odd"])),
        *((item, item) for item in stays),
    )
    reference = entry(stays[1])
    assert rules.without_id(reference) is reference


def test_an_item_that_must_have_an_id_gets_another():
    copies = window([block("web_search_call", id="ws_1_a")] * 2)
    copies.append(entry(block("web_search_call", id="ws_2")))
    names = {rules.without_id(each).name for each in copies}
    assert len(names) == 3
    assert all(re.fullmatch("ws_[0-9a-f]{32}", name) for name in names)


def test_unknown_outcomes():
    shell = {"stdout": "", "stderr": UNKNOWN_OUTCOME, "outcome": {"type": "timeout"}}
    check(
        rules.unknown_outcome,
        ("function_call:f:0", output("f:0", UNKNOWN_OUTCOME)),
        ("custom_tool_call:c", output("c", UNKNOWN_OUTCOME, type="custom_tool_call_output")),
        ("shell_call:c", output("c", [shell], type="shell_call_output")),
        (
            "apply_patch_call:c",
            output("c", UNKNOWN_OUTCOME, type="apply_patch_call_output", status="failed"),
        ),
        ("computer_call:c", None),
    )


def test_only_our_acknowledgement_is_given_a_type():
    ours = assistant(ACKNOWLEDGEMENT)
    typed = ours | {"type": "message"}
    check(
        by(rules.our_messages_are_typed, apis=RESPONSES),
        (
            [entry(ours, NO_ID), entry(ours, -1), entry(ours, 1), entry(Q, -1)],
            [typed, typed, ours, Q],
        ),
    )
    check(by(rules.our_messages_are_typed), ([entry(ours, NO_ID)], [ours]))


def test_fields_that_the_service_gives_but_does_not_take():
    def mended(item):
        rules.without_output_fields(item)
        return item

    said, picture = block("output_text", text="a"), block("input_image", image_url=LINK)
    kept = SAID | {"status": "completed", "phase": "commentary"}
    screen = block("computer_screenshot", image_url=PNG)
    check(
        mended,
        (kept, kept),
        (
            call("c", created_by="x", parsed_arguments={}, _agents_mark=1, id=None, status=None),
            call("c"),
        ),
        (block("compaction", id="1", status="completed"), block("compaction", id="1")),
        (assistant(said | {"parsed": {}, "created_by": "x"}, said), assistant(said, said)),
        (output("c", [picture | {"file_id": None}, "a"]), output("c", [picture, "a"])),
        (output("c", screen | {"file_id": None}), output("c", screen)),
        (user(block("new", parsed=None)), user(block("new", parsed=None))),
    )


def test_a_repeated_instruction_stays_at_its_last_place():
    entries = window([system("a"), system("b"), Q, system("a")])
    assert [each.id for each in distinct(entries, Kind.INSTRUCTION)] == [2, 4]


def update(**settings):
    return block("configuration_update", **settings)


def test_updates_merge_into_one():
    low, high = {"effort": "low"}, {"persistent": True}
    check(
        lambda items: items_of(merged_configuration(window(items))),
        ([Q], []),
        ([Q, update(id="1")], [update(id="1")]),
        (
            [update(reasoning=low, n=1, id="1"), update(reasoning=high, n=None)],
            [update(reasoning=high, n=1)],
        ),
        ([update(tools=["odd"]), update(tools={"add": 7, "remove": ["odd"]})], [update(tools={})]),
    )
    assert merged_configuration(window([update(), update(), update(), Q]))[0].id == 3


def test_changes_of_tools_merge():
    def merged(changes):
        (one,) = merged_configuration(window([update(tools=tools) for tools in changes]))
        return item_of(one)["tools"]

    def define(**name):
        return {"definition": block("function", **name)}

    def refer(**name):
        return {"reference": block("function", **name)}

    f, g = {"name": "f"}, {"name": "g"}
    newer = define(name="f", description="new")
    inner, served = define(namespace="n", name="f"), define(server_label="s", name="f")
    web, shell = {"definition": block("web_search")}, {"definition": block("shell")}
    check(
        merged,
        ([{"add": [define(**f)]}, {"add": [define(**g)]}], {"add": [define(**f), define(**g)]}),
        ([{"add": [define(**f)]}, {"add": [newer]}], {"add": [newer]}),
        ([{"add": [define(**f)]}, {"add": [refer(**f)]}], {"add": [define(**f)]}),
        ([{"add": [define(**f)]}, {"remove": [f]}], {"remove": [f]}),
        ([{"remove": [f]}, {"remove": [g]}], {"remove": [f, g]}),
        ([{"remove": [f, g]}, {"add": [refer(**f)]}], {"add": [refer(**f)], "remove": [g]}),
        (
            [{"add": [define(**f), define(**g)]}, {"replace": [refer(**g)]}],
            {"replace": [define(**g)]},
        ),
        ([{"replace": [web, shell]}, {"remove": [block("shell")]}], {"replace": [web]}),
        (
            [{"add": [inner, served, define(**f)]}, {"remove": [f]}],
            {"add": [inner, served], "remove": [f]},
        ),
        ([{"replace": [inner, served]}, {"remove": [{"name": "n"}]}], {"replace": [served]}),
        ([{"replace": [inner, served]}, {"remove": [{"server_label": "s"}]}], {"replace": [inner]}),
    )


def test_trimming_to_the_last_compaction_item():
    as_json, as_model = block("compaction"), SimpleNamespace(type="compaction")
    check(trim, ([Q, "a"], [Q, "a"]), ([Q, as_json, Q, as_model, R], [as_model, R]))
    check(has_compaction, ([Q, R], False), ([Q, as_json], True))
