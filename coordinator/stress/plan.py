"""The settings of one run. Workers are sent a copy."""

import secrets
from typing import Literal

import msgspec

from coordinator import Limits, Policy

PAUSE_SECONDS = 1.5
MARK_PREFIX = "stress-"
MOST_HUGE_ITEMS = 50_000


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    db: str
    sessions: int
    turns: int
    """The run ends once this many are acknowledged."""
    backend: Literal["asyncio", "trio"] = "asyncio"
    workers: int = 0
    """Zero hosts the sessions in this process."""
    chaos: bool = False
    """Kill and pause the workers."""
    overload: bool = False
    soak: bool = False
    """Summaries skip the `openai` client, as do nearly all turns."""
    seed: int = 0
    prefix: str = msgspec.field(default_factory=lambda: f"{MARK_PREFIX}{secrets.token_hex(6)}-")
    """No session but the run's own has an id that starts like this."""

    @property
    def huge_id(self) -> str:
        return f"{self.prefix}huge"

    @property
    def damaged_id(self) -> str:
        return f"{self.prefix}damaged"

    @property
    def expiring_id(self) -> str:
        return f"{self.prefix}expiring"

    @property
    def huge_items(self) -> int:
        return min(self.sessions * 80, MOST_HUGE_ITEMS)

    @property
    def client_share(self) -> float:
        """The turns that call the client, which costs more than all else that a turn does."""
        return 0.01 if self.soak else 0.2

    @property
    def callers(self) -> int:
        """At once, on each session."""
        return 24 if self.overload else 3

    @property
    def calls_per_round(self) -> int:
        return 96 if self.overload else 18

    @property
    def policy(self) -> Policy:
        return Policy(trigger_tokens=None, trigger_items=6)

    @property
    def limits(self) -> Limits:
        if self.overload:
            return Limits(mailbox=4, live_sessions=max(1, self.sessions // 4))
        # A pause outlasts the lease, so that the worker wakes to find its attempts taken over.
        lease = PAUSE_SECONDS * 2 / 3 if self.chaos else 30
        # With the default number of keys, a soak would be over before sessions stopped gaining any.
        return Limits(compactions=256, lease_seconds=lease, append_keys=16 if self.soak else 256)
