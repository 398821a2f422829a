"""The two tools, written once: their declarations, and the answer to a call."""

import copy
import logging
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

import attrs
import msgspec

from coordinator.engine import Engine
from coordinator.errors import CompactionError, InvalidInput
from coordinator.items.bodies import BYTES_PER_TOKEN
from coordinator.policy import Policy
from coordinator.recall import results
from coordinator.recall.search import search
from coordinator.recall.sources import Source
from coordinator.recall.texts import READ, SEARCH
from coordinator.recall.words import terms_of
from coordinator.requests.clearing import READ_TOOL_OPENING

RESULT_BYTES = 8_000
MOST_HITS = 20
MOST_NEIGHBOURS = 200

logger = logging.getLogger("coordinator")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**59)]


class _Search(msgspec.Struct, forbid_unknown_fields=True):
    query: str
    limit: Annotated[int, msgspec.Meta(ge=1)] | None = None


class _Read(msgspec.Struct, forbid_unknown_fields=True):
    id: _Count
    before: _Count | None = None
    after: _Count | None = None
    offset: _Count | None = None


@attrs.frozen
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON schema. Only the first property is required."""


def _schema(**properties: tuple[str, str]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {k: {"type": t, "description": d} for k, (t, d) in properties.items()},
        "required": list(properties)[:1],
        "additionalProperties": False,
    }


TOOLS = (
    Tool(
        SEARCH,
        "Search this conversation's history items: earlier messages, tool calls and tool outputs, "
        "including those that were summarised or left out to save room. Use it when you need a "
        "detail that you can no longer see. Returns the id and a passage of each best match.",
        _schema(
            query=("string", "Words likely to be in the item, such as a name, path or error code."),
            limit=("integer", f"How many items to return: 10 by default, {MOST_HITS} at most."),
        ),
    ),
    Tool(
        READ,
        f"{READ_TOOL_OPENING}, from {SEARCH} or from a notice such as 'the whole is "
        "history item 12'. For 'history items 12 to 20', pass id 12 and after 8. A long result "
        "comes in pages, and its last line says how to go on.",
        _schema(
            id=("integer", "The history item's id."),
            before=("integer", "Also read the start of this many items before it."),
            after=("integer", "Also read this many items after it."),
            offset=("integer", "The character of the item at which to start."),
        ),
    ),
)


def recall_definitions(
    api: Literal["responses", "chat", "anthropic"] = "responses",
) -> list[Any]:
    """The recall tools, for a request's `tools`. `Session.recall` answers their calls."""
    tools = [copy.deepcopy(attrs.asdict(tool)) for tool in TOOLS]
    match api:
        case "responses":
            return [{"type": "function", **tool, "strict": False} for tool in tools]
        case "chat":
            return [{"type": "function", "function": tool} for tool in tools]
        case "anthropic":
            return [{"input_schema": tool.pop("parameters"), **tool} for tool in tools]
    raise InvalidInput(f"api must be responses, chat or anthropic, not {api!r}")


async def answer(
    engine: Engine, session_id: str, name: str, arguments: str | Mapping[str, object]
) -> str:
    """Whatever the model got wrong is answered in words. Only the host's own errors are raised."""
    if name not in (SEARCH, READ):
        return f"There is no such tool. The history tools are {SEARCH} and {READ}."
    try:
        given = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
        call = msgspec.convert(given, _Search if name == SEARCH else _Read, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        [first, *others] = TOOLS[name == READ].parameters["properties"]
        return (
            f"Bad arguments: {ascii(str(error))[1:-1][:200]}. Call {name} with a JSON object that "
            f"has {first}, and optionally {', '.join(others)}."
        )
    try:
        policy = await engine.tenants.policy(session_id, engine.hooks)
        source = Source(engine, session_id, for_model=True, input_filter=policy.input_filter)
        if isinstance(call, _Search):
            return await _search(source, call, _size(policy))
        assert isinstance(call, _Read)
        return await _read(source, call, _size(policy))
    except CompactionError as error:
        logger.warning("%s gave nothing in session %r: %s", name, session_id, error)
        return "The history cannot be read just now. Go on without it."


def _size(policy: Policy) -> int:
    """Small enough to be sent whole, since a preview of our own result could not be read."""
    tokens = min(policy.request_tokens / 8, (policy.preview_tokens or RESULT_BYTES) * 0.7)
    return max(results.SMALLEST, int(min(RESULT_BYTES, tokens * BYTES_PER_TOKEN)))


async def _search(source: Source, call: _Search, size: int) -> str:
    if not (terms := terms_of(call.query)):
        return "The query has no word in it. Give words that are likely to be in the item."
    ids, page = await search(source, terms, min(call.limit or 10, MOST_HITS))
    return await source.shelf.run(partial(results.hits, page, ids, terms, size))


async def _read(source: Source, call: _Read, size: int) -> str:
    id, offset, last = call.id, call.offset or 0, call.id + (call.after or 0)
    start, stop = id - min(call.before or 0, MOST_NEIGHBOURS), min(last, id + MOST_NEIGHBOURS) + 1
    await source.engine.registry.flush(source.session_id)
    page = await source.read((start, stop))
    if id in page.texts and offset >= (length := len(page.texts[id])):
        return f"History item {id} has only {length} characters. Give a smaller offset."
    return results.passages(page, id, offset, stop, last, size)
