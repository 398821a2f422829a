"""What we rely on in the Agents SDK's private parts, and what happens without it."""

import pytest
from agents import Agent, OpenAIResponsesModel, RunContextWrapper, Runner
from agents.memory import Session, is_openai_responses_compaction_aware_session
from agents.run_internal.items import digest_input_item

from coordinator import Reason
from coordinator.agents import AgentSession, exchange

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
