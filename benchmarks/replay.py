"""A recorded coding session, played again through whole runs on models that are too small for it.

The simulated model repeats the recorded replies and the tools repeat the recorded outputs, whatever
they are sent. So this shows whether requests fit, and nothing of what a summary is worth.

The service counts four characters as a token, and 20 tokens for any summary. A reply takes 10 ms
and a compaction 25 ms. Calls that the recording never answered are left out. A change of prefix is
an accepted request that does not begin with the one before it. We send more tokens than the peer,
which folds everything after almost every run, and so changes its prefix more often.
"""

import itertools
import time
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import anyio
from agents import (
    Agent,
    FunctionTool,
    OpenAIResponsesCompactionSession,
    OpenAIResponsesModel,
    Runner,
    SQLiteSession,
)
from openai import APIStatusError

from benchmarks import traffic
from benchmarks.canned import MODEL
from coordinator import Coordinator, CoordinatorError, OpenAICompactor, Policy, events
from coordinator.agents import AgentSession
from coordinator.testing import SimulatedService, message

CONTEXTS = (16_000, 128_000)
MODEL_SECONDS, COMPACT_SECONDS = 0.01, 0.025
"""A 2 s reply and a 5 s compaction, 200 times as fast."""


@dataclass
class RecordedRun:
    input: list = field(default_factory=list)
    replies: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)


@dataclass
class Tally:
    runs: int = 0
    failures: list = field(default_factory=list)
    """The error of each run that failed."""
    refusals: int = 0
    """Requests for a reply that the service refused."""
    prefix_changes: int = 0
    """Accepted requests that do not begin with the one before, and so miss the prompt cache."""
    tokens_sent: int = 0
    """In accepted requests for a reply."""
    compactor_tokens: int = 0
    shortened: int = 0
    waits: list = field(default_factory=list)
    """The seconds of each wait for a compaction."""


def runs_of(items):
    """A run ends with an answer. Where the user broke in before one, a short one is added."""
    outputs = {item["call_id"]: item["output"] for item in items if "output" in item}
    runs, run = [], RecordedRun()
    for question, *rest in traffic.split_turns(items):
        run.input.append(question)
        for is_output, group in itertools.groupby(rest, lambda item: "output" in item):
            reply = [i for i in group if "call_id" not in i or i["call_id"] in outputs]
            if reply and not is_output:
                run.replies.append(reply)
        calls = [item["call_id"] for reply in run.replies for item in reply if "call_id" in item]
        run.outputs = {call_id: outputs[call_id] for call_id in calls}
        if run.replies:
            if any("call_id" in item for item in run.replies[-1]):
                run.replies.append([message("Stopped.")])
            runs.append(run)
            run = RecordedRun()
    return runs


@asynccontextmanager
async def ours(db, client, tally, policy=None):
    async def note(event):
        if isinstance(event, events.TurnWaited):
            tally.waits.append(event.seconds)
        tally.shortened += isinstance(event, events.RequestShortened)

    compactor = OpenAICompactor(client, MODEL)
    async with Coordinator(db, compactor=compactor, policy=policy, on_event=note) as host:
        yield AgentSession("replay", host).run
        await host.idle()


@asynccontextmanager
async def peer(db, client, tally):
    """The SDK's compaction session with its defaults. A run waits for each of its calls."""
    compact = client.responses.compact

    async def timed(**arguments):
        began = time.perf_counter()
        try:
            return await compact(**arguments)
        finally:
            tally.waits.append(time.perf_counter() - began)

    client.responses.compact = timed
    stored = SQLiteSession("replay", db)
    session = OpenAIResponsesCompactionSession("replay", stored, client=client, model=MODEL)
    yield partial(Runner.run, session=session)
    stored.close()


async def replay(
    side, db, runs, context_tokens, model_seconds=MODEL_SECONDS, compact_seconds=COMPACT_SECONDS
):
    """`side` is `ours`, a partial of it with a policy, or `peer`. A failed run is not repeated."""
    tally, replies, outputs, previous = Tally(), deque(), {}, []

    def answer(request):
        tally.prefix_changes += request["input"][: len(previous)] != previous
        previous[:] = request["input"]
        return replies.popleft()

    async def repeat_output(context, arguments):
        await anyio.lowlevel.checkpoint()
        return outputs[context.tool_call_id]

    service = SimulatedService(
        context_tokens=context_tokens,
        latency=model_seconds,
        compact_latency=compact_seconds,
        model=answer,
    )
    client, schema = service.client(), {"type": "object", "properties": {}}
    names = {i["name"] for run in runs for reply in run.replies for i in reply if "name" in i}
    tools = [
        FunctionTool(name, name, schema, repeat_output, strict_json_schema=False)
        for name in sorted(names)
    ]
    agent = Agent("coder", model=OpenAIResponsesModel(MODEL, client), tools=tools)
    async with side(db, client, tally) as run_agent:
        for run in runs:
            replies, outputs = deque(run.replies), run.outputs
            tally.runs += 1
            try:
                await run_agent(agent, run.input, max_turns=len(run.replies))
            except (APIStatusError, CoordinatorError) as error:
                tally.failures.append(error)
            tally.refusals -= len(run.replies) - len(replies)
    tally.refusals += service.calls["create"]
    tally.tokens_sent, tally.compactor_tokens = service.billed["create"], service.billed["compact"]
    return tally


async def coding_session(path, shrink):
    figures, runs = {}, runs_of(traffic.coding())
    for context in CONTEXTS if shrink == 1 else CONTEXTS[:1]:
        sides = {
            "coordinator": ours,
            "coordinator with context_tokens": partial(ours, policy=Policy(context_tokens=context)),
            "SDK compaction session": peer,
        }
        for number, (name, side) in enumerate(sides.items()):
            db = path.with_name(f"{context}-{number}")
            tally = await replay(side, db, runs if shrink == 1 else runs[:2], context)
            assert side is peer or not tally.failures, tally.failures[0]
            figures[f"{context:,} tokens, {name}"] = {
                f"Failed runs, of {tally.runs}": len(tally.failures),
                "Refusals": tally.refusals,
                "Changes of prefix": tally.prefix_changes,
                "Shortened requests": tally.shortened,
                "Model tokens": tally.tokens_sent,
                "Compactor tokens": tally.compactor_tokens,
                "Waits": len(tally.waits),
                "Waiting, s": sum(tally.waits),
            }
    return figures


MEASURES = (coding_session,)
