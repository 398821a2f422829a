"""Answer a recall tool only from the history that its own run showed the model.

Two runs can be given one session id, and the session then holds whichever history came last.
"""

from collections.abc import Mapping, Sequence

from coordinator.core import messages as m
from coordinator.engine import Engine
from coordinator.recall.tools import answer
from coordinator.sending.following import digest_of

TRY_AGAIN = "The history changed while it was being read. Call this tool again."
"""The run's next request stores its own history again."""


async def recall(
    session_ids: Sequence[str],
    digest: str | None,
    name: str,
    arguments: Mapping[str, object],
    engine: Engine,
) -> str:
    """From the first session that holds the history with this digest, or any if it is unknown."""
    if digest is None:
        return await answer(engine, session_ids[0], name, arguments)
    for session_id in session_ids:
        before = await engine.registry.ask(session_id, m.GetHead())
        if digest_of(before) == digest:
            text = await answer(engine, session_id, name, arguments)
            after = await engine.registry.ask(session_id, m.GetHead())
            if (after.incarnation, after.log.ids) == (before.incarnation, before.log.ids):
                return text
    return TRY_AGAIN
