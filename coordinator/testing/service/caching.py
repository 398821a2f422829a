"""The providers' prompt caches.

A prompt is a row of blocks, and an entry stands for one of its prefixes. OpenAI keeps every prefix
of every prompt. Anthropic keeps only the prefixes that end at a `cache_control` marker.
"""

import time
from collections.abc import Callable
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
    digest: int
    tokens: int
    marked_for: float | None
    """The seconds that an Anthropic marker on this block asks for."""
    takes_marker: bool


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
        self._known_items: dict[int, list[_Block]] = {}
        self._next_sweep = _FIRST_SWEEP

    def use(self, api: Api, body: Json, window: list[Json], account: str = "") -> CacheUse:
        """Read and write for one request. `window` holds the messages that the model reads."""
        self._sweep()
        blocks = self._blocks(api, body, window)
        key = hash((api, account, body["model"], body.get("prompt_cache_key")))
        keys = [key := hash((key, block.digest)) for block in blocks]
        sizes = list(accumulate(block.tokens for block in blocks))
        if api == "anthropic":
            return self._use_markers(_with_top_level_marker(blocks, body), keys, sizes)
        retention = str(body.get("prompt_cache_retention"))
        return self._use_prefixes(keys, sizes, _OPENAI_SECONDS.get(retention, self.openai_seconds))

    def _blocks(self, api: Api, body: Json, window: list[Json]) -> list[_Block]:
        blocks = [self._block(tool, tool) for tool in body.get("tools") or ()]
        if system := body.get("system" if api == "anthropic" else "instructions"):
            blocks += self._split(api, {"role": "system", "content": system})
        if api == "anthropic":
            # A change of these keeps the entries for tools and system, and loses the later ones.
            settings = [body.get("tool_choice") or {"type": "auto"}, body.get("thinking")]
            blocks.append(_Block(hash(_encode(settings)), 0, None, takes_marker=False))
        for item in window:
            blocks += self._split(api, item)
        return blocks

    def _split(self, api: Api, item: Json) -> list[_Block]:
        """An item comes again in every later request, so its blocks are remembered."""
        key = hash((api, msgspec.json.encode(item)))
        if key not in self._known_items:
            if api == "anthropic":
                alone = [{"role": item["role"], "content": [part]} for part in blocks_of(item)]
                self._known_items[key] = [self._block(one, one["content"][0]) for one in alone]
            else:
                self._known_items[key] = [self._block({**item, "type": kind_of(item)}, {})]
        return self._known_items[key]

    def _block(self, item: Json, holder: Json) -> _Block:
        """`holder` is the part of the item that may have a marker."""
        digest = hash(_encode(_as_read(item)))
        takes_marker = holder.get("type") not in THINKING_BLOCKS
        return _Block(digest, self._count(item), _lifetime(holder), takes_marker)

    def _use_prefixes(self, keys: list[int], sizes: list[int], seconds: float) -> CacheUse:
        def cacheable(tokens: int) -> int:
            return tokens - tokens % OPENAI_STEP_TOKENS if tokens >= self.minimum_tokens else 0

        hits = (at for at in reversed(range(len(keys))) if self._holds(keys[at]))
        read = next((cacheable(sizes[at]) for at in hits), 0)
        if whole := cacheable(tokens := sizes[-1] if sizes else 0):
            self._entries.update(dict.fromkeys(keys, (self.clock(), seconds)))
        return CacheUse(tokens, read, whole - read)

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
        if len(self._entries) + len(self._known_items) > self._next_sweep:
            self._known_items.clear()
            self._entries = {key: kept for key, kept in self._entries.items() if self._holds(key)}
            self._next_sweep = max(_FIRST_SWEEP, 2 * len(self._entries))


def has_markers(body: Json, window: list[Json]) -> bool:
    parts = all_parts([{"content": body.get("system")}, *window])
    return any("cache_control" in holder for holder in (body, *(body.get("tools") or ()), *parts))


def _with_top_level_marker(blocks: list[_Block], body: Json) -> list[_Block]:
    """The request's own marker goes on the last block that can take one."""
    for at in reversed(range(len(blocks))):
        if (last := blocks[at]).takes_marker:
            marked = attrs.evolve(last, marked_for=last.marked_for or _lifetime(body))
            return [*blocks[:at], marked, *blocks[at + 1 :]]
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
