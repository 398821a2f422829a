"""Slots, deadlines, backoff, leases and waiting, all on virtual time."""

import itertools

import anyio
import pytest

from coordinator import (
    Compacted,
    CompactionError,
    HostClosed,
    Limits,
    Reason,
    Skipped,
    StoreUnavailable,
    Summary,
    TurnWaited,
)
from coordinator.stores import SQLiteStore
from coordinator.testing import Fault
from tests.support import assistant, chat, gather, of_type, user
from tests.support.virtual import Inline, on_virtual_time


class Timed:
    """A compactor that notes when it is called, and with what."""

    def __init__(self, seconds=0, errors=()):
        self.seconds, self.errors = seconds, iter(errors)
        self.times, self.inputs = [], []

    async def compact(self, items):
        self.times.append(anyio.current_time())
        self.inputs.append(items)
        await anyio.sleep(self.seconds)
        if error := next(self.errors, None):
            raise error
        return Summary([assistant("summary")])


async def converse(session, text="q"):
    async with session.turn(text) as turn:
        await turn.record({"output": [assistant("a")]}, sent=turn.input)


@on_virtual_time
async def test_a_crowd_of_sessions_shares_32_slots(open_host, service):
    service.compact_latency = 5
    async with open_host(":memory:", trigger_items=1, keep_turns=0) as host:
        await gather(*(converse(host.session(str(n))) for n in range(200)))
        await anyio.sleep(1)
        assert (host.stats().compactions_running, host.stats().compactions_queued) == (32, 168)
        await host.idle()
        assert (service.peak["compact"], host.stats().compactions_applied) == (32, 200)


@on_virtual_time
async def test_the_largest_goes_first_and_cuts_when_it_starts(open_host):
    compactor = Timed(10)
    limits = Limits(compactions=1)
    async with open_host(compactor=compactor, limits=limits, trigger_items=1, keep_turns=0) as host:
        for name, size in [("first", 1), ("small", 10), ("large", 999), ("medium", 99)]:
            await converse(host.session(name), name + " " * size * 4)
            await anyio.sleep(1)
        await converse(host.session("small"), "later")
        await host.idle()
    order = [items[0]["content"].strip() for items in compactor.inputs]
    assert order == ["first", "large", "medium", "small"]
    assert len(compactor.inputs[-1]) == 4


@on_virtual_time
async def test_a_queued_session_moves_up_as_it_grows(open_host):
    compactor = Timed(5)
    async with open_host(
        compactor=compactor, limits=Limits(compactions=1), trigger_items=2
    ) as host:

        async def grow(name, turns, padding):
            await host.session(name).add_items([user(name), *chat(turns, padding=padding)])
            await host.session(name).compact(force=False, wait=False)
            await anyio.sleep(0.1)

        await grow("running", 3, 0)
        await grow("steady", 3, 1_000)
        for padding in (0, 0, 10_000):
            await grow("growing", 3, padding)
        await host.idle()
    assert [items[0]["content"] for items in compactor.inputs[:3]] == [
        "running",
        "growing",
        "steady",
    ]


@on_virtual_time
async def test_a_late_request_gets_the_stores_full_patience(open_host, sqlite_path):
    class Flaky(SQLiteStore):
        down = False

        def commit(self, writes):
            if self.down:
                raise StoreUnavailable("down")
            return super().commit(writes)

    store = Flaky(sqlite_path)
    async with open_host(store, limits=Limits(store_seconds=10)) as host:
        for rest in (0, 0.05, 9.9, 10, 25):
            store.down = False
            await host.session("s").add_items(chat(1))
            await anyio.sleep(rest)
            store.down, began = True, anyio.current_time()
            with pytest.raises(StoreUnavailable, match="down"):
                await host.session("s").add_items(chat(1))
            assert anyio.current_time() - began == pytest.approx(10, rel=0.01)


@on_virtual_time
async def test_a_full_queue_says_so(open_host):
    async with open_host(compactor=Timed(5), limits=Limits(queued_compactions=1)) as host:
        for name in "ab":
            await host.session(name).add_items(chat(1))
        await host.session("a").compact(wait=False)
        assert await host.session("b").compact(wait=False) == Skipped(Reason.QUEUE_FULL)


@on_virtual_time
async def test_failures_back_off_however_many_turns_arrive(open_host):
    compactor = Timed(errors=[CompactionError("down")] * 6)
    async with open_host(compactor=compactor, trigger_items=2) as host:
        while not (await host.session("s").status()).checkpoints:
            await converse(host.session("s"))
            await anyio.sleep(4)
    gaps = [later - earlier for earlier, later in itertools.pairwise(compactor.times)]
    assert len(gaps) == 6
    assert all(2**n <= gap <= 2 ** (n + 1) + 4 for n, gap in enumerate(gaps))


@pytest.mark.parametrize(("permanent", "calls"), [(False, 4), (True, 1)])
@on_virtual_time
async def test_only_passing_errors_are_retried_unprompted(open_host, permanent, calls):
    compactor = Timed(errors=[CompactionError("no", permanent=permanent)] * 9)
    async with open_host(compactor=compactor, trigger_items=1, keep_turns=0) as host:
        await converse(host.session("s"))
        await anyio.sleep(100)
        assert len(compactor.times) == calls
        if permanent:
            assert await host.session("s").compact(force=False) == Skipped(Reason.NO_GROWTH)


@on_virtual_time
async def test_a_rate_limit_pauses_every_session(open_host, service):
    service.fail("compact", Fault.RATE_LIMIT, retry_after=40)
    async with open_host() as host:
        for name in "ab":
            await host.session(name).add_items(chat(1))
        with pytest.raises(CompactionError, match="429"):
            await host.session("a").compact()
        began = anyio.current_time()
        assert isinstance(await host.session("b").compact(), Compacted)
        assert anyio.current_time() - began >= 40
        assert service.calls["compact"] == 2


@on_virtual_time
async def test_a_deadline_ends_a_call_that_hangs(open_host, service):
    service.fail("compact", Fault.HANG)
    async with open_host(limits=Limits(compaction_seconds=50)) as host:
        await host.session("s").add_items(chat(1))
        with pytest.raises(CompactionError, match="more than 50 s"):
            await host.session("s").compact()
        assert isinstance(await host.session("s").compact(), Compacted)


@pytest.mark.parametrize(("seconds", "waited", "worker"), [(5, 5, 0), (99, 31, 0), (5, 5, 1)])
@on_virtual_time
async def test_only_a_turn_past_wait_tokens_waits(open_host, events, seconds, waited, worker):
    options = {"compactor": Timed(seconds), "trigger_tokens": 100, "keep_turns": 0}
    async with open_host(**options) as one, open_host(**options) as two:
        await converse(one.session("s"), "x" * 400)
        await anyio.sleep(1)
        await converse(one.session("s"))
        await one.session("s").add_items(chat(1, padding=100))
        await one.session("s").get_items()
        assert anyio.current_time() == 1
        async with (one, two)[worker].session("s").turn("past it") as turn:
            assert anyio.current_time() == pytest.approx(waited, abs=0.6)
            assert (turn.input[0] == assistant("summary")) == (seconds < 30)
    assert [event.timed_out for event in of_type(events, TurnWaited)] == [seconds > 30]


@on_virtual_time
async def test_a_slow_compaction_keeps_its_lease(open_host):
    compactor = Timed(70)
    async with open_host(compactor=compactor) as one, open_host(compactor=compactor) as two:
        await one.session("s").add_items(chat(1))
        await gather(one.session("s").compact(), two.session("s").compact())
    assert len(compactor.times) == 1


@on_virtual_time
async def test_a_frozen_workers_compaction_is_taken_over(open_host):
    thawed, slow, quick = anyio.Event(), Timed(100), Timed()

    class Freezing(Inline):
        async def run_in_store_thread(self, call, busy=False):
            if slow.times:
                with anyio.CancelScope(shield=True):
                    await thawed.wait()
            return await super().run_in_store_thread(call)

    policy = {"trigger_items": 1, "keep_turns": 0}
    async with (
        open_host(compactor=slow, runtime=Freezing, **policy) as frozen,
        open_host(compactor=quick, **policy) as live,
    ):
        await converse(frozen.session("s"))
        await anyio.sleep(1)
        await converse(live.session("s"))
        await anyio.sleep(30)
        assert quick.times == [pytest.approx(30, abs=0.1)]
        await converse(live.session("s"), "newer")
        await live.idle()
        window = await live.session("s").get_items()
        thawed.set()
        await frozen.idle()
        assert await frozen.session("s").get_items() == window
        assert frozen.stats().compactions_discarded == 1


@pytest.mark.parametrize(("seconds", "finishes"), [(5, True), (50, False)])
@on_virtual_time
async def test_closing_gives_compactions_a_bounded_time(open_host, seconds, finishes):
    outcomes = []

    async def compact(session):
        outcomes.extend(await gather(session.compact()))

    async with anyio.create_task_group() as tasks, open_host(compactor=Timed(seconds)) as host:
        await host.session("s").add_items(chat(1))
        tasks.start_soon(compact, host.session("s"))
        await anyio.sleep(1)
    assert anyio.current_time() == min(seconds, 11)
    assert isinstance(outcomes[0], Compacted if finishes else HostClosed)
    async with open_host() as host:
        status = await host.session("s").status()
        assert (status.checkpoints, status.compacting) == (finishes, False)


@on_virtual_time
async def test_idle_actors_stop_and_wake_again(open_host):
    async with open_host(limits=Limits(idle_seconds=60)) as host:
        await host.session("s").add_items(chat(1))
        await anyio.sleep(59)
        assert host.stats().live_sessions == 1
        await anyio.sleep(17)
        assert (host.stats().live_sessions, host.stats().live_bytes) == (0, 0)
        assert await host.session("s").get_items() == chat(1)


@on_virtual_time
async def test_a_sliding_filter_does_not_void_every_attempt(open_host):
    def without_replies(items):
        return [item for item in items if item["role"] == "user"]

    policy = {"trigger_items": 8, "input_filter": without_replies}
    async with open_host(compactor=Timed(2.5), **policy) as host:
        for n in range(40):
            async with host.session("s").turn(f"q{n}") as turn:
                sent = without_replies(turn.input[:-5]) + turn.input[-5:]
                if sent[0] != turn.input[0]:
                    sent.insert(0, turn.input[0])  # the summary
                await turn.record({"output": [assistant(f"a{n}")]}, sent=sent)
            await anyio.sleep(1)
        assert host.stats().compactions_discarded == 1
        assert host.stats().compactions_applied > 4
