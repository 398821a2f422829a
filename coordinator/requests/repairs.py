"""What to try after a refusal that we do not understand: the same, no cache marker, each level."""

from collections.abc import Iterator

from msgspec.structs import replace

from coordinator.core.records import Lowering
from coordinator.requests.cursor import Cursor
from coordinator.requests.levels import Level, history_of, levels_in, lowered_to
from coordinator.requests.request import Draft, Guess


def guesses_to_try(
    cursor: Cursor, draft: Draft, is_unreadable: bool, refusal: str
) -> Iterator[Guess]:
    """`is_unreadable` means that the service says that it cannot decrypt something."""
    yield (guess := replace(draft.guess, unmarked=True))
    for lowering in _lowerings(cursor, draft, is_unreadable):
        yield replace(guess, lowering=replace(lowering, refusal=refusal))


def _lowerings(cursor: Cursor, draft: Draft, is_unreadable: bool) -> Iterator[Lowering]:
    policy, entries, first_own = cursor.policy(), draft.entries, cursor.first_own
    lowest = Level[policy.lowest_level.upper()]
    others = cursor.written_by_others
    live = entries[len(history_of(entries, first_own, others)) :]
    stop = min([first_own, *(entry.id for entry in live if entry.id > 0)])
    if others:  # they are history too, though they are newer than the live question
        stop = others[-1]
    encrypted = policy.auto_rebuild and cursor.encrypted_summary()

    lowering = cursor.lowering or Lowering()
    for level in list(Level)[: lowest + 1]:
        lowering = lowered_to(lowering, level, stop)
        levels = levels_in(entries, lowering, first_own, others)
        covered = sum(each > Level.EXACT for each in levels)
        yield (lowering := replace(lowering, items=covered))
        # No level changes an encrypted summary. Its originals are many, so they come late.
        if encrypted and level is (min(Level.PORTABLE, lowest) if is_unreadable else Level.TEXT):
            yield (lowering := replace(lowering, unreadable=encrypted))
