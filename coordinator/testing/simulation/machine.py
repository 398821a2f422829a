"""What one host runs on: its clock, its store thread and its connection to the disk."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import anyio
import trio

from coordinator.errors import StoreError, StoreUnavailable
from coordinator.runtime.environment import Runtime
from coordinator.stores.protocol import Listing, Page, Read, Refusal, SessionRow, Write
from coordinator.testing.simulation.disk import Disk
from coordinator.testing.simulation.world import World

T = TypeVar("T")

EPOCH = 1_000_000


class Machine(Runtime):
    """A trip to the store lasts from its first try until it is answered or given up."""

    def __init__(self, name: str, world: World) -> None:
        super().__init__()
        self.name = name
        self.dead = False
        self.skew = self.paused_until = 0.0
        self.trip_began = self.compactions = 0
        self.informed = 0
        """The tick at which the last answered trip began."""
        self._world = world
        self._at_rest = 0.0
        self._resting_since: float | None = self._world.clock.now

    def now(self) -> float:
        return EPOCH + self._world.clock.now + self.skew

    def draw(self, bits: int) -> int:
        return self._world.random.getrandbits(bits)

    async def compute_on(self, count: int, call: Callable[[], T], size: int = 0) -> T:
        if self._world.chance(0.05):  # as when the work is large enough for a thread
            await trio.lowlevel.checkpoint()
        return call()

    async def run_blocking(self, call: Callable[[], T], limiter: anyio.CapacityLimiter) -> T:
        await trio.lowlevel.checkpoint()
        return call()

    async def run_in_store_thread(self, call: Callable[[], T], busy: bool = False) -> T:
        if self._resting_since is not None:
            self._at_rest, self._resting_since = self.seconds_at_rest(), None
            self.trip_began = self._world.history.now
        slow_request = self._world.chance(0.5)
        if slow_request:
            await self._travel()
        result = call()
        if not slow_request:
            await self._travel()
        self.informed = self.trip_began
        self.end_trip()
        return result

    def end_trip(self) -> None:
        self._resting_since = self._world.clock.now

    def seconds_at_rest(self) -> float:
        """A clock that stops during trips, and so measures waits for anything but the store."""
        since = self._resting_since
        return self._at_rest + (0 if since is None else self._world.clock.now - since)

    async def _travel(self) -> None:
        await self._world.sleep(1, 4)
        await self.thaw()

    async def thaw(self) -> None:
        """A paused process hears nothing, not even its own timeouts."""
        while self._world.clock.now < self.paused_until:
            with trio.CancelScope(shield=True):
                await trio.sleep_until(self.paused_until)


class Connection:
    """The `Store` of one host: the shared disk, behind every fault that the protocol allows."""

    def __init__(self, machine: Machine, disk: Disk, world: World, tasks: trio.Nursery) -> None:
        self._machine = machine
        self._disk = disk
        self._world = world
        self._tasks = tasks
        self.down_until = 0.0
        self.troubles = 0
        """Requests that failed, or were given up."""
        self._unanswered: dict[str, int] = {}
        """The sessions whose last commit got no answer, and the tick at which it was sent."""

    def open(self) -> None:
        pass

    def close(self) -> None:
        pass

    def interrupt(self) -> None:
        self.troubles += 1
        self._machine.end_trip()

    def commit(self, writes: Sequence[Write]) -> dict[str, Refusal]:
        self._connect()
        host, sent = self._machine.name, self._machine.trip_began
        self._note_repeats(writes)
        if self._strikes("commit lands late"):
            self._tasks.start_soon(self._land_late, writes, sent)
            raise StoreUnavailable("the connection broke")
        refused = self._disk.commit(writes, host, sent)
        if self._strikes("commit's answer lost"):
            if self._world.lost_answers.unpark_all():  # give their deletions time to land
                self.down_until = self._world.clock.now + self._world.delay(10, 80)
            raise StoreUnavailable("the connection broke")
        if self._strikes("commit lands, then driver error"):
            raise OSError("the driver broke")
        self._unanswered.clear()
        return refused

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        self._connect()
        return self._disk.stale(versions)

    def read(self, reads: Sequence[Read]) -> list[Page]:
        self._connect()
        most = self._world.scenario.page_rows
        pages = [self._disk.tables.page(read) for read in reads[: most and 1]]
        for page in pages:
            page.rows = page.rows[:most]
        return pages

    def sessions(self, listing: Listing) -> list[SessionRow]:
        self._connect()
        return self._disk.sessions(listing)

    def sweep(self) -> bool:
        self._connect()
        return self._disk.tables.sweep()

    def _note_repeats(self, writes: Sequence[Write]) -> None:
        """A deletion takes with it the record by which a host tells whether its commit landed."""
        history = self._world.history
        for write in writes:
            first = self._unanswered.setdefault(write.session_id, history.now)
            if first < history.now and write.head is not None:
                since = history.states(write.session_id, first + 1, history.now + 1)[1:]
                history.counts["lost commit met a delete"] += not all(s.exists for s in since)

    def _connect(self) -> None:
        if self._machine.dead or self._strikes("store refuses"):
            raise StoreError("the store refused")
        down = self._world.clock.now < self.down_until
        self.troubles += down
        if down or self._strikes("store unavailable"):
            raise StoreUnavailable("the store is down")

    def _strikes(self, fault: str) -> bool:
        struck = self._world.strikes(self._machine.name, fault)
        self.troubles += struck
        return struck

    async def _land_late(self, writes: Sequence[Write], sent: int) -> None:
        if self._world.chance(0.3):  # the host gives up before it knows
            self.down_until = self._world.clock.now + self._world.delay(150, 200)
        await self._world.sleep(1, self._world.random.choice((8, 250)))
        self._disk.commit(writes, self._machine.name, sent)
