"""The items that outlive every compaction: instructions, tool declarations and configuration."""

from collections.abc import Sequence
from typing import Any

from coordinator.items.entry import Entry, Item, Kind, entry_of
from coordinator.items.replay import fingerprint

_TOOL_NAMES = ("namespace", "name", "server_label")
_REFERENCE_FIELDS = frozenset({"type", *_TOOL_NAMES})


def distinct(entries: Sequence[Entry], kind: Kind) -> list[Entry]:
    """The entries of a kind, each repeated one at its last place, where it still has its effect."""
    latest: dict[bytes, Entry] = {}
    for entry in entries:
        if entry.kind is kind:
            said = fingerprint(entry.item())
            latest.pop(said, None)
            latest[said] = entry
    return list(latest.values())


def merged_configuration(entries: Sequence[Entry]) -> list[Entry]:
    """One update with the effect of all the updates among `entries`, or none."""
    updates = [entry for entry in entries if entry.kind is Kind.CONFIGURATION]
    if len(updates) < 2:
        return updates
    merged: Item = {}
    for update in updates:
        for setting, value in update.item().items():
            earlier = merged.get(setting)
            if isinstance(earlier, dict) and isinstance(value, dict):
                value = _merge_tools(earlier, value) if setting == "tools" else earlier | value
            if value is not None and setting != "id":
                merged[setting] = value
    return [entry_of(merged, updates[-1].serial)]


def _merge_tools(earlier: Item, later: Item) -> Item:
    if "replace" in later:
        return later
    added = _by_name(earlier.get("replace") or earlier.get("add"))
    removed = _by_name(earlier.get("remove"))
    for name, tool in _by_name(later.get("remove")).items():
        added.pop(name, None)
        removed[name] = tool
    for name, tool in _by_name(later.get("add")).items():
        removed.pop(name, None)
        if name not in added or tool.keys() - _REFERENCE_FIELDS:  # a reference keeps the definition
            added[name] = tool
    if "replace" in earlier:
        return {"replace": list(added.values())}
    changes = {"add": added, "remove": removed}
    return {change: list(tools.values()) for change, tools in changes.items() if tools}


def _by_name(tools: Any) -> dict[str, Item]:
    return {
        str([tool[field] for field in _TOOL_NAMES if field in tool] or tool.get("type")): tool
        for tool in tools or ()
    }
