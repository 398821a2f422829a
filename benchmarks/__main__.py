import argparse
import gc
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import anyio

from benchmarks import breadth, report, scale
from benchmarks.suite import ROWS, measure
from tests.postgres import Server, free_port

SOLO = {"scale": scale.MEASURES, "breadth": breadth.MEASURES}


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
    """The sides of a row take turns, so that a slow minute is slow for all of them."""
    runs = {name: {side: [] for side in ROWS[name].sides} for name in names}
    with Server.throwaway() as postgres, redis_url() as redis:
        for name, sides in runs.items():
            print(ROWS[name].title, file=sys.stderr)
            for _ in range(1 if quick else rounds or ROWS[name].rounds):
                for side, results in sides.items():
                    enough = time.monotonic() + (0 if quick else ROWS[name].seconds_per_side)
                    while True:
                        results.append(apart(measure, name, side, quick, postgres.url, redis))
                        if time.monotonic() >= enough:
                            break
    return runs


def main():
    parts = [*ROWS, *SOLO]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, help="turns that each side takes (default: 3 or 21)")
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
