"""What gives way, and in which order. A notice is allowed 120 tokens."""

import pytest
from msgspec.structs import replace

from coordinator.core import spans
from coordinator.items.bodies import item_of
from coordinator.items.entry import NO_ID, UNSAVED, Kind, tokens_of
from coordinator.items.pairing import last_question
from coordinator.requests.latest import KeptIds
from coordinator.requests.shortening import Shortened
from tests.requests.pure import PICTURE, names, stored, talk
from tests.support import call, output, user


def shortened(window, room, input=None):
    asked = last_question(window)
    shorter = Shortened(window, [asked] * (asked is not None) if input is None else input)
    shorter.fit(room)
    return shorter


def notice_in(shorter):
    (said,) = (item_of(e)["content"] for e in shorter.entries() if b"left out here" in e.body)
    return said


def turns(count, tokens=50):
    return " ".join(f"q{n}:{tokens} a{n}:{tokens}" for n in range(1, count + 1))


def rounds(count, first=1):
    return " ".join(f"c{n}:50 o{n}:50" for n in range(first, first + count))


@pytest.mark.parametrize(
    ("script", "room", "sent"),
    [
        pytest.param("q1 c1 o1:900 a1 q2", 1_000, "q1 c1 o1 a1 q2", id="what just fits stays"),
        pytest.param(
            "q1 c1 o1:2000 c2 o2:3000 a1:2500 q2",
            7_000,
            "q1 c1 o1 c2 o2~ a1 q2",
            id="the largest output goes first",
        ),
        pytest.param(
            "q1 c1 o1:3000 c2 o2:3000 a1 q2",
            6_000,
            "q1 c1 o1~ c2 o2 a1 q2",
            id="of equal outputs the oldest",
        ),
        pytest.param(
            "q1 c1 o1:1000 a1:4000 q2 a2:2000 q3 a3:1000 q4",
            8_000,
            "q1 c1 o1~ a1~ q2 a2 q3 a3 q4",
            id="then a message of more than a quarter of the room",
        ),
        pytest.param(
            f"d1 {turns(10)} q11",
            1_000,
            "d1 [notice] q5 a5 q6 a6 q7 a7 q8 a8 q9 a9 q10 a10 q11",
            id="old turns go, to free a quarter of the room and the notice's share",
        ),
        pytest.param(
            f"q1 a1 q2 {rounds(6)} a2 q3",
            500,
            "[notice] q2 c5 o5 c6 o6 a2 q3",
            id="the last turn loses its oldest rounds first",
        ),
        pytest.param(
            f"q1 {rounds(3)} a1 q2 c4 o4", 245, "q1 a1 [notice] q2 c4 o4", id="but not its exchange"
        ),
        pytest.param(
            f"q1 {rounds(3)} a1 q2 c4 o4", 244, "[notice] q2 c4 o4", id="until that cannot stay"
        ),
        pytest.param(
            "q1:50 a1:50 q2:3100 " + " ".join(f"c{n} o{n}:450" for n in (1, 2, 3)),
            4_000,
            "[notice] q2 c1 o1~ c2 o2~ c3 o3",
            id="the live turn's outputs shrink before any of its calls goes",
        ),
        pytest.param(
            f"s1 k1 q1 {rounds(6)}",
            500,
            "s1 k1 [notice] q1 c5 o5 c6 o6",
            id="live rounds go before the summary",
        ),
        pytest.param(
            f"q1:50 a1:50 q2:50 a2:50 q3 {rounds(2)}",
            345,
            "[notice] q3 c1 o1 c2 o2",
            id="and only if they must",
        ),
        pytest.param(
            "s1:300 k1 q1 c1 o1", 300, "[notice] q1 c1 o1", id="a summary goes whole or not at all"
        ),
        pytest.param(
            f"s1 k1 {rounds(5)} a1 q2",
            220,
            "s1 k1 a1 [notice] q2",
            id="old rounds that follow a summary go without it",
        ),
        pytest.param(
            f"q1:60 a1:60 q2:60 e1 {rounds(2)} q3",
            200,
            "e1 [notice] q3",
            id="and so does what stands before it",
        ),
        pytest.param(
            f"d1 e1 {rounds(6)}",
            400,
            "d1 e1 [notice] c6 o6",
            id="if the summary stands for the question, the latest round still stays",
        ),
        pytest.param(
            rounds(6), 400, "[notice] c5 o5 c6 o6", id="also with neither question nor summary"
        ),
        pytest.param(
            "s1:100 k1 q1:70 a1:70 q2",
            285,
            "s1 k1 [notice] q2",
            id="the last exchange goes before it",
        ),
        pytest.param("q1:100 a1:100 e1 q2", 200, "e1 [notice] q2", id="also one that was retained"),
        pytest.param("q1 c1:900 o1", 400, "q1 c1~ o1", id="large arguments are cut"),
        pytest.param("d1:500 q1 a1 q2:500 c1 o1", 100, "d1 [notice] q2", id="these always stay"),
        pytest.param("d1:500 q1:500", 100, "d1 q1", id="with nothing to leave out, no notice"),
    ],
)
def test_what_gives_way(script, room, sent):
    assert names(shortened(talk(script), room).entries()) == sent


def test_a_runs_own_server_side_summary_outlasts_its_rounds():
    window = talk(f"q1 e1 {rounds(6)}")
    window[1] = replace(window[1], id=NO_ID)
    assert names(shortened(window, 400).entries()) == "[notice] q1 e1 c6 o6"


def test_what_a_filter_added_is_previewed_like_any_output():
    window = [replace(entry, id=NO_ID) for entry in talk("q1 c1 o1:900 a1 q2")]
    assert names(shortened(window, 400).entries()) == "q1 c1 o1~ a1 q2"


def test_no_turn_goes_if_previews_make_the_request_just_fit():
    window = talk("q1 c1 o1:9000 a1:500 q2:4000")
    previewed = shortened(window, 8_000).entries()
    assert shortened(window, tokens_of(previewed)).entries() == previewed


def test_all_of_the_input_stays_and_the_notice_goes_before_it():
    window = talk(f"{turns(2)} q3:500 q4")
    assert names(shortened(window, 650, input=[4, 5]).entries()) == "[notice] q3 q4"


def test_a_question_that_is_not_the_turns_own_input_may_be_cut():
    assert names(shortened(talk("q1 a1 q2:5000"), 1_000, input=[]).entries()) == "q1 a1 q2~"


def test_a_growing_request_starts_the_same_way_for_a_while():
    def start(count):
        return shortened(talk(f"{turns(count)} q99"), 2_000).entries()[:4]

    assert start(20) == start(21) == start(24) != start(25)


@pytest.mark.parametrize(("room", "size"), [(2_400, 300), (8_000, 500)])
def test_a_preview_has_an_eighth_of_the_room_and_at_most_500_tokens(room, size):
    preview = shortened(talk("q1 c1 o1:9000 a1 q2"), room).entries()[2]
    assert size * 0.6 < preview.tokens <= size + 1


@pytest.mark.parametrize("said", ["word " * 2_000, "12,34," * 2_000], ids=len)
@pytest.mark.parametrize("room", [400, 1_000, 3_000])
def test_the_latest_rounds_results_share_the_room(said, room):
    calls, results = map(call, "abcd"), [*(output(id, said) for id in "abc"), output("d")]
    window = stored(user("Go."), *calls, *results)
    shorter = shortened(window, room)
    sent = shorter.entries()
    assert (shorter.omitted, shorter.previewed, sent[-1]) == (set(), 3, window[-1])
    assert room * 0.5 < tokens_of(sent) <= room


def test_results_are_cut_from_the_originals_so_that_their_notices_are_true():
    shorter = Shortened(window := talk("q1:200 c1 c2 c3 c4 o1:900 o2:900 o3:900 o4:900"), [0])
    shorter.preview_outputs(500)
    shorter.fit(1_000)
    said = item_of(shorter.entries()[-1])["output"]
    start, notice, end = said.split("\n")
    missing = len(item_of(window[-1])["output"]) - len(start + end)
    assert notice.startswith(f"[truncated: {missing:,} characters")


@pytest.mark.parametrize(("room", "latest"), [(1_195, "o1"), (1_194, "o1~")])
def test_the_latest_round_is_previewed_only_if_no_compaction_could_make_room(room, latest):
    shorter = Shortened(talk("d1 q1 a1:5000 q2 c1 o1:1000"), [3])
    shorter.fit_latest(room)
    assert names(shorter.entries()) == f"d1 q1 a1 q2 c1 {latest}"


@pytest.mark.parametrize(("larger_than", "size"), [(300, 300), (1_000, 500)])
def test_outputs_can_be_previewed_whatever_the_room(larger_than, size):
    shorter = Shortened(talk(f"q1:2000 c1 o1:{larger_than} c2 o2:2000"), [])
    shorter.preview_outputs(larger_than)
    assert names(shorter.entries()) == "q1 c1 o1 c2 o2~"
    assert size * 0.6 < shorter.entries()[-1].tokens <= size + 1


def test_only_the_named_uploads_go():
    window = stored(user([PICTURE]), user([PICTURE]))
    shorter = Shortened(window, [])
    assert (shorter.drop_media(spans.of([9])), shorter.drop_media(spans.of([1]))) == (False, True)
    assert [b"base64" in entry.body for entry in shorter.entries()] == [False, True]
    assert shorter.tokens == tokens_of(shorter.entries())


def test_a_preview_that_is_then_left_out_counts_only_as_left_out():
    shorter = shortened(talk("q1 c1 o1:900 a1 q2:200"), 330)
    assert (shorter.previewed, len(shorter.omitted)) == (0, 4)


def test_the_notice_says_what_can_be_recalled():
    assert notice_in(shortened(talk(f"q1 {rounds(2)} a1 q2"), 0)) == (
        "[6 earlier items of this conversation are left out here, to fit the context. They are "
        "stored as history items 1 to 6. This is a notice, not a request.]"
    )


@pytest.mark.parametrize("id", [NO_ID, UNSAVED])
def test_the_notice_gives_no_ids_for_what_is_not_stored(id):
    window = [replace(entry, id=id) for entry in talk("q1 a1 q2")]
    assert "the context. This is a notice" in notice_in(shortened(window, 0))


def test_the_notice_names_every_tool_that_the_live_turn_called():
    tools = [*"aabbccddeeffgghh", "send_email"]
    made = [item for n in tools for item in (call(n) | {"name": n}, output(n))]
    window = stored(user("Before"), call("old"), output("old"), user("Go."), *made)
    counts = "".join(f'"{name}":2,' for name in "abcdefgh")
    assert f' made for the next message: {{{counts}"send_email":1}}. This' in notice_in(
        shortened(window, 0)
    )


def test_the_live_turn_starts_with_the_first_of_its_input():
    assert '{"tool":1}' in notice_in(shortened(talk("q1 c1 o1 q2"), 0, input=[0, 3]))


def test_with_no_question_the_notice_names_the_calls_too():
    assert '{"tool":2}' in notice_in(shortened(talk(rounds(2)), 0))


def test_a_late_output_is_the_latest_round():
    sent = shortened(talk("q1 c1 q2 o1:900"), 600).entries()
    assert (sent[-1].kind, names(sent[-2:])) == (Kind.OUTPUT, "q2 o1~")


def keeping(script, kept, room):
    """With the call and the output of this number as those of `Policy.keep_latest`."""
    window = talk(script)
    ids = spans.of(entry.id for entry in window if names([entry]) in (f"c{kept}", f"o{kept}"))
    shorter = Shortened(window, [last_question(window)], KeptIds(ids, ids))
    shorter.preview_outputs(400)
    shorter.fit_latest(room)
    shorter.fit(room)
    assert shorter.tokens <= room
    return names(shorter.entries())


@pytest.mark.parametrize(
    ("script", "room", "expected"),
    [
        ("q1 c1 o1:600 c2 o2:600 a1 q2", 9_000, "q1 c1 o1 c2 o2~ a1 q2"),
        ("q1 c1 o1:600 c2 o2:300 a1 q2", 900, "q1 c1 o1 c2 o2~ a1 q2"),
        (f"q1 c1 o1:600 a1 {turns(5)} q9", 800, "[notice] c1 o1 q9"),
        ("s1:200 k1 c1 o1:600 q2", 800, "[notice] c1 o1 q2"),
        ("q1 c1 o1:600 q2 c2 o2:390", 950, "q1 c1 o1 q2 c2 o2~"),
        ("q1 c1 o1:600 a1 q2", 500, "q1 c1 o1~ a1 q2"),
        ("q1 c1 o1:600 q2 c2:70 o2:70", 800, "q1 c1 o1~ q2 c2 o2"),
        ("q1:60 c1:60 o1:60 a1 q2 c2:70 o2:70", 300, "[notice] q2 c2 o2"),
    ],
)
def test_a_kept_call_gives_way_only_to_the_input_and_the_latest_round(script, room, expected):
    assert keeping(script, 1, room) == expected


@pytest.mark.parametrize(("task", "stays"), [(227, True), (228, False)])
def test_a_steered_task_stays_if_it_takes_at_most_half_of_what_is_left(task, stays):
    window = talk(f"q1:{task} {rounds(9)} q2")
    assert (window[0] in shortened(window, 600).entries()) == stays
