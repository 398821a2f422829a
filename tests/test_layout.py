"""Tests share code through `tests.support`, and never import each other."""

import re
from pathlib import Path

# By text, so that the scripts that tests hand to subprocesses count too.
IMPORTS_A_TEST = re.compile(r"^\s*(from|import) (tests\b|\.).*\btest_\w+", re.MULTILINE)


def test_no_module_imports_a_test_module():
    files = Path(__file__).parent.rglob("*.py")
    assert [file for file in files if IMPORTS_A_TEST.search(file.read_text())] == []
