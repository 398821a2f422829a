"""The `coordinator` command. Each command imports what is slow to load only when it runs."""

import logging
import os
import sys
from collections.abc import Callable, Sequence

import typer

from coordinator.cli import (
    compaction,
    editing,
    listing,
    memory,
    retention,
    search,
    show,
    simulate,
    stress,
    transfer,
)
from coordinator.cli.terminal import complain
from coordinator.errors import CoordinatorError

app = typer.Typer(
    help="Durable LLM agent sessions that compact their history in the background.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _panel(title: str, **commands: Callable[..., None]) -> None:
    for name, command in commands.items():
        app.command(name.strip("_").replace("_", "-"), rich_help_panel=title)(command)


_panel("Check the guarantees", stress=stress.stress, simulate=simulate.simulate)
_panel(
    "Look",
    sessions=listing.sessions,
    show=show.show,
    search=search.search,
    checkpoints=memory.checkpoints,
    pins=memory.pins,
)
_panel("Compact", compact=compaction.compact, undo=compaction.undo)
_panel("Move", import_=transfer.import_sessions, export=transfer.export, fork=editing.fork)
_panel(
    "Delete",
    delete=retention.delete,
    erase=editing.erase,
    drop_originals=retention.drop_originals,
    expire=retention.expire,
)

# The commands report these themselves, and an id in a log line would reach the terminal raw.
_QUIET = logging.NullHandler()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. `COORDINATOR_DEBUG=1` lets tracebacks out."""
    logging.getLogger("coordinator").addHandler(_QUIET)
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        return app(arguments, prog_name="coordinator", standalone_mode=False) or 0
    except Exception as error:
        if os.environ.get("COORDINATOR_DEBUG"):
            raise
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        complain(_describe(error))
        return getattr(error, "exit_code", 1)


def _describe(error: Exception) -> str:
    if hasattr(error, "format_message"):  # typer's usage errors have no public class
        return f"{error.format_message()} (see --help)"
    if isinstance(error, typer.Abort):
        return "not confirmed, so nothing was deleted; --yes skips the question"
    if isinstance(error, CoordinatorError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"unexpected {type(error).__name__}; set COORDINATOR_DEBUG=1 to see where"
