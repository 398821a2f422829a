"""Ways for a test to make a request fail or wait."""

import enum
from collections import deque

import anyio
import attrs

from .wire import Api, Endpoint, Reply, error_reply


class Fault(enum.Enum):
    SERVER_ERROR = "a 500"
    RATE_LIMIT = "a 429"
    BAD_REQUEST = "a 400, whatever was sent"
    HANG = "no reply, until the client gives up"
    DISCONNECT = "the connection drops"
    EMPTY = "a 200 with no output"
    NO_COMPACTION_ITEM = "a 200 that lacks the compaction item"
    ERROR_TEXT = "a 200 that is not JSON"
    CUT_OFF = "a 200 that stopped at the output limit"
    ZERO_USAGE = "a good reply that reports no tokens"


# These spoil a reply that the model did produce. The others come in place of one.
SPOILS_REPLY = (Fault.EMPTY, Fault.NO_COMPACTION_ITEM, Fault.CUT_OFF, Fault.ZERO_USAGE)
IMPOSSIBLE = (("compact", Fault.CUT_OFF), ("chat", Fault.NO_COMPACTION_ITEM))

_TRANSIENT = (Fault.SERVER_ERROR, Fault.RATE_LIMIT)
RANDOM_FAULTS: dict[Endpoint, tuple[Fault, ...]] = {
    "create": _TRANSIENT,
    "compact": (*_TRANSIENT, Fault.EMPTY, Fault.NO_COMPACTION_ITEM, Fault.ERROR_TEXT),
    "chat": (*_TRANSIENT, Fault.EMPTY, Fault.CUT_OFF, Fault.ERROR_TEXT),
}

_ERRORS = {
    Fault.SERVER_ERROR: (500, "server_error", "The service failed while handling the request."),
    Fault.RATE_LIMIT: (429, "rate_limit_exceeded", "Too many requests. Try again later."),
    Fault.BAD_REQUEST: (400, "invalid_request", "The service refused the request."),
}


async def failed_reply(api: Api, fault: Fault, retry_after: float | None) -> Reply | None:
    if fault is Fault.HANG:
        await anyio.sleep_forever()
    if fault is Fault.DISCONNECT:
        return None
    if fault is Fault.ERROR_TEXT:
        return Reply(200, b"The upstream server is unavailable.", "text/plain")
    return error_reply(api, *_ERRORS[fault], retry_after)


class Gate:
    """Holds one request inside the service, so that a test can act while it is in flight."""

    def __init__(self) -> None:
        self._arrived = anyio.Event()
        self._released = anyio.Event()

    async def arrived(self) -> None:
        """Wait until the request is being held."""
        await self._arrived.wait()

    def release(self) -> None:
        """Let the request go on. Releasing before it arrives lets it pass straight through."""
        self._released.set()

    async def _pass_through(self) -> None:
        self._arrived.set()
        await self._released.wait()


@attrs.define
class PlannedFault:
    fault: Fault
    times: int = 1
    retry_after: float | None = None


@attrs.define
class Lane:
    """The state of one endpoint."""

    log: deque[bytes]
    faults: deque[PlannedFault] = attrs.Factory(deque)
    gates: deque[Gate] = attrs.Factory(deque)
    in_flight: int = 0

    def take_fault(self) -> PlannedFault | None:
        if not self.faults:
            return None
        self.faults[0].times -= 1
        return self.faults[0] if self.faults[0].times else self.faults.popleft()
