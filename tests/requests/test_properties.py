"""What holds of every request, over drawn and recorded conversations of each API."""

import json
import os
import random
from contextlib import contextmanager
from itertools import pairwise

import anthropic
import openai
import pytest

from coordinator import Coordinator, Policy, Summary
from tests.support import assistant, user
from tests.support.conversations import APIS, RECORDED, recorded, words, writer
from tests.support.stub import Stub
from tests.support.validity import FIELD, blocks, problems, unmarked

pytestmark = pytest.mark.anyio

SEEDS = range(int(os.environ.get("COORDINATOR_SEEDS", 5)))
"""Few, to be quick. After a change to how requests are made, run with 50 or more."""
SMALL = 5_000
"""A context that most drawn conversations outgrow, and that any turn's own input fits."""

each_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Listing:
    """A compactor whose summary repeats every drawn word, so that whatever leaks into it shows."""

    def __init__(self):
        self.given = []

    async def compact(self, items):
        self.given.append(items)
        return Summary([user(f"So far: {' '.join(sorted(words(items)))}"), assistant("Noted.")])


async def never(context):
    return False


def open_host(compactor=None, context_tokens=None, db=":memory:", **policy):
    """It compacts only when it is asked to or must, so that no race decides what is sent."""
    policy = Policy(context_tokens=context_tokens, should_compact=never, **policy)
    return Coordinator(db, compactor=compactor, policy=policy)


@contextmanager
def naming(case):
    try:
        yield
    except Exception as error:
        error.add_note(f"in conversation {case}")
        raise


def drawn(api, seeds=SEEDS):
    """A stub for each seed. They share a client, which is slow to make."""
    stub = Stub(api, None)
    for seed in seeds:
        stub.writer, stub.requests = writer(api, seed), []
        yield str(seed), stub


class Story:
    """Random things that a program does to a session. `check` sees each request as it is made."""

    def __init__(self, session, stub, compacts, check=lambda story: None):
        self.session, self.stub, self.write, self.check = session, stub, stub.writer, check
        self.input, self.erased = [], set()
        self.steps = [self.add, self.respond, self.use_tools, self.send_own, self.erase]
        self.steps += [self.compact] * compacts

    async def play(self):
        await self.session.add_items(self.write.history(3))
        await self.respond()
        for step in self.write.random.choices(self.steps, k=7):
            await step()
        await self.respond()

    async def add(self):
        await self.session.add_items(self.write.turn(rounds=2))

    async def respond(self):
        self.input = self.write.input()
        await self.stub.respond(self.session, self.input)
        self.check(self)

    async def use_tools(self):
        async def ask(turn):
            await turn.respond(self.stub.client, **self.stub.options)

        await self._loop(ask)

    async def send_own(self):
        async def ask(turn):
            sent = turn.input
            await turn.record(self.stub.send(sent), sent=sent)

        await self._loop(ask)

    async def _loop(self, ask):
        self.input = self.write.input()
        async with self.session.turn(self.input) as turn:
            for _ in range(self.write.random.randint(0, 2)):
                ids = self.stub.call_ids = self.write.call_ids()
                await ask(turn)
                self.check(self)
                if self.write.has("unanswered calls", 0.15):
                    return
                await turn.add_items(self.write.results(ids))
            await ask(turn)
            self.check(self)

    async def erase(self):
        chosen = self.write.random.choice(await self.session.originals())
        gone = await self.session.erase(chosen.id)
        assert chosen.id in [original.id for original in gone]
        twins = words(await self.session.transcript())
        self.erased |= words([original.item for original in gone]) - twins

    async def compact(self):
        await self.session.compact()


def parts(items):
    """What the items say, however their content is spelled or split among messages."""
    return [
        (item.get("role"), part["text"] if "text" in part else unmarked(part))
        for item in items
        for part in blocks(item)
    ]


def assert_holds_input(items, input):
    held = parts(items)
    assert [part for part in held if part in parts(input)] == parts(input)


def assert_extends(earlier, later):
    """Item for item and byte for byte, except that a cache marker may come or go.

    Compaction, shortening, a deletion and an output that arrives turns after its call may change
    more. So may thinking that is added from outside after something of ours: it cannot be
    sent, and takes all earlier thinking with it. The callers do none of those in between.
    """

    def without_marker(encoded):
        item = unmarked(json.loads(encoded))
        return item | {"content": blocks(item)}

    assert len(later) > len(earlier)
    for old, new in zip(earlier, later, strict=False):
        if b'"cache_control"' in old + new:
            assert without_marker(new) == without_marker(old)
        else:
            assert new == old


@each_api
@pytest.mark.parametrize("context_tokens", [None, SMALL])
@pytest.mark.parametrize("compacts", [False, True])
async def test_a_request_is_valid_and_holds_its_input_and_nothing_erased(
    api, context_tokens, compacts
):
    compactor, reached = Listing(), set()

    def check(story):
        items = story.stub.items
        assert problems(api, story.stub.body) == []
        assert_holds_input(items, story.input)
        assert not words(items) & story.erased
        reached.update(["an erasure"] * bool(story.erased))
        reached.update(["a summary"] * (b"So far:" in story.stub.requests[-1]))

    first = len(SEEDS) * (2 * compacts + bool(context_tokens))
    async with open_host(compactor if compacts else None, context_tokens) as host:
        for name, stub in drawn(api, [first + seed for seed in SEEDS]):
            with naming(name):
                await Story(host.session(name), stub, compacts, check).play()
                for items in compactor.given:
                    assert problems(api, {FIELD[api]: [*items, user("Summarise.")]}) == []
                compactor.given.clear()
                reached.update(["shortening"] * bool((await host.session(name).status()).shortened))
    assert "an erasure" in reached
    assert ("a summary" in reached) == compacts
    assert compacts or ("shortening" in reached) == bool(context_tokens)


@each_api
@pytest.mark.parametrize("context_tokens", [None, SMALL])
async def test_a_followed_history_gives_valid_windows_without_what_was_taken_out(
    api, context_tokens
):
    async with open_host(Listing(), context_tokens) as host:
        for name, stub in drawn(api):
            session, write, removed = host.session(name), stub.writer, []
            history = write.history(2)
            for _ in range(4):
                input = write.input()
                with naming(name):
                    window = await session.follow([*history, *input])
                    assert problems(api, {FIELD[api]: window}) == []
                    assert_holds_input(window, input)
                    assert not words(window) & words(removed) - words(history)
                history += [*input, *write.reply(), *write.turn(rounds=1)]
                if write.random.random() < 0.5:
                    await session.compact()
                if write.random.random() < 0.4:
                    # Nobody could mend an item whose reasoning its owner had thrown away.
                    free = [at for at, item in enumerate(history) if "id" not in item]
                    removed.append(history.pop(write.random.choice(free)))


def hiding(items, secrets):
    return [item for item in items if not words(item) & secrets]


def redacting(items, secrets):
    text = json.dumps(items)
    for secret in secrets:
        text = text.replace(secret, "[redacted]")
    return json.loads(text)


@each_api
@pytest.mark.parametrize("conceal", [hiding, redacting])
async def test_what_a_filter_kept_from_the_model_reaches_no_compactor(api, conceal):
    compactor = Listing()
    async with open_host(compactor) as host:
        for name, stub in drawn(api):
            session, write, secrets = host.session(name), stub.writer, set()
            compactor.given.clear()
            for number in range(3):
                added = write.turn(rounds=2) if number else write.history(2)
                secrets |= set(write.random.sample(sorted(words(added)), 2))
                await session.add_items(added)
                async with session.turn(write.question()) as turn:
                    sent = conceal(turn.input, secrets)
                    await turn.record(stub.send(sent), sent=sent)
                await session.compact()
            with naming(name):
                assert words(compactor.given)
                assert not words(compactor.given) & secrets
                await stub.respond(session, write.question())
                assert problems(api, stub.body) == []


STORED_TWICE = {"type": "message", "id": "msg_1", **assistant("w1x")}
THOUGHT = {"type": "thinking", "thinking": "w1x", "signature": "opaque"}


@pytest.mark.parametrize(
    ("api", "said", "conceal"),
    [
        ("responses", [STORED_TWICE, STORED_TWICE], hiding),
        ("responses", [STORED_TWICE, STORED_TWICE], redacting),
        ("anthropic", [assistant([THOUGHT, {"type": "text", "text": "a"}])], redacting),
    ],
    ids=["a hidden twin", "a redacted twin", "redacted thinking"],
)
async def test_rare_things_that_a_filter_kept_back_reach_no_compactor(api, said, conceal):
    compactor, stub = Listing(), Stub(api, writer(api, 0, ()))
    async with open_host(compactor) as host:
        session = host.session("s")
        await session.add_items([user("q"), *said])
        async with session.turn("And now?") as turn:
            sent = conceal(turn.input, {"w1x"})
            await turn.record(stub.send(sent), sent=sent)
        await session.compact()
    assert "w0x" in words(compactor.given)
    assert "w1x" not in words(compactor.given)


async def test_a_late_result_goes_ahead_of_text_that_came_with_an_earlier_one():
    stub = Stub("anthropic", writer("anthropic", 0, ()))
    first, second = ({"type": "tool_result", "tool_use_id": id, "content": "ok"} for id in "ab")
    results = [user([first, {"type": "text", "text": "Hurry."}]), user([second])]
    async with open_host() as host:
        await host.session("s").add_items([user("q"), *stub.writer.reply("ab"), *results])
        await stub.respond(host.session("s"), "And now?")
    assert problems("anthropic", stub.body) == []


@each_api
async def test_appending_leaves_the_earlier_bytes_alone(api):
    async with open_host(Listing()) as host:
        for name, stub in drawn(api):
            requests = []
            story = Story(host.session(name), stub, compacts=True)
            with naming(name):
                steps = [story.respond, story.use_tools, story.respond, story.use_tools]
                if int(name) % 2:  # from a window that has a summary, or has lost items
                    await story.play()
                else:
                    await story.session.add_items(stub.writer.history(3))
                if api != "anthropic":
                    steps.insert(2, story.add)
                story.check = lambda story, seen=requests: seen.append(story.stub.encoded_items)
                for step in steps:
                    await step()
                for earlier, later in pairwise(requests):
                    assert_extends(earlier, later)


async def refused_request(stub, session):
    """The bytes of a turn that fails, and so changes nothing."""
    stub.refuses = True
    with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
        await stub.respond(session, "And now?")
    stub.refuses = False
    return stub.requests[-1]


@each_api
@pytest.mark.parametrize("context_tokens", [None, SMALL])
async def test_the_same_inputs_give_the_same_bytes(api, context_tokens, sqlite_path):
    compactor = None if context_tokens else Listing()
    seeds, runs, last = SEEDS[::3], [], {}
    for db in (":memory:", sqlite_path):
        async with open_host(compactor, context_tokens, db) as host:
            runs.append({})
            for name, stub in drawn(api, seeds):
                await Story(host.session(name), stub, compacts=bool(compactor)).play()
                last[name] = await refused_request(stub, host.session(name))
                assert await refused_request(stub, host.session(name)) == last[name], name
                runs[-1][name] = stub.requests
    assert runs[0] == runs[1]
    async with open_host(compactor, context_tokens, sqlite_path) as host:
        for name, stub in drawn(api, seeds):
            assert await refused_request(stub, host.session(name)) == last[name], name


@pytest.mark.parametrize(("file", "api"), RECORDED.items())
async def test_recorded_conversations(recordings, file, api):
    stub, pick = Stub(api, writer(api, 0, {"reasoning"})), random.Random(0).choice

    async def ask(session):
        input = stub.writer.question()
        await stub.respond(session, input)
        assert problems(api, stub.body) == []
        assert_holds_input(stub.items, input)

    async with open_host(Listing()) as host, open_host(None, 4 * SMALL) as small:
        for name, items in recorded(recordings / file).items():
            with naming(name):
                session = host.session(name)
                await session.add_items(items)
                await ask(session)
                earlier = stub.encoded_items
                await stub.respond(session, "Go on.")
                assert_extends(earlier, stub.encoded_items)
                if len(stub.requests[-1]) > 16 * SMALL:
                    await small.session(name).add_items(items)
                    await ask(small.session(name))
                await session.erase(pick(await session.originals()).id)
                if pick([True, False]):
                    await session.compact()
                await ask(session)
