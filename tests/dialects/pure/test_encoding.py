"""From what callers hand us to entries."""

from collections import UserDict
from enum import IntEnum

import pytest

from coordinator.dialects import encoding
from coordinator.dialects.encoding import (
    as_items,
    encode_each,
    encode_items,
    encode_like,
    encode_object,
)
from coordinator.errors import InvalidInput, InvalidItem
from coordinator.items.bodies import decode_item, items_of
from coordinator.items.entry import (
    UNSAVED,
)
from coordinator.limits import Limits
from tests.dialects.pure.tables import (
    block,
    check,
    user,
    window,
)

LIMITS = Limits()
TOO_LARGE = "it is larger than Limits.item_bytes"
TOO_DEEP = "it is nested deeper than Limits.item_depth, or holds itself"


class Model:
    """Like a client's model, which gives back the JSON that it was parsed from only if asked so."""

    def __init__(self, **data):
        self.data = data

    def __iter__(self):
        return iter(self.data.items())

    def model_dump(self, **options):
        assert options == {
            "mode": "json",
            "exclude_unset": True,
            "by_alias": True,
            "warnings": False,
        }
        return self.data


class Word(str):
    def __str__(self):
        return "not its value"


class Number(IntEnum):
    ONE = 1


class Real(float):
    pass


def refusal(encode=encode_items, **limits):
    """A function from items to the place and the cause of their refusal."""

    def attempt(items):
        try:
            encode(items, Limits(**limits))
        except InvalidItem as error:
            return error.index, error.cause
        return None

    return attempt


def test_a_string_is_a_users_message():
    check(as_items, ("Hi", [user("Hi")]), ([{}], [{}]))


def test_entries_are_numbered_as_unsaved():
    assert [each.id - UNSAVED for each in encode_items(iter([{}, {}]), LIMITS)] == [0, 1]
    assert [each.id - UNSAVED for each in encode_each([{}, {}], Limits(call_items=2), 5)] == [5, 6]


def test_only_a_list_of_items_will_do():
    for wrong in ("Hi", b"Hi", user("Hi"), Model(), 7):
        for encode in (encode_items, lambda items, limits: encode_like(items, [], limits)):
            with pytest.raises(
                InvalidInput, match=f"^expected a list of items, not {type(wrong).__name__}$"
            ):
                encode(wrong, LIMITS)


def test_values_become_plain_json():
    def encoded(value):
        item, body = encode_object({"a": value}, 0, LIMITS)
        assert repr(item) == repr(decode_item(body))
        return repr(item["a"])

    check(
        encoded,
        (
            (None, True, 1, 1.5, "a", {"b": "c", "d": ()}),
            "[None, True, 1, 1.5, 'a', {'b': 'c', 'd': []}]",
        ),
        ({Word("k"): Word("v")}, "{'k': 'v'}"),
        ({Word("k"): "v"}, "{'k': 'v'}"),
        (Number.ONE, "1"),
        (Real(1.5), "1.5"),
        (2**4096 - 1, str(2**4096 - 1)),
        (UserDict(b=[1]), "{'b': [1]}"),
        (Model(b=[1]), "{'b': [1]}"),
        ("é\ud800", "'é\ufffd'"),
        ("\ud83d\ude00", "'😀'"),
    )


def test_a_plain_item_is_not_copied():
    item = {"a": [None, True, -1, 1.5, "b", {"c": {}}]}
    assert encode_object(item, 0, Limits(item_depth=4))[0] is item


def test_what_json_would_not_give_back_is_refused():
    check(
        lambda value: refusal()([{}, value]),
        ("Hi", (1, "expected a JSON object, not str")),
        ([], (1, "expected a JSON object, not list")),
        ({1: "a"}, (1, "JSON keys are strings, not int")),
        ({"a": [b""]}, (1, "JSON cannot hold a value of type bytes")),
        ({"a": 2**4096}, (1, "it holds an integer of more than 4096 bits")),
        *(
            ({"a": float(odd)}, (1, f"JSON cannot hold {odd} (NaN or infinity)"))
            for odd in ("nan", "inf", "-inf")
        ),
    )


def test_the_limit_on_depth():
    loop = {}
    loop["a"] = loop
    check(
        lambda item: refusal(item_depth=3)([item]),
        ({"a": [{"b": 1}]}, None),
        ({"a": ({"b": 1},)}, None),
        ({"a": [{"b": []}]}, (0, TOO_DEEP)),
        ({"a": UserDict(b=Model(c=[]))}, (0, TOO_DEEP)),
        (loop, (0, TOO_DEEP)),
    )


def test_the_limits_on_size():
    check(
        refusal(item_bytes=20),
        ([{"a": "b" * 12}], None),
        ([{"a": (1,) * 6}], None),
        ([{}, {"a": "b" * 13}], (1, TOO_LARGE)),
        ([{}, {"a": "b" * 99}], (1, TOO_LARGE)),
    )
    for encode in (encode_items, lambda items, limits: encode_like(items, [], limits)):
        check(
            refusal(encode, call_bytes=6),
            ([{}] * 3, None),
            ([{"": 1}], None),
            ([{"a": 1}], (0, "the call is past Limits.call_bytes (6)")),
            ([{}] * 4, (3, "the call is past Limits.call_bytes (6)")),
        )
        check(
            refusal(encode, call_items=2),
            ([{}] * 2, None),
            ([{}] * 3, (2, "the call is past Limits.call_items (2)")),
        )


def test_an_item_that_repeats_a_large_value_is_refused_before_it_is_all_read():
    """Each of these ends in an integer that would be refused for another cause, were it reached."""
    long, last = "x" * 40, 2**5000
    for shared in ([1] * 40, {"k": long}, {long: "v"}, [long]):
        assert refusal(item_bytes=100)([{"a": [shared] * 3 + [[last]]}]) == (0, TOO_LARGE)


def test_an_item_that_repeats_a_large_value_is_never_encoded(monkeypatch):
    """It is small in memory, but its JSON could fill the machine."""
    monkeypatch.setattr(encoding, "encode_json", None)
    long = "x" * 40
    for shared in ([1] * 40, {long: 1}, {"k": long}, [long], long):
        assert refusal(item_bytes=100)([{"a": [shared] * 3}]) == (0, TOO_LARGE)


def test_another_frameworks_messages_are_refused_with_advice():
    def advice(item):
        _, cause = refusal()([item]) or (0, "")
        return [name for name in ("EncryptedSession", "LangChain", "pydantic-ai") if name in cause]

    class Message(Model):
        lc_id = None

    check(
        advice,
        ({"__enc__": 1}, ["EncryptedSession"]),
        (Message(content="a"), ["LangChain"]),
        ({"lc": 1, "kwargs": {}}, ["LangChain"]),
        *((block(kind, data={}), ["LangChain"]) for kind in ("human", "ai", "system", "tool")),
        (block("ai", additional_kwargs={}), ["LangChain"]),
        *(({"kind": kind, "parts": []}, ["pydantic-ai"]) for kind in ("request", "response")),
        (block("tool"), []),
        (user("a", __enc__=1), []),
    )
    assert refusal()([{}, {"__enc__": 1}])[0] == 1


def test_known_entries_stand_for_their_items():
    a, b, c = user("a"), user("b"), user("c")
    known = window([a, b, a])

    def ids(items):
        entries = encode_like(items, known, LIMITS)
        assert items_of(entries) == [dict(item) for item in items]
        return [each.id for each in entries]

    check(
        ids,
        ([a, b, a], [1, 2, 3]),
        ([b, c, a, b], [2, UNSAVED + 1, 3, 2]),
        ([UserDict(c)], [UNSAVED]),
    )
    assert len(encode_like([a, b, a, c], known, Limits(call_items=1))) == 4
