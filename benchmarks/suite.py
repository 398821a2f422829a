"""The rows of the comparison, and how one measurement is taken."""

import logging
import resource
import tempfile
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import agents
import anyio

from benchmarks import sides
from benchmarks.canned import CannedService
from benchmarks.proxy import delaying_proxy
from benchmarks.server import serving
from benchmarks.sides import OURS, POSTGRES_PEER, SIDES, SQLITE_PEER, Setting
from benchmarks.workloads import interleave, read_and_append, whole_turns
from tests.support.postgres import Server

ROUND_TRIP_SECONDS = 0.002


@dataclass(frozen=True)
class Row:
    title: str
    workload: Callable
    size: dict
    quick: dict
    sides: tuple[str, ...]
    """The first is ours and the second the peer."""
    by: str = "turns_per_second"
    """The figure that the lead is taken from."""
    postgres: str | None = None
    """Near or far. None means SQLite."""
    trigger_items: int | None = None
    equal_compactions: bool = False
    least_runs: int = 1
    """Of each side, however long they take."""
    transport: str | None = None
    """The client's, if the service is another process. Both sides get the same."""


_CHATS = Row(
    "Streamed turns under heavy interleaving",
    interleave,
    {"sessions": 400, "writers": 1, "seconds": 8, "compact_seconds": 1, "streamed": True},
    {"sessions": 3, "seconds": 0.1, "compact_seconds": 0.02},
    (OURS, SQLITE_PEER),
    trigger_items=10,
    equal_compactions=True,
)

ROWS = {
    "stream": replace(_CHATS, least_runs=2),
    # A paced turn lasts four seconds, so 400 sessions would not keep the faster side busy.
    "socket": replace(
        _CHATS,
        title="Streamed turns over a socket, with aiohttp",
        size=_CHATS.size | {"sessions": 800},
        transport="aiohttp",
    ),
    "socket-httpx": replace(
        _CHATS, title="Streamed turns over a socket, default transport", transport="httpx"
    ),
    "stream-turn": Row(
        "A streamed turn on 20,000 tokens",
        whole_turns,
        {"sessions": 20, "callers": 20, "turns": 10, "tokens": 20_000, "streamed": True},
        {"sessions": 2, "callers": 2, "turns": 1, "tokens": 2_000},
        (OURS, SQLITE_PEER),
        by="processor_ms",
        least_runs=2,
    ),
    "run": Row(
        "AgentSession.run on 60,000 tokens",
        whole_turns,
        {"sessions": 3, "turns": 40, "tokens": 60_000},
        {"sessions": 1, "turns": 2, "tokens": 2_000},
        (OURS, SQLITE_PEER),
        by="processor_ms",
        least_runs=2,
    ),
    "respond": Row(
        "respond on 60,000 tokens",
        whole_turns,
        {"sessions": 3, "turns": 40, "tokens": 60_000},
        {"sessions": 1, "turns": 2, "tokens": 2_000},
        (sides.RESPOND, SQLITE_PEER),
        by="processor_ms",
        least_runs=2,
    ),
    "many": Row(
        "1,000 sessions, SQLite",
        read_and_append,
        {"sessions": 1_000, "writers": 1, "turns": 10},
        {"sessions": 10, "turns": 2},
        (OURS, SQLITE_PEER, sides.TRIO, sides.JSON_CEILING),
    ),
    "postgres": Row(
        "400 sessions, PostgreSQL",
        read_and_append,
        {"sessions": 400, "writers": 1, "turns": 10},
        {"sessions": 10, "turns": 2},
        (OURS, POSTGRES_PEER),
        postgres="near",
    ),
    "heavy": Row(
        "Appends under heavy interleaving",
        interleave,
        {"sessions": 500, "writers": 4, "seconds": 8, "compact_seconds": 1},
        {"sessions": 5, "seconds": 0.2, "compact_seconds": 0.02},
        (sides.WIDE, SQLITE_PEER),
        trigger_items=10,
        equal_compactions=True,
    ),
    "single": Row(
        "One caller, SQLite",
        read_and_append,
        {"sessions": 1, "writers": 1, "turns": 100},
        {"turns": 5},
        (OURS, SQLITE_PEER),
    ),
    "far-single": Row(
        "One caller, PostgreSQL 2 ms away",
        read_and_append,
        {"sessions": 1, "writers": 1, "turns": 40},
        {"turns": 3},
        (OURS, POSTGRES_PEER),
        postgres="far",
    ),
    "stall": Row(
        "Whole runs, 50 ms model, 2 s compactor",
        whole_turns,
        {"sessions": 4, "callers": 4, "turns": 55, "model_seconds": 0.05, "compact_seconds": 2},
        {"sessions": 1, "turns": 12, "model_seconds": 0, "compact_seconds": 0.01},
        (OURS, SQLITE_PEER),
        by="p99_ms",
        trigger_items=10,
    ),
}


@contextmanager
def postgres_urls(names):
    """By each row's `postgres`. The server starts only if one of these rows needs it."""
    if not any(ROWS[name].postgres for name in names):
        yield {}
        return
    with Server.throwaway() as server, delaying_proxy(server.port, ROUND_TRIP_SECONDS) as port:
        yield {"near": server.url, "far": server.url.replace(f":{server.port}/", f":{port}/")}


def quieten():
    agents.set_tracing_disabled(True)
    logging.getLogger("coordinator").setLevel(logging.ERROR)  # some rows never ask the policy
    logging.getLogger("openai.agents").setLevel(logging.CRITICAL)  # refusals are counted instead


def measure(row_name, side_name, quick, urls, profiler=None):
    quieten()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the peer needs them
    row = ROWS[row_name]

    service = CannedService(remembers=row.trigger_items is not None)
    reached = (
        serving(service, row.transport, paced=not quick) if row.transport else nullcontext(service)
    )

    async def run(folder, service):
        url = urls.get(row.postgres)
        setting = Setting(Path(folder), url, service, row.trigger_items, profiler or nullcontext())
        async with SIDES[side_name](setting) as side:
            return await row.workload(side, setting, **row.size | (row.quick if quick else {}))

    with tempfile.TemporaryDirectory() as folder, reached as service:
        backend = "trio" if side_name == sides.TRIO else "asyncio"
        return anyio.run(run, folder, service, backend=backend)


def faults(name, runs, quick):
    """What makes a row's figures worthless, given the runs of each side."""
    row = ROWS[name]
    for side in row.sides:
        if side.startswith(OURS) and (lost := sum(run["lost"] for run in runs[side])):
            yield f"{side} lost {lost} items"
    if quick:
        return
    ours, peer = (median(run["compactions"] for run in runs[side]) for side in row.sides[:2])
    if (bool(ours), bool(peer)) != (row.trigger_items is not None,) * 2 or (
        row.equal_compactions and ours < peer
    ):
        yield f"the work is unequal: we applied {ours:g} compactions, and the peer {peer:g}"
