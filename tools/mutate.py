"""Mutate one part of the library with mutmut, in a copy of the tree, and list what survives.

    pip install mutmut
    python tools/mutate.py core /tmp/mutants                 or dialects, or passes
    python tools/mutate.py core /tmp/mutants '*[37]'         a fifth: numbers that end in 3 or 7

Each part meets only its own quick tests, and the core some simulated seeds too. `mutmut show NAME`,
in that folder, prints one mutant.
"""

import argparse
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

PASSES = (
    *("compiling", "levels", "repairs", "reuse", "windows"),
    *("shortening", "clipping", "our_messages"),
    *("swapping", "clearing", "stubs", "pinning"),
)
PARTS = {
    "core": (["core/*", "items/*"], "core"),
    "dialects": (["dialects/*"], "dialects/pure"),
    "passes": ([f"requests/{name}.py" for name in PASSES], "requests/pure"),
}
"""The files to mutate, and the folder of their tests."""

SETTINGS = """
[tool.mutmut]
source_paths = ["coordinator"]
only_mutate = {}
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


def copy_tree(folder: Path, part: str, seeds: int) -> None:
    sources, own_tests = PARTS[part]
    shutil.copytree(ROOT / "coordinator", folder / "coordinator", dirs_exist_ok=True)
    tests = folder / "tests"
    too_slow = shutil.ignore_patterns("test_small_cases.py")
    for name in (own_tests, "support"):
        shutil.copytree(ROOT / "tests" / name, tests / name, ignore=too_slow, dirs_exist_ok=True)
    for package in (tests, (tests / own_tests).parent):
        (package / "__init__.py").touch()
    if part == "core":
        (tests / "test_with_seeds.py").write_text(SEEDS.format(seeds))
    settings = SETTINGS.format([f"coordinator/{source}" for source in sources])
    (folder / "pyproject.toml").write_text(settings)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("mutants", nargs="*", help="patterns for their names")
    parser.add_argument("--workers", default="2")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_intermixed_args()
    copy_tree(arguments.folder, arguments.part, arguments.seeds)

    mutmut, folder = [sys.executable, "-m", "mutmut"], arguments.folder
    run = [*mutmut, "run", "--max-children", arguments.workers, *arguments.mutants]
    subprocess.run(run, cwd=folder, check=True)
    listing = subprocess.check_output([*mutmut, "results", "--all=true"], cwd=folder, text=True)
    fates = dict(line.strip().split(": ") for line in listing.splitlines() if ": " in line)
    for name, fate in fates.items():
        if fate not in ("killed", "not checked"):
            print(f"{fate:<10} {name}")
    print(", ".join(f"{count:,} {fate}" for fate, count in Counter(fates.values()).most_common()))


if __name__ == "__main__":
    main()
