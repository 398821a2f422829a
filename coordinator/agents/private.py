"""Wrap a private function of the Agents SDK, where it offers no hook."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any


def wrap(module: str, name: str, around: Callable[..., Any]) -> None:
    """From now on the SDK calls `around(function, ...)` in place of the function."""
    function = getattr(import_module(f"agents.run_internal.{module}"), name)

    @wraps(function)
    def wrapper(*args: Any, **options: Any) -> Any:
        return around(function, *args, **options)

    # Other modules of the SDK have imported it by name.
    for importer_name, importer in list(sys.modules.items()):
        if importer_name.startswith("agents.") and vars(importer).get(name) is function:
            setattr(importer, name, wrapper)
