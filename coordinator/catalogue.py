"""List sessions, and delete them by the page, without waking any."""

import math
from collections.abc import AsyncIterator
from functools import partial

import anyio
from msgspec.structs import replace

from coordinator.arguments import check_id_text
from coordinator.core.messages import Delete
from coordinator.engine import Engine
from coordinator.errors import CoordinatorError, InvalidInput, SessionDamaged
from coordinator.items.bodies import decode_item
from coordinator.outcomes import SessionInfo
from coordinator.runtime.rows import decode_head
from coordinator.stores.protocol import Listing, SessionRow, Store, Write
from coordinator.usage import NO_USAGE

PAGE = 500


async def listed(
    engine: Engine, prefix: str, recent_first: bool, after: str | SessionInfo, limit: int | None
) -> list[SessionInfo]:
    if isinstance(after, SessionInfo):
        before, after = after.last_item or 0.0, after.session_id
    else:
        before = await _last_item(engine, after) if recent_first and after else math.inf
    listing = Listing(prefix, after, PAGE, recent_first, before)
    return [_info(row) async for page in _pages(engine, listing, limit) for row in page]


async def _last_item(engine: Engine, session_id: str) -> float:
    async for page in _pages(engine, Listing(session_id), 1):
        if page[0].session_id == session_id:
            return page[0].active
    raise InvalidInput(f"there is no session {session_id!r} to page from; pass its row instead")


async def expire(engine: Engine, cutoff: float) -> int:
    expired = 0
    async for page in _pages(engine, Listing()):
        idle = [row for row in page if row.touched <= cutoff]
        writes = [Write(row.session_id, row.version, 0, cutoff, 0, head=None) for row in idle]
        if writes:
            expired += await engine.store.call(partial(_commit, writes))
            engine.store.wake_sweeper()
    return expired


def _commit(writes: list[Write], store: Store) -> int:
    return len(writes) - len(store.commit(writes))


async def delete(engine: Engine, prefix: str) -> int:
    """Through the actors, so that a session in use goes too. One that fails spares no other."""
    check_id_text(prefix)
    await engine.registry.flush_all()
    outcomes: list[bool | CoordinatorError] = []

    async def delete_one(session_id: str) -> None:
        try:
            outcomes.append(await engine.registry.ask(session_id, Delete()))
        except CoordinatorError as error:
            outcomes.append(error)

    async for page in _pages(engine, Listing(prefix)):
        async with anyio.create_task_group() as deletions:
            for row in page:
                deletions.start_soon(delete_one, row.session_id)
    for outcome in outcomes:
        if isinstance(outcome, CoordinatorError):
            raise outcome
    return outcomes.count(True)


async def _pages(
    engine: Engine, listing: Listing, limit: int | None = None
) -> AsyncIterator[list[SessionRow]]:
    check_id_text(listing.prefix)
    check_id_text(listing.after)
    left = math.inf if limit is None else limit
    while left:
        listing = replace(listing, limit=int(min(PAGE, left)))
        if page := await engine.store.call(partial(_list, listing)):
            yield page
        if len(page) < listing.limit:
            return
        left -= len(page)
        listing = replace(listing, after=page[-1].session_id, before=page[-1].active)


def _list(listing: Listing, store: Store) -> list[SessionRow]:
    return store.sessions(listing)


def _info(row: SessionRow) -> SessionInfo:
    times = (row.touched, row.active or None)
    try:
        head = decode_head(row.session_id, row.head).head
        metadata = decode_item(row.metadata or b"{}")
    except (SessionDamaged, ValueError):
        return SessionInfo(row.session_id, 0, 0, 0, NO_USAGE, *times, damaged=True)
    chain = head.checkpoints
    counts = (head.log.length, chain.covers, chain.count)
    return SessionInfo(row.session_id, *counts, head.compaction.usage, *times, metadata)
