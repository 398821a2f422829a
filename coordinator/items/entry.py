"""An item in its envelope. Decisions read the envelope, and never open the body."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Final

import msgspec

NO_ID: Final = 0
"""Of an entry that is not one of the session's: a new summary, a notice, a filter's addition."""
UNSAVED: Final = 2**62
"""Entries that are about to be stored are numbered from here."""

# The APIs that an item could belong to, as bits. A plain message suits all three.
RESPONSES: Final = 1
CHAT: Final = 2
ANTHROPIC: Final = 4
ANY_API: Final = RESPONSES | CHAT | ANTHROPIC

# Traits.
MAY_STAY_OPEN: Final = 1
"""A call that is valid to send without its output."""
HOSTED: Final = 2
"""The service made it, or ran it, in the middle of a response."""
THINKS: Final = 4
"""A message with reasoning inside it."""
SHORTENED: Final = 8
"""Our preview of an item, or our notice of what a request leaves out."""
DECLARES: Final = 64
"""A system message that changes tools or settings, which no summary could stand for."""
PLAIN_TEXT: Final = 32
"""It is at the lowest level, and may be joined to its neighbours."""
PIN: Final = 1024
"""Our message that quotes a session's pins, or the reply to that. Only requests hold these."""
LEFT_OUT: Final = 16
"""It is not to be sent. It is in a window only so that rules can see what its neighbours lost."""


class Kind(IntEnum):
    USER = 0
    """Starts a turn. A user message that holds tool results is an output."""
    ASSISTANT = 1
    REASONING = 2
    CALL = 3
    OUTPUT = 4
    INSTRUCTION = 5
    TOOLS = 6
    CONFIGURATION = 7
    COMPACTION = 8
    OTHER = 9


PINNED: Final = frozenset({Kind.INSTRUCTION, Kind.TOOLS, Kind.CONFIGURATION})
"""Kinds that a compactor would lose or reject."""
MODEL_MADE: Final = frozenset({Kind.ASSISTANT, Kind.REASONING, Kind.CALL, Kind.OTHER})
CANDIDATES: Final = frozenset(Kind) - {Kind.USER, Kind.COMPACTION}
"""Kinds that count towards `Policy.trigger_items`."""


class Entry(msgspec.Struct, array_like=True, gc=False):
    """Never changed once it is made, apart from its memos."""

    id: int
    """Names the item within its session for good. Negative if a compactor made it."""
    body: bytes
    kind: Kind
    tokens: int
    apis: int = ANY_API
    opens: tuple[str, ...] = ()
    """The links of its calls. A call and its output share one: `<type of call>:<call id>`."""
    closes: tuple[str, ...] = ()
    name: str | None = None
    """The id that the service gave it."""
    caller: str | None = None
    """The link of the call that made this one."""
    traits: int = 0
    prefix: int = 0
    """A checksum of the request that it answered, if its reasoning is bound to that."""
    time: float | None = None
    key: int = 0
    """The row that holds this body: the id for an original, and zero if no row does."""

    # Memos, which are not stored.
    fingerprint: bytes | None = None
    digest: str | None = None
    """The Agents SDK's."""
    clean_for: int = 0
    """The APIs that are known to take all of its fields."""
    lacks: int = 0
    """The rare fields that its body has been searched for in vain, as bits."""


class Style(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """How a session's runs replay reasoning."""

    omit_reasoning_ids: bool = False
    unstored: bool = False
    """Some responses were not stored, so the service cannot look their reasoning up by id."""


def tokens_of(entries: Iterable[Entry]) -> int:
    return sum([entry.tokens for entry in entries])


def size_of(entries: Iterable[Entry]) -> int:
    return sum([len(entry.body) for entry in entries])


def narrowed(held: int, declared: int, entries: Sequence[Entry] = ()) -> int:
    """The APIs that suit both a session and what is new. If none does, those of the newest."""
    for apis in (*[entry.apis for entry in entries], declared):
        if apis != ANY_API:
            held = held & apis or apis
    return held
