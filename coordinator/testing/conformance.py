"""What every `Store` must do, as tests for pytest to collect:

class TestMyStore(StoreConformance):
    @pytest.fixture
    def make_store(self):
        return lambda: MyStore(address)  # new objects, all over one empty database
"""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from coordinator.errors import StoreUnavailable
from coordinator.stores import Listing, Page, Read, Refusal, Row, SessionRow, Store, Write

T = TypeVar("T")

MakeStore = Callable[[], Store]

_TRIES = 1_000
_FIRST_KEY, _LAST_KEY = -(2**62), 2**62 - 1


def _persist(call: Callable[[], T]) -> T:
    """A host repeats a call that was unavailable, so a store may say that under contention."""
    for _ in range(_TRIES):
        try:
            return call()
        except StoreUnavailable:
            continue
    return call()


@contextmanager
def _opened(make_store: MakeStore) -> Iterator[Store]:
    store = make_store()
    _persist(store.open)
    try:
        yield store
    finally:
        store.close()


def _write(session_id: str, expected: int, **changes: Any) -> Write:
    version = expected + 1
    log = 2**61 + zlib.crc32(session_id.encode())
    write = Write(session_id, expected, version, version + 0.5, log, b"\0head%d" % version)
    return replace(write, **changes)


def _rows(*keys: int) -> list[Row]:
    return [(key, b"\0\xff row %d \0" % key) for key in keys]


def _pages(store: Store, reads: Sequence[Read]) -> list[Page]:
    pages: list[Page] = []
    while len(pages) < len(reads):
        more = _persist(partial(store.read, reads[len(pages) :]))
        assert more, "a store must answer the first read"
        pages += more
    return pages


def _page(store: Store, session_id: str, *ranges: tuple[int, int]) -> Page:
    [page] = _pages(store, [Read(session_id, ranges or [(0, 500)], metadata=True)])
    page.rows = list(page.rows)
    return page


def _sweep(store: Store) -> None:
    while _persist(store.sweep):
        pass


def _ids(store: Store, **listing: Any) -> list[str]:
    return [row.session_id for row in store.sessions(Listing(**listing))]


def _conflicts(*ids: str) -> dict[str, Refusal]:
    return dict.fromkeys(ids, Refusal.CONFLICT)


class StoreConformance:
    """To see that a sweep deleted them, some tests read doomed keys and return to an old log,
    which a host never does."""

    def test_a_missing_session_has_version_zero(self, make_store: MakeStore) -> None:
        with _opened(make_store) as store:
            assert _page(store, "s") == Page(rows=[])
            assert store.stale({"s": 0, "t": 1}) == {"t"}
            assert store.commit([_write("s", 5), _write("t", 0, head=None)]) == _conflicts("s")
            assert store.sessions(Listing()) == []
            assert store.sweep() is False

    def test_a_write_that_need_not_be_durable_is_seen_at_once(self, make_store: MakeStore) -> None:
        write = _write("s", 0, durable=False)
        with _opened(make_store) as writer, _opened(make_store) as reader:
            assert writer.commit([write]) == {}
            assert _page(reader, "s").version == write.version

    def test_a_commit_is_seen_whole_by_other_objects(self, make_store: MakeStore) -> None:
        write = _write("s", 0, rows=_rows(0, 1, 2, 3, 4), active=0.1 + 0.2, metadata=b"\0\xff")
        write.version, write.touched, write.log = 2**62 + 1, 1798906216.1234567, 2**62 - 1
        with _opened(make_store) as writer, _opened(make_store) as reader:
            assert reader.stale({"s": 0}) == set()
            assert writer.commit([write]) == {}
            assert reader.stale({"s": 0}) == reader.stale({"s": 2**62}) == {"s"}
            assert reader.stale({"s": 2**62 + 1}) == set()
            reads = [Read("s", [(1, 2), (2, 2), (3, 9)], True), Read("t", [(0, 9)]), Read("s")]
            ranged, missing, bare = _pages(reader, reads)
            listed = reader.sessions(Listing())
        assert (ranged.version, ranged.touched) == (write.version, write.touched)
        assert (ranged.log, ranged.head) == (write.log, write.head)
        assert (list(ranged.rows), ranged.metadata) == (_rows(1, 3, 4), b"\0\xff")
        assert (missing.head, list(missing.rows)) == (None, [])
        assert (bare.head, list(bare.rows), bare.metadata) == (write.head, [], b"")
        assert listed == [
            SessionRow("s", write.version, write.touched, 0.1 + 0.2, b"\0head1", b"\0\xff")
        ]

    def test_any_bytes_come_back_under_any_key(self, make_store: MakeStore) -> None:
        dice = random.Random(0)
        values = [b"", b"\0", b" ", b"x\0\0", b"x  ", bytes(range(256)), bytes(8_000), b""]
        values += [dice.randbytes(size) for size in (31, 32, 33, 3_999, 4_000, 4_001, 100_000)]
        keys = sorted([_FIRST_KEY, -1, 0, 1, _LAST_KEY, *(dice.getrandbits(62) for _ in range(10))])
        with _opened(make_store) as store:
            for version in range(3):  # the later ones may take the room of the earlier
                dice.shuffle(values)
                rows = list(zip(keys, values, strict=True))
                store.commit([_write("s", version, log=version, head=b"", rows=rows[::-1])])
                _sweep(store)
                page = _page(store, "s", *((key, key + 1) for key in keys))
                assert (page.head, page.rows) == (b"", rows)

    def test_a_conflict_changes_nothing_and_spares_its_batch(self, make_store: MakeStore) -> None:
        with _opened(make_store) as store:
            store.commit([_write(name, 0, rows=_rows(0), metadata=b"old") for name in "abcd"])
            before = [_page(store, name) for name in "acd"]
            changes = {"rows": _rows(1), "doomed": [(0, 1)], "metadata": b"new", "active": 1.0}
            batch = [_write("a", 0, **changes), _write("b", 1, **changes)]
            batch += [_write("c", 7, log=5), _write("d", 7, head=None)]
            assert store.commit(batch) == _conflicts("a", "c", "d")
            _sweep(store)
            assert [_page(store, name) for name in "acd"] == before
            assert _page(store, "b").rows == _rows(1)
            assert store.commit(batch) == _conflicts("a", "b", "c", "d")

    def test_any_worker_sweeps_the_doomed_rows_and_no_others(self, make_store: MakeStore) -> None:
        rows = _rows(*range(-3, 9))
        doomed = [(_FIRST_KEY, -1), (1, 3), (2, 4), (1, 3), (5, 5), (7, 6), (8, 2**40)]
        with _opened(make_store) as store:
            store.commit([_write("s", 0, rows=rows), _write("other", 0, rows=rows)])
            store.commit([_write("s", 1, doomed=doomed, rows=_rows(2**40))])
        with _opened(make_store) as store:
            _sweep(store)
            page = _page(store, "s", (-9, 99), (2**40, 2**40 + 1))
            assert page.rows == _rows(-1, 0, 4, 5, 6, 7, 2**40)
            assert _page(store, "other", (-9, 99)).rows == rows

    def test_a_session_is_not_made_again_on_an_ended_log(self, make_store: MakeStore) -> None:
        first = _write("s", 0, rows=_rows(0))
        with _opened(make_store) as store:
            store.commit([first])
            store.commit([_write("s", 1, head=None)])
            assert store.commit([first, _write("other", 0)]) == {"s": Refusal.REPEATED}
            _sweep(store)
            assert store.commit([first]) == {"s": Refusal.REPEATED}
            assert store.commit([_write("s", 0, log=1)]) == {}
            assert store.commit([first]) == {"s": Refusal.REPEATED}
            assert (_page(store, "s").log, _page(store, "s").rows) == (1, [])

    def test_a_new_log_dooms_the_whole_old_one(self, make_store: MakeStore) -> None:
        ranges = [(key, key + 1) for key in (_FIRST_KEY, 0, 1, _LAST_KEY)]
        with _opened(make_store) as store:
            old = _rows(_FIRST_KEY, 0, 1, _LAST_KEY)
            store.commit([_write("s", 0, log=1, rows=old, metadata=b"kept")])
            store.commit([_write("s", 1, log=2, rows=[(1, b"new")], doomed=[(0, 0)])])
            for _ in ("before the sweep", "after it"):
                assert _page(store, "s", *ranges).rows == [(1, b"new")]
                _sweep(store)
            store.commit([_write("s", 2, log=1)])
            page = _page(store, "s", *ranges)
            assert (page.rows, page.metadata) == ([], b"kept")

    def test_a_deleted_session_leaves_nothing(self, make_store: MakeStore) -> None:
        with _opened(make_store) as store:
            store.commit([_write("s", 0, rows=_rows(0), metadata=b"x", active=5.0)])
            assert store.commit([Write("s", 2, 0, 0.0, 0, None)]) == _conflicts("s")
            assert store.commit([Write("s", 1, 0, 0.0, 0, None)]) == {}
            assert (_page(store, "s"), _ids(store)) == (Page(rows=[]), [])
            assert store.commit([_write("s", 1)]) == _conflicts("s")
            _sweep(store)
            assert store.commit([_write("s", 0, log=1)]) == {}
            store.commit([_write("s", 1)])  # back to the old log, to look at it
            [row] = store.sessions(Listing())
            assert (_page(store, "s").rows, row.metadata, row.active) == ([], b"", 0)

    def test_metadata_and_activity_stay_until_they_are_set(self, make_store: MakeStore) -> None:
        large = random.Random(0).randbytes(16_384)
        steps: list[tuple[dict[str, Any], tuple[bytes, float]]] = [
            ({}, (b"", 0)),
            ({"metadata": large}, (large, 0)),
            ({"active": 9.0, "rows": _rows(0)}, (large, 9)),
            ({"metadata": b"small"}, (b"small", 9)),
            ({"metadata": b"", "active": 0.0}, (b"", 0)),
        ]
        with _opened(make_store) as store:
            for version, (changes, expected) in enumerate(steps):
                store.commit([_write("s", version, **changes)])
                _sweep(store)
                [row] = store.sessions(Listing())
                assert (row.metadata, row.active) == expected
                assert _page(store, "s").metadata == row.metadata

    def test_sessions_are_listed_in_code_point_order(self, make_store: MakeStore) -> None:
        names = ["a", "B", "b", "a b", "a%", "a_", "a\U0010ffffz", "é", "\uffff", "\U0001f600"]
        names = sorted([*names, "'\"\\%s", "NULL", "{,}", "1", "1.0"])
        with _opened(make_store) as store:
            store.commit([_write(name, 0) for name in reversed(names)])
            assert _ids(store) == _ids(store, recent_first=True) == names
            assert _ids(store, after=names[2], limit=3) == names[3:6]
            for prefix in names:
                matches = [name for name in names if name.startswith(prefix)]
                assert _ids(store, prefix=prefix) == matches
                assert _ids(store, prefix=prefix, after=prefix) == matches[1:]
            assert store.stale(dict.fromkeys(names, 0)) == set(names)
            assert store.commit([_write(name, 0) for name in names]) == _conflicts(*names)

    def test_sessions_are_paged_by_their_latest_item(self, make_store: MakeStore) -> None:
        dice = random.Random(0)
        times = [0.0, *(dice.uniform(1e9, 2e9) for _ in range(40))]
        active = {
            f"{'rare' if n % 90 == 0 else 'usual'}/{n}": dice.choice(times) for n in range(900)
        }
        order = sorted(active, key=lambda name: (-active[name], name))
        with _opened(make_store) as store:
            store.commit([_write(name, 0, active=time) for name, time in active.items()])
            for prefix, limit in (("", 70), ("usual/", 70), ("rare/", 3), ("none", 3)):
                found: list[str] = []
                listing = Listing(prefix, limit=limit, recent_first=True)
                while rows := store.sessions(listing):
                    found += [row.session_id for row in rows]
                    listing.before, listing.after = rows[-1].active, rows[-1].session_id
                    assert len(found) <= len(order)
                assert found == [name for name in order if name.startswith(prefix)]

    def test_large_rows_come_in_bounded_answers(self, make_store: MakeStore) -> None:
        rows = [(0, b"a" * 20_000_000), (1, b"small"), (2, b"b" * 20_000_000)]
        with _opened(make_store) as store:
            store.commit([_write("s", 0, rows=rows, metadata=b"m")])
            reads = [Read("s", [(start, 3)], True) for start in (1, 0, 2)] * 20
            for first in range(3):
                pages = store.read(reads[first:])
                assert 0 < sum(len(value) for page in pages for _, value in page.rows) < 2**27
                for read, page in zip(reads[first:], pages, strict=False):
                    start = read.ranges[0][0]
                    assert page.rows and page.metadata == b"m"
                    assert list(page.rows) == rows[start : start + len(page.rows)]

    def test_a_large_batch_and_racing_sweeps(self, make_store: MakeStore) -> None:
        rows = _rows(*range(10_000))

        def sweep(_: int) -> None:
            with _opened(make_store) as store:
                _sweep(store)

        with _opened(make_store) as store:
            others = [_write(str(n), 0, rows=_rows(0)) for n in range(1_000)]
            assert store.commit([_write("s", 0, rows=rows), *others]) == {}
            reads = [Read("s", [(start, start + 500)]) for start in range(0, 10_000, 500)]
            assert _page(store, "s", (9_998, 10_100)).rows == rows[-2:]
            store.commit([_write("s", 1, doomed=[(1, 7_000), (3_000, 9_999)])])
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(sweep, range(3)))
            assert [row for page in _pages(store, reads) for row in page.rows] == _rows(0, 9_999)

    def test_racing_workers_lose_no_update(self, make_store: MakeStore) -> None:
        names = [str(n) for n in range(20)]

        def work(seed: int) -> int:
            won, dice = 0, random.Random(seed)
            with _opened(make_store) as store:
                for _ in range(25):
                    won += _append_to_each(store, dice.sample(names, 10))
            return won

        with ThreadPoolExecutor(4) as pool:
            won = sum(pool.map(work, range(4)))
        with _opened(make_store) as store:
            pages = [_page(store, name) for name in names]
        assert [len(page.rows) for page in pages] == [page.version for page in pages]
        assert sum(page.version for page in pages) == won


def _append_to_each(store: Store, names: list[str]) -> int:
    pages = _pages(store, [Read(name) for name in names])
    versions = {name: page.version for name, page in zip(names, pages, strict=True)}
    writes = [_write(name, version, rows=_rows(version)) for name, version in versions.items()]
    return len(writes) - len(_persist(lambda: store.commit(writes)))
