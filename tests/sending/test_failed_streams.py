"""A stream that is refused for length is tried again only if the caller has seen none of it."""

import json

import httpx2
import openai
import pytest
from agents import Agent, OpenAIResponsesModel

from coordinator.agents import AgentSession
from coordinator.testing import function_call, message
from tests.support import chat, user
from tests.support.canned import canned

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

TOO_LONG = {
    "type": "error",
    "error": {
        "type": "invalid_request_error",
        "code": "context_length_exceeded",
        "message": "Your input exceeds the context window of this model.",
    },
}


async def events_of(service, output):
    service.script(output)
    stream = await service.client().responses.create(model="m", input="go", stream=True)
    return [event.to_dict() async for event in stream]


def failing_once(events, after):
    """An agent whose first stream fails after an event of that type, and its requests."""
    sent, cut = [], [event["type"] for event in events].index(after) + 1

    def answer(body):
        sent.append(body)
        told = [*events[:cut], TOO_LONG] if len(sent) == 1 else events
        text = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in told)
        return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})

    return Agent(name="main", model=OpenAIResponsesModel("m", canned(answer))), sent


async def watch(host, agent, seen):
    await host.session("s").add_items(chat(10, padding=2_000))
    async for event in AgentSession("s", host).run_streamed(agent, "go").stream_events():
        if event.type == "raw_response_event":
            seen.append(event.data.type)


async def test_a_refusal_before_any_output_is_repaired_unseen(open_host, service):
    events, seen = await events_of(service, [message("The whole answer.")]), []
    agent, sent = failing_once(events, after="response.in_progress")
    async with open_host() as host:
        await watch(host, agent, seen)
    assert (seen, len(sent)) == ([event["type"] for event in events], 2)


@pytest.mark.parametrize(
    ("output", "after"),
    [
        (message("The whole answer."), "response.output_item.added"),
        (message("The whole answer."), "response.output_text.delta"),
        (function_call("send", {"to": "Marta"}), "response.function_call_arguments.delta"),
    ],
)
async def test_a_stream_that_has_begun_is_not_repeated(open_host, service, output, after):
    events, seen = await events_of(service, [output]), []
    agent, sent = failing_once(events, after)
    async with open_host() as host:
        with pytest.raises(openai.APIError, match="context window"):
            await watch(host, agent, seen)
        assert (await host.session("s").transcript())[20:] in ([], [user("go")])
    assert (seen.count("response.created"), seen.count(after), len(sent)) == (1, 1, 1)
