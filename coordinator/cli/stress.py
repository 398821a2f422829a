"""`coordinator stress`."""

import gc
import importlib.util
import os
import tempfile
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Annotated

import anyio
import typer

from coordinator import InvalidInput, Limits, MissingExtra
from coordinator.cli.database import Json
from coordinator.cli.sources import open_source
from coordinator.cli.terminal import print_json, progress
from coordinator.dialects.encoding import encode_items
from coordinator.items.bodies import Item, items_of
from coordinator.stores.sqlite import MEMORY
from coordinator.stress.plan import Plan

FEW_SESSIONS, MANY_SESSIONS = 200, 1_000
TURNS_PER_SESSION = 18
SOAK_GC_THRESHOLD = 50_000
"""At the default, tracing thousands of waiting callers takes over a quarter of a soak."""


class Backend(StrEnum):
    ASYNCIO = "asyncio"
    TRIO = "trio"


def stress(
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Start from these JSON Lines conversations."),
    ] = None,
    sessions: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many to host.",
            show_default=f"{FEW_SESSIONS}; {MANY_SESSIONS:,} with --from or --turns",
        ),
    ] = None,
    db: Annotated[
        str | None,
        typer.Option(
            metavar="PATH_OR_URL",
            help="A SQLite file or a postgresql:// URL. Its other sessions are left alone.",
            show_default="a temporary file",
        ),
    ] = None,
    backend: Annotated[Backend, typer.Option(help="The event loop.")] = Backend.ASYNCIO,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Share the sessions among this many processes.")
    ] = None,
    chaos: Annotated[bool, typer.Option(help="With --workers, kill and pause them.")] = True,
    turns: Annotated[
        int | None,
        typer.Option(min=1, help="Soak for this many turns, and report resources over time."),
    ] = None,
    overload: Annotated[
        bool, typer.Option("--overload", help="Send far more calls than the host's limits admit.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Chooses the calls, though not their timing.")] = 0,
    as_json: Json = False,
) -> None:
    """Race many sessions on a real store, then audit every acknowledged item.

    Turns overlap with appends, pops, clears and slow compactions, beside a huge, a damaged and an
    expiring session. The model is simulated, so it needs no key. It exits with 1 if a call failed
    or anything was lost, doubled or revived.
    """
    from coordinator.cli import stress_report
    from coordinator.stress.run import Run

    if backend is Backend.TRIO and importlib.util.find_spec("trio") is None:
        raise MissingExtra("trio")
    if db == MEMORY:
        raise InvalidInput("the audit opens the store again, so it cannot be in memory")
    if workers and os.name != "posix":
        raise InvalidInput("--workers needs POSIX signals")
    sessions = sessions or (MANY_SESSIONS if source or turns else FEW_SESSIONS)
    conversations = _read_conversations(source, sessions) if source else []

    with tempfile.TemporaryDirectory(prefix="coordinator-stress-") as folder:
        plan = Plan(
            db=db or str(Path(folder, "sessions.db")),
            sessions=sessions,
            turns=turns or sessions * TURNS_PER_SESSION,
            backend=backend.value,
            workers=workers or 0,
            chaos=chaos and workers is not None,
            overload=overload,
            soak=turns is not None,
            seed=seed,
        )
        if plan.soak:
            gc.set_threshold(SOAK_GC_THRESHOLD)
        if not as_json:
            stress_report.announce(plan, db, len(conversations))
        with progress() as bar:
            task = bar.add_task("Turns", total=plan.turns)
            run = Run(plan, conversations, lambda done: bar.update(task, completed=done))
            report = anyio.run(run.perform, backend=plan.backend)

    if as_json:
        print_json(report)
    else:
        stress_report.draw(plan, report, kept=db is not None)
    if not report.passed:
        raise typer.Exit(1)


def _read_conversations(source: Path, most: int) -> list[list[Item]]:
    conversations = []
    with open_source(source) as records:
        for record in islice(records, most):
            try:
                conversations.append(items_of(encode_items(record.decode().items, Limits())))
            except InvalidInput as error:
                raise InvalidInput(f"{source}, {record.place}: {error}") from None
    if not conversations:
        raise InvalidInput(f"{source} holds no conversations")
    return conversations
