"""`session.stream` and `turn.stream`, on each API."""

import asyncio
import json

import anyio
import httpx2
import pytest

from coordinator import ErrorInReply, InvalidInput, SessionCleared, TurnError
from coordinator.blocking import BlockingCoordinator
from coordinator.testing import Rejection, function_call, message, reasoning, texts
from tests.support import chat, user
from tests.support.frameworks import sent
from tests.support.ways import parts

pytestmark = pytest.mark.anyio

APIS = ("responses", "chat", "anthropic")
ANSWER = "The tide turns at six, and again at half past midnight."


@pytest.fixture(params=APIS)
def api(request):
    return request.param


def connect(service, api):
    client = service.anthropic_client() if api == "anthropic" else service.client()
    return client, {"model": "m", "api": api, "max_tokens": 500} if api != "responses" else {
        "model": "m"
    }


async def read_all(stream):
    return "".join([text async for text in stream.text_stream])


async def test_a_streamed_reply_is_stored_as_a_plain_one_would_be(open_host, service, api):
    client, options = connect(service, api)
    reply = [reasoning(), message(ANSWER), function_call("read", {"page": 1}, "c1")]
    service.script(reply, reply)
    async with open_host(":memory:") as host:
        plain = await host.session("plain").respond(client, "When?", **options)
        async with host.session("s").stream(client, "When?", **options) as stream:
            assert await read_all(stream) == ANSWER
            stored = await host.session("s").transcript()
        expected = await host.session("plain").transcript()
        assert (await host.session("s").status()).tokens == (
            await host.session("plain").status()
        ).tokens
    assert [sorted(item) for item in stored] == [sorted(item) for item in expected]
    assert texts(stored) == texts(expected) and len(parts(stored, "call")) == 1
    assert (type(stream.response), stream.response.usage) == (type(plain), plain.usage)


async def test_iterating_gives_the_clients_own_events(open_host, service, api):
    client, options = connect(service, api)
    async with (
        open_host(":memory:") as host,
        host.session("s").stream(client, "q", **options) as stream,
    ):
        with pytest.raises(TurnError, match="not there yet"):
            _ = stream.response
        events = [event async for event in stream]
    package = "anthropic" if api == "anthropic" else "openai"
    assert len(events) > 2 and all(type(e).__module__.startswith(package) for e in events)


async def test_a_reply_stopped_at_any_event_keeps_what_was_given(open_host, service, api):
    def text_in(event):
        if api == "chat":
            return "".join(choice.delta.content or "" for choice in event.choices)
        if event.type == "response.output_text.delta":
            return event.delta
        return getattr(getattr(event, "delta", None), "text", "")

    client, options = connect(service, api)
    others = [connect(service, other) for other in APIS]
    async with open_host(":memory:") as host:
        for count in range(1, 100):
            service.script([reasoning(), message(ANSWER), function_call("read", {"page": 1})])
            session, given = host.session(str(count)), []
            async with session.stream(client, "When?", **options) as stream:
                async for event in stream:
                    given.append(text_in(event))
                    if len(given) == count:
                        break
            stored = await session.transcript()
            said = [text for text in texts(stored) if text in ANSWER]
            assert (stored[0], "".join(said)) == (user("When?"), "".join(given))
            for call in parts(stored, "call"):
                arguments = call.get("function", call).get("arguments") or json.dumps(call["input"])
                assert json.loads(arguments) == {"page": 1}
            next_client, next_options = others[count % 3]
            await session.respond(next_client, "Go on.", **next_options)
            if len(given) < count:
                break
    assert 5 < count < 99 and service.rejections == []


class Upstream(httpx2.AsyncByteStream):
    """Two deltas of a chat completion, and then `ending`."""

    closed = False

    def __init__(self, ending):
        self.ending = ending

    async def __aiter__(self):
        for text in ("The tide ", "turns"):
            chunk = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": text}}]}
            yield f"data: {json.dumps(chunk)}\n\n".encode()
        await self.ending()

    async def aclose(self):
        self.closed = True

    def client(self, service):
        reply = httpx2.Response(200, stream=self, headers={"content-type": "text/event-stream"})
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: reply))
        return service.client().with_options(http_client=http)


async def test_cancelling_keeps_the_text_and_closes_the_response(open_host, service):
    upstream = Upstream(anyio.sleep_forever)
    async with open_host(":memory:") as host:
        session = host.session("s")
        with anyio.CancelScope() as scope:
            async with session.stream(
                upstream.client(service), "q", model="m", api="chat"
            ) as stream:
                async for text in stream.text_stream:
                    if text == "turns":
                        scope.cancel()
        assert scope.cancelled_caught and upstream.closed
        assert texts(await session.transcript()) == ["q", "The tide turns"]
        assert stream.response.choices[0].message.content == "The tide turns"


async def test_cancelling_at_the_very_end_keeps_the_reply(open_host, service, api):
    client, options = connect(service, api)
    service.script([message(ANSWER)], [message(ANSWER)])
    async with open_host(":memory:") as host:
        async with host.session("count").stream(client, "q", **options) as stream:
            left = len([event async for event in stream])
        with anyio.CancelScope() as scope:
            async with host.session("s").stream(client, "q", **options) as stream:
                async for _ in stream:
                    if not (left := left - 1):
                        scope.cancel()
        assert texts(await host.session("s").transcript()) == ["q", ANSWER]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_the_task_keeps_the_text(open_host, service):
    async def read():
        async with session.stream(upstream.client(service), "q", model="m", api="chat") as stream:
            await read_all(stream)

    async def cancel_and_hang():
        reader.cancel()
        await anyio.sleep_forever()

    upstream = Upstream(cancel_and_hang)
    async with open_host(":memory:") as host:
        session = host.session("s")
        await asyncio.wait([reader := asyncio.create_task(read())])
        assert reader.cancelled() and upstream.closed
        assert texts(await session.transcript()) == ["q", "The tide turns"]


async def test_a_consumer_that_goes_away_keeps_only_what_it_was_given(open_host, service):
    async def relay(session):
        async with session.stream(upstream.client(service), "q", model="m", api="chat") as stream:
            async for text in stream.text_stream:
                yield text

    upstream = Upstream(anyio.sleep_forever)
    async with open_host(":memory:") as host:
        relayed = relay(host.session("s"))
        await anext(relayed)
        await relayed.aclose()
        assert upstream.closed and texts(await host.session("s").transcript()) == ["q", "The tide "]


async def hang_up():
    raise httpx2.ReadError("the peer went away")


@pytest.mark.parametrize("ending", [hang_up, anyio.lowlevel.checkpoint])
async def test_a_stream_that_breaks_off_raises_and_is_kept(open_host, service, ending):
    async with open_host(":memory:") as host:
        session, client = host.session("s"), Upstream(ending).client(service)
        with pytest.raises(Exception, match=r"broke off|Connection error|went away"):
            async with session.stream(client, "q", model="m", api="chat") as stream:
                await read_all(stream)
        assert texts(await session.transcript()) == ["q", "The tide turns"]


@pytest.mark.parametrize("in_reply", [False, True])
async def test_an_overflow_is_repaired_before_anything_is_shown(open_host, service, api, in_reply):
    client, options = connect(service, api)
    service.context_tokens, service.overflow_in_reply = 4_000, in_reply
    service.script([message(ANSWER)])
    async with open_host(":memory:") as host:
        await host.session("s").add_items(chat(10, padding=2_000))
        async with host.session("s").stream(client, "When?", **options) as stream:
            events = [event async for event in stream]
        assert texts(await host.session("s").transcript())[-2:] == ["When?", ANSWER]
    openings = [
        e for e in events if getattr(e, "type", "") in ("response.created", "message_start")
    ]
    assert service.rejections and len(openings) == (api != "chat")


@pytest.mark.parametrize("after_output", [False, True])
async def test_a_failure_is_kept_only_if_it_came_after_output(
    open_host, service, api, after_output
):
    client, options = connect(service, api)
    service.refuse = lambda _: Rejection(400, "e7", "On fire.", after_output=after_output)
    shown = []
    async with open_host(":memory:") as host:
        with pytest.raises(Exception, match="On fire"):
            async with host.session("s").stream(client, "q", **options) as stream:
                async for text in stream.text_stream:
                    shown.append(text)
        stored = texts(await host.session("s").transcript())
    assert stored == (["q", "".join(shown)] if after_output else []) and bool(shown) == after_output
    assert len(service.rejections) == 1


async def test_a_tool_loop_streams_each_of_its_replies(open_host, service):
    client, options = connect(service, "responses")
    service.script([function_call("read", {"page": 1}, "c1")], [message(ANSWER)])
    async with open_host(":memory:") as host, host.session("s").turn("When?") as turn:
        async with turn.stream(client, **options) as stream:
            assert await read_all(stream) == ""
        [call] = stream.response.output
        await turn.add_items(
            [{"type": "function_call_output", "call_id": call.call_id, "output": "six"}]
        )
        async with turn.stream(client, **options) as stream:
            assert await read_all(stream) == ANSWER
    assert "six" in texts(sent(service)) and service.rejections == []


async def test_a_clear_during_the_reply_wins(open_host, service):
    client, options = connect(service, "responses")
    async with open_host(":memory:") as host:
        session = host.session("s")
        await session.add_items(chat(1))
        with pytest.raises(SessionCleared):
            async with session.stream(client, "q", **options) as stream:
                async for _ in stream.text_stream:
                    await session.clear_session()
        assert await session.transcript() == []
        await session.respond(client, "The next turn is not held up.", **options)


async def test_misuse_is_named(open_host, service):
    client, options = connect(service, "responses")
    async with open_host(":memory:") as host:
        with pytest.raises(InvalidInput, match="previous_response_id"):
            host.session("s").stream(client, "q", previous_response_id="r", **options)
        stream = host.session("s").stream(client, "q", **options)
        with pytest.raises(TurnError, match="async with"):
            await read_all(stream)
        async with stream:
            with pytest.raises(TurnError, match="only once"):
                await stream.__aenter__()
    assert issubclass(ErrorInReply, TurnError) and service.calls["create"] == 0


def test_the_blocking_host_streams(service, api):
    client, options = connect(service, api)
    service.script([message(ANSWER)], [message(ANSWER)])
    with BlockingCoordinator(":memory:") as host:
        session = host.session("s")
        with session.stream(client, "When?", **options) as stream:
            assert "".join(stream.text_stream) == ANSWER
        assert stream.response.usage is not None
        with session.turn("Again?") as turn, turn.stream(client, **options) as stream:
            first = next(stream.text_stream)
        assert texts(session.transcript()) == ["When?", ANSWER, "Again?", first]


async def test_what_is_erased_before_the_first_read_is_not_sent(open_host, service):
    client, options = connect(service, "responses")
    async with open_host(":memory:") as host:
        session = host.session("s")
        await session.add_items([user("SECRET"), *chat(1)])
        async with session.stream(client, "q", **options) as stream:
            await session.erase(1)
            await read_all(stream)
        assert texts(sent(service)) == ["q0", "a0", "q"]
        with pytest.raises(SessionCleared):
            async with session.stream(client, "q", **options) as stream:
                await session.delete()
                await read_all(stream)
    assert service.calls["create"] == 1


async def test_an_output_cannot_overtake_its_streamed_call(open_host, service):
    client, options = connect(service, "responses")
    service.script([function_call("read", {"page": 1}, "c1")])
    output = {"type": "function_call_output", "call_id": "c1", "output": "six"}
    async with open_host(":memory:") as host, host.session("s").turn("When?") as turn:
        async with turn.stream(client, **options) as stream:
            async for event in stream:
                if event.type == "response.output_item.done":
                    with pytest.raises(TurnError, match="to its end"):
                        await turn.add_items([output])
                elif event.type == "response.completed":
                    await turn.add_items([output])
        await turn.respond(client, **options)
    assert sent(service)[-1] == output and service.rejections == []
