"""What the simulation has found, each cut down to the smallest case."""

import gc
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from coordinator import (
    CompactionDiscarded,
    ContextOverflow,
    HistoryChanged,
    Limits,
    Reason,
    SessionCleared,
    Skipped,
    StoreError,
    StoreUnavailable,
    Summary,
)
from coordinator.blocking import BlockingCoordinator
from coordinator.core.records import Compacting
from coordinator.runtime.rows import decode_head
from coordinator.stores import SQLiteStore
from coordinator.testing import Fault, Rejection, texts
from tests.support import assistant, call, chat, during_compaction, of_type, output, user

pytestmark = pytest.mark.anyio

SUMMARY = {"type": "compaction", "encrypted_content": "opaque"}


class MeddlingStore(SQLiteStore):
    """Each hook runs once: after the next commit, or before the next look at a session."""

    after_commit = before_read = None

    def commit(self, writes):
        refused = super().commit(writes)
        self._run("after_commit")
        return refused

    def stale(self, versions):
        self._run("before_read")
        return super().stale(versions)

    def read(self, reads):
        self._run("before_read")
        return super().read(reads)

    def _run(self, name):
        if hook := vars(self).pop(name, None):
            hook()


class KeepsTheLastQuestion:
    async def compact(self, items):
        questions = [item for item in items if item.get("role") == "user"]
        return Summary([questions[-1], assistant("a summary")])


def refuse():
    raise StoreError("refused")


async def answer(session, question, hiding=()):
    async with session.turn(question, overlap=True) as turn:
        sent = [item for item in turn.input if item not in hiding]
        await turn.record({"output": [assistant(f"to {question}")]}, sent=sent)


async def test_a_commit_in_doubt_is_never_reported_as_refused(open_host, sqlite_path):
    store = MeddlingStore(sqlite_path)

    def lose_the_answer():
        store.before_read = refuse
        raise StoreUnavailable("the connection broke")

    async with open_host(store) as host:
        store.after_commit = lose_the_answer
        await host.session("s").add_items([user("once")])
        assert await host.session("s").transcript() == [user("once")]


async def test_a_write_that_landed_does_not_fail_with_the_read_after_it(open_host, sqlite_path):
    store = MeddlingStore(sqlite_path)
    async with open_host(store) as host, host.session("s").turn("q") as turn:
        store.after_commit = lambda: setattr(store, "before_read", refuse)
        await turn.record({"output": [SUMMARY, assistant("a")]}, sent=turn.input)
        assert store.before_read is None
        assert await host.session("s").transcript() == [user("q"), assistant("a")]


async def test_a_reply_to_an_output_that_was_popped_is_not_stored(open_host):
    async with open_host(wait_tokens=1) as host, host.session("s").turn("q") as turn:
        await turn.record({"output": [call("c")]}, sent=turn.input)
        await turn.add_items([output("c")])
        assert await host.session("s").pop_item() == output("c")
        with pytest.raises(HistoryChanged):
            await turn.record({"output": [call("d")]}, sent=turn.input)
        assert await host.session("s").transcript() == [user("q"), call("c")]


async def test_closing_during_a_claim_gives_the_lease_back(open_host, sqlite_path, events):
    claimed, closing = threading.Event(), threading.Event()

    class SlowToClaim(SQLiteStore):
        def commit(self, writes):
            heads = [decode_head("s", write.head).head for write in writes]
            if any(isinstance(head.compaction.phase, Compacting) for head in heads):
                claimed.set()
                closing.wait(5)
            return super().commit(writes)

    async def release():
        await anyio.wait_all_tasks_blocked()
        closing.set()

    async with (
        anyio.create_task_group() as tasks,
        open_host(SlowToClaim(sqlite_path), limits=Limits(shutdown_seconds=0)) as host,
    ):
        await host.session("s").add_items(chat(2))
        await host.session("s").compact(wait=False)
        assert await anyio.to_thread.run_sync(claimed.wait, 5)
        tasks.start_soon(release)

    assert [event.reason for event in of_type(events, CompactionDiscarded)] == [Reason.HOST_CLOSED]
    async with open_host() as host:
        assert not (await host.session("s").status()).compacting


async def test_a_filter_that_voided_one_attempt_does_not_hold_back_all_others(open_host, service):
    async with open_host(trigger_items=4) as host:
        session = host.session("s")
        await session.add_items(chat(2))
        outcome = await during_compaction(
            service, session, lambda: answer(session, "q2", hiding=chat(2)[:3])
        )
        assert outcome == Skipped(Reason.STALE)

        for question in ("q3", "q4"):
            await answer(session, question)
            await host.idle()
        assert (await session.status()).checkpoints == 1
        assert {"q0", "a0", "q1"} <= set(texts(await session.get_items()))


async def test_a_fork_copies_nothing_that_was_deleted_while_it_read(open_host, sqlite_path):
    class TruncatedBetweenPages(SQLiteStore):
        def read(self, reads):
            if any(start == 501 for read in reads for start, _ in read.ranges):
                with BlockingCoordinator(sqlite_path) as other:
                    other.session("s").truncate(500)
            return super().read(reads)

    kept = [user(f"q{n}") for n in range(499)]
    async with open_host() as host:
        await host.session("s").add_items([*kept, user("hunter2"), user("last")])
    async with open_host(TruncatedBetweenPages(sqlite_path)) as host:
        fork = await host.session("s").fork("copy")
        assert await fork.transcript() == kept
    assert b"hunter2" not in Path(sqlite_path).read_bytes()


async def test_a_piece_that_was_halved_too_far_still_gets_its_try(open_host):
    class RefusesOnce:
        refusals = 1

        async def compact(self, items):
            if self.refusals:
                self.refusals -= 1
                raise ContextOverflow("too long")
            return Summary([user("retained " * 200), SUMMARY])

    async with open_host(compactor=RefusesOnce()) as host:
        await host.session("s").add_items(chat(5))
        assert (await host.session("s").compact()).covers == 10


async def test_a_turn_keeps_its_question_when_its_own_summary_is_not_applied(open_host):
    async with open_host() as host, host.session("s").turn("mine", overlap=True) as turn:
        session = host.session("s")
        await turn.add_items([])
        await answer(session, "theirs")
        await turn.record({"output": [SUMMARY, call("c")]}, sent=turn.input)
        await answer(session, "theirs again")
        await session.compact()
        await session.add_items([user("by mistake")])
        await session.pop_item()
        await turn.add_items([output("c")])
        assert texts(item for item in turn.input if item.get("role") == "user")[-1] == "mine"


async def test_a_carried_message_is_not_kept_whole_as_the_question(open_host, service, client):
    service.context_tokens = 1_000
    long = user("long " * 2_000)
    async with open_host(keep_turns=0) as host:
        session = host.session("s")
        async with session.turn([long]):
            pass  # no request shows it, so every compaction carries it
        await session.respond(client, "q", model="m", limit=0)
        async with session.turn() as turn:
            await session.compact()
            await turn.respond(client, model="m")
        assert long in await session.transcript()


async def test_a_delete_that_a_turn_has_already_seen_is_not_called_a_takeover(
    open_host, sqlite_path
):
    def delete():
        with BlockingCoordinator(sqlite_path) as other:
            other.session("s").delete()

    store = MeddlingStore(sqlite_path)
    async with open_host(store) as host, host.session("s").turn("q") as turn:
        store.after_commit = delete
        # After a summary of its own, the turn reads the session again.
        await turn.record({"output": [SUMMARY, call("c")]}, sent=turn.input)
        with pytest.raises(SessionCleared):
            await turn.add_items([output("c")])


@pytest.mark.parametrize("stated", [False, True], ids=["known limit", "limit from a refusal"])
async def test_another_turns_question_is_not_kept_whole_as_this_turns(
    open_host, service, client, stated
):
    service.context_tokens = 1_000
    policy = {"keep_turns": 0, "context_tokens": None if stated else 1_000}
    async with open_host(compactor=KeepsTheLastQuestion(), **policy) as host:
        session = host.session("s")
        async with session.turn("mine " * 400, overlap=True) as turn:
            await turn.record({"output": [call("c")]}, sent=turn.input)
            await answer(session, "theirs " * 400)
            await session.compact()
            await session.add_items([user("by mistake")])
            await session.pop_item()  # which makes the turn read the session again
            await turn.add_items([output("c")])
            await turn.respond(client, model="m")
    sent = texts(service.requests("create")[-1]["input"])
    assert "mine " * 400 in sent and "theirs " * 400 not in sent


async def test_a_level_covers_the_call_that_a_newer_window_brings_in(open_host, service, client):
    def refuse_calls(body):
        has_call = any(item.get("type") == "function_call" for item in body["input"])
        return Rejection(400, "e7", "No.") if has_call and "mine" in texts(body["input"]) else None

    class Meddling:
        """Just before the last level is chosen, another turn's open call goes into a checkpoint."""

        def __init__(self):
            self.responses, self.requests = self, 0

        async def create(self, **body):
            self.requests += 1
            if self.requests == 3:
                async with session.turn("theirs", overlap=True) as other:
                    await other.record({"output": [call("open")]}, sent=other.input)
                await answer(session, "later")
                await session.compact()
                await session.add_items([user("by mistake")])
                await session.pop_item()  # which makes the refused turn read the session again
            return await client.responses.create(**body)

    service.refuse = refuse_calls
    async with open_host(compactor=KeepsTheLastQuestion(), keep_turns=0) as host:
        session = host.session("s")
        await session.add_items([user("q"), call("c"), output("c"), assistant("a")])
        await session.respond(Meddling(), "mine", model="m", overlap=True)
        assert (await session.status()).lowered.level == "text"


async def test_a_client_that_keeps_its_last_error_is_collected(open_host):
    class Client:
        def __init__(self):
            self.responses = self

        async def create(self, **body):
            self.last_error = ConnectionError()  # its traceback will lead back to the turn
            raise self.last_error

    client = Client()
    async with open_host() as host:
        with suppress(ConnectionError):
            await host.session("s").respond(client, "q", model="m")
    client = weakref.ref(client)
    gc.collect()
    assert client() is None


@pytest.mark.parametrize(("context", "has_summary"), [(1_000, True), (100, False)])
async def test_a_shortened_request_has_its_question_or_the_summary_of_it(
    open_host, service, context, has_summary
):
    service.fail("compact", Fault.SERVER_ERROR, times=99)
    async with open_host(context_tokens=context) as host, host.session("s").turn("mine") as turn:
        await turn.record({"output": [SUMMARY, call("c")]}, sent=turn.input)
        await turn.add_items([output("c", "long " * 2_000)])
        assert (SUMMARY in turn.input, user("mine") in turn.input) == (has_summary, not has_summary)


async def test_a_pin_that_is_set_between_two_tries_costs_no_refusal(open_host, service, client):
    class Pinning:
        def __init__(self):
            self.responses = self

        async def create(self, **body):
            await session.pin("count", str(service.calls["create"]))
            return await client.responses.create(**body)

    def refuse_calls(body):
        has_call = any(item.get("type") == "function_call" for item in body["input"])
        return Rejection(400, "e7", "No.") if has_call else None

    service.refuse = refuse_calls
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([user("q"), call("c"), output("c"), assistant("a")])
        await session.respond(Pinning(), "mine", model="m")
    assert len(service.rejections) == 3  # as it was, once more, and portable


async def test_pins_outlast_a_followed_history_whose_new_start_fails_halfway(
    open_host, sqlite_path
):
    class RefusesSecondParts(SQLiteStore):
        def commit(self, writes):
            if b"the last item" in b"".join(row for write in writes for _, row in write.rows):
                refuse()
            return super().commit(writes)

    async with open_host(RefusesSecondParts(sqlite_path)) as host:
        session = host.session("s")
        await session.follow(chat(2))
        await session.pin("goal", "keep me")
        await session.compact()
        await session.drop_originals()
        with pytest.raises(StoreError):
            await session.follow([*chat(1_000, start=5), user("the last item")])
        assert await session.pins() == {"goal": "keep me"}
