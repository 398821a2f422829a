"""A compactor and a policy for each session, and hosts that do not live long."""

import logging

import anyio
import pytest

from coordinator import (
    CompactionApplied,
    CompactionError,
    Coordinator,
    InvalidInput,
    Limits,
    OpenAICompactor,
    Policy,
    Summary,
)
from coordinator.testing import Fault, SimulatedService
from tests.support import assert_nothing_lost, assistant, chat, gather, of_type
from tests.support.virtual import Inline, on_virtual_time

pytestmark = pytest.mark.anyio


@pytest.fixture
def services():
    return {name: SimulatedService(seed, account=name) for seed, name in enumerate("ab")}


@pytest.fixture
def compactor_for(services):
    def compactor_for(session_id):
        tenant = session_id[0]
        return OpenAICompactor(services[tenant].client(api_key=tenant), f"model-{tenant}")

    return compactor_for


@pytest.mark.parametrize("is_async", [False, True])
async def test_each_tenant_has_its_own(services, compactor_for, events, is_async):
    async def async_policy(session_id):
        return Policy(trigger_items=(await host.session(session_id).metadata())["trigger"])

    async def async_compactor(session_id):
        return compactor_for(session_id)

    functions = {"compactor": compactor_for, "policy": lambda id: Policy(trigger_items=int(id[1]))}
    if is_async:
        functions = {"compactor": async_compactor, "policy": async_policy}
    async with Coordinator(":memory:", **functions, on_event=events.append) as host:
        for name in ("a2", "b3", "b9"):
            await host.session(name).set_metadata({"trigger": int(name[1])})
            for n in range(4):
                await host.session(name).respond(services[name[0]].client(), f"q{n}", model="m")
                await host.idle()
            await assert_nothing_lost(host.session(name))
    billed = {(event.session_id, event.usage.model) for event in of_type(events, CompactionApplied)}
    assert billed == {("a2", "model-a"), ("b3", "model-b")}


@pytest.mark.parametrize("trouble", ["429", "backlog"])
async def test_one_tenant_does_not_hold_up_another(services, compactor_for, trouble):
    fault = Fault.RATE_LIMIT if trouble == "429" else Fault.HANG
    services["a"].fail("compact", fault, times=99, retry_after=3_000)
    limits = Limits(compactions=2, shutdown_seconds=0)
    async with Coordinator(":memory:", compactor=compactor_for, limits=limits) as host:
        gate = services["a"].hold("compact")
        for n in range(8):
            await host.session(f"a{n}").add_items(chat(9))
            await host.session(f"a{n}").compact(wait=False)
        await gate.arrived()
        gate.release()
        await host.session("b").add_items(chat(1))
        assert (await host.session("b").compact()).covers == 2
    assert services["a"].calls["compact"] == 1


@pytest.mark.parametrize("which", ["compactor", "policy"])
@pytest.mark.parametrize("raises", [False, True])
async def test_a_function_that_fails_fails_only_that_compaction(client, which, raises):
    good = {"compactor": OpenAICompactor(client, "m"), "policy": Policy(trigger_items=1)}

    def choose(session_id):
        if session_id == "bad" and raises:
            raise KeyError("SECRET")
        return good[which] if session_id == "good" else "nonsense"

    async with Coordinator(":memory:", **good | {which: choose}) as host:
        for name in ("bad", "good") * 2:
            await host.session(name).respond(client, "q", model="m")
            await host.idle()
        bad, fine = [await host.session(name).status() for name in ("bad", "good")]
        assert (bad.checkpoints, fine.checkpoints) == (0, 1)
        assert which in bad.last_error and "SECRET" not in bad.last_error
        with pytest.raises(CompactionError):
            await host.session("bad").compact()


@pytest.mark.parametrize("mode", [None, "fast"])
def test_a_compactors_mode_is_checked(client, mode):
    compactor = OpenAICompactor(client, "m")
    compactor.mode = mode
    with pytest.raises(InvalidInput, match="mode must be one of"):
        Coordinator(":memory:", compactor=compactor)


@on_virtual_time
async def test_a_host_for_each_request_compacts_in_the_end(sqlite_path, caplog):
    calls = []

    class Slow:
        async def compact(self, items):
            calls.append(items)
            await anyio.sleep(25)
            return Summary([assistant("summary")])

    statuses = []
    for n in range(4):
        options = {"compactor": Slow(), "policy": Policy(trigger_items=2), "runtime": Inline}
        async with Coordinator(sqlite_path, **options) as host:
            statuses.append(await host.session("s").status())
            async with host.session("s").turn(f"q{n}") as turn:
                await turn.record({"output": [assistant("a")]}, sent=turn.input)
        await anyio.sleep(5)
    assert "keep one host open" in statuses[2].last_error
    assert (statuses[3].checkpoints, statuses[3].usage.calls, statuses[3].last_error) == (
        1,
        2,
        None,
    )
    assert "host closed" in next(r for r in caplog.records if r.levelno == logging.WARNING).message


async def test_turns_made_together_queue_in_sibling_tasks(open_host):
    async def take(turn):
        async with turn:
            await turn.record({"output": [assistant("a")]}, sent=turn.input)

    async with open_host() as host:
        turns = [host.session("s").turn(text) for text in "xy"]
        assert await gather(*map(take, turns)) == [None, None]
        assert len(await host.session("s").transcript()) == 4


async def test_a_turn_queues_behind_a_streaming_generator_that_was_left(open_host, client):
    async def stream(session):
        async with session.turn("left"):
            yield "first token"

    async def close(generator):
        await anyio.wait_all_tasks_blocked()
        await generator.aclose()

    async with open_host() as host:
        generator = stream(host.session("s"))
        await anext(generator)
        reply, _ = await gather(host.session("s").respond(client, "q", model="m"), close(generator))
        assert reply.output_text
