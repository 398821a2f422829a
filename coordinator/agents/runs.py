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
from coordinator.items.replay import PLACEHOLDER_ID, Style, survivors

_INPUT = (Kind.USER, Kind.INSTRUCTION)


@attrs.frozen
class LimitedRead:
    """It began a run, or checked the tail before a resumed write. The next write tells which."""

    reading: Reading
    limit: int
    first_use: bool
    """The context had made no request yet, as a resumed one would have."""

    def began_a_run(self, written: Sequence[Entry]) -> bool:
        # A model may report no requests, so the shape of a check counts too.
        has_output = any(entry.kind is Kind.OUTPUT for entry in written)
        like_a_check = has_output and self.limit == len(written) + 1
        return written[0].kind in _INPUT or (self.first_use and not like_a_check)


@attrs.frozen
class Trail:
    """What we know of one run. It lives on the run's context, so a session object holds nothing,
    and it is immutable, since resuming a run copies the context."""

    reading: Reading | None = None
    limited: LimitedRead | None = None
    opening: bool = False
    response: ResponseRef | None = None
    leftover: ModelExchange | None = None
    """What the context showed at the read. If it was used before, that is another run's."""

    def before_write(self, entries: Sequence[Entry]) -> "Trail":
        if self.limited is not None and self.limited.began_a_run(entries):
            return Trail(self.limited.reading, opening=True, leftover=self.leftover)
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
        entry.digest = _digest_as_shown(item, shown) if shown else None
    from_model = any(entry.digest in shown and entry.kind not in _INPUT for entry in entries) or (
        not opening and any(entry.kind in (Kind.ASSISTANT, Kind.CALL) for entry in entries)
    )
    if not from_model:
        return Record(
            reading.run,
            entries,
            opening=opening,
            pause=_pause(reading, _open_links(reading, entries)),
        )

    entries, compaction = split_compaction((), entries)
    entries = [replace(entry, serial=UNSAVED + index) for index, entry in enumerate(entries)]
    # Tool outputs are written with the response that asked for them, before the model sees them.
    judged = max((i + 1 for i, entry in enumerate(entries) if entry.digest in shown), default=0)
    exchange = CANNOT_TELL
    if latest is not None and (judged or compaction) and shown:
        exchange = _judge(reading, [*reading.entries, *entries[:judged]], latest.digests, shown)
    links = _open_links(reading, entries)
    settled = not links and (judged == len(entries) or entries[-1].kind is not Kind.OUTPUT)
    return Record(
        reading.run,
        entries,
        exchange,
        judged,
        settled=settled,
        tokens=tokens if settled else 0,  # a tool may have run a nested agent since
        style=Style(omit_reasoning_ids=latest.omits_reasoning_ids) if latest and shown else None,
        compaction=compaction,
        pause=None if settled else _pause(reading, links),
    )


def after_write(reading: Reading, recorded: Recorded) -> Trail:
    entries = [*reading.entries, *recorded.entries]
    return Trail(replace(reading, run=recorded.run, entries=entries), response=recorded.response)


def _judge(
    reading: Reading, had: list[Entry], digests: tuple[str, ...], shown: set[str]
) -> Exchange:
    for entry in had:
        if entry.digest not in shown:
            entry.digest = _digest_as_shown(entry.item(), shown)
    expected = tuple([entry.digest for entry in had])
    return judge(reading, had, expected, digests, lambda: _cleaned_up(had))


def _digest_as_shown(item: Any, shown: set[str]) -> str | None:
    """The Runner may omit an item's id when it replays it, or its status when it stores it."""
    found = digest(item)
    if found in shown or not isinstance(item, dict):
        return found
    forms = [{key: value for key, value in item.items() if key != "id"}] if "id" in item else []
    if item.get("type") == "shell_call_output":
        forms += [{**item, "status": status} for status in ("completed", "incomplete")]
    return next((other for other in map(digest, forms) if other in shown), found)


def _cleaned_up(had: list[Entry]) -> set[int]:
    """What the Runner drops or moves by itself: orphans, and all but the last of each id."""
    dropped = set(range(len(had))) - survivors(had, keep_open=_is_async)
    earlier: dict[tuple[Kind, str], int] = {}
    for index, entry in enumerate(had):
        name = entry.link or entry.id or PLACEHOLDER_ID
        unnamed = name == PLACEHOLDER_ID or name.endswith(":")
        if not unnamed and entry.kind not in (Kind.USER, Kind.ASSISTANT):
            if (entry.kind, name) in earlier:
                dropped.add(earlier[entry.kind, name])
            earlier[entry.kind, name] = index
    return dropped


def _open_links(reading: Reading, entries: list[Entry]) -> tuple[str, ...]:
    """The run's calls that have no output after this write."""
    if not any(entry.link for entry in entries):
        return ()
    own = [entry for entry in reading.entries if spans.holds(reading.run.own, entry.serial)]
    own += entries
    return tuple(own[call].link or "" for call in open_calls(own))


def _pause(reading: Reading, links: tuple[str, ...]) -> Pause | None:
    """What another process would need in order to resume the run from here."""
    if not reading.certain:
        return None
    if reading.run.whole:
        return Pause(links, reading.run, (spans.LOWEST, reading.run.read))
    return Pause(links, reading.run, spans.of(entry.serial for entry in reading.entries))


def _is_async(call: Entry) -> bool:
    return call.item().get("async") is True
