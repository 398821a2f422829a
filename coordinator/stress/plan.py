"""The settings of one run. Workers are sent a copy."""

from typing import Literal

import msgspec

from coordinator import Limits, Policy

PAUSE_SECONDS = 1.5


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
