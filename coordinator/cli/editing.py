"""`coordinator erase` and `coordinator fork`."""

from typing import Annotated

import typer

from coordinator import Coordinator, InvalidInput, Original
from coordinator.cli.database import Db, Json, SessionId, existing, with_host
from coordinator.cli.items import excerpt, label
from coordinator.cli.retention import Yes
from coordinator.cli.terminal import conclude, counted, printable

LARGEST_ID = 2**53


def erase(
    session_id: SessionId,
    item: Annotated[
        int,
        typer.Argument(min=1, max=LARGEST_ID, metavar="ITEM", help="An id from show or search."),
    ],
    db: Db,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete one item for good, with its call, output or reasoning.

    Summaries that covered it go too. Later messages that quote it stay as they are.
    """

    async def look(host: Coordinator) -> Original:
        session = await existing(host, session_id)
        match await session.originals(before=item + 1, limit=1):
            case [found] if found.id == item:
                return found
        dropped = ", or its original was dropped" if (await session.status()).dropped else ""
        raise InvalidInput(f"the session has no item with the id {item}{dropped}")

    async def remove(host: Coordinator) -> list[Original]:
        return await (await existing(host, session_id)).erase(item)

    if not yes:
        found = with_host(db, look).item
        typer.echo(printable(f"{label(found)}: {excerpt(found)}"), err=True)
        question = f"Delete item {item} for good, with any call, output or reasoning of its own?"
        typer.confirm(question, abort=True, err=True)
    ids = [original.id for original in with_host(db, remove)]
    sentence = f"Deleted {counted(len(ids), 'item')}: {', '.join(map(str, ids))}."
    conclude(sentence, {"erased": ids}, as_json=as_json)


def fork(
    session_id: SessionId,
    new_id: Annotated[str, typer.Argument(metavar="NEW", help="An empty or unused session.")],
    db: Db,
    before: Annotated[
        int | None,
        typer.Option(min=1, max=LARGEST_ID, metavar="ITEM", help="Copy only what precedes it."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy a session's history to a new session, with the checkpoints that still hold."""

    async def copy(host: Coordinator) -> int:
        forked = await host.session(session_id).fork(new_id, before=before)
        return (await forked.status()).items

    items = with_host(db, copy)
    sentence = f"Copied {counted(items, 'item')} to {new_id}."
    conclude(sentence, {"session_id": new_id, "items": items}, as_json=as_json)
