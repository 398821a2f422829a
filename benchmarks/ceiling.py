"""The least that a durable session could do, which shows how far any lead can go on this machine.

It checks no item, knows of no other worker, and writes a batch as one value that it cannot read.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import apsw
import msgspec

_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_BATCH = 500


class Journal:
    def __init__(self, path):
        self._db = apsw.Connection(str(path))
        self._db.pragma("journal_mode", "WAL")
        self._db.execute("PRAGMA synchronous = FULL; CREATE TABLE batches (items)")
        self._thread = ThreadPoolExecutor(1)
        self._thread.submit(int).result()  # which starts it
        self._waiting, self._bell = {}, asyncio.Event()

    def write(self, bodies):
        done = asyncio.Future()
        self._waiting[done] = b"".join(bodies)
        self._bell.set()
        return done

    async def run(self):
        loop, insert = asyncio.get_running_loop(), "INSERT INTO batches VALUES (?)"
        while await self._bell.wait():
            batch = list(self._waiting)[:_BATCH]
            items = b"".join(map(self._waiting.pop, batch))
            await loop.run_in_executor(self._thread, self._db.execute, insert, (items,))
            for done in batch:
                done.set_result(None)
            if not self._waiting:
                self._bell.clear()


class HoldsJson:
    """Faster than holding dicts, since the garbage collector never looks at bytes."""

    def __init__(self, journal):
        self._journal, self._bodies = journal, []

    async def get_items(self):
        return list(map(_decode, self._bodies))

    async def add_items(self, items):
        self._bodies += (bodies := list(map(_encode, items)))
        await self._journal.write(bodies)
