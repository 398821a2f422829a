"""When old outputs give way to stubs. The trigger is 8,000, and a stub has about 90 tokens."""

import pytest
from msgspec.structs import replace

from coordinator import Policy, recall_definitions
from coordinator.core import spans
from coordinator.core.records import Checkpoints, Cleared, Form, Head, Log, Marks, Size
from coordinator.items.entry import ANTHROPIC, LEFT_OUT, RESPONSES, SHORTENED, tokens_of
from coordinator.requests.clearing import Clearing, can_recall, compacts_on_the_server, is_wanted
from coordinator.requests.compiling import compile_request
from coordinator.requests.request import Target
from tests.requests.pure import cursor, draft, names, stored, talk
from tests.support import call, output

TRIGGER = 8_000
HEAD = Head(log=Log(ids=spans.of(range(1, 99)), next_id=99))
COLD = Target(apis=RESPONSES, can_recall=True)
WARM = replace(COLD, is_cached=True)
THREE_ROUNDS = "q1 c1 o1:2000 c2 o2:2000 c3 o3:2000"


def stubs_in(window):
    return names([entry for entry in window if entry.traits & SHORTENED]).replace("~", "")


def cleared(script, target=COLD, known=0, head=HEAD):
    return stubs_in(Clearing(talk(script), head, {}, ()).next(known, TRIGGER, target)[0])


def compiled(window, head=HEAD, verdict=(), **policy):
    at = cursor(window, head=head, **{"trigger_tokens": TRIGGER, **policy})
    return compile_request(replace(at, target=COLD), draft(window, **dict(verdict)))


@pytest.mark.parametrize("api", ["responses", "chat", "anthropic"])
def test_our_read_tool_is_known_by_its_description_and_not_by_its_name(api):
    search, read = recall_definitions(api)
    assert can_recall([search, read]) and not can_recall([search, {"name": "read_history"}])


def test_server_side_compaction_is_found_wherever_a_framework_puts_it():
    asked = {"context_management": [{"type": "compaction"}]}
    places = [asked, {"extra_body": asked}, {"extra_args": asked}, {"openai_context_management": 1}]
    assert all(map(compacts_on_the_server, places))
    assert not compacts_on_the_server({"context_management": None, "extra_body": None, "top_p": 1})


@pytest.mark.parametrize(
    ("policy", "has_tools", "clears"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"shorten": False}, True, False),
        ({"input_filter": list}, True, False),
        ({"clear": False}, True, False),
        ({"clear": True, "input_filter": list}, False, True),
    ],
)
def test_by_default_it_clears_only_where_the_model_can_get_it_back(policy, has_tools, clears):
    assert is_wanted(Policy(**policy), Target(can_recall=has_tools)) == clears


def test_a_request_says_how_far_it_cleared_and_what_that_saved():
    request = compiled(window := talk(THREE_ROUNDS))
    assert names(request.entries) == "q1 c1 o1~ c2 o2~ c3 o3"
    assert request.cleared == Cleared(6, tokens_of(window) - tokens_of(request.entries))


def test_only_long_calls_and_outputs_are_cleared():
    assert cleared("q1:900 r1:900 c1:900 o1:900 a1:900 q2 c2 o2:160 c3 o3:2000") == "c1 o1"


def test_the_latest_rounds_stay_whole():
    assert cleared("q1 c1 o1:2000 c2 o2:900 c3 o3:900") == "o1"
    assert compiled(talk("q1 c1 o1:7000")).cleared == Cleared()


@pytest.mark.parametrize("mark", ["withheld", "unseen", "appended"])
def test_what_recall_would_refuse_stays_whole(mark):
    head = replace(HEAD, marks=Marks(**{mark: spans.of([3])}))
    assert cleared(THREE_ROUNDS, head=head) == "o2"


def test_what_a_checkpoint_carries_stays_whole():
    assert cleared(THREE_ROUNDS, head=replace(HEAD, checkpoints=Checkpoints(cut=4))) == "o2"


def test_what_is_not_sent_saves_nothing():
    window = talk("q1 c1 o1:2000 c2 o2:2000")
    window[2] = replace(window[2], traits=LEFT_OUT)
    assert Clearing(window, HEAD, {}, ()).next(0, TRIGGER, COLD) == (window, Cleared())


def test_the_latest_call_of_a_kept_tool_stays_whole():
    window = talk(THREE_ROUNDS)
    window[1:2] = stored(call("id1") | {"name": "plan"}, first=2)
    assert stubs_in(compiled(window, keep_latest=("plan",)).entries) == "o2"


@pytest.mark.parametrize(
    ("verdict", "ours", "expected"),
    [({"verdict": None}, False, "o2"), ({"verdict": None}, True, "o1 o2"), ({}, False, "o1 o2")],
)
def test_a_filter_that_follows_gets_whole_what_it_has_changed(verdict, ours, expected):
    head = replace(HEAD, marks=Marks(forms={3: Form(1, 1, ours)}))
    assert stubs_in(compiled(talk(THREE_ROUNDS), head, verdict).entries) == expected


@pytest.mark.parametrize(
    ("script", "target", "expected"),
    [
        pytest.param("q1 c1 o1:1150 c2 o2:2000", COLD, "o1", id="an eighth of the trigger"),
        pytest.param("q1 c1 o1:1050 c2 o2:2000", COLD, "", id="less"),
        pytest.param("q1 c1 o1:1800 c2 o2:2125", WARM, "o1", id="a fifth, at half the trigger"),
        pytest.param("q1 c1 o1:1800 c2 o2:2124", WARM, "", id="short of half"),
        pytest.param("q1 c1 o1:1800 c2 o2:2000", replace(WARM, fixed=200), "o1", id="with tools"),
        pytest.param("q1 c1 o1:1650 c2 o2:2500", WARM, "", id="less than a fifth"),
        pytest.param("q1 c1 o1:1800 c2 o2:4000", WARM, "", id="too much to rewrite"),
    ],
)
def test_a_warm_cache_is_given_up_only_for_a_larger_saving(script, target, expected):
    assert cleared(script, target) == expected


@pytest.mark.parametrize(("apis", "expected"), [(RESPONSES, "o1 o2"), (ANTHROPIC, "o1")])
def test_a_cache_of_marked_prefixes_is_rewritten_from_its_start(apis, expected):
    script = "q1:3000 c1 o1:900 c2 o2:1800 c3 o3:2000"
    assert cleared(script, replace(WARM, apis=apis), known=4) == expected


@pytest.mark.parametrize("target", [COLD, WARM])
def test_what_was_cleared_stays_so_and_does_not_count_as_a_new_saving(target):
    assert cleared("q1 c1 o1:3000 c2 o2:500 c3 o3:2000", target, known=4) == "o1"


def test_another_worker_goes_on_from_the_stored_place():
    head = replace(HEAD, size=Size(cleared=Cleared(4)))
    assert stubs_in(compiled(talk("q1 c1 o1:500 c2 o2:500"), head).entries) == "o1"


def test_a_stub_is_made_once_but_never_from_what_a_filter_has_since_changed():
    def stub_of(said):
        window = stored(call("a"), output("a", said * 900), call("b"), output("b", "b" * 900))
        return Clearing(window, HEAD, memo, ()).next(5, TRIGGER, WARM)[0][1]

    memo = {}
    assert stub_of("secret ") is stub_of("secret ")
    assert b"secret" not in stub_of("hidden ").body


def test_a_request_without_the_tools_has_no_stubs_whatever_was_cleared_before():
    window, head = talk(THREE_ROUNDS), replace(HEAD, size=Size(cleared=Cleared(6)))
    at = cursor(window, head=head, trigger_tokens=TRIGGER)
    assert compile_request(at, draft(window)).entries == window
