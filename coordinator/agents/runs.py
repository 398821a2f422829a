"""Turn the Runner's reads and writes into run results. Pure, apart from the SDK's digests."""

from collections.abc import Sequence
from typing import Any

import attrs
from msgspec.structs import replace

from coordinator.agents.exchange import ModelExchange, digest
from coordinator.core import spans
from coordinator.core.coverage import CANNOT_TELL, Exchange, Reading, judge, split_compaction
from coordinator.core.messages import Record, Recorded
from coordinator.core.records import Pause, ResponseRef
from coordinator.items.entry import UNSAVED, Entry, Kind
from coordinator.items.pairing import open_calls
from coordinator.items.replay import Style, survivors


@attrs.frozen
class Trail:
    """What we know of one run. It lives on the run's context, so a session object holds nothing,
    and it is immutable, since resuming a run copies the context."""

    reading: Reading | None = None
    limited: Reading | None = None
    """A limited read. It began a run, or checked the tail before a resumed write: the next
    write tells which."""
    opening: bool = False
    response: ResponseRef | None = None
    leftover: ModelExchange | None = None
    """What the context showed at the read. If it was used before, that is another run's."""

    def before_write(self, entries: Sequence[Entry]) -> "Trail":
        if self.limited is not None and entries[0].kind in (Kind.USER, Kind.INSTRUCTION):
            return Trail(self.limited, opening=True, leftover=self.leftover)
        return self

    def own(self, latest: ModelExchange | None) -> ModelExchange | None:
        if self.opening and latest and self.leftover and latest.digests is self.leftover.digests:
            return ModelExchange()
        return latest


def record_of(
    reading: Reading,
    entries: list[Entry],
    items: Sequence[Any],
    latest: ModelExchange | None,
    tokens: int,
    opening: bool,
) -> Record:
    """The message for a write of `items`, which `entries` encode."""
    shown = set(latest.digests) if latest else set()
    for entry, item in zip(entries, items, strict=True):
        entry.digest = digest(item) if shown else None
    from_model = any(entry.digest in shown for entry in entries) or (
        not opening and any(entry.kind in (Kind.ASSISTANT, Kind.CALL) for entry in entries)
    )
    if not from_model:
        return Record(reading.run, entries, opening=opening, pause=_pause(reading, entries))

    entries, compaction = split_compaction((), entries)
    entries = [replace(entry, serial=UNSAVED + index) for index, entry in enumerate(entries)]
    # Tool outputs are written with the response that asked for them, before the model sees them.
    judged = max((i + 1 for i, entry in enumerate(entries) if entry.digest in shown), default=0)
    exchange = CANNOT_TELL
    if latest is not None and (judged or compaction) and shown:
        exchange = _judge(reading, [*reading.entries, *entries[:judged]], latest.digests, shown)
    pause = _pause(reading, entries)
    settled = pause is None and not any(
        entry.kind is Kind.OUTPUT for entry in entries[judged:][-1:]
    )
    return Record(
        reading.run,
        entries,
        exchange,
        judged,
        settled=settled,
        tokens=tokens if settled else 0,  # a tool may have run a nested agent since
        style=Style(omit_reasoning_ids=latest.omits_reasoning_ids) if latest and shown else None,
        compaction=compaction,
        pause=pause,
    )


def after_write(reading: Reading, recorded: Recorded) -> Trail:
    entries = [*reading.entries, *recorded.entries]
    return Trail(replace(reading, run=recorded.run, entries=entries), response=recorded.response)


def _judge(
    reading: Reading, had: list[Entry], digests: tuple[str, ...], shown: set[str]
) -> Exchange:
    expected = tuple([e.digest if e.digest in shown else _digest_as_sent(e, shown) for e in had])
    return judge(reading, had, expected, digests, lambda: _cleaned_up(had))


def _digest_as_sent(entry: Entry, shown: set[str]) -> str | None:
    """The Runner may omit the id of reasoning, or of a message that a limit parts from it."""
    item = entry.item()
    entry.digest = digest(item)
    if entry.digest not in shown and item.pop("id", None) is not None:
        entry.digest = digest(item)
    return entry.digest


def _cleaned_up(had: list[Entry]) -> set[int]:
    """What the Runner drops or moves by itself: orphans, and all but the last of each id."""
    dropped = set(range(len(had))) - survivors(had, keep_open=_is_async)
    earlier: dict[tuple[Kind, str], int] = {}
    for index, entry in enumerate(had):
        name = entry.link or entry.id
        if name and name != "__fake_id__" and entry.kind not in (Kind.USER, Kind.ASSISTANT):
            if (entry.kind, name) in earlier:
                dropped.add(earlier[entry.kind, name])
            earlier[entry.kind, name] = index
    return dropped


def _pause(reading: Reading, entries: list[Entry]) -> Pause | None:
    """If the run now waits on calls, what another process would need in order to resume it."""
    if not reading.certain or not any(entry.link for entry in entries):
        return None
    own = [entry for entry in reading.entries if spans.holds(reading.run.own, entry.serial)]
    own += entries
    links = tuple(own[call].link or "" for call in open_calls(own))
    if not links:
        return None
    return Pause(links, reading.run, spans.of(entry.serial for entry in reading.entries))


def _is_async(call: Entry) -> bool:
    return call.item().get("async") is True
