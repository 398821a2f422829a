"""What each side is asked to do. Every workload ends by auditing what the side holds."""

import itertools
import random
import time
from array import array
from collections import Counter
from functools import partial

import anyio

from benchmarks import processor, streams, traffic
from coordinator.testing import texts

_FILLER = "The quick brown fox jumps over the lazy dog. " * 10
_POOL = 2_000
"""Turns that are made ahead of the clock. No session reaches this many, so none sees one twice."""


def exchange(tag):
    """Two plain items, 1 KB together."""
    return [
        {"role": "user", "content": f"q{tag} {_FILLER}"},
        {"role": "assistant", "content": f"a{tag} {_FILLER}"},
    ]


class Meter:
    def __init__(self, side, setting):
        self._side, self._setting, self._latencies = side, setting, []
        self._arrivals = []
        """For each streamed turn, when it began and when each delta came."""

    async def run(self, callers):
        processor_time = processor.clock()
        with self._setting.profiler:
            began, used = time.perf_counter(), processor_time()
            await together(callers)
            seconds = time.perf_counter() - began
            await self._side.settle()
            used = processor_time() - used
        figures = {
            "turns_per_second": len(self._latencies) / seconds,
            "processor_ms": used / len(self._latencies) * 1e3,
            "p50_ms": _percentile_ms(self._latencies, 50),
            "p99_ms": _percentile_ms(self._latencies, 99),
            "compactions": self._side.applied(),
        }
        if self._arrivals:
            waits = (times[1] - times[0] for times in self._arrivals)
            gaps = (b - a for times in self._arrivals for a, b in itertools.pairwise(times[1:]))
            figures["first_delta_ms"] = _percentile_ms(waits, 50)
            figures["p99_gap_ms"] = _percentile_ms(gaps, 99)
        return figures

    async def timed(self, call):
        began = time.perf_counter()
        result = await call
        self._latencies.append(time.perf_counter() - began)
        return result

    async def answer(self, session, question, streamed):
        """Take a turn, and return what the session should then hold of it."""
        take = self._stream if streamed else self._side.take_turn
        answer = await self.timed(take(session, question))
        return [{"role": "user", "content": text} for text in (question, answer)]

    async def _stream(self, session, question):
        now, deltas = time.perf_counter, []
        self._arrivals.append(times := array("d", [now()]))

        def show(delta):
            deltas.append(delta)
            times.append(now())

        await self._side.stream_turn(session, question, show)
        assert len(deltas) == streams.DELTAS, f"a turn gave {len(deltas)} deltas"
        return "".join(deltas)


def _percentile_ms(seconds, percent):
    ordered = sorted(seconds)
    return ordered[len(ordered) * percent // 100] * 1e3


async def _warm_up(side, items, streamed):
    """The libraries import and build much on their first request."""
    spare = side.session("spare")
    await spare.add_items(items)
    await Meter(side, None).answer(spare, "Hello", streamed)


def _questions():
    return [item["content"] for item in traffic.coding() if item.get("role") == "user"]


async def together(callers):
    async with anyio.create_task_group() as tasks:
        for caller in callers:
            tasks.start_soon(caller)


def _said(items):
    """Calls are left out, since one whose output was popped is rightly never sent again."""
    return Counter(texts(item for item in items if not item.get("type", "").endswith("_call")))


async def _count_lost(setting, sessions, written, popped=()):
    """How many of the texts that each session should hold are neither shown nor folded."""
    lost = 0
    for session, items, gone in itertools.zip_longest(sessions, written, popped, fillvalue=()):
        held = setting.service.unfolded(await session.get_items())
        lost += (_said(items) - _said(gone) - _said(held)).total()
    return {"lost": lost}


def _scripts(sessions, count):
    """For each session, its own endless run of turns."""
    pool = traffic.turns(count)

    def script(start):
        return (pool[n % count] for n in itertools.count(start))

    return [script(n * 7) for n in range(sessions)]


async def read_and_append(side, setting, *, sessions, writers, turns):
    """The clock starts before any session exists."""
    scripts = _scripts(sessions, max(writers * turns, 400))
    handles, written = [None] * sessions, [[] for _ in scripts]
    meter = Meter(side, setting)

    async def turn(n):
        session = handles[n] = handles[n] or side.session(str(n))
        await session.get_items()
        await session.add_items(items := next(scripts[n]))
        written[n] += items

    async def converse(n):
        for _ in range(turns):
            await meter.timed(turn(n))

    figures = await meter.run(partial(converse, n) for n in range(sessions) for _ in range(writers))
    return figures | await _count_lost(setting, handles, written)


async def interleave(side, setting, *, sessions, writers, seconds, compact_seconds, streamed=False):
    """After 3% of turns the writer pops, and after 1% it clears. A turn reads and appends recorded
    items, or else streams the answer to a recorded question.

    It runs for a time, not a number of turns, so that the faster side sees compactions land too.
    """
    setting.service.compact_latency = compact_seconds
    scripts = _scripts(sessions, _POOL)
    handles = [side.session(str(n)) for n in range(sessions)]
    written, popped = [[] for _ in handles], [[] for _ in handles]
    clearing, clears = Counter(), Counter()
    meter = Meter(side, setting)
    questions = itertools.cycle(_questions())

    async def append(n):
        await handles[n].get_items()
        items, before = next(scripts[n]), (clearing[n], clears[n])
        await handles[n].add_items(items)
        if before == (0, clears[n]):  # otherwise a clear may rightly have taken them
            written[n] += items
        await side.ask_policy(handles[n])

    async def turn(n):
        if streamed:
            written[n] += await meter.answer(handles[n], next(questions), streamed)
        else:
            await meter.timed(append(n))

    async def converse(n, writer):
        session, dice = handles[n], random.Random(n * writers + writer)
        if streamed:  # users do not arrive in step
            await anyio.sleep(dice.random() * min(seconds / 4, 1))
        while time.perf_counter() < end:
            await turn(n)
            roll = dice.random()
            if roll < 0.01:
                clears[n] += 1
                clearing[n] += 1
                written[n].clear()
                await session.clear_session()
                clearing[n] -= 1
            elif roll < 0.04 and (item := await session.pop_item()):
                popped[n].append(item)

    async def prepare(n):
        """Sessions start at different distances from the trigger."""
        written[n] += itertools.chain(*itertools.islice(scripts[n], 1 + n % 3))
        await handles[n].add_items(written[n])

    if streamed:
        await _warm_up(side, next(scripts[0]), streamed)
    await together(partial(prepare, n) for n in range(sessions))
    end = time.perf_counter() + seconds
    callers = itertools.product(range(sessions), range(writers))
    figures = await meter.run(partial(converse, *caller) for caller in callers)
    return figures | await _count_lost(setting, handles, written, popped)


async def whole_turns(
    side,
    setting,
    *,
    sessions,
    turns,
    callers=1,
    tokens=0,
    model_seconds=0,
    compact_seconds=0,
    streamed=False,
):
    """Each turn reads a window that starts at `tokens`, calls the model and stores its reply."""
    setting.service.latency, setting.service.compact_latency = model_seconds, compact_seconds
    window, questions = traffic.window(tokens) if tokens else [], _questions()[-turns:]
    handles = [side.session(str(n)) for n in range(sessions)]
    written = [list(window) for _ in handles]
    for session in handles:
        await session.add_items(window)
    await _warm_up(side, window, streamed)
    meter = Meter(side, setting)

    async def converse(caller):
        await anyio.sleep(model_seconds * caller / callers)  # users do not arrive in step
        for n, question in itertools.product(range(caller, sessions, callers), questions):
            written[n] += await meter.answer(handles[n], question, streamed)

    figures = await meter.run(partial(converse, caller) for caller in range(callers))
    return figures | await _count_lost(setting, handles, written)
