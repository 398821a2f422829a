"""A turn's hold on its session: waiting for it, keeping it and letting go.

A turn waits first for its own host's turns, in order, and then for any other worker's.
`core/turns.py` makes the decisions.
"""

from collections.abc import Sequence
from contextlib import suppress

import anyio
import attrs

from coordinator.core import messages as m
from coordinator.core import turns
from coordinator.core.records import Claim, Head, Run
from coordinator.dialects.envelopes import entry_of
from coordinator.engine import Engine
from coordinator.errors import AlreadyAnswered, HostClosed, SessionBusy
from coordinator.items.entry import NO_ID, Entry
from coordinator.requests.cursor import Cursor
from coordinator.runtime.backoff import doubling
from coordinator.runtime.turn_queue import Ticket, too_busy
from coordinator.sending.run import ActiveRun

FIRST_POLL, LONGEST_POLL = 0.005, 0.1


@attrs.define(eq=False)
class TurnLease:
    engine: Engine
    session_id: str
    ticket: Ticket
    claim: Claim = attrs.field(init=False)

    async def take(self, limit: int | None, overlap: bool, key: bytes) -> ActiveRun:
        """Call `leave` afterwards, even if this raises."""
        engine, limits = self.engine, self.engine.limits
        holder = engine.runtime.draw(62) if overlap else engine.registry.host_id
        self.claim = Claim(holder, not overlap, key)
        deadline = anyio.current_time() + limits.turn_wait_seconds
        if not overlap:
            await engine.turns.enter(self.session_id, self.ticket, deadline)
        engine.turns.leases.refuse_if_closed()
        # Kept from now on, since a claim whose sender is cancelled still happens.
        engine.turns.leases.keep(self, limits.lease_seconds, engine.spawn)
        begin = m.BeginTurn(limit, claim=self.claim)
        while True:
            with suppress(SessionBusy):
                run = await ActiveRun.start(engine, self.session_id, begin)
                self.note(run.cursor.head)
                return run
            await self._wait_for_others(deadline)

    async def _wait_for_others(self, deadline: float) -> None:
        engine = self.engine
        for pause in doubling(FIRST_POLL):
            if (left := deadline - anyio.current_time()) <= 0:
                raise too_busy()
            await anyio.sleep(min(pause, LONGEST_POLL, left))
            head = await engine.registry.ask(self.session_id, m.GetHead())
            engine.turns.leases.refuse_if_closed()
            if not turns.must_wait(head, self.claim, engine.runtime.now()):
                return

    def refuse_if_released(self, cursor: Cursor) -> None:
        """Raises if the turn has lost its claim, as far as its run has seen.

        A clear or a delete takes the claim too. That is no takeover, and has an error of its own.
        """
        if self.claim.needs_lease or not cursor.head.exists:  # closing has then released its claim
            self.engine.turns.leases.refuse_if_closed()
        if not cursor.was_cleared:
            turns.refuse_if_taken_over(cursor.head, self.claim)

    def note(self, head: Head) -> None:
        """After the turn's own commit, which may have left it nothing to release."""
        if not turns.holds(head, self.claim):
            self.engine.turns.leases.held.pop(self, None)

    def renew(self) -> None:
        self._send(m.RenewTurn(self.claim))

    def release(self) -> None:
        """It does not wait, so a cancelled turn can do it. This host's next call comes after it."""
        held = self.engine.turns.leases.held
        if self in held:
            del held[self]
            self._send(m.EndTurn(self.claim))

    async def finish(self, run: Run) -> None:
        """A turn with a key counts as answered only once that is stored."""
        if self.claim.key:
            await self.engine.registry.ask(self.session_id, m.EndTurn(self.claim, run))
            self.engine.turns.leases.held.pop(self, None)

    def leave(self) -> None:
        self.release()
        self.engine.turns.leave(self.session_id, self.ticket)

    def _send(self, message: m.Message[None]) -> None:
        with suppress(HostClosed):
            self.engine.registry.send(self.session_id, message)


def stored_reply(answered: AlreadyAnswered) -> Sequence[Entry]:
    """To be given again. Without one, the error stands."""
    if answered.reply is None:
        raise answered
    return [entry_of(item, NO_ID) for item in answered.reply]
