"""A session moves to another API or account, and back."""

import json
from itertools import permutations

import pytest

from coordinator import (
    AnthropicCompactor,
    Compacted,
    Coordinator,
    OpenAICompactor,
    Policy,
    SummaryCompactor,
    UnreadableSummary,
    has_compaction,
)
from coordinator.testing import SimulatedService, folded_texts, function_call, message, reasoning
from tests.support import user
from tests.support.contents import contents
from tests.support.conversations import APIS, RECORDED, recorded, writer
from tests.support.stub import Stub
from tests.support.validity import FIELD, problems

pytestmark = pytest.mark.anyio

PAIRS = list(permutations(APIS, 2))
each_pair = pytest.mark.parametrize(("first", "second"), PAIRS)
before_and_after = pytest.mark.parametrize("compacts", [False, True], ids=["whole", "compacted"])

SECRET = "hunter2"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
OPTIONS = {
    "responses": {
        "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
        "store": False,
        "include": ["reasoning.encrypted_content"],
    },
    "chat": {
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    },
    "anthropic": {"tools": [{"name": "weather", "input_schema": SCHEMA}], "max_tokens": 100},
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Provider:
    """One API of a simulated service of its own, which reads nothing that another one sealed."""

    def __init__(self, api, account):
        self.api, self.options = api, {"model": "m", **OPTIONS[api]}
        self.service = SimulatedService(ord(account), account=account, reasoning=True)
        connect = self.service.anthropic_client if api == "anthropic" else self.service.client
        self.client = connect(api_key=account)

    def compactor(self):
        if self.api == "responses":
            return OpenAICompactor(self.client, "m", mode="input")
        return (SummaryCompactor if self.api == "chat" else AnthropicCompactor)(self.client, "m")

    async def ask(self, session, input):
        await session.respond(self.client, input, api=self.api, **self.options)

    async def talk(self, session, city):
        """A turn with reasoning and a call, and then a plain one. Returns all that was said."""
        said = [f"{kind}-{city}" for kind in ("ask", "argument", "result", "answer", "more", "end")]
        ask, argument, result, answer, more, end = said
        id = f"call_{len(self.service.requests('create'))}"  # the other provider may use it too
        self.service.script(
            [reasoning(), function_call("weather", {"city": argument}, id)],
            [reasoning(), message(answer)],
            [reasoning(), message(end)],
        )
        output = {
            "responses": {"type": "function_call_output", "call_id": id, "output": result},
            "chat": {"role": "tool", "tool_call_id": id, "content": result},
            "anthropic": user([{"type": "tool_result", "tool_use_id": id, "content": result}]),
        }
        async with session.turn(ask) as turn:
            await turn.respond(self.client, api=self.api, **self.options)
            await turn.add_items([output[self.api]])
            await turn.respond(self.client, api=self.api, **self.options)
        await self.ask(session, more)
        return said

    async def ask_through(self, session, input, conceal):
        """A request of the caller's own, with a filter."""
        async with session.turn(input, api=self.api) as turn:
            sent = conceal(turn.input)
            if self.api == "anthropic":
                create = self.client.beta.messages.create
                reply = await create(messages=sent, betas=["compact-2026-09-04"], **self.options)
            elif self.api == "chat":
                reply = await self.client.chat.completions.create(messages=sent, **self.options)
            else:
                reply = await self.client.responses.create(input=sent, **self.options)
            await turn.record(reply, sent=sent)

    @property
    def sent(self):
        return self.service.requests("create")[-1][FIELD[self.api]]

    @property
    def known(self):
        """All that its latest request showed, or held in a summary."""
        return json.dumps([self.sent, folded_texts(self.sent)])

    def ever_given(self, endpoints=("create", "compact", "chat")):
        bodies = [body for endpoint in endpoints for body in self.service.requests(endpoint)]
        windows = [body.get("input") or body["messages"] for body in bodies]
        return json.dumps([bodies, *map(folded_texts, windows)])

    def assert_knows(self, said):
        assert [text for text in said if text not in self.known] == []

    def assert_never_refused(self):
        assert self.service.rejections == []
        for body in self.service.requests("create"):
            assert problems(self.api, body) == []


def open_host(provider, db=":memory:", **policy):
    return Coordinator(db, compactor=provider.compactor(), policy=Policy(**policy))


async def compact(session):
    assert isinstance(await session.compact(), Compacted)


def hiding(items):
    return [item for item in items if SECRET not in json.dumps(item)]


def redacting(items):
    return json.loads(json.dumps(items).replace(SECRET, "[redacted]"))


@each_pair
@before_and_after
async def test_there_and_back(first, second, compacts):
    old, new = Provider(first, "a"), Provider(second, "b")
    async with open_host(old) as host:
        session = host.session("s")
        said = await old.talk(session, "Oslo")
        if compacts:
            await compact(session)
        said += await old.talk(session, "Perth")
        stored = await session.transcript()

        await new.ask(session, "Hello")
        new.assert_knows(said)
        call = ("weather", {"city": "argument-Perth"}, ["result-Perth"])
        assert call in contents(new.sent).calls
        said += await new.talk(session, "Lima")

        await old.ask(session, "Hello again")
        old.assert_knows(said)
        assert ("weather", {"city": "argument-Lima"}, ["result-Lima"]) in contents(old.sent).calls
        said += await old.talk(session, "Cairo")

        await compact(session)  # over the items of both
        for provider in (old, new):
            await provider.ask(session, "Once more")
            provider.assert_knows(said)
            provider.assert_never_refused()
        assert await session.transcript(limit=len(stored)) == stored


@each_pair
@before_and_after
async def test_a_switch_on_another_host(first, second, compacts, sqlite_path):
    old, new = Provider(first, "a"), Provider(second, "b")
    async with open_host(old, sqlite_path) as host:
        said = await old.talk(host.session("s"), "Oslo")
        if compacts:
            await compact(host.session("s"))
    async with open_host(new, sqlite_path) as host:
        session = host.session("s")
        await new.ask(session, "Hello")
        new.assert_knows(said)
        said += await new.talk(session, "Lima")
        await compact(session)
        await new.ask(session, "Once more")
        new.assert_knows(said)
        assert len(new.sent) < len(await session.transcript())
    new.assert_never_refused()


@each_pair
@before_and_after
async def test_what_was_erased_stays_erased(first, second, compacts):
    old, new = Provider(first, "a"), Provider(second, "b")
    async with open_host(old) as host:
        session = host.session("s")
        await old.ask(session, f"My password is {SECRET}")
        said = await old.talk(session, "Oslo")
        if compacts:
            await compact(session)
        await new.ask(session, "Hello")  # whatever was kept for this request must go too
        assert SECRET in new.known
        await session.erase((await session.originals())[0].id)
        for provider in (new, old):
            await provider.ask(session, "And now?")
            provider.assert_knows(said)
            assert SECRET not in provider.known
            provider.assert_never_refused()


@each_pair
async def test_what_the_input_filter_kept_from_a_summary_does_not_come_back(first, second):
    old, new = Provider(first, "a"), Provider(second, "b")
    async with open_host(old, input_filter=redacting) as host:
        session = host.session("s")
        said = await old.talk(session, SECRET)
        await compact(session)
        await new.ask(session, "Hello")
    new.assert_knows(redacting(said))
    assert SECRET not in new.ever_given()


@each_pair
async def test_folded_items_come_back_in_the_form_that_was_shown(first, second):
    old, new = Provider(first, "a"), Provider(second, "b")
    async with open_host(old) as host:
        session = host.session("s")
        await old.ask_through(session, f"My password is {SECRET}", redacting)
        await compact(session)
        await new.ask(session, "Hello")
    new.assert_knows(["My password is [redacted]"])
    assert SECRET not in new.ever_given()


@pytest.mark.parametrize("second", APIS)
async def test_a_withheld_item_does_not_come_back_from_behind_an_unreadable_summary(second):
    old, new = Provider("responses", "a"), Provider(second, "b")
    async with open_host(old) as host:
        session = host.session("s")
        said = await old.talk(session, "Oslo")
        await old.ask_through(session, [user(SECRET), user("Hello")], hiding)
        await compact(session)
        await new.ask(session, "And now?")
    new.assert_knows(said)
    assert SECRET not in new.known


@each_pair
@before_and_after
@pytest.mark.parametrize("conceal", [hiding, redacting])
async def test_a_filter_goes_on_working_after_a_switch(first, second, compacts, conceal):
    old, new = Provider(first, "a"), Provider(second, "b")
    async with open_host(old) as host:
        session = host.session("s")
        said = await old.talk(session, "Oslo")
        await session.add_items([user(f"My password is {SECRET}")])
        await old.ask_through(session, "Hello", conceal)
        if compacts:
            await compact(session)
        await new.ask_through(session, "And now?", conceal)
        new.assert_knows(said)
        assert isinstance(await session.rebuild(), Compacted)
    assert SECRET not in old.ever_given() + new.ever_given()
    new.assert_never_refused()


@each_pair
@pytest.mark.parametrize("conceal", [hiding, redacting])
async def test_a_filter_marks_the_original_of_a_translated_item(first, second, conceal):
    old, new = Provider(first, "a"), Provider(second, "b")
    async with open_host(old) as host:
        session = host.session("s")
        old.service.script([reasoning(), message(f"Your password is {SECRET}")])
        await old.ask(session, "Remind me")
        said = await old.talk(session, "Oslo")
        await new.ask_through(session, "Hello", conceal)
        assert isinstance(await session.rebuild(), Compacted)
    folded = old.ever_given(["compact", "chat"])
    assert [text for text in said if text not in folded] == []
    assert SECRET not in folded


@pytest.mark.parametrize("api", ["responses", "anthropic"])
@before_and_after
async def test_another_account_of_the_same_api(api, compacts):
    old, new = Provider(api, "a"), Provider(api, "b")
    async with open_host(old) as host:
        session = host.session("s")
        said = await old.talk(session, "Oslo")
        if compacts:
            await compact(session)
        for provider, city in ((new, "Lima"), (old, "Cairo")):
            await provider.ask(session, "Hello")
            provider.assert_knows(said)
            refusals = len(provider.service.rejections)
            said += await provider.talk(session, city)
            assert len(provider.service.rejections) == refusals <= 4


@pytest.mark.parametrize("second", APIS)
async def test_an_unreadable_summary_without_its_originals_raises(second):
    old, new = Provider("responses", "a"), Provider(second, "b")
    async with open_host(old) as host:
        session = host.session("s")
        said = await old.talk(session, "Oslo")
        await compact(session)
        assert await session.drop_originals()
        window = await session.get_items()
        with pytest.raises(UnreadableSummary):
            await new.ask(session, "Hello")
        assert await session.get_items() == window
        await old.ask(session, "Hello")
    old.assert_knows(said)


async def test_a_turn_of_ones_own_keeps_the_originals_after_its_first_reply():
    old, new = Provider("responses", "a"), Provider("chat", "b")
    async with open_host(old) as host:
        session = host.session("s")
        said = await old.talk(session, "Oslo")
        await compact(session)
        async with session.turn("Hello", api="chat") as turn:
            reply = await new.client.chat.completions.create(messages=turn.input, **new.options)
            await turn.record(reply, sent=turn.input)
            assert all(text in str(turn.input) for text in said)


def quoted(text):
    """A document's text, or a hosted tool's, is carried as JSON data."""
    return json.dumps(text, ensure_ascii=False)


async def assert_carries_over(session, items, stub):
    await session.add_items(items)
    await stub.respond(session, "And now?")
    body = stub.body
    assert problems(stub.api, body) == []

    opening = {"role": "system", "content": body.get("system") or body.get("instructions")}
    before, after = contents(items), contents([opening, *body[FIELD[stub.api]]])
    texts = "\n".join(after.texts)
    assert [text for text in before.texts if text not in texts and quoted(text) not in texts] == []

    calls = list(after.calls)
    for name, arguments, result in before.calls:
        matches = (
            call
            for call in calls
            if call[0].endswith(name)  # a namespace may have to go into the name
            and arguments in (None, call[1])
            and all(t in (said := "\n".join(call[2])) or quoted(t) in said for t in result)
        )
        match = next(matches, None)
        assert match, f"a call to {name} or its result is lost"
        calls.remove(match)

    # Chat Completions has no part for a file by its address.
    media = [
        (kind, source)
        for kind, source in before.media
        if not (stub.api == "chat" and kind == "file" and source.startswith("http"))
    ]
    assert [medium for medium in media if medium not in after.media] == []


async def assert_all_carry_over(conversations, api):
    stub = Stub(api, writer(api, 0, ()))
    async with Coordinator(":memory:") as host:
        for name, items in conversations.items():
            try:
                await assert_carries_over(host.session(name), items, stub)
            except Exception as error:
                # An imported summary has no originals here.
                if not (isinstance(error, UnreadableSummary) and has_compaction(items)):
                    error.add_note(f"in conversation {name}")
                    raise


@each_pair
async def test_drawn_conversations_carry_over(first, second):
    drawn = {str(seed): writer(first, seed).history(5) for seed in range(20)}
    await assert_all_carry_over(drawn, second)


@pytest.mark.parametrize(
    ("file", "second"),
    [(file, second) for file, api in RECORDED.items() for first, second in PAIRS if first == api],
)
async def test_recorded_conversations_carry_over(recordings, file, second):
    await assert_all_carry_over(recorded(recordings / file), second)
