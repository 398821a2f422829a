"""What each side is asked to do. Every workload ends by auditing what the side holds."""

import itertools
import random
import time
from collections import Counter
from functools import partial

import anyio
from agents import Agent, Model, ModelResponse, Runner, Usage
from openai.types.responses import ResponseOutputMessage, ResponseOutputText

from coordinator.testing import folded_texts, texts

_FILLER = "The quick brown fox jumps over the lazy dog. " * 10


def exchange(tag):
    """Two items, 1 KB together."""
    return [
        {"role": "user", "content": f"q{tag} {_FILLER}"},
        {"role": "assistant", "content": f"a{tag} {_FILLER}"},
    ]


class Meter:
    def __init__(self):
        self.latencies = []
        self.seconds = 0.0

    async def run(self, callers):
        began = time.perf_counter()
        await together(callers)
        self.seconds = time.perf_counter() - began

    async def timed(self, call):
        began = time.perf_counter()
        await call
        self.latencies.append(time.perf_counter() - began)

    def figures(self, setting, lost):
        ordered = sorted(self.latencies)
        return {
            "turns_per_second": len(ordered) / self.seconds,
            "p50_ms": ordered[len(ordered) // 2] * 1e3,
            "p99_ms": ordered[len(ordered) * 99 // 100] * 1e3,
            "compactions": setting.service.calls["compact"],
            "lost": lost,
        }


async def together(callers):
    async with anyio.create_task_group() as tasks:
        for caller in callers:
            tasks.start_soon(caller)


async def count_lost(sessions, expected):
    """How many of the texts that each session should hold are neither shown nor folded."""
    lost = 0
    for session, wanted in zip(sessions, expected, strict=True):
        window = await session.get_items()
        lost += (Counter(wanted) - Counter([*texts(window), *folded_texts(window)])).total()
    return lost


async def read_and_append(side, setting, *, sessions, writers, turns):
    """The latency is that of `add_items`."""
    handles = [side.session(str(n)) for n in range(sessions)]
    meter = Meter()

    async def converse(session, writer, turns, meter):
        for turn in turns:
            await session.get_items()
            await meter.timed(session.add_items(exchange(f"{writer}.{turn}")))

    callers = list(itertools.product(handles, range(writers)))
    await together(partial(converse, *caller, [0], Meter()) for caller in callers)
    await meter.run(partial(converse, *caller, range(1, turns + 1), meter) for caller in callers)
    tags = itertools.product(range(writers), range(turns + 1))
    wanted = [text for writer, turn in tags for text in texts(exchange(f"{writer}.{turn}"))]
    return meter.figures(setting, await count_lost(handles, [wanted] * sessions))


async def interleave(side, setting, *, sessions, writers, seconds):
    """After 3% of turns the writer pops, and after 1% it clears.

    It runs for a time, not a number of turns, so that the faster side sees compactions land too.
    """
    setting.service.compact_latency = 1.0
    handles = [side.session(str(n)) for n in range(sessions)]
    acknowledged = [[] for _ in handles]
    popped = [set() for _ in handles]
    clearing, clears = Counter(), Counter()
    meter = Meter()

    async def converse(n, writer):
        session, dice = handles[n], random.Random(n * writers + writer)
        for turn in itertools.takewhile(lambda _: time.perf_counter() < end, itertools.count()):
            await session.get_items()
            items, before = exchange(f"{writer}.{turn}"), (clearing[n], clears[n])
            await meter.timed(session.add_items(items))
            if before == (0, clears[n]):  # otherwise a clear may rightly have taken them
                acknowledged[n] += (item["content"] for item in items)
            await side.ask_policy(session)
            roll = dice.random()
            if roll < 0.01:
                clears[n] += 1
                clearing[n] += 1
                acknowledged[n].clear()
                await session.clear_session()
                clearing[n] -= 1
            elif roll < 0.04 and (item := await session.pop_item()):
                popped[n].update(texts([item]))

    async def prepare(n):
        """Sessions start between one and six turns short of the trigger."""
        items = [item for turn in range(4 + n % 6) for item in exchange(f"old.{turn}")]
        await handles[n].add_items(items)
        acknowledged[n] += texts(items)

    await together(partial(prepare, n) for n in range(sessions))
    end = time.perf_counter() + seconds
    await meter.run(partial(converse, n, w) for n in range(sessions) for w in range(writers))
    wanted = [set(texts) - gone for texts, gone in zip(acknowledged, popped, strict=True)]
    return meter.figures(setting, await count_lost(handles, wanted))


async def write_during_compaction(side, setting, *, seconds):
    """One write, made while a compaction of its session is in flight, if the side compacts."""
    setting.service.compact_latency = seconds
    session, meter = side.session("0"), Meter()
    items = [item for turn in range(11) for item in exchange(turn)]
    await session.add_items(items[:-2])

    async def write():
        await anyio.sleep(seconds / 20)
        await meter.run([lambda: meter.timed(session.add_items(items[-2:]))])

    await together([partial(side.ask_policy, session), write])
    return meter.figures(setting, await count_lost([session], [texts(items)]))


class CannedModel(Model):
    """Costs no HTTP, so that the session's share of a run shows."""

    def __init__(self, seconds):
        self._seconds, self._ids = seconds, itertools.count()

    async def get_response(self, *args, **kwargs):
        await anyio.sleep(self._seconds)
        n = next(self._ids)
        text = ResponseOutputText(type="output_text", text=f"a{n} {_FILLER}", annotations=[])
        message = ResponseOutputMessage(
            id=f"msg_{n}", type="message", role="assistant", status="completed", content=[text]
        )
        return ModelResponse(output=[message], usage=Usage(), response_id=f"resp_{n}")

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


async def through_runner(side, setting, *, sessions, turns, model_seconds=0, compact_seconds=None):
    """The latency is that of a whole `Runner.run`."""
    if compact_seconds is not None:
        setting.service.compact_latency = compact_seconds
    agent = Agent(name="assistant", model=CannedModel(model_seconds))
    handles = [(side.agent_session or side.session)(str(n)) for n in range(sessions)]
    said = [[] for _ in handles]
    meter = Meter()

    async def turn(n, text):
        said[n] += (text, (await Runner.run(agent, text, session=handles[n])).final_output)

    async def converse(n):
        await anyio.sleep(model_seconds * n / sessions)  # users do not arrive in step
        for number in range(turns):
            await meter.timed(turn(n, f"q{number} {_FILLER}"))

    await together(partial(turn, n, "warm up") for n in range(sessions))
    await meter.run(partial(converse, n) for n in range(sessions))
    return meter.figures(setting, await count_lost(handles, said))
