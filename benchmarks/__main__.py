import argparse
import gc
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import anyio

from benchmarks import breadth, report, scale
from benchmarks.suite import ROWS, measure
from tests.postgres import Server, free_port

SOLO = {"scale": scale.MEASURES, "breadth": breadth.MEASURES}
SECONDS_PER_ROUND = 2


def apart(function, *arguments):
    # A forked process copies its heap at its first collection, which must not be timed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), gc.collect) as process:
        return process.submit(function, *arguments).result()


def measure_solo(function, quick):
    with tempfile.TemporaryDirectory() as folder:
        return anyio.run(function, Path(folder) / "db", 100 if quick else 1)


@contextmanager
def redis_url():
    port = free_port()
    options = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always"
    command = ["redis-server", *options.split(), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            next(line for line in server.stdout if "Ready to accept" in line)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


def compare(names, rounds, quick):
    runs = {name: {side: [] for side in ROWS[name].sides} for name in names}
    with Server.throwaway() as postgres, redis_url() as redis:
        for name, sides in runs.items():
            print(ROWS[name].title, file=sys.stderr)
            for _ in range(1 if quick else rounds):
                for side in take_turns(sides, 0 if quick else SECONDS_PER_ROUND):
                    sides[side].append(apart(measure, name, side, quick, postgres.url, redis))
    return runs


def take_turns(sides, seconds):
    """The sides in rotation, so that a slow minute is slow for all, until each has had its time.

    Short runs are the noisy ones, and so get repeated the most.
    """
    line = deque((side, 0.0) for side in sides)
    while line:
        side, used = line.popleft()
        began = time.monotonic()
        yield side
        if (used := used + time.monotonic() - began) < seconds:
            line.append((side, used))


def main():
    parts = [*ROWS, *SOLO]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(ROWS))
    parser.add_argument(
        "--all", dest="only", action="store_const", const=parts, help="scale and breadth too"
    )
    parser.add_argument("--rounds", type=int, default=2, help="of the comparison (default: 2)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes; checks only correctness")
    parser.add_argument("--out", type=Path, help="a folder for the JSON, the tables and the chart")
    options = parser.parse_args()

    rows = [name for name in options.only if name in ROWS]
    results = {"setup": report.setup(), "rows": {}, "solo": {}}
    if options.out and (saved := options.out / "results.json").exists():
        results = json.loads(saved.read_text()) | {"setup": results["setup"]}
    if rows:
        results["rows"] |= compare(rows, options.rounds, options.quick)
    for part in (name for name in options.only if name in SOLO):
        results["solo"][part] = {}
        for function in SOLO[part]:
            results["solo"][part] |= apart(measure_solo, function, options.quick)

    if not options.quick:
        print(report.tables(results))
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        (options.out / "results.md").write_text(report.tables(results))
        report.chart(results, options.out / "chart.svg")
    lost = sum(
        run["lost"]
        for sides in results["rows"].values()
        for side, runs in sides.items()
        if side.startswith("coordinator")
        for run in runs
    )
    print(f"coordinator lost {lost} items in {len(rows)} workloads")
    return 1 if lost else 0


if __name__ == "__main__":
    sys.exit(main())
