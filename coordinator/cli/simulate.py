"""`coordinator simulate`."""

import importlib.util
import time
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column

from coordinator import MissingExtra
from coordinator.cli.database import Json
from coordinator.cli.terminal import counted, out, print_json, progress, say, table

if TYPE_CHECKING:
    from coordinator.testing.simulation import Result


def simulate(
    seeds: Annotated[int, typer.Option(min=1, help="How many runs.")] = 200,
    first_seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same run.")] = 0,
    as_json: Json = False,
) -> None:
    """Run several hosts on one store, on virtual time and under faults, and check every guarantee.

    Stops at the first seed that fails, prints its trace and exits with status 1.
    """
    if importlib.util.find_spec("trio") is None:
        raise MissingExtra("trio")
    from coordinator.testing.simulation import run_seed, tabulate

    began = time.perf_counter()
    counts: Counter[str] = Counter()
    passed, failed = 0, None
    with progress() as bar:
        for seed in bar.track(range(first_seed, first_seed + seeds), description="simulating"):
            result = run_seed(seed)
            counts += result.counts
            if result.violations:
                failed = result
                break
            passed += 1
    seconds = time.perf_counter() - began

    if as_json:
        failure = failed and {
            "seed": failed.seed,
            "violation": str(failed.violations[0]),
            "trace": failed.trace(),
        }
        figures = {"first_seed": first_seed, "passed": passed, "seconds": round(seconds, 1)}
        print_json({**figures, "counts": tabulate(counts), "failure": failure})
    elif failed:
        _show_failure(failed)
    else:
        _show_counts(tabulate(counts))
        say(
            f"{counted(passed, 'seed')} passed in {seconds:.1f} s, from seed {first_seed}.", "green"
        )
    if failed:
        raise typer.Exit(1)


def _show_counts(sections: dict[str, dict[str, int]]) -> None:
    for title, counts in sections.items():
        rows = table(Column(title, min_width=34), Column("times", justify="right", min_width=9))
        for name, count in counts.items():
            rows.add_row(name, f"{count:,}")
        out.print(rows, "")


def _show_failure(result: "Result") -> None:
    say("tick host session", "bold")
    for line in result.trace():
        say(line)
    say(
        "u, p, t: user; a: assistant; d: developer; r: reasoning; c: call; o: output; S: summary\n"
        "u1'2: changed by a filter; o02: long; o02~: cut short; n0: a notice of what is left out\n"
        "x3: a result made up for c3",
        "dim",
    )
    say(f"Seed {result.seed} failed. {result.violations[0]}", "red")
    say(f"To repeat it: coordinator simulate --seeds 1 --first-seed {result.seed}")
