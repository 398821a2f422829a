import json
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from agents import SQLiteSession
from agents.extensions.memory import AdvancedSQLiteSession

from coordinator import Session
from coordinator.testing import folded_texts
from tests.support import chat, user
from tests.support.cli import cli as cli
from tests.support.cli import contents, damage, fill, fill_compacted, on_host, transcripts

SESSIONS = {"a": [user("naïve \u2028 text")], "b": chat(2)}


def line(session_id, items):
    return json.dumps({"session_id": session_id, "items": items}, ensure_ascii=False).encode()


A, B = (line(*session) for session in SESSIONS.items())


@pytest.fixture
def import_bytes(cli, tmp_path, sqlite_path):
    def run(data):
        (tmp_path / "in.jsonl").write_bytes(data)
        return cli("import", tmp_path / "in.jsonl", "--db", sqlite_path, "--json")

    return run


def write_sdk_file(path, **tables):
    async def write():
        for position in range(4):  # the rows of different sessions interleave
            for session_id, items in SESSIONS.items():
                with closing(SQLiteSession(session_id, path, **tables)) as session:
                    await session.add_items(items[position : position + 1])

    anyio.run(write)
    return path


@pytest.mark.parametrize("dropped", [False, True])
def test_export_then_import_keeps_transcripts_windows_and_marks(
    cli, tmp_path, postgres_url, sqlite_path, dropped
):
    fill_compacted(sqlite_path)
    fill(sqlite_path, b=chat(3))
    if dropped:
        cli("drop-originals", "--all", "--yes", "--db", sqlite_path)
    file = tmp_path / "export.jsonl"
    assert cli("export", file, "--db", sqlite_path, "--json").json == {"sessions": 2, "damaged": 0}
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "Imported 2 sessions" in cli("import", file, "--db", postgres_url).out
    assert "2 already there" in cli("import", file, "--db", postgres_url).out
    assert contents(postgres_url) == contents(sqlite_path)
    assert contents(postgres_url)["a"][2] == 1


def test_export_takes_chosen_sessions_and_overwrites_nothing(cli, tmp_path, sqlite_path):
    fill(sqlite_path, **SESSIONS)
    cli("export", tmp_path / "b.jsonl", "--db", sqlite_path, "--session", "b")
    assert json.loads((tmp_path / "b.jsonl").read_text())["items"] == SESSIONS["b"]
    assert "File exists" in cli("export", sqlite_path, "--db", sqlite_path).error
    assert transcripts(sqlite_path) == SESSIONS


@pytest.mark.parametrize(
    "data",
    [
        A + b"\n" + B,
        b"\xef\xbb\xbf" + A + b"\r\n" + B + b"\r\n",
        b"\xef\xbb\xbf\n\n" + A + b" \n \t\r\n" + B + b"\n\n",
    ],
)
def test_files_as_people_save_them(import_bytes, sqlite_path, data):
    assert import_bytes(data).status == 0
    assert transcripts(sqlite_path) == SESSIONS


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (line("c", chat(2))[:-9], "not JSON at column"),
        (b"[]", "Expected `object`"),
        (b'{"session_id": "c"}', "missing required field `items`"),
        (line("", chat(1)), "not empty"),
        (line("c", [user("fine"), 7]), "item 1: expected a JSON object"),
        (line("c", [{"n": float("nan")}]), "item 0: JSON cannot hold nan"),
        (line("c", [user("é")]).decode().encode("latin-1"), "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (line("a", chat(1)), "already holds other items"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_spoils_no_other(import_bytes, sqlite_path, bad, cause):
    result = import_bytes(b"\n".join([A, b"", bad, B]))
    assert result.error.startswith("error: line 3: ") and cause in result.error
    assert result.json == {"sessions": 2, "items": 5, "already_there": 0, "refused": 1}
    assert transcripts(sqlite_path) == SESSIONS


def test_a_lone_surrogate_is_mended(import_bytes, sqlite_path):
    import_bytes(rb'{"session_id": "a", "items": [{"role": "user", "content": "\ud83d"}]}')
    assert transcripts(sqlite_path) == {"a": [user("\ufffd")]}


def test_importing_again_leaves_sessions_that_have_moved_on(import_bytes, sqlite_path):
    import_bytes(B)
    fill(sqlite_path, b=[user("later")])
    assert import_bytes(A + b"\n" + B).json["already_there"] == 1
    assert transcripts(sqlite_path) == SESSIONS | {"b": [*chat(2), user("later")]}


def test_import_holds_one_batch_at_a_time(import_bytes, monkeypatch):
    restore, open_now, peaks = Session.restore, set(), []

    async def watched(session, archive):
        open_now.add(session)
        peaks.append(len(open_now))
        is_new = await restore(session, archive)
        open_now.remove(session)
        return is_new

    monkeypatch.setattr(Session, "restore", watched)
    result = import_bytes(b"\n".join(line(f"s{n}", chat(1)) for n in range(300)))
    assert (result.json["sessions"], max(peaks)) == (300, 64)


def test_an_sdk_file_is_only_read(cli, tmp_path, sqlite_path):
    source = write_sdk_file(tmp_path / "odd ?#% name.db")
    before = source.read_bytes()
    for _ in range(2):
        assert cli("import", source, "--db", sqlite_path).status == 0
    assert "not a coordinator database" in cli("import", source, "--db", source).error
    assert transcripts(sqlite_path) == SESSIONS
    assert source.read_bytes() == before


def test_an_sdk_file_with_its_own_table_names(cli, tmp_path, sqlite_path):
    source = write_sdk_file(tmp_path / "sdk.db", sessions_table="chats", messages_table="lines")
    assert "only chats, lines" in cli("import", source, "--db", sqlite_path).error
    assert "no such column" in cli("import", source, "--db", "x", "--messages-table=chats").error
    cli("import", source, "--db", sqlite_path, "--messages-table", "lines")
    assert transcripts(sqlite_path) == SESSIONS


def test_each_branch_of_an_sdk_session_becomes_a_session(cli, tmp_path, sqlite_path):
    async def branch_out():
        c = AdvancedSQLiteSession(session_id="c", db_path=source, create_tables=True)
        with closing(c):
            await c.add_items(chat(2))
            await c.create_branch_from_turn(2, "retry")
            await c.add_items(chat(1, 7))
            await c.switch_to_branch("main")
            await c.add_items(chat(1, 2))

    source = write_sdk_file(tmp_path / "sdk.db")
    anyio.run(branch_out)
    assert cli("import", source, "--db", sqlite_path).status == 0
    assert transcripts(sqlite_path) == {**SESSIONS, "c": chat(3), "c/retry": chat(1) + chat(1, 7)}


def test_a_damaged_sdk_row_keeps_its_whole_session_out(cli, tmp_path, sqlite_path):
    source = write_sdk_file(tmp_path / "sdk.db")
    with closing(sqlite3.connect(source)) as db, db:
        db.execute("UPDATE agent_messages SET message_data = '{' WHERE id = 4")
    assert "session 'b': row 4: not JSON" in cli("import", source, "--db", sqlite_path).error
    assert transcripts(sqlite_path) == {"a": SESSIONS["a"]}


def test_ids_times_and_metadata_survive_the_trip(cli, tmp_path, sqlite_path, postgres_url):
    async def edit(host, client):
        await host.session("b").set_metadata({"title": "Trip"})
        await host.session("b").erase(2)

    async def read(host, client):
        [info] = await host.sessions()
        return await host.session("b").originals(), info.metadata, info.last_item

    fill(sqlite_path, b=chat(2))
    on_host(sqlite_path, edit)
    cli("export", tmp_path / "out", "--db", sqlite_path)
    cli("import", tmp_path / "out", "--db", postgres_url)
    originals, metadata, last_item = on_host(postgres_url, read)
    assert (originals, metadata, last_item) == on_host(sqlite_path, read)
    assert [original.id for original in originals] == [1, 3, 4] and originals[0].time
    assert metadata == {"title": "Trip"}


@pytest.mark.parametrize("head", [True, False])
def test_export_reports_a_damaged_session_and_keeps_the_others(cli, tmp_path, any_db, head):
    fill(any_db, **SESSIONS)
    damage(any_db, "a", head=head)
    result = cli("export", tmp_path / "out", "--db", any_db, "--json")
    assert (result.status, result.json) == (1, {"sessions": 1, "damaged": 1})
    assert "'a' is damaged" in result.error
    assert json.loads((tmp_path / "out").read_text())["items"] == SESSIONS["b"]


def test_import_goes_on_past_a_damaged_target(import_bytes, sqlite_path):
    import_bytes(A)
    damage(sqlite_path, "a")
    result = import_bytes(A + b"\n" + B)
    assert "line 1: the stored session 'a' is damaged" in result.error
    assert result.json["sessions"] == 1


def test_an_export_of_the_first_release(cli, any_db):
    source = Path(__file__).with_name("export_v1.jsonl")
    assert "Imported 3 sessions" in cli("import", source, "--db", any_db).out
    assert "3 already there" in cli("import", source, "--db", any_db).out
    held = contents(any_db)
    for archive in map(json.loads, source.read_text(encoding="utf-8").splitlines()):
        assert held[archive["session_id"]][0] == archive["items"]
    for session_id in ("a", "dropped"):
        _, window, withheld = held[session_id]
        assert (folded_texts(window), withheld) == (["q0", "a0", "q1", "a1"], 1)
    assert "time unknown" in cli("show", "a", "--db", any_db).out
