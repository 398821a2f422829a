"""The rules that only Anthropic has."""

from collections.abc import Sequence
from typing import Any

from coordinator.dialects.parts import Content
from coordinator.dialects.protocol import Conditions
from coordinator.items.bodies import Item
from coordinator.items.entry import Entry, Kind

ON_DEMAND_BETA = "compact-2026-09-04"
"""Needed to ask for a signed block, and on every request that replays one."""
THRESHOLD_BETA = "compact-2026-01-12"
"""Needed for a `compact_20260112` edit in `context_management`, whose blocks are not signed."""

_BETA_OPTIONS = {"betas", "context_management", "mcp_servers"}


def only_role_and_content(content: Content) -> None:
    """A whole reply may have been stored, with its id, model and usage."""
    if content.label in ("user", "assistant"):
        for field in content.item.keys() - {"role", "content"}:
            del content.item[field]


def system_messages_are_placed(window: list[Entry], conditions: Conditions) -> list[Entry]:
    """A system message cannot come first."""
    first = next((i for i, entry in enumerate(window) if entry.kind is not Kind.INSTRUCTION), 0)
    return [window[first], *window[:first], *window[first + 1 :]] if first else window


def resource(client: Any, options: Item, window: Sequence[Entry]) -> tuple[Any, Item]:
    """The service takes a compaction block back only under the beta that made it."""
    needed = [
        ON_DEMAND_BETA if b'"signature":"' in entry.body else THRESHOLD_BETA
        for entry in window
        if entry.kind is Kind.COMPACTION
    ]
    if needed:
        options = options | {"betas": list(dict.fromkeys([*options.get("betas", ()), *needed]))}
    return (client.beta if options.keys() & _BETA_OPTIONS else client).messages, options
