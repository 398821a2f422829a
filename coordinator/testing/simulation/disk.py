"""The one store that all hosts share, in memory. It notes each commit in the history."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from coordinator.core import records, spans
from coordinator.items.bodies import item_of
from coordinator.items.entry import Entry
from coordinator.runtime.rows import decode_head, decode_row
from coordinator.stores.protocol import Listing, Page, Read, Refusal, SessionRow, Write
from coordinator.testing.simulation.history import Checkpoint, Commit, History, Stored
from coordinator.testing.simulation.names import (
    Name,
    Names,
    group,
    is_summary,
    listed,
    name_of,
    text_of,
)

_RESPONSE_ID = re.compile(rb"resp_\d+_")


@attrs.define
class Tables:
    """The store protocol, on dicts."""

    heads: dict[str, Write] = attrs.Factory(dict)
    """The latest write of each session that exists."""
    logs: dict[int, dict[int, bytes]] = attrs.Factory(lambda: defaultdict(dict))
    doomed: list[tuple[int, float, float]] = attrs.Factory(list)
    """A log, and a range of its keys."""
    ended: set[int] = attrs.Factory(set)

    def version(self, session: str) -> int:
        return self.heads[session].version if session in self.heads else 0

    def apply(self, write: Write) -> None:
        old = self.heads.pop(write.session_id, None)
        if old is not None and (write.head is None or write.log != old.log):
            self.doomed.append((old.log, -math.inf, math.inf))
            self.ended.add(old.log)
        if write.head is not None:
            self.heads[write.session_id] = write
            self.logs[write.log].update(write.rows)
            self.doomed += [(write.log, start, stop) for start, stop in write.doomed]

    def page(self, read: Read) -> Page:
        if (last := self.heads.get(read.session_id)) is None:
            return Page()
        log = self.logs[last.log]
        keys = [key for start, stop in read.ranges for key in sorted(log) if start <= key < stop]
        return Page(last.version, last.touched, last.log, last.head, [(k, log[k]) for k in keys])

    def lasting(self, log: int) -> dict[int, bytes]:
        """The rows that no sweep will delete."""
        rows = self.logs[log]
        for doomed_log, start, stop in self.doomed:
            if doomed_log == log:
                rows = {key: row for key, row in rows.items() if not start <= key < stop}
        return rows

    def sweep(self) -> bool:
        if self.doomed:
            log = self.doomed[0][0]
            self.logs[log] = self.lasting(log)
            self.doomed = [doom for doom in self.doomed if doom[0] != log]
        return bool(self.doomed)


class Disk:
    def __init__(self, history: History) -> None:
        self.tables = Tables()
        self.stored: dict[str, Stored] = defaultdict(Stored)
        self._history = history
        self._decoded: dict[bytes, Name | records.Checkpoint | records.Pin] = {}
        self._covered: dict[Checkpoint, Names] = {}
        self._used: set[tuple[int, int]] = set()
        self._refused_logs: set[int] = set()
        self._attempts: dict[str, int | None] = {}

    def commit(self, writes: Sequence[Write], host: str, sent: int) -> dict[str, Refusal]:
        stale = self.stale({write.session_id: write.expected for write in writes})
        refused = dict.fromkeys(sorted(stale), Refusal.CONFLICT)
        for write in writes:
            if not write.expected and write.log in self.tables.ended:
                refused[write.session_id] = Refusal.REPEATED
            elif not write.expected and write.log in self._refused_logs:
                refused[write.session_id] = Refusal.CONFLICT
            if write.session_id in refused:
                if not write.expected and write.head is not None:
                    self._refused_logs.add(write.log)
                self._history.counts["conflict"] += 1
                continue
            keys = {(write.log, key) for key, _ in write.rows}
            if keys & self._used:
                self._history.alarm("1 durable", "a row's key was used twice", write.session_id)
            self._used |= keys
            self.tables.apply(write)
            self._note(write, host, sent)
        return refused

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        return {session for session, v in versions.items() if self.tables.version(session) != v}

    def sessions(self, listing: Listing) -> list[SessionRow]:
        return [
            SessionRow(session, last.version, last.touched, 0.0, last.head or b"", b"")
            for session, last in sorted(self.tables.heads.items())
            if session > listing.after and session.startswith(listing.prefix)
        ][: listing.limit]

    def _note(self, write: Write, host: str, sent: int) -> None:
        session, history = write.session_id, self._history
        head = decode_head(session, write.head).head if write.head else records.NO_HEAD
        before, after, others = self.stored[session], Stored(), Names()
        if write.head is not None:
            after, others = self._survey(session, head, self.tables.lasting(write.log))
        self.stored[session] = after
        first = () if before.transcript else after.transcript[:1]
        commit = Commit(
            *(host, session, sent, history.now + 1, before, after),
            response_ids=tuple(found.decode() for found in _RESPONSE_ID.findall(write.head or b"")),
            other_rows=others,
            partial=bool(head.staged),
            claim_only=write.head is not None and not head.exists,
            copied=any(history.sessions[group(name)] != session for name in first),
        )
        history.commits.append(commit)
        history.log(host, session, commit if after != before or commit.claim_only else "commit")

        history.counts["commit of a part"] += commit.partial
        history.counts["fork with a checkpoint"] += commit.copied and bool(after.checkpoints)
        if after.transcript and not set(before.covered).issubset(after.transcript):
            history.counts["deletion behind a checkpoint"] += 1
        phase = head.compaction.phase
        attempt = phase.attempt if isinstance(phase, records.Compacting) else None
        ousted, self._attempts[session] = self._attempts.get(session), attempt
        if attempt and ousted and attempt != ousted and after == before:
            history.counts["takeover of an expired lease"] += 1

    def _survey(
        self, session: str, head: records.Head, rows: dict[int, bytes]
    ) -> tuple[Stored, Names]:
        """From the rows, not the head's lists of them, so that one which should be gone shows."""
        names: dict[int, Name] = {}
        chain: list[records.Checkpoint] = []
        pins: list[Name] = []
        for key in sorted(rows):
            if not spans.holds(head.staged, key):
                row = self._decode(session, key, rows[key])
                if isinstance(row, str):
                    names[key] = row
                elif isinstance(row, records.Pin):
                    pins.append(row.text.removesuffix("."))
                else:
                    chain.append(row)
        checkpoints = tuple(
            Checkpoint(row.covers, tuple(names[key] for key in row.window())) for row in chain
        )
        ids = [key for key in names if max(head.log.floor, 1) <= key < records.FORM_KEYS]
        self._history.ids.update((names[id], id) for id in ids)
        shown = {key for row in chain for key in row.window()}
        if left := [names[key] for key in names.keys() - shown if 0 < key < head.log.floor]:
            self._history.alarm("8 deleted", f"the store keeps the dropped {listed(left)}", session)

        floor = head.log.dropped
        dropped = self._dropped(session, checkpoints[0], floor) if floor else ()
        transcript = dropped + tuple(names.pop(id) for id in ids)
        self._covered.update((each, transcript[: each.covers]) for each in checkpoints[-1:])
        stored = Stored(transcript, floor, checkpoints, head.exists, tuple(pins))
        return stored, tuple(names.values())

    def _dropped(self, session: str, checkpoint: Checkpoint, count: int) -> Names:
        known = self._covered.get(checkpoint) or self.stored[session].transcript[:count]
        if len(known) >= count:
            return known[:count]
        # One commit stored a turn's input, summarised it within the response, and dropped it.
        summary = next(filter(is_summary, checkpoint.names))
        return known + self._history.calls[summary].given[len(known) - count :]

    def _decode(
        self, session: str, key: int, value: bytes
    ) -> Name | records.Checkpoint | records.Pin:
        if value not in self._decoded:
            row = decode_row(session, key, value)
            if isinstance(row, Entry):
                name = self._decoded[value] = name_of(item := item_of(row))
                if name[0] == "a":
                    self._history.texts.setdefault(name, text_of(item))
            else:
                self._decoded[value] = row
        return self._decoded[value]
