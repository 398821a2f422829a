"""`session.follow`, for callers who own their history."""

import itertools
import json
import random

import pytest
from openai.types.chat import ChatCompletionMessage

from coordinator import Coordinator, InvalidInput, InvalidItem, Limits, StoreError, SummaryCompactor
from coordinator.blocking import BlockingCoordinator
from coordinator.runtime.replica import PART_ROWS
from coordinator.sending import following
from coordinator.testing import check_chat, check_window, folded_texts, texts
from tests.support import assistant, call, chat, gather, output, user
from tests.support.databases import Watched, python

pytestmark = pytest.mark.anyio


def known(window):
    """Every text that the window shows or has folded."""
    return {*texts(window), *folded_texts(window)}


async def settled(host, history, name="s"):
    """The window once any compaction that the history calls for is done."""
    await host.session(name).follow(history)
    await host.idle()
    return await host.session(name).follow(history)


@pytest.fixture
def full_reads(monkeypatch):
    reads, read = [], following.read_originals

    async def counted(*arguments):
        reads.append(arguments)
        return await read(*arguments)

    monkeypatch.setattr(following, "read_originals", counted)
    return reads


async def test_a_short_history_comes_back_as_it_is_and_is_stored_once(open_host, any_db):
    history = [*chat(2), user("next"), call("c"), output("c")]
    async with open_host(any_db) as host:
        session = host.session("s")
        assert await session.follow([]) == []
        assert await host.sessions() == []
        for length in (1, 3, 3, 7):
            assert await session.follow(iter(history[:length])) == history[:length]
        assert [(o.id, o.item) for o in await session.originals()] == list(enumerate(history, 1))
        writes = host.stats().writes
        await session.follow(history)
        assert host.stats().writes == writes


async def test_a_long_history_is_folded_in_the_background(open_host, service):
    history = [*chat(10), user("next")]
    async with open_host(trigger_items=5) as host:
        gate = service.hold("compact")
        assert await host.session("s").follow(history) == history
        await gate.arrived()
        history += [assistant("answer"), user("last")]
        assert await host.session("s").follow(history) == history
        gate.release()
        window = await settled(host, history)
    check_window(window)
    assert window[-3:] == history[-3:] and assistant("a0") not in window
    assert known(window) >= set(texts(history))
    assert service.calls["compact"] == 1


async def test_an_edit_drops_only_the_summaries_that_covered_it(open_host, service):
    history = chat(20)
    async with open_host(trigger_items=5) as host:
        session = host.session("s")
        await settled(host, history[:20])
        await settled(host, history)
        assert (await session.status()).checkpoints == 2

        history[-1] = assistant("edited in the tail")
        assert (await session.follow(history))[-1] == history[-1]
        assert (await session.status()).checkpoints == 2

        history[25]["content"] = "edited in place"
        window = await session.follow(history)
        assert "a12" not in known(window) and history[25] in window
        assert "a0" in folded_texts(window)

        del history[1]
        assert await session.follow(history) == history
        assert await session.transcript() == history


@pytest.mark.parametrize("length", [0, 1, 9, 19, 20])
async def test_a_rewind_leaves_nothing_of_what_came_later(open_host, length):
    history = [*chat(10), user("next")]
    async with open_host(trigger_items=5) as host:
        await settled(host, history)
        window = await host.session("s").follow(history[:length])
        assert known(window) & set(texts(history)) == set(texts(history[:length]))
        assert await host.session("s").transcript() == history[:length]


async def test_an_edit_voids_the_summary_in_flight(open_host, service):
    history = [*chat(10), user("next")]
    async with open_host(trigger_items=5) as host:
        gate = service.hold("compact")
        await host.session("s").follow(history)
        await gate.arrived()
        history[1] = assistant("redacted")
        await host.session("s").follow(history)
        gate.release()
        assert "a0" not in known(await settled(host, history))


async def test_a_change_at_the_end_reads_no_transcript(open_host, full_reads):
    history = chat(500)
    async with open_host(trigger_items=100, keep_turns=3) as host:
        await settled(host, history)
    async with open_host(trigger_items=100) as host:
        session = host.session("s")
        for end in ([user("a")], [user("b"), assistant("c")], [user("b")], []):
            window = await session.follow(history + end)
            assert window[-4:] == (history + end)[-4:]
        await session.follow(history[:-3])
        assert full_reads == []
        assert (await session.originals(limit=1))[0].id == 997


async def test_the_same_items_in_another_form_are_no_edit(open_host, service):
    history = [*chat(10), user("next")]
    async with open_host(trigger_items=5) as host:
        window = await settled(host, history)
        assert await settled(host, [dict(reversed(item.items())) for item in history]) == window
        history[1] = ChatCompletionMessage(role="assistant", content="a0")
        assert await settled(host, history) == window
    assert service.calls["compact"] == 1


CHANGES = {
    "a clock at the start": lambda history, n: [user(f"It is {n} o'clock"), *history],
    "a sliding window": lambda history, n: history[-41:],
    "old replies cleared": lambda history, n: [
        assistant("cleared") if item["role"] == "assistant" and at < len(history) - 30 else item
        for at, item in enumerate(history)
    ],
    "a clock on every third call": lambda history, n: [user(f"It is {n // 3}"), *history],
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_history_that_keeps_changing_does_not_pay_in_a_loop(open_host, service, change):
    async with open_host(trigger_items=10) as host:
        for n in range(40):
            history = CHANGES[change]([*chat(20 + n), user("next")], n)
            window = await host.session("s").follow(history)
            await host.idle()
            assert known(window) >= set(texts(history))
        wasted = service.calls["compact"] - (await host.session("s").status()).checkpoints
    assert 1 <= wasted <= 6


async def test_a_history_that_stops_changing_is_folded_again(open_host):
    async with open_host(trigger_items=10) as host:
        for n in range(15):
            await settled(host, [user(f"It is {min(n, 10)}"), *chat(20 + n)])
        assert (await host.session("s").status()).checkpoints


async def test_a_reminder_at_the_end_does_not_hold_compaction_up(open_host, service):
    async with open_host(trigger_items=10) as host:
        await settled(host, chat(20))
        for n in range(30):
            await settled(host, [assistant("edited"), *chat(20 + n), user(f"Reminder {n}")])
        assert (await host.session("s").status()).covers > 70
    assert service.calls["compact"] <= 6


async def test_following_and_appending_do_not_mix(open_host, client):
    async with open_host() as host:
        appended, followed = host.session("a"), host.session("f")
        await appended.add_items(chat(2))
        await followed.follow(chat(2))
        for history in ([], chat(1), chat(2), chat(3)):
            with pytest.raises(InvalidInput, match="was appended to"):
                await appended.follow(history)
        with pytest.raises(InvalidInput, match="follows a history"):
            await followed.add_items([user("more")])
        with pytest.raises(InvalidInput, match="follows a history"):
            await followed.respond(client, "more", model="m")
        assert await appended.transcript() == await followed.transcript() == chat(2)

        await appended.clear_session()
        await followed.clear_session()
        assert await appended.follow(chat(1)) == chat(1)
        await followed.add_items(chat(1))


@pytest.mark.parametrize(
    ("history", "error", "words"),
    [
        ("hello", InvalidInput, "list of items"),
        (user("hello"), InvalidInput, "list of items"),
        ([user("q0"), "text"], InvalidItem, "item 1"),
        ([user("q0"), {"role": "user", "content": object()}], InvalidItem, "item 1"),
        ([user("new"), {"role": "user", "content": float("nan")}], InvalidItem, "item 1"),
    ],
)
async def test_a_bad_history_changes_nothing(open_host, history, error, words):
    async with open_host() as host:
        await host.session("s").follow(chat(2))
        with pytest.raises(error, match=words):
            await host.session("s").follow(history)
        assert await host.session("s").transcript() == chat(2)


async def test_a_lone_surrogate_is_mended_and_is_no_edit(open_host, full_reads):
    async with open_host() as host:
        for turns in (1, 2):
            window = await host.session("s").follow([user("\ud83d"), *chat(turns)])
            assert window == [user("\ufffd"), *chat(turns)]
    assert full_reads == []


async def test_workers_and_restarts_share_one_summary(open_host, any_db, service):
    history = [*chat(10), user("next")]
    async with open_host(any_db, trigger_items=5) as a, open_host(any_db, trigger_items=5) as b:
        gate = service.hold("compact")
        await a.session("s").follow(history)
        await gate.arrived()
        assert await b.session("s").follow(history) == history
        gate.release()
        window = await settled(a, history)
        assert await settled(b, history) == window != history

        history[-1] = user("edited on b")
        await b.session("s").follow(history)
        history += [assistant("answer")]
        window = await a.session("s").follow(history)
        assert window[-2:] == history[-2:]
    async with open_host(any_db, trigger_items=5) as restarted:
        assert await settled(restarted, history) == window
        assert await restarted.session("s").transcript() == history
    assert service.calls["compact"] == 1


async def test_concurrent_calls_each_get_their_own_history(open_host):
    histories = [[*chat(8), *chat(8, start=100 * n)] for n in range(1, 7)]
    async with open_host(trigger_items=5) as a, open_host(trigger_items=5) as b:
        for _ in range(3):
            calls = [(a, b)[n % 2].session("s").follow(h) for n, h in enumerate(histories)]
            for history, window in zip(histories, await gather(*calls), strict=True):
                everything = {text for other in histories for text in texts(other)}
                assert known(window) & everything == set(texts(history))
            await a.idle()
        assert await a.session("s").transcript() in histories


@pytest.mark.parametrize("shared", [0, 10], ids=["another history", "a longer one"])
async def test_a_call_that_waits_takes_no_summary_of_another_history(open_host, service, shared):
    mine, theirs = chat(10, padding=400), chat(shared, padding=400) + chat(10, 50, padding=400)
    async with open_host(trigger_tokens=100) as host:
        session, gate = host.session("s"), service.hold("compact")

        async def interfere():
            await gate.arrived()
            await gather(session.follow(theirs), release())
            await session.compact()

        async def release():
            while await session.transcript() != theirs:
                pass
            gate.release()

        window, error = await gather(session.follow(mine), interfere())
    assert error is None
    assert known(window) & set(texts(mine + theirs)) == set(texts(mine))


async def test_a_window_fits_even_if_no_summary_comes(open_host, service):
    service.hold("compact")
    limits = Limits(wait_seconds=0, shutdown_seconds=0)
    async with open_host(context_tokens=1_000, limits=limits) as host:
        window = await host.session("s").follow([*chat(30, padding=400), user("next")])
    assert window[-1] == user("next") and len(json.dumps(window)) < 4_000


async def test_an_erased_item_stays_away_once_the_caller_drops_it_too(open_host):
    history = [*chat(10), user("next")]
    async with open_host(trigger_items=5) as host:
        session = host.session("s")
        await settled(host, history)
        await session.erase(4)
        assert await session.follow(history) == history
        await session.erase((await session.originals())[3].id)
        del history[3]
        assert "a1" not in known(await settled(host, history))
        assert await session.transcript() == history


async def test_dropped_originals_are_not_stored_or_folded_again(open_host, service):
    history = chat(100)
    async with open_host(trigger_items=90, keep_turns=50) as host:
        session = host.session("s")
        await settled(host, history)
        assert await session.drop_originals() == 100
        history += chat(1, start=100)
        await session.follow(history)
        history[101] = assistant("edited long ago, but after the summary")
        assert "a0" in folded_texts(await settled(host, history))
        assert await session.transcript() == history[100:]
        assert service.calls["compact"] == 1

        history[1] = assistant("edited under the summary")
        assert await session.follow(history) == history
        assert await session.transcript() == history


async def test_a_summary_in_flight_stays_out_of_a_history_that_starts_afresh(
    open_host, service, sqlite_path
):
    def fail(writes):
        raise OSError("the disk is full")

    history, store = chat(10), Watched(sqlite_path)
    async with open_host(trigger_items=8) as host, Coordinator(store) as other:
        await settled(host, history)
        await host.session("s").drop_originals()
        gate = service.hold("compact")
        await host.session("s").follow([*history, *chat(10, start=10)])
        await gate.arrived()

        store.faults += [store.real.commit, fail]  # only the first part lands
        with pytest.raises(StoreError):
            await other.session("s").follow([user(f"other {n}") for n in range(2 * PART_ROWS)])
        gate.release()
        await host.idle()
    async with open_host() as host:
        assert await host.session("s").get_items() == []


@pytest.mark.parametrize(("how", "dropped"), [("restore", False), ("fork", False), ("fork", True)])
async def test_a_copy_goes_on_with_the_summary(open_host, service, how, dropped):
    history = [*chat(10), user("next")]
    async with open_host(trigger_items=5) as host:
        session, copy = host.session("s"), host.session("copy")
        window = await settled(host, history)
        if dropped:
            await session.drop_originals()
        await (session.fork("copy") if how == "fork" else copy.restore(await session.export()))
        with pytest.raises(InvalidInput, match="follows a history"):
            await copy.add_items([user("more")])
        assert await settled(host, [*history, assistant("b")], "copy") == [*window, assistant("b")]
    assert service.calls["compact"] == 1


async def test_a_restored_copy_that_lacks_its_originals_starts_afresh(open_host):
    history = [*chat(10), user("next")]
    async with open_host(trigger_items=5) as host:
        await settled(host, history)
        await host.session("s").drop_originals()
        await host.session("copy").restore(await host.session("s").export())
        assert await host.session("copy").follow(history) == history


@pytest.mark.parametrize("seed", range(2))
async def test_any_run_of_changes_gives_the_window_of_the_latest_history(open_host, seed):
    chance, history, everything = random.Random(seed), [], set()
    async with open_host(trigger_items=4) as a, open_host(trigger_items=4) as b:
        for step in range(80):
            host, at = chance.choice([a, b]), chance.randrange(len(history) + 1)
            match chance.randrange(12):
                case 0:
                    del history[at:]
                case 1:
                    history[at : at + 1] = [assistant(f"edit {step}")]
                case 2:
                    await host.session("s").compact()
                case 3:
                    await host.session("s").drop_originals()
                case _:
                    history += chat(2, start=2 * step)
            everything.update(texts(history))
            assert known(await host.session("s").follow(history)) & everything == {*texts(history)}


async def test_recorded_chats_always_give_a_valid_window(open_host, client, recordings):
    lines = (recordings / "chat.jsonl").read_text().splitlines()[:4]
    async with open_host(compactor=SummaryCompactor(client, "m"), trigger_items=4) as host:
        for name, line in enumerate(lines):
            items = json.loads(line)["items"]
            for length in range(1, len(items) + 1):
                check_chat(await settled(host, items[:length], str(name)))
        assert host.stats().compactions_applied > len(lines)


def test_a_blocking_host_follows_too(sqlite_path):
    with BlockingCoordinator(sqlite_path) as host:
        assert host.session("s").follow(chat(2)) == chat(2)


UNDER_A_CAP = """
import itertools, resource, sys
from coordinator import InvalidItem
from coordinator.blocking import BlockingCoordinator

large = {"role": "user", "content": "x" * 2**20}
history = {
    "many large items": [large] * 5_000,
    "endless and large": ({"role": "user", "content": str(n) * 2**20} for n in itertools.count()),
    "endless and small": ({"role": "user", "content": str(n)} for n in itertools.count()),
    "one item that repeats a value": [{"role": "user", "content": [large] * 5_000}],
}[sys.argv[1]]
with BlockingCoordinator(":memory:") as host:
    session, first = host.session("s"), [{"role": "user", "content": "first"}]
    session.follow(first)
    resource.setrlimit(resource.RLIMIT_AS, (1_500 * 2**20,) * 2)
    try:
        session.follow(history)
    except InvalidItem as error:
        print(error)
    assert session.transcript() == first
"""


@pytest.mark.parametrize(
    ("history", "limit"),
    [
        ("many large items", "call_bytes"),
        ("endless and large", "call_bytes"),
        ("endless and small", "call_items"),
        ("one item that repeats a value", "item_bytes"),
    ],
)
def test_a_history_past_a_limit_is_refused_under_a_cap_on_memory(history, limit):
    with python(UNDER_A_CAP, history) as process:
        assert f"Limits.{limit}" in process.stdout.read()
        assert process.wait() == 0


async def test_a_history_may_grow_past_what_one_call_can_bring(open_host):
    history = []
    async with open_host(limits=Limits(call_bytes=1_000, call_items=4)) as host:
        for n in range(10):
            history += chat(2, 2 * n, padding=200)
            assert await host.session("s").follow(history) == history


@pytest.mark.parametrize("call", ["add_items", "record"])
async def test_other_calls_refuse_an_endless_iterable_too(open_host, call):
    endless = itertools.repeat(user("again"))
    async with open_host(limits=Limits(call_items=50)) as host, host.session("s").turn() as turn:
        with pytest.raises(InvalidItem, match="call_items"):
            if call == "record":
                await turn.record({"output": []}, sent=endless)
            else:
                await turn.add_items(endless)
