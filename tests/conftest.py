import gc
import itertools
import os
from contextlib import asynccontextmanager
from pathlib import Path

import agents
import pytest

from coordinator import Coordinator, OpenAICompactor, Policy
from coordinator.runtime import Runtime
from coordinator.stores.sqlite import proxy
from coordinator.testing import SimulatedService
from tests.support.children import idle_or_new_child, stop_idle_children
from tests.support.postgres import Server
from tests.support.sdk import runner

agents.set_tracing_disabled(True)

_schemas = itertools.count()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported now lives to the end, and each pass of the collector would go over it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    stop_idle_children()


@pytest.fixture(autouse=True)
def _sqlite_processes(request):
    """Not through `monkeypatch`, whose changes would then outlast those of other fixtures."""
    if request.node.get_closest_marker("own_sqlite_process"):
        stop_idle_children()
        yield
    else:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(proxy, "Child", idle_or_new_child)
            yield


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def postgres():
    """A throwaway server on loopback."""
    with Server.throwaway() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return f"{postgres.url}?schema=test_{next(_schemas)}"


@pytest.fixture
def sqlite_path(tmp_path):
    return str(tmp_path / "sessions.db")


@pytest.fixture(params=["sqlite_path", "postgres_url"])
def any_db(request):
    """Each kind of store in turn, empty."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def service():
    return SimulatedService()


@pytest.fixture
def client(service):
    return service.client()


@pytest.fixture
def events():
    return []


@pytest.fixture
def open_host(sqlite_path, client, events):
    """Opens a host that compacts through the simulated service. Keywords go to the policy."""

    async def collect(event):
        events.append(event)

    @asynccontextmanager
    async def open_host(
        db=sqlite_path, *, compactor=None, limits=None, mode="auto", runtime=Runtime, **policy
    ):
        async with Coordinator(
            db,
            compactor=compactor or OpenAICompactor(client, model="m", mode=mode),
            policy=Policy(**policy),
            limits=limits,
            on_event=collect,
            runtime=runtime,
        ) as host:
            yield host

    return open_host


@pytest.fixture
def recordings():
    folder = os.environ.get("COORDINATOR_RECORDINGS")
    if not folder:
        pytest.skip("set COORDINATOR_RECORDINGS to a folder of recorded Responses API traffic")
    return Path(folder)


@pytest.fixture
def run(request):
    """One of the ways in `tests.support.sdk`."""
    return runner(request.param)
