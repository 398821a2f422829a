"""A ceiling for the append workloads: group commit to SQLite, and nothing else."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing

import msgspec


class BareWriter:
    def __init__(self, db):
        self._db = db
        self._waiting = asyncio.Queue()

    @classmethod
    @asynccontextmanager
    async def running(cls, path):
        with closing(sqlite3.connect(path, check_same_thread=False)) as db:
            db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                "CREATE TABLE items (session TEXT, body BLOB); CREATE INDEX i ON items (session)"
            )
            writer = cls(db)
            task = asyncio.create_task(writer._run())
            yield writer
            task.cancel()

    def write(self, session_id, items):
        done = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait(([(session_id, msgspec.json.encode(i)) for i in items], done))
        return done

    async def _run(self):
        while True:
            batch = [await self._waiting.get()]
            batch += [self._waiting.get_nowait() for _ in range(self._waiting.qsize())]
            await asyncio.to_thread(self._commit, [row for rows, _ in batch for row in rows])
            for _, done in batch:
                done.set_result(None)

    def _commit(self, rows):
        with self._db:
            self._db.executemany("INSERT INTO items VALUES (?, ?)", rows)
