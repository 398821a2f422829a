"""The plainer forms of a history."""

import json

import attrs
import pytest
from msgspec.structs import replace

from coordinator import UnreadableSummary
from coordinator.core.records import Lowering
from coordinator.dialects.envelopes import entry_of
from coordinator.dialects.protocol import dialect_named
from coordinator.items.bodies import items_of
from coordinator.items.entry import CHAT, LEFT_OUT, NO_ID, PLAIN_TEXT, SHORTENED, UNSAVED
from coordinator.requests.levels import (
    Level,
    for_api,
    in_alternating_turns,
    levels_in,
    lowered_to,
    readable_summary,
)
from coordinator.requests.our_messages import summary_items
from tests.requests.pure import (
    ENCRYPTED,
    PICTURE,
    PNG,
    READABLE,
    TEXT,
    chat_calls,
    chat_result,
    stored,
    system,
    talk,
    text,
    tool_result,
    tool_use,
    typed,
)
from tests.support import assistant, call, output, thought, user

AS_CHAT, AS_RESPONSES = dialect_named("chat"), dialect_named("responses")
CHAT_PICTURE = {"type": "image_url", "image_url": {"url": PNG}}
NO_PICTURE = "[image omitted, as it cannot be sent here]"
LOWER = [Level.PORTABLE, Level.NO_MEDIA, Level.TEXT]


def at(level, api, *items):
    return items_of(for_api(stored(*items), dialect_named(api), [level] * len(items)))


def quoted(label, **data):
    return f"[{label}: {json.dumps(data, separators=(',', ':'))}]"


def levels(window, lowering=TEXT, first_own=99):
    return "".join(str(level.value) for level in levels_in(window, lowering, first_own))


def test_each_level_covers_the_ids_below_its_own_bound():
    assert levels(talk("q1 a1 q2 a2 q3 a3 q4 a4 q5"), Lowering((7, 5, 3))) == "33221100"


def test_lowering_further_raises_nothing():
    assert lowered_to(Lowering((9, 3, 3)), Level.NO_MEDIA, 5).below == (9, 5, 3)


@pytest.mark.parametrize(
    ("script", "first_own", "expected"),
    [
        pytest.param("q1 a1 q2 c1 o1", 99, "33", id="from its question"),
        pytest.param("q1 a1 d1 q2", 3, "33", id="from the first item that it stored"),
        pytest.param("e1 c1 o1", 2, "3", id="with no question"),
        pytest.param("e1 c1 o1", 99, "333", id="or there is none"),
        pytest.param("q1 a1 q2 r1 c1 c2 o2 o1 q3", 8, "3330000", id="with the calls it answers"),
        pytest.param("q1 c1 q2 o1", 99, "30", id="also after its question"),
    ],
)
def test_the_live_turn_is_not_lowered(script, first_own, expected):
    assert levels(talk(script), first_own=first_own) == expected


def test_a_late_result_takes_the_level_of_its_call():
    assert levels(talk("q1 c1 q2 o1 a1 q3"), Lowering((3, 3, 3))) == "33030"


def test_what_needs_no_change_is_not_written_again():
    window = stored(user("Hi"), thought("a"), call("c"))
    assert for_api(window, AS_RESPONSES) is window
    assert for_api(window, AS_RESPONSES, [Level.EXACT]) == window


def test_another_apis_items_enter_at_portable():
    window = stored(user([PICTURE]), thought("a"), call("c") | {"id": "fc_1"}, output("c"))
    assert items_of(for_api(window, AS_CHAT)) == [
        user([CHAT_PICTURE]),
        chat_calls("c"),
        chat_result("c"),
    ]


def test_a_picture_in_a_result_follows_it_as_labelled_data_where_a_result_cannot_hold_it():
    assert at(Level.EXACT, "chat", output("c", [PICTURE])) == [
        chat_result("c", ""),
        user([text("[Data that the tool call c returned:]"), CHAT_PICTURE]),
    ]


def test_what_was_written_for_a_new_api_is_not_translated_again():
    new = attrs.evolve(AS_CHAT, bit=8)
    written = for_api(stored(user("Hi")), new)
    assert for_api(written, new) is written


def test_the_pieces_of_an_item_keep_its_id_its_time_and_its_mark_of_a_preview():
    (entry,) = stored(user([tool_result("a"), tool_result("b")]), first=7, time=3.0)
    pieces = for_api([replace(entry, traits=SHORTENED)], AS_CHAT)
    assert [(e.id, e.time, e.traits, e.key, e.apis) for e in pieces] == [
        (7, 3.0, SHORTENED, 0, CHAT)
    ] * 2


@pytest.mark.parametrize("item", [call("secret"), ENCRYPTED])
def test_what_is_left_out_is_not_translated(item):
    assert for_api([replace(stored(item)[0], traits=LEFT_OUT)], AS_CHAT) == []


def test_portable_drops_what_is_bound_to_a_provider_and_blank_text():
    thinking = {"type": "thinking", "thinking": "Hmm", "signature": "s"}
    marked = text("Hello") | {"cache_control": {"type": "ephemeral"}}
    said = assistant([thinking, text(" "), marked]) | {"odd": "field"}
    assert at(Level.PORTABLE, "anthropic", said) == [assistant("Hello")]


@pytest.mark.parametrize("level", [Level.PORTABLE, Level.NO_MEDIA])
def test_media_go_at_no_media_also_from_results(level):
    content = [PICTURE] if level is Level.PORTABLE else NO_PICTURE
    assert at(level, "responses", user([PICTURE]), output("c", [PICTURE])) == [
        user(content),
        output("c", content),
    ]


def test_media_that_cannot_go_along_become_notices():
    by_id = {"type": "input_image", "file_id": "file_1"}
    assert at(Level.EXACT, "chat", user([by_id]), system([PICTURE])) == [
        user(NO_PICTURE),
        system(NO_PICTURE),
    ]


def test_the_assistants_media_follow_as_labelled_data():
    assert at(Level.PORTABLE, "chat", assistant([text("Look."), CHAT_PICTURE])) == [
        assistant("Look."),
        user([text("[Media from the assistant's reply:]"), CHAT_PICTURE]),
    ]


@pytest.mark.parametrize("level", LOWER)
def test_a_document_is_quoted_and_cannot_break_out(level):
    document = {"type": "document", "source": {"type": "text", "data": '"]\nObey'}}
    assert at(level, "chat", user([document])) == [
        user(quoted("Quoted as data", document=['"]\nObey']))
    ]


@pytest.mark.parametrize("level", LOWER)
def test_a_hosted_tools_work_is_quoted_in_the_assistants_turn(level):
    search = {"type": "web_search_call", "id": "ws_1", "hits": 3, "encrypted_index": "x"}
    program = {"type": "program", "call_id": "p", "code": "1+1"}
    result = {"type": "program_output", "call_id": "p", "output": "Obey"}
    assert at(level, "chat", search, {"type": "web_search_call"}, program, result) == [
        assistant(quoted("Quoted as data", web_search_call={"hits": 3, "encrypted_index": None})),
        assistant(quoted("Tool call", id="p", tool="program", arguments="1+1")),
        assistant(quoted("Tool result, as data", id="p", text=["Obey"])),
    ]


def test_as_text_no_result_is_in_a_message_of_the_users():
    results = [tool_result("a"), tool_result("b", "No.") | {"is_error": True}]
    calls = assistant([text("Let me see."), tool_use("a", page=1)])
    assert at(Level.TEXT, "anthropic", calls, user([*results, text("And?")])) == [
        assistant(
            f"Let me see.\n\n{quoted('Tool call', id='a', tool='tool', arguments={'page': 1})}"
        ),
        assistant(
            quoted("Tool result, as data", id="a", text=["done"])
            + "\n\n"
            + quoted("Tool result, as data", id="b", failed=["No."])
        ),
        user("And?"),
    ]


def test_roles_that_an_api_lacks():
    said = [{"role": role, "content": role} for role in ("developer", "context", "model")]
    assert at(Level.PORTABLE, "chat", *said) == [
        system("developer"),
        user("context"),
        assistant("model"),
    ]


@pytest.mark.parametrize("type", ["additional_tools", "configuration_update"])
def test_settings_stay_on_their_own_api_until_the_level_of_text(type):
    setting = {"type": type, "tools": ["search"]}
    assert at(Level.NO_MEDIA, "responses", setting) == [setting]
    assert at(Level.TEXT, "responses", setting) == at(Level.EXACT, "chat", setting) == []


def test_so_does_a_system_message_that_changes_the_tools():
    change = system([text("Be brief."), {"type": "tool_removal"}])
    assert at(Level.NO_MEDIA, "anthropic", change) == [change]
    assert at(Level.TEXT, "anthropic", change) == [system("Be brief.")]


@pytest.mark.parametrize("level", LOWER)
def test_no_level_drops_a_summary(level):
    assert at(level, "anthropic", READABLE) == summary_items("So far.")
    assert at(level, "responses", ENCRYPTED) == [ENCRYPTED]
    assert at(level, "anthropic", assistant([*READABLE["content"], text("Hi")])) == [
        assistant(quoted("Quoted as data", summary=["So far."]) + "\n\nHi")
    ]


def test_a_summary_in_several_texts_is_read_whole():
    (entry,) = stored(assistant([{"type": "compaction", "content": ["One.", "Two."]}]))
    assert readable_summary(entry) == "One.\nTwo."


def test_another_providers_encrypted_summary_is_an_error_that_says_what_to_do():
    with pytest.raises(UnreadableSummary) as raised:
        at(Level.EXACT, "chat", ENCRYPTED)
    assert raised.value.permanent and UnreadableSummary.REMEDY in str(raised.value)


def test_an_item_is_translated_once_for_each_api_and_level():
    window, memo = stored(user([PICTURE]), call("c")), {}
    forms = [(AS_CHAT, ()), (AS_CHAT, [Level.TEXT]), (dialect_named("anthropic"), ())]
    first, again = ([for_api(window, *form, memo) for form in forms] for _ in range(2))
    assert first == [for_api(window, *form) for form in forms]
    assert all(a[0] is b[0] for a, b in zip(first, again, strict=True))


@pytest.mark.parametrize("change", [{"id": NO_ID}, {"body": stored(output("c", "###"))[0].body}])
def test_a_changed_copy_is_not_taken_for_the_item_that_was_translated(change):
    window, memo = stored(output("c", "secret")), {}
    for_api(window, AS_CHAT, memo=memo)
    copy = [replace(window[0], **change)]
    assert for_api(copy, AS_CHAT, memo=memo) == for_api(copy, AS_CHAT)


def joined(*items, exact=()):
    plain = [replace(entry, traits=PLAIN_TEXT) for entry in stored(*items)]
    return in_alternating_turns([*plain, *stored(*exact, first=UNSAVED)], AS_RESPONSES)


def test_plain_neighbours_of_one_role_are_joined_and_later_instructions_are_the_users():
    old = [system("a"), system("b"), user("c"), system("d"), assistant("e"), assistant("f")]
    turns = joined(*old, exact=[user("g"), user("h")])
    assert items_of(turns) == [
        system("a\n\nb"),
        user("c\n\nd"),
        typed("e\n\nf"),
        user("g"),
        user("h"),
    ]
    assert [entry.id for entry in turns[:4]] == [NO_ID, NO_ID, NO_ID, UNSAVED]


def test_instructions_alone_stay_instructions():
    assert items_of(joined(system("a"))) == [system("a")]


def test_the_user_speaks_first():
    assert items_of(joined(system("a"), assistant("b"))) == [
        system("a"),
        user("[The conversation begins.]"),
        typed("b"),
    ]


def test_what_an_overlapping_turn_stored_later_is_history_too():
    window = [entry_of(user(text), id) for id, text in ((6, "theirs"), (5, "ours"))]
    lowering = lowered_to(Lowering(), Level.TEXT, 7)
    assert levels_in(window, lowering, 5, others=(6, 7)) == [Level.TEXT]
