"""This library in a tool loop. It runs on virtual time, so its timers follow the recording."""

from collections import Counter

import attrs
import trio
import trio.testing

from benchmarks.cost.provider import CONTEXT_TOKENS, DESCRIPTION, INSTRUCTIONS, MAX_TOKENS, SCHEMA
from coordinator import (
    AnthropicCompactor,
    Coordinator,
    OpenAICompactor,
    Policy,
    SummaryCompactor,
    recall_definitions,
)
from coordinator.runtime.environment import Runtime

_EPOCH = 1_800_000_000


class _Clock:
    now = staticmethod(trio.current_time)

    async def advance_to(self, seconds):
        """Time moves only when every task waits, so even an instant lets a summary finish."""
        await trio.sleep_until(max(seconds, self.now() + 0.001))


class _VirtualRuntime(Runtime):
    """It starts no threads, since virtual time would run on while they work."""

    def now(self):
        return _EPOCH + trio.current_time()

    async def run_blocking(self, call, limiter):
        await trio.lowlevel.checkpoint()
        return call()

    async def run_in_store_thread(self, call, busy=False):
        await trio.lowlevel.checkpoint()
        return call()


@attrs.frozen
class Ours:
    compactor: str | None = "native"
    by_hand: bool = False
    """Whether the user turns caching on, and gives the compactor the turn's prefix."""
    recall: bool = False
    policy: dict = attrs.Factory(dict)
    providers = ("openai", "anthropic")

    def replay(self, make_provider):
        clock = trio.testing.MockClock(autojump_threshold=0)
        return trio.run(self._replay, make_provider, clock=clock)

    async def _replay(self, make_provider):
        provider, events = make_provider(_Clock()), Counter()
        client, prefix = provider.client(), self._prefix(provider)
        options = prefix | ({"max_tokens": MAX_TOKENS} if provider.name == "anthropic" else {})
        async with Coordinator(
            ":memory:",
            compactor=self._compactor(provider, client, prefix),
            policy=Policy(**{"context_tokens": CONTEXT_TOKENS} | self.policy),
            on_event=lambda event: events.update([type(event).__name__]),
            runtime=_VirtualRuntime,
        ) as host:
            async for prompt in provider.prompts():
                async with host.session("replay").turn(prompt) as turn:
                    while outputs := await _answer(
                        provider, await turn.respond(client, model=provider.model, **options)
                    ):
                        await turn.add_items(outputs)
            await host.idle()
        provider.bill["failed_summaries"] = events["CompactionFailed"]
        provider.bill["discarded_summaries"] = events["CompactionDiscarded"]
        return provider.bill

    def _prefix(self, provider):
        tools = [{"name": n, "description": DESCRIPTION} for n in provider.recording.tool_names]
        if provider.name == "openai":
            tools = [{"type": "function", **tool, "parameters": SCHEMA} for tool in tools]
            tools += recall_definitions("responses") if self.recall else []
            return {"instructions": INSTRUCTIONS, "tools": tools}
        tools = [{**tool, "input_schema": SCHEMA} for tool in tools]
        tools += recall_definitions("anthropic") if self.recall else []
        caching = {"cache_control": {"type": "ephemeral"}} if self.by_hand else {}
        return {"system": INSTRUCTIONS, "tools": tools, **caching}

    def _compactor(self, provider, client, prefix):
        if self.compactor == "native":
            native = OpenAICompactor if provider.name == "openai" else AnthropicCompactor
            return native(client, provider.model, **(prefix if self.by_hand else {}))
        return SummaryCompactor(client, provider.model) if self.compactor else None


async def _answer(provider, reply):
    """The items that answer the reply's calls."""
    if provider.name == "openai":
        calls = [item.call_id for item in reply.output if item.type == "function_call"]
        return [
            {"type": "function_call_output", "call_id": id, "output": await provider.run_tool(id)}
            for id in calls
        ]
    calls = [block.id for block in reply.content if block.type == "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": id, "content": await provider.run_tool(id)}
        for id in calls
    ]
    return [{"role": "user", "content": results}] if results else []
