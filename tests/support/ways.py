"""One conversation, held through any of the ways in that see the request."""

import inspect
import json
from contextlib import asynccontextmanager

import agents
import attrs
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessageChunk
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langsmith import tracing_context
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from coordinator import Coordinator, Policy, SummaryCompactor, recall_definitions
from coordinator.agents import AgentSession, recall_tools
from coordinator.langchain import CompactionMiddleware
from coordinator.pydantic_ai import BackgroundCompaction
from coordinator.runtime import Runtime
from coordinator.testing import function_call, message, reasoning
from tests.support import user

OURS = ("respond", "turn")
RUNS = ("run", "run_streamed")
FRAMEWORKS = ("langchain", "langchain_streamed", "pydantic_ai", "pydantic_ai_streamed")

EACH_WAY = [
    *("respond/chat", "turn/anthropic", "run/responses", "run_streamed/chat"),
    *("langchain/responses", "langchain_streamed/anthropic"),
    *("pydantic_ai/anthropic", "pydantic_ai_streamed/responses"),
]
"""Every way in once, over all three APIs."""
EACH_ADAPTER = ["respond/responses", "run/chat", "langchain/anthropic", "pydantic_ai/chat"]

_PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg"
)
_SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}
_READ = {
    "responses": {"type": "function", "name": "read", "parameters": _SCHEMA},
    "chat": {"type": "function", "function": {"name": "read", "parameters": _SCHEMA}},
    "anthropic": {"name": "read", "input_schema": _SCHEMA},
}
_KINDS = {
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    **dict.fromkeys(("input_image", "image_url", "image"), "picture"),
    **dict.fromkeys(("function_call", "function", "tool_use"), "call"),
}


@attrs.frozen
class Pictures:
    """A user's message with so many pictures."""

    text: str
    count: int = 1


def on(api, ways=(*OURS, *RUNS, *FRAMEWORKS)):
    """Those of the ways that speak the API. The Agents SDK has no model of Anthropic's."""
    return [f"{way}/{api}" for way in ways if api != "anthropic" or way not in RUNS]


def through(*routes):
    """Run a test for each `way/api`, on asyncio, which the frameworks need."""
    each_route = pytest.mark.parametrize("route", routes)
    return lambda test: pytest.mark.parametrize("anyio_backend", ["asyncio"])(each_route(test))


def reads(*pages):
    """A script of one round for each page, and then the answer."""
    return [*([reasoning(), function_call("read", {"page": n})] for n in pages), [message("Done.")]]


def history_of(body):
    return body.get("messages") or body["input"]


def parts(value, kind):
    """Each reasoning, picture or call in a request's history, in any API's shape."""
    if isinstance(value, list):
        return [part for each in value for part in parts(each, kind)]
    if not isinstance(value, dict):
        return []
    if _KINDS.get(value.get("type")) == kind or f"{kind}_content" in value:
        return [value]
    return parts(list(value.values()), kind)


class Talk:
    """Its model has one tool, `read`. A test may change any attribute between turns."""

    def __init__(self, route, service, host, session_id="s"):
        self.way, self.api = route.split("/")
        self.host, self.session_id = host, session_id
        self.client = service.anthropic_client() if self.api == "anthropic" else service.client()
        self.model, self.system, self.profile = "m", "Be brief.", {}
        self.max_tokens = 100 if self.api == "anthropic" else None
        self.recall = False
        """Whether the model has the recall tools too."""
        self.page = lambda number: f"page {number}."
        self.pages_read, self.shown, self.history, self.events = [], [], [], []

    @property
    def session(self):
        return self.host.session(self.session_id)

    @property
    def refusals_allowed(self):
        """For a rule that is known. A framework writes the request itself, so may need levels."""
        return 4 if self.way in FRAMEWORKS else 0

    async def seed(self, messages):
        """Add plain messages to the history, with no model call."""
        if self.way.startswith("langchain"):
            self.history += messages
        elif self.way.startswith("pydantic_ai"):
            self.history += map(_pydantic_message, messages)
        else:
            await self.session.add_items(messages)

    async def say(self, *said):
        """One whole turn, of texts, `Pictures` or messages. Returns the answer's text."""
        turn = getattr(self, f"_{self.way.removesuffix('_streamed')}")
        return await turn([self._message(each) for each in said], self.way.endswith("_streamed"))

    def _message(self, said):
        if not isinstance(said, Pictures):
            return user(said) if isinstance(said, str) else said
        url, text = f"data:image/png;base64,{_PIXEL}==", {"type": "text", "text": said.text}
        if self.way.startswith("pydantic_ai"):
            return user([said.text, *[pydantic_ai.BinaryContent.from_data_uri(url)] * said.count])
        if self.way.startswith("langchain") or (self.api == "chat" and self.way in OURS):
            picture = {"type": "image_url", "image_url": {"url": url}}
        elif self.api == "anthropic":
            source = {"type": "base64", "media_type": "image/png", "data": f"{_PIXEL}=="}
            picture = {"type": "image", "source": source}
        else:
            text["type"] = "input_text"
            picture = {"type": "input_image", "image_url": url, "detail": "auto"}
        return user([text, *[picture] * said.count])

    def _tool(self):
        async def read(page: int) -> str:
            """Read a page."""
            self.pages_read.append(page)
            text = self.page(page)
            return await text if inspect.isawaitable(text) else text

        return read

    async def _respond(self, items, _):
        while items:
            reply = await self.session.respond(self.client, items, **self._options())
            text, items = await self._act_on(reply)
        return text

    async def _turn(self, items, _):
        async with self.session.turn(items) as turn:
            while True:
                text, outputs = await self._act_on(
                    await turn.respond(self.client, **self._options())
                )
                if not outputs:
                    return text
                await turn.add_items(outputs)

    def _options(self):
        options = {"model": self.model, "api": self.api, "tools": [_READ[self.api]]}
        if self.recall:
            options["tools"] += recall_definitions(self.api)
        if self.max_tokens:
            options["max_output_tokens" if self.api == "responses" else "max_tokens"] = (
                self.max_tokens
            )
        if self.api != "chat":
            options["system" if self.api == "anthropic" else "instructions"] = self.system
        return options

    async def _act_on(self, reply):
        """The reply's text, and the items that answer its calls."""

        async def result(arguments):
            try:
                return await self._tool()(**json.loads(arguments))
            except json.JSONDecodeError:
                return "Those arguments are not JSON."

        if self.api == "responses":
            return reply.output_text, [
                {
                    "type": "function_call_output",
                    "call_id": c.call_id,
                    "output": await result(c.arguments),
                }
                for c in reply.output
                if c.type == "function_call"
            ]
        if self.api == "chat":
            said = reply.choices[0].message
            return said.content, [
                {
                    "role": "tool",
                    "tool_call_id": c.id,
                    "content": await result(c.function.arguments),
                }
                for c in said.tool_calls or ()
            ]
        results = [
            {
                "type": "tool_result",
                "tool_use_id": b.id,
                "content": await result(json.dumps(b.input)),
            }
            for b in reply.content
            if b.type == "tool_use"
        ]
        text = "".join(block.text for block in reply.content if block.type == "text")
        return text, [user(results)] if results else []

    async def _run(self, items, streamed):
        kind = (
            agents.OpenAIChatCompletionsModel if self.api == "chat" else agents.OpenAIResponsesModel
        )
        agent = agents.Agent(
            name="main",
            instructions=self.system,
            model=kind(self.model, self.client),
            model_settings=agents.ModelSettings(max_tokens=self.max_tokens),
            tools=[agents.function_tool(self._tool()), *(recall_tools() if self.recall else ())],
        )
        session = AgentSession(self.session_id, self.host)
        if not streamed:
            return (await session.run(agent, items, max_turns=50)).final_output
        result = session.run_streamed(agent, items, max_turns=50)
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
                self.shown.append(event.data.delta)
        return result.final_output

    def chat_model(self):
        """LangChain's model, on this conversation's client."""
        options = {"model": self.model, "max_tokens": self.max_tokens, "api_key": "simulated"}
        options |= {"base_url": str(self.client.base_url), "profile": self.profile or None}
        if self.api == "anthropic":
            model = ChatAnthropic(**options)
            vars(model)["_async_client"] = self.client  # it takes no client as an argument
            return model
        return ChatOpenAI(
            use_responses_api=self.api == "responses",
            stream_usage=True,
            root_async_client=self.client,
            async_client=self.client.chat.completions,
            **options,
        )

    async def _langchain(self, items, streamed):
        agent = create_agent(
            self.chat_model(),
            [tool(self._tool())],
            system_prompt=self.system,
            middleware=[CompactionMiddleware(self.host, recall=self.recall)],
        )
        async for mode, data in agent.astream(
            {"messages": [*self.history, *items]},
            {"configurable": {"thread_id": self.session_id}},
            stream_mode=["values", "messages"] if streamed else ["values"],
        ):
            if mode == "values":
                self.history = data["messages"]  # as a checkpointer would, even if the run fails
            elif isinstance(data[0], AIMessageChunk):
                self.shown.append(data[0].text)
        return self.history[-1].text

    def pydantic_model(self):
        if self.api == "anthropic":
            kind, provider = AnthropicModel, AnthropicProvider(anthropic_client=self.client)
        else:
            kind = OpenAIChatModel if self.api == "chat" else OpenAIResponsesModel
            provider = OpenAIProvider(openai_client=self.client)
        profile = {
            "openai_supports_encrypted_reasoning_content": True,
            "openai_supports_reasoning": True,
        }
        return kind(self.model, provider=provider, profile=profile | self.profile)

    async def _pydantic_ai(self, items, streamed):
        async def watch(_, events):
            async for event in events:
                match event:
                    case pydantic_ai.PartStartEvent(part=pydantic_ai.TextPart(content=text)):
                        self.shown.append(text)
                    case pydantic_ai.PartDeltaEvent(delta=pydantic_ai.TextPartDelta() as delta):
                        self.shown.append(delta.content_delta)

        agent = pydantic_ai.Agent(
            self.pydantic_model(),
            instructions=self.system,
            tools=[self._tool()],
            model_settings={"max_tokens": self.max_tokens} if self.max_tokens else None,
            capabilities=[BackgroundCompaction(self.host, recall=self.recall)],
        )
        result = await agent.run(
            items[-1]["content"],
            message_history=[*self.history, *map(_pydantic_message, items[:-1])],
            conversation_id=self.session_id,
            event_stream_handler=watch if streamed else None,
        )
        self.history = result.all_messages()
        return result.output


def _pydantic_message(said):
    if said["role"] == "assistant":
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart(said["content"])])
    part = pydantic_ai.UserPromptPart if said["role"] == "user" else pydantic_ai.SystemPromptPart
    return pydantic_ai.ModelRequest([part(said["content"])])


@asynccontextmanager
async def talking(
    route,
    service,
    *,
    db=":memory:",
    summarises=False,
    compactor=None,
    limits=None,
    runtime=Runtime,
    **policy,
):
    """A conversation on a host of its own. Other keywords go to the policy."""
    events = []

    async def collect(event):
        events.append(event)

    async with Coordinator(
        db,
        compactor=SummaryCompactor(service.client(), "s") if summarises else compactor,
        policy=Policy(**policy),
        limits=limits,
        on_event=collect,
        runtime=runtime,
    ) as host:
        talk = Talk(route, service, host)
        talk.events = events
        with tracing_context(enabled=False):
            yield talk
