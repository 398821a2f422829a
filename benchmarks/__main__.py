import argparse
import cProfile
import gc
import importlib
import multiprocessing
import pstats
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import anyio

from benchmarks import report
from benchmarks.suite import ROWS, faults, measure, postgres_urls, quieten

SOLO = ("scale", "isolation", "breadth", "turns", "replay", "recall", "frameworks")
"""Modules with a list of MEASURES. Each is imported in its own process, since some are large."""
SECONDS_PER_ROUND = 3


def apart(function, *arguments):
    """In a process of its own, so that nothing inherits another's heap."""
    # A forked process copies its heap at its first collection, which must not be timed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), gc.collect) as process:
        return process.submit(function, *arguments).result()


def measures_of(name):
    part, _, only = name.partition(".")
    module = importlib.import_module(f"benchmarks.{part}")
    return [getattr(module, only)] if only else module.MEASURES


def measure_solo(function, quick):
    quieten()
    with tempfile.TemporaryDirectory() as folder:
        return anyio.run(function, Path(folder) / "db", 100 if quick else 1)


def measure_part(name):
    figures = {}
    for function in measures_of(name):
        figures |= apart(measure_solo, function, False)
    return figures


def check_part(name):
    """In this process, since the imports take longer than the work."""
    figures = {}
    for function in measures_of(name):
        gc.freeze()  # many measures collect before they start
        figures |= measure_solo(function, True)
    return figures


def compare(name, rounds, quick, urls):
    if quick:
        gc.freeze()  # which spares every collection the libraries' objects
        return {side: [measure(name, side, quick, urls)] for side in ROWS[name].sides}
    runs = {side: [] for side in ROWS[name].sides}
    for _ in range(rounds):
        for side in take_turns(runs, SECONDS_PER_ROUND, ROWS[name].least_runs):
            runs[side].append(apart(measure, name, side, quick, urls))
    return runs


def take_turns(sides, seconds, least_runs):
    """The sides in rotation, so that a slow minute is slow for all, until each has had its time.

    Short runs are the noisy ones, and so get repeated the most.
    """
    line = deque((side, 0.0, 1) for side in sides)
    while line:
        side, used, runs = line.popleft()
        began = time.monotonic()
        yield side
        if (used := used + time.monotonic() - began) < seconds or runs < least_runs:
            line.append((side, used, runs + 1))


def run_here(options):
    """One run in this process, where a profiler can see it."""
    [name], profiler = options.only, options.profile and cProfile.Profile()
    if name in ROWS:
        with postgres_urls([name]) as urls:
            figures = measure(name, options.side, options.quick, urls, profiler)
    else:
        figures, functions = {}, measures_of(name)
        with profiler or nullcontext():
            for function in functions:
                figures |= measure_solo(function, options.quick)
    if profiler:
        pstats.Stats(profiler).sort_stats(options.profile).print_stats(45)
    print("\n".join(report.solo_tables(figures)))


def run_all(options):
    results, problems = report.load(options.out), []
    with postgres_urls(name for name in options.only if name in ROWS) as urls:
        for name in options.only:
            began = time.monotonic()
            if name in ROWS:
                runs = results["rows"][name] = compare(name, options.rounds, options.quick, urls)
                problems += (f"{name}: {fault}" for fault in faults(name, runs, options.quick))
            else:
                part = name.partition(".")[0]
                figures = check_part(name) if options.quick else apart(measure_part, name)
                kept = results["solo"].get(part, {}) if part != name else {}
                results["solo"][part] = kept | figures
            print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
            if options.out:
                report.save(results, options.out)
    if options.out:
        report.chart(results, options.out / "chart.svg")
    if not options.quick:
        print(report.tables(results))
    return "\n".join(problems) or None


def part(name):
    if name not in ROWS and name.partition(".")[0] not in SOLO:
        raise ValueError(name)
    return name


def main():
    parts = [*ROWS, *SOLO]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        type=part,
        default=list(ROWS),
        metavar="PART",
        help=f"{', '.join(parts)}; or one measure, such as scale.large_window",
    )
    add("--all", dest="only", action="store_const", const=parts, help=f"{', '.join(SOLO)} too")
    add("--rounds", type=int, default=1, help="of the comparison (default: 1)")
    add("--quick", action="store_true", help="tiny sizes; checks only correctness")
    add("--out", type=Path, help="a folder for the JSON, the tables and the chart")
    add("--side", help="run one side of one row once, in this process: ours, peer or its name")
    add(
        "--profile",
        nargs="?",
        const="tottime",
        choices=["tottime", "cumtime"],
        help="the same under cProfile, which sees only the event loop's thread",
    )
    options = parser.parse_args()
    if options.quick and options.out:
        parser.error("--quick gives no figures to save")
    if not (options.side or options.profile):
        return run_all(options)
    if len(options.only) != 1 or options.out:
        parser.error("--side and --profile take --only with one part, and no --out")
    if row := ROWS.get(options.only[0]):
        nicknames = {None: row.sides[0], "ours": row.sides[0], "peer": row.sides[1]}
        options.side = nicknames.get(options.side, options.side)
        if options.side not in row.sides:
            parser.error(f"--side must be ours, peer or one of: {'; '.join(row.sides)}")
    return run_here(options)


if __name__ == "__main__":
    sys.exit(main())
