"""Other libraries' compaction, each in its own agent loop, with its caching turned on.

Each imports its framework when it runs, since the imports take longer than a short replay.
"""

import asyncio
import os
from collections.abc import Callable
from unittest import mock

import attrs
import msgspec
from openai.resources.responses import responses

from benchmarks.cost.provider import CONTEXT_TOKENS, DESCRIPTION, INSTRUCTIONS, MAX_TOKENS, SCHEMA

TRIGGER_SHARE = 0.8
_MOST_STEPS = 100_000


class _Clock:
    _seconds = 0

    def now(self):
        return self._seconds

    async def advance_to(self, seconds):
        self._seconds = max(self._seconds, seconds)


@attrs.frozen
class Peer:
    converse: Callable
    providers: tuple[str, ...] = ("openai", "anthropic")

    def replay(self, make_provider):
        provider = make_provider(_Clock())
        with mock.patch.object(responses, "async_maybe_transform", _transform_all_but_input):
            asyncio.run(self.converse(provider))
        return provider.bill


async def _transform_all_but_input(body, shape, transform=responses.async_maybe_transform):
    """The client's walk over a long input changes nothing, and takes most of a replay's time."""
    if not isinstance(items := body.get("input"), list):
        return await transform(body, shape)
    plain = msgspec.to_builtins(items, enc_hook=_plain)
    return await transform({**body, "input": []}, shape) | {"input": plain}


def _plain(value):
    """For a subclass of `str`, or one of the client's models."""
    return str(value) if isinstance(value, str) else value.to_dict(mode="json")


async def agents_sdk(provider):
    import agents

    agents.set_tracing_disabled(True)
    client = provider.client()

    async def run_tool(context, arguments):
        return await provider.run_tool(context.tool_call_id)

    agent = agents.Agent(
        "replay",
        instructions=INSTRUCTIONS,
        model=agents.OpenAIResponsesModel(provider.model, client),
        tools=[
            agents.FunctionTool(name, DESCRIPTION, SCHEMA, run_tool, strict_json_schema=False)
            for name in provider.recording.tool_names
        ],
    )
    stored = agents.SQLiteSession("replay")
    session = agents.OpenAIResponsesCompactionSession(
        "replay", stored, client=client, model=provider.model, compaction_mode="input"
    )
    async for prompt in provider.prompts():
        await agents.Runner.run(agent, prompt, session=session, max_turns=_MOST_STEPS)
    stored.close()


async def langchain(provider):
    os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
    from langchain.agents import create_agent
    from langchain.agents.middleware import SummarizationMiddleware, wrap_tool_call
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import StructuredTool

    @wrap_tool_call
    async def run_tool(request, handler):
        call_id = request.tool_call["id"]
        return ToolMessage(await provider.run_tool(call_id), tool_call_id=call_id)

    model, caching = _langchain_model(provider)
    agent = create_agent(
        model,
        [
            StructuredTool(name=name, description=DESCRIPTION, args_schema=SCHEMA)
            for name in provider.recording.tool_names
        ],
        system_prompt=INSTRUCTIONS,
        middleware=[
            SummarizationMiddleware(model, trigger=("fraction", TRIGGER_SHARE)),
            run_tool,
            *caching,
        ],
    )
    messages = []
    async for prompt in provider.prompts():
        state = {"messages": [*messages, {"role": "user", "content": prompt}]}
        messages = (await agent.ainvoke(state, {"recursion_limit": _MOST_STEPS}))["messages"]


def _langchain_model(provider):
    client = provider.client()
    options = {"model": provider.model, "api_key": client.api_key, "base_url": str(client.base_url)}
    options["profile"] = {"max_input_tokens": CONTEXT_TOKENS}
    if provider.name == "openai":
        from langchain_openai import ChatOpenAI

        clients = {"root_async_client": client, "async_client": client.chat.completions}
        return ChatOpenAI(**options, **clients, use_responses_api=True), []
    from langchain_anthropic import ChatAnthropic
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

    model = ChatAnthropic(**options, max_tokens=MAX_TOKENS)
    vars(model)["_async_client"] = client  # it has no argument for a client
    return model, [AnthropicPromptCachingMiddleware()]


async def pydantic_ai(provider):
    from pydantic_ai import Agent, Tool, UsageLimits
    from pydantic_ai.capabilities import CompactionThreshold
    from pydantic_ai_harness.compaction import InContextCompaction

    async def run_tool(context, /, **arguments):
        return await provider.run_tool(context.tool_call_id)

    agent = Agent(
        _pydantic_model(provider),
        instructions=INSTRUCTIONS,
        tools=[
            Tool.from_schema(run_tool, name, DESCRIPTION, SCHEMA, takes_ctx=True)
            for name in provider.recording.tool_names
        ],
        capabilities=[
            CompactionThreshold(tokens=int(CONTEXT_TOKENS * TRIGGER_SHARE)),
            InContextCompaction(),
        ],
    )
    history, limits = [], UsageLimits(request_limit=None)
    async for prompt in provider.prompts():
        result = await agent.run(prompt, message_history=history, usage_limits=limits)
        history = result.all_messages()


def _pydantic_model(provider):
    if provider.name == "openai":
        from pydantic_ai.models.openai import OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        account = OpenAIProvider(openai_client=provider.client())
        return OpenAIResponsesModel(provider.model, provider=account)
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    account = AnthropicProvider(anthropic_client=provider.client())
    settings = {"max_tokens": MAX_TOKENS, "anthropic_cache": True}
    settings["anthropic_cache_instructions"] = True
    return AnthropicModel(provider.model, provider=account, settings=settings)
