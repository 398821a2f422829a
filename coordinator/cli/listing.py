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
        async for info in every_session(host, after):
            print_json(info)
            if (printed := printed + 1) == limit:
                return

    if as_json:
        with_host(db, print_lines)
        return
    rows = limit or ROWS
    found = with_host(db, lambda host: host.sessions(after=after, limit=rows + 1))
    if not found:
        say("No sessions.")
        return
    _draw(found[:rows])
    if len(found) > rows:
        say("There are more: pass the last id as --after, or raise --limit.", "dim")


def _draw(found: list[SessionInfo]) -> None:
    listing = table(
        Column("Session", overflow="fold"), "Items", "Folded", "Checkpoints", "Last write"
    )
    for info in found:
        sizes = (f"{size:,}" for size in (info.items, info.covers, info.checkpoints))
        listing.add_row(printable(info.session_id), *sizes, local_time(info.last_write))
    out.print(listing)
