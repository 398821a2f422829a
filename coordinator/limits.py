"""Every bound of a host, each with what happens when it is reached."""

from typing import Any

import attrs

from coordinator.errors import InvalidInput

MIB = 2**20


def positive(_: object, field: "attrs.Attribute[Any]", value: float | None) -> None:
    if value is not None and not value > 0:
        raise InvalidInput(f"{field.name} must be greater than zero, not {value!r}")


def not_negative(_: object, field: "attrs.Attribute[Any]", value: float) -> None:
    if not value >= 0:
        raise InvalidInput(f"{field.name} must not be negative, not {value!r}")


@attrs.frozen(kw_only=True)
class Limits:
    mailbox: int = attrs.field(default=256, validator=positive)
    """Messages in one session's mailbox. Further senders wait in line."""
    live_sessions: int = attrs.field(default=10_000, validator=positive)
    """Running actors. The longest idle one stops; if none is idle, sessions take turns."""
    live_bytes: int = attrs.field(default=512 * MIB, validator=positive)
    """Bytes of windows in memory. Idle actors stop, the longest idle first."""
    idle_seconds: float = attrs.field(default=300, validator=positive)
    """An actor stops after this long without a message."""

    item_bytes: int = attrs.field(default=64 * MIB, validator=positive)
    """One item as JSON. A larger one is refused."""
    call_bytes: int = attrs.field(default=256 * MIB, validator=positive)
    """The items of one call. More is refused."""
    call_items: int = attrs.field(default=1_000_000, validator=positive)
    """How many those may be. More are refused."""
    item_depth: int = attrs.field(default=128, validator=positive)
    """Nesting in one item. A deeper one is refused."""
    metadata_bytes: int = attrs.field(default=16 * 1_024, validator=positive)
    """One session's metadata as JSON. More is refused."""
    pins: int = attrs.field(default=32, validator=positive)
    """Pins of one session. Another is refused."""
    pin_bytes: int = attrs.field(default=32 * 1_024, validator=positive)
    """The names and texts of one session's pins together, as UTF-8. More is refused."""
    append_keys: int = attrs.field(default=256, validator=positive)
    """Append keys remembered per session. The oldest is forgotten."""
    turn_keys: int = attrs.field(default=32, validator=positive)
    """Keys of turns remembered per session. The oldest is forgotten."""
    turn_wait_seconds: float = attrs.field(default=600, validator=not_negative)
    """How long a turn waits for the session's other turns. Then it raises `SessionBusy`."""

    compactions: int = attrs.field(default=32, validator=positive)
    """Compactions that run at once. The others queue, the most urgent first."""
    queued_compactions: int = attrs.field(default=10_000, validator=positive)
    """Sessions with a background compaction to come. Others ask again at their next turn."""
    compaction_seconds: float = attrs.field(default=600, validator=positive)
    """One compactor call or user hook. Past it the attempt fails."""
    backoff_seconds: float = attrs.field(default=2, validator=positive)
    """The pause after a failed attempt. It doubles with each failure, up to 256 times this."""
    retries: int = attrs.field(default=3, validator=not_negative)
    """Failed attempts that retry by themselves. After that, a run result starts the next."""
    lease_seconds: float = attrs.field(default=30, validator=positive)
    """A worker that is silent for this long can lose its compaction or its turn to another."""
    wait_seconds: float = attrs.field(default=30, validator=not_negative)
    """How long a request that is too large waits for compaction. Then it goes ahead."""
    relearn_seconds: float = attrs.field(default=3_600, validator=positive)
    """How long a limit that was learned from a refusal holds. Then requests may grow past it."""
    search_bytes: int = attrs.field(default=256 * MIB, validator=positive)
    """Search indexes in memory. The one that was used longest ago is dropped."""

    store_seconds: float = attrs.field(default=10, validator=positive)
    """How long a store request is retried. Then its callers get `StoreUnavailable`."""
    shutdown_seconds: float = attrs.field(default=10, validator=not_negative)
    """How long closing waits for compactions. Then they are cancelled."""
    events: int = attrs.field(default=10_000, validator=positive)
    """Events waiting for the listener. Further ones are dropped and counted."""
