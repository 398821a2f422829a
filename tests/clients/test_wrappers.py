"""Whatever stands between us and the wire sees the whole exchange, and has the last word on it."""

import copy
import dataclasses
import functools
import json
import logging

import agents
import anthropic
import httpx2
import openai
import pytest
import wrapt
from agents import Agent, Model, OpenAIResponsesModel, RunHooks, function_tool
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from coordinator import AnthropicCompactor, OpenAICompactor, SummaryCompactor
from coordinator.testing import function_call, message, texts
from tests.support import chat, gather, user
from tests.support.sdk import MANAGED, NEEDS_0_30, runner, ways

pytestmark = pytest.mark.anyio

SECRET = "SENTINEL"
HISTORY = [user(f"mine is {SECRET}"), *chat(2)]
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def redact(value):
    return json.loads(json.dumps(value).replace(SECRET, "[redacted]"))


class Passing(Model):
    """A user's own model, around one of the SDK's."""

    def __init__(self, inner):
        self.inner = inner

    def change(self, input):
        return input

    async def get_response(self, system_instructions, input, *args, **options):
        return await self.inner.get_response(
            system_instructions, self.change(input), *args, **options
        )

    def stream_response(self, system_instructions, input, *args, **options):
        return self.inner.stream_response(system_instructions, self.change(input), *args, **options)


class Redacting(Passing):
    def change(self, input):
        input[:] = redact(input)
        return input


@on_asyncio
@ways(*MANAGED)
async def test_a_wrapper_around_a_model_that_another_run_is_using(open_host, service, client, run):
    shared, gate = OpenAIResponsesModel("m", client), service.hold("create")

    async def wrapped_run(host):
        await gate.arrived()
        try:
            await run(host, Agent(name="a", model=Redacting(shared)), "go")
        finally:
            gate.release()

    async with open_host() as host:
        await host.session("s").add_items(HISTORY)
        other = run(host, Agent(name="b", model=shared), "hello", session_id="other")
        assert (await gather(other, wrapped_run(host)))[1] is None
    assert texts(service.requests("create")[-1]["input"])[0] == "mine is [redacted]"


@dataclasses.dataclass(frozen=True)
class Frozen(Passing):
    inner: Model


class Registered(Passing):
    def __init_subclass__(cls, *, provider):
        cls.provider = provider


@on_asyncio
@ways(*MANAGED)
@pytest.mark.parametrize(
    "wrap", [pytest.param(Frozen, marks=NEEDS_0_30), Registered, lambda model: model]
)
async def test_any_model_is_fitted_and_none_is_changed(open_host, service, client, run, wrap):
    model, states = wrap(OpenAIResponsesModel("m", client)), []

    class Watching(RunHooks):
        async def on_llm_end(self, context, agent, response):
            states.append((agent.model, type(model), dict(vars(model))))

    before = (model, type(model), dict(vars(model)))
    service.context_tokens, service.compact_context_tokens = 3_000, 100_000
    async with open_host() as host:
        await host.session("s").add_items(chat(10, padding=2_000))
        result = await run(host, Agent(name="a", model=model), "go", hooks=Watching())
    assert result.final_output and len(service.rejections) == 1
    assert states == [before]


@on_asyncio
@ways(*MANAGED)
@pytest.mark.parametrize("where", ["object", "class"])
async def test_a_patched_model_has_the_last_word(
    open_host, service, client, monkeypatch, run, where
):
    model, fetch = OpenAIResponsesModel("m", client), OpenAIResponsesModel._fetch_response

    @functools.wraps(fetch)
    def redacting(self, instructions, input, *args, **options):
        input[:] = redact(input)
        return fetch(self, instructions, input, *args, **options)

    if where == "class":
        monkeypatch.setattr(OpenAIResponsesModel, "_fetch_response", redacting)
    else:
        model._fetch_response = functools.partial(redacting, model)
    async with open_host() as host:
        await host.session("s").add_items(HISTORY)
        await run(host, Agent(name="a", model=model), "go")
    assert texts(service.requests("create")[-1]["input"])[0] == "mine is [redacted]"


@dataclasses.dataclass
class Way:
    """How a call is made, and the client's method that it goes through."""

    name: str
    resource: object
    method: str
    field: str
    endpoint: str


@pytest.fixture(
    params=[
        *("responses", "chat", "anthropic", *MANAGED),
        *(
            "OpenAICompactor",
            "AnthropicCompactor",
            "SummaryCompactor",
            "SummaryCompactor on Claude",
        ),
    ]
)
def way(request, client, claude):
    return {
        "chat": Way("chat", client.chat.completions, "create", "messages", "create"),
        "anthropic": Way("anthropic", claude.messages, "create", "messages", "create"),
        "OpenAICompactor": Way("compact", client.responses, "compact", "input", "compact"),
        "AnthropicCompactor": Way("compact", claude.beta.messages, "create", "messages", "compact"),
        "SummaryCompactor": Way("summary", client.chat.completions, "create", "messages", "chat"),
        "SummaryCompactor on Claude": Way("summary", claude.messages, "create", "messages", "chat"),
    }.get(request.param, Way(request.param, client.responses, "create", "input", "create"))


@pytest.fixture
def claude(service):
    return service.anthropic_client()


@pytest.fixture
def go(open_host, way):
    """Makes the call. The compactor is made first, as tracing is often turned on after it."""
    client = way.resource._client
    on_claude = isinstance(client, anthropic.AsyncAnthropic)
    own = AnthropicCompactor if on_claude else OpenAICompactor
    compactor = (SummaryCompactor if way.name == "summary" else own)(client, "m")

    async def go(session_id="s"):
        async with open_host(compactor=compactor) as host:
            session = host.session(session_id)
            await session.add_items(HISTORY)
            if way.name in ("compact", "summary"):
                assert (await session.compact()).covers == len(HISTORY)
            elif way.name in MANAGED:
                agent = Agent(name="a", model=OpenAIResponsesModel("m", client))
                await runner(way.name)(host, agent, "go", session_id=session_id)
            else:
                options = {"max_tokens": 99} if on_claude else {}
                await session.respond(client, "go", model="m", api=way.name, **options)

    return go


def on_the_object(way, wrapper, patch):
    method = getattr(way.resource, way.method)
    setattr(way.resource, way.method, functools.wraps(method)(lambda **k: wrapper(method, k)))


def on_the_class(way, wrapper, patch):
    method = getattr(type(way.resource), way.method)
    around = functools.wraps(method)(lambda self, **k: wrapper(method.__get__(self), k))
    patch.setattr(type(way.resource), way.method, around)


def as_a_descriptor(way, wrapper, patch):
    method = getattr(type(way.resource), way.method)
    around = functools.partialmethod(lambda self, **k: wrapper(method.__get__(self), k))
    patch.setattr(type(way.resource), way.method, around)


def with_wrapt(way, wrapper, patch):
    method = vars(type(way.resource))[way.method]
    around = wrapt.FunctionWrapper(method, lambda wrapped, _, a, k: wrapper(wrapped, k))
    patch.setattr(type(way.resource), way.method, around)


@on_asyncio
@pytest.mark.parametrize("install", [on_the_object, on_the_class, as_a_descriptor, with_wrapt])
async def test_what_a_wrapper_of_the_client_makes_is_sent(service, monkeypatch, way, go, install):
    replies = []

    async def wrapper(method, arguments):
        changed = {way.field: redact(copy.deepcopy(list(arguments[way.field])))}
        replies.append(await method(**arguments | changed))
        return replies[-1]

    await go("unwrapped")
    install(way, wrapper, monkeypatch)
    if "with_streaming_response" in vars(way.resource):  # it holds the method as it was
        del way.resource.with_streaming_response
    await go()
    plain, wrapped = service.requests(way.endpoint)
    assert SECRET in str(plain) and wrapped == redact(plain)
    assert way.name == "run_streamed" or replies[0].usage  # the client's own typed reply


@on_asyncio
@pytest.mark.parametrize("way", ["run_streamed"], indirect=True)
async def test_a_wrapper_of_only_the_streaming_method_is_not_passed_by(service, way, go):
    streaming = way.resource.with_streaming_response
    create = streaming.create
    streaming.create = lambda **k: create(**k | {"input": redact(k["input"])})
    await go()
    assert texts(service.requests("create")[0]["input"])[0] == "mine is [redacted]"


@on_asyncio
@pytest.mark.parametrize(
    "way", ["responses", "chat", *MANAGED, "OpenAICompactor", "SummaryCompactor"], indirect=True
)
async def test_openinference_sees_the_request_and_the_reply(service, way, go):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    tracing = OpenAIInstrumentor()
    tracing.instrument(tracer_provider=provider, skip_dep_check=True)
    try:
        await go()
    finally:
        tracing.uninstrument()
    [span], [body] = spans.get_finished_spans(), service.requests(way.endpoint)
    assert json.loads(span.attributes["input.value"]) == body
    assert json.loads(span.attributes["output.value"])["usage"]


async def test_anthropics_middleware_sees_the_messages(open_host, service):
    seen = []

    async def watch(request, call_next):
        seen.append(request.json["messages"])
        return await call_next(request)

    async with open_host() as host:
        claude = service.anthropic_client(middleware=[watch])
        await host.session("s").respond(claude, "go", model="m", max_tokens=9)
    assert seen == [[user("go")]]


@on_asyncio
@pytest.mark.parametrize("way", MANAGED, indirect=True)
async def test_the_sdks_debug_log_has_the_input(way, go, caplog, monkeypatch):
    for flag in ("DONT_LOG_MODEL_DATA", "DONT_LOG_TOOL_DATA"):
        monkeypatch.setattr(agents._debug, flag, False)
    with caplog.at_level(logging.DEBUG, "openai.agents"):
        await go()
    assert any(text.startswith("Calling LLM") and SECRET in text for text in caplog.messages)


@on_asyncio
@pytest.mark.parametrize("way", ["responses", "chat", *MANAGED, "OpenAICompactor"], indirect=True)
async def test_with_nothing_between_the_client_encodes_nothing(way, go, monkeypatch):
    encoded = []
    monkeypatch.setattr("openai._base_client.openapi_dumps", encoded.append)
    await go()
    assert encoded == []


@on_asyncio
@ways(*MANAGED)
async def test_a_run_inside_a_run_has_its_own_session(open_host, service, client, run):
    agent = Agent(name="a", model=OpenAIResponsesModel("m", client))

    @function_tool
    async def ask() -> str:
        return (await run(host, agent, "go", session_id="inner")).final_output

    service.script([function_call("ask")], [message("inner")], [message("outer")])
    async with open_host() as host:
        await run(host, agent.clone(tools=[ask]), "go")
        said = [texts(await host.session(name).transcript()) for name in ("s", "inner")]
    assert (said[0][-2:], said[1]) == (["inner", "outer"], ["go", "inner"])


async def test_a_wrapped_compactor_keeps_a_recorded_reply_as_it_came(recordings):
    """It gets the client's typed reply, which takes a retained user message for the assistant's."""
    bodies = [
        body
        for path in sorted((recordings / "compact").glob("*.json"))
        for body in objects_in(json.loads(path.read_text()))
        if body.get("object") == "response.compaction"
    ]
    assert len(bodies) >= 4
    for body in bodies:
        transport = httpx2.MockTransport(lambda _, body=body: httpx2.Response(200, json=body))
        http = httpx2.AsyncClient(transport=transport, trust_env=False)
        client = openai.AsyncOpenAI(api_key="-", base_url="http://127.0.0.1", http_client=http)
        client.responses.compact = functools.partial(client.responses.compact)
        assert (await OpenAICompactor(client, "m").compact(HISTORY)).items == body["output"]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from objects_in(member)
