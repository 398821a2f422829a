"""The service itself: a test's controls, and the course of one request."""

import random
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, get_args

import anyio
import attrs
import msgspec
from openai import AsyncOpenAI

from . import chat_replies, in_process, items, messages_replies, models, replies, server
from .admission import Request, StoredResponse, admit, parse
from .asking import asked_in_context, summary_in_context
from .caching import PromptCache
from .faults import (
    IMPOSSIBLE,
    RANDOM_FAULTS,
    SPOILS_REPLY,
    Fault,
    Gate,
    Lane,
    PlannedFault,
    failed_reply,
)
from .ids import Ids, Recent
from .items import ItemLike
from .quirks import Quirks
from .routes import encode, endpoint_of, failed_stream, route
from .sharing import SharedContext
from .summaries import chat_summary
from .wire import Api, Endpoint, Json, Rejection, Reply

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

Latency = float | tuple[float, float]

# Apart from `history`, so that a benchmark that remembers no requests still sees its mistakes.
_MAX_REJECTIONS = 10_000


class SimulatedService:
    """A stand-in for Responses, Chat Completions and Anthropic Messages. It enforces their rules
    and can be made to misbehave.

    An endpoint is named for what a request is for, on any API: "create" for a reply in a
    conversation, "compact" for the provider's own compaction, and "chat" for a summary that is
    asked of a chat model. The `compact_` options govern the last two. A look-up of a model's
    context goes to "models", and is in none of the counts. Every option but `seed` and `history`
    is also an attribute that a test may change.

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
        alternating_roles: Whether OpenAI's APIs demand that user and assistant alternate.
        unique_call_ids: Whether a call id that two turns share is refused.
        needs_reasoning_content: Whether the current turn's Chat calls must carry that field.
        complete_items: Whether a Responses item needs every field that the client's types
            require. Its id is needed either way.
        max_call_id_length: Of a Chat call's id. OpenAI allows 40 or 64, by model.
        max_images: In one request. Zero is a text-only model.
        llama_cpp: Whether refusals have llama.cpp's form, which is a 500 for a template's or a
            parser's error, and whether the arguments of old calls must be JSON.
        claude_gateway: Whether Chat Completions leads to Claude, as through LiteLLM. Reasoning
            comes as signed `thinking_blocks`, and cache markers are counted.
        overflow_in_reply: Whether an overflow is an error inside a 200, with no code or counts.
        token_scale: Multiplies the input's tokens, as for text that is denser than English.
        refuses_cache_control: Whether a request with a cache marker anywhere gets a 400.
        prompt_cache: Without one, no usage has tokens that were read from a cache or written to it.
        shared_context: Whether the requests in flight share `context_tokens`. One that overfills
            it ends them all, held or not, and a stream among them has shown some text by then.
        reports_limit: Whose routes state the context of the model "m", and that of "s" for
            summaries. Without it they answer 404.
        refuse: Given the body of a request that broke no other rule, may return a `Rejection`.
        summary_models: Chat and Messages requests to these models always get a summary. Others
            do if they hold just a system prompt and a record of JSON items, one a line. So does a
            conversation on any API whose last user message says "Begin your reply with <summary".
        inline_records: Whether even a large summary holds its whole record, so that
            `folded_texts` can read it in another process.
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
        alternating_roles: bool = False,
        unique_call_ids: bool = False,
        needs_reasoning_content: bool = False,
        complete_items: bool = False,
        max_call_id_length: int | None = None,
        max_images: int | None = None,
        llama_cpp: bool = False,
        claude_gateway: bool = False,
        overflow_in_reply: bool = False,
        token_scale: float = 1,
        refuses_cache_control: bool = False,
        prompt_cache: PromptCache | None = None,
        shared_context: bool = False,
        reports_limit: models.Reporter | None = None,
        refuse: Callable[[Json], Rejection | None] | None = None,
        summary_models: Collection[str] = (),
        inline_records: bool = False,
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
        self.alternating_roles = alternating_roles
        self.unique_call_ids = unique_call_ids
        self.needs_reasoning_content = needs_reasoning_content
        self.complete_items = complete_items
        self.max_call_id_length = max_call_id_length
        self.max_images = max_images
        self.llama_cpp = llama_cpp
        self.claude_gateway = claude_gateway
        self.overflow_in_reply = overflow_in_reply
        self.token_scale = token_scale
        self.refuses_cache_control = refuses_cache_control
        self.prompt_cache = prompt_cache
        self.shared_context = shared_context
        self.reports_limit = reports_limit
        self.refuse = refuse
        self.summary_models = summary_models
        self.inline_records = inline_records

        self.rejections: list[Rejection] = []
        self.calls: Counter[str] = Counter()
        self.peak: Counter[str] = Counter()
        self.billed: Counter[str] = Counter()

        self._random = random.Random(seed)
        self._ids = Ids(seed, history)
        self._stored: Recent[StoredResponse] = Recent(history)
        self._scripts: deque[list[Json]] = deque()
        self._shared = SharedContext()
        self._lanes = {endpoint: Lane(deque(maxlen=history)) for endpoint in get_args(Endpoint)}

    def client(self, **openai_options: Any) -> AsyncOpenAI:
        """A real client wired straight to this service. It does not retry unless told to."""
        return in_process.connect(self._handle, openai_options)

    def anthropic_client(self, **anthropic_options: Any) -> "AsyncAnthropic":
        """The same for Anthropic Messages. It needs the `anthropic` package."""
        return in_process.connect_anthropic(self._handle, anthropic_options)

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
            lane.faults.append(PlannedFault(fault, times, retry_after))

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

    def _lane(self, endpoint: Endpoint) -> Lane:
        if endpoint not in self._lanes:
            raise ValueError(f"endpoint must be one of {list(self._lanes)}: {endpoint!r}")
        return self._lanes[endpoint]

    async def _handle(
        self, method: str, path: str, headers: Mapping[str, str], raw: bytes
    ) -> Reply | None:
        if models.is_lookup(method, path):
            return await self._look_up(path)
        api = route(path)
        if api is None or method != "POST":
            unknown = Rejection(404, "unknown_url", f"No route for {method} {path}.")
            return self._refuse(api or "responses", unknown)
        try:
            body = parse(raw)
        except Rejection as rejection:
            return self._refuse(api, rejection)
        endpoint = endpoint_of(api, path, body, self.summary_models)
        lane = self._lanes[endpoint]
        lane.log.append(raw)
        lane.in_flight += 1
        self.calls[endpoint] += 1
        self.peak[endpoint] = max(self.peak[endpoint], lane.in_flight)
        try:
            # Judged on arrival, so that neither a fault nor a cancellation can hide a broken rule.
            request = self._admit(api, endpoint, headers, raw, body)
            if isinstance(request, Reply):
                await self._wait(endpoint, lane)
                return request
            capacity = self.context_tokens if self.shared_context else None
            with self._shared.occupy(request.tokens, capacity):
                return await self._answer(api, endpoint, lane, request)
            full = Rejection(
                500, "context_full", "Context size has been exceeded.", after_output=True
            )
            return self._refuse(api, full, body)
        finally:
            lane.in_flight -= 1

    async def _look_up(self, path: str) -> Reply | None:
        lane = self._lanes["models"]
        lane.log.append(msgspec.json.encode({"path": path}))
        if lane.gates:
            await lane.gates.popleft()._pass_through()
        if (planned := lane.take_fault()) and planned.fault not in SPOILS_REPLY:
            return await failed_reply("responses", planned.fault, planned.retry_after)
        limits = {"s": self._limit("chat"), "m": self._limit("create")}
        return models.describe(path, self.reports_limit, limits)

    async def _answer(
        self, api: Api, endpoint: Endpoint, lane: Lane, request: Request
    ) -> Reply | None:
        planned = lane.take_fault() or self._random_fault(endpoint)
        script = self._take_script(endpoint, planned)
        if await self._wait(endpoint, lane):
            # The test may have decided this request's fate while holding it.
            if script is not None:
                self._scripts.appendleft(script)
            planned = planned or lane.take_fault()
            script = self._take_script(endpoint, planned)

        if planned and planned.fault not in SPOILS_REPLY:
            return await failed_reply(api, planned.fault, planned.retry_after)
        fault = planned.fault if planned else None
        if self.prompt_cache is not None and fault is not Fault.ZERO_USAGE:
            use = self.prompt_cache.use(api, request.body, request.window, request.account)
            request = attrs.evolve(request, cache=use.scaled_to(request.tokens))
        reply = self._reply(api, endpoint, request, script, fault)
        if api == "anthropic":
            self.billed[endpoint] += messages_replies.total_tokens(reply)
        else:
            self.billed[endpoint] += reply["usage"]["total_tokens"]
        return encode(api, reply, request.body)

    def _admit(
        self, api: Api, endpoint: Endpoint, headers: Mapping[str, str], raw: bytes, body: Json
    ) -> Request | Reply:
        try:
            if self.max_body_bytes is not None and len(raw) > self.max_body_bytes:
                raise Rejection(413, "request_too_large", f"The body has {len(raw)} bytes.")
            request = admit(
                api,
                endpoint,
                raw,
                body,
                account=self.account,
                ids=self._ids,
                stored=self._stored,
                context_tokens=self._limit(endpoint),
                betas=headers.get("anthropic-beta", "").replace(",", " ").split(),
                quirks=Quirks(*(getattr(self, field.name) for field in attrs.fields(Quirks))),
                inline_records=self.inline_records,
            )
        except Rejection as rejection:
            return self._refuse(api, rejection, body)
        chosen = self.refuse(body) if self.refuse else None
        return request if chosen is None else self._refuse(api, chosen, body)

    def _limit(self, endpoint: Endpoint) -> int | None:
        if endpoint == "create" or self.compact_context_tokens is None:
            return self.context_tokens
        return self.compact_context_tokens

    def _refuse(self, api: Api, rejection: Rejection, body: Json | None = None) -> Reply:
        # The traceback would keep the whole request alive.
        self.rejections.append(rejection.with_traceback(None))
        del self.rejections[:-_MAX_REJECTIONS]
        if body and body.get("stream") and (rejection.status == 200 or rejection.after_output):
            unread = Request(
                b"", {**body, "store": False}, self.account, None, [{}], 0, None, False
            )
            begun = self._reply(api, "create", unread, [items.message("To begin with")], None)
            return failed_stream(api, encode(api, begun, body), rejection)
        return rejection.reply(api)

    async def _wait(self, endpoint: Endpoint, lane: Lane) -> bool:
        """Let the request take its time, and say whether a gate held it."""
        latency = self.latency if endpoint == "create" else self.compact_latency
        seconds = latency if isinstance(latency, int | float) else self._random.uniform(*latency)
        gate = lane.gates.popleft() if lane.gates else None
        if gate is not None:
            await gate._pass_through()
        await anyio.sleep(seconds)
        return gate is not None

    def _random_fault(self, endpoint: Endpoint) -> PlannedFault | None:
        rate = self.fault_rate if endpoint == "create" else self.compact_fault_rate
        if rate and self._random.random() < rate:
            return PlannedFault(self._random.choice(RANDOM_FAULTS[endpoint]))
        return None

    def _take_script(self, endpoint: Endpoint, planned: PlannedFault | None) -> list[Json] | None:
        fails = planned and (planned.fault is Fault.EMPTY or planned.fault not in SPOILS_REPLY)
        if endpoint == "create" and self._scripts and not fails:
            return self._scripts.popleft()
        return None

    def _output(self, endpoint: Endpoint, request: Request, fault: Fault | None) -> list[Json]:
        """What the model says when no script does."""
        if fault is Fault.EMPTY:
            return []
        if endpoint == "chat":
            if asked := asked_in_context(request.window):
                text = summary_in_context(*asked, request.inline_records)
            else:
                text = chat_summary(request.window, request.inline_records)
            return [
                items.message(text[: text.rindex(".") // 2] if fault is Fault.CUT_OFF else text)
            ]
        if self.model is not None:
            return items.as_dicts(self.model(request.body))
        thought = [items.reasoning()] if self.reasoning else []
        return [*thought, items.message(f"Reply {self._ids.unique()}.")]

    def _reply(
        self,
        api: Api,
        endpoint: Endpoint,
        request: Request,
        script: list[Json] | None,
        fault: Fault | None,
    ) -> Json:
        if endpoint == "compact":
            if api == "anthropic":
                return messages_replies.compacted(request, self._ids, fault)
            return replies.compacted_response(request, self.retain, self._ids, fault)
        output = self._output(endpoint, request, fault) if script is None else script
        if api == "chat":
            return chat_replies.completion(request, output, self._ids, fault, self.claude_gateway)
        if api == "anthropic":
            return messages_replies.message(request, output, self._ids, fault)
        reply = replies.response(request, output, self._ids, fault)
        if reply["store"]:
            encoded = msgspec.json.encode(reply["output"])
            self._stored.put(reply["id"], StoredResponse(request.previous, request.raw, encoded))
        return reply
