"""What to try after a refusal that we do not understand: the same, then each level in turn."""

from collections.abc import Iterator

from msgspec.structs import replace

from coordinator.core.records import Lowering
from coordinator.items.entry import UNSAVED
from coordinator.items.pairing import turn_input
from coordinator.requests.cursor import Cursor
from coordinator.requests.levels import Level, level_of, lowered_to
from coordinator.requests.request import Draft


def lowerings_to_try(cursor: Cursor, draft: Draft, is_unreadable: bool) -> Iterator[Lowering]:
    """`is_unreadable` means that the service says that it cannot decrypt something."""
    policy, entries = cursor.policy(), draft.entries
    lowest = Level[policy.lowest_level.upper()]
    live = min(turn_input(entries, cursor.run.read), default=len(entries))
    ids = [entry.id for entry in entries[live:] if 0 < entry.id < UNSAVED]
    stop = min(ids, default=cursor.run.read)
    encrypted = cursor.encrypted_summary() if policy.auto_rebuild else 0

    lowering = cursor.lowering or Lowering()
    for level in map(Level, range(Level.EXACT, lowest + 1)):
        lowering = lowered_to(lowering, level, stop)
        covered = sum(level_of(entry, lowering) > Level.EXACT for entry in entries[:live])
        yield (lowering := replace(lowering, items=covered))
        # No level changes an encrypted summary. Its originals are many, so they come late.
        if encrypted and level is (min(Level.PORTABLE, lowest) if is_unreadable else Level.TEXT):
            yield (lowering := replace(lowering, unreadable=encrypted))
