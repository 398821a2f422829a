"""Read the transcript from the store, a page at a time, without waking the session."""

from collections.abc import Callable
from typing import TypeVar

from coordinator.core.records import Checkpoint, Head, decode_checkpoint, decode_head
from coordinator.core.state import PAGE_ITEMS
from coordinator.errors import StoreError
from coordinator.stores.group import GroupCommit
from coordinator.stores.protocol import ItemRow, Read

T = TypeVar("T")


async def read_transcript(
    store: GroupCommit,
    session_id: str,
    convert: Callable[[int, bytes], T],
    start: int = 0,
    limit: int | None = None,
) -> tuple[Head, list[T]]:
    """The items from `start`, or from the first that was not dropped, as of the head returned.

    Pages overlap by one item. If that item is still there, so are all before it.
    """
    found: list[T] = []
    last: ItemRow | None = None
    head = Head()
    while True:
        first = max(start, head.floor)
        at = first if last is None else last[0]
        stop = at + PAGE_ITEMS if limit is None else min(at + PAGE_ITEMS, first + limit)
        page = await store.read(Read(session_id, at, stop))
        earlier, head = head, decode_head(page.head) if page.head is not None else Head()
        if max(start, head.floor) != first or (
            last is not None and (head.life != earlier.life or list(page.items[:1]) != [last])
        ):
            found, last = [], None
            continue
        end = at + len(page.items)
        if end < min(stop, head.length, at + 2) or (page.items and page.items[-1][0] != end - 1):
            raise StoreError(f"the stored session {session_id!r} is damaged")
        found += [convert(serial, body) for _, serial, body in page.items[last is not None :]]
        if end >= head.length or len(found) == limit:
            return head, found
        last = page.items[-1]


async def read_checkpoints(
    store: GroupCommit, session_id: str, head: Head
) -> list[Checkpoint] | None:
    """The checkpoints that `head` stands on, oldest first. None if they have changed since."""
    chain = []
    ref = head.checkpoint
    while ref.number >= max(head.first_checkpoint, 1):
        page = await store.read(Read(session_id, checkpoint=ref.number))
        if page.checkpoint is None or (checkpoint := decode_checkpoint(page.checkpoint)).ref != ref:
            if page.head is not None and decode_head(page.head) == head:
                raise StoreError(f"the stored session {session_id!r} is damaged")
            return None
        chain.append(checkpoint)
        ref = checkpoint.parent
    return chain[::-1]
