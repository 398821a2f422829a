"""The items that outlive every compaction: instructions, tool declarations and configuration."""

from collections.abc import Container, Sequence

from coordinator.dialects.envelopes import entry_of, fingerprint
from coordinator.dialects.reading import object_at
from coordinator.items.bodies import Item, item_of
from coordinator.items.entry import Entry, Kind

ToolName = tuple[str, ...]
"""From the widest to the narrowest, so that a namespace or server is a prefix of its members."""


def distinct(entries: Sequence[Entry], kind: Kind) -> list[Entry]:
    """The entries of a kind, each repeated one at its last place, where it still has its effect."""
    latest: dict[bytes, Entry] = {}
    for entry in entries:
        if entry.kind is kind:
            said = fingerprint(entry)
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
        for setting, value in item_of(update).items():
            if setting == "tools" and isinstance(value, dict):
                merged[setting] = _merge_tools(object_at(merged, setting), value)
            elif value and setting != "id":
                merged[setting] = value  # whole, since `effort` and `persistent` exclude each other
    return [entry_of(merged, updates[-1].id)]


def _merge_tools(earlier: Item, later: Item) -> Item:
    known = _by_name(earlier.get("replace") or earlier.get("add"))
    going = _by_name(later.get("remove"))
    coming = _by_name(later.get("replace") or later.get("add"))
    added = {} if "replace" in later else _without(known, going)
    for name, entry in coming.items():
        added[name] = entry if "definition" in entry else known.get(name, entry)
    removed = _without(_by_name(earlier.get("remove")) | going, coming)
    if "replace" in earlier or "replace" in later:
        return {"replace": list(added.values())}
    changes = {"add": added, "remove": removed}
    return {change: list(tools.values()) for change, tools in changes.items() if tools}


def _without(tools: dict[ToolName, Item], names: Container[ToolName]) -> dict[ToolName, Item]:
    return {
        name: tool
        for name, tool in tools.items()
        if not any(name[: end + 1] in names for end in range(len(name)))
    }


def _by_name(entries: object) -> dict[ToolName, Item]:
    return {
        _name(object_at(entry, "definition") or object_at(entry, "reference") or entry): entry
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict)
    }


def _name(tool: Item) -> ToolName:
    named = (tool.get(field) for field in ("server_label", "namespace", "name"))
    return tuple(str(part) for part in named if part) or (str(tool.get("type")),)
