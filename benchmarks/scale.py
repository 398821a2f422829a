"""How cost grows with sessions, transcripts and windows. Ours alone; each returns named figures."""

import gc
import os
import statistics
import time
from functools import partial

import anyio

from benchmarks.workloads import exchange, together
from coordinator import Coordinator, Limits, Policy, Summary
from coordinator.stress import footprint

LARGE = int(os.environ.get("COORDINATOR_BENCHMARK_LARGE", "250000"))
"""How many sessions or items are a great many. A million adds about four minutes to `--all`."""


class Instant:
    """A compactor that costs nothing, so that all the time measured is ours."""

    def __init__(self, max_input_tokens=None):
        self.max_input_tokens = max_input_tokens

    async def compact(self, items):
        return Summary([{"role": "assistant", "content": "summary"}])


def resident_bytes():
    gc.collect()
    return footprint.resident_bytes()


async def median_ms(call, times=21, before=None):
    samples = []
    for _ in range(times):
        if before is not None:
            await before()
        began = time.perf_counter()
        await call()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples) * 1e3


async def touch(host, names):
    async def work():
        for name in names:
            await host.session(str(name)).add_items([{"role": "user", "content": "hello"}])

    await together([work] * 1_000)


async def live_sessions(path, shrink):
    count = 100_000 // shrink
    async with Coordinator(path, limits=Limits(live_sessions=count)) as host:
        await host.session("0").get_items()
        memory, files = resident_bytes(), footprint.descriptors()
        await touch(host, iter(range(count)))
        assert host.stats().live_sessions == count
        return {
            f"{count:,} live sessions: KB each": (resident_bytes() - memory) / count / 1e3,
            f"{count:,} live sessions: further file descriptors": footprint.descriptors() - files,
        }


async def many_sessions(path, shrink):
    figures, done = {}, 0
    async with Coordinator(path) as host:
        for count in (100_000 // shrink, LARGE // shrink):
            await touch(host, iter(range(done, count)))
            figures[f"{count:,} sessions touched, default limits: MB resident"] = (
                resident_bytes() / 1e6
            )
            done = count
    return figures


async def long_transcripts(path, shrink):
    figures = {}
    for length in (100, 10_000, LARGE) if shrink == 1 else [100]:
        for name, value in (await _long_transcript(path, length)).items():
            figures[f"{length:,} items: {name}"] = value
    return figures


async def _long_transcript(path, length):
    def host(**limits):
        policy = Policy(trigger_tokens=10**12)
        return Coordinator(path, compactor=Instant(), policy=policy, limits=Limits(**limits))

    pair = [{"role": "user", "content": "q" * 60}, {"role": "assistant", "content": "a" * 60}]
    async with host() as filling:
        session = filling.session(str(length))
        for start in range(0, length, 1_000):
            await session.add_items(pair * (min(1_000, length - start) // 2))
        figures = {
            "append, ms": await median_ms(partial(session.add_items, pair)),
            "trigger decision, ms": await median_ms(partial(session.compact, force=False)),
        }
    async with host() as waking:
        session, other, slowest = waking.session(str(length)), waking.session("other"), 0.0
        async with anyio.create_task_group() as tasks:
            wake = tasks.start_soon(session.status)
            while not slowest or wake.status.name == "PENDING":
                slowest = max(slowest, await median_ms(partial(other.add_items, pair), times=1))
        figures["slowest write elsewhere while it wakes unfolded, ms"] = slowest
        await session.compact()
        await session.add_items(pair * 10)
    async with host(live_bytes=1) as sleepy:
        figures["wake once folded, ms"] = await median_ms(sleepy.session(str(length)).get_items)
    return figures


async def longest_hold_ms(call):
    """The longest that a task which only sleeps is kept waiting."""
    longest = 0.0

    async def tick():
        nonlocal longest
        while True:
            began = time.perf_counter()
            await anyio.sleep(0.001)
            longest = max(longest, time.perf_counter() - began)

    gc.collect()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick)
        await anyio.sleep(0.002)
        await call()
        await anyio.sleep(0.002)
        tasks.cancel_scope.cancel()
    return longest * 1e3


async def large_window(path, shrink):
    def message(n):
        part = {"type": "output_text", "text": f"{n} é" + "x" * 3_900, "annotations": []}
        return {
            "type": "message",
            "id": f"msg_{n}",
            "role": ("user", "assistant")[n % 2],
            "content": [part],
        }

    items = [message(n) for n in range(5_000 // shrink)]
    policy = Policy(trigger_tokens=None)

    async def turn(session, change=lambda sent: sent, output=()):
        async with session.turn("q") as turn:
            await turn.record({"output": [*exchange(0)[1:], *output]}, sent=change(turn.input))

    async with Coordinator(path) as host:
        holds = {"add_items": await longest_hold_ms(partial(host.session("s").add_items, items))}
    async with Coordinator(path, compactor=Instant(), policy=policy) as host:
        session = host.session("s")
        summary = {"type": "compaction", "encrypted_content": "x"}
        calls = {
            "wake": session.status,
            "get_items": session.get_items,
            "transcript": session.transcript,
            "export": session.export,
            "turn": partial(turn, session),
            "compact": session.compact,
            "undo": session.undo_compaction,
            "server-side compaction": partial(turn, session, output=[summary]),
            "pop past it": session.pop_item,
            "filtered turn": partial(turn, session, lambda sent: sent[1:]),
            "add_items with a key": partial(session.add_items, items, key="k"),
            "clear": session.clear_session,
        }
        for name, call in calls.items():
            holds[name] = await longest_hold_ms(call)
    return {f"{len(items):,} items of 4 KB: loop held by {n}, ms": ms for n, ms in holds.items()}


MEASURES = (live_sessions, many_sessions, long_transcripts, large_window)
