"""What runs count, to show that each fault and each rare branch really occurred."""

from collections import Counter
from typing import get_args

from coordinator.testing.simulation.asking import STOPS
from coordinator.testing.simulation.names import PARTS, Api
from coordinator.testing.simulation.scenario import CHANCES, UPSETS

SECTIONS = {
    "Work": (
        "calls",
        "commits",
        "summaries asked for",
        "attempt applied",
        "manual compact",
        "manual compact-all",
        "manual rebuild",
        "item withheld",
        "item changed",
        "run died",
        "run resumed",
        "erase",
        "truncate",
        "fork",
        "pin set",
        "pin removed",
        "request with pins",
        "delete",
        "request refused",
        "append repeated with its key",
        "session expired",
    ),
    "Histories": (
        *(
            f"{api} {what}"
            for api in get_args(Api)
            for what in ("call recorded", "call through respond", "reply with reasoning")
        ),
        "followed history edited",
        "request with another API's items",
    ),
    "Turns": (
        "session.respond",
        "session.stream",
        *(f"{api} stream" for api in get_args(Api)),
        *(f"stream stopped by {stop}" for stop in STOPS),
        "stream stopped before any output",
        "stream stopped inside its text",
        "stream stopped inside a call",
        "turn queued behind another host's",
        "turn after a crashed holder",
        "raised TurnTakenOver",
        "turn repeated with its key",
        "reply given again for its key",
        "key asked again after a failure",
        "raised AlreadyAnswered",
        "raised TurnIncomplete",
        "first turn met a delete",
        "failed first turn left nothing",
        "reply refused after a deletion",
    ),
    "Faults": (
        *CHANCES,
        "compactor overflows",
        *(f"old {part} refused" for part in PARTS),
        *UPSETS,
    ),
    "Rare branches": (
        "discarded: stale",
        "conflict",
        "lost commit met a delete",
        "takeover of an expired lease",
        "skipped: in_progress",
        "skipped: backing_off",
        "attempt failed",
        "attempt of several pieces",
        "discarded: host_closed",
        "compaction by response id",
        "server-side result applied",
        "deletion behind a checkpoint",
        "fork with a checkpoint",
        "commit of a part",
        "request shortened",
        "outputs cleared",
        "checkpoint with kept words",
        "checkpoint with kept names",
        "live request too long",
        "turn waited",
        "call after a passivation",
        "raised SessionCleared",
        "raised HistoryChanged",
        "raised OriginalsDropped",
        "raised StoreUnavailable",
        "raised HostClosed",
    ),
}


def tabulate(counts: Counter[str]) -> dict[str, dict[str, int]]:
    """With a zero for whatever did not occur."""
    return {title: {name: counts[name] for name in names} for title, names in SECTIONS.items()}
