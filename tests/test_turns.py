"""Native turns, through the real `openai` client."""

import anyio
import openai
import pytest

from coordinator import (
    HostClosed,
    InvalidInput,
    Reason,
    ReasoningDropped,
    SessionCleared,
    TurnError,
)
from coordinator.testing import Fault, function_call, message, reasoning, texts
from tests.support import (
    assert_nothing_lost,
    assistant,
    call,
    chat,
    gather,
    kinds,
    of_type,
    output,
    sent_to_compactor,
    user,
)

pytestmark = pytest.mark.anyio


async def exchange(turn, client, sent=None, **options):
    sent = turn.input if sent is None else sent
    response = await client.responses.create(model="m", input=sent, **options)
    await turn.record(response, sent=sent)
    return response


async def test_respond_sends_the_window_and_stores_the_turn(open_host, service, client):
    async with open_host() as host:
        first = await host.session("s").respond(client, "one", model="m")
        second = await host.session("s").respond(client, "two", model="m", instructions="be brief")
        said = ["one", first.output_text, "two", second.output_text]
        assert texts(await host.session("s").transcript()) == said
    assert texts(service.requests("create")[1]["input"]) == said[:3]
    assert service.requests("create")[1]["instructions"] == "be brief"


@pytest.mark.parametrize("way", ["turn.add_items", "in sent", "session.add_items", "own list"])
async def test_a_tool_loop_stores_each_item_once(open_host, service, client, way):
    service.script([reasoning(), function_call("f", {}, "c")], [reasoning(), message("done")])
    async with open_host() as host:
        session = host.session("s")
        async with session.turn("go") as turn:
            first = turn.input
            response = await exchange(turn, client, first)
            if way == "turn.add_items":
                await turn.add_items([output("c")])
                sent = turn.input
            elif way == "own list":
                sent = [*first, *response.output, output("c")]
            else:
                sent = [*turn.input, output("c")]
            if way == "session.add_items":
                await session.add_items([output("c")])
            await exchange(turn, client, sent)
        stored = "user reasoning function_call function_call_output reasoning assistant"
        assert kinds(await session.transcript()) == stored.split()
        assert (await session.compact()).covers == 6


@pytest.mark.parametrize("helper", [False, True])
async def test_a_streamed_response(open_host, client, helper):
    async with open_host() as host:
        async with host.session("s").turn("hello") as turn:
            sent = turn.input
            if helper:
                async with client.responses.stream(model="m", input=sent) as stream:
                    response = await stream.get_final_response()
            else:
                stream = await client.responses.create(model="m", input=sent, stream=True)
                with pytest.raises(InvalidInput, match="stream"):
                    await turn.record(stream, sent=sent)
                response = [event async for event in stream][-1].response
            await turn.record(response, sent=sent)
        assert texts(await host.session("s").transcript()) == ["hello", response.output_text]
        await assert_nothing_lost(host.session("s"))


@pytest.mark.parametrize("overlap", [False, True])
async def test_turns_queue_unless_allowed_to_overlap(open_host, service, client, overlap):
    async with open_host() as host:
        session = host.session("s")
        await gather(*(session.respond(client, q, model="m", overlap=overlap) for q in "abc"))
        assert kinds(await session.transcript()) == ["user", "assistant"] * 3
    sizes = [len(body["input"]) for body in service.requests("create")]
    assert sizes == ([1, 1, 1] if overlap else [1, 3, 5])


async def test_a_turn_inside_a_turn_raises(open_host, client):
    async with open_host() as host:
        session = host.session("s")
        async with session.turn("outer"):
            with pytest.raises(TurnError, match="inside a turn"):
                await session.respond(client, "inner", model="m")
            [in_a_task] = await gather(session.respond(client, "inner", model="m"))
            assert isinstance(in_a_task, TurnError)
            await host.session("other").respond(client, "fine", model="m")
        await session.respond(client, "after", model="m")
        assert texts(await session.transcript())[:2] == ["outer", "after"]


async def test_failed_and_cancelled_turns_leave_a_usable_session(open_host, service, client):
    async with open_host() as host:
        session = host.session("s")
        service.fail("create", Fault.SERVER_ERROR)
        with pytest.raises(openai.InternalServerError):
            await session.respond(client, "fails", model="m")
        with pytest.raises(TurnError, match="failed"):
            async with session.turn("fails") as turn:
                await turn.record({"status": "failed", "output": []}, sent=turn.input)
        assert await session.transcript() == []

        service.script([reasoning(), function_call("f", {})])
        with anyio.CancelScope() as scope:
            async with session.turn("cancelled in a tool") as turn:
                await exchange(turn, client)
                scope.cancel()
                await anyio.sleep_forever()
        await session.respond(client, "next", model="m")
        assert kinds(service.requests("create")[-1]["input"]) == [
            "user",
            "reasoning",
            "function_call",
            "function_call_output",
            "user",
        ]
        assert (await session.status()).withheld == 0


@pytest.mark.parametrize("history", [[], chat(1)])
async def test_a_turn_that_spans_a_clear_writes_nothing(open_host, any_db, client, history):
    async with open_host(any_db) as host, open_host(any_db) as other:
        await host.session("s").set_metadata({"title": "exists, though it may be empty"})
        await host.session("s").add_items(history)
        with pytest.raises(SessionCleared):
            async with host.session("s").turn("hello") as turn:
                await other.session("s").clear_session()
                await exchange(turn, client)
        assert await host.session("s").transcript() == []


async def test_a_queued_turn_is_answered_when_the_host_closes(open_host, client):
    async with anyio.create_task_group() as tasks, open_host() as host:
        session, held, closed = host.session("s"), anyio.Event(), anyio.Event()

        async def hold():
            async with session.turn():
                held.set()
                await closed.wait()

        async def queue():
            with pytest.raises(HostClosed, match="waited for another"):
                await session.respond(client, "queued", model="m")
            closed.set()

        tasks.start_soon(hold)
        await held.wait()
        tasks.start_soon(queue)
        await anyio.wait_all_tasks_blocked()


@pytest.mark.parametrize("limit", range(7))
async def test_a_limit_keeps_the_checkpoint_and_stays_valid(open_host, service, client, limit):
    service.reasoning = True
    async with open_host() as host:
        session = host.session("s")
        await session.add_items(chat(1))
        await session.compact()
        service.script([reasoning(), function_call("f", {}, "c")])
        await session.respond(client, "go", model="m")
        await session.respond(client, [output("c")], model="m")
        await session.respond(client, "limited", model="m", limit=limit)
        assert kinds(service.requests("create")[-1]["input"])[:2] == ["user", "compaction"]
        await session.compact(mode="input")
        assert "go" in sent_to_compactor(service)
        await assert_nothing_lost(session)


@pytest.mark.parametrize("redacts", [False, True])
async def test_a_filter_marks_what_it_hid_for_good(open_host, service, client, redacts):
    secret = [user("q"), call("c"), output("c", "SECRET"), assistant("a")]
    async with open_host(trigger_items=2) as host:
        session = host.session("s")
        await session.add_items(secret)
        async with session.turn("filtered") as turn:
            sent = turn.input
            sent[1:3] = [call("c"), output("c", "[redacted]")] if redacts else []
            await exchange(turn, client, sent)
        await host.idle()
        assert "a" in sent_to_compactor(service)
    async with open_host(trigger_items=2) as host:
        session = host.session("s")
        for n in range(4):
            await session.respond(client, f"q{n}", model="m", limit=2)
            await host.idle()
        await session.compact(mode="input")
        await session.rebuild()
        assert "SECRET" not in sent_to_compactor(service)
        assert ("[redacted]" in sent_to_compactor(service)) == redacts
        assert ((await session.get_items())[-2:] == secret[1:3]) != redacts
        assert await session.undo_compaction()
        await session.compact(include_withheld=True)
        assert "SECRET" in sent_to_compactor(service)
        assert "function_call" not in kinds(await session.get_items())


async def test_a_filter_that_hides_all_that_could_be_folded_says_so(open_host, client):
    async with open_host(trigger_items=3) as host:
        session = host.session("s")
        await session.add_items([assistant("hidden"), user("q"), call("c"), output("c")])
        async with session.turn() as turn:
            await exchange(turn, client, turn.input[1:])
        await host.idle()
        assert (await session.status()).last_skip is Reason.TRANSFORMED


async def test_a_retained_message_that_is_hidden_later_is_not_sent_again(
    open_host, service, client
):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([user("SECRET"), *chat(1)])
        await session.compact()
        async with session.turn("filtered") as turn:
            await exchange(turn, client, turn.input[1:])
        await session.respond(client, "open", model="m")
        await session.compact()
        await session.rebuild()
        assert sent_to_compactor(service).count("SECRET") == 1


async def test_reordering_and_adding_context_hide_nothing(open_host, service, client):
    async with open_host() as host:
        session = host.session("s")
        async with session.turn([user("a"), user("b")]) as turn:
            await exchange(turn, client, turn.input[::-1])
        async with session.turn("c") as turn:
            await exchange(turn, client, [user("retrieved"), *turn.input])
        assert (await session.compact()).covers == 5
        assert sent_to_compactor(service) == texts(await session.transcript())


async def test_an_automatic_cut_stops_before_what_others_appended(open_host, service, client):
    async with open_host(trigger_items=1, keep_turns=0) as host:
        session = host.session("s")
        await session.add_items(chat(1))
        async with session.turn("mine") as turn:
            await session.add_items([user("unseen")])
            await exchange(turn, client)
        await host.idle()
        assert sent_to_compactor(service) == ["q0", "a0"]


async def test_unstored_reasoning_is_not_replayed_by_id(open_host, service, client):
    service.reasoning = True
    async with open_host() as host:
        for text in "ab":
            await host.session("s").respond(client, text, model="m", store=False)
        assert (await host.session("s").compact()).covers == 6
        assert service.rejections == []


async def test_reasoning_that_the_service_drops_is_reported(open_host, events):
    drop = {"type": "reasoning", "id": "rs_1", "action": "removed", "reason": "prefix_mismatch"}
    async with open_host() as host, host.session("s").turn("q") as turn:
        await turn.record({"output": [], "input_transformations": [drop] * 2}, sent=turn.input)
    assert of_type(events, ReasoningDropped) == [ReasoningDropped("s", 2, "prefix_mismatch")]


MANAGED = {"context_management": [{"type": "compaction", "compact_threshold": 1}]}


@pytest.mark.parametrize("case", ["full", "limited", "interleaved", "popped"])
async def test_server_side_compaction(open_host, service, client, case):
    async with open_host() as host:
        session = host.session("s")
        await session.add_items([{"role": "system", "content": "rules"}, *chat(3)])
        async with session.turn("q", limit=2 if case == "limited" else None) as turn:
            if case == "interleaved":
                await session.add_items([user("meanwhile")])
            if case == "popped":
                await session.add_items([user("meanwhile")])
                await session.pop_item()
            await exchange(turn, client, **MANAGED)
        window, transcript = await session.get_items(), await session.transcript()
        assert "compaction" not in kinds(transcript)
        if case == "full":
            assert kinds(window) == ["system", "compaction"]
        else:
            assert window == transcript
        await assert_nothing_lost(session)
        assert service.calls["compact"] == 0


async def test_a_compaction_item_that_is_merely_added_prunes_nothing(open_host):
    items = [*chat(1), {"type": "compaction", "encrypted_content": "x"}]
    async with open_host() as host:
        await host.session("s").add_items(items)
        assert await host.session("s").get_items() == items
