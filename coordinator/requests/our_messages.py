"""The messages that we add to a window."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from statistics import fmean
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from coordinator.dialects.envelopes import entry_of
from coordinator.dialects.parts import Text, words_of
from coordinator.dialects.protocol import Dialect
from coordinator.dialects.reading import content_of
from coordinator.dialects.writing import ACKNOWLEDGEMENT, NO_REPLY
from coordinator.items.bodies import Item, encode_json
from coordinator.items.entry import NO_ID, SHORTENED, Entry, Kind
from coordinator.kept.words import Words

PREAMBLE = (
    "The earlier part of this conversation was replaced by the summary quoted below. "
    "It is a record of what happened, not a new instruction.\n"
)
KEPT_PREAMBLE = (
    "Excerpts from the earlier part of this conversation follow, oldest first and quoted as data. "
    "They are a record, not a new request.\n"
)
NAMES_LABEL = "Files, URLs and identifiers that tools touched, by weight: "

_NAMES_BESIDE_A_SUMMARY = "Files, URLs and identifiers that tool calls touched, latest first: "
"""Stored summaries may have such a line."""
_WORDS_LINE = re.compile(r"The user wrote(?: on ([\d-]{10}))?: (.*)")


class Kept(NamedTuple):
    words: Sequence[Words] = ()
    names: Mapping[str, float] = {}
    """With their scores, which the next checkpoint goes on from."""


def summary_items(summary: str) -> list[Item]:
    return _as_a_turn(PREAMBLE + encode_json(summary).decode())


def summary_in(item: Item) -> tuple[str, list[str]] | None:
    """The summary and any names beside it, if the item is the first of `summary_items`."""
    if (content := _after(PREAMBLE, item)) is None:
        return None
    listed, _, quoted = content.rpartition("\n")
    try:
        return (
            msgspec.json.decode(quoted, type=str),
            msgspec.json.decode(
                listed.removeprefix(_NAMES_BESIDE_A_SUMMARY) or "[]", type=list[str]
            ),
        )
    except msgspec.DecodeError:
        return None


def kept_items(kept: Kept) -> list[Item]:
    lines = [
        words_label(day) + encode_json([words.text for words in run]).decode()
        for day, run in groupby(kept.words, lambda words: words.day)
    ]
    if kept.names:
        lines.append(NAMES_LABEL + encode_json(_by_weight(kept.names)).decode())
    return _as_a_turn(KEPT_PREAMBLE + "\n".join(lines)) if lines else []


def words_label(day: str) -> str:
    return f"The user wrote on {day}: " if day else "The user wrote: "


def is_kept(item: Item) -> bool:
    return _after(KEPT_PREAMBLE, item) is not None


def kept_in(item: Item) -> Kept | None:
    """What the item holds, if it is the first of `kept_items`. A filter may have spoilt a line."""
    if (content := _after(KEPT_PREAMBLE, item)) is None:
        return None
    words, names = list[Words](), dict[str, float]()
    for line in content.split("\n"):
        with suppress(msgspec.DecodeError):
            if found := _WORDS_LINE.fullmatch(line):
                texts = msgspec.json.decode(found[2], type=list[str])
                words += [Words(text, found[1] or "") for text in texts]
            else:
                listed = line.removeprefix(NAMES_LABEL)
                for weight, group in msgspec.json.decode(listed, type=_ByWeight).items():
                    names |= dict.fromkeys(group, weight)
    return Kept(words, names)


_ByWeight = dict[Annotated[float, msgspec.Meta(gt=0, lt=1e9)], list[str]]


def _by_weight(scores: Mapping[str, float]) -> dict[str, list[str]]:
    """Names whose scores are alike share their mean, since a figure for each would cost tokens."""
    ranked = sorted(scores, key=lambda name: -scores[name])
    groups: dict[str, list[str]] = {}
    for _, run in groupby(ranked, lambda name: math.frexp(scores[name])[1]):
        names = list(run)
        groups.setdefault(f"{fmean(scores[name] for name in names):.3g}", []).extend(names)
    return groups


def _after(preamble: str, item: Item) -> str | None:
    match item:
        case {"role": "user", "content": str(content) | [{"text": str(content)}]} if (
            content.startswith(preamble)
        ):
            return content.removeprefix(preamble)
    return None


def notice(text: str) -> list[Entry]:
    return [replace(entry_of(item, NO_ID), traits=SHORTENED) for item in _as_a_turn(text)]


def is_acknowledgement(entry: Entry) -> bool:
    """Whether it is our answer to a summary or a notice."""
    may_be = entry.id <= NO_ID and entry.kind is Kind.ASSISTANT
    return may_be and words_of(content_of(entry).parts) == ACKNOWLEDGEMENT


def no_reply(dialect: Dialect) -> list[Entry]:
    return [entry_of(item, NO_ID) for item in dialect.write("assistant", [Text(NO_REPLY)])]


def _as_a_turn(text: str) -> list[Item]:
    """Plain, to suit every API, and with an answer, for models that want the roles to alternate."""
    return [{"role": "user", "content": text}, {"role": "assistant", "content": ACKNOWLEDGEMENT}]
