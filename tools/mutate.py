"""Mutate `core/` and `items/` with mutmut, in a copy of the tree, and list what survives.

    pip install mutmut
    python tools/mutate.py /tmp/mutants                 all of them
    python tools/mutate.py /tmp/mutants '*[37]'         a fifth: those whose numbers end in 3 or 7
    python tools/mutate.py /tmp/mutants --seeds 0       with the core's tests alone

The core's tests go first, and simulated seeds get what they leave. A second run in the same folder
keeps the results for the mutants that it does not name. `mutmut show NAME`, there, prints one.
"""

import argparse
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

SETTINGS = """
[tool.mutmut]
source_paths = ["coordinator"]
only_mutate = ["coordinator/core/*", "coordinator/items/*"]
pytest_add_cli_args_test_selection = ["tests"]
pytest_add_cli_args = ["--disable-plugin-autoload", "--assert=plain", "--tb=no"]
timeout_multiplier = 5.0
timeout_constant = 2.0
"""

SEEDS = """
from coordinator.testing.simulation import run_seed

def test_seeds():
    for seed in range({}):
        assert not run_seed(seed).violations
"""


def copy_tree(folder: Path, seeds: int) -> None:
    shutil.copytree(ROOT / "coordinator", folder / "coordinator", dirs_exist_ok=True)
    tests = folder / "tests"
    tests.mkdir(exist_ok=True)
    (tests / "__init__.py").touch()
    too_slow = shutil.ignore_patterns("test_small_cases.py")
    for name in ("core", "support"):
        shutil.copytree(ROOT / "tests" / name, tests / name, ignore=too_slow, dirs_exist_ok=True)
    (tests / "test_with_seeds.py").write_text(SEEDS.format(seeds))
    (folder / "pyproject.toml").write_text(SETTINGS)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("mutants", nargs="*", help="patterns for their names")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_intermixed_args()
    copy_tree(arguments.folder, arguments.seeds)

    mutmut, folder = [sys.executable, "-m", "mutmut"], arguments.folder
    subprocess.run([*mutmut, "run", *arguments.mutants], cwd=folder, check=True)
    listing = subprocess.check_output([*mutmut, "results", "--all=true"], cwd=folder, text=True)
    fates = dict(line.strip().split(": ") for line in listing.splitlines() if ": " in line)
    for name, fate in fates.items():
        if fate not in ("killed", "not checked"):
            print(f"{fate:<10} {name}")
    print(", ".join(f"{count:,} {fate}" for fate, count in Counter(fates.values()).most_common()))


if __name__ == "__main__":
    main()
