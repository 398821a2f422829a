"""`coordinator search`."""

from typing import Annotated

import typer
from rich.text import Text

from coordinator import Coordinator, Original
from coordinator.cli.database import Db, Json, SessionId, existing, with_host
from coordinator.cli.items import excerpt, label
from coordinator.cli.terminal import local_time, out, print_json, printable, say


def search(
    session_id: SessionId,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="Plain words.")],
    db: Db,
    limit: Annotated[int, typer.Option(min=1, help="List at most this many.")] = 10,
    as_json: Json = False,
) -> None:
    """Find items in a session's transcript, best first, whether folded, withheld or neither."""

    async def find(host: Coordinator) -> list[Original]:
        return await (await existing(host, session_id)).search(query, limit)

    found = with_host(db, find)
    if not (found or as_json):
        say("Nothing matches.")
    margin = max((len(str(original.id)) for original in found), default=0)
    for original in found:
        if as_json:
            print_json(original)
            continue
        line = Text.assemble(
            f"{original.id:>{margin}} │ {local_time(original.time)}  ",
            (f"{printable(label(original.item)):<9} ", "cyan"),
            printable(excerpt(original.item)),
        )
        out.print(line, no_wrap=True, overflow="ellipsis")
