"""Whether a provider would take a request.

Shapes are checked against the clients' own types. The other rules come from the providers' guides
and from refusals that users have quoted in public. Nothing here uses the library or its simulated
service, so that a mistake which those two share still shows.

A real service also remembers what it said. Here that memory travels in the ids and signatures that
`id_after` and `signature` make, and items with any others are taken on trust.
"""

import json
import re
import types
from collections import Counter
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from typing import Annotated, Literal, Required, Union, get_args, get_origin

from anthropic.types.beta import BetaMessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

FIELD = {"responses": "input", "chat": "messages", "anthropic": "messages"}


def problems(api, body):
    """Each as "rule: detail". A request of the wrong shape is not judged further."""
    items = body.get(FIELD[api])
    if not items:
        return ["empty request: there are no items"]
    shape, rules = _APIS[api]
    wrong = [
        f"shape: [{at}]{found}"
        for at, item in enumerate(items)
        if (found := _mismatch(item, shape, extras=api == "chat"))
    ]
    return wrong or [*rules(items, body), *_cache_markers(body)]


def blocks(message):
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def unmarked(value):
    """A copy without cache markers."""
    if isinstance(value, list):
        return [unmarked(part) for part in value]
    if isinstance(value, dict):
        return {name: unmarked(part) for name, part in value.items() if name != "cache_control"}
    return value


# Shapes

_TAGS = ("type", "role")


def _mismatch(value, kind, extras):
    """Where and how the value departs from the type, or None. `extras` allows unknown fields."""
    if kind is str:
        return None if isinstance(value, str) else " is not a string"
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Annotated, Required):
        return _mismatch(value, arguments[0], extras)
    if origin in (Union, types.UnionType):
        tags = [value.get(name) for name in _TAGS] if isinstance(value, dict) else []
        found = []
        for option in _options(arguments, *tags):
            if not (reason := _mismatch(value, option, extras)):
                return None
            found.append(reason)
        return next(iter(found), f" is of no known kind: {value!r:.80}")
    if origin is Literal:
        return None if value in arguments else f" cannot be {value!r:.80}"
    if is_typeddict(kind):
        return _mismatched_field(value, kind, extras)
    if origin is dict:
        return None if isinstance(value, dict) else " is not an object"
    if isinstance(origin, type) and issubclass(origin, Iterable):
        if not isinstance(value, list):
            return " is not a list"
        reasons = (_mismatch(part, arguments[0], extras) for part in value)
        return next((f"[{at}]{reason}" for at, reason in enumerate(reasons) if reason), None)
    accepted = (int, float) if kind is float else origin or kind
    return None if isinstance(value, accepted) else " has the wrong type"


def _mismatched_field(value, kind, extras):
    if not isinstance(value, dict):
        return " is not an object"
    fields, required = _fields(kind)
    if missing := required - value.keys():
        return f" lacks {sorted(missing)}"
    for name, part in value.items():
        if name in _MISTYPED or (part is None and name in fields.keys() - required):
            continue
        if name in fields:
            if reason := _mismatch(part, fields[name], extras):
                return f".{name}{reason}"
        elif not extras:
            return f".{name} is not a field of {kind.__name__}"
    return None


@cache
def _options(union, *tags):
    """The members of a union that a value with these tags could be, the likeliest first."""

    def fits(kind):
        hints = get_type_hints(kind)
        return tags and all(
            tag is None or tag in get_args(hints[name])
            for name, tag in zip(_TAGS, tags, strict=True)
            if get_origin(hints.get(name)) is Literal
        )

    # Anthropic's unions end with the client's own reply classes, which JSON never is.
    plain = [kind for kind in union if not is_typeddict(kind) and get_origin(kind) is not Annotated]
    plain.sort(key=lambda kind: kind in (str, types.NoneType))
    return [kind for kind in union if is_typeddict(kind) and fits(kind)] + plain


@cache
def _fields(kind):
    fields = get_type_hints(kind, include_extras=True)
    if kind.__name__ == "Message":  # the compact endpoint gives each user message an id
        fields["id"] = str
    required = {name for name, hint in fields.items() if get_origin(hint) is Required}
    return fields, required - _NOT_DEMANDED.get(kind.__name__, set())


# The types demand these, but the service takes an item without them. Leaving an id out is the
# usual way to send a message without its reasoning.
_NOT_DEMANDED = {
    "ResponseOutputMessageParam": {"id", "status"},
    "ResponseInputImageParam": {"detail"},
    "ImageGenerationCall": {"result", "status"},
}
# The service has been recorded taking these in forms that the types do not have.
_MISTYPED = {"vector_store_id", "sources"}


# Rules that several APIs have


def _cache_markers(body):
    def count(value):
        if isinstance(value, dict):
            inside = (value.get(name) for name in ("system", "tools", "messages", "content"))
            return bool(value.get("cache_control")) + sum(map(count, inside))
        return sum(map(count, value)) if isinstance(value, list) else 0

    if (markers := count(body)) > 4:
        yield f"too many cache markers: {markers}"


def _arguments(text):
    """Servers that render a chat template parse them."""
    try:
        json.loads(text)
    except ValueError:
        yield f"arguments are not JSON: {text!r:.80}"


def _repeated(rule, names):
    return (f"{rule}: {name}" for name, times in Counter(names).items() if times > 1)


# Responses

_CALLS = ("function_call", "custom_tool_call", "shell_call", "apply_patch_call", "computer_call")
_ID_PREFIXES = {"message": "msg", "function_call": "fc"}
_AFTER = re.compile(r"[a-z]+_after_(\w+)_(\d+)")


def reasoning_id(name):
    return f"rs_leading_{name}"


def id_after(name, prefix, position):
    """The id of an item that came after `reasoning_id(name)` in one response."""
    return f"{prefix}_after_{name}_{position}"


def _responses(items, body):
    yield from _repeated("repeated item id", (item["id"] for item in items if item.get("id")))
    waiting, call_ids = [], []
    for item in items:
        kind, call_id = item.get("type", "message"), item.get("call_id")
        id = item.get("id") or ""  # other servers than OpenAI's have ids with no prefix at all
        if "_" in id and not id.startswith(_ID_PREFIXES.get(kind, "")):
            yield f"wrong id prefix: {id}"
        if item.get("role") == "assistant" and any(
            part["type"].startswith("input_") for part in blocks(item)
        ):
            yield "input part from the assistant: it takes output_text and refusal"
        if kind == "function_call":
            yield from _arguments(item["arguments"])
        if kind in _CALLS:
            if not 1 <= len(call_id) <= 64:
                yield f"bad call id: {call_id!r}"
            call_ids.append(call_id)
            if not item.get("async"):
                waiting.append((kind, call_id))
        elif (call := (kind.removesuffix("_output"), call_id))[0] in _CALLS:
            if call in waiting:
                waiting.remove(call)
            elif call_id not in call_ids:
                yield f"result without a call: {call_id}"
    yield from (f"call without a result: {call_id}" for _, call_id in waiting)
    yield from _repeated("repeated call id", call_ids)
    yield from _reasoning(items, body)


def _reasoning(items, body):
    seen = set()
    for item, following in zip(items, [*items[1:], None], strict=True):
        id = item.get("id") or ""
        seen.add(id)
        if (led := _AFTER.fullmatch(id)) and reasoning_id(led[1]) not in seen:
            yield f"item without its reasoning: {id}"
        if item.get("type") != "reasoning":
            continue
        if body.get("store") is False and not item.get("encrypted_content"):
            yield f"reasoning that is not stored: {id}"
        if id.startswith(reasoning_id("")):
            led = _AFTER.fullmatch((following or {}).get("id") or "")
            followed = led and reasoning_id(led[1]) == id and led[2] == "0"
        else:
            followed = following and following.get("role", "assistant") == "assistant"
        if not followed or following.get("type", "").endswith("call_output"):
            yield f"reasoning without what followed it: {id}"


# Chat Completions


def _chat(messages, body):
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] in waiting:
                waiting.remove(message["tool_call_id"])
            else:
                yield f"result without a call: {message['tool_call_id']}"
            continue
        yield from (f"call without a result: {id}" for id in waiting)
        calls = message.get("tool_calls") or []
        waiting = [call["id"] for call in calls]
        if message.get("tool_calls") == [] or message.get("content") == []:
            yield "empty list: content and tool_calls need one entry or more"
        said = (message.get(name) is not None for name in ("content", "refusal", "audio"))
        if not (calls or any(said)):
            yield "empty message: it needs content or calls"
        for call in calls:
            if len(call["id"]) > 40:
                yield f"bad call id: {call['id']!r}"
            if "function" in call:
                yield from _arguments(call["function"]["arguments"])
    yield from (f"call without a result: {id}" for id in waiting)


# Anthropic Messages

_THINKING = ("thinking", "redacted_thinking")


def signature(messages):
    """For thinking in the reply to these messages: it names them, and the thinking before it."""
    earlier = [block for message in messages for block in blocks(message) if _is_bound(block)]
    return f"bound.{_digest(messages)}.{earlier[-1]['signature'].split('.')[1] if earlier else ''}"


def _is_bound(block):
    return block["type"] == "thinking" and block["signature"].startswith("bound.")


def _digest(messages):
    said = [
        (message["role"], unmarked(block))
        for message in messages
        for block in blocks(message)
        if block["type"] not in _THINKING
    ]
    return sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()[:16]


def _anthropic(messages, body):
    turns = []  # the service merges neighbours of one role
    for message in messages:
        if not blocks(message):
            yield "empty message: it needs content"
        if turns and turns[-1][0] == message["role"]:
            turns[-1][1].extend(blocks(message))
        else:
            turns.append((message["role"], [*blocks(message)]))
    roles = [None, *(role for role, _ in turns), None]
    waiting = []
    for at, (role, content) in enumerate(turns):
        if role == "system" and (roles[at] != "user" or roles[at + 2] == "user"):
            yield f"misplaced system message: between {roles[at]} and {roles[at + 2]}"
        results = [block for block in content if block["type"] == "tool_result"]
        if results != content[: len(results)]:
            yield "result after other content: results come first in their turn"
        for id in (block["tool_use_id"] for block in results):
            if id in waiting:
                waiting.remove(id)
            else:
                yield f"result without a call: {id}"
        yield from (f"call without a result: {id}" for id in waiting)
        waiting = [block["id"] for block in content if block["type"] == "tool_use"]
        for block in content:
            yield from _block(role, block)
    yield from (f"call without a result: {id}" for id in waiting)
    everything = [block for _, content in turns for block in content]
    yield from _repeated("repeated call id", (b["id"] for b in everything if "input" in b))
    yield from _hosted_tools(everything)
    yield from _citations(everything)
    yield from _bound_thinking(messages)
    if any(block["type"] == "compaction" and block.get("signature") for block in everything[1:]):
        yield "misplaced compaction: a signed block comes first"


def _block(role, block):
    kind = block["type"]
    only_from = "user" if kind in ("tool_result", "image", "document") else role
    if role != ("assistant" if kind in ("tool_use", *_THINKING) else only_from):
        yield f"block in the wrong role: {kind} from {role}"
    if kind == "text" and not block["text"].strip():
        yield f"blank text: from {role}"
    if kind == "tool_use" and not re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]):
        yield f"bad call id: {block['id']!r}"
    if kind == "tool_result" and isinstance(block.get("content"), list):
        for inner in block["content"]:
            yield from _block(role, inner)


def _hosted_tools(everything):
    called = set()
    for block in everything:
        if block["type"].endswith("_tool_use"):
            called.add(block["id"])
        elif block["type"].endswith("_tool_result") and block["tool_use_id"] not in called:
            yield f"result without a call: {block['tool_use_id']}"


def _citations(everything):
    documents = 0
    for block in everything:
        inside = blocks(block) if block["type"] == "tool_result" else [block]
        documents += sum(part["type"] in ("document", "web_fetch_tool_result") for part in inside)
        for citation in (block["type"] == "text" and block.get("citations")) or ():
            if citation.get("document_index", -1) >= documents:
                yield f"citation without its document: {citation['document_index']}"


def _bound_thinking(messages):
    """The oldest thinking may be left out, but nothing else before a block may change."""
    previous = None
    for at, message in enumerate(messages):
        for block in filter(_is_bound, blocks(message)):
            _, digest, before = block["signature"].split(".")
            if digest != _digest(messages[:at]):
                yield f"thinking after a changed history: in message {at}"
            if previous not in (None, before):
                yield f"gap in the thinking: before message {at}"
            previous = digest


_APIS = {
    "responses": (ResponseInputItemParam, _responses),
    "chat": (ChatCompletionMessageParam, _chat),
    "anthropic": (BetaMessageParam, _anthropic),
}
