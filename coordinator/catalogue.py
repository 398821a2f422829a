"""List sessions, and delete them by the page, without waking any."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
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
    return await _visible(engine, listing, limit)


async def _visible(engine: Engine, listing: Listing, limit: int | None) -> list[SessionInfo]:
    found: list[SessionInfo] = []
    if limit != 0:
        async with aclosing(
            _pages(engine, replace(listing, limit=min(limit or PAGE, PAGE)))
        ) as pages:
            async for page in pages:
                found += filter(None, map(_info, page))
                if limit is not None and len(found) >= limit:
                    break
    return found[:limit]


async def _last_item(engine: Engine, session_id: str) -> float:
    for info in await _visible(engine, Listing(session_id), 1):
        if info.session_id == session_id:
            return info.last_item or 0.0
    raise InvalidInput(f"there is no session {session_id!r} to page from; pass its row instead")


async def expire(engine: Engine, cutoff: float) -> int:
    expired = 0
    async for page in _pages(engine, Listing(limit=PAGE)):
        if idle := [row for row in page if row.touched <= cutoff]:
            expired += await engine.store.call(partial(_delete_rows, idle, cutoff))
            engine.store.wake_sweeper()
    return expired


def _delete_rows(rows: list[SessionRow], now: float, store: Store) -> int:
    refused = store.commit([Write(row.session_id, row.version, 0, now, 0, None) for row in rows])
    return sum(row.session_id not in refused and _info(row) is not None for row in rows)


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

    async for page in _pages(engine, Listing(prefix, limit=PAGE)):
        async with anyio.create_task_group() as deletions:
            for row in page:
                deletions.start_soon(delete_one, row.session_id)
    for outcome in outcomes:
        if isinstance(outcome, CoordinatorError):
            raise outcome
    return outcomes.count(True)


async def _pages(engine: Engine, listing: Listing) -> AsyncGenerator[list[SessionRow], None]:
    check_id_text(listing.prefix)
    check_id_text(listing.after)
    while True:
        if page := await engine.store.call(partial(_list, listing)):
            yield page
        if len(page) < listing.limit:
            return
        listing = replace(listing, after=page[-1].session_id, before=page[-1].active)


def _list(listing: Listing, store: Store) -> list[SessionRow]:
    return store.sessions(listing)


def _info(row: SessionRow) -> SessionInfo | None:
    """None if the row is only the claim of a first turn."""
    times = (row.touched, row.active or None)
    try:
        head = decode_head(row.session_id, row.head).head
        metadata = decode_item(row.metadata or b"{}")
    except (SessionDamaged, ValueError):
        return SessionInfo(row.session_id, 0, 0, 0, NO_USAGE, *times, damaged=True)
    if not head.exists:
        return None
    chain = head.checkpoints
    counts = (head.log.length, chain.covers, chain.count)
    usage, turn_usage = head.compaction.usage, head.calls.usage
    return SessionInfo(row.session_id, *counts, usage, *times, metadata, turn_usage=turn_usage)
