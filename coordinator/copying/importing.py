"""Make rows from checkpoints that list their items in full, as exports and format 1 do. Pure."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from coordinator.core import spans
from coordinator.core.records import Checkpoint, Checkpoints, Log
from coordinator.core.state import Row
from coordinator.items.entry import RESPONSES, Entry
from coordinator.usage import Usage


class ChainBuilder:
    def __init__(self, log: Log, last_made: int) -> None:
        """`last_made` is the lowest id in use."""
        self._log = log
        self._shown: dict[tuple[int, bytes], int] = {}
        self.checkpoints = Checkpoints(last_made=last_made)

    def add(
        self,
        covers: int,
        base: Sequence[Entry],
        made_at: float,
        tokens_before: int,
        tokens_after: int,
        usage: Usage,
    ) -> list[Row]:
        """The rows for the next checkpoint, which shares what it can with the one before."""
        log, chain = self._log, self.checkpoints
        keys = [self._shown.get((entry.id, entry.body), 0) for entry in base]
        new = [index for index, key in enumerate(keys) if not key]
        made = (chain.last_made - len(new), chain.last_made)
        for key, index in enumerate(new, made[0]):
            keys[index] = key
        self._shown = {(entry.id, entry.body): key for entry, key in zip(base, keys, strict=True)}

        covered = spans.part(log.ids, 0, covers - log.dropped)
        cut = covered[-1] if covered else log.floor
        figures = (made_at, tokens_before, tokens_after, usage)
        added = Checkpoint(chain.next_key, cut, covers, spans.in_order(keys), made, *figures)
        longer = spans.add(chain.keys, added.key, added.key + 1)
        chain = replace(chain, keys=longer, next_key=added.key + 1, last_made=made[0])
        self.checkpoints = chain.ending_at(added)
        return [*(replace(base[index], key=keys[index]) for index in new), added]

    def leave_out(self, count: int) -> None:
        """Keep the places of checkpoints that were lost, so that going back to one is an error."""
        chain = self.checkpoints
        keys = spans.add(chain.keys, chain.next_key, chain.next_key + count)
        self.checkpoints = replace(chain, keys=keys, next_key=chain.next_key + count)


def settled_apis(apis: int, entries: Iterable[Entry]) -> int:
    """What is already stored must open even if it mixes grammars. Then Responses wins if an item
    suits nothing else, and otherwise the first grammar does."""
    for entry in entries:
        if entry.apis == RESPONSES:
            return RESPONSES
        apis = apis & entry.apis or apis
    return apis
