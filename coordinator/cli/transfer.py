"""`coordinator import` and `coordinator export`.

JSON Lines are UTF-8, and may have a BOM, CRLF and blank lines. An export adds `metadata`, and a
`state` that restores ids, times, checkpoints, pins, usage and marks. Items from any other source,
or from an export of release 0.1, have no times.

An import skips a session that already begins with the same items. It refuses one that holds other
items or has grown in the source, and imports a cleared or expired one afresh. An SDK file is opened
read-only, though SQLite may leave its `-wal` and `-shm` files beside it. Memory follows the largest
session, not the number of sessions.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO

import anyio
import msgspec
import typer

from coordinator import Coordinator, InvalidInput, SessionDamaged
from coordinator.cli.database import LIMITS, Db, Json, chosen_sessions, with_host
from coordinator.cli.sources import SDK_TABLE, Line, open_source
from coordinator.cli.terminal import complain, conclude, counted, progress

BATCH_BYTES = 4 * 2**20


class Imported(msgspec.Struct):
    sessions: int = 0
    items: int = 0
    already_there: int = 0
    refused: int = 0


class Exported(msgspec.Struct):
    sessions: int = 0
    damaged: int = 0


def import_sessions(
    source: Annotated[
        Path, typer.Argument(help="An Agents SDK SQLiteSession file, or JSON Lines.")
    ],
    db: Db,
    messages_table: Annotated[
        str, typer.Option(metavar="NAME", help="The SDK file's table of messages.")
    ] = SDK_TABLE,
    as_json: Json = False,
) -> None:
    """Copy sessions in from the Agents SDK, an export or JSON Lines.

    A line is `{"session_id": "...", "items": [...]}`. Each session arrives whole or not at all,
    and running it again doubles nothing. The source is only read.
    """
    with open_source(source, messages_table) as records:
        tally = with_host(db, partial(_import, records), create=True)
    sentence = f"Imported {counted(tally.sessions, 'session')} with {counted(tally.items, 'item')}"
    if tally.already_there:
        sentence += f"; {tally.already_there:,} already there"
    if tally.refused:
        sentence += f"; {tally.refused:,} refused"
    conclude(f"{sentence}.", tally, as_json=as_json)
    if tally.refused:
        raise typer.Exit(1)


async def _import(records: Iterator[Line], host: Coordinator) -> Imported:
    tally = Imported()

    async def restore(record: Line) -> None:
        try:
            archive = record.decode()
            is_new = await host.session(archive.session_id).restore(archive)
        except (InvalidInput, SessionDamaged) as error:
            tally.refused += 1
            complain(f"{record.place}: {error}")
            return
        if is_new:
            tally.sessions += 1
            tally.items += len(archive.items)
        else:
            tally.already_there += 1

    with progress() as bar:
        task = bar.add_task("Importing", total=1)
        for batch in _batches(records):
            async with anyio.create_task_group() as restores:
                for record in batch:
                    restores.start_soon(restore, record)
            bar.update(task, completed=batch[-1].share)
    return tally


def _batches(records: Iterator[Line]) -> Iterator[list[Line]]:
    """Enough sessions to share a commit, and few enough to keep memory flat."""
    batch: list[Line] = []
    for record in records:
        batch.append(record)
        if len(batch) == LIMITS.live_sessions or sum(r.size for r in batch) >= BATCH_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def export(
    file: Annotated[Path, typer.Argument(help="The JSON Lines file to create.")],
    db: Db,
    ids: Annotated[
        list[str] | None,
        typer.Option("--session", metavar="ID", help="Only this session. Can be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write sessions to a new file that only you can read.

    It holds transcripts with their ids and times, checkpoints, withheld marks and metadata, and
    `import` restores them all. A damaged session is reported and left out.
    """
    # Never an existing file: others may be able to read that, or it may be the database.
    with open(file, "xb", opener=partial(os.open, mode=0o600)) as output:
        try:
            tally = with_host(db, partial(_export, ids, output))
            output.flush()
            os.fsync(output.fileno())
        except BaseException:
            file.unlink()  # part of an export would pass for all of it
            raise
    sentence = f"Exported {counted(tally.sessions, 'session')} to {file}"
    if tally.damaged:
        sentence += f"; {tally.damaged:,} damaged and left out"
    conclude(f"{sentence}.", tally, as_json=as_json)
    if tally.damaged:
        raise typer.Exit(1)


async def _export(ids: list[str] | None, output: BinaryIO, host: Coordinator) -> Exported:
    tally = Exported()
    with progress() as bar:
        task = bar.add_task("Exporting", total=None)
        async for session in chosen_sessions(host, ids):
            try:
                output.write(msgspec.json.encode(await session.export()) + b"\n")
            except SessionDamaged as error:
                tally.damaged += 1
                complain(str(error))
            else:
                tally.sessions += 1
                bar.update(task, description=f"Exported {tally.sessions:,}")
    return tally
