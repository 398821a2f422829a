"""The providers' prompt caches.

A prompt is a row of blocks, and an entry stands for one of its prefixes. OpenAI keeps every prefix
of every prompt. Anthropic keeps only the prefixes that end at a `cache_control` marker.
"""

import time
from collections.abc import Callable, Iterator
from itertools import accumulate

import attrs
import msgspec

from .items import all_parts, blocks_of, kind_of
from .signatures import THINKING_BLOCKS
from .tokens import item_tokens
from .wire import Api, Json

LOOK_BACK_BLOCKS = 20
OPENAI_STEP_TOKENS = 128
_HOUR = 3600.0
_ANTHROPIC_SECONDS = {"5m": 300.0, "1h": _HOUR}
_OPENAI_SECONDS = {"in_memory": 300.0, "24h": 24 * _HOUR}
_FIRST_SWEEP = 10_000
# Fields that the model does not read, so they may differ between two requests that match.
_UNREAD = frozenset(("cache_control", "id", "status", "annotations", "logprobs"))
_TEXT_PARTS = ("text", "input_text", "output_text")

_encode = msgspec.json.Encoder(order="sorted").encode


@attrs.frozen
class CacheUse:
    """A prompt's tokens, and how many of them were read from the cache or written to it."""

    tokens: int = 0
    read: int = 0
    written: int = 0
    written_for_an_hour: int = 0
    """A part of `written`."""

    def scaled_to(self, tokens: int) -> "CacheUse":
        """The same shares of a prompt whose tokens were counted another way."""
        parts = (self.read, self.written, self.written_for_an_hour)
        return CacheUse(tokens, *(part * tokens // (self.tokens or 1) for part in parts))


@attrs.frozen
class _Block:
    item: Json
    """What is counted: a tool, an item, or a message with one block."""
    identity: object
    marked_for: float | None = None
    """The seconds that an Anthropic marker on this block asks for."""


class PromptCache:
    """A cache for `SimulatedService(prompt_cache=...)`. It never misses by chance.

    Args:
        clock: Gives the time in seconds.
        openai_seconds: How long OpenAI keeps an unused prefix, unless the request has a
            `prompt_cache_retention`. The real default is up to a day, or five to ten minutes for
            an organisation with zero data retention.
        minimum_tokens: A shorter prefix is not cached. Some of Anthropic's models need 4,096.
        count: Gives the tokens of a tool, an item, or a message with one block.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        *,
        openai_seconds: float = _OPENAI_SECONDS["24h"],
        minimum_tokens: int = 1024,
        count: Callable[[Json], int] = item_tokens,
    ) -> None:
        self.clock = clock
        self.openai_seconds = openai_seconds
        self.minimum_tokens = minimum_tokens
        self._count = count
        # By a prefix's hash: when it was last used, and for how many seconds that keeps it.
        self._entries: dict[int, tuple[float, float]] = {}
        self._next_sweep = _FIRST_SWEEP

    def use(self, api: Api, body: Json, window: list[Json], account: str = "") -> CacheUse:
        """Read and write for one request. `window` holds the messages that the model reads."""
        split = _anthropic_blocks if api == "anthropic" else _openai_blocks
        blocks = list(split(body, window))
        key = hash((api, account, body["model"], body.get("prompt_cache_key")))
        keys = [key := hash((key, _encode(block.identity))) for block in blocks]
        sizes = list(accumulate(self._count(block.item) for block in blocks))
        self._sweep()
        if api == "anthropic":
            return self._use_markers(blocks, keys, sizes)
        retention = str(body.get("prompt_cache_retention"))
        return self._use_prefixes(keys, sizes, _OPENAI_SECONDS.get(retention, self.openai_seconds))

    def _use_prefixes(self, keys: list[int], sizes: list[int], seconds: float) -> CacheUse:
        def cacheable(tokens: int) -> int:
            return tokens - tokens % OPENAI_STEP_TOKENS if tokens >= self.minimum_tokens else 0

        hits = (at for at in reversed(range(len(keys))) if self._holds(keys[at]))
        read = next((cacheable(sizes[at]) for at in hits), 0)
        if whole := cacheable(sizes[-1]):
            self._entries.update(dict.fromkeys(keys, (self.clock(), seconds)))
        return CacheUse(sizes[-1], read, whole - read)

    def _use_markers(self, blocks: list[_Block], keys: list[int], sizes: list[int]) -> CacheUse:
        markers = {
            at: block.marked_for
            for at, block in enumerate(blocks)
            if block.marked_for and sizes[at] >= self.minimum_tokens
        }
        hits = []
        for marker in markers:
            reach = range(marker, max(marker - LOOK_BACK_BLOCKS, -1), -1)
            hits += [at for at in reach if self._holds(keys[at])][:1]
        for at, seconds in {**markers, **{at: self._entries[keys[at]][1] for at in hits}}.items():
            self._entries[keys[at]] = (self.clock(), seconds)
        read = max((sizes[at] for at in hits), default=0)
        lasting = max([read, *(sizes[at] for at in markers if markers[at] == _HOUR)])
        cached = max([read, *(sizes[at] for at in markers)])
        return CacheUse(sizes[-1], read, cached - read, lasting - read)

    def _holds(self, key: int) -> bool:
        return key in self._entries and self.clock() < sum(self._entries[key])

    def _sweep(self) -> None:
        if len(self._entries) > self._next_sweep:
            self._entries = {key: kept for key, kept in self._entries.items() if self._holds(key)}
            self._next_sweep = max(_FIRST_SWEEP, 2 * len(self._entries))


def has_markers(body: Json, window: list[Json]) -> bool:
    parts = all_parts([{"content": body.get("system")}, *window])
    return any("cache_control" in holder for holder in (body, *(body.get("tools") or ()), *parts))


def _openai_blocks(body: Json, window: list[Json]) -> Iterator[_Block]:
    for tool in body.get("tools") or ():
        yield _Block(tool, tool)
    if text := body.get("instructions"):
        window = [{"role": "system", "content": text}, *window]
    for item in window:
        identity = _as_read(item)
        if (kind := kind_of(item)) != "message" and "call_id" not in item:
            identity["id"] = item.get("id")  # it may be all that tells two items apart
        yield _Block(item, {**identity, "type": kind})


def _anthropic_blocks(body: Json, window: list[Json]) -> list[_Block]:
    blocks = [_Block(tool, _as_read(tool), _lifetime(tool)) for tool in body.get("tools") or ()]
    # A change of these leaves the entries for tools and system, and loses those for messages.
    settings = [body.get("tool_choice") or {"type": "auto"}, body.get("thinking")]
    system = {"role": "system", "content": body.get("system")}
    last = None
    for message in (system, *window):
        role = message["role"]
        for part in blocks_of(message):
            if part.get("type") not in THINKING_BLOCKS:
                last = len(blocks)
            identity = (role, _as_read(part), None if message is system else settings)
            blocks.append(_Block({"role": role, "content": [part]}, identity, _lifetime(part)))
    if last is not None and (seconds := _lifetime(body)) and not blocks[last].marked_for:
        blocks[last] = attrs.evolve(blocks[last], marked_for=seconds)
    return blocks


def _lifetime(holder: Json) -> float | None:
    """A marker inside a tool result counts as one on the result."""
    inner = holder.get("content")
    for marked in (holder, *(inner if isinstance(inner, list) else ())):
        if isinstance(marked, dict) and isinstance(marker := marked.get("cache_control"), dict):
            return _ANTHROPIC_SECONDS.get(marker.get("ttl") or "5m")
    return None


def _as_read(holder: Json) -> Json:
    """One spelling for all that the model would read alike. A string is one text block."""
    read = {k: v for k, v in holder.items() if v is not None and k not in _UNREAD}
    if read.get("type") in _TEXT_PARTS:
        read["type"] = "text"
    content = read.get("content")
    if isinstance(content, str):
        read["content"] = [{"type": "text", "text": content}]
    elif isinstance(content, list):
        read["content"] = [_as_read(part) if isinstance(part, dict) else part for part in content]
    return read
