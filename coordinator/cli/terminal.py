"""All that the commands print passes through here, so that no text can drive the terminal."""

import json
import re
from datetime import datetime

import msgspec
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_YEAR_9999 = 253_370_764_800

# A URL that was taken for a path has lost one of its slashes.
_PASSWORD = re.compile(r"(://?[^:/\s]*:).*(?=@)|(password\s*=\s*)('[^']*'|[^&\s]*)")


def printable(text: str) -> str:
    """With control characters, such as escapes and changes of direction, spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1\2***", text)


def say(text: str, style: str = "") -> None:
    out.print(printable(text), style=style, soft_wrap=True)


def complain(text: str) -> None:
    err.print(f"error: {printable(without_passwords(text))}", style="red", soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value)))


def conclude(sentence: str, figures: object, *, as_json: bool) -> None:
    if as_json:
        print_json(figures)
    else:
        say(sentence)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def local_time(seconds: float | None) -> str:
    """Imported items may have no time, or one that no calendar holds."""
    if seconds is None or not 0 <= seconds < _YEAR_9999:
        return "time unknown"
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


def table(*columns: Column | str) -> Table:
    """Columns given only by name are aligned as numbers."""
    aligned = (
        Column(c, justify="right", no_wrap=True) if isinstance(c, str) else c for c in columns
    )
    return Table(*aligned, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def facts(rows: dict[str, str]) -> Table:
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, value in rows.items():
        grid.add_row(name, printable(value))
    return grid


def progress() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=err,
        transient=True,
        refresh_per_second=4,
        disable=not err.is_terminal,
    )
