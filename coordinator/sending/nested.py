"""Fit the requests of an agent that a run of the Agents SDK uses as a tool.

Its conversation is not the session's. So it is shortened as a session without a compactor would be,
and none of it is stored or summarised.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from coordinator.core import messages as m
from coordinator.core.records import Head, Run, Size
from coordinator.dialects.encoding import encode_like
from coordinator.dialects.envelopes import fingerprint
from coordinator.dialects.protocol import ModelReply
from coordinator.engine import Engine
from coordinator.requests.cursor import Cursor
from coordinator.requests.request import Draft, Request, Target, WayIn
from coordinator.sending.managed import ManagedRun, SdkCall
from coordinator.sending.run import ActiveRun


class DetachedRun(ActiveRun):
    """It has no stored history, so it has nothing to hear of or wait for."""

    async def refresh(self) -> None:
        pass

    def bill(self, reply: ModelReply, request: Request | None = None) -> None:
        """The session pays for it, but its request says nothing of the session's cache."""
        super().bill(reply)
        self.send_bills()

    async def prepare(self, draft: Draft, is_same_request: bool = False) -> Request:
        return await self.compile(draft)


class NestedRuns:
    def __init__(self, parent: ManagedRun) -> None:
        self._parent = parent
        self._runs: dict[bytes, DetachedRun] = {}
        """By their first item, which is all that tells two calls of one tool apart."""

    async def open_call(self, input: Sequence[Any], target: Target, engine: Engine) -> SdkCall:
        encoded = await engine.runtime.compute((), lambda: encode_like(input, (), engine.limits))
        entries = [replace(entry, id=id, key=id) for id, entry in enumerate(encoded, 1)]
        key = b"".join(map(fingerprint, entries[:1]))
        if key not in self._runs:
            self._runs[key] = _detached_from(await self._parent.started(engine))
        self._runs[key].aim(target)
        call = await SdkCall.open(self._runs[key], Draft(WayIn.SDK, entries))
        call.given = {id(entry): item for entry, item in zip(entries, input, strict=True)}
        return call


def _detached_from(parent: ActiveRun) -> DetachedRun:
    # The log's warning on shortening speaks of the session's transcript, so it counts as given.
    head = Head(size=Size(ceilings=parent.cursor.head.size.ceilings, shortened=True))
    reading = m.Reading(head, Run(0, 0, read=1, whole=True), [], parent.cursor.reading.policy)
    return DetachedRun(parent.engine, parent.session_id, parent.setup, Cursor.at(reading))
