"""`coordinator delete`, `drop-originals` and `expire`. Each asks before it deletes."""

import re
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Annotated

import typer

from coordinator import Coordinator, Session, SessionDamaged
from coordinator.cli.database import Db, Json, chosen_sessions, every_session, with_host
from coordinator.cli.terminal import complain, conclude, counted

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Session ids.")]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def delete(
    db: Db,
    ids: Ids = None,
    prefix: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Every session whose id starts so.")
    ] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete sessions for good, with their checkpoints and metadata. Damaged ones go too."""
    if prefix == "":
        raise typer.BadParameter("an empty --prefix would delete every session")
    if bool(ids) == bool(prefix):
        raise typer.BadParameter("give either session ids or --prefix")

    async def count(host: Coordinator) -> int:
        found = every_session(host, prefix) if prefix else chosen_sessions(host, ids)
        return sum([1 async for _ in found])

    async def remove(host: Coordinator) -> int:
        if prefix:
            return await host.delete(prefix)
        return sum([await session.delete() async for session in chosen_sessions(host, ids)])

    deleted = with_host(db, remove) if yes or _confirm(with_host(db, count), "session") else 0
    conclude(f"Deleted {counted(deleted, 'session')}.", {"deleted": deleted}, as_json=as_json)


def drop_originals(
    db: Db,
    ids: Ids = None,
    everywhere: Annotated[bool, typer.Option("--all", help="In every session.")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete for good the originals behind checkpoints.

    Windows stay as they are, but those checkpoints can no longer be undone or rebuilt.
    """
    if bool(ids) == everywhere:
        raise typer.BadParameter("give either session ids or --all")

    damaged: dict[str, SessionDamaged] = {}

    async def total(each: Callable[[Session], Awaitable[int]], host: Coordinator) -> int:
        found = 0
        async for session in chosen_sessions(host, ids):
            try:
                found += await each(session)
            except SessionDamaged as error:
                damaged[session.session_id] = error
        return found

    dropped = 0
    if yes or _confirm(with_host(db, partial(total, _droppable)), "original"):
        dropped = with_host(db, partial(total, Session.drop_originals))
    for error in damaged.values():
        complain(str(error))
    conclude(f"Deleted {counted(dropped, 'original')}.", {"dropped": dropped}, as_json=as_json)
    if damaged:
        raise typer.Exit(1)


async def _droppable(session: Session) -> int:
    status = await session.status()
    return status.covers - status.dropped


def _parse_age(text: str) -> timedelta:
    if not (age := re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", text)):
        raise typer.BadParameter("write a number and one of s, m, h, d or w, such as 30d")
    return timedelta(**{_UNITS[age[2]]: float(age[1])})


def expire(
    db: Db,
    idle_for: Annotated[
        timedelta, typer.Option(parser=_parse_age, metavar="AGE", help="Such as 90m, 12h or 30d.")
    ],
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete for good the sessions that have not been written for a while."""
    # Fixed now, so that no more sessions become due while the question waits.
    cutoff = time.time() - idle_for.total_seconds()

    async def count(host: Coordinator) -> int:
        return sum([info.last_write <= cutoff async for info in every_session(host)])

    async def remove(host: Coordinator) -> int:
        return await host.expire(time.time() - cutoff)

    expired = with_host(db, remove) if yes or _confirm(with_host(db, count), "session") else 0
    conclude(f"Deleted {counted(expired, 'session')}.", {"expired": expired}, as_json=as_json)


def _confirm(count: int, noun: str) -> bool:
    """False if there is nothing to delete. A refusal aborts the command."""
    question = f"Delete {counted(count, noun)} for good?"
    return count > 0 and typer.confirm(question, abort=True, err=True)
