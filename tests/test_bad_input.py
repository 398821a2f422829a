import datetime
import enum
import os
import sqlite3
from contextlib import closing

import openai
import pytest

from coordinator import (
    Coordinator,
    HostClosed,
    IncompatibleStore,
    InvalidInput,
    InvalidItem,
    Limits,
    OpenAICompactor,
    Policy,
    StoreError,
)
from tests.support import call, output, user

pytestmark = pytest.mark.anyio


def cycle():
    item = {"type": "x"}
    item["self"] = [item]
    return item


def nested(depth, width=1):
    value = "x"
    for _ in range(depth):
        value = [value] * width
    return {"value": value}


BAD_ITEMS = {
    "string": ("hello", "JSON object"),
    "list": ([user("a")], "JSON object"),
    "none": (None, "JSON object"),
    "bytes": ({"a": b"x"}, "bytes"),
    "set": ({"a": {1}}, "set"),
    "date": ({"a": datetime.date(2020, 1, 1)}, "date"),
    "nan": ({"a": [float("nan")]}, "NaN"),
    "infinity": ({"a": float("inf")}, "infinity"),
    "key": ({1: "a"}, "keys"),
    "integer": ({"a": 10**5000}, "integer"),
    "cycle": (cycle(), "holds itself"),
    "deep": (nested(10_000), "item_depth"),
    "large": (user("x" * 100_001), "item_bytes"),
    "exponential": (nested(100, width=2), "item_bytes"),
}


@pytest.mark.parametrize("name", BAD_ITEMS)
async def test_a_bad_item_is_named_and_nothing_of_its_call_is_stored(open_host, name):
    item, cause = BAD_ITEMS[name]
    async with open_host(limits=Limits(item_bytes=100_000)) as host:
        with pytest.raises(InvalidItem, match=f"item 1: .*{cause}"):
            await host.session("s").add_items([user("fine"), item])
        assert await host.session("s").transcript() == []


async def test_a_call_is_a_bounded_list(open_host):
    async with open_host(limits=Limits(call_bytes=1_000)) as host:
        for items in (user("a"), "text", None):
            with pytest.raises(InvalidInput, match="list of items"):
                await host.session("s").add_items(items)
        with pytest.raises(InvalidItem, match="call_bytes"):
            await host.session("s").add_items(iter(lambda: user("endless"), None))


async def test_odd_but_valid_items_come_back_the_same(open_host, any_db):
    items = [
        {},
        {"type": "from_the_future", "payload": [1, 2.5, -(2**200), None, True, {"": []}]},
        {"type": ["not", "a", "name"], "role": {}, "id": 7, "call_id": []},
        user("NUL \0, quotes '\"; DROP TABLE items; -- \\u0000 \U0001f600\u2028"),
        nested(100),
    ]
    session_id = "'; -- \"\\ %s $1 \U0001f600"
    async with open_host(any_db) as host:
        await host.session(session_id).add_items(items)
    async with open_host(any_db) as host:
        await host.session(session_id).add_items(items)
        assert await host.session(session_id).get_items() == items * 2
        assert await host.session(session_id).pop_item() == items[-1]
        assert await host.session(session_id).transcript() == (items * 2)[:-1]


async def test_tuples_and_string_enums_become_plain_json(open_host):
    role = enum.Enum("Role", {"USER": "user"}, type=str).USER
    async with open_host() as host:
        await host.session("s").add_items([{"role": role, "content": ("a",)}])
        assert await host.session("s").get_items() == [{"role": "user", "content": ["a"]}]


async def test_nul_and_lone_surrogates_break_no_later_request(open_host, any_db, client):
    async with open_host(any_db) as host:
        session = host.session("s")
        await session.add_items([user("q"), call("c"), output("c", "a\0b\ud800c\ud83d\ude00")])
        assert (await session.get_items())[-1] == output("c", "a\0b\ufffdc\U0001f600")
        await session.respond(client, "next \udfff", model="m")
        assert (await session.compact(mode="input")).covers == 5


@pytest.mark.parametrize("session_id", ["", None, 7, "a\0", "\ud800", "x" * 2_000])
async def test_bad_session_ids(open_host, session_id):
    async with open_host() as host:
        with pytest.raises(InvalidInput, match="session id"):
            host.session(session_id)


async def test_a_host_that_is_not_open():
    host = Coordinator(":memory:")
    with pytest.raises(HostClosed):
        await host.session("s").get_items()
    async with host:
        session = host.session("s")
    with pytest.raises(HostClosed):
        await session.add_items([user("late")])


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


@pytest.mark.parametrize("kind", ["text", "one byte", "other database", "newer"])
async def test_a_file_that_we_cannot_use_is_left_untouched(tmp_path, kind):
    path = tmp_path / "file"
    if kind == "newer":
        async with Coordinator(path):
            pass
        run_sql(path, "PRAGMA user_version = 99")
    elif kind == "other database":
        run_sql(path, "CREATE TABLE sessions (id)")
    else:
        path.write_text("some notes\n" * 99 if kind == "text" else "x")
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises(
        IncompatibleStore, match="newer" if kind == "newer" else "not a coordinator"
    ):
        async with Coordinator(path):
            pass
    assert (path.read_bytes(), path.stat().st_mode) == before
    assert os.listdir(tmp_path) == ["file"]


async def test_a_path_that_cannot_be_a_database(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    causes = {"no/db": "does not exist", "": "is a folder", "loop": "unable to open"}
    for name, cause in causes.items():
        path = tmp_path / name
        with pytest.raises(StoreError, match=cause):
            async with Coordinator(path):
                pass
    assert os.listdir(tmp_path) == ["loop"]


@pytest.mark.parametrize(
    "make",
    [
        lambda client: Coordinator(""),
        lambda client: Coordinator("mysql://host/db"),
        lambda client: Coordinator(" postgresql://user:secret@127.0.0.1/db"),
        lambda client: Coordinator("host=127.0.0.1 password=secret"),
        lambda client: Limits(mailbox=0),
        lambda client: Policy(keep_turns=-1),
        lambda client: Policy(trigger_tokens=0),
        lambda client: OpenAICompactor(client, "m", mode="other"),
        lambda client: OpenAICompactor(client, "m", stream=True),
        lambda client: OpenAICompactor(openai.OpenAI(api_key="-", base_url=client.base_url), "m"),
    ],
)
def test_bad_configuration(make, client):
    with pytest.raises(InvalidInput):
        make(client)
