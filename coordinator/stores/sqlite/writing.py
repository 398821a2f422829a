"""Commits and sweeps.

A commit is one statement: an insert into a view, whose trigger does the work. Its arguments are
lists in JSON, and one run of bytes that they point into.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import apsw
import msgspec

from coordinator.stores.protocol import ENDED_SECONDS, Refusal, Row, Write, doomed_ranges
from coordinator.stores.sqlite import slots
from coordinator.stores.sqlite.database import transaction

_STALE = """
    FROM json_each({}) AS wanted
    WHERE wanted.value
        != coalesce((SELECT CAST(version AS INT) FROM heads WHERE id = wanted.key), 0)"""


def _fields(argument: str, names: str) -> str:
    """SQL for a table made of a JSON list of lists."""
    columns = ", ".join(f"value ->> {n} AS {name}" for n, name in enumerate(names.split()))
    return f"(SELECT {columns} FROM jsonb_each(new.{argument}))"


_DOOM_LOG = """
    INSERT INTO doomed (start, stop)
    VALUES (unhex(printf('%016x', old.log)), unhex(printf('%016x', old.log + 1)))"""

_HAS_ENDED = """
    EXISTS (SELECT 1 FROM doomed WHERE stop = unhex(printf('%016x', {0} + 1))
        UNION ALL SELECT 1 FROM ended WHERE stop = unhex(printf('%016x', {0} + 1)))"""

# Times come as fractions, because SQLite may read a decimal as a neighbouring number.
PROCEDURES = f"""
    {slots.FILL};
    CREATE TEMP TRIGGER log_changed AFTER UPDATE OF log ON heads WHEN new.log != old.log BEGIN
        {_DOOM_LOG};
    END;
    CREATE TEMP TRIGGER head_made AFTER INSERT ON heads BEGIN
        SELECT RAISE(ABORT, 'conflict') WHERE {_HAS_ENDED.format("new.log")};
    END;
    CREATE TEMP TRIGGER log_swept AFTER DELETE ON doomed WHEN length(old.stop) = 8 BEGIN
        INSERT OR REPLACE INTO ended VALUES (old.stop, unixepoch());
        -- Logs are random, so forgetting among each one's neighbours needs no index by time.
        DELETE FROM ended WHERE swept < unixepoch() - {ENDED_SECONDS}
            AND stop IN (SELECT stop FROM ended WHERE stop > old.stop ORDER BY stop LIMIT 4);
    END;
    CREATE TEMP TRIGGER head_deleted AFTER DELETE ON heads BEGIN
        {_DOOM_LOG};
        {slots.FREE} WHERE {slots.of_metadata("old.number")};
    END;
    CREATE TEMP VIEW batch (versions, heads, parts, doomed, deleted, described, metadata, bytes)
        AS SELECT 0, 0, 0, 0, 0, 0, 0, 0;
    CREATE TEMP TRIGGER apply INSTEAD OF INSERT ON batch BEGIN
        SELECT RAISE(ABORT, 'conflict') {_STALE.format("new.versions")};

        INSERT INTO heads (id, version, touched, minus_active, log, head_v3)
        SELECT w.id, w.version, 1.0 * touched / per,
            coalesce(-1.0 * active / active_per,
                (SELECT minus_active FROM heads WHERE id = w.id), 0),
            log, substr(new.bytes, at, length)
        FROM {_fields("heads", "id version touched per active active_per log at length")} AS w
        WHERE true ON CONFLICT (id) DO UPDATE
        SET version = excluded.version, touched = excluded.touched, log = excluded.log,
            minus_active = excluded.minus_active, head_v3 = excluded.head_v3;

        INSERT INTO new_parts
        SELECT {slots.name("log", "key", "part")}, size, substr(new.bytes, at, length)
        FROM {_fields("parts", "log key part at length size")};

        INSERT INTO doomed (start, stop)
        SELECT {slots.name("log", "start")}, {slots.name("log", "stop")}
        FROM {_fields("doomed", "log start stop")};

        DELETE FROM heads WHERE id IN (SELECT value FROM json_each(new.deleted));

        {slots.FREE} WHERE slot IN (
            SELECT slot FROM json_each(new.described) AS w CROSS JOIN heads CROSS JOIN log_slots
            WHERE heads.id = w.value AND {slots.of_metadata("number")});

        INSERT INTO new_parts
        SELECT {slots.name(f"{slots.METADATA_LOGS} + number", "0", "part")}, size,
            substr(new.bytes, at, length)
        FROM {_fields("metadata", "id key part at length size")} CROSS JOIN heads USING (id);
    END"""
_APPLY = "INSERT INTO batch VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_REPLACE_HEAD = """
    UPDATE heads SET version = ?, touched = ?, head_v3 = ?
    WHERE id = ? AND version = ? AND log = ?"""

_FIRST_RANGES = "(SELECT * FROM doomed ORDER BY number LIMIT 500)"
_SWEEP = f"""
    {slots.FREE} WHERE slot IN (
        SELECT slot FROM {_FIRST_RANGES} CROSS JOIN log_slots
        WHERE name >= start AND name < stop LIMIT ?);
    DELETE FROM doomed WHERE number IN (
        SELECT number FROM {_FIRST_RANGES}
        WHERE NOT EXISTS (SELECT 1 FROM log_slots WHERE name >= start AND name < stop))"""


def commit(db: apsw.Connection, writes: Sequence[Write]) -> dict[str, Refusal]:
    if len(writes) == 1 and writes[0].expected and _replaced_only_head(db, writes[0]):
        return {}
    with suppress(apsw.ConstraintError):  # a conflict, which is rare
        db.execute(_APPLY, _arguments(writes))
        return {}
    with transaction(db):
        versions = {write.session_id: write.expected for write in writes}
        refused = dict.fromkeys(stale(db, versions), Refusal.CONFLICT)
        for w in writes:
            if not w.expected and db.execute(f"SELECT {_HAS_ENDED.format('?1')}", (w.log,)).get:
                refused[w.session_id] = Refusal.REPEATED
        db.execute(_APPLY, _arguments([w for w in writes if w.session_id not in refused]))
    return refused


def _replaced_only_head(db: apsw.Connection, w: Write) -> bool:
    """Every turn begins with such a write, for its lease. The trigger would take three times as
    long, and write a page of the index too."""
    if w.rows or w.doomed or w.head is None or w.metadata is not None or w.active is not None:
        return False
    db.execute(_REPLACE_HEAD, (w.version, w.touched, w.head, w.session_id, w.expected, w.log))
    return db.changes() == 1


def stale(db: apsw.Connection, versions: Mapping[str, int]) -> set[str]:
    statement = "SELECT json_group_array(wanted.key)" + _STALE.format("?")
    return set(msgspec.json.decode(db.execute(statement, (to_json(versions),)).get))


def any_doomed(db: apsw.Connection) -> bool:
    return bool(db.execute("SELECT EXISTS (SELECT 1 FROM doomed)").get)


def sweep(db: apsw.Connection, most_slots: int) -> bool:
    """True if doomed rows remain."""
    with transaction(db):
        db.execute(_SWEEP, (most_slots,))
    return any_doomed(db)


class _Part(msgspec.Struct, array_like=True, gc=False):
    """Not a tuple, since thousands of those would set off the garbage collector."""

    owner: int | str
    key: int
    part: int
    at: int
    length: int
    size: int


def _arguments(writes: Sequence[Write]) -> list[Any]:
    heads, parts, doomed, deleted, described, metadata = (list[Any]() for _ in range(6))
    # SQLite counts from one, and takes the substring of an empty blob for NULL.
    run, at = [b"\0"], 2

    def add_parts(to: list[_Part], owner: int | str, rows: Iterable[Row]) -> None:
        nonlocal at
        for key, value in rows:
            for part, offset, length, size in slots.parts_of(len(value)):
                to.append(_Part(owner, key, part, at + offset, length, size))
            run.append(value)
            at += len(value)

    for w in writes:
        if w.head is None:
            deleted.append(w.session_id)
            continue
        active = (None, None) if w.active is None else float(w.active).as_integer_ratio()
        times = (*float(w.touched).as_integer_ratio(), *active)
        heads.append((w.session_id, w.version, *times, w.log, at, len(w.head)))
        run.append(w.head)
        at += len(w.head)
        add_parts(parts, w.log, w.rows)
        if w.doomed:
            doomed += [(w.log, start, stop) for start, stop in doomed_ranges(w)]
        if w.metadata is not None:
            described.append(w.session_id)
        if w.metadata:
            add_parts(metadata, w.session_id, [(0, w.metadata)])
    versions = {write.session_id: write.expected for write in writes}
    lists = (versions, heads, parts, doomed, deleted, described, metadata)
    return [*map(to_json, lists), b"".join(run)]


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
