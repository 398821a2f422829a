"""Our adapters beside LangChain and pydantic-ai alone, and beside their own compaction.

Every model is the framework's real OpenAI class, whose transport gives a canned reply. So all the
processor time is the framework's, its client's or ours.
"""

import asyncio
import json
import os
import statistics
import time
from contextlib import asynccontextmanager

import httpx2
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai import messages as pai
from pydantic_ai.capabilities import CompactionThreshold
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai_harness.compaction import SummarizingCompaction

from benchmarks import processor, traffic
from coordinator import Coordinator, Policy, SummaryCompactor
from coordinator.langchain import CompactionMiddleware
from coordinator.pydantic_ai import BackgroundCompaction

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")

TRIGGER_TOKENS = 8_000


class Endpoint:
    """A Chat Completions service that takes `seconds` to reply."""

    def __init__(self, seconds=0.0, summarises=False):
        self._seconds, self._summarises = seconds, summarises
        self.calls = self.last_bytes = 0
        self.options = {
            "base_url": "http://service.invalid/v1",
            "api_key": "canned",
            "http_client": httpx2.AsyncClient(
                transport=httpx2.MockTransport(self._reply), trust_env=False
            ),
        }

    async def _reply(self, request):
        if request.method != "POST":  # the look-up of the model's limit is no model call
            return httpx2.Response(404)
        self.calls, self.last_bytes = self.calls + 1, len(request.content)
        await asyncio.sleep(self._seconds)
        text = "Very well."
        if self._summarises:  # with words of the record, or ours would refuse it
            words = json.loads(request.content)["messages"][-1]["content"].split()
            text = " ".join(words[:: len(words) // 150 + 1])
        choice = {"index": 0, "finish_reason": "stop"}
        choice["message"] = {"role": "assistant", "content": text}
        read, written = self.last_bytes // 4, len(text) // 4
        usage = {"prompt_tokens": read, "completion_tokens": written}
        usage["total_tokens"] = read + written
        reply = {"id": f"chatcmpl-{self.calls}", "object": "chat.completion", "created": 1}
        return httpx2.Response(
            200, json={**reply, "model": "m", "choices": [choice], "usage": usage}
        )


class LangChain:
    """A conversation that a checkpointer keeps from one agent to the next."""

    name = "LangChain"

    def __init__(self, items):
        self._saver, self._unsaid = InMemorySaver(), items

    @staticmethod
    def model(endpoint):
        options = dict(endpoint.options)
        return ChatOpenAI(model="m", http_async_client=options.pop("http_client"), **options)

    @staticmethod
    def ours(host):
        return [CompactionMiddleware(host)]

    @classmethod
    def theirs(cls, summariser):
        trigger = ("tokens", TRIGGER_TOKENS)
        return [SummarizationMiddleware(cls.model(summariser), trigger=trigger)]

    def start(self, endpoint, plugins):
        self._agent = create_agent(
            self.model(endpoint), middleware=plugins, checkpointer=self._saver
        )

    async def turn(self, prompt):
        messages, self._unsaid = [*self._unsaid, prompt], []
        await self._agent.ainvoke({"messages": messages}, {"configurable": {"thread_id": "t"}})


class PydanticAI:
    """A conversation that is stored as JSON between one agent and the next."""

    name = "pydantic-ai"

    def __init__(self, items):
        self._history = [self._message(item) for item in items]

    @staticmethod
    def _message(item):
        if item["role"] == "user":
            return pai.ModelRequest([pai.UserPromptPart(item["content"])])
        if item["role"] == "tool":
            result = (item.get("name", "tool"), item["content"], item["tool_call_id"])
            return pai.ModelRequest([pai.ToolReturnPart(*result)])
        parts = [pai.TextPart(item["content"])] if item.get("content") else []
        for call in item.get("tool_calls") or ():
            function = call["function"]
            parts.append(pai.ToolCallPart(function["name"], function["arguments"], call["id"]))
        return pai.ModelResponse(parts)

    @staticmethod
    def model(endpoint):
        client = AsyncOpenAI(**endpoint.options)
        return OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))

    @staticmethod
    def ours(host):
        return [BackgroundCompaction(host)]

    @classmethod
    def theirs(cls, summariser):
        threshold = CompactionThreshold(tokens=TRIGGER_TOKENS)
        return [threshold, SummarizingCompaction(cls.model(summariser))]

    def start(self, endpoint, plugins):
        adapter = pai.ModelMessagesTypeAdapter
        self._history = adapter.validate_json(adapter.dump_json(self._history))
        self._agent = Agent(self.model(endpoint), capabilities=plugins)

    async def turn(self, prompt):
        result = await self._agent.run(prompt, message_history=self._history, conversation_id="t")
        self._history = result.all_messages()


async def added_cost(path, shrink):
    """Compaction is off, so that both sides send the whole history."""
    figures, count = {}, 1_000 // min(shrink, 50)
    for framework in (LangChain, PydanticAI):
        policy = Policy(trigger_tokens=None)
        async with Coordinator(f"{path}-{framework.name}", policy=policy) as host:
            samples, processor_time = {}, processor.clock()
            for plugins in ([], framework.ours(host)):
                conversation = framework(traffic.chat_history(count))
                conversation.start(Endpoint(), plugins)
                samples[conversation] = []
            for _ in range(1 + (21 if shrink == 1 else 1)):
                for conversation, seconds in samples.items():
                    began = processor_time()
                    await conversation.turn("Go on.")
                    seconds.append(processor_time() - began)
        alone, ours = (statistics.median(seconds[1:]) * 1e3 for seconds in samples.values())
        figures[f"{framework.name}, a turn on {count:,} messages"] = {
            "Alone, processor ms": alone,
            "With ours, processor ms": ours,
            "Added, %": (ours / alone - 1) * 100,
        }
    return figures


@asynccontextmanager
async def _ours(framework, path, summariser):
    compactor = SummaryCompactor(AsyncOpenAI(**summariser.options), "m")
    policy = Policy(trigger_tokens=TRIGGER_TOKENS)
    async with Coordinator(path, compactor=compactor, policy=policy) as host:
        yield framework.ours(host)


@asynccontextmanager
async def _theirs(framework, path, summariser):
    plugins = framework.theirs(summariser)
    yield plugins
    for plugin in plugins:
        if hasattr(plugin, "aclose"):
            await plugin.aclose()


async def slow_summariser(path, shrink):
    """A model that takes 0.25 s, and a summariser that takes 2 s. With `restarts`, a new agent
    and host serve each turn, after a pause in which any summary can finish."""
    prompts = [f"{n}: {json.dumps(turn)}" for n, turn in enumerate(_turns())]

    async def row(framework, name, side, restarts):
        model, summariser = Endpoint(0.25 / shrink), Endpoint(2 / shrink, summarises=True)
        opening = _opening(TRIGGER_TOKENS * (0.85 if restarts else 0.6))
        conversation, waits = framework(opening), []
        lives, turns = (6, 1) if restarts else (1, 60)
        if shrink > 1:
            lives, turns = min(lives, 2), min(turns, 3)
        for life in range(lives):
            async with side(
                framework, f"{path}-{framework.name}-{restarts}", summariser
            ) as plugins:
                conversation.start(model, plugins)
                for prompt in prompts[life * turns : (life + 1) * turns]:
                    began = time.perf_counter()
                    await conversation.turn(prompt)
                    waits.append(time.perf_counter() - began)
                await asyncio.sleep(2.5 / shrink if restarts else 0)
        how = ", restarted after each" if restarts else ""
        return f"{framework.name} with {name}, {len(waits)} turns{how}", {
            "Median turn, ms": statistics.median(waits) * 1e3,
            "Slowest turn, ms": max(waits) * 1e3,
            "Summaries paid for": summariser.calls,
            "Last request, KB": model.last_bytes / 1e3,
        }

    # The rows mostly sleep, so they share the time. First calls import, so they come first.
    await added_cost(path, 100)
    rows = [
        row(framework, name, side, restarts)
        for restarts in (False, True)
        for framework in (LangChain, PydanticAI)
        for name, side in (("ours", _ours), ("its own compaction", _theirs))
    ]
    return dict([*await asyncio.gather(*rows[:4]), *await asyncio.gather(*rows[4:])])


def _turns():
    """Turns of about 150 to 600 tokens, each of which the user pastes in as one message."""
    turns = traffic.split_turns(traffic.chat_history(2_000))
    return [turn for turn in turns if 600 < len(json.dumps(turn)) < 2_400]


def _opening(tokens):
    items = []
    for turn in reversed(_turns()):
        if len(json.dumps(items)) > tokens * traffic.BYTES_PER_TOKEN:
            break
        items += turn
    return items


MEASURES = [added_cost, slow_summariser]
