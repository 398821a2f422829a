"""The rows of the comparison, and how one measurement is taken."""

import logging
import resource
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import agents
import anyio

from benchmarks import workloads
from benchmarks.sides import SIDES, Setting

OURS, OFF, PEER = "coordinator", "coordinator, compaction off", "SDK SQLiteSession"


@dataclass(frozen=True)
class Row:
    title: str
    workload: Callable
    size: dict
    quick: dict
    sides: tuple[str, ...]
    """The first is ours and the second the peer."""
    by_latency: bool = False
    trigger_items: int | None = None


ROWS = {
    "many": Row(
        "1,000 sessions, SQLite",
        workloads.read_and_append,
        {"sessions": 1_000, "writers": 1, "turns": 10},
        {"sessions": 10, "turns": 2},
        (OURS, PEER, "coordinator, trio", "SDK RedisSession", "ceiling: bare group commit"),
    ),
    "shared": Row(
        "32 writers on one session",
        workloads.read_and_append,
        {"sessions": 1, "writers": 32, "turns": 10},
        {"turns": 2},
        (OURS, PEER),
    ),
    "single": Row(
        "One session, one caller",
        workloads.read_and_append,
        {"sessions": 1, "writers": 1, "turns": 100},
        {"turns": 5},
        (OURS, PEER),
    ),
    "postgres": Row(
        "400 sessions, PostgreSQL",
        workloads.read_and_append,
        {"sessions": 400, "writers": 1, "turns": 10},
        {"sessions": 10, "turns": 2},
        ("coordinator, PostgreSQL", "SDK SQLAlchemySession"),
    ),
    "runner": Row(
        "50 sessions through Runner.run",
        workloads.through_runner,
        {"sessions": 50, "turns": 20},
        {"sessions": 3, "turns": 2},
        (OURS, PEER, "ceiling: in-memory list"),
    ),
    "heavy": Row(
        "Heavy interleaving",
        workloads.interleave,
        {"sessions": 1_000, "writers": 4, "seconds": 8},
        {"sessions": 5, "seconds": 0.2},
        (OURS, PEER, OFF, "coordinator, 1,000 slots"),
        trigger_items=10,
    ),
    "write": Row(
        "A write during a 2 s compaction",
        workloads.write_during_compaction,
        {"seconds": 2},
        {"seconds": 0.1},
        (OURS, PEER, OFF),
        by_latency=True,
        trigger_items=10,
    ),
    "stall": Row(
        "Runner.run, 50 ms model, 2 s compactor",
        workloads.through_runner,
        {"sessions": 10, "turns": 30, "model_seconds": 0.05, "compact_seconds": 2},
        {"sessions": 2, "turns": 11, "model_seconds": 0, "compact_seconds": 0.05},
        (OURS, PEER, OFF),
        by_latency=True,
        trigger_items=10,
    ),
}


def measure(row_name, side_name, quick, postgres_url="", redis_url=""):
    """Run in a process of its own, so that no side inherits another's heap."""
    agents.set_tracing_disabled(True)
    logging.getLogger("coordinator").setLevel(logging.ERROR)  # some rows never ask the policy
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the peer needs them
    row = ROWS[row_name]

    async def run(folder):
        setting = Setting(Path(folder), postgres_url, redis_url, trigger_items=row.trigger_items)
        async with SIDES[side_name](setting) as side:
            return await row.workload(side, setting, **row.size | (row.quick if quick else {}))

    with tempfile.TemporaryDirectory() as folder:
        figures = anyio.run(run, folder, backend="trio" if "trio" in side_name else "asyncio")
    if row.trigger_items and side_name != OFF and not quick:
        assert figures["compactions"], f"{side_name} never compacted, so the row shows nothing"
    return figures
