"""What a native turn has of its session, and what it may send."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.coverage import Exchange, Reading, judge
from coordinator.items.encoding import encode_items
from coordinator.items.entry import Entry, Kind
from coordinator.items.pairing import open_calls
from coordinator.items.replay import Style, fingerprint, needs_no_output, replay, scrub
from coordinator.limits import Limits


class View:
    """What a turn has: the window that it read, and its own items."""

    def __init__(self, reading: Reading, unsaved: Sequence[Entry]) -> None:
        self.reading = reading
        self._unsaved = unsaved
        self._sendable: list[Entry] | None = None

    def sendable(self) -> list[Entry]:
        if self._sendable is None:
            entries = [*self.reading.entries, *self._unsaved]
            self._sendable = replay(entries, self.reading.style, keep_open=self._stays_open)
        return self._sendable

    def _stays_open(self, call: Entry) -> bool:
        return spans.holds(self.reading.run.own, call.serial) or needs_no_output(call)

    def waiting_on(self) -> spans.Spans:
        """The calls that the turn has yet to answer. Only these may stay open in a newer view,
        where a pop may have taken the output of one that it did answer."""
        entries = self.reading.entries
        calls = (entries[call].serial for call in open_calls(entries))
        return spans.of(serial for serial in calls if spans.holds(self.reading.run.own, serial))

    def extend(self, recorded: m.Recorded, style: Style | None) -> None:
        reading = self.reading
        reading.run = replace(recorded.run, own=spans.union(reading.run.own, recorded.run.own))
        reading.entries += recorded.entries
        if style is not None and style.unstored:
            reading.style = replace(reading.style, unstored=True)
        self._unsaved, self._sendable = (), None

    def judge(self, sent: Iterable[object], limits: Limits) -> tuple[Exchange, list[Entry]]:
        """The verdict on `sent`, and the outputs in it that answer our unanswered calls."""
        had = self.sendable()
        if _is_unchanged(sent, had):
            return judge(self.reading, had, (), ()), []
        entries = encode_items(sent, limits)
        expected = [fingerprint(entry.item()) for entry in had]
        seen = [fingerprint(scrub(entry).item()) for entry in entries]
        unanswered = {had[call].link for call in open_calls(had)}
        answers = {e.link: e for e in entries if e.kind is Kind.OUTPUT and e.link in unanswered}
        return judge(self.reading, had, expected, seen), list(answers.values())


def _is_unchanged(sent: object, had: Sequence[Entry]) -> bool:
    """One item at a time: a whole second window would set off the garbage collector."""
    return (
        isinstance(sent, list)
        and len(sent) == len(had)
        and all(item == entry.item() for item, entry in zip(sent, had, strict=True))
    )
