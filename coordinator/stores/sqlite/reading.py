"""Reads and listings. An answer is one row: lists in JSON, and the bytes that they describe."""

from collections.abc import Sequence
from io import BytesIO

import apsw
import msgspec

from coordinator.stores.protocol import PAGE_BYTES, Listing, Page, Read, SessionRow
from coordinator.stores.sqlite import slots
from coordinator.stores.sqlite.writing import to_json

_MOST_PARTS = PAGE_BYTES // slots.PART_BYTES
_RECENT_PER_MATCH = 50


def _joined(column: str) -> str:
    return f"CAST(coalesce(group_concat({column}, ''), '') AS BLOB)"


def _exact(column: str) -> str:
    return f"json(printf('%!.20e', {column}))"


_TEXT = f"coalesce(substr(CAST(body AS BLOB), 1, used - {slots.USED_OFFSET}), x'')"

# CROSS JOIN fixes the order of the loops, so the parts come in the order that was asked for.
# A range without keys stands for the metadata.
_READ = f"""
    WITH found AS MATERIALIZED (
        SELECT w.key AS n, w.value -> 1 AS ranges, heads.*
        FROM jsonb_each(?1) AS w CROSS JOIN heads ON heads.id = w.value ->> 0
    ), ranges AS (
        SELECT n, iif(r.value ->> 0 IS NULL, {slots.METADATA_LOGS} + number, log) AS log,
            coalesce(r.value ->> 0, 0) AS start, coalesce(r.value ->> 1, 1) AS stop
        FROM found CROSS JOIN jsonb_each(ranges) AS r
    ), parts AS (
        SELECT n, name, {_TEXT} AS text FROM ranges CROSS JOIN log_slots
        WHERE {slots.within("log", "start", "stop")} AND length(name) = 20 LIMIT ?2
    )
    SELECT * FROM (
        SELECT json_group_array(json_array(n, CAST(version AS INT), {_exact("touched")},
            CAST(log AS INT), octet_length(head_v3))), {_joined("head_v3")} FROM found
    ), (
        SELECT json_group_array(n), json_group_array(length(text)), {_joined("name")},
            {_joined("text")} FROM parts
    )"""

_LIST = f"""
    SELECT json_group_array(json_array(id, CAST(version AS INT), {_exact("touched")},
            {_exact("0 - minus_active")}, octet_length(head_v3), length(metadata))),
        {_joined("head_v3 || metadata")}
    FROM (
        SELECT heads.*, (
            SELECT {_joined(_TEXT)} FROM log_slots WHERE {slots.of_metadata("heads.number")}
        ) AS metadata
        FROM (CHOSEN) CROSS JOIN heads USING (number) LIMIT -1)"""
_HAS_PREFIX = "id >= :first AND id < :prefix || x'ff'"
_IS_OLDER = "(minus_active, id) > (-:before, :after)"
_BY_ID = f"SELECT number FROM heads WHERE {_HAS_PREFIX} AND id != :after ORDER BY id LIMIT :limit"
_AMONG_RECENT = f"""
    SELECT number FROM (
        SELECT number, id FROM heads WHERE {_IS_OLDER} ORDER BY minus_active, id LIMIT :recent
    ) WHERE {_HAS_PREFIX} LIMIT :limit"""
_AMONG_MATCHES = f"""
    SELECT number FROM heads WHERE {_HAS_PREFIX} AND (+minus_active, id) > (-:before, :after)
    ORDER BY +minus_active, id LIMIT :limit"""


def read(db: apsw.Connection, reads: Sequence[Read]) -> list[Page]:
    pages, cut_key = _read(db, reads, _MOST_PARTS)
    if cut_key is None or pages[-1].rows:
        return pages
    if len(pages) > 1:
        return pages[:-1]
    # The very first row is larger than a page. If it has gone meanwhile, look for the next.
    alone = msgspec.structs.replace(reads[0], ranges=[(cut_key, cut_key + 1)])
    pages, _ = _read(db, [alone], -1)
    return pages if pages[0].rows else read(db, reads)


def _read(db: apsw.Connection, reads: Sequence[Read], most: int) -> tuple[list[Page], int | None]:
    """The pages up to the one that met the limit, and the key that was left out of that one."""
    wanted = [(r.session_id, [(), *r.ranges] if r.metadata else r.ranges) for r in reads]
    found, heads, owners, lengths, names, texts = db.execute(_READ, (to_json(wanted), most)).get
    pages = [Page() for _ in reads]
    take = BytesIO(heads).read
    for n, version, touched, log, length in msgspec.json.decode(found):
        pages[n] = Page(version, touched, log, take(length))

    owners, lengths = msgspec.json.decode(owners), msgspec.json.decode(lengths)
    values: dict[tuple[int, int | None], int] = {}
    for owner, length in zip(zip(owners, slots.keys_of(names), strict=True), lengths, strict=True):
        values[owner] = values.get(owner, 0) + length
    cut_key = None
    if len(owners) == most:
        (last, key), _ = values.popitem()  # it may have more parts
        del pages[last + 1 :]
        cut_key = key or 0
    take = BytesIO(texts).read
    for (n, key), length in values.items():
        page = pages[n]
        if key is None:
            page.metadata = take(length)
        elif isinstance(page.rows, list):
            page.rows.append((key, take(length)))
        else:
            page.rows = [(key, take(length))]
    return pages, cut_key


def sessions(db: apsw.Connection, listing: Listing) -> list[SessionRow]:
    """A common prefix soon fills a page from the most recent sessions. A rare one has few
    sessions, so those are sorted."""
    if not listing.recent_first:
        return _list(db, _BY_ID, listing, max(listing.prefix, listing.after))
    rows = _list(db, _AMONG_RECENT, listing, listing.prefix)
    if listing.prefix and len(rows) < listing.limit:
        return _list(db, _AMONG_MATCHES, listing, listing.prefix)
    return rows


def _list(db: apsw.Connection, chosen: str, listing: Listing, first: str) -> list[SessionRow]:
    values = msgspec.structs.asdict(listing)
    values.update(first=first, recent=listing.limit * _RECENT_PER_MATCH)
    found, run = db.execute(_LIST.replace("CHOSEN", chosen), values).get
    take = BytesIO(run).read
    return [
        SessionRow(session_id, version, touched, active, take(head), take(metadata))
        for session_id, version, touched, active, head, metadata in msgspec.json.decode(found)
    ]
