"""Every released format opens whole, and can be carried on with."""

import json
import shutil

import psycopg
import pytest

from coordinator import KeyReused
from tests.formats.make import FOLDER, contents
from tests.support import assert_nothing_lost, sent_to_compactor, user

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["v1-sqlite", "v1-postgres"])
def sample(request, sqlite_path):
    expected = json.loads((FOLDER / f"{request.param}.json").read_text())
    if request.param.endswith("sqlite"):
        return shutil.copy(FOLDER / f"{request.param}.db", sqlite_path), expected
    url = request.getfixturevalue("postgres").url
    with psycopg.connect(url) as connection:
        connection.execute("DROP SCHEMA IF EXISTS sample CASCADE")
        connection.execute((FOLDER / f"{request.param}.sql").read_text())
    return f"{url}?schema=sample", expected


async def test_a_released_database_opens_whole(open_host, service, sample):
    db, expected = sample
    async with open_host(db) as host:
        assert await contents(host) == expected

        plain, folded = host.session("plain"), host.session("folded")
        await plain.add_items(expected["plain"]["window"], key="k")
        assert await plain.get_items() == expected["plain"]["window"]
        with pytest.raises(KeyReused):
            await plain.add_items([user("other")], key="k")

        assert await folded.undo_compaction()
        assert (await folded.compact()).covers == expected["folded"]["status"]["items"]
        assert "SECRET" not in sent_to_compactor(service)
        await assert_nothing_lost(folded)
