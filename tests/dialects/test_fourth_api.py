"""A new API is one `Dialect`. This file holds all of a toy one, and it gets every feature."""

import pytest

from coordinator import Coordinator, Policy, SummaryCompactor
from coordinator.dialects import rules, writing
from coordinator.dialects.parts import Content, Text, ToolCall, ToolResult, words_of
from coordinator.dialects.protocol import DIALECTS, Dialect, ModelReply
from coordinator.items.entry import Kind
from coordinator.testing import texts
from coordinator.usage import Usage
from tests.support.frameworks import sent

pytestmark = pytest.mark.anyio

BIT = 8


def read(item):
    if "who" not in item:
        return None
    parts = []
    for bit in item["bits"]:
        said = Text(bit["say"], block=bit, slot=(bit, "say"))
        if "ticket" not in bit:
            parts.append(said)
            continue
        where = {"block": bit, "slot": (bit, "ticket"), "parts": [Text(said.text, slot=said.slot)]}
        link = f"ticket:{bit['ticket']}"
        is_call = "run" in bit
        parts.append(
            ToolCall(link, bit["run"], said.text, **where) if is_call else ToolResult(link, **where)
        )
    kind = Kind.USER if item["who"] == "person" else Kind.ASSISTANT
    return Content(item, kind, parts, BIT, item["who"])


def write(role, parts):
    def bit(part):
        if isinstance(part, ToolCall):
            return {
                "ticket": writing.portable_id(part.id),
                "run": part.name,
                "say": part.arguments_text,
            }
        if isinstance(part, ToolResult):
            return {"ticket": writing.portable_id(part.id), "say": words_of(part.parts)}
        return {"say": words_of([part])}

    return [{"who": "bot" if role == "assistant" else "person", "bits": list(map(bit, parts))}]


TOY = Dialect(
    name="toy",
    bit=BIT,
    read_item=read,
    text_block=lambda role, text: {"say": text},
    write=write,
    turn_rules=(rules.results_follow_calls,),
    serves=lambda client: isinstance(client, ToyClient),
    resource=lambda client, options, window: (client, options),
    window_field="talk",
    is_reply=lambda reply: "answer" in reply,
    read_reply=lambda reply: ModelReply([reply["answer"]]),
    read_usage=lambda reply: Usage(),
)


class ToyClient:
    def __init__(self):
        self.talk, self.script = [], []

    async def create(self, model, talk):
        assert all(item.keys() == {"who", "bits"} for item in talk)
        self.talk = talk
        return {"answer": {"who": "bot", "bits": self.script.pop(0) if self.script else [OK]}}

    @property
    def said(self):
        return "\n".join(bit["say"] for item in self.talk for bit in item["bits"])


OK = {"say": "Fine."}


def person(*bits):
    return {"who": "person", "bits": list(bits)}


@pytest.fixture
def toy():
    DIALECTS.append(TOY)
    yield ToyClient()
    DIALECTS.remove(TOY)


async def ask(session, toy, text):
    return await session.respond(toy, [person({"say": text})], model="m", api="toy")


async def use_a_tool(session, toy, result):
    toy.script.append([{"ticket": "t1", "run": "fetch", "say": '{"path": "notes.txt"}'}])
    async with session.turn([person({"say": "Fetch my notes."})]) as turn:
        await turn.respond(toy, model="m", api="toy")
        await turn.add_items([person({"ticket": "t1", "say": result})])
        await turn.respond(toy, model="m", api="toy")


async def test_it_is_compacted_and_recalled(toy, client, service):
    async with Coordinator(
        ":memory:", compactor=SummaryCompactor(client, "s", prompt="Summarise.")
    ) as host:
        session = host.session("s")
        await use_a_tool(session, toy, "The locker code is 4471." + " So it is." * 200)
        await session.compact()
        await ask(session, toy, "And now?")
        assert "code is 4471" in str(service.requests("chat")) and "simulated-summary" in toy.said
        assert "notes.txt" in toy.said and len(toy.talk) == 5
        assert "code is 4471" in await session.recall("search_history", {"query": "locker"})


async def test_it_is_fitted(toy):
    async with Coordinator(":memory:", policy=Policy(context_tokens=1_000)) as host:
        await use_a_tool(host.session("s"), toy, "word " * 5_000)
        assert "characters omitted" in toy.said and len(toy.said) < 3_600
        for number in range(12):
            await ask(host.session("s"), toy, f"Question {number}. " + "word " * 100)
        assert "left out" in toy.said and "Question 11." in toy.said and len(toy.said) < 3_600


async def test_it_shares_a_session_with_another_api(toy, client, service):
    async with Coordinator(":memory:") as host:
        await use_a_tool(host.session("s"), toy, "Buy milk.")
        await host.session("s").respond(client, "Over here.", model="m")
        assert {"Buy milk.", "Fine."} <= set(texts(sent(service)))
        await ask(host.session("s"), toy, "And back.")
        assert "Over here." in toy.said and not service.rejections
