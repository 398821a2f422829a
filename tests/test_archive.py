import msgspec
import pytest

from coordinator import Archive, InvalidInput
from tests.support import assistant, chat, sent_to_compactor, user

pytestmark = pytest.mark.anyio


async def eventful(session, drop):
    await session.add_items([*chat(2), user("SECRET"), user("popped")])
    await session.pop_item()
    async with session.turn("filtered") as turn:
        await turn.record({"output": [assistant("a")]}, sent=turn.input[:4] + turn.input[5:])
    for n in range(2):
        async with session.turn(f"open {n}") as turn:
            await turn.record({"output": [assistant("a")]}, sent=turn.input)
        await session.compact()
        if drop and n == 0:
            await session.drop_originals()
    await session.add_items(chat(1, 9))


@pytest.mark.parametrize("drop", [False, True])
async def test_an_export_restores_to_the_same_session(open_host, any_db, service, drop):
    async with open_host(":memory:") as source, open_host(any_db) as target:
        old, new = source.session("s"), target.session("s")
        await eventful(old, drop)
        archive = msgspec.json.decode(msgspec.json.encode(await old.export()), type=Archive)
        assert await new.restore(archive)
        assert await new.export() == archive
        assert await new.get_items() == await old.get_items()
        assert await new.undo_compaction() and await old.undo_compaction()
        assert await new.get_items() == await old.get_items()
        await new.add_items(chat(1))
        await new.compact()
        assert "SECRET" not in sent_to_compactor(service)
        assert not await new.restore(archive)


async def test_a_restore_never_overwrites(open_host):
    async with open_host() as host:
        await host.session("s").add_items(chat(1))
        for items in (chat(1, 5), chat(2)):
            with pytest.raises(InvalidInput, match="other items"):
                await host.session("s").restore(Archive("s", items))
        assert await host.session("s").get_items() == chat(1)


@pytest.mark.parametrize(
    "state",
    [{"serials": [1, 9]}, {"serials": [1, 3], "withheld": [2]}, {"serials": [1, 3], "dropped": 4}],
)
async def test_an_inconsistent_archive_is_refused(open_host, state):
    archive = msgspec.convert({"session_id": "s", "items": chat(1), "state": state}, Archive)
    async with open_host() as host:
        with pytest.raises(InvalidInput):
            await host.session("s").restore(archive)
        assert await host.sessions() == []
