import io
import json
import subprocess
import sys
import time

import anyio.to_thread
import pytest
from anyio.from_thread import start_blocking_portal

from coordinator.cli import app
from coordinator.runtime import Runtime
from coordinator.testing import Fault, folded_texts
from tests.support import assistant, call, chat, output, user
from tests.support.cli import cli as cli
from tests.support.cli import contents, damage, fill, fill_compacted, on_host, transcripts
from tests.support.postgres import PASSWORD

HOSTILE = "[/bold][red]x :smile: \x1b]0;title\x07\x9b31m\u202e"
SPELLED_OUT = r"[/bold][red]x :smile: \x1b]0;title\x07\x9b31m\u202e"


@pytest.fixture
def compact(cli, service, monkeypatch, sqlite_path):
    monkeypatch.setenv("OPENAI_API_KEY", "simulated")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "simulated")
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(service.serve()) as url,
    ):
        yield lambda *more: cli(
            "compact",
            "--db",
            sqlite_path,
            "--model=m",
            "--base-url",
            url.removesuffix("/v1") if "anthropic" in more else url,
            *more,
        )


@pytest.fixture
def typed(monkeypatch):
    return lambda text: monkeypatch.setattr(sys, "stdin", io.StringIO(text))


@pytest.mark.parametrize("command", [command.name for command in app.registered_commands])
def test_every_command_has_help(cli, command):
    assert command in cli().out
    assert "Usage" in cli(command, "--help").out


def test_reading_loads_no_slow_package(sqlite_path):
    fill(sqlite_path, a=chat(1))
    command = [sys.executable, "-X", "importtime", "-m", "coordinator", "show", "a"]
    done = subprocess.run(
        [*command, "--db", sqlite_path], capture_output=True, text=True, check=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"openai", "agents", "psycopg", "trio"}


def test_sessions_lists_sizes_and_pages(cli, any_db, monkeypatch):
    monkeypatch.setattr("coordinator.cli.database.PAGE", 2)
    fill(any_db, a=chat(1), b=chat(2), c=chat(3))

    def listed(*options):
        lines = cli("sessions", "--db", any_db, "--json", *options).out.splitlines()
        return [(row["session_id"], row["items"]) for row in map(json.loads, lines)]

    assert listed() == [("a", 2), ("b", 4), ("c", 6)]
    assert listed("--after", "a", "--limit", 1) == [("b", 4)]
    assert "There are more" in cli("sessions", "--db", any_db, "--limit", 2).out
    assert "There are more" not in cli("sessions", "--db", any_db, "--limit", 3).out


def test_show_draws_turns_checkpoints_and_the_last_skip(cli, sqlite_path):
    async def compact_twice(host, client):
        await host.session("a").compact()
        await host.session("a").compact()

    fill(sqlite_path, a=[user("Weather?"), call("c"), output("c"), assistant("Sunny")])
    on_host(sqlite_path, compact_twice)
    shown = cli("show", "a", "--db", sqlite_path).out
    expected = ["Weather?", "tool", "Sunny", "checkpoint of 4 items", "→", "1 compactor call"]
    places = [shown.index(text) for text in [*expected, "nothing_to_fold: all of the window"]]
    assert places == sorted(places)


def test_show_places_checkpoints_and_marks_after_originals_are_dropped(cli, sqlite_path):
    fill_compacted(sqlite_path)
    cli("drop-originals", "a", "--db", sqlite_path, "--yes")
    checkpoint, *turns = cli("show", "a", "--db", sqlite_path, "--json").json["timeline"]
    assert (checkpoint["type"], checkpoint["covers"]) == ("checkpoint", 4)
    assert [(t["start"], t["user"], t["withheld"]) for t in turns] == [(4, "q2", 1), (6, "q3", 0)]


def test_show_takes_items_of_any_shape(cli, sqlite_path):
    odd = [{}, {"role": ["x"]}, {"role": "user", "content": [7, {"text": None}, {"type": []}]}]
    fill(sqlite_path, a=[*odd, {"role": "assistant", "tool_calls": [7, {"function": None}]}])
    assert cli("show", "a", "--db", sqlite_path).status == 0


@pytest.mark.parametrize(
    "command",
    [
        ["sessions"],
        ["show", HOSTILE],
        ["show", HOSTILE, "--json"],
        ["search", HOSTILE, "smile"],
        ["fork", HOSTILE, f"{HOSTILE}2"],
    ],
)
def test_stored_text_cannot_drive_the_terminal(cli, sqlite_path, monkeypatch, command):
    monkeypatch.setattr("coordinator.cli.terminal.out.width", 200)
    fill(sqlite_path, **{HOSTILE: [user(HOSTILE), call("c") | {"name": HOSTILE}]})
    on_host(sqlite_path, lambda host, _: host.session(HOSTILE).set_metadata({HOSTILE: HOSTILE}))
    shown = cli(*command, "--db", sqlite_path).out
    assert shown.replace("\n", "").isprintable()
    assert (json.dumps(HOSTILE) if "--json" in command else SPELLED_OUT) in shown


@pytest.mark.parametrize(
    "command",
    [
        "sessions",
        "show a",
        "undo a",
        "export out",
        "expire --idle-for 1d",
        "import none",
        "delete a",
        "erase a 1",
        "fork a b",
        "search a q",
    ],
)
def test_a_missing_file_is_not_created(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    error = cli(*command.split(), "--db", "missing.db").error
    assert "missing.db does not exist" in error or "none: No such file" in error
    assert not list(tmp_path.iterdir())


def test_reading_beside_a_live_host_changes_nothing(cli, sqlite_path, tmp_path):
    async def beside(host, client):
        await host.session("a").add_items(chat(1))
        before = await host.sessions()
        for command in (["sessions"], ["show", "a"], ["export", tmp_path / "out"]):
            result = await anyio.to_thread.run_sync(cli, *command, "--db", sqlite_path)
            assert result.status == 0
        assert await host.sessions() == before

    on_host(sqlite_path, beside)


def test_an_unknown_session_is_an_error_and_stays_unknown(cli, sqlite_path):
    fill(sqlite_path, a=chat(1))
    for command in (
        "show b",
        "undo b",
        "drop-originals b",
        "delete a b -y",
        "erase b 1",
        "fork b c",
        "search b q",
    ):
        assert "there is no session 'b'" in cli(*command.split(), "--db", sqlite_path).error
    assert list(contents(sqlite_path)) == ["a"]


def test_no_error_shows_the_password(cli, postgres):
    for arguments in (
        ["sessions", "--db", postgres.url.replace("tests:", "nobody:")],
        ["sessions", "--db", postgres.url.replace(PASSWORD, f"x@{PASSWORD}/")],
        ["sessions", "--db", f"host=127.0.0.1 password={PASSWORD}"],
        ["sessions", "--db", "x", postgres.url],
        ["import", postgres.url, "--db", "x"],
    ):
        assert PASSWORD not in cli(*arguments).error


def test_a_bug_is_one_line_too(cli, sqlite_path, monkeypatch):
    monkeypatch.setattr("coordinator.cli.database.store_for", lambda db, create: {}["secret"])
    expected = "error: unexpected KeyError; set COORDINATOR_DEBUG=1 to see where\n"
    assert cli("sessions", "--db", sqlite_path) == (1, "", expected)


@pytest.mark.parametrize(
    ("kind", "endpoint"), [("responses", "compact"), ("summary", "chat"), ("anthropic", "compact")]
)
def test_compact_then_undo(cli, compact, service, sqlite_path, kind, endpoint):
    fill(sqlite_path, a=chat(2))
    outcome = compact("a", "--compactor", kind, "--json").json
    assert (outcome["compacted"], outcome["covers"], service.calls) == (True, 4, {endpoint: 1})
    assert "a1" in "".join(folded_texts(contents(sqlite_path)["a"][1]))
    assert "Skipped (nothing_to_fold)" in compact("a").out

    assert cli("undo", "a", "--db", sqlite_path, "--json").json == {"undone": True}
    assert contents(sqlite_path)["a"][1] == chat(2)
    assert "no checkpoint" in cli("undo", "a", "--db", sqlite_path).out


def test_a_failed_compaction_is_reported_and_remembered(cli, compact, service, sqlite_path):
    fill(sqlite_path, a=chat(2))
    service.fail("compact", Fault.SERVER_ERROR)
    assert "the service answered 500" in compact("a").error
    assert "the service answered 500" in cli("show", "a", "--db", sqlite_path).out


def test_compact_names_the_missing_key(compact, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "set OPENAI_API_KEY" in compact("a").error
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert "set ANTHROPIC_API_KEY" in compact("a", "--compactor", "anthropic").error


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
@pytest.mark.parametrize(
    "command",
    ["drop-originals --all", "expire --idle-for 0s", "delete a", "delete --prefix a", "erase a 1"],
)
def test_nothing_is_deleted_without_a_yes(cli, sqlite_path, typed, command, answer):
    fill_compacted(sqlite_path)
    before = contents(sqlite_path)
    typed(answer)
    result = cli(*command.split(), "--db", sqlite_path)
    assert result.status == 1 and "nothing was deleted" in result.err
    assert contents(sqlite_path) == before


def test_drop_originals_keeps_the_window(cli, any_db, typed):
    fill_compacted(any_db)
    transcript, window, withheld = contents(any_db)["a"]
    assert "either" in cli("drop-originals", "--db", any_db).error
    typed("y\n")
    result = cli("drop-originals", "--all", "--db", any_db, "--json")
    assert "Delete 4 originals for good?" in result.err and result.json == {"dropped": 4}
    assert contents(any_db)["a"] == (transcript[4:], window, withheld)
    assert "originals were dropped" in cli("undo", "a", "--db", any_db).error


def test_expire_deletes_only_idle_sessions(cli, any_db, typed, monkeypatch):
    with monkeypatch.context() as past:
        past.setattr(Runtime, "now", lambda self: time.time() - 2 * 86_400)
        fill(any_db, old=chat(1))
    fill(any_db, new=chat(1))
    assert "such as 30d" in cli("expire", "--idle-for", "30", "--db", any_db).error
    typed("y\n")
    assert "Delete 1 session for good?" in cli("expire", "--idle-for", "1d", "--db", any_db).err
    assert transcripts(any_db) == {"new": chat(1)}


def test_sessions_by_prefix_and_latest_item(cli, any_db, monkeypatch):
    monkeypatch.setattr("coordinator.cli.database.PAGE", 2)
    for session_id in ("u/b", "v/a", "u/c", "u/a"):
        fill(any_db, **{session_id: chat(1)})

    def listed(*options):
        lines = cli("sessions", "--db", any_db, "--json", "--prefix=u/", *options).out.splitlines()
        return [json.loads(line)["session_id"] for line in lines]

    assert listed() == ["u/a", "u/b", "u/c"]
    assert listed("--recent") == ["u/a", "u/c", "u/b"]
    assert listed("--recent", "--after", "u/c") == ["u/b"]
    drawn = cli("sessions", "--db", any_db, "--prefix=u/", "--recent").out
    assert drawn.index("u/c") < drawn.index("u/b") and "v/a" not in drawn


CHAT_CALL = {"id": "c", "type": "function", "function": {"name": "sky", "arguments": "{}"}}
TOOL_TURNS = {
    "chat": [
        {"role": "assistant", "content": None, "tool_calls": [CHAT_CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "blue"},
    ],
    "anthropic": [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "sky", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": "blue"}],
        },
    ],
}


@pytest.mark.parametrize("api", TOOL_TURNS)
def test_the_other_apis_tool_calls_stay_within_their_turn(cli, sqlite_path, api):
    fill(sqlite_path, a=[user("Weather?"), *TOOL_TURNS[api], assistant("Sunny")])
    [turn] = cli("show", "a", "--db", sqlite_path, "--json").json["timeline"]
    assert (turn["user"], turn["others"], turn["assistant"]) == ("Weather?", {"sky": 1}, "Sunny")
    best = cli("search", "a", "blue", "--db", sqlite_path).out.splitlines()[0].split()
    assert (best[0], best[-2:]) == ("3", ["tool", "blue"])


def test_show_gives_ids_times_and_metadata(cli, sqlite_path, monkeypatch):
    noon = time.mktime((2030, 5, 6, 12, 30, 0, 0, 0, -1))
    monkeypatch.setattr(Runtime, "now", lambda self: noon)
    fill(sqlite_path, a=chat(2))
    on_host(sqlite_path, lambda host, _: host.session("a").set_metadata({"title": "Trip"}))
    cli("erase", "a", 1, "--yes", "--db", sqlite_path)
    shown = cli("show", "a", "--db", sqlite_path).out
    assert "3-4 ┬ 2030-05-06 12:30" in shown and '{"title": "Trip"}' in shown
    turns = cli("show", "a", "--db", sqlite_path, "--json").json["timeline"]
    assert [(t["start"], t["ids"], t["time"]) for t in turns] == [(0, [2], noon), (1, [3, 4], noon)]


def test_delete_takes_ids_or_a_prefix(cli, any_db, typed):
    fill(any_db, **dict.fromkeys(["u", "u/1", "u/2", "u%", "v"], chat(1)))
    assert "either" in cli("delete", "--db", any_db).error
    assert "either" in cli("delete", "v", "--prefix=u", "--db", any_db).error
    assert "every session" in cli("delete", "--prefix=", "--yes", "--db", any_db).error
    typed("y\n")
    result = cli("delete", "--prefix=u/", "--db", any_db, "--json")
    assert "Delete 2 sessions for good?" in result.err and result.json == {"deleted": 2}
    assert cli("delete", "u", "v", "--yes", "--db", any_db, "--json").json == {"deleted": 2}
    assert transcripts(any_db) == {"u%": chat(1)}


def test_search_finds_the_item_that_erase_shows_and_removes(cli, any_db, typed):
    fill(any_db, a=[user("q"), call("c"), output("c") | {"output": "hunter2 \x1b"}, assistant("a")])
    on_host(any_db, lambda host, _: host.session("a").compact())
    found = cli("search", "a", "hunter2", "--limit=1", "--db", any_db, "--json").json
    typed("y\n")
    result = cli("erase", "a", found["id"], "--db", any_db, "--json")
    assert r"hunter2 \x1b" in result.err and result.json == {"erased": [2, 3]}
    assert contents(any_db)["a"][:2] == ([user("q"), assistant("a")],) * 2
    assert "Nothing matches" in cli("search", "a", "hunter2", "--db", any_db).out
    assert "no item with the id 3" in cli("erase", "a", 3, "--db", any_db).error


def test_fork_copies_all_or_a_start_and_overwrites_nothing(cli, any_db):
    fill(any_db, a=chat(2))
    assert "Copied 4 items to b" in cli("fork", "a", "b", "--db", any_db).out
    assert cli("fork", "a", "c", "--before", 3, "--db", any_db, "--json").json["items"] == 2
    assert "not empty" in cli("fork", "a", "c", "--db", any_db).error
    assert transcripts(any_db) == {"a": chat(2), "b": chat(2), "c": chat(1)}


def test_a_damaged_session_is_marked_spoils_no_other_and_can_be_deleted(cli, any_db):
    fill(any_db, A=chat(1))
    fill_compacted(any_db)
    damage(any_db, "A")
    assert cli("sessions", "--db", any_db).out.count("damaged") == 1
    assert "'A' is damaged" in cli("show", "A", "--db", any_db).error
    result = cli("drop-originals", "--all", "--yes", "--db", any_db, "--json")
    assert "'A' is damaged" in result.error and result.json == {"dropped": 4}
    assert cli("delete", "A", "--yes", "--db", any_db).status == 0
    assert list(contents(any_db)) == ["a"]
