"""The one store that all hosts share, in memory. It notes each commit in the history."""

import re
from collections.abc import Mapping, Sequence

import attrs
import msgspec

from coordinator.core.records import decode_checkpoint, decode_head
from coordinator.stores.protocol import ItemRow, Page, Read, SessionRow, Write
from coordinator.testing.simulation.history import Checkpoint, Commit, History, Stored
from coordinator.testing.simulation.names import Name, name_of

_RESPONSE_ID = re.compile(rb"resp_\d+_")


@attrs.define
class Rows:
    version: int = 0
    touched: float = 0.0
    head: bytes | None = None
    items: dict[int, ItemRow] = attrs.Factory(dict)
    checkpoints: dict[int, bytes] = attrs.Factory(dict)

    def apply(self, write: Write) -> None:
        self.head = write.head
        self.version, self.touched = (write.version, write.touched) if write.head else (0, 0.0)
        if write.prune is not None:
            start, stop, first, past = write.prune
            self.items = {at: row for at, row in self.items.items() if start <= at < stop}
            self.checkpoints = {n: row for n, row in self.checkpoints.items() if first <= n < past}
        self.items.update((row[0], row) for row in write.items)
        self.checkpoints.update(write.checkpoints)

    def page(self, read: Read) -> Page:
        items = [row for at, row in sorted(self.items.items()) if read.start <= at < read.stop]
        checkpoint = self.checkpoints.get(read.checkpoint)
        return Page(self.version, self.touched, self.head, items, checkpoint)


class Disk:
    def __init__(self, history: History, sessions: Sequence[str]) -> None:
        self._history = history
        self._rows = {session: Rows() for session in sessions}
        self._names: dict[bytes, Name] = {}
        self._attempts: dict[str, int | None] = {}
        self.stored = dict.fromkeys(sessions, Stored())

    def commit(self, writes: Sequence[Write], host: str, sent: int) -> set[str]:
        refused = self.stale({write.session_id: write.expected for write in writes})
        for write in writes:
            if write.session_id in refused:
                self._history.counts["conflict"] += 1
            else:
                self._rows[write.session_id].apply(write)
                self._note(write, host, sent)
        return refused

    def stale(self, versions: Mapping[str, int]) -> set[str]:
        return {session for session, v in versions.items() if self._rows[session].version != v}

    def read(self, reads: Sequence[Read]) -> list[Page]:
        return [self._rows[read.session_id].page(read) for read in reads]

    def sessions(self, after: str, limit: int) -> list[SessionRow]:
        return [
            SessionRow(session, rows.version, rows.touched, rows.head)
            for session, rows in sorted(self._rows.items())
            if session > after and rows.head is not None
        ][:limit]

    def _note(self, write: Write, host: str, sent: int) -> None:
        session, history = write.session_id, self._history
        before = after = self.stored[session]
        if write.items or write.checkpoints or write.prune:
            after = self.stored[session] = self._survey(self._rows[session], before)
        response_ids = tuple(found.decode() for found in _RESPONSE_ID.findall(write.head or b""))
        commit = Commit(host, session, sent, history.now + 1, before, after, response_ids)
        history.commits.append(commit)
        history.log(host, session, commit if after != before else "commit")

        folded = before.transcript[: before.checkpoint.covers]
        if after.transcript and after.transcript == folded[:-1]:
            history.counts["pop into a checkpoint"] += 1
        attempt = decode_head(write.head).attempt if write.head else None
        ousted = self._attempts.get(session)
        self._attempts[session] = attempt.id if attempt else None
        if attempt and ousted and attempt.id != ousted and after == before:
            history.counts["takeover of an expired lease"] += 1

    def _survey(self, rows: Rows, before: Stored) -> Stored:
        """From the rows alone, not the head, so that a row which should be gone still shows."""
        records = [decode_checkpoint(body) for _, body in sorted(rows.checkpoints.items())]
        checkpoints = tuple(
            Checkpoint(record.ref.covers, tuple(self._name(body) for _, body in record.items))
            for record in records
        )
        floor = min(rows.items, default=checkpoints[-1].covers if checkpoints else 0)
        kept = tuple(self._name(body) for _, _, body in sorted(rows.items.values()))
        return Stored(before.transcript[:floor] + kept, floor, checkpoints)

    def _name(self, body: bytes) -> Name:
        if body not in self._names:
            self._names[body] = name_of(msgspec.json.decode(body))
        return self._names[body]
