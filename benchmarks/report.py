"""The results as Markdown tables and a chart."""

import json
import os
import platform
import re
import sqlite3
import subprocess
import sys
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from statistics import median

from benchmarks import traffic
from benchmarks.suite import ROWS
from tests.support.postgres import find_program

_BY = {"turns_per_second": "", "processor_ms": ", by processor time", "p99_ms": ", by p99"}
_COLUMNS = {
    "processor_ms": "Processor ms a turn",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "first_delta_ms": "To the first delta, p50 ms",
    "p99_gap_ms": "Between deltas, p99 ms",
    "compactions": "Compactions applied",
}
_LIBRARIES = ("openai-agents", "openai", "aiohttp", "anyio", "trio", "psycopg")


def setup():
    def program_version(program):
        said = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
        return re.search(r"\d+(\.\d+)+", said)[0]

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cores": os.cpu_count(),
        "processor": processor[1] if processor else platform.machine(),
        "Python": platform.python_version(),
        "SQLite": sqlite3.sqlite_version,
        "PostgreSQL": program_version(find_program("postgres")),
        **{name: version(name) for name in _LIBRARIES},
        "items": "recorded" if traffic.FOLDER else "generated",
    }


def load(folder):
    """The results to add to. Figures from another setup do not belong in one table with ours."""
    results = {"setup": setup(), "rows": {}, "solo": {}}
    if folder and (path := folder / "results.json").exists():
        if (saved := json.loads(path.read_text()))["setup"] == results["setup"]:
            rows = saved["rows"].items()
            same = {name: r for name, r in rows if name in ROWS and tuple(r) == ROWS[name].sides}
            return saved | {"rows": same}
        print(f"replacing {path}, which comes from another setup", file=sys.stderr)
    return results


def save(results, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "results.md").write_text(tables(results))


def _in_order(results):
    return [(name, results["rows"][name]) for name in ROWS if name in results["rows"]]


def middle(runs, figure):
    return median(run[figure] for run in runs)


def lead(name, sides, other):
    """How many times better we are than `other`, by the row's own measure."""
    row = ROWS[name]
    ratio = middle(sides[row.sides[0]], row.by) / middle(sides[other], row.by)
    return ratio if row.by == "turns_per_second" else 1 / ratio


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def tables(results):
    lines = [
        "# Benchmark results",
        "",
        "Written by `python -m benchmarks`. The model is simulated.",
        "",
    ]
    lines += ["; ".join(f"{name} {value}" for name, value in results["setup"].items()) + ".", ""]
    for name, sides in _in_order(results):
        row = ROWS[name]
        columns = {key: title for key, title in _COLUMNS.items() if key in sides[row.sides[0]][0]}
        lines += [
            f"## {row.title}",
            "",
            f"| Side | Turns/s (least to most) | {' | '.join(columns.values())} "
            f"| Lost | Our lead{_BY[row.by]} |",
            "|---|" + "--:|" * (len(columns) + 3),
        ]
        for side, runs in sides.items():
            rates = [run["turns_per_second"] for run in runs]
            cells = [
                side,
                f"{number(median(rates))} ({number(min(rates))} to {number(max(rates))})",
                *(number(middle(runs, figure)) for figure in columns),
                number(max(run["lost"] for run in runs)),
                "" if side == row.sides[0] else f"{number(lead(name, sides, side))}x",
            ]
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    for part, figures in results["solo"].items():
        lines += [f"## {part.title()}", "", *solo_tables(figures)]
    return "\n".join(lines)


def solo_tables(figures):
    """A figure is a number, or a row of numbers by column. Neighbouring rows share a table."""
    rows = ((name, v if isinstance(v, dict) else {"Value": v}) for name, v in figures.items())
    for columns, group in groupby(rows, lambda row: list(row[1])):
        yield f"| Measure | {' | '.join(columns)} |"
        yield "|---|" + "--:|" * len(columns)
        for name, cells in group:
            yield f"| {name} | {' | '.join(map(number, cells.values()))} |"
        yield ""


def chart(results, path):
    from matplotlib.figure import Figure

    rows = {name: sides for name, sides in _in_order(results) if ROWS[name].by != "p99_ms"}
    leads = [lead(name, sides, ROWS[name].sides[1]) for name, sides in rows.items()]
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([ROWS[name].title for name in rows], leads, color="#2a6f97")
    axes.bar_label(bars, [f"{value:.1f}x" for value in leads], padding=3)
    axes.axvline(1, color="#888888", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed, as a multiple of openai-agents (simulated model)")
    figure.savefig(path, metadata={"Date": None})
