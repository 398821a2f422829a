"""The rules that only Anthropic has."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from coordinator.dialects.envelopes import changed
from coordinator.dialects.protocol import Conditions
from coordinator.dialects.writing import UNKNOWN_OUTCOME, portable_id
from coordinator.items.bodies import Item, item_of, items_of
from coordinator.items.entry import Entry, Kind

ON_DEMAND_BETA = "compact-2026-09-04"
"""Needed to ask for a signed block, and on every request that replays one."""
THRESHOLD_BETA = "compact-2026-01-12"
"""Needed for a `compact_20260112` edit in `context_management`, whose blocks are not signed."""

_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")
BETA_OPTIONS = {"betas", "context_management", "mcp_servers"}


def only_role_and_content(item: Item) -> None:
    """A whole reply may have been stored, with its id, model and usage."""
    role = item.get("role")
    if role in ("user", "assistant"):
        for field in item.keys() - {"role", "content"}:
            del item[field]
    elif role == "developer":
        item["role"] = "system"


def no_blank_text(item: Item) -> None:
    """Claude writes blank text, and then refuses it. Nor may a message end in thinking."""
    content = item.get("content")
    if type(content) is list:
        _remove_blank_text(content)
        while content and _type_of(content[-1]).endswith("thinking"):
            content.pop()
    if not (content.strip() if type(content) is str else content):
        if item.get("role") == "user":
            item["content"] = "[An empty message.]"
        elif item.keys() <= {"role", "content"}:
            item.clear()


def _remove_blank_text(blocks: list[Any]) -> None:
    kept = []
    for block in blocks:
        block_type = _type_of(block)
        if block_type.endswith("tool_result"):
            if type(content := block.get("content")) is list:
                _remove_blank_text(content)
            if block.get("is_error") and not content:
                block["content"] = "[The tool failed.]"
        if block_type != "text" or str(block.get("text")).strip():
            kept.append(block)
    blocks[:] = kept


def _type_of(block: Any) -> str:
    return str(block.get("type")) if type(block) is dict else ""


def call_ids_fit_the_pattern(item: Item) -> None:
    for block in content if type(content := item.get("content")) is list else ():
        if (block_type := _type_of(block)).endswith(("tool_use", "tool_result")):
            field = "id" if block_type.endswith("tool_use") else "tool_use_id"
            if not _CALL_ID.fullmatch(call_id := str(block.get(field))):
                block[field] = portable_id(call_id)


def unknown_outcome(link: str) -> Item | None:
    family, _, call_id = link.partition(":")
    result = {"type": "tool_result", "tool_use_id": call_id, "content": UNKNOWN_OUTCOME}
    return {"role": "user", "content": [result]} if family == "tool_use" else None


def results_come_first(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """Neighbouring messages of the user count as one, in which results must precede all else."""
    ordered: list[Entry] = []
    for is_output, run in groupby(window, lambda entry: entry.kind is Kind.OUTPUT):
        entries = list(run)
        ordered += _results_first(entries) if is_output else entries
    return ordered


def _results_first(outputs: list[Entry]) -> list[Entry]:
    messages = items_of(outputs)
    order = [_is_result(block) for message in messages for block in message["content"]]
    if order == sorted(order, reverse=True):
        return outputs
    return [
        changed(entry, message | {"content": blocks})
        for wanted in (True, False)
        for entry, message in zip(outputs, messages, strict=True)
        if (blocks := [block for block in message["content"] if _is_result(block) is wanted])
    ]


def _is_result(block: Any) -> bool:
    return _type_of(block) == "tool_result"


def system_messages_are_placed(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """A system message must follow the user, and precede the assistant or end the window."""
    if Kind.INSTRUCTION not in [entry.kind for entry in window]:
        return window
    placed: list[Entry] = []
    waiting: list[Entry] = []
    last_place, after_user = None, False
    for entry in window:
        if entry.kind is Kind.INSTRUCTION:
            # One that only changes a setting may stand anywhere.
            (waiting if item_of(entry).get("content") else placed).append(entry)
            continue
        is_users = entry.kind in (Kind.USER, Kind.OUTPUT)
        if after_user and not is_users:
            placed += waiting
            waiting.clear()
            last_place = len(placed)
        placed.append(entry)
        after_user = is_users
    at = len(placed) if after_user or last_place is None else last_place
    return [*placed[:at], *waiting, *placed[at:]]


def resource(client: Any, options: Item, window: Sequence[Entry]) -> tuple[Any, Item]:
    """The service takes a compaction block back only under the beta that made it."""
    compaction = Kind.COMPACTION  # looking it up for each entry would take most of the time
    needed = [
        ON_DEMAND_BETA if b'"signature":"' in entry.body else THRESHOLD_BETA
        for entry in window
        if entry.kind is compaction
    ]
    if needed:
        given = options.get("betas") or ()
        options = options | {"betas": list(dict.fromkeys([*given, *needed]))}
    return (client.beta if options.keys() & BETA_OPTIONS else client).messages, options
