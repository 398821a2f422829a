"""A stream that we read ourselves ends as it would have if the client had read it."""

import functools
import gzip
import itertools
import json

import anthropic
import httpx2
import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from coordinator.testing import message, texts
from tests.support import user

pytestmark = pytest.mark.anyio

ANSWER = "Tides turn at six, \u2028 or so. data: \U0001f30a"
FAULT = {"type": "overloaded_error", "message": "Overloaded"}
SERVED = {"content-type": "text/event-stream", "request-id": "r1", "x-request-id": "r1"}


@pytest.fixture(params=["responses", "chat", "anthropic"])
def api(request):
    return request.param


def resource_of(client, api):
    if api == "chat":
        return client.chat.completions
    return client.messages if api == "anthropic" else client.responses


def options_for(api):
    return {"model": "m"} | ({} if api == "responses" else {"max_tokens": 99})


@pytest.fixture
async def blocks(service, api):
    """The bytes of each event of one reply."""
    service.script([message(ANSWER)])
    client = service.anthropic_client() if api == "anthropic" else service.client()
    asked = {"input" if api == "responses" else "messages": [user("q")]} | options_for(api)
    stream = await resource_of(client, api).create(stream=True, **asked)
    return [block + b"\n\n" for block in (await stream.response.aread()).split(b"\n\n")[:-1]]


class Served(httpx2.AsyncByteStream):
    def __init__(self, reads):
        self.reads, self.closed, self.drained = iter(reads), False, False

    async def __aiter__(self):
        for read in self.reads:
            if isinstance(read, Exception):
                raise read
            yield read
        self.drained = True

    async def aclose(self):
        self.closed = True


def clients(api, answer):
    """One whose streams we read, and one that a wrapper makes read its own."""
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer), trust_env=False)
    make = anthropic.AsyncAnthropic if api == "anthropic" else openai.AsyncOpenAI
    direct, wrapped = (
        make(api_key="-", base_url="http://x.invalid", http_client=http) for _ in "ab"
    )
    resource = resource_of(wrapped, api)
    resource.create = functools.partial(resource.create)
    return direct, wrapped


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def variants(events):
    whole = b"".join(events)
    yield from (pieces(whole.replace(b"\n", end), 7) for end in (b"\n", b"\r\n", b"\r"))
    yield [b"\xef\xbb\xbf" + whole]
    yield [whole.replace(b"data: {", b"data:{")]
    yield [whole.replace(b'data: {"', b'data: {\ndata: "')]
    yield [whole[:-2]]
    for at in (0, len(events) - 4):
        before, after = b"".join(events[:at]), b"".join(events[at:])
        for odd in (
            b": keep-alive\n\n",
            b'event: ping\ndata: {"type": "ping"}\n\n',
            b'data: {"type": "novel", "score": NaN}\n\n',
            b"data: {not JSON\n\n",
            b'data: {"type": "\xff"}\n\n',
            b"data: [DONE]\n\n",
            b"data: %b\n\n" % json.dumps({"error": FAULT}).encode(),
            b"event: error\ndata: %b\n\n" % json.dumps({"type": "error", "error": FAULT}).encode(),
        ):
            yield [before + odd + after]
        for failure in (httpx2.ReadTimeout("slow"), httpx2.RemoteProtocolError("cut")):
            yield [before + after[:9], failure]
        yield [before]


async def outcome(session, client, api):
    seen = []
    try:
        async with session.stream(client, "q", api=api, **options_for(api)) as stream:
            async for event in stream:
                seen.append((type(event), event.model_dump_json(warnings=False)))
    except Exception as error:
        details = (getattr(error, name, None) for name in ("body", "request_id", "status_code"))
        seen.append((type(error), str(error), type(error.__cause__), *details))
    return seen, await session.transcript()


async def test_odd_and_broken_streams_end_alike(open_host, api, blocks):
    bodies, names = [], map(str, itertools.count())

    def answer(request):
        if request.method == "GET":
            return httpx2.Response(404)
        bodies.append(Served(reads))
        return httpx2.Response(200, headers=SERVED, stream=bodies[-1])

    direct, wrapped = clients(api, answer)
    async with open_host(":memory:") as host:
        for reads in variants(blocks):
            ours = await outcome(host.session(next(names)), direct, api)
            assert ours == await outcome(host.session(next(names)), wrapped, api), reads
    assert all(body.closed for body in bodies)


async def test_a_whole_reply_leaves_its_connection_fit_for_the_next(open_host, api, blocks):
    """A connection is closed unless its body was read to the end, which is after `[DONE]`."""
    bodies = []

    def answer(request):
        if request.method == "GET":
            return httpx2.Response(404)
        bodies.append(Served(blocks))
        return httpx2.Response(200, headers=SERVED, stream=bodies[-1])

    async with open_host(":memory:") as host:
        for client in clients(api, answer):
            await outcome(host.session("s"), client, api)
    ours, its_own = bodies
    assert ours.drained == its_own.drained


async def test_a_compressed_stream_is_read_to_its_end(open_host, api, blocks):
    body = Served(pieces(gzip.compress(b"id: 1\n".join([b"", *blocks])), 50))
    headers = SERVED | {"content-encoding": "gzip"}

    def answer(request):
        if request.method == "GET":
            return httpx2.Response(404)
        return httpx2.Response(200, headers=headers, stream=body)

    async with open_host(":memory:") as host:
        _, stored = await outcome(host.session("s"), clients(api, answer)[0], api)
    assert texts(stored) == ["q", ANSWER]


async def test_for_text_the_client_builds_no_event(open_host, service, api, monkeypatch):
    service.script([message(ANSWER)])
    client = service.anthropic_client() if api == "anthropic" else service.client()
    for package in ("openai", "anthropic"):
        monkeypatch.setattr(f"{package}._streaming.ServerSentEvent.json", None)
        monkeypatch.setattr(f"{package}._base_client.openapi_dumps", None)
    async with (
        open_host(":memory:") as host,
        host.session("s").stream(client, "q", api=api, **options_for(api)) as stream,
    ):
        assert "".join([text async for text in stream.text_stream]) == ANSWER


async def test_anthropics_own_tracing_sees_the_request_and_the_reply(open_host, service):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    tracing = {"tracer_provider": provider, "traces": {"content_mode": "content"}}
    client = service.anthropic_client(open_telemetry=tracing)
    async with open_host(":memory:") as host:
        await host.session("s").add_items([user("When does the tide turn?")])
        await outcome(host.session("s"), client, "anthropic")
    [span] = [span for span in spans.get_finished_spans() if "messages" in span.name]
    assert "tide" in span.attributes["gen_ai.input.messages"]
    assert span.attributes["gen_ai.usage.output_tokens"]


async def test_an_option_that_is_not_plain_json_is_left_to_the_client(open_host, service):
    tool = {"name": "tides", "input_schema": {"type": "object"}}
    async with open_host(":memory:") as host:
        await host.session("s").respond(
            service.anthropic_client(),
            "q",
            **options_for("anthropic"),
            tools=iter([tool | {"description": anthropic.omit}]),
        )
    [request] = service.requests("create")
    assert (request["tools"], request["messages"]) == ([tool], [user("q")])
