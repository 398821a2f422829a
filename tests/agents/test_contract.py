"""What we rely on in the Agents SDK's private parts, and what happens without it."""

import sys

import pytest
from agents import Agent, OpenAIResponsesModel, RunContextWrapper, Runner, function_tool
from agents.memory import Session, is_openai_responses_compaction_aware_session
from agents.run_internal import run_loop
from agents.run_internal.items import digest_input_item

from coordinator import Reason, TurnError
from coordinator.agents import AgentSession, exchange, saved_runs
from coordinator.testing import function_call
from tests.support import kinds

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def agent(client):
    return Agent(name="main", model=OpenAIResponsesModel("m", client))


async def test_the_runner_leaves_digests_of_its_latest_exchange(open_host, agent):
    async with open_host() as host:
        session = AgentSession("s", host)
        assert isinstance(session, Session)
        assert is_openai_responses_compaction_aware_session(session)
        await Runner.run(agent, "one", session=session)
        wrapper = (await Runner.run(agent, "two", session=session)).context_wrapper
        digests = tuple(map(digest_input_item, await session.get_items()))
    assert wrapper._session_compaction_model_exchange == (digests, None)
    assert wrapper._session_compaction_is_automatic is False


@pytest.mark.parametrize("changed", [None, ["another", "shape"], (("other digests",), None)])
async def test_without_them_nothing_is_folded(open_host, agent, service, caplog, changed):
    class Context(RunContextWrapper):
        _session_compaction_model_exchange = property(lambda _: changed, lambda _, value: None)

    exchange.warn_once.cache_clear()
    async with open_host(trigger_items=1) as host:
        for n in range(4):
            await Runner.run(agent, f"q{n}", session=AgentSession("s", host), context=Context(None))
        await host.idle()
        status = await host.session("s").status()
    assert (status.last_skip, status.withheld) == (Reason.UNKNOWN_COVERAGE, 0)
    assert service.calls["compact"] == 0
    assert caplog.text.count("this version of openai-agents") == (not isinstance(changed, tuple))
    assert caplog.text.count("is not being compacted") == 1


async def test_a_run_says_so_if_the_runner_no_longer_asks_us_for_its_model(
    open_host, agent, service, monkeypatch
):
    async with open_host() as host:
        await AgentSession("s", host).run(agent, "one")
        ours = run_loop.get_model
        for name, module in list(sys.modules.items()):  # the caller differs between versions
            if name.startswith("agents.") and vars(module).get("get_model") is ours:
                monkeypatch.setattr(module, "get_model", ours.__wrapped__)
        with pytest.raises(TurnError, match="this version of openai-agents"):
            await AgentSession("s", host).run(agent, "two")
    assert service.calls["create"] == 1


async def test_we_can_tell_when_the_runner_settles_a_resumed_write(open_host, agent, service):
    @function_tool(needs_approval=True)
    def risky() -> str:
        return "done"

    class Watching(AgentSession):
        async def get_items(self, limit=None, *, wrapper=None):
            state = saved_runs.settling_run()
            seen.append(state and saved_runs.saved_run(state))
            return await super().get_items(limit, wrapper=wrapper)

    agent, seen = agent.clone(tools=[risky]), []
    service.script([function_call("risky")])
    async with open_host() as host:
        state = (await Runner.run(agent, "go", session=Watching("s", host))).to_state()
        state.approve(state.get_interruptions()[0])
        await Runner.run(agent, state, session=Watching("s", host))
    beginning, saved = seen
    assert (beginning, saved.handed_off, kinds(saved.input)) == (None, False, ["user"])
    assert kinds(saved.made) == ["function_call", *kinds(saved.unsettled)]
    assert kinds(saved.unsettled) == ["function_call_output"]
