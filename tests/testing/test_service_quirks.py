"""The simulated service's rules for stored histories, its options, and its look-up routes."""

import anthropic
import openai
import pytest

from coordinator.testing import Rejection, check_chat, check_messages, check_window
from tests.support import assistant, call, gather, output, user

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

SYSTEM = {"role": "system", "content": "rules"}
EFFORT = {"role": "system", "content": [], "output_config": {"effort": "low"}}
THINKING = {"type": "thinking", "thinking": "t", "signature": "x"}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "d"}}
FOUND = {"type": "search_result", "source": "s", "title": "t", "content": []}
Q, A = user("q"), assistant("a")


def text(words="t", **fields):
    return {"type": "text", "text": words, **fields}


def marked(ttl="5m"):
    return text(cache_control={"type": "ephemeral", "ttl": ttl})


def used(call_id="a", **result):
    use = {"type": "tool_use", "id": call_id, "name": "f", "input": {}}
    return [Q, assistant([use]), user([{"type": "tool_result", "tool_use_id": call_id, **result}])]


def called(call_id="a", arguments="{}", content="seen"):
    made = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}
    answer = {"role": "tool", "tool_call_id": call_id, "content": content}
    return [Q, {"role": "assistant", "tool_calls": [made]}, answer]


def citing(source, **index):
    return [user([source]), assistant([text(citations=[index])]), Q]


async def test_each_rule_refuses_one_history_and_takes_its_neighbour():
    for check, broken, valid, words in [
        (check_messages, [user(" \n")], [user(" q")], "non-whitespace"),
        (check_messages, used(content=[text("")]), used(content=""), "non-whitespace"),
        (check_messages, used("f:0"), used("f-0"), "should match"),
        (check_messages, used(is_error=True), used(is_error=True, content="no"), "is_error"),
        (
            check_messages,
            [Q, assistant([THINKING]), Q],
            [Q, assistant([THINKING, text()]), Q],
            "final",
        ),
        (check_messages, [Q, A, SYSTEM], [Q, SYSTEM, SYSTEM, A], "must follow"),
        (check_messages, [Q, SYSTEM, Q], [Q, A, EFFORT, Q, SYSTEM], "must precede"),
        (
            check_messages,
            citing(DOCUMENT, document_index=1),
            citing(DOCUMENT, document_index=0),
            "Invalid",
        ),
        (
            check_messages,
            citing(DOCUMENT, search_result_index=0),
            citing(FOUND, search_result_index=0),
            "Invalid",
        ),
        (check_messages, used(content=[marked()] * 5), used(content=[marked()] * 4), "Found 5"),
        (check_messages, [user([marked(), marked("1h")])], [user([marked("1h"), marked()])], "ttl"),
        (check_chat, called(content=[PICTURE]), [user([PICTURE])], "only allowed"),
        (
            check_window,
            [call("x" * 65), output("x" * 65)],
            [call("x" * 64), output("x" * 64)],
            "64",
        ),
    ]:
        check(valid)
        with pytest.raises(Rejection, match=words):
            check(broken)


@pytest.mark.parametrize(
    ("options", "messages", "status"),
    [
        ({"max_images": 1}, [user([PICTURE] * 2)], 400),
        ({"max_images": 0, "llama_cpp": True}, [user([PICTURE])], 500),
        ({"max_call_id_length": 40}, called("x" * 41), 400),
        ({"llama_cpp": True}, called(arguments='{"city'), 500),
        ({"llama_cpp": True, "alternating_roles": True}, [*called(), Q], 500),
        ({"claude_gateway": True}, [user([marked()] * 4), A | {"cache_control": {"a": 1}}, Q], 400),
        ({"token_scale": 3, "context_tokens": 50}, [user("word " * 20)], 400),
        (
            {
                "refuse": lambda body: (
                    Rejection(422, "c", "no") if len(body["messages"]) == 1 else None
                )
            },
            [Q],
            422,
        ),
    ],
)
async def test_an_option_is_off_until_it_is_set(service, client, options, messages, status):
    await client.chat.completions.create(model="m", messages=messages)
    vars(service).update(options)
    with pytest.raises(openai.APIStatusError) as refusal:
        await client.chat.completions.create(model="m", messages=messages)
    assert refusal.value.status_code == status
    await client.chat.completions.create(model="m", messages=called())


async def test_a_gateways_thinking_is_bound_to_all_before_it(service, client):
    service.reasoning = service.claude_gateway = True
    reply = await client.chat.completions.create(model="m", messages=[SYSTEM, Q])
    thought = reply.choices[0].message.to_dict()
    await client.chat.completions.create(model="m", messages=[SYSTEM, Q, thought, Q])
    for before in ([Q], [SYSTEM, user("another")]):
        with pytest.raises(openai.BadRequestError, match="different conversation"):
            await client.chat.completions.create(model="m", messages=[*before, thought, Q])


@pytest.mark.parametrize("after_output", [False, True])
async def test_an_error_can_come_inside_a_stream(service, client, after_output):
    service.refuse = lambda _: Rejection(200, "c", "on fire", after_output=after_output)
    for create, request in [
        (client.responses.create, {"input": "q"}),
        (client.chat.completions.create, {"messages": [Q]}),
        (service.anthropic_client().messages.create, {"messages": [Q], "max_tokens": 9}),
    ]:
        stream, seen = await create(model="m", stream=True, **request), []
        with pytest.raises((openai.APIError, anthropic.APIError), match="on fire"):
            async for event in stream:
                seen.append(event)
        assert ("To b" in str(seen)) == after_output


@pytest.mark.parametrize(("words", "ended"), [(30, False), (50, True)])
async def test_requests_that_overfill_a_shared_context_end_each_other(
    service, client, words, ended
):
    def ask():
        return client.chat.completions.create(model="m", messages=[user("word " * words)])

    async def ask_meanwhile():
        await gate.arrived()
        try:
            return await ask()
        finally:
            gate.release()

    service.context_tokens, service.shared_context, gate = 100, True, service.hold("create")
    results = await gather(ask(), ask_meanwhile())
    assert [isinstance(result, openai.InternalServerError) for result in results] == [ended] * 2
    await ask()


async def test_look_ups_are_answered_as_each_server_does_and_not_counted(service, client):
    service.context_tokens = 4_096
    with pytest.raises(openai.NotFoundError):
        await client.models.list()
    service.reports_limit = "anthropic"
    assert (await service.anthropic_client().models.retrieve("m")).max_input_tokens == 4_096
    service.reports_limit = "vllm"
    assert {card.id: card.max_model_len async for card in client.models.list()}["m"] == 4_096
    service.reports_limit = "llama.cpp"
    props = await client.get(str(client.base_url.join("/props")), cast_to=object)
    assert props["default_generation_settings"]["n_ctx"] == 4_096
    assert (len(service.requests("models")), service.calls, service.rejections) == (4, {}, [])
