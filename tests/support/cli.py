"""Running the command in tests, and filling a database for it to work on."""

import json
from contextlib import closing
from typing import NamedTuple

import anyio
import pytest

from coordinator import Coordinator, OpenAICompactor
from coordinator.cli import main
from coordinator.stores import Read, Write, store_for
from coordinator.testing import SimulatedService
from tests.support import chat


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def error(self):
        """The one line that a failure prints."""
        assert self.status != 0
        [line] = self.err.splitlines()
        assert line.startswith("error: ") and "unexpected " not in line[:20]
        return line


@pytest.fixture
def cli(capsys, monkeypatch):
    for name in (
        "COORDINATOR_DB",
        "COORDINATOR_DEBUG",
        "OPENAI_API_KEY",
        "OPENAI_BASE_URL",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_BASE_URL",
    ):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        return Result(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


def on_host(db, work):
    """Await `work(host, client)` on a host that compacts through the simulated service."""

    async def run():
        client = SimulatedService().client()
        async with Coordinator(db, compactor=OpenAICompactor(client, "m")) as host:
            return await work(host, client)

    return anyio.run(run)


def fill(db, **sessions):
    async def add(host, client):
        for session_id, items in sessions.items():
            await host.session(session_id).add_items(items)

    on_host(db, add)


def fill_compacted(db):
    """The session "a" has four folded items, then a turn whose filter withheld one item."""

    async def converse(host, client):
        session = host.session("a")
        await session.add_items(chat(2))
        await session.compact()
        await session.add_items(chat(1, start=2))
        async with session.turn("q3") as turn:
            sent = [item for item in turn.input if item.get("content") != "a2"]
            await turn.record(await client.responses.create(model="m", input=sent), sent=sent)

    on_host(db, converse)


def damage(db, session_id, *, head=True):
    """Spoil the session's head, or else take away its first row."""
    with closing(store_for(db)) as store:
        store.open()
        [page] = store.read([Read(session_id)])
        write = Write(session_id, page.version, page.version + 1, page.touched, page.log, page.head)
        if head:
            write.head = b"torn"
        else:
            write.doomed = [(1, 2)]
        assert not store.commit([write])
        while store.sweep():
            pass


def contents(db):
    """By session: the transcript, the window and the number of withheld items."""

    async def read(host, client):
        sessions = [host.session(info.session_id) for info in await host.sessions()]
        return {
            s.session_id: (await s.transcript(), await s.get_items(), (await s.status()).withheld)
            for s in sessions
        }

    return on_host(db, read)


def transcripts(db):
    return {session_id: held[0] for session_id, held in contents(db).items()}
