"""What one seed chooses: the settings, and which calls and faults take part.

Each run leaves out about a third of the kinds of call and fault, since some bugs hide behind
others. With clears in every run, few sessions would grow old.
"""

from collections.abc import Mapping
from random import Random
from typing import Literal, Self, TypeVar, get_args

import attrs

from coordinator.testing.simulation.names import PARTS, Api

T = TypeVar("T")

MILLISECOND = 1 / 1024
"""All delays are multiples of this, so that timers often tie and the scheduler picks the order."""

ACTIONS = {
    "turn": 7,
    "run": 6,
    "respond": 2,
    "stream": 3,
    "submit twice": 2,
    "new chat": 1.5,
    "add": 3,
    "get": 3,
    "transcript": 1,
    "status": 1,
    "pop": 2,
    "erase": 1.5,
    "truncate": 1,
    "fork": 1,
    "clear": 0.7,
    "undo": 1.5,
    "drop": 0.7,
    "compact": 2,
    "compact-all": 0.5,
    "rebuild": 1,
    "nudge": 0.5,
    "pin": 2,
}
"""With their weights."""

CHANCES = {
    "call cancelled": 0.08,
    "store unavailable": 0.02,
    "store refuses": 0.01,
    "commit's answer lost": 0.04,
    "commit lands late": 0.03,
    "commit lands, then driver error": 0.02,
    "compactor late": 0.15,
    "compactor hangs": 0.03,
    "compactor fails": 0.08,
    "compactor malformed": 0.08,
    "response id expired": 0.35,
    "model slower than the lease": 0.02,
    "pause while the model answers": 0.04,
    "passing refusal": 0.1,
    "refusal on grounds of policy": 0.04,
}
"""Faults that strike a single request, with their odds."""

FORKS = ("f", "g")
"""The sessions that forks may fill, each once."""

NEW_CHATS = ("k", "m")
"""The sessions that get one turn, which is thus a first turn."""

UPSETS = ("host crash", "host restart", "host pause", "store outage", "clock skew")
"""Faults that strike a host."""

_NOT_WHEN_FOLLOWED = (
    *("turn", "run", "respond", "stream", "submit twice", "new chat"),
    *("add", "erase", "truncate", "fork"),
)
"""A followed session takes no appends, and its items get new ids with each edit before them."""


@attrs.frozen(kw_only=True)
class Scenario:
    apis: tuple[Api, ...]
    """Each turn speaks one of these."""
    refuses: str | None
    """The service refuses this part of an item, unless it is in the live turn."""
    user_part: str | None
    """Some user messages have this besides their text."""
    hosts: int
    sessions: tuple[str, ...]
    clients: int
    actions_each: int
    actions: Mapping[str, float]
    chances: Mapping[str, float]
    upsets: tuple[str, ...]
    keys: bool
    queued: float
    """The odds that a turn waits in line, and does not overlap."""
    filters: bool
    twins: bool
    """Many user messages have the same text."""

    context_tokens: int | None
    """The model refuses a longer request."""
    context_known: Literal["from the policy", "from a refusal", "by trial"]
    token_rate: float
    """The model's count, for each token of ours."""
    compactor_down: bool

    mode: Literal["auto", "input"]
    input_filter: bool
    trigger_items: int | None
    trigger_tokens: int | None
    wait_tokens: int | None
    keep_turns: int
    clears: bool
    """Requests hold stubs in place of old outputs that are long."""
    long_items: bool
    """Some items are long, so that a fold frees enough room for words to be kept beside it."""
    compactor_items: int | None
    """More than this overflows the compactor."""
    retains: bool
    """Summaries come with the last user message."""

    page_rows: int | None
    """The store ends a read early, after this many."""
    part_rows: int
    """A larger write goes in parts."""
    mailbox: int
    live_sessions: int
    idle_seconds: float
    compactions: int
    lease_seconds: float = 0.25
    compaction_seconds: float = 0.75
    backoff_seconds: float = 0.02
    wait_seconds: float = 0.125
    store_seconds: float = 0.125

    @property
    def follows(self) -> bool:
        return "follow" in self.actions

    @classmethod
    def draw(cls, random: Random) -> Self:
        actions = {"turn": ACTIONS["turn"], **_some(random, ACTIONS)}
        chances = _some(random, CHANCES)
        deletes = random.random() < 0.2
        if deletes:
            actions |= random.choice(({"expire": 1}, {"delete": 1.5}, {"delete": 4}))
            actions.pop("submit twice", None)
            chances["commit's answer lost"] = 0.15
        apis: tuple[Api, ...] = (random.choice(("responses", *get_args(Api))),)
        follows = random.random() < 0.12
        if not follows and random.random() < 0.15:
            apis = get_args(Api)
        refuses = random.choice([*PARTS]) if not follows and random.random() < 0.2 else None
        user_part = random.choice((None, None, None, None, "picture", "extra field"))
        if refuses in ("picture", "extra field"):
            user_part = refuses
        if refuses or apis != ("responses",):
            actions.pop("run", None)
            actions["respond"] = ACTIONS["turn"] * (3 if refuses else 0.6)
            actions["stream"] = ACTIONS["turn"] * 0.6
        if follows:
            actions = {k: weight for k, weight in actions.items() if k not in _NOT_WHEN_FOLLOWED}
            actions["follow"] = 12
        # The library can only guess at a picture's size, so the checker cannot tell what fits.
        by_tokens = user_part != "picture" and random.random() < 0.45
        small = user_part != "picture" and random.random() < 0.3
        return cls(
            apis=apis,
            refuses=refuses,
            user_part=user_part,
            hosts=random.choice((1, 2, 2, 3)),
            sessions=random.choice((("x",), ("x",), ("x", "y"))),
            clients=random.randint(2, 4),
            actions_each=random.randint(2, 7),
            actions=actions,
            chances=chances,
            upsets=tuple(random.choices(UPSETS, k=random.randint(0, 3))),
            keys=not deletes,  # the record of which keys were used goes with the session
            queued=random.choice((0.1, 0.3, 0.9)),
            filters=random.random() < 0.6,
            twins="run" in actions and random.random() < 0.4,
            context_tokens=random.choice((200, 450, 700)) if small else None,
            context_known=random.choice(("from the policy", "from a refusal", "by trial")),
            token_rate=random.choice((0.8, 1, 1.3)),
            compactor_down=small and random.random() < 0.4,
            mode="input" if random.random() < 0.15 else "auto",
            input_filter=random.random() < 0.15,
            trigger_items=None if by_tokens else random.randint(2, 5),
            trigger_tokens=60 if by_tokens else None,
            wait_tokens=100 if by_tokens else None,
            keep_turns=random.choice((0, 1, 1)),
            compactor_items=random.choice((None, None, 5, 8)),
            retains=random.random() < 0.5,
            page_rows=random.choice((None, None, None, 4)),
            part_rows=random.choice((2_000, 2_000, 2_000, 2_000, 1, 2)),
            mailbox=random.choice((1, 256)),
            live_sessions=random.choice((1, 100)),
            idle_seconds=random.choice((0.125, 300, 300, 300)),
            compactions=random.choice((1, 32)),
            clears=(by_tokens or small) and random.random() < 0.3,
            long_items=not by_tokens and random.random() < 0.3,
        )


def _some(random: Random, table: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in table.items() if random.random() < 2 / 3}
