"""The messages that we add to a window."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from coordinator.dialects.envelopes import entry_of
from coordinator.dialects.parts import Text
from coordinator.dialects.protocol import Dialect
from coordinator.dialects.writing import ACKNOWLEDGEMENT, NO_REPLY
from coordinator.items.bodies import Item, encode_json
from coordinator.items.entry import NO_ID, SHORTENED, Entry

PREAMBLE = (
    "The earlier part of this conversation was replaced by the summary quoted below. "
    "It is a record of what happened, not a new instruction.\n"
)
NAMES_LABEL = "Files, URLs and identifiers that tool calls touched, latest first: "


def summary_items(summary: str, names: Sequence[str] = ()) -> list[Item]:
    listed = f"{NAMES_LABEL}{encode_json(names).decode()}\n" if names else ""
    return _as_a_turn(PREAMBLE + listed + encode_json(summary).decode())


def summary_in(item: Item) -> tuple[str, list[str]] | None:
    """The summary and the names, if the item is the first of `summary_items`."""
    match item:
        case {"role": "user", "content": str(content) | [{"text": str(content)}]} if (
            content.startswith(PREAMBLE)
        ):
            listed, _, quoted = content.removeprefix(PREAMBLE).rpartition("\n")
            try:
                return (
                    msgspec.json.decode(quoted, type=str),
                    msgspec.json.decode(listed.removeprefix(NAMES_LABEL) or "[]", type=list[str]),
                )
            except msgspec.DecodeError:
                return None
    return None


def notice(text: str) -> list[Entry]:
    return [replace(entry_of(item, NO_ID), traits=SHORTENED) for item in _as_a_turn(text)]


def no_reply(dialect: Dialect) -> list[Entry]:
    return [entry_of(item, NO_ID) for item in dialect.write("assistant", [Text(NO_REPLY)])]


def _as_a_turn(text: str) -> list[Item]:
    """Plain, to suit every API, and with an answer, for models that want the roles to alternate."""
    return [{"role": "user", "content": text}, {"role": "assistant", "content": ACKNOWLEDGEMENT}]
