import ast
import importlib.util
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from coordinator import MissingExtra
from coordinator.cli.simulate import simulate
from coordinator.core import phases
from coordinator.testing import simulation
from coordinator.testing.simulation import run_seed, tabulate

SEEDS, MOST_SEEDS = 150, 1_000


def command(*arguments):
    app = typer.Typer()
    app.command()(simulate)
    return CliRunner().invoke(app, arguments)


def test_the_fixed_seeds_pass_and_reach_every_fault_and_rare_branch():
    """Any change to the library changes the runs, so the rarest branch may take more seeds."""
    counts = Counter()
    for seed in range(MOST_SEEDS):
        result = run_seed(seed)
        if result.violations:
            pytest.fail("\n".join([f"seed {seed}: {result.violations[0]}", *result.trace()]))
        counts += result.counts
        rows = [row for section in tabulate(counts).values() for row in section.items()]
        if not (unreached := [name for name, count in rows if not count]) and seed >= SEEDS:
            break
    assert unreached == []


def test_a_seed_gives_the_same_run_in_another_process():
    script = (
        "import json; from coordinator.testing.simulation import run_seed;"
        "print(json.dumps([run_seed(seed).history.trace() for seed in reversed(range(12))]))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "random"}
    there = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
    here = [run_seed(seed).history.trace() for seed in range(12)]
    assert here == there[::-1]
    assert len(set(map(tuple, here))) == 12


def test_the_checker_imports_nothing_of_the_library_but_its_errors():
    package, folder = simulation.__name__, Path(simulation.__file__).parent
    unread, imported = ["checker"], set()
    while unread:
        for node in ast.walk(ast.parse((folder / f"{unread.pop()}.py").read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{package}."):
                unread.append(node.module.removeprefix(f"{package}."))
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
    assert {name.split(".")[1] for name in imported if name.startswith("coordinator")} == {"errors"}


def test_the_simulation_needs_no_framework():
    script = "import sys, coordinator.testing.simulation; sys.exit('agents' in sys.modules)"
    subprocess.check_call([sys.executable, "-c", script])


def test_the_command_prints_counts():
    ran = command("--seeds", "3", "--first-seed", "5")
    assert ran.exit_code == 0
    assert "3 seeds passed" in ran.output
    assert "takeover of an expired lease" in ran.output

    report = json.loads(command("--seeds", "1", "--first-seed", "5", "--json").output)
    assert (report["passed"], report["failure"]) == (1, None)
    assert report["counts"] == tabulate(run_seed(5).counts)


def test_a_failure_prints_a_short_trace_and_a_seed_that_repeats_it(monkeypatch):
    monkeypatch.setattr(phases, "void", lambda state, changed=None: False)
    ran = command("--json")
    failure = json.loads(ran.output)["failure"]
    assert ran.exit_code == 1
    assert 0 < len(failure["trace"]) <= 40

    again = command("--seeds", "1", "--first-seed", str(failure["seed"]))
    assert again.exit_code == 1
    assert f"Seed {failure['seed']} failed. {failure['violation']}" in again.output
    assert failure["trace"][-1] in again.output


def test_the_command_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(MissingExtra, match="trio"):
        simulate()
