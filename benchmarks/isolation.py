"""What a huge session, or a huge number of them, costs a small one. Ours alone, on both stores."""

import gc
import random
import statistics
import threading
import time
from functools import partial

import anyio

from benchmarks.scale import LARGE, Instant, median_ms
from benchmarks.workloads import exchange
from coordinator import Coordinator, Policy
from coordinator.stores import Read, Write, store_for
from tests.support.postgres import Server

PAIR = [{"role": "user", "content": "q" * 60}, {"role": "assistant", "content": "a" * 60}]
SESSIONS_A_USER = 100


def _host(db):
    return Coordinator(db, compactor=Instant(), policy=Policy(trigger_tokens=None))


async def _fill(db, pair, count):
    """The session "huge", folded every 10,000 items and then left asleep."""
    async with _host(db) as host:
        session, step = host.session("huge"), min(count, 10_000)
        for _ in range(count // step):
            await session.add_items(pair * (step // 2))
            await session.compact()


async def _beside_small_writes(db, name, work):
    """Deleted rows leave the store after the call returns, so the writes go on until they have."""
    store, swept = store_for(db), threading.Event()
    sweep, slowest = store.sweep, 0.0

    def watched_sweep():
        more = sweep()
        (swept.clear if more else swept.set)()
        return more

    store.sweep = watched_sweep
    async with _host(store) as host, anyio.create_task_group() as tasks:
        write = partial(host.session("small").add_items, PAIR)
        await write()
        gc.collect()
        began = time.perf_counter()
        call = tasks.start_soon(work, host)
        while call.status.name == "PENDING":
            slowest = max(slowest, await median_ms(write, times=1))
        returned = time.perf_counter()
        swept.clear()
        # A write that deletes makes sure of one more sweep, whose answer says that none is left.
        await host.session("small").pop_item()
        while not swept.is_set():
            slowest = max(slowest, await median_ms(write, times=1))
    return {
        f"{name}: slowest write elsewhere, ms": slowest,
        f"{name}: the call, ms": (returned - began) * 1e3,
        f"{name}: until its rows are gone, s": time.perf_counter() - began,
    }


async def _deleting(db, shrink):
    count = LARGE // shrink

    async def clear(host):
        await host.session("huge").clear_session()

    await _fill(db, PAIR, count)
    return await _beside_small_writes(db, f"clearing {count:,} items", clear)


async def _editing(db, shrink):
    count = 100_000 // shrink

    async def fork(host):
        await host.session("huge").fork("copy")

    async def erase(host):
        assert len(await host.session("huge").erase(3)) == 1

    await _fill(db, exchange(0), count)
    forking = await _beside_small_writes(db, f"forking {count:,} items", fork)
    erasing = await _beside_small_writes(db, f"erasing the third of {count:,} items", erase)
    return {name: ms for name, ms in (forking | erasing).items() if name.endswith("ms")}


def _copy_head(db, users):
    """A listing reads only heads, so one real session's is stored under every id, without rows."""
    store, dice = store_for(db), random.Random(0)
    store.open()
    [page] = store.read([Read("model", metadata=True)])
    for chat in range(SESSIONS_A_USER):
        writes = []
        for user in range(users):
            at, log = page.touched - dice.uniform(0, 3e7), dice.getrandbits(62)
            write = Write(f"user-{user}/{chat}", 0, 1, at, log, page.head)
            write.active, write.metadata = at, page.metadata
            writes.append(write)
        assert not store.commit(writes)
    store.close()


async def _listing(db, shrink):
    users = LARGE // SESSIONS_A_USER // shrink
    async with _host(db) as host:
        await host.session("model").add_items(PAIR)
        await host.session("model").set_metadata({"title": "A week in Lisbon"})
    _copy_head(db, users)

    async def latest(prefix):
        assert len(await host.sessions(prefix=prefix, recent_first=True, limit=20)) == 20

    async with _host(db) as host:
        await latest("")
        gc.collect()
        prefixes = [f"user-{user}/" for user in random.Random(0).choices(range(users), k=100)]
        times = [await median_ms(partial(latest, prefix), times=1) for prefix in prefixes]
        name = f"the 20 latest among {users * SESSIONS_A_USER:,} sessions"
        return {
            f"{name}: of one user, median ms": statistics.median(times),
            f"{name}: of one user, slowest of 100, ms": max(times),
            f"{name}: of the users whose number starts with 1, ms": await median_ms(
                partial(latest, "user-1")
            ),
            f"{name}: of all, ms": await median_ms(partial(latest, "")),
        }


async def _on_both_stores(measures, path, shrink):
    rows = {}
    with Server.throwaway() as server:
        for n, measure in enumerate(measures):
            stores = {"SQLite": path.with_name(str(n)), "PostgreSQL": f"{server.url}?schema=s{n}"}
            for store, db in stores.items():
                for name, value in (await measure(db, shrink if shrink == 1 else 1_000)).items():
                    rows.setdefault(name, {})[store] = value
    return rows


deleting = partial(_on_both_stores, [_deleting])
editing = partial(_on_both_stores, [_editing])
listing = partial(_on_both_stores, [_listing])

MEASURES = (partial(_on_both_stores, [_deleting, _editing, _listing]),)
