"""The rules that only Anthropic has, and those for what is bound to its prefix."""

import re
from types import SimpleNamespace

from coordinator.dialects import prefixes
from coordinator.dialects.anthropic import rules
from coordinator.dialects.protocol import Preamble
from coordinator.dialects.writing import UNKNOWN_OUTCOME
from coordinator.items.entry import (
    NO_ID,
    SHORTENED,
)
from tests.dialects.pure.tables import (
    MARKER,
    assistant,
    block,
    by,
    check,
    entry,
    message,
    result,
    system,
    text,
    thinking,
    unchanged,
    use,
    user,
    window,
)

Q, A, S = user("q"), assistant("a"), system("s")


def mended_by(mend):
    def apply(item):
        mend(item)
        return item

    return apply


def test_a_message_has_only_a_role_and_content():
    check(
        mended_by(rules.only_role_and_content),
        (A | {"id": "msg_1", "usage": {}}, A),
        (Q | {"type": "message"}, Q),
        (message("developer", "s"), S),
        (S | {"output_config": {}}, S | {"output_config": {}}),
        (block("user", note="a"), block("user", note="a")),
    )


def test_nothing_is_blank():
    empty, redacted = user("[An empty message.]"), block("redacted_thinking", data="x")
    check(
        mended_by(rules.no_blank_text),
        (A, A),
        (assistant(text(" \n"), text("a")), assistant(text("a"))),
        (assistant(thinking(), text("a"), thinking(), redacted), assistant(thinking(), text("a"))),
        (assistant(["thinking"]), assistant(["thinking"])),
        (assistant(thinking(), text("")), {}),
        (assistant(" "), {}),
        (user(" "), empty),
        (user(text("")), empty),
        (system(output_config={}), system(output_config={})),
        (assistant(use("t", input={"a": " "})), assistant(use("t", input={"a": " "}))),
        (user(result("t", [text("")])), user(result("t", []))),
        (user(result("t", is_error=True)), user(result("t", is_error=True))),
        (
            user(result("t", [text("")], is_error=True)),
            user(result("t", "[The tool failed.]", is_error=True)),
        ),
    )


def test_call_ids_fit_the_pattern():
    mend = mended_by(rules.call_ids_fit_the_pattern)
    check(mend, (assistant(use("a" * 50)), assistant(use("a" * 50))))
    (called,) = mend(assistant(use("functions.f:0")))["content"]
    assert re.fullmatch(r"[a-zA-Z0-9_-]+", called["id"])
    assert mend(user(result("functions.f:0"))) == user(result(called["id"]))


def test_only_the_callers_own_tools_get_an_unknown_outcome():
    check(
        rules.unknown_outcome,
        ("tool_use:f:0", user(result("f:0", UNKNOWN_OUTCOME))),
        ("server_tool_use:s", None),
    )


def test_results_come_before_text():
    a, b, note = result("a"), result("b"), text("note")
    check(
        by(rules.results_come_first),
        unchanged(Q, user(a), user(b, note), A, user(a)),
        unchanged({}),
        ([user(note, a), A], [user(a), user(note), A]),
        ([user(a, note), user(["x", b])], [user(a), user(b), user(note), user(["x"])]),
    )


def test_a_system_message_stands_between_the_user_and_the_assistant():
    setting, returned, other = system(output_config={}), user(result("t")), system("t")
    check(
        by(rules.system_messages_are_placed),
        unchanged(Q, A),
        unchanged(Q, S, A, Q, other),
        unchanged(setting, Q, A, setting),
        unchanged(S),
        ([S, other, Q, Q, A, Q, A], [Q, Q, S, other, A, Q, A]),
        ([Q, A, S, Q], [Q, A, Q, S]),
        ([Q, A, S, A, returned, A], [Q, A, A, returned, S, A]),
        ([Q, A, Q, other, A, S], [Q, A, Q, other, S, A]),
        ([S, A, Q], [A, Q, S]),
        ([S, A], [A, S]),
    )


def test_a_compaction_block_goes_back_under_the_beta_that_made_it():
    client = SimpleNamespace(messages="plain", beta=SimpleNamespace(messages="beta"))
    signed, unsigned = (assistant(block("compaction", signature=s)) for s in ("s", None))
    on_demand, threshold = "compact-2026-09-04", "compact-2026-01-12"
    check(
        lambda case: rules.resource(client, case[0], window(case[1])),
        (({"n": 1}, [assistant(thinking())]), ("plain", {"n": 1})),
        (({"mcp_servers": []}, [Q]), ("beta", {"mcp_servers": []})),
        (({"n": 1}, [signed]), ("beta", {"n": 1, "betas": [on_demand]})),
        (({"betas": None}, [unsigned]), ("beta", {"betas": [threshold]})),
        (({"betas": ["x", on_demand]}, [signed]), ("beta", {"betas": ["x", on_demand]})),
    )


# What is bound to a prefix

THOUGHT, SAID = assistant(thinking(), text("a")), assistant(text("a"))
CITED = assistant(text("a", citations=[block("char_location", document_index=0)]))
OURS, OTHERS = Preamble(7), Preamble(8)


def answer(item, *request, preamble=OURS):
    """The item as the reply to this request."""
    (made,) = prefixes.stamped([entry(item, len(request) + 1)], window(request), preamble)
    return made


def test_a_preamble_has_a_checksum_and_counts_its_markers():
    tools = [{"name": "f", "cache_control": MARKER}, {"name": "g", "cache_control": None}]
    first, second = (prefixes.preamble_of({"tools": tools * count}) for count in (1, 3))
    assert (first.cache_markers, second.cache_markers) == (1, 3)
    assert first.checksum != second.checksum
    assert prefixes.preamble_of("").checksum != 0
    assert prefixes.preamble_of("\ud800").checksum != 0


def test_only_a_reply_that_is_bound_is_stamped():
    assert [bool(answer(item, Q).prefix) for item in (A, THOUGHT, CITED)] == [False, True, True]


def test_thinking_stays_only_after_what_it_was_made_after():
    first = answer(THOUGHT, Q)
    second = answer(THOUGHT, Q, first, Q)
    rule = prefixes.thinking_has_its_prefix
    check(
        by(rule, preamble=OURS),
        unchanged(Q, A),
        ([Q, first, Q, second], [Q, THOUGHT, Q, THOUGHT]),
        ([user("other"), first, Q, second, Q], [user("other"), SAID, Q, SAID, Q]),
        ([Q, answer(THOUGHT, Q, preamble=OTHERS)], [Q, SAID]),
        ([Q, answer(THOUGHT, Q, preamble=Preamble())], [Q, THOUGHT]),
        # The oldest may go, but there can be no gap.
        ([Q, answer(THOUGHT, A), answer(THOUGHT, Q, SAID)], [Q, SAID, THOUGHT]),
        ([Q, first, user("other"), second], [Q, SAID, user("other"), SAID]),
        ([A, answer(assistant(thinking()), Q)], [A]),
        # Thinking with no stamp stands unless we have changed something before it.
        unchanged(Q, THOUGHT),
        unchanged(THOUGHT),
        ([Q, THOUGHT, entry(Q, NO_ID), A], [Q, THOUGHT, Q, A]),
        ([entry(Q, NO_ID), Q, THOUGHT], [Q, Q, SAID]),
        ([entry(Q, -1), THOUGHT], [Q, SAID]),
        ([entry(Q, traits=SHORTENED), THOUGHT], [Q, SAID]),
        (
            [entry(assistant("a", reasoning="Hm"), NO_ID), THOUGHT],
            [assistant("a", reasoning="Hm"), SAID],
        ),
    )
    check(by(rule), ([Q, first], [Q, THOUGHT]))
    check(by(rule, has_gap=True), ([Q, THOUGHT], [Q, SAID]), ([Q, first], [Q, THOUGHT]))


def test_citations_stay_only_with_the_documents_that_they_count():
    check(
        by(prefixes.citations_have_their_sources),
        unchanged(Q, A),
        ([Q, A, answer(CITED, Q, A)], [Q, A, CITED]),
        ([user("other"), A, answer(CITED, Q, A)], [user("other"), A, SAID]),
        ([entry(Q, -1), answer(CITED, Q)], [Q, CITED]),
        # With no stamp, all that came before must be there as it was.
        unchanged(Q, A, CITED),
        ([entry(Q, -1), A, CITED], [Q, A, SAID]),
        ([Q, entry(CITED, 3)], [Q, SAID]),
        ([entry(Q, traits=SHORTENED), CITED], [Q, SAID]),
        ([entry(assistant(" "), -1), CITED], [assistant(" "), SAID]),
    )


def test_four_cache_markers_at_most():
    plain, short = text("a"), text("a", cache_control=MARKER)
    long = text("a", cache_control=MARKER | {"ttl": "1h"})
    check(
        by(prefixes.few_cache_markers, preamble=Preamble(cache_markers=0)),
        unchanged(user(long), Q, user(long, short), user(short)),
        (
            [user(short), Q, user(short, short), *[user(short)] * 3],
            [user(plain), Q, user(plain, short), *[user(short)] * 3],
        ),
        ([user(long, short, short), user(long)], [user(long, plain, plain), user(long)]),
    )
    check(
        by(prefixes.few_cache_markers), ([user(short, short, short)], [user(plain, short, short)])
    )
