import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from agents import Agent, OpenAIResponsesModel, Runner

from coordinator import (
    HostClosed,
    InvalidItem,
    OpenAICompactor,
    Policy,
    Session,
    TurnError,
    WrongLoop,
)
from coordinator.agents import AgentSession
from coordinator.blocking import BlockingCoordinator, BlockingSession
from tests.support import assistant, kinds, user


@pytest.fixture
def host(sqlite_path, client):
    options = {"compactor": OpenAICompactor(client, "m"), "policy": Policy(trigger_items=3)}
    with BlockingCoordinator(sqlite_path, **options) as host:
        yield host


def test_it_has_every_method_of_a_session():
    public = {name for name in dir(Session) if not name.startswith("_")}
    assert public <= set(dir(BlockingSession))


def test_many_threads_share_a_session(host):
    def converse(n):
        with host.session("s").turn(f"q{n}") as turn:
            turn.record({"output": [assistant(f"a{n}")]}, sent=turn.input)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(converse, range(40)))
    host.idle()
    assert kinds(host.session("s").transcript()) == ["user", "assistant"] * 40
    assert host.stats().compactions_applied > 0
    assert [info.session_id for info in host.sessions()] == ["s"]


def test_errors_come_out_as_themselves(host, client):
    session = host.session("s")
    with pytest.raises(InvalidItem):
        session.add_items([b"bytes"])
    with pytest.raises(KeyError), session.turn("fails"):
        raise KeyError
    with session.turn("outer"):
        with pytest.raises(TurnError), session.turn("inner"):
            pass
        with pytest.raises(TurnError):
            session.respond(client, "inner", model="m")
    assert session.get_items() == [user("outer")]
    host.close()
    with pytest.raises(HostClosed):
        session.get_items()


@pytest.mark.parametrize("how", ["run_sync", "another loop"])
def test_the_runner_works_through_it(host, service, how):
    agent = Agent(name="main", model=OpenAIResponsesModel("m", service.client()))
    for n in range(4):
        options = {"session": AgentSession("s", host)}
        if how == "run_sync":
            Runner.run_sync(agent, f"q{n}", **options)
        else:
            asyncio.run(Runner.run(agent, f"q{n}", **options))
    host.idle()
    assert host.session("s").status().covers >= 4


def test_an_async_host_on_another_loop_fails_at_once(host, service):
    agent = Agent(name="main", model=OpenAIResponsesModel("m", service.client()))
    with pytest.raises(WrongLoop, match="BlockingCoordinator"):
        Runner.run_sync(agent, "q", session=AgentSession("s", host.host))


def test_closing_ends_open_turns_and_calls_that_hang(host, service, client):
    gate = service.hold("create")
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(host.session("a").respond, client, "q", model="m")
        host.submit(gate.arrived).result()
        with pytest.raises(HostClosed), host.session("b").turn("q"):
            host.close()
        assert isinstance(stuck.exception(), HostClosed)
