"""Ways to run an agent of the Agents SDK on a session, and a model that calls tools."""

import itertools
from importlib.metadata import version

import pytest
from agents import Runner
from agents.run import ModelInputData
from packaging.version import Version

from coordinator.agents import AgentSession
from coordinator.testing import function_call, message

NEEDS_0_30 = pytest.mark.skipif(
    Version(version("openai-agents")) < Version("0.30"), reason="the older Runner differs here"
)
MANAGED = ["run", "run_streamed"]
BARE = ["Runner.run", "Runner.run_streamed"]


def ways(*names):
    return pytest.mark.parametrize("run", names, indirect=True)


def runner(way):
    async def run(host, agent, input, *, session_id="s", settings=None, **options):
        session = AgentSession(session_id, host, settings)
        if way in BARE:
            options["session"] = session
        start = getattr(Runner if way in BARE else session, way.removeprefix("Runner."))
        if not way.endswith("streamed"):
            return await start(agent, input, **options)
        result = start(agent, input, **options)
        async for _ in result.stream_events():
            pass
        return result

    run.way = way
    return run


def model_filter(change):
    return lambda data: ModelInputData(change(data.model_data.input), data.model_data.instructions)


def calling(tool, times):
    """A model that calls the tool so many times, with the call's number, and then answers."""
    numbers = itertools.count()

    def model(body):
        n = next(numbers)
        return [function_call(tool, {"n": n})] if n < times else [message("done")]

    return model
