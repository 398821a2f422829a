"""The rules that only Anthropic has."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from coordinator.dialects.envelopes import changed
from coordinator.dialects.parts import Content, Linked, Text, ToolResult, every
from coordinator.dialects.protocol import Conditions
from coordinator.dialects.writing import UNKNOWN_OUTCOME, portable_id
from coordinator.items.bodies import Item, item_of
from coordinator.items.entry import Entry, Kind

ON_DEMAND_BETA = "compact-2026-09-04"
"""Needed to ask for a signed block, and on every request that replays one."""
THRESHOLD_BETA = "compact-2026-01-12"
"""Needed for a `compact_20260112` edit in `context_management`, whose blocks are not signed."""

_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")
BETA_OPTIONS = {"betas", "context_management", "mcp_servers"}


def only_role_and_content(content: Content) -> None:
    """A whole reply may have been stored, with its id, model and usage."""
    role = content.item.get("role")
    if role in ("user", "assistant"):
        for field in content.item.keys() - {"role", "content"}:
            del content.item[field]
    elif role == "developer":
        content.item["role"] = "system"


def no_blank_text(content: Content) -> None:
    """Claude writes blank text, and then refuses it. Nor may a message end in thinking."""
    item, blocks = content.item, content.item.get("content")
    content.remove(t for t in every(Text, content.parts) if t.block and not t.text.strip())
    while isinstance(blocks, list) and blocks and _is_thinking(blocks[-1]):
        blocks.pop()
    for result in every(ToolResult, content.parts):
        if result.failed and result.block is not None and not result.block.get("content"):
            result.block["content"] = "[The tool failed.]"
    if not (blocks.strip() if isinstance(blocks, str) else blocks):
        if item.get("role") == "user":
            item["content"] = "[An empty message.]"
        elif item.keys() <= {"role", "content"}:
            item.clear()


def _is_thinking(block: Any) -> bool:
    return isinstance(block, dict) and str(block.get("type")).endswith("thinking")


def call_ids_fit_the_pattern(content: Content) -> None:
    for part in every(Linked, content.parts):
        if not _CALL_ID.fullmatch(part.id):
            part.put(portable_id(part))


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
    messages = [item_of(entry) for entry in outputs]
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
    return isinstance(block, dict) and block.get("type") == "tool_result"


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
