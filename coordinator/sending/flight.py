"""One request, from just before it is sent until its server is done with it."""

from contextlib import suppress
from functools import partial
from typing import Self

import anyio
from msgspec.structs import replace

from coordinator.clients.servers import Address, address_of, is_openai
from coordinator.compaction.sharing import Demand, Guest
from coordinator.events import TurnWaited
from coordinator.requests.deletions import refuse_deleted
from coordinator.requests.request import Request
from coordinator.requests.sizing import SMALLEST_CEILING, Trial
from coordinator.sending.call import ModelCall


class Flight:
    """It is made and ended where the caller runs, and begun on the host's loop."""

    def __init__(self, call: ModelCall) -> None:
        self._call, self._run, self._engine = call, call.run, call.run.engine
        self._is_on_host = self._engine.is_own_thread()
        self._address = address_of(call.run.cursor.target.client)
        """None if we cannot see the server, and once the flight has ended."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    async def begin(self) -> None:
        """Afterwards the call's request can be sent. It may be another than before."""
        if (address := self._address) is None:
            return
        self._look_up_limit()
        shared = self._engine.shared_contexts
        shared.enter(address, self, self._demand(self._call.request))
        if (summary := shared.in_the_way(address)) is not None:
            await self._get_past(summary, address)

    def end(self) -> None:
        """It never waits, so that a cancelled call can do it too."""
        address, self._address = self._address, None
        if address is None:
            return
        leave = partial(self._engine.shared_contexts.leave, address, self)
        if self._engine.is_own_thread():
            leave()
        else:
            with suppress(RuntimeError):  # the host has closed
                self._engine.runtime.loop.call_from_thread(leave)

    def _look_up_limit(self) -> None:
        cursor = self._run.cursor
        target = cursor.target
        is_given = cursor.reading.policy.context_tokens or target.context_tokens
        # A client's connections belong to the loop that it is used on. The table needs none.
        if not is_given and (self._is_on_host or is_openai(target.client)):
            self._engine.lookups.start(target.client, target.model)

    def _demand(self, request: Request) -> Demand:
        cursor = self._run.cursor
        gauge = request.guess.gauge or cursor.gauge
        return Demand(gauge.tokens(request.estimate), cursor.target.reply_tokens)

    async def _get_past(self, summary: Guest, address: Address) -> None:
        """Wait for the summary, or else go beside it, or else displace it."""
        call, run, shared = self._call, self._run, self._engine.shared_contexts
        began = anyio.current_time()
        summary.awaited_until = min(summary.awaited_until, run.waits_until())
        if summary.awaited_until > began:
            with anyio.CancelScope(deadline=summary.awaited_until) as patience:
                await shared.wait_for_room(address)
            waited = anyio.current_time() - began
            self._engine.listener.emit(
                TurnWaited(run.session_id, waited, patience.cancelled_caught)
            )
            await run.refresh()  # an item may have been deleted meanwhile
            call.request = await run.catch_up(call.draft) or await run.compile(call.draft)
            refuse_deleted(run.cursor, call.draft)
            if patience.cancelled_caught:
                run.stop_waiting()
        if self._address is None:  # the caller, on another thread, was cancelled
            return
        shared.enter(address, self, self._demand(call.request))
        if (blocking := shared.in_the_way(address)) is not None:
            call.request = await self._shorter_by(shared.excess(blocking)) or call.request
        if self._address is not None:
            shared.enter(address, self, self._demand(call.request))
            await shared.displace(address)

    async def _shorter_by(self, tokens: int) -> Request | None:
        """None unless leaving out history is enough."""
        draft, whole = self._call.draft, self._call.request
        most = self._demand(whole).input_tokens - tokens
        if most < SMALLEST_CEILING:
            return None
        guess = replace(draft.guess, trial=Trial(most))
        shorter = await self._run.compile(replace(draft, guess=guess))
        fits = self._demand(shorter).input_tokens <= most
        # It keeps the call's own guess, since this size says nothing of the model.
        is_enough = fits and shorter.needed_tokens >= whole.needed_tokens
        return replace(shorter, guess=whole.guess) if is_enough else None
