"""`checkpoints()`, and the commands that show checkpoints and pins."""

import pytest

from coordinator import AnthropicCompactor, Coordinator, SummaryCompactor
from tests.support import assistant, chat, user
from tests.support.cli import cli as cli
from tests.support.cli import fill, fill_compacted, on_host
from tests.support.clock import Clock

UNRULY = "first line\n\x1b[2Jsecond \u202eline\r"


async def ask(prompt):
    return f"They talked about the garden at some length. {UNRULY} Then they went on."


@pytest.mark.anyio
async def test_each_checkpoint_says_what_it_covers(open_host):
    clock, compactor = Clock(), SummaryCompactor.from_function(ask)
    async with open_host(compactor=compactor, runtime=clock.runtime) as host:
        session = host.session("s")
        assert await session.checkpoints() == []
        await session.add_items(
            [user("My sister Ingrid is allergic to nuts."), assistant("I see.")]
        )
        await session.add_items(chat(1, padding=4_000))
        outcome = await session.compact()
        await session.add_items(chat(2, padding=4_000))
        await session.erase(5)
        clock.now += 60
        await session.compact()
        first, last = await session.checkpoints()
        assert (first.covers, first.first_id, first.last_id) == (4, 1, 4)
        assert (last.covers, last.first_id, last.last_id) == (7, 1, 8)
        assert first.tokens_before == outcome.tokens_before > first.tokens_after
        assert (first.made_at, last.made_at) == (clock.now - 60, clock.now)
        assert UNRULY in last.text and "Ingrid is allergic" in last.text and not last.encrypted
        assert last.items == await session.get_items()

        await session.drop_originals()
        [only] = await session.checkpoints()
        assert (only.covers, only.first_id, only.last_id, only.text) == (7, None, None, last.text)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_providers_summary_is_read_if_it_can_be(open_host, service):
    for compactor in [None, AnthropicCompactor(service.anthropic_client(), "m")]:
        async with open_host(":memory:", compactor=compactor) as host:
            await host.session("s").add_items(chat(2))
            await host.session("s").compact()
            [checkpoint] = await host.session("s").checkpoints()
        assert checkpoint.encrypted == (compactor is None)
        assert ("simulated-summary" in (checkpoint.text or "")) == (compactor is not None)


def test_the_commands_print_no_control_character(cli, sqlite_path):
    async def remember(*_):
        async with Coordinator(sqlite_path, compactor=SummaryCompactor.from_function(ask)) as host:
            await host.session("s").add_items(chat(2, padding=4_000))
            await host.session("s").compact()
            await host.session("s").pin("\x1b]0;name", UNRULY)

    on_host(":memory:", remember)
    for command in ("checkpoints", "pins"):
        out = cli(command, "s", "--db", sqlite_path).out
        assert "first line\n│ \\x1b[2Jsecond \\u202eline\\r" in out
        assert out.replace("\n", "").isprintable()
        assert "no session" in cli(command, "other", "--db", sqlite_path).error
    assert "\\x1b]0;name" in cli("show", "s", "--db", sqlite_path).out
    assert "4 items (ids 1-4)" in cli("checkpoints", "s", "--db", sqlite_path).out
    assert cli("pins", "s", "--db", sqlite_path, "--json").json == {"\x1b]0;name": UNRULY}
    [checkpoint] = cli("checkpoints", "s", "--db", sqlite_path, "--json").json
    assert checkpoint["covers"] == 4 and UNRULY in checkpoint["text"]


def test_the_commands_say_when_there_is_nothing_to_read(cli, sqlite_path):
    fill_compacted(sqlite_path)
    fill(sqlite_path, b=chat(1))
    assert "encrypted" in cli("checkpoints", "a", "--db", sqlite_path).out
    assert "no checkpoint" in cli("checkpoints", "b", "--db", sqlite_path).out
    assert "no pin" in cli("pins", "b", "--db", sqlite_path).out
