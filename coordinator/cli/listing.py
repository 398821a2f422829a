"""`coordinator sessions`."""

from typing import Annotated

import typer
from rich.table import Column

from coordinator import Coordinator, SessionInfo
from coordinator.cli.database import Db, Json, every_session, with_host
from coordinator.cli.terminal import local_time, out, print_json, printable, say, table

ROWS = 100


def sessions(
    db: Db,
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Only ids that start so.")] = "",
    recent: Annotated[
        bool, typer.Option("--recent", help="By their latest item, newest first.")
    ] = False,
    after: Annotated[str, typer.Option(metavar="ID", help="Start after this id.")] = "",
    limit: Annotated[
        int | None,
        typer.Option(min=1, help="List at most this many.", show_default=f"{ROWS}; all as JSON"),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the sessions, with their sizes and last activity."""

    async def print_lines(host: Coordinator) -> None:
        printed = 0
        async for info in every_session(host, prefix, recent_first=recent, after=after):
            print_json(info)
            if (printed := printed + 1) == limit:
                return

    if as_json:
        with_host(db, print_lines)
        return
    rows = limit or ROWS
    found = with_host(
        db,
        lambda host: host.sessions(prefix=prefix, recent_first=recent, after=after, limit=rows + 1),
    )
    if not found:
        say("No sessions.")
        return
    _draw(found[:rows], recent)
    if len(found) > rows:
        say("There are more: pass the last id as --after, or raise --limit.", "dim")


def _draw(found: list[SessionInfo], recent: bool) -> None:
    when = "Last item" if recent else "Last write"
    listing = table(Column("Session", overflow="fold"), "Items", "Folded", "Checkpoints", when)
    for info in found:
        sizes = [f"{size:,}" for size in (info.items, info.covers, info.checkpoints)]
        listing.add_row(
            printable(info.session_id),
            *(["damaged", "", ""] if info.damaged else sizes),
            local_time(info.last_item if recent else info.last_write),
            style="red" if info.damaged else None,
        )
    out.print(listing)
