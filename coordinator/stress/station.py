"""One host with its own simulated model, performing calls through the public API."""

import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
import msgspec
from openai import AsyncOpenAI

from coordinator import (
    CompactionError,
    Compactor,
    Coordinator,
    Event,
    HistoryChanged,
    OpenAICompactor,
    Session,
    SessionCleared,
    SessionDamaged,
    Summary,
    is_compaction,
)
from coordinator.items.bodies import Item
from coordinator.stress import calls, footprint
from coordinator.stress.calls import Answer, Call, Gauges, Notice, Outcome
from coordinator.stress.confinement import ConfinedStore
from coordinator.stress.plan import MARK_PREFIX, Plan
from coordinator.testing import SimulatedService, texts
from coordinator.testing.service.summaries import compaction_item

MODEL = "simulated"
MODEL_SECONDS = (0.01, 0.05)
SUMMARY_SECONDS = (0.2, 0.8)

Notify = Callable[[Notice], None]


class Station:
    def __init__(self, host: Coordinator, client: AsyncOpenAI) -> None:
        self._host = host
        self._client = client

    async def perform(self, call: Call) -> Answer:
        began = time.perf_counter()
        try:
            answer = await self._attempt(call)
        except SessionCleared:
            answer = Answer(Outcome.CLEARED)
        except HistoryChanged:
            answer = Answer(Outcome.EDITED)
        except SessionDamaged as error:
            answer = Answer(Outcome.DAMAGED, error=str(error))
        except Exception as error:
            answer = Answer(Outcome.ERROR, error=f"{type(error).__name__}: {error}")
        answer.seconds = time.perf_counter() - began
        return answer

    async def _attempt(self, call: Call) -> Answer:
        session = self._host.session
        match call:
            case calls.TakeTurn():
                await self._take_turn(call)
            case calls.Append(session_id, items, key):
                await session(session_id).add_items(items, key=key)
            case calls.Read(session_id):
                await session(session_id).get_items()
            case calls.Pop(session_id):
                return Answer(popped=await session(session_id).pop_item())
            case calls.Clear(session_id):
                await session(session_id).clear_session()
            case calls.Compact(session_id):
                await session(session_id).compact(wait=False)
            case calls.Inspect(session_id):
                return await _inspect(session(session_id))
            case calls.Expire():
                await self._host.expire(0)
            case calls.Measure():
                return Answer(gauges=self._gauges())
            case calls.Settle():
                await self._host.idle()
        return Answer()

    async def _take_turn(self, call: calls.TakeTurn) -> None:
        question = call.exchanges[0][0]
        async with self._host.session(call.session_id).turn([question], overlap=True) as turn:
            for given, reply in call.exchanges:
                if given is not question:
                    await turn.add_items([given])
                if call.through_client:
                    script = {"reply": msgspec.json.encode(reply).decode()}
                    await turn.respond(self._client, model=MODEL, metadata=script)
                else:
                    await turn.record({"output": [reply]}, sent=turn.input)

    def _gauges(self) -> Gauges:
        stats = self._host.stats()
        return Gauges(
            footprint.resident_bytes(),
            len(anyio.get_running_tasks()),
            footprint.descriptors(),
            stats.live_sessions,
            stats.mailbox_messages,
            stats.waiting_senders,
        )


async def _inspect(session: Session) -> Answer:
    while True:
        transcript = await session.transcript()
        window = await session.get_items()
        # A write whose outcome is unknown may have landed between the two reads.
        if await session.transcript(start=max(0, len(transcript) - 1)) == transcript[-1:]:
            return Answer(transcript=transcript, window=window)


class _DirectCompactor:
    """Makes the simulated service's summaries without the cost of a request."""

    def __init__(self, account: str) -> None:
        self._account = account

    async def compact(self, items: list[Item]) -> Summary:
        await anyio.sleep(random.uniform(*SUMMARY_SECONDS))
        item_id = f"cmp_{random.getrandbits(64):x}"
        return Summary([compaction_item(item_id, self._account, items, retained=[])])


class _WatchedCompactor:
    def __init__(self, compactor: Compactor, notify: Notify) -> None:
        self._compactor = compactor
        self._notify = notify

    async def compact(self, items: list[Item]) -> Summary:
        folded = max((at + 1 for at, item in enumerate(items) if is_compaction(item)), default=0)
        after = items[folded - 1]["id"] if folded else None
        for text in texts(items[folded:]):
            if text.startswith(MARK_PREFIX):
                self._notify(calls.Paying(text, after))
                break
        try:
            return await self._compactor.compact(items)
        except CompactionError as error:
            self._notify(calls.SummaryRefused(str(error)))
            raise


@asynccontextmanager
async def open_station(plan: Plan, notify: Notify, seed: int = 0) -> AsyncIterator[Station]:
    """Stations on one store need different seeds, or their models would issue the same ids."""

    async def on_event(event: Event) -> None:
        notify(calls.Happened(type(event).__name__))

    service = SimulatedService(
        seed,
        inline_records=True,
        latency=MODEL_SECONDS,
        compact_latency=SUMMARY_SECONDS,
        model=lambda request: [msgspec.json.decode(request["metadata"]["reply"])],
        history=1,
    )
    client = service.client()
    compactor = _DirectCompactor(service.account) if plan.soak else OpenAICompactor(client, MODEL)
    async with (
        client,
        Coordinator(
            ConfinedStore(plan),
            compactor=_WatchedCompactor(compactor, notify),
            policy=plan.policy,
            limits=plan.limits,
            on_event=on_event,
        ) as host,
    ):
        yield Station(host, client)
