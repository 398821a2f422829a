"""Real cancellation on asyncio, which pierces anyio's shields, with a real thread and SQLite."""

import asyncio
import itertools
import random
import threading
from contextlib import suppress

import pytest

from coordinator import Compacted, Coordinator, HostClosed, Limits, Policy, Summary
from coordinator.testing import texts
from tests.support import assistant, call, chat, output, user

pytestmark = pytest.mark.anyio

SUMMARY = {"type": "compaction", "encrypted_content": "opaque"}
TRIES = 25


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Compactor:
    async def compact(self, items):
        await asyncio.sleep(0)
        return Summary([SUMMARY])


def open_host(db=":memory:", **limits):
    return Coordinator(db, compactor=Compactor(), limits=Limits(**limits))


async def spin(cycles):
    for _ in range(cycles):
        await asyncio.sleep(0)


async def by_cancel(coroutine, moment):
    """Cancel once `moment` has been awaited. Returns whether that cut the coroutine short."""
    task = asyncio.create_task(coroutine)
    await spin(1)
    await moment(task)
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return task.cancelled()


async def by_timeout(coroutine, moment):
    async def timed():
        with suppress(TimeoutError):
            async with timeout:
                await coroutine

    timeout = asyncio.timeout(None)
    task = asyncio.create_task(timed())
    await spin(1)
    await moment(task)
    if not task.done():
        timeout.reschedule(0)
    await task
    return timeout.expired()


def moments(seed):
    """At once, and then at random: after some of the task's wake-ups, and some loop cycles more."""
    dice = random.Random(seed)

    def moment(wakes, cycles):
        async def wait(task):
            for _ in range(wakes):
                if (parked_on := task._fut_waiter) is not None:  # asyncio has no public name for it
                    await asyncio.wait([parked_on])
                await spin(1)
            await spin(cycles)

        return wait

    yield moment(0, 0)
    for _ in range(TRIES - 1):
        yield moment(dice.choice((0, 0, 1, 2, 3)), int(2 ** dice.uniform(0, 6)) - 1)


async def tool_turn(host, session):
    async with session.turn("q") as turn:
        await turn.record({"output": [call("c")]}, sent=turn.input)
        await turn.add_items([output("c")])
        await turn.record({"output": [assistant("a")]}, sent=turn.input)


async def restore(host, session):
    await host.session(f"{session.session_id} copy").restore(await session.export())


async def wait_until_idle(host, session):
    await session.compact(wait=False)
    await host.idle()


async def look(host, session):
    copy = host.session(f"{session.session_id} copy")
    return await session.get_items(), await session.transcript(), await copy.transcript()


def state(transcript, covers=2, floor=0, copy=()):
    return [SUMMARY] * bool(covers) + transcript[covers:], transcript[floor:], list(copy)


BEFORE = state(chat(2))
FOLDED = state(chat(2), covers=4)
TOOL_TURN = [*chat(2), user("q"), call("c"), output("c"), assistant("a")]

CALLS = {
    "add_items": (lambda _, s: s.add_items(chat(1, start=2), key="k"), [state(chat(3))]),
    "get_items": (lambda _, s: s.get_items(), [BEFORE]),
    "transcript": (lambda _, s: s.transcript(), [BEFORE]),
    "status": (lambda _, s: s.status(), [BEFORE]),
    "pop_item": (lambda _, s: s.pop_item(), [state(chat(2)[:3])]),
    "clear_session": (lambda _, s: s.clear_session(), [state([], covers=0)]),
    "compact": (lambda _, s: s.compact(), [FOLDED]),
    "rebuild": (lambda _, s: s.rebuild(), [FOLDED]),
    "undo_compaction": (lambda _, s: s.undo_compaction(), [state(chat(2), covers=0)]),
    "drop_originals": (lambda _, s: s.drop_originals(), [state(chat(2), floor=2)]),
    "export and restore": (restore, [state(chat(2), copy=chat(2))]),
    "turn": (tool_turn, [state(TOOL_TURN[:length]) for length in (6, 7, 8)]),
    "idle": (wait_until_idle, [FOLDED]),
    "sessions": (lambda host, _: host.sessions(), [BEFORE]),
    "expire": (lambda host, _: host.expire(0), [state([], covers=0)]),
}
"""Each call, and the states that its writes lead to in turn."""


async def prepared(host, name):
    session = host.session(name)
    await session.add_items(chat(1))
    await session.compact()
    await session.add_items(chat(1, start=1))
    return session


async def assert_still_works(session):
    """No turn, lease or slot is left held."""
    async with asyncio.timeout(5):
        async with session.turn("next") as turn:
            await turn.record({"output": [assistant("fine")]}, sent=turn.input)
        assert isinstance(await session.compact(mode="input"), Compacted)


@pytest.mark.parametrize("interrupt", [by_cancel, by_timeout])
@pytest.mark.parametrize("name", CALLS)
async def test_a_cancelled_call_happened_wholly_or_not_at_all(name, interrupt):
    perform, states = CALLS[name]
    cut_short = 0
    async with open_host(compactions=1) as host:
        for number, moment in enumerate(moments(name)):
            session = await prepared(host, f"s{number}")
            cancelled = await interrupt(perform(host, session), moment)
            cut_short += cancelled
            await host.idle()
            assert await look(host, session) in ([BEFORE, *states] if cancelled else states[-1:])
            await assert_still_works(session)
    assert cut_short


@pytest.mark.parametrize("interrupt", [by_cancel, by_timeout])
async def test_a_cancelled_respond_stores_the_whole_turn_or_nothing(interrupt, client):
    cut_short = 0
    async with open_host() as host:
        for number, moment in enumerate(moments("respond")):
            session = host.session(f"s{number}")
            cancelled = await interrupt(session.respond(client, "q", model="m"), moment)
            cut_short += cancelled
            assert len(await session.transcript()) in ((0, 2) if cancelled else (2,))
            await assert_still_works(session)
    assert cut_short


@pytest.mark.parametrize("interrupt", [by_cancel, by_timeout])
async def test_cancelling_some_callers_does_not_disturb_the_others(interrupt):
    """They wait in every line there is: for a mailbox, an actor, a turn and a compaction."""
    policy, limits = Policy(trigger_items=2, wait_tokens=1), Limits(mailbox=1, live_sessions=1)

    async def speak(session, text):
        async with session.turn(text) as turn:
            await turn.record({"output": [assistant(f"to {text}")]}, sent=turn.input)
        await session.add_items([user(f"after {text}")])

    async with Coordinator(":memory:", compactor=Compactor(), policy=policy, limits=limits) as host:
        sessions, tasks = [host.session("s"), host.session("t")], []
        async with asyncio.timeout(20), asyncio.TaskGroup() as group:
            for session, (n, moment) in itertools.product(sessions, enumerate(moments("lines"))):
                tasks.append(group.create_task(interrupt(speak(session, f"doomed {n}"), moment)))
                group.create_task(speak(session, f"spared {n}"))
        assert any(task.result() for task in tasks)
        for session in sessions:
            said = texts(await session.transcript())
            assert len(said) == len(set(said))
            assert sum("spared" in text for text in said) == 3 * TRIES
            assert all(f"to {text}" in said for text in said if text.startswith("doomed"))


@pytest.mark.parametrize("interrupt", [by_cancel, by_timeout])
@pytest.mark.parametrize("phase", ["opening", "serving", "closing"])
async def test_a_cancelled_host_answers_every_caller_and_leaves_nothing(tmp_path, phase, interrupt):
    tasks_before, threads_before = asyncio.all_tasks(), set(threading.enumerate())
    cut_short = 0
    for number, moment in enumerate(moments(phase)):
        db, acknowledged, writers = tmp_path / f"{number}.db", [], []
        reached = {name: asyncio.Event() for name in ("opening", "serving", "closing")}

        async def in_phase(task, moment=moment, reached=reached):
            await reached[phase].wait()
            await moment(task)

        async with asyncio.timeout(10):
            cut_short += await interrupt(serve(db, reached, writers, acknowledged), in_phase)
            await asyncio.gather(*writers)
        assert asyncio.all_tasks() == tasks_before

        async with open_host(db) as host:
            said = texts(await host.session("s").transcript())
        assert len(said) == len(set(said))
        assert set(acknowledged) <= set(said)
    assert cut_short
    for thread in set(threading.enumerate()) - threads_before:
        thread.join(5)
        assert not thread.is_alive()


async def serve(db, reached, writers, acknowledged):
    """Open a host, and close it again while three callers write and compact without a pause."""

    async def write(session, writer):
        with suppress(HostClosed):
            for number in itertools.count():
                await session.add_items([user(f"{writer} {number}")])
                acknowledged.append(f"{writer} {number}")
                await session.compact(wait=writer == 0)

    reached["opening"].set()
    async with open_host(db) as host:
        writers += [asyncio.create_task(write(host.session("s"), writer)) for writer in range(3)]
        reached["serving"].set()
        while len(acknowledged) < 6:
            await host.session("s").status()
        reached["closing"].set()
