"""Each feature through each interface, on a small and a large session. Ours alone."""

import json
import subprocess
import sys
import time
from functools import partial

import agents

from benchmarks.canned import MODEL, CannedService
from benchmarks.scale import Instant, median_ms
from benchmarks.traffic import conversations, history
from benchmarks.workloads import exchange
from coordinator import Coordinator, OpenAICompactor, Policy, SummaryCompactor
from coordinator.agents import AgentSession
from coordinator.blocking import BlockingCoordinator
from coordinator.testing import SimulatedService


async def features(path, shrink):
    agents.set_tracing_disabled(True)
    figures = {}
    for count in (20, 2_000 // min(shrink, 50)):
        for name, ms in (await _features(path, history(count))).items():
            figures[f"{name}, {count:,} items, ms"] = ms
    return dict(sorted(figures.items(), key=lambda row: row[0].partition(",")[0]))


async def _features(path, items):
    agent = agents.Agent(
        name="assistant", model=agents.OpenAIResponsesModel(MODEL, CannedService().client())
    )
    options = {"compactor": Instant(), "policy": Policy(trigger_tokens=None)}
    median = partial(median_ms, times=7)
    async with Coordinator(path, **options) as host:
        session = host.session("s")

        async def turn():
            async with session.turn("q") as turn:
                await turn.record({"output": exchange(0)[1:]}, sent=turn.input)

        fill = partial(session.add_items, items)
        figures = {
            "clear_session": await median(session.clear_session, before=fill),
            "add_items": await median(fill, before=session.clear_session),
            "get_items": await median(session.get_items),
            "transcript page of 50": await median(
                partial(session.transcript, start=len(items) // 2, limit=50)
            ),
            "export": await median(session.export),
            "compact": await median(session.compact, before=session.undo_compaction),
            "undo_compaction": await median(session.undo_compaction, before=session.compact),
            "turn": await median(turn),
            "pop_item": await median(session.pop_item, before=turn),
            "AgentSession.get_items": await median(AgentSession("s", host).get_items),
            "AgentSession.add_items": await median(
                partial(AgentSession("other", host).add_items, items)
            ),
            "Runner.run": await median(
                partial(agents.Runner.run, agent, "q", session=AgentSession("s", host))
            ),
        }
    with BlockingCoordinator(path, **options) as blocking:
        handle = blocking.session("s")

        async def read():
            handle.get_items()

        async def blocking_turn():
            with handle.turn("q") as turn:
                turn.record({"output": exchange(0)[1:]}, sent=turn.input)

        figures["blocking get_items"] = await median(read)
        figures["blocking turn"] = await median(blocking_turn)
    return figures


async def piecewise(path, shrink):
    """Only `Instant` is ours alone. The others add the client and the simulated service, whose
    summaries grow with all that they have folded."""
    figures = {}
    plans = {Instant: (10, 100, 1_000), OpenAICompactor: (10, 20, 40), SummaryCompactor: (5, 10)}
    for make, sizes in plans.items():
        for times in sizes if shrink == 1 else [2]:
            service = SimulatedService(compact_context_tokens=12_000, retain="none", history=1)
            arguments = () if make is Instant else (service.client(), "m")
            compactor = make(*arguments, max_input_tokens=10_000)
            async with Coordinator(":memory:", compactor=compactor) as host:
                session = host.session("s")
                await session.add_items(exchange("warm up"))
                await session.compact()
                await session.add_items([i for n in range(times * 40) for i in exchange(n)])
                name = f"{make.__name__} folds {times}x its context, ms"
                figures[name] = await median_ms(session.compact, times=1)
    return figures


async def command_line(path, shrink):
    def seconds(*arguments):
        began = time.perf_counter()
        command = [sys.executable, "-m", "coordinator", *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - began

    count, source = 2_000 // min(shrink, 100), path.with_name("source.jsonl")
    samples = conversations()
    lines = ({"session_id": str(n), "items": samples[n % len(samples)]} for n in range(count))
    source.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    size = f"{count:,} sessions, {source.stat().st_size / 1e6:.0f} MB"
    return {
        "coordinator --help, s": seconds("--help"),
        f"coordinator import, {size}, s": seconds("import", source, "--db", path),
        f"coordinator export, {size}, s": seconds("export", path.with_name("out"), "--db", path),
        f"coordinator sessions, {count:,} sessions, s": seconds("sessions", "--db", path),
        "coordinator show, s": seconds("show", "0", "--db", path),
    }


MEASURES = (features, piecewise, command_line)
