"""Each feature through each interface, on a small and a large session. Ours alone."""

import itertools
import json
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from functools import partial

import agents

from benchmarks import traffic
from benchmarks.canned import MODEL, CannedService
from benchmarks.interfaces import INTERFACES, opened
from benchmarks.scale import Instant, median_ms
from benchmarks.turns import OPTIONS, apis
from benchmarks.workloads import exchange
from coordinator import Coordinator, OpenAICompactor, SummaryCompactor
from coordinator.agents import AgentSession
from coordinator.testing import SimulatedService


async def features(path, shrink):
    rows = {}
    counts = (20, 2_000) if shrink == 1 else (20,)
    median = partial(median_ms, times=7 if shrink == 1 else 1)
    for count, interface in itertools.product(counts, INTERFACES):
        db = path.with_name(f"{interface}-{count}")
        async with AsyncExitStack() as stack:
            host = await opened(stack, interface, db, **OPTIONS)
            figures = await _history(host, count, median) | await _turns(host, count, median)
            figures |= await _sdk(host if interface == "async" else host.inner, count, median)
        for name, ms in figures.items():
            rows.setdefault(f"{name}, ms", {})[f"{count:,} items, {interface}"] = ms
    return rows


async def _history(host, count, median):
    session, copy, items = host.session("s"), host.session("copy"), traffic.history(count)
    fill, middle = partial(session.add_items, items), []

    async def refill():
        await session.clear_session()
        await fill()
        middle[:] = [(await session.originals(limit=count // 2))[0].id]

    return {
        "clear_session": await median(session.clear_session, before=refill),
        "delete": await median(session.delete, before=refill),
        "add_items": await median(fill, before=session.clear_session),
        "erase in the middle": await median(lambda: session.erase(*middle), before=refill),
        "truncate the later half": await median(lambda: session.truncate(*middle), before=refill),
        "search, the first": await median(partial(session.search, "the capital"), before=refill),
        "search, later ones": await median(partial(session.search, "the capital")),
        "get_items": await median(session.get_items),
        "transcript, a page of 50": await median(
            partial(session.transcript, start=count // 2, limit=50)
        ),
        "originals, a page of 50": await median(partial(session.originals, limit=50)),
        "originals, all": await median(session.originals),
        "set_metadata": await median(lambda: session.set_metadata({"seen": time.time()})),
        "metadata": await median(session.metadata),
        "fork": await median(partial(session.fork, "copy"), before=copy.delete),
        "export": await median(session.export),
        "compact": await median(session.compact, before=session.undo_compaction),
        "undo_compaction": await median(session.undo_compaction, before=session.compact),
        "pop_item": await median(session.pop_item),
    }


async def _turns(host, count, median):
    figures = {}

    async def turn(session, reply):
        async with session.turn("q") as turn:
            await turn.record(reply, sent=turn.input)

    async def follow(session, items):
        items += exchange(len(items))
        await session.follow(items)

    async def follow_edit(session, items):
        items[-2] = exchange(time.time())[0]
        await session.follow(items)

    for name, api in apis().items():
        session, followed, items = host.session(name), host.session(f"{name} 2"), api.history(count)
        await session.add_items(items)
        reply = await api.respond(session)
        figures |= {
            f"{name}: turn and record": await median(partial(turn, session, reply)),
            f"{name}: follow, the first": await median(
                partial(followed.follow, items), before=followed.delete
            ),
            f"{name}: follow one more turn": await median(partial(follow, followed, items)),
            f"{name}: follow an edit": await median(partial(follow_edit, followed, items)),
        }
    return figures


async def _sdk(host, count, median):
    model = agents.OpenAIResponsesModel(MODEL, CannedService().client())
    agent, session = agents.Agent("assistant", model=model), AgentSession("sdk", host)
    await session.add_items(traffic.history(count))
    await session.run(agent, "q")
    return {
        "AgentSession.get_items": await median(session.get_items),
        "AgentSession.run": await median(partial(session.run, agent, "q")),
        "Runner.run(session=)": await median(
            partial(agents.Runner.run, agent, "q", session=session)
        ),
    }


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
    samples = traffic.conversations()
    lines = ({"session_id": str(n), "items": samples[n % len(samples)]} for n in range(count))
    source.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    size = f"{count:,} sessions, {source.stat().st_size / 1e6:.0f} MB"
    commands = {
        f"import, {size}": ("import", source),
        f"export, {size}": ("export", path.with_name("out")),
        f"sessions, {count:,} sessions": ("sessions",),
        "show": ("show", "0"),
        "search": ("search", "0", "the capital"),
        "fork": ("fork", "0", "copy"),
        "erase": ("erase", "copy", 1, "--yes"),
        "delete --prefix, over half of them": ("delete", "--prefix", "1", "--yes"),
    }
    chosen = itertools.islice(commands.items(), None if shrink == 1 else 1)  # start-up is slow
    return {f"coordinator {name}, s": seconds(*words, "--db", path) for name, words in chosen}


MEASURES = (features, piecewise, command_line)
