"""The systems under test, each behind the Agents SDK's session methods and fully durable."""

from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from uuid import uuid4

from agents import OpenAIResponsesCompactionSession, SQLiteSession

from coordinator import Coordinator, Limits, OpenAICompactor, Policy
from coordinator.agents import AgentSession
from coordinator.testing import SimulatedService

MODEL = "gpt-simulated"


@dataclass
class Setting:
    folder: Path
    postgres_url: str
    redis_url: str
    service: SimulatedService = field(default_factory=lambda: SimulatedService(history=100))
    trigger_items: int | None = None


@dataclass
class Side:
    session: Callable
    """From an id to a session."""
    agent_session: Callable | None = None
    """The same for the Runner, where that differs."""
    ask_policy: Callable | None = None
    """What a caller awaits after a turn, so that the session may compact."""


@asynccontextmanager
async def ours(setting, *, postgres=False, compacts=True, **limits):
    target = f"{setting.postgres_url}?schema=b{uuid4().hex}" if postgres else setting.folder / "db"
    async with Coordinator(
        target,
        compactor=OpenAICompactor(setting.service.client(), model=MODEL) if compacts else None,
        policy=Policy(trigger_items=setting.trigger_items),
        limits=Limits(shutdown_seconds=0, **limits),
    ) as host:
        yield Side(
            host.session,
            partial(AgentSession, host=host),
            lambda session: session.compact(force=False, wait=False),
        )


def _peer(setting, underlying):
    client = setting.service.client()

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

    return Side(session, ask_policy=lambda session: session.run_compaction())


@asynccontextmanager
async def peer_sqlite(setting):
    def underlying(session_id):
        session = SQLiteSession(session_id, setting.folder / "db")
        if session_id == "0":
            [(level,)] = session._get_connection().execute("PRAGMA synchronous")
            assert level == 2, "the peer must run with synchronous=FULL, as we do"
        return session

    yield _peer(setting, underlying)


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
    yield _peer(setting, make)
    await engine.dispose()


@asynccontextmanager
async def peer_redis(setting):
    from agents.extensions.memory import RedisSession
    from redis.asyncio import BlockingConnectionPool, Redis

    async with Redis.from_pool(BlockingConnectionPool.from_url(setting.redis_url)) as redis:
        yield _peer(setting, partial(RedisSession, redis_client=redis, key_prefix=uuid4().hex))


class ListSession:
    """No durability and no compaction: the least that the Runner can be given."""

    session_settings = None

    def __init__(self, session_id):
        self.session_id, self._items = session_id, []

    async def get_items(self, limit=None):
        return list(self._items)

    async def add_items(self, items):
        self._items += items


@asynccontextmanager
async def plain_list(setting):
    yield Side(ListSession)


class BareSession:
    """Shares a transaction with the other sessions, and checks, copies and decodes nothing."""

    def __init__(self, writer, session_id):
        self._writer, self._session_id, self._items = writer, session_id, []

    async def get_items(self):
        return self._items

    async def add_items(self, items):
        await self._writer.write(self._session_id, items)
        self._items += items


@asynccontextmanager
async def bare_group_commit(setting):
    from benchmarks.bare import BareWriter

    async with BareWriter.running(setting.folder / "db") as writer:
        yield Side(partial(BareSession, writer))


SIDES = {
    "coordinator": ours,
    "coordinator, trio": ours,
    "coordinator, PostgreSQL": partial(ours, postgres=True),
    "coordinator, compaction off": partial(ours, compacts=False),
    "coordinator, 1,000 slots": partial(ours, compactions=1_000),
    "SDK SQLiteSession": peer_sqlite,
    "SDK SQLAlchemySession": peer_postgres,
    "SDK RedisSession": peer_redis,
    "ceiling: bare group commit": bare_group_commit,
    "ceiling: in-memory list": plain_list,
}
