"""The systems under test, each behind the Agents SDK's session methods and fully durable."""

from collections.abc import Callable
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from uuid import uuid4

import anyio
from agents import (
    Agent,
    OpenAIResponsesCompactionSession,
    OpenAIResponsesModel,
    Runner,
    SQLiteSession,
)

from benchmarks.canned import MODEL, CannedService
from benchmarks.ceiling import HoldsJson, Journal
from coordinator import Coordinator, Limits, OpenAICompactor, Policy
from coordinator.agents import AgentSession

INSTRUCTIONS = "You are a careful programmer."
SLOTS = 500
"""One for each session of the heavy row, since the peer has no cap either."""
_TEXT_DELTA = "response.output_text.delta"


@dataclass
class Setting:
    folder: Path
    postgres_url: str | None
    service: CannedService
    trigger_items: int | None
    profiler: AbstractContextManager
    """Entered for as long as the clock runs."""


@dataclass
class Side:
    session: Callable
    """From an id to a session."""
    take_turn: Callable
    """From a session and a question to the answer's text, through the real client."""
    ask_policy: Callable
    """What a caller awaits after its own append, so that the session may compact."""
    applied: Callable
    """How many compactions have been applied."""
    stream_turn: Callable | None = None
    """The same as `take_turn`, with a function that is called with each delta of the text."""
    settle: Callable = anyio.lowlevel.checkpoint
    """Waits for the compactions that are still under way."""


def _agent(client):
    return Agent("assistant", instructions=INSTRUCTIONS, model=OpenAIResponsesModel(MODEL, client))


@asynccontextmanager
async def ours(setting, *, way="run", **limits):
    url, client = setting.postgres_url, setting.service.client()
    agent = _agent(client)

    async def run(session, text):
        return (await AgentSession(session.session_id, host).run(agent, text)).final_output

    async def respond(session, text):
        reply = await session.respond(client, text, model=MODEL, instructions=INSTRUCTIONS)
        return reply.output_text

    async def stream(session, text, show):
        async with session.stream(client, text, model=MODEL, instructions=INSTRUCTIONS) as reply:
            async for delta in reply.text_stream:
                show(delta)

    async with (
        client,
        Coordinator(
            f"{url}?schema=b{uuid4().hex}" if url else setting.folder / "db",
            compactor=OpenAICompactor(client, model=MODEL),
            policy=Policy(trigger_items=setting.trigger_items),
            limits=Limits(shutdown_seconds=0, **limits),
        ) as host,
    ):
        yield Side(
            host.session,
            {"run": run, "respond": respond}[way],
            lambda session: session.compact(force=False, wait=False),
            lambda: host.stats().compactions_applied,
            stream,
            host.idle,
        )


def _peer(setting, client, underlying):
    agent = _agent(client)

    def due(context):
        count = len(context["compaction_candidate_items"])
        return setting.trigger_items is not None and count >= setting.trigger_items

    def session(session_id):
        return OpenAIResponsesCompactionSession(
            session_id,
            underlying(session_id),
            client=client,
            model=MODEL,
            compaction_mode="input",
            should_trigger_compaction=due,
        )

    async def run(session, text):
        return (await Runner.run(agent, text, session=session)).final_output

    async def stream(session, text, show):
        async for event in Runner.run_streamed(agent, text, session=session).stream_events():
            if event.type == "raw_response_event" and event.data.type == _TEXT_DELTA:
                show(event.data.delta)

    def applied():
        """It holds the session's lock throughout, so every call that returns is applied."""
        return setting.service.compactions

    return Side(session, run, lambda s: s.run_compaction(), applied, stream)


@asynccontextmanager
async def peer_sqlite(setting):
    make = partial(SQLiteSession, db_path=setting.folder / "db")
    [(level,)] = make("setup")._get_connection().execute("PRAGMA synchronous")
    assert level == 2, "the peer must run with synchronous=FULL, as we do"
    async with setting.service.client() as client:
        yield _peer(setting, client, make)


@asynccontextmanager
async def peer_postgres(setting):
    from agents.extensions.memory import SQLAlchemySession
    from sqlalchemy.ext.asyncio import create_async_engine

    url = setting.postgres_url.replace("postgresql://", "postgresql+asyncpg://")
    engine, name = create_async_engine(url), uuid4().hex[:12]
    make = partial(
        SQLAlchemySession, engine=engine, sessions_table=f"s{name}", messages_table=f"m{name}"
    )
    await make("setup", create_tables=True).get_items()
    yield _peer(setting, setting.service.client(), make)
    await engine.dispose()


@asynccontextmanager
async def ceiling(setting):
    journal = Journal(setting.folder / "db")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(journal.run)
        yield Side(lambda _: HoldsJson(journal), None, None, lambda: 0)
        tasks.cancel_scope.cancel()


OURS = "coordinator"
RESPOND = "coordinator, respond"
TRIO = "coordinator, trio"
WIDE = f"coordinator, Limits(compactions={SLOTS})"
SQLITE_PEER = "SDK SQLiteSession"
POSTGRES_PEER = "SDK SQLAlchemySession"
JSON_CEILING = "ceiling, holding JSON"

SIDES = {
    OURS: ours,
    RESPOND: partial(ours, way="respond"),
    TRIO: ours,
    WIDE: partial(ours, compactions=SLOTS),
    SQLITE_PEER: peer_sqlite,
    POSTGRES_PEER: peer_postgres,
    JSON_CEILING: ceiling,
}
