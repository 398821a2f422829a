"""What the commands on a database share: their options, and a host to work through."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, TypeVar

import anyio
import typer

from coordinator import Compactor, Coordinator, InvalidInput, Limits, Session, SessionInfo
from coordinator.stores import store_for

T = TypeVar("T")

PAGE = 500
# A command visits each session once, so keeping it awake would only cost memory.
LIMITS = Limits(live_sessions=64)

Db = Annotated[
    str,
    typer.Option(
        "--db",
        envvar="COORDINATOR_DB",
        metavar="PATH_OR_URL",
        help="A SQLite file or a postgresql:// URL.",
    ),
]
SessionId = Annotated[str, typer.Argument(metavar="ID", help="The session's id.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_host(
    db: str,
    work: Callable[[Coordinator], Awaitable[T]],
    *,
    create: bool = False,
    compactor: Compactor | None = None,
) -> T:
    async def run() -> T:
        store = store_for(db, create=create)
        async with Coordinator(store, compactor=compactor, limits=LIMITS) as host:
            return await work(host)

    return anyio.run(run)


async def existing(host: Coordinator, session_id: str) -> Session:
    """Without waking it, which a damaged session would refuse."""
    session = host.session(session_id)
    if [info.session_id for info in await host.sessions(prefix=session_id, limit=1)] != [
        session_id
    ]:
        raise InvalidInput(f"there is no session {session_id!r}")
    return session


async def every_session(
    host: Coordinator, prefix: str = "", *, recent_first: bool = False, after: str = ""
) -> AsyncIterator[SessionInfo]:
    last: str | SessionInfo = after
    while page := await host.sessions(
        prefix=prefix, recent_first=recent_first, after=last, limit=PAGE
    ):
        for info in page:
            yield info
        last = page[-1]


async def chosen_sessions(host: Coordinator, ids: list[str] | None) -> AsyncIterator[Session]:
    """Those named, once all are known to exist, or else every one."""
    if ids:
        for session in [await existing(host, session_id) for session_id in dict.fromkeys(ids)]:
            yield session
    else:
        async for info in every_session(host):
            yield host.session(info.session_id)
