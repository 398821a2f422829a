"""What every `Store` must do, as tests for pytest to collect:

class TestMyStore(StoreConformance):
    @pytest.fixture
    def make_store(self):
        return lambda: MyStore(address)  # new objects, all over one empty database
"""

import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from coordinator.errors import StoreUnavailable
from coordinator.stores import Page, Read, Store, Write

T = TypeVar("T")

MakeStore = Callable[[], Store]

_TRIES = 1_000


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
    return Write(session_id, expected, version, version + 0.5, b"\0head%d" % version, **changes)


def _rows(*positions: int, mark: int = 0) -> list[tuple[int, int, bytes]]:
    return [(at, at + 100 * mark, b'{"n":%d,"text":"\\u0000\xc3\xa9"}' % mark) for at in positions]


def _page(store: Store, session_id: str, checkpoint: int = 0) -> Page:
    [page] = _persist(lambda: store.read([Read(session_id, 0, 10**6, checkpoint)]))
    return page


class StoreConformance:
    def test_a_missing_session_has_version_zero(self, make_store: MakeStore) -> None:
        with _opened(make_store) as store:
            assert _page(store, "s").version == 0
            assert _page(store, "s").head is None
            assert store.stale({"s": 0, "t": 1}) == {"t"}
            assert store.commit([_write("s", 5)]) == {"s"}
            assert store.sessions("", 10) == []

    def test_a_commit_is_seen_whole_by_other_objects(self, make_store: MakeStore) -> None:
        write = _write("s", 0, items=_rows(0, 1, 2), checkpoints=[(1, b"\0\xff")])
        write.version = 2**62 + 1
        with _opened(make_store) as writer, _opened(make_store) as reader:
            assert reader.stale({"s": 0}) == set()
            assert writer.commit([write]) == set()
            assert reader.stale({"s": 0}) == reader.stale({"s": 2**62}) == {"s"}
            assert reader.stale({"s": 2**62 + 1}) == set()
            ranged, missing, bare = reader.read([Read("s", 1, 2, 1), Read("t", 0, 9), Read("s")])
        assert (ranged.version, ranged.touched, ranged.head) == (write.version, 1.5, write.head)
        assert (list(ranged.items), ranged.checkpoint) == (_rows(1), b"\0\xff")
        assert (missing.head, list(missing.items)) == (None, [])
        assert (bare.head, list(bare.items), bare.checkpoint) == (write.head, [], None)

    def test_a_conflict_changes_nothing_and_spares_its_batch(self, make_store: MakeStore) -> None:
        with _opened(make_store) as store:
            store.commit([_write(name, 0, items=_rows(0)) for name in "abc"])
            before = _page(store, "a")
            changes = {"items": _rows(1), "checkpoints": [(1, b"x")], "prune": (1, 2, 0, 2)}
            batch = [_write("a", 0, **changes), _write("b", 1, **changes), _write("c", 7)]
            assert store.commit(batch) == {"a", "c"}
            assert _page(store, "a", checkpoint=1) == before
            assert list(_page(store, "b").items) == _rows(1)
            assert store.commit(batch) == {"a", "b", "c"}

    def test_rows_are_replaced_and_pruned(self, make_store: MakeStore) -> None:
        with _opened(make_store) as store:
            rows = {"items": _rows(0, 1, 2, 3), "checkpoints": [(n, b"old") for n in (1, 2, 3)]}
            store.commit([_write("s", 0, **rows), _write("other", 0, **rows)])
            changes = {"items": _rows(2, mark=1), "checkpoints": [(2, b"new")]}
            store.commit([_write("s", 1, prune=(1, 3, 2, 3), **changes)])
            assert list(_page(store, "s").items) == _rows(1) + _rows(2, mark=1)
            assert [_page(store, "s", n).checkpoint for n in (1, 2, 3)] == [None, b"new", None]
            assert list(_page(store, "other").items) == _rows(0, 1, 2, 3)

    def test_a_deleted_session_leaves_nothing(self, make_store: MakeStore) -> None:
        with _opened(make_store) as store:
            store.commit([_write("s", 0, items=_rows(0), checkpoints=[(1, b"x")])])
            assert store.commit([Write("s", 2, 0, 0.0, None, prune=(0, 0, 0, 0))]) == {"s"}
            assert store.commit([Write("s", 1, 0, 0.0, None, prune=(0, 0, 0, 0))]) == set()
            assert store.commit([_write("s", 1)]) == {"s"}
            assert store.commit([_write("s", 0)]) == set()
            page = _page(store, "s", checkpoint=1)
            assert (list(page.items), page.checkpoint) == ([], None)

    def test_sessions_are_listed_in_code_point_order(self, make_store: MakeStore) -> None:
        names = sorted(["a", "B", "b", "a b", "é", "\U0001f600", "'\"\\%s", "NULL", "{,}", "1"])
        with _opened(make_store) as store:
            store.commit([_write(name, 0) for name in reversed(names)])
            assert [row.session_id for row in store.sessions("", 99)] == names
            assert [row.session_id for row in store.sessions(names[2], 3)] == names[3:6]
            assert store.stale(dict.fromkeys(names, 0)) == set(names)
            assert store.commit([_write(name, 0) for name in names]) == set(names)

    def test_a_large_batch(self, make_store: MakeStore) -> None:
        rows = _rows(*range(20_000))
        with _opened(make_store) as store:
            others = [_write(str(n), 0, items=_rows(0)) for n in range(1_000)]
            assert store.commit([_write("s", 0, items=rows), *others]) == set()
            [first, last] = store.read([Read("s", 0, 500), Read("s", 19_998, 30_000)])
        assert (list(first.items[:2]), list(last.items)) == (rows[:2], rows[-2:])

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
        assert [len(page.items) for page in pages] == [page.version for page in pages]
        assert sum(page.version for page in pages) == won


def _append_to_each(store: Store, names: list[str]) -> int:
    pages = _persist(lambda: store.read([Read(name) for name in names]))
    versions = {name: page.version for name, page in zip(names, pages, strict=True)}
    writes = [_write(name, version, items=_rows(version)) for name, version in versions.items()]
    return len(writes) - len(_persist(lambda: store.commit(writes)))
