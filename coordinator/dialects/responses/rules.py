"""Make a window of Responses items valid to send. What is stored never changes."""

import re
from collections.abc import Sequence
from hashlib import blake2b

from coordinator.dialects.envelopes import changed
from coordinator.dialects.protocol import Conditions
from coordinator.dialects.reading import OUTPUT_ONLY
from coordinator.dialects.writing import ACKNOWLEDGEMENT, UNKNOWN_OUTCOME
from coordinator.items.bodies import Item, encode_json, item_of
from coordinator.items.entry import LEFT_OUT, MAY_STAY_OPEN, MODEL_MADE, RESPONSES, Entry, Kind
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
ID_IS_LINK = frozenset({"mcp_approval_request", "local_shell_call_output", "item_reference"})
"""These name another item by their id, or are named by it. A reference may have no type."""
PLACEHOLDER_ID = "__fake_id__"  # the Agents SDK gives it to every item of a chat model

_ACKNOWLEDGEMENT = encode_json({"role": "assistant", "content": ACKNOWLEDGEMENT})
_MEDIA_BLOCKS = ("input_image", "input_file", "input_audio", "computer_screenshot")


def items_have_their_partners(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """The service finds an item's reasoning by its id, so without reasoning the id must go too."""
    kept, led = survivors(window, conditions), leaders(window)
    for_sdk, omits_ids = conditions.for_sdk, conditions.style.omit_reasoning_ids
    names: set[str] = set()
    sendable = []
    for index in sorted(kept):
        entry = window[index]
        if entry.name is None:
            loses_id = False
        elif entry.name == PLACEHOLDER_ID:
            loses_id = not for_sdk
        else:
            loses_id = entry.name in names or (index in led and led[index] not in kept)
            names.add(entry.name)
            if not for_sdk and (index in led or entry.kind is Kind.REASONING):
                loses_id = loses_id or omits_ids or window[led.get(index, index)].name is None
        sendable.append(without_id(entry) if loses_id else entry)
    return sendable


def unknown_outcome(link: str) -> Item | None:
    """None for a request for approval, which has not acted, and for a call that needs a picture."""
    family, _, call_id = link.partition(":")
    output: Item = {"type": f"{family}_output", "call_id": call_id, "output": UNKNOWN_OUTCOME}
    if family == "shell_call":
        said = {"stdout": "", "stderr": UNKNOWN_OUTCOME, "outcome": {"type": "timeout"}}
        return output | {"output": [said]}
    if family == "apply_patch_call":
        return output | {"status": "failed"}
    return output if family in ("function_call", "custom_tool_call") else None


def our_messages_are_typed(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """Our acknowledgement is a plain message, which suits every API. But llama.cpp's Responses
    endpoint takes an assistant's message only if it states its type."""
    return [
        changed(entry, {"type": "message", **item_of(entry)})
        if entry.id <= 0 and entry.body == _ACKNOWLEDGEMENT and conditions.apis == RESPONSES
        else entry
        for entry in window
    ]


def survivors(window: Sequence[Entry], conditions: Conditions) -> set[int]:
    """The indexes that are left once duplicates, orphans and dangling reasoning are dropped."""
    order, thoughts, unsendable = [], [], set()
    first_named: dict[str, bytes] = {}
    for index, entry in enumerate(window):
        if entry.kind in (Kind.REASONING, Kind.OTHER):
            is_live = conditions.for_a_turn and conditions.is_latest and entry is window[-1]
            if _is_unsendable(entry, conditions) and not (is_live and entry.kind is Kind.OTHER):
                unsendable.add(index)
                continue
            if entry.kind is Kind.REASONING:
                thoughts.append(index)
        if entry.traits & LEFT_OUT:
            continue
        if entry.name is not None and entry.name != PLACEHOLDER_ID:
            if first_named.get(entry.name) == entry.body:
                continue
            first_named.setdefault(entry.name, entry.body)
        order.append(index)

    present = window if len(order) == len(window) else [window[index] for index in order]
    pairs, keep_open = pair_calls(present), conditions.keep_open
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
        if not (follower in kept and window[follower].kind in MODEL_MADE):
            kept.discard(index)
    return kept


def _is_unsendable(entry: Entry, conditions: Conditions) -> bool:
    """A spent request for compaction, or reasoning that the service can neither look up nor
    decrypt, or that is another provider's."""
    if entry.kind is Kind.OTHER:
        is_named = b'"compaction_trigger"' in entry.body
        return is_named and item_of(entry).get("type") == "compaction_trigger"
    if b'"provider_data"' in entry.body and item_of(entry).get("provider_data"):
        return not conditions.for_sdk
    return conditions.style.unstored and not re.search(rb'"encrypted_content":"[^"]', entry.body)


def without_id(entry: Entry) -> Entry:
    item = item_of(entry)
    detached = without_its_id(item, str(entry.id))
    return entry if detached is item else changed(entry, detached)


def without_its_id(item: Item, salt: str = "") -> Item:
    """An item that must have an id gets another. `salt` keeps those of two copies apart."""
    item_type = str(item.get("type") or ("message" if "role" in item else "item_reference"))
    if item_type in ID_IS_LINK or "id" not in item:
        return item
    if item_type not in ID_REQUIRED:
        return {field: value for field, value in item.items() if field != "id"}
    digest = blake2b(f"{item['id']}{salt}".encode(), digest_size=16).hexdigest()
    return item | {"id": f"{str(item['id']).partition('_')[0]}_{digest}"}


def without_output_fields(item: Item) -> None:
    """The service returns fields that it does not accept."""
    for key in [key for key in item if key in OUTPUT_ONLY or key.startswith("_agents_")]:
        del item[key]
    if item.get("id") is None:
        item.pop("id", None)
    if item.get("type") == "compaction" or item.get("status") is None:
        item.pop("status", None)
    for value in (item.get("content"), item.get("output")):
        for block in value if isinstance(value, list) else (value,):
            if isinstance(block, dict):
                _without_output_fields(block)


def _without_output_fields(block: Item) -> None:
    block.pop("created_by", None)
    if block.get("type") == "output_text":
        block.pop("parsed", None)
    elif block.get("type") in _MEDIA_BLOCKS:
        for key in [key for key, value in block.items() if value is None]:
            del block[key]
