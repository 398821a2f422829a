"""Keep the turns of one session in line, within this process."""

import inspect
from collections import OrderedDict
from contextvars import ContextVar

import anyio
import attrs

from coordinator.errors import HostClosed, SessionBusy, TurnError
from coordinator.runtime.lease_keeper import LeaseKeeper
from coordinator.runtime.reply import NewReply, Reply


@attrs.define(eq=False)
class Ticket:
    """A turn's place in line."""

    outer: tuple["Ticket", ...]
    """The turns that the calling code may be inside."""
    in_generator: bool
    """The generator's consumer may have left it, so code that seems to be inside may not be."""
    done: bool = False


_tickets: ContextVar[tuple[Ticket, ...]] = ContextVar("coordinator_turns", default=())
_DEEPEST = 32


def take_ticket() -> Ticket:
    """Call where the turn is entered, in the caller's own context."""
    # The variable is never reset, since a streaming turn may end in another context than it began.
    outer = tuple(ticket for ticket in _tickets.get() if not ticket.done)[-_DEEPEST:]
    ticket = Ticket(outer, _in_async_generator())
    _tickets.set((*outer, ticket))
    return ticket


def _in_async_generator() -> bool:
    frame = inspect.currentframe()
    while frame is not None and not frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR:
        frame = frame.f_back
    return frame is not None


def too_busy() -> SessionBusy:
    return SessionBusy("other turns kept this session for all of Limits.turn_wait_seconds")


class TurnQueue:
    def __init__(self, new_reply: NewReply, patience: float) -> None:
        self._patience = patience
        self._lines: dict[str, OrderedDict[Ticket, Reply[None]]] = {}
        self._new_reply = new_reply
        self.leases = LeaseKeeper()

    async def enter(self, session_id: str, ticket: Ticket, deadline: float) -> None:
        """Call `leave` afterwards, even if this raises."""
        line = self._lines.setdefault(session_id, OrderedDict())
        first = next(iter(line), None)
        called: Reply[None] = self._new_reply()
        line[ticket] = called
        if first is None:
            return None
        if first not in ticket.outer:
            with anyio.CancelScope(deadline=deadline):
                return await called.wait()
            raise too_busy()
        with anyio.move_on_after(self._patience * first.in_generator):
            return await called.wait()
        raise TurnError(
            "a turn was opened inside a turn of the same session, and would wait for it for "
            "ever; finish the outer turn first, or pass overlap=True"
        )

    def leave(self, session_id: str, ticket: Ticket) -> None:
        ticket.done, ticket.outer = True, ()
        line = self._lines.get(session_id)
        if line is None or ticket not in line:
            return
        was_first = next(iter(line)) is ticket
        del line[ticket]
        if not line:
            del self._lines[session_id]
        elif was_first:
            next(iter(line.values())).set(None)

    def close(self) -> None:
        self.leases.close()
        lines, self._lines = self._lines, {}
        for line in lines.values():
            for called in list(line.values())[1:]:
                called.fail(HostClosed("the host closed while this turn waited for another"))
