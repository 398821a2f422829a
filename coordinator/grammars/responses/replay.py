"""Make a window of Responses items valid to send. What is stored never changes."""

import re
from collections.abc import Callable, Container, Sequence
from hashlib import blake2b

from coordinator.dialects.envelopes import changed
from coordinator.grammars.calls import repeated_ids
from coordinator.grammars.payloads import ACKNOWLEDGEMENT, OUTPUT_ONLY
from coordinator.items.bodies import Item, encode_json, item_of
from coordinator.items.entry import MAY_STAY_OPEN, MODEL_MADE, Entry, Kind, Style
from coordinator.items.pairing import leaders, pair_calls

# Unanswered calls of other families may be hosted ones that need no output, so they pass through.
PAIRED_FAMILIES = frozenset(
    {
        *("function_call", "custom_tool_call", "shell_call", "local_shell_call"),
        *("apply_patch_call", "computer_call", "tool_search_call", "program"),
        *("mcp_approval_request", "clock_call", "video_read_call", "video_metadata_call"),
    }
)
ID_REQUIRED = frozenset(
    {
        *("file_search_call", "web_search_call", "image_generation_call", "code_interpreter_call"),
        *("computer_call", "local_shell_call", "clock_call", "clock_call_output"),
        *("program", "program_output", "mcp_list_tools", "mcp_call"),
        *("video_metadata_call", "video_read_call", "reasoning_deadline", "current_time_reminder"),
    }
)
ID_IS_LINK = frozenset({"mcp_approval_request", "local_shell_call_output", "item_reference", None})
"""These name another item by their id, or are named by it. A reference may have no type."""
PLACEHOLDER_ID = "__fake_id__"  # the Agents SDK gives it to every item of a chat model

_ACKNOWLEDGEMENT = encode_json({"role": "assistant", "content": ACKNOWLEDGEMENT})
_MEDIA_PARTS = ("input_image", "input_file", "input_audio", "computer_screenshot")


def replay(
    entries: Sequence[Entry],
    style: Style,
    without: Container[int],
    keep_open: Callable[[Entry], bool],
    for_sdk: bool,
) -> list[Entry]:
    """The Agents SDK cleans each item for its own model, so for it we mend only the structure."""
    kept = survivors(entries, style, without, keep_open, for_sdk)
    led = leaders(entries)
    names: set[str] = set()
    sendable = []
    for index in sorted(kept):
        entry = entries[index]
        if entry.name is None:
            rename = False
        elif entry.name == PLACEHOLDER_ID:
            rename = not for_sdk
        else:
            rename = entry.name in names or (index in led and led[index] not in kept)
            names.add(entry.name)
            if not for_sdk and (index in led or entry.kind is Kind.REASONING):
                reasoning = entries[led.get(index, index)]
                rename = rename or style.omit_reasoning_ids or reasoning.name is None
        clean = entry.scrubbed or for_sdk
        sendable.append(entry if clean and not rename else scrub(entry, rename=rename))
    return _with_unique_call_ids(sendable)


def with_ours_typed(entries: Sequence[Entry]) -> list[Entry]:
    """Our acknowledgement is a plain message, which suits every API. But llama.cpp's Responses
    endpoint takes an assistant's message only if it states its type."""
    return [
        changed(entry, {"type": "message", **item_of(entry)})
        if entry.id <= 0 and entry.body == _ACKNOWLEDGEMENT
        else entry
        for entry in entries
    ]


def survivors(
    entries: Sequence[Entry],
    style: Style,
    without: Container[int],
    keep_open: Callable[[Entry], bool],
    for_sdk: bool,
) -> set[int]:
    """The indexes that are left once duplicates, orphans and dangling reasoning are dropped."""
    order, thoughts, unsendable = [], [], set()
    first_named: dict[str, bytes] = {}
    for index, entry in enumerate(entries):
        if entry.kind in (Kind.REASONING, Kind.OTHER):
            if _is_unsendable(entry, style, for_sdk):
                unsendable.add(index)
                continue
            if entry.kind is Kind.REASONING:
                thoughts.append(index)
        if index in without:
            continue
        if entry.name is not None and entry.name != PLACEHOLDER_ID:
            if first_named.get(entry.name) == entry.body:
                continue
            first_named.setdefault(entry.name, entry.body)
        order.append(index)

    present = entries if len(order) == len(entries) else [entries[index] for index in order]
    pairs = pair_calls(present)
    running = {present[call].caller for call, _, _ in pairs.answered} if pairs.unanswered else ()
    broken = pairs.orphans + [
        (call, link)
        for call, link in pairs.unanswered
        if not (present[call].traits & MAY_STAY_OPEN or link in running or keep_open(present[call]))
    ]
    kept = set(order)
    kept -= {order[at] for at, link in broken if link.partition(":")[0] in PAIRED_FAMILIES}
    for index in reversed(thoughts):
        follower = index + 1
        while follower in unsendable:
            follower += 1
        if not (follower in kept and entries[follower].kind in MODEL_MADE):
            kept.discard(index)
    return kept


def _is_unsendable(entry: Entry, style: Style, for_sdk: bool) -> bool:
    """A spent request for compaction, or reasoning that the service can neither look up nor
    decrypt, or that is another provider's."""
    if entry.kind is Kind.OTHER:
        return b'"compaction_trigger"' in entry.body and "_trigger" in item_of(entry).get(
            "type", ""
        )
    if b'"provider_data"' in entry.body and item_of(entry).get("provider_data"):
        return not for_sdk
    return style.unstored and not re.search(rb'"encrypted_content":"[^"]', entry.body)


def scrub(entry: Entry, *, rename: bool = False) -> Entry:
    """The entry without the fields that the service returns but does not accept.

    With `rename` it also loses its id, by which the service would ask for its reasoning.
    """
    item = item_of(entry)
    parts = _parts(item)
    fields = sum(map(len, (item, *parts)))
    for key in [key for key in item if key in OUTPUT_ONLY or key.startswith("_agents_")]:
        del item[key]
    item_type = item.get("type") or ("message" if "role" in item else None)
    rename = rename and entry.name is not None and item_type not in ID_IS_LINK
    if rename and item_type in ID_REQUIRED:
        item["id"] = _another_id(item["id"], entry.id)
    elif rename or item.get("id") is None:
        item.pop("id", None)
    if entry.kind is Kind.COMPACTION or item.get("status") is None:
        item.pop("status", None)
    for part in parts:
        _scrub_part(part)
    if rename or sum(map(len, (item, *parts))) < fields:
        return changed(entry, item)
    entry.scrubbed = True
    return entry


def _parts(item: Item) -> list[Item]:
    parts = []
    for value in (item.get("content"), item.get("output")):
        if isinstance(value, list):
            parts += [part for part in value if isinstance(part, dict)]
        elif isinstance(value, dict):
            parts.append(value)
    return parts


def _scrub_part(part: Item) -> None:
    part.pop("created_by", None)
    if part.get("type") == "output_text":
        part.pop("parsed", None)
    elif part.get("type") in _MEDIA_PARTS:
        for key in [key for key, value in part.items() if value is None]:
            del part[key]


def _another_id(name: str, salt: int) -> str:
    digest = blake2b(f"{name}{salt}".encode(), digest_size=16).hexdigest()
    return f"{name.partition('_')[0]}_{digest}"


def _with_unique_call_ids(entries: list[Entry]) -> list[Entry]:
    for call, output, _, unique in repeated_ids(entries):
        if "call_id" in item_of(entries[output]):
            for index in (call, output):
                item = item_of(entries[index]) | {"call_id": unique}
                entries[index] = changed(entries[index], item)
    return entries
