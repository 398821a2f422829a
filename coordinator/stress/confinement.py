"""A run's view of a database that may hold other people's sessions."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from coordinator.errors import StoreError
from coordinator.stores import Listing, Page, Read, Refusal, SessionRow, Write, store_for
from coordinator.stress.plan import Plan


class ConfinedStore:
    """It writes only under the run's prefix. It lists only the session that is meant to expire,
    since `Coordinator.expire` takes every idle session that its store lists."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._store = store_for(plan.db)

    def commit(self, writes: Sequence[Write]) -> dict[str, Refusal]:
        if not all(write.session_id.startswith(self._plan.prefix) for write in writes):
            raise StoreError("a stress run tried to write outside its own prefix")
        return self._store.commit(writes)

    def sessions(self, listing: Listing) -> list[SessionRow]:
        return self._store.sessions(replace(listing, prefix=self._plan.expiring_id))

    def open(self) -> None:
        self._store.open()

    def close(self) -> None:
        self._store.close()

    def interrupt(self) -> None:
        self._store.interrupt()

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        return self._store.stale(versions)

    def read(self, reads: Sequence[Read]) -> list[Page]:
        return self._store.read(reads)

    def sweep(self) -> bool:
        return self._store.sweep()
