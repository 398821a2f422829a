"""One talk through our session, or through LangChain's summariser, with the same trigger.

The replies are the recorded ones. Only the summariser may be a real model.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import httpx2
from openai import AsyncOpenAI

from coordinator import Coordinator, Policy, Summary, SummaryCompactor
from coordinator.requests.our_messages import summary_items

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")

CONTEXT = 4_096
SUMMARY_TOKENS = 200
EMPTY_SUMMARY = "They talked about this and that. " * 24
"""About `SUMMARY_TOKENS` long."""
LAST_QUESTION = "One more question."


class Run(NamedTuple):
    request: list
    """The history that went with a question after the talk."""
    sizes: list
    """Of each request, at four bytes a token."""
    summaries: int


class Forgetful:
    """A summariser that keeps nothing."""

    def __init__(self):
        self.calls = 0

    async def compact(self, items):
        self.calls += 1
        return Summary(summary_items(EMPTY_SUMMARY))


class Replies:
    """A Chat Completions endpoint that says what it is told to, and keeps its requests."""

    def __init__(self, text=""):
        self.text, self.last, self.sizes = text, [], []

    def http(self):
        return httpx2.AsyncClient(transport=httpx2.MockTransport(self._answer))

    def _answer(self, request):
        if request.method != "POST":
            return httpx2.Response(404)
        self.last = json.loads(request.content)["messages"]
        self.sizes.append(len(json.dumps(self.last, separators=(",", ":"))) // 4)
        message = {"role": "assistant", "content": self.text}
        choice = {"index": 0, "finish_reason": "stop", "message": message}
        reply = {"id": "r", "object": "chat.completion", "created": 0, "model": "m"}
        return httpx2.Response(200, json=reply | {"choices": [choice]})

    async def play(self, talk, say):
        for said, self.text in [*talk, (LAST_QUESTION, "Yes?")]:
            await say(said)


async def ours(talk, server=None, **policy):
    """`server` is the URL of a real summariser."""
    replies, compactor = Replies(), Forgetful()
    client = AsyncOpenAI(api_key="none", http_client=replies.http())
    if server:
        real = AsyncOpenAI(base_url=server, api_key="none", timeout=900)
        compactor = SummaryCompactor(real, "m", temperature=0, max_tokens=SUMMARY_TOKENS)
    settings = Policy(context_tokens=CONTEXT, **policy)
    with tempfile.TemporaryDirectory() as folder:
        async with Coordinator(Path(folder) / "db", compactor=compactor, policy=settings) as host:
            session = host.session("talk")

            async def say(text):
                await session.respond(client, text, model="m", api="chat")
                await host.idle()

            await replies.play(talk, say)
            summaries = len(await session.checkpoints()) if server else compactor.calls
    return Run(replies.last[:-1], replies.sizes, summaries)


async def langchain(talk, server=None):
    from langchain.agents import create_agent
    from langchain.agents.middleware import SummarizationMiddleware
    from langchain_openai import ChatOpenAI

    replies, forgetful, history, summaries = Replies(), Replies(EMPTY_SUMMARY), [], 0
    where = {"base_url": server} if server else {"http_async_client": forgetful.http()}
    summariser = ChatOpenAI(
        model="m", api_key="none", temperature=0, max_tokens=SUMMARY_TOKENS, timeout=900, **where
    )
    trigger = ("tokens", Policy(context_tokens=CONTEXT).trigger_tokens)
    agent = create_agent(
        ChatOpenAI(model="m", api_key="none", http_async_client=replies.http()),
        middleware=[SummarizationMiddleware(summariser, trigger=trigger)],
    )

    async def say(text):
        nonlocal history, summaries
        before, history = history, (await agent.ainvoke({"messages": [*history, text]}))["messages"]
        summaries += len(history) < len(before) + 2

    await replies.play(talk, say)
    return Run(replies.last[:-1], replies.sizes, summaries)
