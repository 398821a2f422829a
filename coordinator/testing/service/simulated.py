"""The service itself: a test's controls, and the course of one request."""

import random
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
import attrs
import msgspec
from openai import AsyncOpenAI

from . import in_process, items, replies, server
from .admission import Request, StoredResponse, admit, parse
from .faults import IMPOSSIBLE, RANDOM_FAULTS, SPOILS_REPLY, Fault, Gate, failed_reply
from .ids import Ids, Recent
from .items import ItemLike
from .streaming import event_stream
from .wire import Endpoint, Json, Rejection, Reply

Latency = float | tuple[float, float]

# Apart from `history`, so that a benchmark that remembers no requests still sees its mistakes.
_MAX_REJECTIONS = 10_000
_PATHS: dict[Endpoint, str] = {
    "create": "/responses",
    "compact": "/responses/compact",
    "chat": "/chat/completions",
}
_ROUTES = {root + path: name for name, path in _PATHS.items() for root in ("/v1", "/openai/v1")}


@attrs.define
class _PlannedFault:
    fault: Fault
    times: int = 1
    retry_after: float | None = None


@attrs.define
class _Lane:
    """The state of one endpoint."""

    log: deque[bytes]
    faults: deque[_PlannedFault] = attrs.Factory(deque)
    gates: deque[Gate] = attrs.Factory(deque)
    in_flight: int = 0

    def take_fault(self) -> _PlannedFault | None:
        if not self.faults:
            return None
        self.faults[0].times -= 1
        return self.faults[0] if self.faults[0].times else self.faults.popleft()


class SimulatedService:
    """A stand-in for the Responses API that enforces its rules and can be made to misbehave.

    Every option but `seed` and `history` is also an attribute that a test may change. The
    `compact_` options govern both the compact and the chat endpoint.

    Args:
        seed: Decides ids, latencies and random faults. Different seeds never share an id.
        latency, compact_latency: Seconds for each request, or a `(low, high)` range.
        fault_rate, compact_fault_rate: The share of requests that get a 500 or a 429, or,
            when compacting, a malformed reply.
        context_tokens, compact_context_tokens: The largest input. The second defaults to the
            first.
        max_body_bytes: A larger request gets a 413 that is not JSON.
        retain: Which messages a compaction returns ahead of its compaction item.
        reasoning: Whether default replies start with a reasoning item.
        model: Given a create request's body, returns the output items. Scripts come first.
        account: Encrypted content is valid only under the account that it was made for.
        history: How many stored responses, and requests to each endpoint, are remembered.

    Attributes:
        rejections: The requests that broke a rule. Injected faults are not among them.
        calls, peak, billed: By endpoint: requests, the most at once, and the tokens reported.
    """

    def __init__(
        self,
        seed: int = 0,
        *,
        latency: Latency = 0.0,
        compact_latency: Latency = 0.0,
        fault_rate: float = 0.0,
        compact_fault_rate: float = 0.0,
        context_tokens: int | None = None,
        compact_context_tokens: int | None = None,
        max_body_bytes: int | None = None,
        retain: replies.Retain = "user",
        reasoning: bool = False,
        model: Callable[[Json], Iterable[ItemLike]] | None = None,
        account: str = "a",
        history: int = 10_000,
    ) -> None:
        if retain not in replies.RETAINED_ROLES:
            raise ValueError(f"retain must be one of {list(replies.RETAINED_ROLES)}: {retain!r}")
        self.latency = latency
        self.compact_latency = compact_latency
        self.fault_rate = fault_rate
        self.compact_fault_rate = compact_fault_rate
        self.context_tokens = context_tokens
        self.compact_context_tokens = compact_context_tokens
        self.max_body_bytes = max_body_bytes
        self.retain = retain
        self.reasoning = reasoning
        self.model = model
        self.account = account

        self.rejections: list[Rejection] = []
        self.calls: Counter[str] = Counter()
        self.peak: Counter[str] = Counter()
        self.billed: Counter[str] = Counter()

        self._random = random.Random(seed)
        self._ids = Ids(seed, history)
        self._stored: Recent[StoredResponse] = Recent(history)
        self._scripts: deque[list[Json]] = deque()
        self._lanes = {endpoint: _Lane(deque(maxlen=history)) for endpoint in _PATHS}

    def client(self, **openai_options: Any) -> AsyncOpenAI:
        """A real client wired straight to this service. It does not retry unless told to."""
        return in_process.connect(self._handle, openai_options)

    def serve(self) -> AbstractAsyncContextManager[str]:
        """Listen on a free port of 127.0.0.1, and give the base URL, which ends in `/v1`."""
        return server.serve(self._handle)

    def script(self, *outputs: Iterable[ItemLike]) -> None:
        """Queue the outputs of the next create calls. A call that fails uses none."""
        self._scripts.extend(items.as_dicts(output) for output in outputs)

    def fail(
        self, endpoint: Endpoint, fault: Fault, times: int = 1, retry_after: float | None = None
    ) -> None:
        """Make the next valid requests fail: those that arrive or are released from a gate."""
        lane = self._lane(endpoint)
        if (endpoint, fault) in IMPOSSIBLE:
            raise ValueError(f"{fault.name} cannot happen on the {endpoint} endpoint")
        if times > 0:
            lane.faults.append(_PlannedFault(fault, times, retry_after))

    def hold(self, endpoint: Endpoint) -> Gate:
        """Hold the next request that no earlier gate has claimed."""
        gate = Gate()
        self._lane(endpoint).gates.append(gate)
        return gate

    def requests(self, endpoint: Endpoint) -> list[Json]:
        """The bodies of the remembered requests, oldest first, refused ones included."""
        return [msgspec.json.decode(raw) for raw in self._lane(endpoint).log]

    def forget_responses(self) -> None:
        """Expire every stored response's id."""
        self._stored.clear()

    def _lane(self, endpoint: Endpoint) -> _Lane:
        if endpoint not in self._lanes:
            raise ValueError(f"endpoint must be one of {list(self._lanes)}: {endpoint!r}")
        return self._lanes[endpoint]

    async def _handle(self, method: str, path: str, raw: bytes) -> Reply | None:
        endpoint = _ROUTES.get(path)
        if endpoint is None or method != "POST":
            return self._refuse(Rejection(404, "unknown_url", f"No route for {method} {path}."))
        lane = self._lanes[endpoint]
        lane.in_flight += 1
        self.calls[endpoint] += 1
        self.peak[endpoint] = max(self.peak[endpoint], lane.in_flight)
        try:
            return await self._answer(endpoint, lane, raw)
        finally:
            lane.in_flight -= 1

    async def _answer(self, endpoint: Endpoint, lane: _Lane, raw: bytes) -> Reply | None:
        # Judged on arrival, so that neither a fault nor a cancellation can hide a broken rule.
        request = self._admit(endpoint, lane, raw)
        if isinstance(request, Reply):
            await self._wait(endpoint, lane)
            return request

        planned = lane.take_fault() or self._random_fault(endpoint)
        script = self._take_script(endpoint, planned)
        if await self._wait(endpoint, lane):
            # The test may have decided this request's fate while holding it.
            if script is not None:
                self._scripts.appendleft(script)
            planned = planned or lane.take_fault()
            script = self._take_script(endpoint, planned)

        if planned and planned.fault not in SPOILS_REPLY:
            return await failed_reply(planned.fault, planned.retry_after)
        fault = planned.fault if planned else None
        if endpoint == "create":
            reply = self._create(request, script, fault)
        elif endpoint == "compact":
            reply = replies.compacted_response(request, self.retain, self._ids, fault)
        else:
            reply = replies.chat_completion(request, self._ids, fault)
        self.billed[endpoint] += reply["usage"]["total_tokens"]
        if request.body.get("stream"):
            return Reply(200, event_stream(reply), "text/event-stream")
        return Reply(200, msgspec.json.encode(reply))

    def _admit(self, endpoint: Endpoint, lane: _Lane, raw: bytes) -> Request | Reply:
        limit = self.context_tokens
        if endpoint != "create" and self.compact_context_tokens is not None:
            limit = self.compact_context_tokens
        try:
            body = parse(raw)
            lane.log.append(raw)
            if self.max_body_bytes is not None and len(raw) > self.max_body_bytes:
                raise Rejection(413, "request_too_large", f"The body has {len(raw)} bytes.")
            return admit(
                endpoint,
                raw,
                body,
                account=self.account,
                ids=self._ids,
                stored=self._stored,
                context_tokens=limit,
            )
        except Rejection as rejection:
            return self._refuse(rejection)

    def _refuse(self, rejection: Rejection) -> Reply:
        # The traceback would keep the whole request alive.
        self.rejections.append(rejection.with_traceback(None))
        del self.rejections[:-_MAX_REJECTIONS]
        return rejection.reply()

    async def _wait(self, endpoint: Endpoint, lane: _Lane) -> bool:
        """Let the request take its time, and say whether a gate held it."""
        latency = self.latency if endpoint == "create" else self.compact_latency
        seconds = latency if isinstance(latency, int | float) else self._random.uniform(*latency)
        gate = lane.gates.popleft() if lane.gates else None
        if gate is not None:
            await gate._pass_through()
        await anyio.sleep(seconds)
        return gate is not None

    def _random_fault(self, endpoint: Endpoint) -> _PlannedFault | None:
        rate = self.fault_rate if endpoint == "create" else self.compact_fault_rate
        if rate and self._random.random() < rate:
            return _PlannedFault(self._random.choice(RANDOM_FAULTS[endpoint]))
        return None

    def _take_script(self, endpoint: Endpoint, planned: _PlannedFault | None) -> list[Json] | None:
        fails = planned and (planned.fault is Fault.EMPTY or planned.fault not in SPOILS_REPLY)
        if endpoint == "create" and self._scripts and not fails:
            return self._scripts.popleft()
        return None

    def _create(self, request: Request, script: list[Json] | None, fault: Fault | None) -> Json:
        if script is not None:
            output = script
        elif self.model is not None:
            output = items.as_dicts(self.model(request.body))
        else:
            output = [items.reasoning()] if self.reasoning else []
            output.append(items.message(f"Reply {self._ids.unique()}."))
        reply = replies.response(request, output, self._ids, fault)
        if reply["store"]:
            encoded = msgspec.json.encode(reply["output"])
            self._stored.put(reply["id"], StoredResponse(request.previous, request.raw, encoded))
        return reply
