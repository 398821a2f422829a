"""A history that breaks a rule which we know is mended in what is sent, before any refusal."""

import json

import pytest

from coordinator import AnthropicCompactor, Coordinator
from coordinator.testing import function_call, message, reasoning, texts
from tests.support import assistant, user
from tests.support.frameworks import sent
from tests.support.ways import OURS, Talk, on, parts, reads, talking, through

pytestmark = pytest.mark.anyio

LONG = "Tell me about the harbour. " * 80
FOLD_ALL_BUT_THE_LAST_TURN = {"summarises": True, "trigger_tokens": 300, "wait_tokens": None}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def system(words):
    return {"role": "system", "content": words}


def marked(words, ttl="5m"):
    return text(words, cache_control={"type": "ephemeral", "ttl": ttl})


@through(*on("anthropic"))
async def test_blank_text_is_left_out(route, service):
    service.script(
        [message(""), function_call("read", {"page": 1})],
        [message("\n\n"), function_call("read", {"page": 2})],
        [message("Read."), message(" ")],
    )
    async with talking(route, service) as talk:
        await talk.say("Read two pages.")
        await talk.say("Thanks.")
    assert {"page 1.", "page 2.", "Read."} <= set(texts(sent(service)))
    assert len(service.rejections) <= talk.refusals_allowed


@through(*on("anthropic", OURS))
async def test_a_reply_with_nothing_but_blank_text_or_thinking_is_left_out(route, service):
    service.script([message("\n")], [reasoning(), message("")], [reasoning()])
    async with talking(route, service) as talk:
        for question in "abcd":
            await talk.say(question)
    assert "\n".join(texts(sent(service))).split() == [*"abcd"]
    assert service.rejections == []


@through(*on("anthropic"))
async def test_thinking_goes_when_the_instructions_change_and_only_then(route, service):
    service.reasoning = True
    async with talking(route, service) as talk:
        for day in ("Monday", "Monday", "Tuesday", "Tuesday"):
            talk.system = f"Today is {day}."
            await talk.say("What day is it?")
    assert len(parts(sent(service, 1), "reasoning")) == 1
    assert len(service.rejections) <= talk.refusals_allowed
    if talk.way in OURS:
        assert len(parts(sent(service), "reasoning")) == 1


@through("respond/anthropic", "respond/chat")
async def test_thinking_goes_when_the_tools_change(route, service):
    service.reasoning = service.claude_gateway = True
    async with talking(route, service) as talk:
        await talk.say("With a tool.")
        await talk.session.respond(
            talk.client,
            "Without.",
            model="m",
            api=talk.api,
            max_tokens=99,
            **({"system": talk.system} if talk.api == "anthropic" else {}),
        )
    assert service.rejections == []


@through(*on("chat", OURS))
async def test_a_gateways_thinking_blocks_go_after_a_summary(route, service):
    service.reasoning = service.claude_gateway = True
    async with talking(route, service, **FOLD_ALL_BUT_THE_LAST_TURN) as talk:
        await talk.say(LONG)
        await talk.say("And the town?")
        assert "thinking_blocks" in str(sent(service))
        await talk.host.idle()
        await talk.say("And the hills?")
    assert LONG not in texts(sent(service)) and "And the town?" in texts(sent(service))
    assert service.rejections == []


def document(title):
    source = {"type": "text", "media_type": "text/plain", "data": "The tide turns at six."}
    return {"type": "document", "source": source, "title": title, "citations": {"enabled": True}}


def search_result(title):
    found = {"source": "almanac", "title": title, "content": [text("The tide turns at six.")]}
    return {"type": "search_result", **found, "citations": {"enabled": True}}


CITATIONS = {
    document: {
        "type": "char_location",
        "document_index": 0,
        "document_title": "Tides",
        "start_char_index": 0,
        "end_char_index": 22,
    },
    search_result: {
        "type": "search_result_location",
        "search_result_index": 0,
        "source": "almanac",
        "title": "Tides",
        "start_block_index": 0,
        "end_block_index": 1,
    },
}


@through(*on("anthropic", (*OURS, "langchain", "langchain_streamed")))
@pytest.mark.parametrize("source", CITATIONS)
async def test_a_citation_goes_with_its_source_and_the_text_stays(route, service, source):
    citation = {**CITATIONS[source], "cited_text": "The tide turns at six."}
    service.script([message("Noted.")], [text("At six.", citations=[citation])])
    async with talking(route, service, **FOLD_ALL_BUT_THE_LAST_TURN) as talk:
        await talk.say(user([source("Tides"), text(LONG)]))
        await talk.say("When does it turn?")
        await talk.host.idle()
        await talk.say("Thanks.")
    assert "At six." in texts(sent(service)) and "cited_text" not in str(sent(service))
    assert len(service.rejections) <= talk.refusals_allowed


@through("respond/anthropic")
async def test_a_citation_never_comes_to_point_at_another_document(route, service):
    citation = {**CITATIONS[document], "cited_text": "The tide turns at six."}
    service.script([message("Noted.")], [text("At six.", citations=[citation])])
    async with talking(route, service, **FOLD_ALL_BUT_THE_LAST_TURN) as talk:
        await talk.say(user([document("Tides"), text(LONG)]))
        await talk.say(user([document("Trains"), text("When does the tide turn?")]))
        assert "cited_text" in str(await talk.session.get_items())
        await talk.host.idle()
        await talk.say("Thanks.")
    assert "Trains" in str(sent(service)) and "cited_text" not in str(sent(service))


@through(*on("anthropic", OURS))
@pytest.mark.parametrize("by_anthropic", [False, True])
async def test_a_system_message_is_placed_legally_after_a_summary(route, service, by_anthropic):
    async def converse(talk):
        await talk.say(LONG)
        await talk.say("And the town?", system("Answer in French."))
        await talk.say("And the hills?")
        await talk.session.compact()
        for question in ("And the river?", "And the bridge?"):
            await talk.say(question)
            assert system("Answer in French.") in sent(service)

    if by_anthropic:
        compactor = AnthropicCompactor(service.anthropic_client(), model="m")
        async with Coordinator(":memory:", compactor=compactor) as host:
            await converse(Talk(route, service, host))
    else:
        async with talking(route, service, summarises=True) as talk:
            await converse(talk)
    assert LONG not in texts(sent(service)) and service.rejections == []


@through("respond/anthropic")
async def test_a_system_message_whose_turn_got_no_reply_is_placed_legally(route, service):
    async with talking(route, service) as talk:
        await talk.seed([user("Hello."), system("Answer in French.")])
        await talk.say("Hello?")
    assert system("Answer in French.") in sent(service) and service.rejections == []


def marked_words(value):
    if isinstance(value, dict) and value.get("cache_control") and "text" in value:
        return [value["text"]]
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [words for each in inner for words in marked_words(each)]


def old_turns(count):
    return [said for n in range(count) for said in (user([marked(f"q{n}")]), assistant(f"a{n}"))]


MARKER = {"cache_control": {"type": "ephemeral"}}
USE = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [*map(marked, "abcd")]}
TOOL = {"name": "read", "input_schema": {"type": "object"}, **MARKER}
MARKED = {
    "in one message": ([user([*map(marked, "abcde")]), assistant("ok")], {}, [*"cde"]),
    "on system and tools": (
        old_turns(3),
        {"system": [marked("x"), marked("y")], "tools": [TOOL]},
        [],
    ),
    "at the top level": (old_turns(3), {"system": [marked("x")], **MARKER}, ["q2"]),
    "in a result": ([user("q"), assistant([USE]), user([RESULT]), assistant("ok")], {}, [*"bcd"]),
    "only on turns": (old_turns(5), {}, ["q2", "q3", "q4"]),
}


@through("respond/anthropic")
@pytest.mark.parametrize("where", MARKED)
async def test_the_newest_cache_markers_that_fit_are_sent(route, service, where):
    history, options, kept = MARKED[where]
    async with talking(route, service) as talk:
        await talk.seed(history)
        await talk.session.respond(
            talk.client, [user([marked("new")])], model="m", max_tokens=99, **options
        )
    assert marked_words(sent(service)) == [*kept, "new"] and service.rejections == []


@through("respond/anthropic")
async def test_an_old_short_marker_does_not_precede_a_long_one(route, service):
    async with talking(route, service) as talk:
        await talk.seed(old_turns(1))
        await talk.say(user([marked("new", "1h")]))
    assert marked_words(sent(service))[-1] == "new" and service.rejections == []


@through(*on("chat", (*OURS, "langchain")), *on("anthropic", ("turn", "langchain_streamed")))
async def test_a_marker_on_every_turn_does_not_add_up(route, service):
    service.claude_gateway = True
    async with talking(route, service) as talk:
        await talk.seed(old_turns(4))
        await talk.say(user([marked("new")]))
    assert marked_words(sent(service))[-1] == "new"
    assert len(service.rejections) <= talk.refusals_allowed


@through(
    "respond/chat",
    "turn/responses",
    "run/responses",
    "run_streamed/chat",
    "langchain/chat",
    "pydantic_ai_streamed/chat",
)
@pytest.mark.parametrize("summarises", [True, False])
async def test_stale_retrieved_context_gives_way(route, service, summarises):
    def retrieved(n):
        return f"Context {n}: " + "fact " * 400

    service.context_tokens, service.compact_context_tokens = 2_000, 50_000
    async with talking(route, service, summarises=summarises, context_tokens=2_000) as talk:
        await talk.seed([system("You are the harbour's guide."), user("Hello."), assistant("Hi.")])
        for n in range(5):
            await talk.say(system(retrieved(n)), f"q{n}")
            await talk.host.idle()
    said = "\n".join(texts(sent(service)))
    assert "You are the harbour's guide." in said and retrieved(4) in said
    assert service.rejections == []


@through(*on("chat"), *on("responses", ("respond", "run")))
async def test_arguments_that_were_cut_off_are_sent_as_valid_json(route, service):
    service.llama_cpp = True
    service.script([function_call("read", '{"city')], [message("Sorry.")])
    async with talking(route, service) as talk:
        await talk.say("Read about the city.")
        await talk.say("Try again.")
    [call] = parts(sent(service), "call")
    assert isinstance(json.loads(call.get("function", call)["arguments"]), dict)
    assert len(service.rejections) <= talk.refusals_allowed


@through(*on("anthropic", OURS))
async def test_call_ids_are_made_to_fit_anthropics_pattern(route, service):
    ids = ("functions.read:0", "functions:read.0")
    service.script([function_call("read", {"page": n}, id) for n, id in enumerate(ids)], *reads())
    async with talking(route, service) as talk:
        await talk.say("Read.")
    assert {"page 0.", "page 1."} <= set(texts(sent(service))) and service.rejections == []


@through("respond/anthropic")
async def test_an_error_result_is_never_sent_empty(route, service):
    failed = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True, "content": ""}
    async with talking(route, service) as talk:
        await talk.seed([user("Read."), assistant([USE]), user([failed]), assistant("It failed.")])
        await talk.say("Why?")
    assert "is_error" in str(sent(service)) and service.rejections == []
