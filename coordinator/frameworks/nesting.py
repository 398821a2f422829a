"""Name the session of an agent that runs inside another.

Runs that open alike, one after another, share a name, so that a subgraph keeps its summaries from
turn to turn. Of those that one step of the outermost agent starts, only the first gets that name.
Each of its siblings has a session to itself, since their histories will part.
"""

import threading
from hashlib import blake2b
from typing import NamedTuple

MOST_REMEMBERED = 10_000


class NestedRun(NamedTuple):
    step: str
    """Of the outermost agent. A later one sorts after an earlier one."""
    id: str


_holders: dict[str, NestedRun] = {}
"""The latest run to have each shared name. Siblings may have different adapters and threads."""
_lock = threading.Lock()


def shared_name(parent_id: str, opening: str) -> str:
    return f"{parent_id}/{_digest(opening)}"


def own_name(shared: str, run: NestedRun) -> str:
    return f"{shared}-{_digest(run.id)}"


def claim(shared: str, run: NestedRun) -> str:
    """The shared name, unless a sibling or a later run has it."""
    with _lock:
        holder = _holders.pop(shared, run)
        holder = _holders[shared] = run if holder.step < run.step else holder
        if len(_holders) > MOST_REMEMBERED:
            del _holders[next(iter(_holders))]
    return shared if holder.id == run.id else own_name(shared, run)


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
