"""`coordinator drop-originals` and `coordinator expire`. Both ask before they delete."""

import re
import time
from datetime import timedelta
from typing import Annotated

import typer

from coordinator import Coordinator
from coordinator.cli.database import Db, Json, chosen_sessions, every_session, with_host
from coordinator.cli.terminal import conclude, counted

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def drop_originals(
    db: Db,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Session ids.")] = None,
    everywhere: Annotated[bool, typer.Option("--all", help="In every session.")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete for good the originals behind checkpoints.

    Windows stay as they are, but those checkpoints can no longer be undone or rebuilt.
    """
    if bool(ids) == everywhere:
        raise typer.BadParameter("give either session ids or --all")

    async def count(host: Coordinator) -> int:
        total = 0
        async for session in chosen_sessions(host, ids):
            status = await session.status()
            total += status.covers - status.dropped
        return total

    async def drop(host: Coordinator) -> int:
        return sum([await session.drop_originals() async for session in chosen_sessions(host, ids)])

    dropped = with_host(db, drop) if yes or _confirm(with_host(db, count), "original") else 0
    conclude(f"Deleted {counted(dropped, 'original')}.", {"dropped": dropped}, as_json=as_json)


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

    async def delete(host: Coordinator) -> int:
        return await host.expire(time.time() - cutoff)

    expired = with_host(db, delete) if yes or _confirm(with_host(db, count), "session") else 0
    conclude(f"Deleted {counted(expired, 'session')}.", {"expired": expired}, as_json=as_json)


def _confirm(count: int, noun: str) -> bool:
    """False if there is nothing to delete. A refusal aborts the command."""
    question = f"Delete {counted(count, noun)} for good?"
    return count > 0 and typer.confirm(question, abort=True, err=True)
