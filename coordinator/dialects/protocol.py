"""What a dialect must say about its API, and the list of the dialects."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import attrs
import msgspec

from coordinator.dialects.parts import Content, Part
from coordinator.dialects.streams import Assembler
from coordinator.errors import InvalidInput
from coordinator.items.bodies import Item
from coordinator.items.entry import ANY_API, Entry, Style
from coordinator.usage import Usage

BlockReader = Callable[[Item], Part]

LEAST_CACHED_TOKENS = 900
"""No provider caches a prefix of less than 1,024 tokens, and our estimate may be low."""


class Preamble(msgspec.Struct, frozen=True, gc=False):
    """What the rules must know of a request's instructions and tools."""

    checksum: int = 0
    """Zero if we do not see them."""
    cache_markers: int = 2
    """If we do not see them, each of the two may have one."""
    is_lowered: bool = False
    """The history is in a plainer form, which may differ only in fields that no checksum covers."""


class Conditions(msgspec.Struct, frozen=True, gc=False):
    """All that a rule may depend on besides the window."""

    apis: int = ANY_API
    """Several, while the session holds only plain messages and no request names one."""
    style: Style = Style()
    keep_open: Callable[[Entry], bool] = lambda call: False
    """Whether a call's output may still come. Otherwise its absence is mended."""
    for_sdk: bool = False
    """The Agents SDK will clean each item for its own model, so only the structure is mended."""
    has_gap: bool = False
    """Some entries are marked as left out."""
    is_latest: bool = True
    """No later turn follows these entries."""
    for_a_turn: bool = False
    """Otherwise the window is for a compactor, or is a checkpoint."""
    preamble: Preamble = Preamble()


Rule = Callable[[list[Entry], Conditions], list[Entry]]
"""A pass that makes a window valid in one respect. Entries that need no change pass through."""


class ModelReply(msgspec.Struct, frozen=True, gc=False):
    """A model's response, on any API."""

    items: Sequence[Any] = ()
    """A server-side compaction is among them, after all that it stands for."""
    tokens: int = 0
    """Of the request and the response together."""
    id: str | None = None
    """If the service has stored it."""
    style: Style | None = None
    model: str | None = None
    stop_reason: str | None = None
    thought: bool = False
    """The service says that part of its tokens went on thinking."""
    ran_out: bool = False
    """It stopped because the context was full."""
    hosted: bool = False
    """A hosted tool ran in it, and would act twice if the request were sent again."""
    dropped_reasoning: Counter[str] = msgspec.field(default_factory=Counter)
    """By the reason that the service gives."""
    usage: Usage = Usage()
    entries: Sequence[Entry] = ()
    """Its items, once they are encoded."""


@attrs.frozen(kw_only=True, eq=False)
class Dialect:
    name: str
    bit: int
    """Stands for it in `Entry.apis`."""

    # Items
    read_item: Callable[[Item], Content | None] = lambda item: None
    """For the shapes that only this API has. A message of a role and content is read for it."""
    block_reader: Callable[[str], BlockReader | None] = lambda type: None
    """For a type of block in a message's content."""
    text_block: Callable[[str, str], Item]
    """From a role and a text."""
    write: Callable[[str, Sequence[Part]], list[Item]]
    """From a role and its texts, media, calls and results."""

    # Validity
    turn_rules: tuple[Rule, ...]
    """Turns that share no id do not affect each other here, so old results can be used again."""
    window_rules: tuple[Rule, ...] = ()

    # Requests
    serves: Callable[[object], bool]
    """Whether a client speaks it."""
    resource: Callable[[Any, Item, Sequence[Entry]], tuple[Any, Item]]
    """From a client, options and a window, to the object whose `create` sends it, and options."""
    window_field: str
    fixed_fields: tuple[str, ...] = ("tools",)
    """The options that take room in the context."""
    splices: bool = False
    """Its client can be handed JSON that we already hold."""

    # The prompt cache
    cache_seconds: float = 3_600
    """After this long without a request, the provider's cache has most likely expired."""
    with_cache_markers: Callable[[list[Entry]], list[Entry]] | None = None
    """For a provider that caches only what is marked."""
    repeatable: Callable[[Item], Item | None] = lambda options: None
    """Those of a request's options that a summary call must repeat to read its cache. None if it
    has a tool that the service runs: that could act, and its definition may hold a token."""

    # Replies
    is_reply: Callable[[Item], bool]
    read_reply: Callable[[Item], ModelReply]
    read_usage: Callable[[Item], Usage]
    reply_from: Callable[[list[Item], str], Item] = lambda items, model: {"items": items}
    """From stored items and a model's name, to a reply that holds them."""
    as_reply: Callable[[Item, Item], Any] = lambda reply, options: reply
    """In the type that the client gives for a request with these options."""

    # Streams
    assembler: Callable[[], Assembler] | None = None
    stream_options: Item = attrs.Factory(dict)
    """The defaults of a request that streams."""
    events_of: Callable[[Item], Iterable[Item]] = lambda reply: ()
    """A short stream that adds up to the reply."""
    as_event: Callable[[Item, Item], Any] = lambda event, options: event


DIALECTS: list[Dialect] = []
"""Where several would do, the first is taken."""


def register(*dialects: Dialect) -> None:
    DIALECTS.extend(dialects)


def dialect_for(apis: int) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.bit & apis)


def dialect_named(name: str) -> Dialect:
    for dialect in DIALECTS:
        if dialect.name == name:
            return dialect
    raise InvalidInput(f"api must be {api_names(-1)}, not {name!r}")


def api_names(apis: int) -> str:
    return " or ".join(dialect.name for dialect in DIALECTS if dialect.bit & apis)


def chosen_options(options: Item, names: Iterable[str]) -> Item:
    """A `tool_choice` that forces a call is left out, since a summary could not be written."""
    is_free = not re.search("required|any|name", str(options.get("tool_choice")))
    return {n: options[n] for n in names if options.get(n) and (is_free or n != "tool_choice")}


def tool_types(options: Item) -> set[object]:
    tools = options.get("tools") or ()
    return {tool.get("type", "custom") if isinstance(tool, dict) else None for tool in tools}


def count_at(value: object, *path: str) -> int:
    """A count in a reply, or 0: compatible servers leave out or null any part of their usage."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int) else 0


def is_client_of(package: str, client: object) -> bool:
    """Told by name, since the clients are slow to import."""
    return any(kind.__module__.startswith(f"{package}.") for kind in type(client).__mro__)


def without_nulls(fields: Item) -> Item:
    """Nor what the clients' streaming helpers add, which no service takes back."""
    added = ("parsed", "parsed_output", "parsed_arguments")
    return {key: value for key, value in fields.items() if value is not None and key not in added}


def construct(path: str, value: Item) -> Any:
    """JSON as the client's type at `path`, built as the client would: with no validation."""
    return _constructor(path)(value=value)


@cache
def _constructor(path: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(".")
    models = import_module(f"{path.partition('.')[0]}._models")
    return partial(models.construct_type, type_=getattr(import_module(module), name))
