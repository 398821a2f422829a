"""Open a store, and migrate it first if it asks for that."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import anyio

from coordinator.errors import HostClosed, StoreError, StoreUnavailable
from coordinator.migrations.conversion import convert
from coordinator.runtime.environment import Runtime
from coordinator.runtime.group_commit import GroupCommit
from coordinator.stores.upgrading import BATCH_BYTES, BATCH_ROWS, NewRow, NewSession, Outdated

WAIT_SECONDS = 0.25

logger = logging.getLogger("coordinator")


async def open_store(store: GroupCommit, runtime: Runtime) -> None:
    """Neither a migration nor the wait for another worker's has a time limit. Cancelling undoes
    one that has not reached its last step."""
    cancelled, told = threading.Event(), False
    try:
        while True:
            try:
                return await store.open()
            except Outdated as raised:
                outdated = raised
            migrate = partial(_migrate, outdated, runtime.draw(61) + 1, cancelled)
            if not await runtime.run_in_store_thread(migrate):
                if not told:
                    logger.warning(
                        "%s must be migrated, and is locked; waiting for the worker that is "
                        "migrating it, or for whatever else holds the lock",
                        outdated.where,
                    )
                told = True
                await anyio.sleep(WAIT_SECONDS)
    finally:
        cancelled.set()


def _migrate(outdated: Outdated, first_log: int, cancelled: threading.Event) -> bool:
    """False if it could not begin."""
    try:
        with ExitStack() as stack:
            try:
                upgrade = stack.enter_context(outdated.begin())
            except StoreUnavailable:
                return False
            if upgrade is not None:
                logger.warning("migrating %s from format 1, which may take a while", outdated.where)
                for sessions, rows in _batches(convert(upgrade.old_rows(), first_log)):
                    if cancelled.is_set():
                        raise HostClosed("the host was cancelled while it opened")
                    upgrade.put(sessions, rows)
    except StoreError as error:
        raise type(error)(f"could not migrate {outdated.where}: {error}") from None
    return True


def _batches(
    converted: Iterator[NewSession | NewRow],
) -> Iterator[tuple[list[NewSession], list[NewRow]]]:
    sessions: list[NewSession] = []
    rows: list[NewRow] = []
    size = 0
    for new in converted:
        if isinstance(new, NewSession):
            sessions.append(new)
            size += len(new.head)
        else:
            rows.append(new)
            size += len(new[2])
        if size >= BATCH_BYTES or len(sessions) + len(rows) >= BATCH_ROWS:
            yield sessions, rows
            sessions, rows, size = [], [], 0
    yield sessions, rows
